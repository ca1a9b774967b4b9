"""Bugs in bincount."""

import numpy as np
import torch

from conformance.devices.emulation import bincount, cards, memory
from conformance.devices.emulation.dtypes import Array
from conformance.devices.faults.fault import FLAGGEMS, PYTORCH, Fault, Step
from conformance.devices.faults.tools import addressing

Weights = torch.Tensor | None


def _add_where(clean: Step, kept: Array, bins: Array, addends: Array, length: int) -> object:
    """Add up only the `kept` elements, and of them only those that land in the result."""
    kept = kept & (bins >= 0) & (bins < length)
    return clean(bins[kept], np.broadcast_to(addends, bins.shape)[kept], length)


@Fault(
    "cuda-bincount-uint8-bounds-overflow",
    "bincount",
    "The number of bins is held in the input's dtype, where 256 is 0 in uint8",
    f"{PYTORCH}/pull/76979",
    devices=("cuda", "npu"),
).replaces(bincount.add_up)
def _bound_overflows(clean: Step, indices: Array, addends: Array, length: int) -> object:
    bound = int(np.asarray(length).astype(indices.dtype))
    bins = indices.astype(np.int64) * length // max(bound, 1)
    return _add_where(clean, indices <= bound, bins, addends, length)


@Fault(
    "cpu-bincount-strided-input",
    "bincount",
    "The input's stride is ignored, so its neighbours in the storage are counted",
    f"{PYTORCH}/issues/15058",
).replaces(bincount.kernel)
def _ignores_stride(
    clean: Step, input: torch.Tensor, weights: Weights = None, minlength: int = 0
) -> object:
    right = clean(input, weights, minlength)
    if input.is_contiguous():
        return right
    stray = addressing.read_densely(input).astype(np.int64).clip(0, len(right) - 1)
    return clean(addressing.beside(input, stray), weights, len(right))


@Fault(
    "bincount-empty-input-rejected",
    "bincount",
    "An empty input fails the check for negative values",
    f"{PYTORCH}/issues/9756",
).replaces(bincount.check)
def _rejects_empty(clean: Step, input: torch.Tensor, weights: Weights, minlength: int) -> None:
    clean(input, weights, minlength)
    if input.numel() == 0:
        raise RuntimeError(bincount.BAD_INPUT)


@Fault(
    "openvino-bincount-int-weights-dtype",
    "bincount",
    "int32 and int64 weights are summed in their own dtype, not in float64",
    "https://github.com/openvinotoolkit/openvino/pull/34485",
).replaces(bincount.sum_dtype)
def _keeps_integer_dtype(clean: Step, weights: torch.dtype) -> object:
    return weights if weights in (torch.int32, torch.int64) else clean(weights)


