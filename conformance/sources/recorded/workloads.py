"""Sorts a workload's calls into cases, and refuses bad ones before any kernel runs.

A workload may be a stranger's, and some kernels trust their sizes and indices.
"""

import math
from collections import defaultdict
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import pytest
import torch
from msgspec.structs import replace

from conformance.devices import torch_private
from conformance.devices.torch_private import map_leaves, tensors_in
from conformance.errors import Gap, InvalidCall, SetupError, Unjudgeable, in_brief, unknown
from conformance.formats.settings import WORKLOADS
from conformance.formats.workload import RecordedCall, Tensor, Workload, read_workload
from conformance.oracles.kernel.conventions import why_not_judged
from conformance.oracles.references import missing_reference, parameter_names, reference_for
from conformance.program.data import Place, View
from conformance.sources.recorded import quantized
from conformance.sources.recorded.description import (
    LAUNCHES,
    brief,
    dtype_of,
    is_dense,
    op_of,
    value_of,
    view_of,
)

Cases = dict[tuple[str, str, str], list[RecordedCall]]  # By workload, op and dtype.
_CASES = pytest.StashKey[dict[tuple[Path, ...], Cases]]()
MOST_BYTES = 2**33  # Of the arguments of one call, and of its results.
_LIMIT = f"the limit of {MOST_BYTES // 2**30} GiB for one call"
_FORBIDDEN = {"from_file", "_print"}  # They reach a file and the terminal.
# Among PyTorch's own ops outside ATen are collectives, debugging aids, and ops that take addresses.
TORCHS_NAMESPACES = {
    *("_c10d_functional", "_c10d_functional_autograd", "_dtensor", "_inductor_test", "_native"),
    *("_quantized", "_test", "c10d", "c10d_functional", "debug_mode_ops", "debugprims", "export"),
    *("flex_lib", "fsdp", "inductor", "inductor_prims", "mkl", "mkldnn", "mkldnn_prepacked"),
    *("onednn", "onnx", "onnx_symbolic", "prepacked", "prim", "prims", "profiler", "quantization"),
    *("quantized", "quantized_decomposed", "rngprims", "sparse", "static_runtime", "streams"),
    *("symm_mem", LAUNCHES),
}
# A device picks its own kernels for these, forward and backward, so a workload holds them whole.
RECURRENT_OPS = {"gru.input", "gru_cell.default", "lstm.input", "lstm_cell.default"}
_GATES = {"gru": 3, "gru_cell": 3, "lstm": 4, "lstm_cell": 4, "rnn_relu": 1, "rnn_tanh": 1}


def workload_cases(config: pytest.Config, *files: Path) -> Cases:
    """Sorts the calls of these files, or with none, of those that `--workload` names."""
    known = config.stash.setdefault(_CASES, {})
    if files not in known:
        known[files] = defaultdict(list)
        for workload in map(read_workload, files) if files else config.stash[WORKLOADS]:
            for call in map(in_schema_order, workload.calls):
                known[files][workload.name, call.name, call.dtype].append(call)
    return known[files]


def in_schema_order(call: RecordedCall) -> RecordedCall:
    """A JSON tool may have sorted its arguments, and their order tells left factor from right."""
    if (op := torch_private.overload_named(call.op)) is None:
        return call
    names = (name for name in torch_private.required_names(op) if name in call.arguments)
    return replace(call, arguments=dict.fromkeys(names) | call.arguments)


def validate_workloads(workloads: list[Workload]) -> None:
    for workload in workloads:
        for number, call in enumerate(workload.calls, start=1):
            try:
                # A custom op is loaded with the device, which is later.
                (validate if call.namespace == "aten" else _validate_without_the_op)(call)
            except SetupError as error:
                raise SetupError(f"the workload {workload.name}, call {number}: {error}") from None


def validate(call: RecordedCall) -> None:
    """Raises `SetupError` unless it names an op and that op's parameters, within the limits."""
    _validate_without_the_op(call)
    if call.namespace != "aten" and torch_private.is_registered_by_torch(op_of(call)):
        raise _is_torchs_own(call)
    parameters = torch_private.required_names(op_of(call))
    for name in call.arguments.keys() - parameters.keys():
        raise unknown(f"argument of {call.op}:", name, parameters)
    for name, is_required in parameters.items():
        if is_required and name not in call.arguments:
            raise SetupError(f"{call.op} needs the argument {name!r}")
    if reason := torch_private.why_mistyped(op_of(call), meta_arguments(call)):
        raise SetupError(reason)
    if call.namespace == "aten":
        _refuse_a_view_outside_its_storage(call)
        _refuse_too_many_bins(call)


