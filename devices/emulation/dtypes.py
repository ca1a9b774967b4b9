"""The numpy type that holds each torch dtype."""

from typing import Any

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

_RECENT = [name for name in ("float8_e8m0fnu", "float4_e2m1fn_x2") if hasattr(torch, name)]
_FLOAT4_PAIR = np.dtype([("pair", np.uint8)])

NAMES = {getattr(torch, name): name for name in (*_NATIVE, *_EXTENDED, *_RECENT, "complex32")}
TORCH: dict[np.dtype[Any], torch.dtype] = {COMPLEX32: torch.complex32}
TORCH |= {np.dtype(name): getattr(torch, name) for name in _NATIVE}


class _NumpyTypes(dict[torch.dtype, np.dtype[Any]]):
    def __missing__(self, dtype: torch.dtype) -> np.dtype[Any]:
        import ml_dtypes  # Late, since it takes a second.

        name = NAMES[dtype]
        self[dtype] = _FLOAT4_PAIR if name.endswith("x2") else np.dtype(getattr(ml_dtypes, name))
        TORCH[self[dtype]] = dtype
        return self[dtype]


NUMPY = _NumpyTypes({dtype: held for held, dtype in TORCH.items()})
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
