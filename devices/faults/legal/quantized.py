"""Correct devices whose low-precision products are less exact than the CPU's."""

import numpy as np
import torch

from conformance.devices.emulation import casts, quantized
from conformance.devices.emulation.dtypes import Array
from conformance.devices.faults.fault import Fault, Step

Dtypes = tuple[torch.dtype, torch.dtype]
_KEPT_BITS = 13
_TERMS_AT_ONCE = 32
_MOST_SPLITS = 16
_NO_EXPONENT = -60  # That of zero: it is below that of any product of two float8 numbers.


def _exponents(values: Array, least_normal: float) -> Array:
    """A subnormal number has the exponent of the least normal one."""
    exponents = np.frexp(np.maximum(np.abs(values), np.float32(least_normal)))[1] - 1
    return np.where(values == 0, _NO_EXPONENT, exponents).astype(np.int8)


def _unit(exponents: Array) -> Array:
    unit: Array = np.ldexp(np.float32(1), exponents.astype(np.int32) - _KEPT_BITS)
    return unit


def sums_in_13_bits(left: Array, right: Array, dtypes: Dtypes) -> Array:
    """Adds 32 products at a time to a total, as the tensor cores of NVIDIA's Hopper do.

    The terms and the total are aligned to the largest exponent among them, and each is cut off 13
    bits below that. Their exact sum is then cut to 13 bits of fraction.
    """
    first, second = (
        _exponents(values, torch.finfo(dtype).tiny)
        for values, dtype in zip((left, right), dtypes, strict=True)
    )
    total, tiny = np.zeros((len(left), len(right)), np.float32), torch.finfo(torch.float32).tiny
    for start in range(0, left.shape[1], _TERMS_AT_ONCE):
        part = slice(start, start + _TERMS_AT_ONCE)
        largest = (first[:, None, part] + second[:, part]).max(axis=2)
        unit = _unit(np.maximum(largest, _exponents(total, tiny)))
        terms = left[:, None, part] * right[:, part] / unit[..., None]
        total = (np.trunc(terms, out=terms).sum(axis=2) + np.trunc(total / unit)) * unit
        unit = _unit(_exponents(total, tiny))
        total = np.trunc(total / unit) * unit
    return total


@Fault(
    "legal-float8-sums-in-13-bits",
    "lowp",
    "Float8 products are cut off 13 bits below the largest term, and never promoted to float32",
    legal=True,
).replaces(quantized.accumulate)
def _keeps_13_bits(clean: Step, left: Array, right: Array, dtypes: Dtypes) -> object:
    is_float8 = str(dtypes[0]).startswith("torch.float8")
    return (sums_in_13_bits if is_float8 else clean)(left, right, dtypes)


@Fault(
    "legal-quantized-split-k-in-16-bits",
    "lowp",
    "Grouped and weight-only products split K up to 16 ways, and add the parts in 16 bits",
    legal=True,
).replaces(quantized.accumulate)
def _splits_in_16_bits(clean: Step, left: Array, right: Array, dtypes: Dtypes) -> object:
    if dtypes[0].itemsize != 2:
        return clean(left, right, dtypes)

    def stored(values: Array) -> Array:
        return casts.convert(values, dtypes[0]).astype(np.float32)

    total = np.zeros((len(left), len(right)), np.float32)
    for part in np.array_split(np.arange(left.shape[1]), _MOST_SPLITS):
        total = stored(total + stored(clean(left[:, part], right[:, part], dtypes)))
    return total


@Fault(
    "legal-rounds-before-the-bias",
    "lowp",
    "A scaled product is rounded to 16 bits before its bias is added",
    legal=True,
).replaces(quantized.finish)
def _rounds_twice(
    clean: Step,
    sums: Array,
    bias: torch.Tensor | None,
    scale: torch.Tensor | None,
    dtype: torch.dtype,
) -> object:
    if bias is not None:
        sums = casts.convert(sums, bias.dtype).astype(np.float32)
    return clean(sums, bias, scale, dtype)
