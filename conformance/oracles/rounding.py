"""Float formats, and rounding to them in exact arithmetic."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch

from conformance.dtypes import Array, name_of, part_of


@dataclass(frozen=True)
class Format:
    """A binary float format, whose values are held in float64."""

    precision: int  # Significant bits, the implicit one included.
    smallest_normal: float
    largest: float
    has_infinity: bool
    has_negative_zero: bool

    @property
    def roundoff(self) -> float:
        """The largest relative error of one rounding."""
        return 2.0**-self.precision

    def spacing(self, values: Array) -> Array:
        """The unit in the last place, at each value."""
        size = np.fmax(np.fmin(np.abs(values), self.largest), self.smallest_normal)
        ulp: Array = np.ldexp(1.0, np.frexp(size)[1] - self.precision)
        return ulp

    def round(self, values: Array, to_integer: Callable[[Array], Array] = np.rint) -> Array:
        """To nearest, ties to even. Overflow gives infinity, even where the format has none."""
        if values.dtype.kind != "f":
            values = values.astype(np.float64) if self.precision == 53 else _round_to_odd(values)
        with np.errstate(all="ignore"):
            ulp = self.spacing(values)
            rounded = to_integer(values / ulp) * ulp
        rounded = np.where(np.abs(rounded) > self.largest, np.copysign(np.inf, values), rounded)
        return rounded if self.has_negative_zero else rounded + 0.0


# Precision, the exponent of the smallest normal number, and the largest number.
_FORMATS = {
    "float64": (53, -1022, (2 - 2.0**-52) * 2.0**1023),
    "float32": (24, -126, (2 - 2.0**-23) * 2.0**127),
    "bfloat16": (8, -126, (2 - 2.0**-7) * 2.0**127),
    "float16": (11, -14, 65504.0),
    "float8_e4m3fn": (4, -6, 448.0),
    "float8_e4m3fnuz": (4, -7, 240.0),
    "float8_e5m2": (3, -14, 57344.0),
    "float8_e5m2fnuz": (3, -15, 57344.0),
}


@cache
def format_of(dtype: torch.dtype) -> Format:
    name = name_of(part_of(dtype))
    precision, exponent, largest = _FORMATS[name]
    return Format(precision, 2.0**exponent, largest, "fn" not in name, not name.endswith("uz"))


def roundings(values: Array, dtype: torch.dtype) -> tuple[Array, Array]:
    """Rounded once, and as the CPU does it: it reaches the narrow floats through float32."""
    target, single = format_of(dtype), format_of(torch.float32)
    once = target.round(values)
    return once, target.round(single.round(values)) if target.precision < 24 else once


def _round_to_odd(integers: Array) -> Array:
    """As float64, with the bits that it cannot hold folded into one, so that no tie is made."""
    if integers.itemsize < 8:
        return integers.astype(np.float64)
    dropped = integers & 0x7FF
    folded = (integers - dropped) | ((dropped != 0).astype(integers.dtype) << 11)
    fits = np.abs(integers.astype(np.float64)) < 2.0**53
    return np.where(fits, integers, folded).astype(np.float64)
