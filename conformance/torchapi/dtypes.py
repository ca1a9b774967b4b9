"""Groups dtypes, describes their float formats, and converts CPU tensors to numpy exactly."""

import ctypes
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, get_args

import numpy as np
import numpy.typing as npt
import torch

from conformance.declarations import Float8Name

Array = npt.NDArray[Any]

INDEX_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
REAL_DTYPES = INDEX_DTYPES + FLOAT_DTYPES
COMPLEX_DTYPES = (torch.complex64, torch.complex128)
STANDARD_DTYPES = (torch.bool, *REAL_DTYPES, *COMPLEX_DTYPES)
# PyTorch's own support for these is partial, so a device may refuse them without declaring it.
LIMITED_DTYPES = (torch.uint16, torch.uint32, torch.uint64, torch.complex32)
FLOAT8_DTYPES: tuple[torch.dtype, ...] = tuple(getattr(torch, n) for n in get_args(Float8Name))
ALL_DTYPES = STANDARD_DTYPES + LIMITED_DTYPES + FLOAT8_DTYPES
# Older versions of torch lack these two. The first holds only powers of two, and serves as a scale.
E8M0: torch.dtype | None = getattr(torch, "float8_e8m0fnu", None)
FLOAT4: torch.dtype | None = getattr(torch, "float4_e2m1fn_x2", None)


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def part_of(dtype: torch.dtype) -> torch.dtype:
    """Gives the dtype of a real or imaginary part. A real dtype is its own."""
    return dtype.to_real() if dtype.is_complex else dtype


def is_inexact(dtype: torch.dtype) -> bool:
    """An element of float4 holds two numbers, so all but a product take it for a byte."""
    return (dtype.is_floating_point and dtype != FLOAT4) or dtype.is_complex


# These cross in one step, which is several times as fast.
_IN_NUMPY = {dtype: np.dtype(name_of(dtype)) for dtype in REAL_DTYPES if dtype != torch.bfloat16}


@cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    """A bool is read as its byte, so that a kernel that leaves a 2 there is seen."""
    name = "uint8" if dtype in (torch.bool, FLOAT4) else name_of(part_of(dtype))
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes  # Late, since it takes a second.

        name = getattr(ml_dtypes, name)
    return np.dtype(name)


def raw_bytes(tensor: torch.Tensor) -> Array:
    """Gives the elements' bytes, in row-major order."""
    if tensor.numel() == 0:
        return np.empty(0, np.uint8)
    if tensor.dtype in _IN_NUMPY:
        return np.ascontiguousarray(tensor.numpy(force=True)).reshape(-1).view(np.uint8)
    dense = tensor.view(torch.uint8) if tensor.dtype == FLOAT4 else tensor
    dense = dense.resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy(force=True)


def bits_of(tensor: torch.Tensor) -> bytes:
    """Gives the same as `raw_bytes`, to compare. It is several times as fast for a small tensor."""
    is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.is_contiguous()
    if is_plain and not (tensor.is_conj() or tensor.is_neg()) and (address := tensor.data_ptr()):
        return ctypes.string_at(address, tensor.nbytes)
    return raw_bytes(tensor).tobytes()


def from_bytes(data: Array, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return _sharing(data.copy(), dtype, shape)


def _sharing(data: Array, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    if data.size == 0:
        return torch.empty(shape, dtype=dtype)
    flat = data.reshape(-1).view(np.uint8)
    if dtype in _IN_NUMPY:
        return torch.from_numpy(flat.view(_IN_NUMPY[dtype]).reshape(shape))
    return torch.from_numpy(flat).view(dtype).reshape(shape)


def numbers(tensor: torch.Tensor) -> Array:
    """Gives the exact values, flat. Floats are float64, and a complex element is two of them."""
    values = raw_bytes(tensor).view(numpy_dtype(tensor.dtype))
    if not is_inexact(tensor.dtype):
        return values
    with np.errstate(invalid="ignore"):
        wide = values.astype(np.float64)
        if values.dtype != np.float32:  # Its cast has quieted signalling NaNs already.
            wide *= 1.0
    return wide


def from_numbers(values: Array, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    """Undoes `numbers`, for values that the dtype can hold."""
    with np.errstate(all="ignore"):
        return _sharing(np.asarray(values).astype(numpy_dtype(dtype), order="C"), dtype, shape)


_EXPONENT = np.int64(0x7FF << 52)  # These bits of a float64 hold the power of two below it.
_IN_HARDWARE = {24: np.float32, 53: np.float64}  # By precision. A cast rounds ten times as fast.


@dataclass(frozen=True)
class Format:
    """Describes a binary float format, whose values are held in float64."""

    precision: int  # Significant bits, the implicit one included.
    smallest_normal: float
    largest: float
    has_infinity: bool
    has_negative_zero: bool

    @property
    def roundoff(self) -> float:
        """Gives the largest relative error of one rounding."""
        return 2.0**-self.precision

    def spacing(self, values: Array) -> Array:
        """Gives the unit in the last place, at each value."""
        size = np.abs(values, dtype=np.float64)
        size = np.fmax(np.fmin(size, self.largest), self.smallest_normal)
        ulp: Array = (size.view(np.int64) & _EXPONENT).view(np.float64) * (2 * self.roundoff)
        return ulp

    def round(self, values: Array, to_integer: Callable[[Array], Array] = np.rint) -> Array:
        """Rounds to nearest, ties to even. Overflow gives infinity, even if the format has none."""
        if values.dtype.kind != "f":
            values = values.astype(np.float64) if self.precision == 53 else _round_to_odd(values)
        with np.errstate(all="ignore"):
            if to_integer is np.rint and self.precision in _IN_HARDWARE:
                return values.astype(_IN_HARDWARE[self.precision]).astype(np.float64, copy=False)
            ulp = self.spacing(values)
            rounded = to_integer(values / ulp) * ulp
        rounded = np.where(np.abs(rounded) > self.largest, np.copysign(np.inf, values), rounded)
        return rounded if self.has_negative_zero else rounded + 0.0


@cache
def format_of(dtype: torch.dtype) -> Format:
    if dtype == E8M0:
        return Format(1, 2.0**-127, 2.0**127, has_infinity=False, has_negative_zero=False)
    name, info = name_of(part_of(dtype)), torch.finfo(part_of(dtype))
    # `finfo` gives float8_e5m2fnuz one bit too many. A float8 dtype's name has the right count.
    is_float8 = dtype in FLOAT8_DTYPES
    stored = int(name.partition("m")[2][0]) if is_float8 else -round(math.log2(info.eps))
    return Format(stored + 1, info.tiny, info.max, "fn" not in name, not name.endswith("uz"))


def roundings(values: Array, dtype: torch.dtype) -> tuple[Array, Array]:
    """Rounds once, and also as the CPU does, which reaches the narrow floats through float32."""
    target, single = format_of(dtype), format_of(torch.float32)
    once = target.round(values)
    return once, target.round(single.round(values)) if target.precision < 24 else once


def _round_to_odd(integers: Array) -> Array:
    """Converts to float64, and folds the bits that do not fit into one, so that no tie is made."""
    if integers.itemsize < 8:
        return integers.astype(np.float64)
    dropped = integers & 0x7FF
    folded = (integers - dropped) | ((dropped != 0).astype(integers.dtype) << 11)
    fits = np.abs(integers.astype(np.float64)) < 2.0**53
    return np.where(fits, integers, folded).astype(np.float64)
