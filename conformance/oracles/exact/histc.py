"""Judges histc: each element is in its true bin, or in a neighbour if rounding can put it there."""

import math

import numpy as np
import torch

from conformance.errors import InvalidCall
from conformance.oracles.expected import Bounds, ExpectedTensor, Freedom
from conformance.torchapi.dtypes import Array, Format, format_of, is_inexact, numbers, numpy_dtype

# (x - low) * bins / (high - low), in any order or by a reciprocal, rounds at most six times.
_ROUNDINGS = 6


def histc(input: torch.Tensor, bins: int = 100, min: float = 0, max: float = 0) -> ExpectedTensor:
    values = numbers(input)
    low, high = _range(values, min, max)
    if bins <= 0 or not -math.inf < low <= high < math.inf:
        raise InvalidCall("histc takes a positive number of bins and a finite, ordered range")
    ranges = [(float(low), float(high))]
    if is_inexact(input.dtype):
        # A kernel may keep the bounds in float64, or round them to float32 or the input's dtype.
        for dtype in {input.dtype, torch.promote_types(input.dtype, torch.float32)}:
            rounded = format_of(dtype).round(np.array(ranges[0]))
            if np.isfinite(rounded).all():
                ranges.append((float(rounded[0]), float(rounded[1])))
    else:  # Measured from `low` in exact arithmetic, which large int64 values need.
        exact = values.astype(object) if values.itemsize == 8 else values.astype(np.int64)
        values = (exact - int(low)).astype(np.float64)
        ranges = [(0.0, float(int(high) - int(low)))]
    working = format_of(torch.float64 if input.dtype == torch.float64 else torch.float32)

    distinct, repeats = np.unique(values, return_counts=True)
    inside = np.array([(start <= distinct) & (distinct <= end) for start, end in ranges])
    counted = inside.any(axis=0)
    distinct, repeats, certain = distinct[counted], repeats[counted], inside[:, counted].all(axis=0)
    reaches = [_reach(distinct, bins, start, end, working) for start, end in set(ranges)]
    first, last = np.min(reaches, axis=(0, 1)), np.max(reaches, axis=(0, 1))

    def up_to_each_bin(bin_of: Array, which: Array | np.bool_ | bool = True) -> Array:
        return np.bincount(bin_of, repeats * which, bins + 1)[:bins].cumsum().astype(np.int64)

    totals = Bounds(up_to_each_bin(last, certain), up_to_each_bin(first))
    fewest = np.diff(up_to_each_bin(first, certain & (first == last)), prepend=0)
    most = totals.high - up_to_each_bin(last + 1)
    edge = Freedom(
        "a value on an inexact bin edge",
        fewest < most,
        lambda: {
            "upper bin": np.diff(up_to_each_bin(last), prepend=0)[fewest < most],
            "lower bin": np.diff(totals.high, prepend=0)[fewest < most],
        },
    )
    counts, are_exact = _as_dtype(fewest, most, input.dtype)
    return ExpectedTensor(input.dtype, (bins,), counts, totals if are_exact else None, (edge,))


def _range(values: Array, low: float, high: float) -> tuple[float, float]:
    if low == high and values.size:
        low, high = values.min().item(), values.max().item()
    return (low - 1, high + 1) if low == high else (low, high)


def _reach(values: Array, bins: int, low: float, high: float, working: Format) -> Array:
    """Finds the first and the last bin that each value may be put in."""
    if low == high:  # Rounding closed the range.
        return np.array([np.zeros(values.shape), np.full(values.shape, bins - 1)], np.int64)
    if math.isinf(high - low):
        values, low, high = values / 2, low / 2, high / 2
    span = high - low
    position = (values - low) / span * bins
    # A kernel that compares with rounded edges is off by one more rounding, of an edge.
    edge = float(working.spacing(np.abs([low, high])).max())
    slack = bins * (_ROUNDINGS * working.roundoff + 4 * 2.0**-53 + edge / span)
    slack_of = np.where(_is_exact(values, bins, low, span, edge, working), 0.0, slack)
    ends = np.floor([position - slack_of, position + slack_of])
    reach: Array = np.clip(ends, 0, bins - 1).astype(np.int64)
    return reach


def _is_exact(
    values: Array, bins: int, low: float, span: float, edge: float, working: Format
) -> Array:
    """Masks where no formula rounds: scaling by powers of two, from edges that the format holds."""
    width = span / bins
    if any(math.frexp(size)[0] != 0.5 for size in (span, bins)) or width < edge or low % width:
        return np.zeros(values.shape, bool)
    offset = working.round(values - low)
    exact: Array = (offset + low == values) & (offset - values == -low)
    return exact


def _as_dtype(fewest: Array, most: Array, dtype: torch.dtype) -> tuple[Bounds, bool]:
    """Rounds the counts once, as the result holds them, and tells whether that lost nothing."""
    if is_inexact(dtype):
        result = format_of(dtype)
        counts = Bounds(result.round(fewest), result.round(most))
        return counts, bool(most.max() <= 2**result.precision)
    limits, integer = torch.iinfo(dtype), numpy_dtype(dtype)
    overflow = most > limits.max  # Undefined, as in a cast.
    low, high = np.where(overflow, limits.min, fewest), np.where(overflow, limits.max, most)
    return Bounds(low.astype(integer), high.astype(integer)), not overflow.any()
