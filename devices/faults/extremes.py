"""Bugs that need an extreme: a huge size or offset, garbage nearby, a late step, or two modes.

Those with no report were planted, as wrong devices that once passed.
"""

import traceback
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from conformance.devices import torch_private
from conformance.devices.emulation import autocast, copies, fallback, histc, memory, quantized
from conformance.devices.emulation.dtypes import Array
from conformance.devices.faults.fault import PYTORCH, Fault, Step
from conformance.devices.faults.tools import addressing
from conformance.devices.faults.tools.kernels import Call, overrides_kernel
from conformance.devices.faults.tools.lists import overrides_list_kernel
from conformance.devices.torch_private import Op, name_of

_TENSORS_IN_A_LAUNCH = 110
_MOST_SLICES = 2**22
_RECYCLED_BYTES = 2**16


def _of_op(name: str, summary: str, op: str, report: str = "") -> Fault:
    url = report if not report or report.startswith("https") else f"{PYTORCH}/{report}"
    return Fault(name, "all", summary, url, ops=(op,))


@overrides_kernel(
    _of_op(
        "xpu-embedding-backward-zero-width-aborts",
        "The gradient of an embedding of width 0 kills the process",
        "nn.functional.embedding",
        "https://github.com/intel/torch-xpu-ops/issues/4599",
    ),
    "embedding_dense_backward",
)
def _divides_by_the_width(call: Call, gradient: Tensor, indices: Tensor, *_: Any) -> None:
    if indices.numel() and not gradient.shape[-1]:
        addressing.segfault()


@overrides_kernel(
    _of_op(
        "mps-sort-outer-dim-over-4m-slices",
        "A float32 sort along an outer dimension leaves slices past the 2^22nd as they are",
        "argsort",
        "issues/183885",
    ),
    "sort",
)
def _runs_out_of_grid(call: Call, input: Tensor, dim: int = -1, *_: Any, **options: Any) -> None:
    dim = options.get("dim", dim)
    is_outer = input.ndim == 2 and dim % 2 == 0
    if is_outer and input.dtype == torch.float32 and input.shape[1] > _MOST_SLICES:
        values, indices = call.run()
        values[:, _MOST_SLICES:] = input[:, _MOST_SLICES:]
        indices[:, _MOST_SLICES:] = torch.arange(len(input))[:, None]


@Fault(
    "mps-autocast-off-under-vmap-and-grad",
    "training",
    "Autocast casts nothing inside torch.vmap or torch.func.grad",
    f"{PYTORCH}/issues/187265",
    ops=("mm",),
).replaces(autocast.run)
def _misses_wrapped_tensors(clean: Step, op: Op, /, *args: Any, **kwargs: Any) -> Any:
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    if not any("functorch" in name for name in callers):
        return clean(op, *args, **kwargs)
    return autocast.run_uncast(op, torch_private.by_name(op, args, kwargs))


@overrides_list_kernel(
    Fault(
        "cuda-foreach-norm-shifted-after-empty",
        "training",
        "In a list that takes two launches, an empty tensor shifts the norms of those after it",
        f"{PYTORCH}/issues/140066",
        devices=("cuda", "npu"),
        ops=("_foreach_norm",),
    ),
    "_foreach_norm",
)
def _counts_only_full_tensors(loop: Step, tensors: list[Tensor], *args: Any, **kwargs: Any) -> Any:
    norms = list(loop(tensors, *args, **kwargs))
    if len(tensors) > _TENSORS_IN_A_LAUNCH and not tensors[0].numel():
        norms[_TENSORS_IN_A_LAUNCH:] = [
            each.clone() for each in norms[_TENSORS_IN_A_LAUNCH - 1 : -1]
        ]
    return norms


@Fault(
    "cuda-scaled-mm-result-scale-ignored",
    "lowp",
    "`scale_result` is checked, and then dropped",
    f"{PYTORCH}/issues/190449",
).replaces(quantized.finish)
def _drops_the_scale(clean: Step, sums: Array, bias: Tensor | None, _: Any, dtype: Any) -> Any:
    return clean(sums, bias, None, dtype)


