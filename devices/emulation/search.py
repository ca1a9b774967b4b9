"""The searchsorted kernel, and bucketize on top of it."""

import math

import numpy as np
import torch

from conformance.devices.emulation import cards, casts, chips, memory
from conformance.devices.emulation.dtypes import FLOATS, INTEGERS, Array

Input = torch.Tensor | float


def bucketize(
    input: Input,
    boundaries: torch.Tensor,
    *,
    out_int32: bool = False,
    right: bool = False,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    check_flat(boundaries)
    return run("bucketize", boundaries, input, out_int32, right, None, out)


def searchsorted(
    boundaries: torch.Tensor,
    input: Input,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    check_shapes(boundaries.shape, input.shape if isinstance(input, torch.Tensor) else ())
    return run("searchsorted", boundaries, input, out_int32, is_right(side, right), sorter, out)


def run(
    op: str,
    boundaries: torch.Tensor,
    input: Input,
    out_int32: bool,
    right: bool,
    sorter: torch.Tensor | None,
    out: torch.Tensor | None,
) -> torch.Tensor:
    operands = [boundaries, input] if isinstance(input, torch.Tensor) else [boundaries]
    card = cards.common(op, *operands, sorter, out)
    chips.installed.require(op, *(tensor.dtype for tensor in operands))
    index_dtype = torch.int32 if out_int32 else torch.int64
    if out is not None:
        check_out(out, index_dtype)
    edges, values = promote(boundaries, input)
    if sorter is not None:
        check_sorter(sorter, boundaries)
        edges = put_in_order(edges, sorter)
    return memory.deliver(casts.convert(find(edges, values, right), index_dtype), card, out)


def check_flat(boundaries: torch.Tensor) -> None:
    if boundaries.dim() != 1:
        raise RuntimeError(f"boundaries must be 1 dimension, but got dim({boundaries.dim()})")


def check_shapes(boundaries: tuple[int, ...], input: tuple[int, ...]) -> None:
    if not boundaries:
        raise RuntimeError("boundaries should have positive dimension, but got 0 dimension")
    if len(boundaries) > 1 and boundaries[:-1] != input[:-1]:
        raise RuntimeError(
            "boundaries should be 1 dimension, or match the input in all dimensions but the last"
        )


def check_out(out: torch.Tensor, index_dtype: torch.dtype) -> None:
    if out.dtype != index_dtype:
        raise RuntimeError(f"output tensor's dtype is wrong: {out.dtype}, not {index_dtype}")


def check_sorter(sorter: torch.Tensor, boundaries: torch.Tensor) -> None:
    if sorter.dtype != torch.int64:
        raise RuntimeError(f"sorter must be a tensor of long dtype but got {sorter.dtype}")
    if sorter.shape != boundaries.shape:
        raise RuntimeError("boundary and sorter must have the same size")


def is_right(side: str | None, right: bool) -> bool:
    if side not in (None, "left", "right"):
        raise RuntimeError(f"side can only be 'left' or 'right' but got {side}")
    if side == "left" and right:
        raise RuntimeError("side and right can't be set to opposites")
    return right or side == "right"


def common_dtype(boundaries: torch.Tensor, input: Input) -> torch.dtype:
    return torch.result_type(boundaries, input)


def values_of(input: Input) -> Array:
    return memory.read(input) if isinstance(input, torch.Tensor) else np.asarray(input)


def promote(boundaries: torch.Tensor, input: Input) -> tuple[Array, Array]:
    """Both operands, rounded to the dtype in which they are compared."""
    dtype = common_dtype(boundaries, input)
    values = values_of(input)
    if values.size and dtype not in FLOATS + INTEGERS:
        raise NotImplementedError(f"searchsorted is not implemented for {dtype}")
    edges = casts.convert(memory.read(boundaries), dtype)
    return casts.widen(edges), casts.widen(casts.convert(values, dtype))


def put_in_order(edges: Array, sorter: torch.Tensor) -> Array:
    order = memory.read(sorter)
    if order.size and not 0 <= order.min() <= order.max() < edges.shape[-1]:
        raise RuntimeError("sorter index out of range")
    return np.take_along_axis(edges, order, axis=-1)


def find(edges: Array, values: Array, right: bool) -> Array:
    if edges.size == 0 or values.size == 0:
        return np.zeros(values.shape, np.int64)
    if edges.ndim == 1 and is_sorted(edges):
        return np.asarray(np.searchsorted(edges, values, "right" if right else "left"))
    rows = math.prod(edges.shape[:-1])
    return bisect(edges.reshape(rows, -1), values.reshape(rows, -1), right).reshape(values.shape)


def is_sorted(edges: Array) -> bool:
    """Whether 1-D edges never fall, and hold no NaN."""
    return bool(edges[0] <= edges[-1] and (edges[:-1] <= edges[1:]).all())


def bisect(edges: Array, values: Array, right: bool) -> Array:
    """A binary search of each row of edges, for all that row's values in step."""
    length = edges.shape[1]
    start, end = np.zeros(values.shape, np.int64), np.full(values.shape, length)
    for _ in range(length.bit_length()):
        middle = (start + end) // 2
        edge = np.take_along_axis(edges, np.minimum(middle, length - 1), axis=1)
        goes_left = (edge > values if right else edge >= values) | (start == end)
        start, end = np.where(goes_left, start, middle + 1), np.where(goes_left, middle, end)
    return start
