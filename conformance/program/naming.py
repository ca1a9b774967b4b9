"""Finds PyTorch's functions by name, and the name of a function."""

from collections.abc import Hashable, Iterator
from functools import lru_cache
from typing import Any

import torch

from conformance.program.data import Function

_NAMESPACES = (
    *("", "special", "linalg", "fft", "nn.functional", "masked", "signal.windows", "Tensor"),
)


def function_named(name: str) -> Function:
    """PyTorch's function of this name, as in "nn.functional.gelu", or else the tensor method."""
    function = _in_torch(name) or _in_torch(f"Tensor.{name}")
    if function is None:
        raise ValueError(f"torch has no function {name!r}")
    return function


def _in_torch(path: str) -> Function | None:
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found if callable(found) else None


def path_of(function: Function) -> str:
    """How a script that imports torch spells this function, or "" if it is not torch's."""
    return _path_of(function) if isinstance(function, Hashable) else ""


def spelling_of(function: Function) -> str:
    """As `path_of`, but also for torch's private functions, which are given no other forms."""
    name = getattr(function, "__name__", "")
    is_private = isinstance(name, str) and name.startswith("_") and _in_torch(name) is function
    return f"torch.{name}" if is_private else path_of(function)


@lru_cache(maxsize=4096)  # Room for all of torch's, and a bound on the tests' own lambdas.
def _path_of(function: Function) -> str:
    if type(function).__module__ == "torch._ops":
        return f"torch.ops.{function}" if str(function).startswith("aten.") else ""
    paths = (f"torch.{path}" for path in _likely_paths(function) if _in_torch(path) is function)
    return next(paths, None) or torch.overrides.resolve_name(function) or ""


def _likely_paths(function: Function) -> Iterator[str]:
    """`resolve_name` alone would call `torch.mm` by its alias `torch.spmm`."""
    name = getattr(function, "__name__", "")
    for namespace in _NAMESPACES:
        yield f"{namespace}.{name.removeprefix(f'{namespace}_')}".lstrip(".")


def short_name_of(function: Function) -> str:
    """An identifier for a function that is not torch's. A lambda has none of its own."""
    name = getattr(function, "__name__", "")
    return name if name.isidentifier() else "function"
