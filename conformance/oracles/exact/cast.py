"""Judges casts, which truncate to integers, round to floats, and wrap between integers."""

import numpy as np
import torch

from conformance.oracles.expected import Bounds, ExpectedTensor, Freedom
from conformance.torchapi.dtypes import (
    E8M0,
    Array,
    format_of,
    is_inexact,
    numbers,
    numpy_dtype,
    roundings,
)

_Converted = tuple[Bounds, tuple[Freedom, ...]]


def cast(input: torch.Tensor, dtype: torch.dtype) -> ExpectedTensor:
    values = np.minimum(numbers(input), 1) if input.dtype == torch.bool else numbers(input)
    freedoms: tuple[Freedom, ...] = ()
    if dtype == torch.bool:
        truth = (values != 0).reshape(-1, 1 + input.is_complex()).any(axis=1).astype(np.uint8)
        return ExpectedTensor(dtype, tuple(input.shape), Bounds(truth, truth))
    if input.is_complex() and not dtype.is_complex:
        values = values[::2]
    if dtype == E8M0:
        bounds = _to_power_of_two(values.astype(np.float64))
    elif is_inexact(dtype):
        bounds, freedoms = _to_float(values, dtype)
    elif is_inexact(input.dtype):
        bounds, freedoms = _truncate(values, dtype)
    else:
        wrapped = values.astype(numpy_dtype(dtype))
        bounds = Bounds(wrapped, wrapped)
    if dtype.is_complex and not input.is_complex():
        bounds, freedoms = Bounds(_pair(bounds.low, -0.0), _pair(bounds.high, 0.0)), ()
    return ExpectedTensor(dtype, tuple(input.shape), bounds, freedoms=freedoms)


def _pair(real: Array, imaginary: float) -> Array:
    return np.stack([real, np.full_like(real, imaginary)], axis=1).reshape(-1)


def _to_float(values: Array, dtype: torch.dtype) -> _Converted:
    target = format_of(dtype)
    once, twice = roundings(values, dtype)
    low, high = np.minimum(once, twice), np.maximum(once, twice)
    differ = low < high
    rounding = Freedom(
        "rounding to a narrow float",
        differ,
        lambda: {"rounds once": once[differ], "rounds through float32": twice[differ]},
    )
    if target.has_infinity:
        return Bounds(low, high), (rounding,)
    # PyTorch has given both NaN and the largest value, by version and by format.
    overflow = np.isinf(low) | np.isinf(high)
    low, high = (np.clip(end, -target.largest, target.largest) for end in (low, high))
    overflowing = Freedom(
        "overflow of a float8 with no infinity",
        overflow,
        lambda: {"saturates": high[overflow], "gives NaN": high[overflow] * np.nan},
    )
    return Bounds(low, high, or_nan=overflow), (rounding, overflowing)


def _to_power_of_two(values: Array) -> Bounds:
    """A tie goes up. The dtype has no zero, no sign and no infinity."""
    least, most = 2.0**-127, 2.0**127
    once, twice = (
        np.where(np.isfinite(sizes), np.ldexp(0.5, exponent + (fraction >= 0.75)), sizes)
        for sizes in (np.abs(values), format_of(torch.float32).round(np.abs(values)))
        for fraction, exponent in [np.frexp(np.maximum(sizes, least))]
    )
    low, high = np.minimum(once, twice), np.maximum(once, twice)
    # PyTorch rounds by float32's bits, so all that lies just above the least value goes up.
    high = np.where((np.abs(values) > least) & (high == least), 2 * least, high)
    # PyTorch drops a sign and takes zero to the least value, where other libraries give NaN.
    or_nan = (high > most) | (values <= 0)
    return Bounds(np.minimum(low, most), np.minimum(high, most), or_nan)


def _truncate(values: Array, dtype: torch.dtype) -> _Converted:
    integer = numpy_dtype(dtype)
    least, most = (integer.type(end) for end in (torch.iinfo(dtype).min, torch.iinfo(dtype).max))
    whole = np.trunc(values)
    fits = (whole >= float(least)) & (whole < float(int(most) + 1))
    exact = np.where(fits, whole, 0).astype(integer)
    nan, finite_misfit = np.isnan(whole), ~fits & np.isfinite(whole)

    def misfit_answers() -> dict[str, Array]:
        misfits = whole[finite_misfit]
        return {
            "saturates": np.where(misfits > 0, most, least),
            "gives the least integer": np.full(misfits.shape, least),
        }

    freedoms = (
        Freedom("a float that does not fit the integer", finite_misfit, misfit_answers),
        Freedom(
            "NaN cast to an integer",
            nan,
            lambda: {"gives 0": exact[nan], "gives the least integer": exact[nan] + least},
        ),
    )
    return Bounds(np.where(fits, exact, least), np.where(fits, exact, most)), freedoms
