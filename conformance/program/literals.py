"""Values as Python source that rebuilds them bit for bit, and as short text for people."""

import base64
import math
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from conformance.dtypes import name_of, raw_bytes

_SPELLED_OUT = 512  # Nobody reads more elements than this, so a larger tensor is packed.
_SHOWN = 12  # About as many elements as fit on a line of a message.
_PLAIN_TYPES = {
    *("NoneType", "bool", "int", "float", "complex", "str", "bytes"),
    *("ellipsis", "slice", "range", "set", "frozenset"),
}


def literal(value: Any, of_item: Callable[[Any], str] | None = None) -> str:
    """Source for `value`, given `torch` and `helpers.unpack`. `of_item` writes what it holds."""
    item = of_item or literal
    if isinstance(value, torch.Tensor):
        return _spelled_out(value) if can_be_spelled_out(value) else _packed(value)
    if isinstance(value, np.generic):
        return literal(value.item())
    if isinstance(value, float) and not math.isfinite(value):
        return {"nan": "torch.nan", "inf": "torch.inf", "-inf": "-torch.inf"}[repr(value)]
    if isinstance(value, complex):
        return f"complex({literal(value.real)}, {literal(value.imag)})"
    if isinstance(value, list):
        return f"[{', '.join(map(item, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(item, value))}{',' if len(value) == 1 else ''})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{item(key)}: {item(each)}" for key, each in value.items()) + "}"
    if isinstance(value, torch.device):
        return f"torch.device({str(value)!r})"
    return repr(value)


def has_literal(value: Any) -> bool:
    """Whether what `literal` writes for it, but for its items, runs with no import but torch."""
    kind = type(value)
    is_torchs = isinstance(value, torch.dtype | torch.device | torch.layout | torch.memory_format)
    is_data = isinstance(value, torch.Tensor | np.generic | list | tuple | dict)
    return is_torchs or is_data or (kind.__module__ == "builtins" and kind.__name__ in _PLAIN_TYPES)


def can_be_spelled_out(tensor: torch.Tensor) -> bool:
    """Whether it is small, and digits give its bits. They give no NaN's sign or payload."""
    if tensor.numel() > _SPELLED_OUT:
        return False
    numbers = [_with_plain_nan(number) for number in tensor.reshape(-1).tolist()]
    return np.array_equal(raw_bytes(torch.tensor(numbers, dtype=tensor.dtype)), raw_bytes(tensor))


def _with_plain_nan(number: complex) -> complex:
    if isinstance(number, complex):
        return complex(_with_plain_nan(number.real).real, _with_plain_nan(number.imag).real)
    return math.nan if number != number else number


def _spelled_out(tensor: torch.Tensor) -> str:
    if tensor.numel() == 0:
        return f"torch.empty({tuple(tensor.shape)}, dtype={tensor.dtype})"
    return f"torch.tensor({literal(tensor.tolist())}, dtype={tensor.dtype})"


def _packed(tensor: torch.Tensor) -> str:
    packed = base64.b64encode(zlib.compress(raw_bytes(tensor).tobytes(), 1)).decode()
    return f"unpack({packed!r}, {tensor.dtype}, {tuple(tensor.shape)})"


def describe(tensor: torch.Tensor) -> str:
    """As in "int64[3] = [1, 2, 2]"."""
    if tensor.numel() <= _SHOWN:
        values = repr(tensor.tolist())
    else:
        values = repr(tensor.reshape(-1)[:_SHOWN].tolist()).removesuffix("]") + ", ...]"
    return f"{name_of(tensor.dtype)}{list(tensor.shape)} = {values}"