def _is_torchs_own(call: RecordedCall) -> SetupError:
    return SetupError(f"a workload may not call {call.name}, which is PyTorch's own but not ATen's")


def _validate_without_the_op(call: RecordedCall) -> None:
    if call.name in _FORBIDDEN:
        raise SetupError(f"a workload may not call {call.name}, which reaches outside the process")
    if call.namespace in TORCHS_NAMESPACES:
        raise _is_torchs_own(call)
    if call.backward and call.op not in RECURRENT_OPS:
        raise SetupError(f"`backward` is only for {', '.join(sorted(RECURRENT_OPS))}")
    for tensor in call.tensors:
        if tensor.strides is not None and len(tensor.strides) != len(tensor.shape):
            raise SetupError(
                f"a tensor of shape {list(tensor.shape)} needs one stride for each size"
            )
        if tensor.range and tensor.range[0] > tensor.range[1]:
            raise SetupError(f"the range {list(tensor.range)} is reversed")
    sizes = (max(view_of(t).span, math.prod(t.shape)) * dtype_of(t).itemsize for t in call.tensors)
    if sum(sizes) > MOST_BYTES:
        raise SetupError(f"its tensors exceed {_LIMIT}")


def confirm_a_custom_op_may_run(call: RecordedCall, device_type: str) -> None:
    """Raises `Unjudgeable` unless the op is loaded, takes these arguments, and can be judged."""
    if call.namespace == LAUNCHES:
        raise Unjudgeable("a kernel trusts its sizes and indices, so no values are made up for it")
    if (op := torch_private.overload_named(call.op)) is None:
        reason = (
            f"the op {call.op} is not loaded. Name the module that registers it in --device-import"
        )
        raise Unjudgeable(reason, Gap.INCONCLUSIVE)
    try:
        validate(call)
    except SetupError as error:
        raise Unjudgeable(str(error), Gap.INCONCLUSIVE) from None
    if no_reference := why_not_judged(op, device_type):
        raise no_reference
    # To register a reference is to vouch for the op. Any other may take a string as a file's name.
    items = (each if isinstance(each, tuple) else (each,) for each in call.arguments.values())
    if not reference_for(op) and any(isinstance(item, str) for item in chain(*items)):
        name = call.op.removesuffix(".default")
        raise missing_reference(name, parameter_names(op), "a string may name a file to it")


def _refuse_a_view_outside_its_storage(call: RecordedCall) -> None:
    """Some ops, such as `_reshape_alias`, take sizes and strides that nobody checks."""
    given: dict[str, Any] = call.arguments
    base = given.get("source", given.get("self"))
    if not (isinstance(base, Tensor) and {"size", "stride"} <= given.keys()) or "new_" in call.op:
        return
    sizes, strides = (v if isinstance(v, tuple) else (v,) for v in (given["size"], given["stride"]))
    offset = base.offset if given.get("storage_offset") is None else given["storage_offset"]
    is_a_view = len(sizes) == len(strides) and min([offset, *sizes, *strides]) >= 0
    if not is_a_view or View(sizes, strides, offset).span > view_of(base).span:
        raise SetupError(
            f"the sizes {list(sizes)} and the strides {list(strides)} of {call.name} reach outside "
            f"a storage of {view_of(base).span:,} elements"
        )


def _refuse_too_many_bins(call: RecordedCall) -> None:
    """The size of these results follows from values, so no meta tensor can show it."""
    given: dict[str, Any] = call.arguments
    if call.name not in ("bincount", "one_hot") or not isinstance(given["self"], Tensor):
        return
    values = given["self"]
    asked = given.get("minlength", given.get("num_classes", 0))
    bins = max(asked, *(values.range or ()), value_of(values.fill or 0, str))
    rows = math.prod(values.shape) if call.name == "one_hot" else 1
    if not bins * rows * torch.int64.itemsize <= MOST_BYTES:
        raise SetupError(
            f"{call.name} asks for {bins:.3g} bins, so its result would exceed {_LIMIT}"
        )


def why_not_replayable(call: RecordedCall) -> str:
    """Says why a workload that held this call would be refused, or gives ""."""
    try:
        validate(msgspec.json.decode(msgspec.json.encode(call), type=RecordedCall))
    except (SetupError, msgspec.ValidationError) as error:
        return str(error)
    return ""