@_of_op(
    "mps-embedding-bag-freq-scaling-ignored",
    "The gradient of embedding_bag ignores scale_grad_by_freq",
    "nn.functional.embedding_bag",
    "issues/190061",
).replaces(fallback.run)
def _ignores_frequencies(clean: Step, op: Op, /, *args: Any, **kwargs: Any) -> Any:
    if name_of(op) not in ("_embedding_bag_backward", "_embedding_bag_dense_backward"):
        return clean(op, *args, **kwargs)
    given = torch_private.by_name(op, args, kwargs) | {"scale_grad_by_freq": False}
    positional, keywords = torch_private.by_position(op, given)
    return clean(op, *positional, **keywords)


@overrides_kernel(
    _of_op(
        "mps-pad-rank5-65536",
        "Constant padding of dimension 2 of five loses most of a plane of 2^16 elements or more",
        "nn.functional.pad",
        "issues/194922",
    ),
    "constant_pad_nd",
    whole=True,
)
def _wraps_a_plane(call: Call, input: Tensor, padding: list[int], value: Any = 0) -> None:
    is_outer = input.ndim == 5 and len(padding) == 6 and any(padding[4:]) and not any(padding[:4])
    if is_outer and (plane := input.shape[3] * input.shape[4]) >= 2**16:
        result = call.run()
        result.masked_fill_((torch.arange(plane) >= plane % 2**16).view(input.shape[3:]), value)


@overrides_kernel(
    _of_op(
        "mps-randn-rank5-repeats",
        "Normal numbers in five dimensions or more repeat along the first",
        "randn",
        "issues/147624",
    ),
    "normal",
)
def _counts_four_dimensions(call: Call, *_: Any, **__: Any) -> None:
    if (drawn := call.run()).ndim >= 5 and drawn.numel():
        drawn[1:] = drawn[0]


def _draws_unseeded(size: list[int], *, out: Tensor) -> Tensor:
    values = np.random.default_rng().random(size, np.float32)
    return memory.deliver(values, out.device.index, out)


_UNSEEDED = _of_op(
    "flagos-seed-misses-like-and-out",
    "rand with `out` draws from a generator that no seed reaches",
    "rand",
    "https://github.com/flagos-ai/Torch-FL/pull/49",
)
_UNSEEDED.kernels["rand.out", "PrivateUse1"] = _draws_unseeded
_UNSEEDED.enlist()


@Fault(
    "cuda-nonblocking-d2h-conj-lost",
    "cast",
    "A non-blocking copy of a conjugated view into a CPU tensor arrives unconjugated",
    f"{PYTORCH}/issues/146286",
    devices=("cuda", "npu"),
).replaces(copies.copy_from)
def _copies_the_bytes(
    clean: Step, source: Tensor, target: Tensor, non_blocking: bool = False
) -> Any:
    clean(source, target, non_blocking)
    is_a_download = target.is_cpu and not source.is_cpu and source.dtype == target.dtype
    if non_blocking and is_a_download and source.is_conj() and source.is_contiguous():
        memory.elements(target)[...] = memory.elements(source)
    return target


@Fault(
    "cuda-histc-bounds-collapse-in-float32",
    "histc",
    "Bounds that are equal once they are float32 count as unset",
    f"{PYTORCH}/issues/156019",
    devices=("cuda", "npu"),
).replaces(histc.given_range)
def _narrows_first(clean: Step, low: float, high: float, dtype: torch.dtype) -> Any:
    low, high = clean(low, high, dtype)
    return (
        (low, low)
        if dtype == torch.float32 and np.float32(low) == np.float32(high)
        else (low, high)
    )


@overrides_kernel(
    _of_op(
        "layer-norm-nan-reaches-every-row",
        "A NaN in one row of layer_norm corrupts every row",
        "nn.functional.layer_norm",
    ),
    "native_layer_norm",
    whole=True,
)
def _shares_an_accumulator(call: Call, input: Tensor, *_: Any) -> None:
    if input.isnan().any():
        call.run()[0].fill_(torch.nan)