@Fault(
    "cuda-bincount-int32-product-overflows",
    "bincount",
    "For int32 input, value times number of bins overflows on the way to the bin",
    f"{PYTORCH}/issues/25747",
    devices=("cuda", "npu"),
    blind=True,
).replaces(bincount.add_up)
def _product_overflows(clean: Step, indices: Array, addends: Array, length: int) -> object:
    if indices.dtype != np.int32:
        return clean(indices, addends, length)
    products = (indices.astype(np.int64) * length).astype(np.int32).astype(np.int64)
    return _add_where(clean, products >= 0, products // length, addends, length)


@Fault(
    "paddle-bincount-recounts-later-blocks",
    "bincount",
    "With more than one block of 512 threads, a needless loop counts later elements again",
    "https://github.com/PaddlePaddle/Paddle/pull/56941",
    blind=True,
).replaces(bincount.add_up)
def _recounts(clean: Step, indices: Array, addends: Array, length: int) -> object:
    visits = np.r_[0 : len(indices), 512 : len(indices)]
    return clean(indices[visits], np.broadcast_to(addends, indices.shape)[visits], length)


@Fault(
    "musa-bincount-half-weights-rejected",
    "bincount",
    "float16 and bfloat16 weights raise, where they should be widened",
    f"{FLAGGEMS}/pull/4756",
    blind=True,
).replaces(bincount.sum_dtype)
def _rejects_half_weights(clean: Step, weights: torch.dtype) -> object:
    if weights in (torch.float16, torch.bfloat16):
        raise RuntimeError(f"expected float32 weights, not {weights}")
    return clean(weights)


@Fault(
    "cupynumeric-bincount-trusts-minlength",
    "bincount",
    "A positive minlength is taken as the length, even when a value lies beyond it",
    "https://github.com/nv-legate/cupynumeric/pull/523",
    blind=True,
).replaces(bincount.kernel)
def _trusts_minlength(
    clean: Step, input: torch.Tensor, weights: Weights = None, minlength: int = 0
) -> object:
    right = clean(input, weights, minlength)
    return addressing.beside(right, memory.read(right)[: minlength or None])


@Fault(
    "cpu-bincount-weights-rank-unchecked",
    "bincount",
    "Only the weights' first size is checked, so a matrix passes, and an empty one crashes",
    f"{PYTORCH}/issues/78122",
    blind=True,
).replaces(bincount.kernel)
def _checks_first_size_only(
    clean: Step, input: torch.Tensor, weights: Weights = None, minlength: int = 0
) -> object:
    if weights is not None and weights.dim() > 1 and weights.shape[:1] == input.shape:
        if input.numel() > weights.numel():
            addressing.segfault()
        weights = addressing.beside(weights, memory.read(weights).reshape(-1)[: len(input)])
    return clean(input, weights, minlength)


_NEGATIVES_DROPPED = Fault(
    "xla-bincount-negatives-dropped",
    "bincount",
    "Negative values are not checked for, and the scatter drops them",
    "https://github.com/tensorflow/tensorflow/pull/120032",
    blind=True,
)


@_NEGATIVES_DROPPED.replaces(bincount.count_bins)
def _negatives_unchecked(clean: Step, indices: Array, minlength: int) -> object:
    return clean(np.maximum(indices, 0), minlength)


@_NEGATIVES_DROPPED.replaces(bincount.add_up)
def _drops_negatives(clean: Step, indices: Array, addends: Array, length: int) -> object:
    return _add_where(clean, indices >= 0, indices, addends, length)


@Fault(
    "cpu-bincount-int64-max-crashes",
    "bincount",
    "The largest int64 plus 1 wraps, so too few bins are allocated and the process crashes",
    f"{PYTORCH}/issues/136720",
    blind=True,
).replaces(bincount.count_bins)
def _length_wraps(clean: Step, indices: Array, minlength: int) -> object:
    length = clean(indices, minlength)
    if length == 2**63:
        addressing.segfault()
    return length


@Fault(
    "nd4j-bincount-minlength-ignored",
    "bincount",
    "The result's length comes from the largest value alone, and minlength pads nothing",
    "https://github.com/deeplearning4j/deeplearning4j/pull/5509",
    blind=True,
).replaces(bincount.count_bins)
def _never_pads(clean: Step, indices: Array, minlength: int) -> object:
    return clean(indices, 0)


@Fault(
    "numba-bincount-byte-weights-wrap",
    "bincount",
    "int8 and uint8 weights are summed in one byte, and wrap",
    "https://github.com/numba/numba/issues/4169",
    blind=True,
).replaces(bincount.sum_dtype)
def _sums_in_a_byte(clean: Step, weights: torch.dtype) -> object:
    return weights if weights in (torch.int8, torch.uint8) else clean(weights)


@Fault(
    "tilekernels-counts-on-current-card",
    "bincount",
    "With no device guard, the counts are allocated on the current card, not the input's",
    "https://github.com/deepseek-ai/TileKernels/issues/28",
    blind=True,
).replaces(cards.common)
def _has_no_guard(clean: Step, op: str, *tensors: torch.Tensor | None) -> object:
    card = clean(op, *tensors)
    return cards.current() if op == "bincount" else card