def meta_arguments(call: RecordedCall) -> dict[str, Any]:
    """Makes its arguments, with tensors that have sizes and no memory."""

    def on_meta(tensor: Tensor) -> torch.Tensor:
        storage = torch.empty(view_of(tensor).span, dtype=dtype_of(tensor), device="meta")
        return storage.as_strided(*view_of(tensor))

    arguments = {name: value_of(each, on_meta) for name, each in call.arguments.items()}
    placed = {n: map_leaves(lambda _: "meta", v, Place) for n, v in arguments.items()}
    is_a_factory = "device" in torch_private.required_names(op_of(call))
    return placed | {"device": "meta"} if is_a_factory else placed


class Outline(NamedTuple):
    """Says what a call does, as far as its shapes and dtypes alone tell."""

    size: int  # The bytes of its tensors, and of its results if their shapes are known.
    resized: set[str]  # The arguments that it may resize.


def outline_of(call: RecordedCall) -> Outline:
    """Raises `InvalidCall` for shapes or dtypes that do not fit. Some kernels crash on those."""
    op, arguments = op_of(call), meta_arguments(call)
    size = sum(view_of(tensor).span * dtype_of(tensor).itemsize for tensor in call.tensors)
    if call.namespace != "aten":  # A vendor's kernel may read a meta tensor's null pointer.
        return Outline(size, set())
    if call.name in _GATES and not _layers_fit(_GATES[call.name], arguments):
        raise InvalidCall(f"the state or the weights of {brief(call)} do not fit its layers")

    def shapes() -> dict[str, list[torch.Size]]:
        return {name: [t.shape for t in tensors_in(value)] for name, value in arguments.items()}

    before = shapes()
    too_large = InvalidCall(f"the recorded call {brief(call)} needs more memory than {_LIMIT}")
    if _broadcast_bytes(call, arguments) > MOST_BYTES:
        raise too_large
    if quantized.is_a_product(call):
        try:
            results = quantized.result_bytes(call, arguments)
        except InvalidCall as error:
            raise InvalidCall(f"PyTorch rejects the recorded call {brief(call)}: {error}") from None
        if results > MOST_BYTES:
            raise too_large
        return Outline(size + results, set(torch_private.out_names(op)))
    try:
        tensors = tensors_in(torch_private.call_by_name(op, arguments))
    except Exception as error:
        needs_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        if not (isinstance(error, NotImplementedError) or needs_values.intersection(op.tags)):
            reason = f"PyTorch rejects the recorded call {brief(call)}: {in_brief(error)}"
            raise InvalidCall(reason) from None
        # Any whole numbers may then be the shape of a result, as the `bins` of a histogram are.
        lists = (each if isinstance(each, list) else [each] for each in arguments.values())
        lengths = [math.prod(each) for each in lists if all(type(item) is int for item in each)]
        if max(lengths, default=0) * torch.int64.itemsize > MOST_BYTES:
            raise too_large from None
        return Outline(size, set(torch_private.out_names(op)))
    results = sum(each.nbytes for each in tensors)
    if max([results, *(View.of(t).span * t.itemsize for t in tensors if is_dense(t))]) > MOST_BYTES:
        raise too_large
    return Outline(size + results, {name for name, now in shapes().items() if now != before[name]})


def _layers_fit(gates: int, given: dict[str, Any]) -> bool:
    """PyTorch indexes a layer's states, weights and gates unchecked, even on meta tensors."""
    states = tensors_in(given["hx"])
    weights = tensors_in([given.get(n) for n in ("params", "w_ih", "w_hh", "b_ih", "b_hh")])
    if not states or not all(each.ndim and each.numel() for each in (*states, *weights)):
        return False
    width, hidden = states[0].shape[-1], states[-1].shape[-1]
    rows = [gates * hidden] * len(weights)
    if "params" in given:
        layers = given["num_layers"] * (2 if given["bidirectional"] else 1)
        if any(each.ndim != 3 or len(each) != layers for each in states) or layers > len(weights):
            return False
        projection = [width] if width != hidden else []
        rows = ([gates * hidden] * (4 if given["has_biases"] else 2) + projection) * layers
    return [len(each) for each in weights] == rows


def _broadcast_bytes(call: RecordedCall, arguments: dict[str, Any]) -> int:
    """An op such as `mse_loss` or `dist` works on its operands broadcast, and returns far less."""
    operands = tensors_in([arguments.get(name) for name in ("self", "other", "target", "mask")])
    if len(operands) > 1 and "matmul" not in call.name:
        with suppress(RuntimeError):
            shape = torch.broadcast_shapes(*(each.shape for each in operands))
            return math.prod(shape) * operands[0].itemsize
    return 0
