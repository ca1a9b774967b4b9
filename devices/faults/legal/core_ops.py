"""Correct devices whose ops of the default suites differ from the CPU's."""

import numpy as np
import torch

from conformance.devices.emulation import bincount, casts, histc, search
from conformance.devices.emulation.dtypes import Array
from conformance.devices.faults.fault import Fault, Step


@Fault(
    "legal-undefined-casts-saturate",
    "cast",
    "A float that does not fit an integer type is clamped, not wrapped",
    devices=("npu",),  # The cuda emulator always does so.
    legal=True,
).replaces(casts.wrap_to_integer)
def _saturates(clean: Step, values: Array, dtype: torch.dtype) -> Array:
    return casts.clamp_to_integer(values, dtype)


@Fault(
    "legal-cast-rounds-once",
    "cast",
    "float64 goes straight to float16, not through float32",
    legal=True,
).replaces(casts.to_float)
def _rounds_once(clean: Step, values: Array, dtype: torch.dtype) -> object:
    return values.astype(np.float16) if dtype == torch.float16 else clean(values, dtype)


@Fault(
    "legal-bincount-sums-backwards",
    "bincount",
    "Weights are added from the last to the first",
    legal=True,
).replaces(bincount.add_up)
def _sums_backwards(clean: Step, indices: Array, addends: Array, length: int) -> object:
    return clean(np.flip(indices), np.flip(addends), length)


@Fault(
    "legal-bucketize-counts-boundaries",
    "bucketize",
    "The bucket is the number of smaller boundaries, whatever their order",
    legal=True,
).replaces(search.find)
def _counts_boundaries(clean: Step, edges: Array, values: Array, right: bool) -> object:
    return clean(np.sort(edges), values, right)


@Fault(
    "legal-histc-other-formula",
    "histc",
    "Bins are found in float32, dividing first, which moves values that lie at an inexact edge",
    legal=True,
).replaces(histc.find_bins)
def _divides_first(clean: Step, values: Array, bins: int, low: float, high: float) -> object:
    found = clean(values, bins, low, high)
    if values.dtype != np.float32:
        return found
    with np.errstate(all="ignore"):
        width = np.float32(high) - np.float32(low)
        if not 0 < width < np.inf:
            return found
        other = ((values - np.float32(low)) / width * np.float32(bins)).astype(np.int64)
    on_exact_edge = (histc.in_64_bits(values) - low) * bins == found * (high - low)
    return np.where(on_exact_edge, found, np.minimum(other, bins - 1))
