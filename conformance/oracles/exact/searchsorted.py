"""Judges searchsorted and bucketize: one index is right, unless the boundaries are out of order."""

import bisect
import math

import numpy as np
import torch

from conformance.errors import InvalidCall
from conformance.oracles.expected import Bounds, ExpectedTensor, Freedom
from conformance.torchapi.dtypes import Array, numbers, numpy_dtype, roundings


def bucketize(
    input: torch.Tensor | float,
    boundaries: torch.Tensor,
    out_int32: bool = False,
    right: bool = False,
) -> ExpectedTensor:
    if boundaries.ndim != 1:
        raise InvalidCall("bucketize takes 1-d boundaries")
    return searchsorted(boundaries, input, out_int32, right)


def searchsorted(
    sorted_sequence: torch.Tensor,
    input: torch.Tensor | float,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: torch.Tensor | None = None,
) -> ExpectedTensor:
    common = torch.result_type(sorted_sequence, input)
    if not isinstance(input, torch.Tensor):
        input = torch.tensor(input, dtype=torch.float64 if type(input) is float else torch.int64)
    _validate(sorted_sequence, input, sorter)
    right = right or side == "right"
    rows, length = math.prod(sorted_sequence.shape[:-1]), sorted_sequence.shape[-1]
    per_row = input.numel() // rows if rows else 0

    readings = [(numbers(sorted_sequence), numbers(input))]
    if sorted_sequence.dtype != input.dtype:
        readings = list(zip(*(_promoted(each, common) for each in readings[0]), strict=True))
    ends = []
    for flat_boundaries, flat_values in readings:
        boundaries = flat_boundaries.reshape(rows, length)
        values = flat_values.reshape(rows, per_row)
        if sorter is not None:
            boundaries = np.take_along_axis(boundaries, numbers(sorter).reshape(rows, length), 1)
        ends.append(_search(boundaries, values, right))
    low, high = np.min(ends, axis=(0, 1)), np.max(ends, axis=(0, 1))

    unsorted = ends[-1][0] < ends[-1][1]
    freedom = Freedom(
        "boundaries that are unsorted or hold NaN",
        unsorted,
        lambda: {
            name: all_[unsorted] for name, all_ in _methods(boundaries, values, right).items()
        },
    )
    dtype = torch.int32 if out_int32 else torch.int64
    return ExpectedTensor(dtype, tuple(input.shape), Bounds(low, high), freedoms=(freedom,))


def _promoted(values: Array, dtype: torch.dtype) -> list[Array]:
    """PyTorch compares in the promoted dtype, which can lose digits. Losing none is as good."""
    exact = _exact_keys(values)
    if not dtype.is_floating_point:
        return [exact, values.astype(numpy_dtype(dtype))]
    return [exact, *roundings(values, dtype)]


def _exact_keys(values: Array) -> Array:
    """Makes keys that put int64 and floats in one exact order, with no need of a wider float.

    Each is complex: the nearest float64, and what that leaves over. numpy orders them by both.
    """
    if values.dtype != np.int64:
        return values.astype(np.complex128)
    upper, lower = (values >> 32) * 2.0**32, (values & 0xFFFFFFFF).astype(np.float64)
    nearest = upper + lower
    keys: Array = nearest + 1j * (upper - nearest + lower)
    return keys


def _validate(boundaries: torch.Tensor, input: torch.Tensor, sorter: torch.Tensor | None) -> None:
    rows_match = input.ndim > 0 and boundaries.shape[:-1] == input.shape[:-1]
    if boundaries.ndim == 0 or (boundaries.ndim > 1 and not rows_match):
        raise InvalidCall("searchsorted takes one row of boundaries, or one for each row of input")
    if sorter is not None:
        order = numbers(sorter)
        if sorter.shape != boundaries.shape or ((order < 0) | (order >= sorter.shape[-1])).any():
            raise InvalidCall("a sorter holds one index in range for each boundary")


def _search(boundaries: Array, values: Array, right: bool) -> Array:
    """Finds the least and greatest acceptable index of each value. numpy also sorts NaN last."""
    ends = np.zeros((2, *values.shape), np.int64)
    for row, (sequence, wanted) in enumerate(zip(boundaries, values, strict=True)):
        if (sequence[:-1] <= sequence[1:]).all() and not np.isnan(sequence).any():
            ends[:, row] = np.searchsorted(sequence, wanted, "right" if right else "left")
        else:
            ends[1, row] = sequence.size
    return ends.reshape(2, values.size)


def _methods(boundaries: Array, values: Array, right: bool) -> dict[str, Array]:
    """Works out what two common kernels give."""
    searched, counted = [], []
    for sequence, wanted in zip(boundaries, values, strict=True):
        for value in wanted:
            follows = sequence > value if right else sequence >= value
            searched.append(bisect.bisect_left(follows, True))
            counted.append(np.count_nonzero(sequence <= value if right else sequence < value))
    return {"binary search": np.array(searched), "counts smaller boundaries": np.array(counted)}
