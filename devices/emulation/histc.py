"""The histc kernel."""

import math

import numpy as np
import torch

from conformance.devices.emulation import cards, casts, chips, memory
from conformance.devices.emulation.dtypes import FLOATS, INTEGERS, Array

_BLOCK = 2**16  # Elements at a time, which keeps the 64-bit temporaries small.


def kernel(
    input: torch.Tensor,
    bins: int = 100,
    min: float = 0,
    max: float = 0,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    card = cards.common("histc", input, out)
    check(input, bins, out)
    values = casts.widen(memory.read(input)).reshape(-1)
    low, high = given_range(min, max, input.dtype)
    if low == high and values.size:
        low, high = data_range(values)
    check_range(low, high)
    counts = np.zeros(bins, np.int64)
    for start in range(0, values.size or 1, _BLOCK):
        block = within(values[start : start + _BLOCK], low, high)
        np.add.at(counts, find_bins(block, bins, low, high), 1)
    return memory.deliver(as_result(counts, input.dtype), card, out)


def check(input: torch.Tensor, bins: int, out: torch.Tensor | None) -> None:
    chip = chips.installed
    if input.dtype not in FLOATS + INTEGERS:
        raise NotImplementedError(f"histc is not implemented for {input.dtype}")
    chip.require("histc", input.dtype)
    if input.is_floating_point():
        chip.require_determinism("histc with floating point input")
    if bins <= 0:
        raise RuntimeError("bins must be > 0")
    mismatched = out is not None and out.dtype != input.dtype
    if mismatched and not chip.deviates("histc-out-takes-any-dtype"):
        raise RuntimeError("histc: input and out should have the same dtype")


def given_range(low: float, high: float, dtype: torch.dtype) -> tuple[float, float]:
    """The bounds as the kernel holds them: in a float input's dtype, or else as integers."""
    if not dtype.is_floating_point:
        check_finite(low, high)
        return int(low), int(high)
    if any(torch.finfo(dtype).max < abs(bound) < math.inf for bound in (low, high)):
        raise RuntimeError(f"value cannot be converted to type {dtype} without overflow")
    held_low, held_high = casts.convert(np.array([low, high], np.float64), dtype).tolist()
    # Bounds that differ must neither select the data's range nor come into order by rounding.
    return (low, high) if held_low == held_high else (held_low, held_high)


def data_range(values: Array) -> tuple[float, float]:
    return values.min().item(), values.max().item()


def check_finite(low: float, high: float) -> None:
    if not (math.isfinite(low) and math.isfinite(high)):
        raise RuntimeError(f"histc: range of [{low}, {high}] is not finite")


def check_range(low: float, high: float) -> None:
    check_finite(low, high)
    if low > high:
        raise RuntimeError("histc: max must be larger than min")


def in_64_bits(values: Array) -> Array:
    with np.errstate(invalid="ignore"):  # A signalling NaN is no error.
        return values.astype(np.float64 if values.dtype.kind == "f" else np.int64)


def within(values: Array, low: float, high: float) -> Array:
    """The values that count. NaN is in no range."""
    wide = in_64_bits(values)
    counted: Array = values[(wide >= low) & (wide <= high)]
    return counted


def find_bins(values: Array, bins: int, low: float, high: float) -> Array:
    if low == high:  # Constant data lies in the middle of a range that is widened both ways.
        return np.full(values.shape, bins // 2)
    wide = in_64_bits(values)
    if wide.dtype.kind == "f":
        # Scaling by a power of two is exact, and keeps the widest range from overflowing.
        shift = -math.frexp(max(abs(low), abs(high)))[1]
        low, high = math.ldexp(low, shift), math.ldexp(high, shift)
        found = (np.ldexp(wide, shift, out=wide) - low) * bins / (high - low)
    else:
        overflows = max(abs(low), abs(high), (high - low) * bins) >= 2**63
        found = ((wide.astype(object) if overflows else wide) - low) * bins // (high - low)
    return np.asarray(np.minimum(found.astype(np.int64), bins - 1))


def as_result(counts: Array, dtype: torch.dtype) -> Array:
    return casts.convert(counts, dtype)
