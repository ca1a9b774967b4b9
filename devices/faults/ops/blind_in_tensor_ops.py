"""Blind bugs in elementwise ops, reductions, sorting, indexing and factories."""

import math
from typing import Any

import torch
from torch import Tensor

from conformance.devices.emulation import memory
from conformance.devices.faults import wild
from conformance.devices.faults.fault import FLAGGEMS, PYTORCH, Fault
from conformance.devices.faults.ops.hook import Call, strikes
from conformance.devices.faults.ops.tensors import misread

_UNARY = ("neg", "exp", "log", "sqrt", "sin", "cos", "tanh")
_SPANS_BLOCKS = 2**17
_MOST_SELECTED = 16


@strikes(
    Fault(
        "mps-unary-out-strides-ignored",
        "all",
        "From a contiguous input, a unary op fills a transposed `out` in the order of its storage",
        f"{PYTORCH}/issues/100764",
        blind=True,
        ops=_UNARY,
    ),
    *_UNARY,
)
def _fills_out_in_order(call: Call, input: Tensor) -> None:
    result = call.run()
    if input.is_contiguous() and not result.is_contiguous() and memory.is_dense(result):
        wild.write_densely(result, memory.read(result).copy())


@strikes(
    Fault(
        "mps-gelu-tanh-overflows",
        "all",
        "The tanh form of gelu divides two float32 exponentials, which gives NaN above about 10",
        f"{PYTORCH}/issues/186278",
        blind=True,
        ops=("nn.functional.gelu",),
    ),
    "gelu",
)
def _tanh_overflows(call: Call, input: Tensor, approximate: str = "none") -> None:
    if approximate == "tanh" and input.dtype != torch.float64:
        result, x = call.run(), input.float()
        inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
        result.masked_fill_((2 * inner).exp().isinf(), math.nan)


@strikes(
    Fault(
        "cuda-prod-large-is-zero",
        "all",
        "A product long enough to span several blocks combines their results starting from 0",
        f"{PYTORCH}/issues/15647",
        devices=("cuda", "npu"),
        blind=True,
        ops=("prod",),
    ),
    "prod",
)
def _starts_from_zero(call: Call, input: Tensor, *_: Any, **__: Any) -> None:
    result = call.run()
    if input.numel() >= _SPANS_BLOCKS * result.numel():
        result.zero_()


@strikes(
    Fault(
        "cuda-logcumsumexp-adjacent-minus-inf",
        "all",
        "Along the last of several dimensions, two adjacent -inf combine to NaN",
        f"{PYTORCH}/issues/52213",
        devices=("cuda", "npu"),
        blind=True,
        ops=("logcumsumexp",),
    ),
    "_logcumsumexp",
)
def _subtracts_infinities(call: Call, input: Tensor, dim: int) -> None:
    if input.dim() > 1 and dim in (-1, input.dim() - 1) and input.is_floating_point():
        lowest = input.isneginf()
        call.run()[..., 1:].masked_fill_(lowest[..., 1:] & lowest[..., :-1], math.nan)


@strikes(
    Fault(
        "mps-topk-stops-at-16",
        "all",
        "topk finds 16 elements at most, and the other values and indices are 0",
        f"{PYTORCH}/issues/78915",
        blind=True,
        ops=("topk",),
    ),
    "topk",
)
def _selects_sixteen(call: Call, input: Tensor, k: int, dim: int = -1, *_: Any) -> None:
    if k > _MOST_SELECTED:
        for result in call.run():
            result.narrow(dim, _MOST_SELECTED, k - _MOST_SELECTED).zero_()


@strikes(
    Fault(
        "cuda-median-ignores-strides",
        "all",
        "A median along a dimension reads an input with gaps as if it were contiguous",
        f"{PYTORCH}/issues/46814",
        devices=("cuda", "npu"),
        blind=True,
        ops=("median",),
    ),
    "median",
)
def _median_ignores_gaps(call: Call, input: Tensor, dim: int | None = None, *_: Any) -> None:
    if dim is not None and not memory.is_dense(input) and input.stride(dim) > 1:
        call.run(misread(input))


@strikes(
    Fault(
        "flaggems-scatter-add-expanded-index",
        "all",
        "A 2-D scatter_add_ reads an expanded index as if it were contiguous",
        f"{FLAGGEMS}/issues/6448",
        blind=True,
        ops=("scatter_add",),
    ),
    "scatter_add",
)
def _index_taken_as_dense(call: Call, input: Tensor, dim: int, index: Tensor, _: Tensor) -> None:
    if call.in_place and input.dim() == 2 and 0 in index.stride() and not index.is_contiguous():
        call.run(input, dim, misread(index).clamp(0, input.shape[dim] - 1))


@strikes(
    Fault(
        "flaggems-index-skipped-dim-rejected",
        "all",
        "Indexing fails when a whole dimension is taken before an index tensor",
        f"{FLAGGEMS}/issues/724",
        blind=True,
        ops=("__getitem__",),
    ),
    "index",
)
def _needs_every_index(call: Call, input: Tensor, indices: list[Tensor | None]) -> None:
    if any(index is None for index in indices):
        raise RuntimeError("an index that is None has no shape")


@strikes(
    Fault(
        "cuda-triangle-of-column-swapped",
        "all",
        "With equal strides, as a single column has, triu and tril take rows for columns",
        f"{PYTORCH}/issues/15226",
        devices=("cuda", "npu"),
        blind=True,
        ops=("triu", "tril"),
    ),
    "triu",
    "tril",
)
def _swaps_axes(call: Call, input: Tensor, diagonal: int = 0) -> None:
    if input.dim() == 2 and input.shape[1] == 1 and input.stride(0) == input.stride(1):
        call.run().copy_(getattr(input.T, call.name)(diagonal).T)


@strikes(
    Fault(
        "mps-linspace-integer-ends-kept-fractional",
        "all",
        "An integer linspace steps between its ends as given, where they should be truncated",
        f"{PYTORCH}/issues/137635",
        blind=True,
        ops=("linspace",),
    ),
    "linspace",
)
def _keeps_fractions(call: Call, start: Any, end: Any, steps: int, **_: Any) -> None:
    result = call.run()
    is_integer = not (result.is_floating_point() or result.is_complex())
    if is_integer and any(isinstance(value, float) and value % 1 for value in (start, end)):
        result.copy_(torch.linspace(start, end, steps, dtype=torch.float32, device=memory.CPU))


@strikes(
    Fault(
        "mps-randperm-two-ascending-runs",
        "all",
        "randperm sorts keys that are 0 or 1, so that its result is two ascending runs",
        f"{PYTORCH}/issues/104170",
        blind=True,
        ops=("randperm",),
    ),
    "randperm",
)
def _sorts_coin_flips(call: Call, *_: Any, **__: Any) -> None:
    result = call.run()
    result.copy_((result.long() % 2).argsort(stable=True))
