"""Judges bincount, whose counts are exact, and whose weights may be summed in any order."""

import numpy as np
import torch

from conformance.errors import InvalidCall, TooLarge
from conformance.oracles.expected import Bounds, ExpectedTensor
from conformance.torchapi.dtypes import Array, Format, format_of, is_inexact, numbers, numpy_dtype

_MOST_BINS = 2**45  # Of 8 bytes each, they fill the 48 bits that processors have for addresses.


def bincount(
    input: torch.Tensor,
    weights: torch.Tensor | None = None,
    minlength: int = 0,
    *,
    sum_dtype: torch.dtype | None = None,
) -> ExpectedTensor:
    """`sum_dtype` stands in for PyTorch's choice of a weighted result's dtype."""
    bins = numbers(input).astype(np.int64)
    if input.ndim != 1 or minlength < 0 or (bins < 0).any():
        raise InvalidCall("bincount takes a 1-d non-negative input and a non-negative minlength")
    if max(int(bins.max(initial=0)) + 1, minlength) > _MOST_BINS:
        raise TooLarge("bincount would have more bins than any memory holds")
    counts = np.bincount(bins, minlength=minlength)
    if weights is None or (bins.size == 0 and sum_dtype is None):
        return ExpectedTensor(torch.int64, counts.shape, Bounds(counts, counts))
    if weights.shape != input.shape:
        raise InvalidCall("bincount takes one weight for each element")
    dtype = sum_dtype or (torch.float32 if weights.dtype == torch.float32 else torch.float64)
    terms = numbers(weights)
    if is_inexact(dtype):
        sums = _sum_in_any_order(bins, terms.astype(np.float64), counts, format_of(dtype))
        return ExpectedTensor(dtype, counts.shape, sums)
    totals = np.zeros(counts.shape, np.int64)
    np.add.at(totals, bins, terms)
    wrapped = (totals != 0 if dtype == torch.bool else totals).astype(numpy_dtype(dtype))
    return ExpectedTensor(dtype, counts.shape, Bounds(wrapped, wrapped))


def _sum_in_any_order(bins: Array, terms: Array, counts: Array, result: Format) -> Bounds:
    """Applies Higham's bound: n - 1 roundings, each relative to at most the sum of magnitudes."""
    finite = np.where(np.isfinite(terms), terms, 0.0)
    with np.errstate(all="ignore"):
        sums = np.bincount(bins, terms, counts.size).astype(np.float64)
        magnitude = np.bincount(bins, np.abs(finite), counts.size)
        # The float64 part covers these sums' own error, and the conversion of int64 weights.
        drift = (counts - 1) * result.roundoff + 2 * counts * 2.0**-53
        # Atomic adders flush a subnormal partial sum.
        error = magnitude * drift / (1 - drift) + counts * result.smallest_normal
        exact = (counts <= 1) | (magnitude < _quantum(finite, result) * 2.0**result.precision)
        error = np.where(exact, 0.0, error)
        overflows = ~exact & ((drift >= 1) | (magnitude + error > result.largest))
        low = np.where(overflows, -np.inf, result.round(sums - error, np.ceil))
        high = np.where(overflows, np.inf, result.round(sums + error, np.floor))
    return Bounds(np.where(low == 0, -0.0, low), high + 0.0, or_nan=overflows)


def _quantum(terms: Array, result: Format) -> float:
    """Finds the largest power of two that divides every term. Small sums of these never round."""
    fraction, exponent = np.frexp(terms[terms != 0])
    digits = np.ldexp(fraction, 53).astype(np.int64)
    steps = np.ldexp((digits & -digits).astype(np.float64), exponent - 53)
    quantum = float(steps.min(initial=result.largest * result.roundoff))
    return quantum if quantum >= result.smallest_normal else 0.0
