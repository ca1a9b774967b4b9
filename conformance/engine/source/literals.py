"""Values as Python source that rebuilds them bit for bit, and as short text for people."""

import base64
import math
import zlib
from typing import Any

import numpy as np
import torch

from conformance.dtypes import name_of, raw_bytes

_SPELLED_OUT = 512  # Larger tensors are packed.
_SHOWN = 12


def literal(value: Any) -> str:
    """Source for `value`, given `torch` and `portable.unpack`."""
    if isinstance(value, torch.Tensor):
        return _tensor_literal(value)
    if isinstance(value, float) and not math.isfinite(value):
        return {"nan": "torch.nan", "inf": "torch.inf", "-inf": "-torch.inf"}[repr(value)]
    if isinstance(value, complex):
        return f"complex({literal(value.real)}, {literal(value.imag)})"
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(literal, value))}{',' * (len(value) == 1)})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{literal(k)}: {literal(v)}" for k, v in value.items()) + "}"
    if isinstance(value, torch.device):
        return f"torch.device({str(value)!r})"
    return repr(value)


def _tensor_literal(tensor: torch.Tensor) -> str:
    if tensor.numel() == 0:
        return f"torch.empty({tuple(tensor.shape)}, dtype={tensor.dtype})"
    if tensor.numel() <= _SPELLED_OUT:
        source = f"torch.tensor({literal(tensor.tolist())}, dtype={tensor.dtype})"
        # Digits cannot spell a NaN's sign or payload.
        if np.array_equal(raw_bytes(eval(source, {"torch": torch})), raw_bytes(tensor)):
            return source
    packed = base64.b64encode(zlib.compress(raw_bytes(tensor).tobytes(), 1)).decode()
    return f"unpack({packed!r}, {tensor.dtype}, {tuple(tensor.shape)})"


def describe(tensor: torch.Tensor) -> str:
    """As in "int64[3] = [1, 2, 2]"."""
    if tensor.numel() <= _SHOWN:
        values = repr(tensor.tolist())
    else:
        values = repr(tensor.reshape(-1)[:_SHOWN].tolist()).removesuffix("]") + ", ...]"
    return f"{name_of(tensor.dtype)}{list(tensor.shape)} = {values}"
