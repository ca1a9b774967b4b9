"""Prints the table in `conformance/formats/main_kernels.json`, as the installed torch gives it.

It watches the CPU run the samples of each OpInfo entry and each module, forwards and backwards.
"""

import json
import re
import sys
import warnings
from collections import defaultdict
from contextlib import suppress
from functools import partial
from itertools import islice

import torch

from conformance.devices import torch_private
from conformance.devices.torch_private import name_of, tensors_in
from conformance.torchapi import opinfo

MOST_SAMPLES = 60
# Any op may make these on its way, so they are never what it is about.
INCIDENTAL = {"_to_copy", "copy", "clone", "_local_scalar_dense", "_unsafe_view", "lift_fresh"}
INCIDENTAL |= {"fill", "zero", "resize", "set", "_linalg_check_errors", "_is_all_true"}
ALLOCATION = re.compile(r"^(new_|_efficient)?(empty|zeros|zerotensor|ones|full|scalar_tensor)")
NAMESPACES = torch, torch.Tensor, torch.nn.functional, torch.linalg, torch.special, torch.fft
# The words by which one backend's kernel for a job differs from another's.
BACKEND_WORDS = {
    *("cudnn", "miopen", "mps", "mkldnn", "nnpack", "thnn", "native", "cpu", "for", "overrideable"),
    *("fused", "flash", "efficient", "math", "slow", "impl", "cell", "scaled", "dot", "product"),
    *("forward", "backward", "legit", "no", "with", "training", "update", "functional"),
}


def kernels_of(function):
    """Returns the function's result, and for each kernel "view", or whether it is pointwise."""
    reached = {}

    def note(op, /, *args, **kwargs):
        name = name_of(op)
        if op.namespace == "aten" and not (name in INCIDENTAL or ALLOCATION.match(name)):
            reached[name] = "view" if torch_private.is_view(op) else torch.Tag.pointwise in op.tags
        return op(*args, **kwargs)

    with torch_private.Intercept(note):
        return function(), reached


def is_internal(kernel):
    """Users meet such a kernel only through functions of other names."""
    is_named_so = kernel.startswith(("_", "native_")) or "backward" in kernel
    return is_named_so or not any(hasattr(space, kernel) for space in NAMESPACES)


def main_kernels(function):
    """The one kernel that does a call's work, and each internal one of either pass."""
    result, forward = kernels_of(function)
    working = [name for name, sort in forward.items() if sort != "view"]
    candidates = [name for name in working if not forward[name]] or working or list(forward)
    found = {*filter(is_internal, working), *(candidates if len(candidates) == 1 else ())}
    if outputs := [tensor for tensor in tensors_in(result) if tensor.requires_grad]:
        upstream = list(map(torch.ones_like, outputs))
        with suppress(RuntimeError):
            _, backward = kernels_of(partial(torch.autograd.backward, outputs, upstream))
            found.update(n for n, sort in backward.items() if sort != "view" and is_internal(n))
    return found


def calls():
    """Yields each call with the name that the suites give its op."""
    for info in opinfo.database():
        dtypes = info.supported_dtypes("cpu")
        for dtype in [d for d in (torch.float32, torch.complex64, torch.int64) if d in dtypes][:1]:
            has_gradients = info.supports_autograd and dtype != torch.int64
            for each in islice(info.sample_inputs("cpu", dtype, has_gradients), MOST_SAMPLES):
                yield info.name, partial(info.op, each.input, *each.args, **each.kwargs)
    for info in opinfo.module_database():
        for training in (True, False):
            samples = info.module_inputs_func(info, "cpu", torch.float32, True, training)
            for each in samples[:MOST_SAMPLES]:
                made, given = each.constructor_input, each.forward_input
                module = info.module_cls(*made.args, **made.kwargs).train(training)
                yield info.name, partial(module, *given.args, **given.kwargs)
    # The suites have cases of these too, and the databases have no entry for them.
    x, functional = torch.ones(1, 2, 3, requires_grad=True), torch.nn.functional
    yield "nn.functional.fold", partial(functional.fold, x, (1, 3), 1)
    yield "nn.functional.affine_grid", partial(functional.affine_grid, x, [1, 1, 2, 2], True)
    yield "_weight_norm", partial(torch._weight_norm, x, torch.ones(1, 1, 1))


def job_of(kernel):
    """`cudnn_batch_norm_backward` and `native_batch_norm` do the same job."""
    return tuple(word for word in kernel.split("_") if word and word not in BACKEND_WORDS)


def derive():
    ops_of, every_op = defaultdict(set), set()
    for op, function in calls():
        every_op.add(op)
        with suppress(Exception):  # Some samples need a backend that this build lacks.
            for kernel in main_kernels(function):
                ops_of[kernel].add(op)
    # The CPU never reaches another backend's kernels, so those are placed by their names.
    by_job = defaultdict(set)
    for kernel, ops in ops_of.items():
        by_job[job_of(kernel)] |= ops
    for op in every_op:
        by_job[job_of(op.removeprefix("nn.functional.").removeprefix("nn.").lower())].add(op)
    for kernel in set(map(name_of, torch_private.aten_overloads())):
        if job_of(kernel) and not (BACKEND_WORDS - {"dot"}).isdisjoint(kernel.split("_")):
            ops_of[kernel] |= by_job[job_of(kernel)]
    table = {kernel: sorted(ops_of[kernel] - {kernel}) for kernel in sorted(ops_of)}
    return {kernel: ops for kernel, ops in table.items() if ops}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    opinfo.database()
    # For each entry, OpInfo reads the source of every frame, to look for a test of PyTorch's own.
    for name in ("common_utils", "opinfo.core"):
        sys.modules[f"torch.testing._internal.{name}"].extract_test_fn = lambda: None
    rows = [f"{json.dumps(kernel)}: {json.dumps(ops)}" for kernel, ops in derive().items()]
    print("{", ",\n".join(rows), "}", sep="\n")
