"""Bugs in casts from a float to a narrower float."""

import numpy as np
import torch

from conformance.devices.emulation import casts
from conformance.devices.emulation.dtypes import Array
from conformance.devices.faults.fault import TT_METAL, Fault, Step
from conformance.devices.faults.tools.miscast import miscasts

_FNUZ = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


@miscasts(
    Fault(
        "ttnn-bf16-cast-truncates",
        "cast",
        "float32 to bfloat16 drops the low bits, where it should round",
        f"{TT_METAL}/pull/27171",
    ),
    [torch.float32],
    [torch.bfloat16],
)
def _truncates(values: Array) -> Array:
    return np.asarray(values.view(np.uint32) & np.uint32(0xFFFF0000)).view(np.float32)


@miscasts(
    Fault(
        "diopi-nan-to-half-is-zero",
        "cast",
        "A float32 NaN becomes 0 in float16",
        "https://github.com/DeepLink-org/DIOPI/issues/627",
        blind=True,
    ),
    [torch.float32],
    [torch.float16],
)
def _loses_nan(values: Array) -> Array:
    return np.where(np.isnan(values), 0, values)


@miscasts(
    Fault(
        "xpu-negative-zero-to-float8-is-nan",
        "cast",
        "A float16 -0.0 becomes NaN in float8",
        "https://github.com/intel/torch-xpu-ops/pull/2387",
        devices=("cuda",),
        blind=True,
    ),
    [torch.float16],
    [torch.float8_e4m3fn],
)
def _spoils_negative_zero(values: Array) -> Array:
    return np.where((values == 0) & np.signbit(values), np.nan, values)


@Fault(
    "onnxruntime-tiny-negative-to-fnuz-is-nan",
    "cast",
    "A negative float that rounds to zero keeps its sign bit, which in a fnuz type is NaN",
    "https://github.com/microsoft/onnxruntime/pull/18473",
    devices=("cuda",),
    blind=True,
).replaces(casts.to_float)
def _keeps_sign_bit(clean: Step, values: Array, dtype: torch.dtype) -> object:
    result = clean(values, dtype)
    if dtype in _FNUZ:
        bits = result.view(np.uint8)
        bits[(bits == 0) & (values < 0)] = 0x80
    return result


@miscasts(
    Fault(
        "ttnn-half-overflow-is-nan",
        "cast",
        "A finite float32 above 2^16 becomes NaN in float16, and one just below stays finite",
        f"{TT_METAL}/issues/57215",
        blind=True,
    ),
    [torch.float32],
    [torch.float16],
)
def _overflows_to_nan(values: Array) -> Array:
    size = np.abs(values)
    spoilt = np.where(size < 2**16, values.clip(-65504, 65504), values)
    return np.where(np.isfinite(values) & (size > 2**16), np.nan, spoilt)


@miscasts(
    Fault(
        "gorse-bf16-rounding-carries-out-of-nan",
        "cast",
        "Rounding to bfloat16 has no case for NaN, so one with a low payload becomes infinity",
        "https://github.com/gorse-io/gorse/issues/1240",
        blind=True,
    ),
    [torch.float32],
    [torch.bfloat16],
)
def _rounds_nan_too(values: Array) -> Array:
    bits = values.view(np.uint32)
    rounded = bits + np.uint32(0x7FFF) + (bits >> np.uint32(16) & np.uint32(1))
    return np.asarray(rounded & np.uint32(0xFFFF0000)).view(np.float32)
