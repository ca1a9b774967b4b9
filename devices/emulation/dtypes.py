"""The numpy type that holds each torch dtype."""

from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt
import torch

Array = npt.NDArray[Any]

COMPLEX32 = np.dtype([("real", np.float16), ("imag", np.float16)])
_NATIVE = (
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
_EXTENDED = ("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")

NUMPY: dict[torch.dtype, np.dtype[Any]] = {
    **{getattr(torch, name): np.dtype(name) for name in _NATIVE},
    **{getattr(torch, name): np.dtype(getattr(ml_dtypes, name)) for name in _EXTENDED},
    torch.complex32: COMPLEX32,
}
TORCH = {held: dtype for dtype, held in NUMPY.items()}
NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in NUMPY}
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
