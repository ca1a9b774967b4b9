"""Bugs in histc."""

import math
import os
from typing import Any

import numpy as np
import torch

from conformance.devices.emulation import casts, histc, memory
from conformance.devices.emulation.dtypes import Array
from conformance.devices.faults.fault import FLAGGEMS, PYTORCH, Fault, Step
from conformance.devices.faults.tools import addressing


@Fault(
    "cuda-histc-returns-int64",
    "histc",
    "The counts of float32 input come back as int64",
    f"{PYTORCH}/issues/20208",
    devices=("cuda", "npu"),
).replaces(histc.as_result)
def _returns_int64(clean: Step, counts: Array, dtype: torch.dtype) -> object:
    return clean(counts, torch.int64 if dtype == torch.float32 else dtype)


@Fault(
    "histc-nan-counted-in-first-bin",
    "histc",
    "NaN is neither below nor above a given range, and lands in bin 0",
    f"{PYTORCH}/issues/85853",
).replaces(histc.within)
def _counts_nan(clean: Step, values: Array, low: float, high: float) -> object:
    if values.dtype.kind == "f":
        values = np.where(np.isnan(values), low, values)
    return clean(values, low, high)


@Fault(
    "cuda-histc-int8-bounds-narrowed",
    "histc",
    "Reversed bounds are narrowed to int8 before their order is checked",
    f"{PYTORCH}/pull/139372",
    devices=("cuda",),
).replaces(histc.given_range)
def _narrows_bounds(clean: Step, low: float, high: float, dtype: torch.dtype) -> object:
    bounds = clean(low, high, dtype)
    if dtype == torch.int8 and low > high:
        return tuple((bound + 128) % 256 - 128 for bound in bounds)
    return bounds


@Fault(
    "mps-histc-many-bins-abort",
    "histc",
    "The process aborts when the bin edges take more than 32 KB",
    f"{PYTORCH}/issues/195446",
).replaces(histc.check)
def _aborts(clean: Step, input: torch.Tensor, bins: int, out: torch.Tensor | None) -> None:
    clean(input, bins, out)
    if (bins + 1) * input.element_size() > 32 * 1024:
        os.abort()


@Fault(
    "cuda-histc-float-counter-saturates",
    "histc",
    "A float32 counter stops at 2^24, where adding 1 changes nothing",
    f"{PYTORCH}/issues/96613",
    devices=("cuda", "npu"),
).replaces(histc.as_result)
def _counter_stalls(clean: Step, counts: Array, dtype: torch.dtype) -> object:
    return clean(np.minimum(counts, 2**24) if dtype == torch.float32 else counts, dtype)


@Fault(
    "mps-histc-range-has-slack",
    "histc",
    "Values up to 4e-6 outside the range are counted in the outer bins",
    f"{PYTORCH}/pull/195447",
    blind=True,
).replaces(histc.within)
def _range_has_slack(clean: Step, values: Array, low: float, high: float) -> object:
    if values.dtype.kind != "f":
        return clean(values, low, high)
    return clean(values, low - 4e-6, high + 4e-6).clip(low, high)


@Fault(
    "cuda-histc-empty-input-asserts",
    "histc",
    "An empty input launches a kernel with no blocks, which fails",
    f"{PYTORCH}/issues/38979",
    devices=("cuda", "npu"),
    blind=True,
).replaces(histc.within)
def _launches_no_blocks(clean: Step, values: Array, low: float, high: float) -> object:
    if values.size == 0:
        raise RuntimeError("INTERNAL ASSERT FAILED: the histogram kernel did not launch")
    return clean(values, low, high)


@Fault(
    "cpu-histc-infinite-data-crashes",
    "histc",
    "An automatic range is not checked for infinity, and the process crashes",
    f"{PYTORCH}/issues/27464",
    blind=True,
).replaces(histc.data_range)
def _infinite_range_crashes(clean: Step, values: Array) -> object:
    bounds = clean(values)
    if any(map(math.isinf, bounds)):
        addressing.segfault()
    return bounds


@Fault(
    "cpu-histc-wide-range-crashes",
    "histc",
    "The process crashes when a value's distance from min overflows float32",
    f"{PYTORCH}/issues/49522",
    blind=True,
).replaces(histc.find_bins)
def _wide_range_crashes(clean: Step, values: Array, bins: int, low: float, high: float) -> object:
    farthest = float(values.max()) - low if values.size else 0
    if values.dtype == np.float32 and farthest > torch.finfo(torch.float32).max:
        addressing.segfault()
    return clean(values, bins, low, high)


@Fault(
    "flaggems-histc-equal-bounds-count-nothing",
    "histc",
    "Equal bounds select the data's range only when both are 0, and otherwise give zeros",
    f"{FLAGGEMS}/issues/5716",
    blind=True,
).replaces(histc.kernel)
def _keeps_empty_range(
    clean: Step, input: torch.Tensor, bins: int = 100, min: float = 0, max: float = 0, **rest: Any
) -> object:
    result = clean(input, bins, min, max, **rest)
    if min == max != 0:
        memory.elements(result)[...] = 0
    return result


@Fault(
    "cub-histc-integer-bin-width-truncated",
    "histc",
    "For integers the bin width is rounded down, so values land too high or past the end",
    "https://github.com/NVIDIA/cub/issues/489",
    devices=("cuda",),
    blind=True,
).replaces(histc.find_bins)
def _truncates_width(clean: Step, values: Array, bins: int, low: float, high: float) -> object:
    width, remainder = divmod(high - low, bins)
    if values.dtype.kind == "f" or not (width and remainder):
        return clean(values, bins, low, high)
    found = (values.astype(object) - low) // width  # Python integers cannot overflow.
    return found[found < bins].astype(np.int64)


@Fault(
    "cub-histc-negative-int8-dropped",
    "histc",
    "One-byte values index a table directly, so negative ones are never counted",
    "https://github.com/NVIDIA/cccl/issues/10977",
    devices=("cuda",),
    blind=True,
).replaces(histc.within)
def _drops_negative_bytes(clean: Step, values: Array, low: float, high: float) -> object:
    return clean(values[values >= 0] if values.dtype == np.int8 else values, low, high)


@Fault(
    "cub-histc-narrow-span-wraps",
    "histc",
    "When max - min does not fit an int8 or int16 input's dtype, all values land in bin 0",
    "https://github.com/NVIDIA/cccl/issues/10975",
    devices=("cuda",),
    blind=True,
).replaces(histc.find_bins)
def _span_wraps(clean: Step, values: Array, bins: int, low: float, high: float) -> object:
    if values.dtype in (np.int8, np.int16) and high - low > np.iinfo(values.dtype).max:
        return np.zeros(values.shape, np.int64)
    return clean(values, bins, low, high)


@Fault(
    "cub-histc-bin-index-held-in-half",
    "histc",
    "A bin's index passes through float16, so bins above 2048 merge with their neighbours",
    "https://github.com/NVIDIA/cccl/issues/10976",
    devices=("npu",),
    blind=True,
).replaces(histc.as_result)
def _merges_high_bins(clean: Step, counts: Array, dtype: torch.dtype) -> object:
    if dtype != torch.float16:
        return clean(counts, dtype)
    held = casts.convert(np.arange(len(counts)), dtype).astype(np.float64)
    kept = held < len(counts)  # An index that rounds up past the end is lost.
    merged = np.zeros_like(counts)
    np.add.at(merged, held[kept].astype(np.int64), counts[kept])
    return clean(merged, dtype)