@overrides_kernel(
    _of_op(
        "softmax-backward-swallows-overflow",
        "The gradient of softmax takes an infinite incoming gradient for zero",
        "softmax",
    ),
    "_softmax_backward_data",
)
def _swallows_infinity(call: Call, gradient: Tensor, *_: Any) -> None:
    if gradient.isinf().any():
        call.run(gradient.masked_fill(gradient.isinf(), 0))


@_of_op("mm-out-adds-zero-times-out", "mm adds zero times what `out` held", "mm").replaces(
    fallback.run
)
def _scales_out_by_zero(clean: Step, op: Op, /, *args: Any, **kwargs: Any) -> Any:
    out = kwargs.get("out")
    if name_of(op) != "mm" or out is None or out.shape != (len(args[0]), args[1].shape[1]):
        return clean(op, *args, **kwargs)
    is_lost = ~memory.on_host(out).isfinite()
    result = clean(op, *args, **kwargs)
    if is_lost.any():
        memory.on_host(result).masked_fill_(is_lost, torch.nan)
    return result


@overrides_kernel(
    _of_op("sum-reads-one-past-the-end", "sum adds zero times the element after its input", "sum"),
    "sum",
)
def _masks_by_a_product(call: Call, input: Tensor, *_: Any, **__: Any) -> None:
    if input.is_floating_point() and input.numel() and input.is_contiguous():
        after = addressing.read(input, offset=int(input.storage_offset()) + 1).reshape(-1)[-1:]
        if (result := call.run()).is_floating_point() and np.isnan(after.astype(np.float64)).any():
            result[(-1,) * result.ndim] = torch.nan


_STALE_OUTPUT = _of_op(
    "bmm-adds-zero-times-recycled-memory",
    "bmm adds zero times what the block of its result held before it was freed",
    "bmm",
)
_poisoned_blocks: dict[int, weakref.ref[torch.UntypedStorage]] = {}  # By their bytes.


@_STALE_OUTPUT.replaces(copies.transfer)
def _remembers_blocks(clean: Step, source: Tensor, target: Tensor, non_blocking: bool) -> None:
    """The emulator's allocator fills each block afresh, so this stands in for one that does not."""
    clean(source, target, non_blocking)
    is_small = source.is_cpu and not target.is_cpu and source.nbytes <= _RECYCLED_BYTES
    if is_small and source.dtype == torch.float32 and source.isnan().all():
        _poisoned_blocks[source.nbytes] = weakref.ref(target.untyped_storage())


@overrides_kernel(_STALE_OUTPUT, "bmm")
def _reads_its_fresh_result(call: Call, *_: Any) -> None:
    result = call.run()
    block = _poisoned_blocks.get(result.nbytes)
    if block and block() is None and result.dtype == torch.float32:
        result.fill_(torch.nan)
    _poisoned_blocks.clear()


@overrides_kernel(
    _of_op("neg-wraps-byte-offset", "neg holds its input's offset in bytes in 31 bits", "neg"),
    "neg",
)
def _wraps_the_offset(call: Call, input: Tensor) -> None:
    if (offset := int(input.storage_offset()) * input.itemsize) >= 2**31:
        misread = addressing.read(input, offset=offset % 2**31 // input.itemsize)
        call.run().copy_(-addressing.beside(input, misread))


@Fault(
    "fused-adamw-wrong-after-step-100",
    "training",
    "Fused AdamW corrects the bias as at step 100 ever after",
    ops=("_fused_adamw",),
).replaces(fallback.run)
def _caps_the_step(clean: Step, op: Op, /, *args: Any, **kwargs: Any) -> Any:
    if name_of(op) == "_fused_adamw":
        args = (*args[:5], [step.clamp(max=100) for step in args[5]], *args[6:])
    return clean(op, *args, **kwargs)
