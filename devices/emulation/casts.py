"""Conversion between dtypes."""

import numpy as np
import torch

from conformance.devices.emulation.dtypes import COMPLEX32, NAMES, NUMPY, TORCH, Array


def convert(values: Array, dtype: torch.dtype, *, saturate: bool = False) -> Array:
    """The values as `dtype`. `saturate` decides only floats that no integer of it can hold."""
    target = NUMPY[dtype]
    if values.dtype == target:
        return values
    if "float4_e2m1fn_x2" in (NAMES[dtype], NAMES[TORCH[values.dtype]]):
        raise NotImplementedError("float4_e2m1fn_x2 has no casts")
    with np.errstate(all="ignore"):
        values = widen(values)
        if dtype == torch.bool:
            return np.asarray(values != 0)
        if dtype.is_complex:
            return to_complex(values, dtype)
        values = values.real
        if dtype.is_floating_point:
            return to_float(values, dtype)
        if values.dtype.kind == "f":
            return (clamp_to_integer if saturate else wrap_to_integer)(values, dtype)
        return values.astype(target)


def widen(values: Array) -> Array:
    """The same values, in a type that numpy computes with well."""
    if values.dtype == COMPLEX32:
        wide = np.empty(values.shape, np.complex64)
        wide.real, wide.imag = values["real"], values["imag"]
        return wide
    if values.itemsize < 4 and TORCH[values.dtype].is_floating_point:
        return values.astype(np.float32)
    return values


def to_float(values: Array, dtype: torch.dtype) -> Array:
    if dtype.itemsize < 4:
        values = values.astype(np.float32)  # Hardware has narrowing instructions from float32.
    if dtype == torch.float8_e4m3fn:  # It has no infinity, and torch saturates.
        values = np.asarray(values.clip(-448, 448))
    if NAMES[dtype] == "float8_e8m0fnu":
        return to_power_of_two(values).view(NUMPY[dtype])
    return values.astype(NUMPY[dtype])


def to_power_of_two(values: Array) -> Array:
    """Keep the exponent of each float32, and add one from halfway up."""
    bits = np.abs(values).view(np.uint32)
    rounded = (bits + np.where(bits >> 23, 0x400000, 0x3FFFFF)) >> 23
    return np.asarray(np.minimum(rounded, 255), np.uint8)


def to_complex(values: Array, dtype: torch.dtype) -> Array:
    if dtype != torch.complex32:
        return values.astype(NUMPY[dtype])
    pairs = np.empty(values.shape, COMPLEX32)
    pairs["real"] = to_float(values.real, torch.float16)
    pairs["imag"] = to_float(values.imag, torch.float16)
    return pairs


def wrap_to_integer(values: Array, dtype: torch.dtype) -> Array:
    """Truncate to 64 bits, and keep the low ones."""
    return values.astype(np.uint64 if dtype == torch.uint64 else np.int64).astype(NUMPY[dtype])


def clamp_to_integer(values: Array, dtype: torch.dtype) -> Array:
    """Truncate and saturate. NaN gives 0."""
    limits = np.iinfo(NUMPY[dtype])
    # The maximum may not be a float, but the power of two above it is.
    above, below = values >= float(limits.max + 1), values < float(limits.min)
    result = np.where(above | below | np.isnan(values), 0, values).astype(NUMPY[dtype])
    result[above], result[below] = limits.max, limits.min
    return result
