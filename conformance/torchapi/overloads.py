"""Looks the overloads of ATen ops up by name."""

from functools import cache
from typing import Any

import torch

from conformance.devices import torch_private


def overloads_of(name: str) -> list[Any]:
    """Lists those of an op and of its in-place form, but for those of named tensors."""
    packets = (getattr(torch.ops.aten, each, None) for each in (name, f"{name}_"))
    overloads = [getattr(each, name) for each in packets if each for name in each.overloads()]
    return [each for each in overloads if "names" not in str(each)]


def needed_parameters(overload: Any) -> dict[str, str]:
    """Gives the type of each parameter that has no default, and of `device` and `dtype`."""
    parameters = torch_private.parameters_of(overload)
    return {p.name: p.type for p in parameters if not p.defaults or p.name in ("device", "dtype")}


@cache
def is_a_view_op(name: str) -> bool:
    return any(map(torch_private.is_view, overloads_of(name)))
