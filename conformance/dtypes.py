"""Families of dtypes, and exact passage between CPU tensors and numpy."""

import ctypes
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


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def part_of(dtype: torch.dtype) -> torch.dtype:
    """The dtype of a real or imaginary part. A real dtype is its own."""
    return dtype.to_real() if dtype.is_complex else dtype


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


# These cross in one step, which is several times as fast.
_IN_NUMPY = {dtype: np.dtype(name_of(dtype)) for dtype in REAL_DTYPES if dtype != torch.bfloat16}


@cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    """A bool is read as its byte, so that a kernel that leaves a 2 there is seen."""
    name = "uint8" if dtype == torch.bool else name_of(part_of(dtype))
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes  # Late, since it takes a second.

        name = getattr(ml_dtypes, name)
    return np.dtype(name)


def raw_bytes(tensor: torch.Tensor) -> Array:
    """The elements' bytes, in row-major order."""
    if tensor.numel() == 0:
        return np.empty(0, np.uint8)
    if tensor.dtype in _IN_NUMPY:
        return np.ascontiguousarray(tensor.numpy(force=True)).reshape(-1).view(np.uint8)
    dense = tensor.resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy(force=True)


def bits_of(tensor: torch.Tensor) -> bytes:
    """The same as `raw_bytes`, for comparing. It is several times as fast for a small tensor."""
    is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.is_contiguous()
    if is_plain and not (tensor.is_conj() or tensor.is_neg()) and (address := tensor.data_ptr()):
        return ctypes.string_at(address, tensor.nbytes)
    return raw_bytes(tensor).tobytes()


def from_bytes(data: Array, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    if data.size == 0:
        return torch.empty(shape, dtype=dtype)
    flat = data.reshape(-1).view(np.uint8).copy()
    if dtype in _IN_NUMPY:
        return torch.from_numpy(flat.view(_IN_NUMPY[dtype]).reshape(shape))
    return torch.from_numpy(flat).view(dtype).reshape(shape)


def numbers(tensor: torch.Tensor) -> Array:
    """The exact values, flat. Floats are float64, and a complex element is two of them."""
    values = raw_bytes(tensor).view(numpy_dtype(tensor.dtype))
    if not is_inexact(tensor.dtype):
        return values
    with np.errstate(invalid="ignore"):
        wide = values.astype(np.float64)
        wide *= 1.0  # Quiets signalling NaNs.
    return wide


def from_numbers(values: Array, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    """The inverse of `numbers`, for values that the dtype can hold."""
    with np.errstate(all="ignore"):
        return from_bytes(np.asarray(values).astype(numpy_dtype(dtype)), dtype, shape)
