"""An answer holds the right values of one result, and works them out only when it is asked."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from conformance.errors import InvalidCall
from conformance.oracles.expected import Bounds, ExpectedTensor
from conformance.torchapi.dtypes import Array, format_of, numbers

_STRETCH = 2**16  # Elements that are bounded at a time, so that a large tensor needs little memory.


class Backend(NamedTuple):
    """Holds what decides the meaning of a call, besides its arguments."""

    name: str = ""  # As "cuda" or "xpu", if it is one of PyTorch's own.
    operand_bits: Mapping[str, int] = {}  # As `Adapter.operand_bits` gives them.


@dataclass(frozen=True)
class Answer:
    dtype: torch.dtype
    shape: tuple[int, ...]
    written: str = field(default="", kw_only=True)  # The argument that holds it, if one does.

    def whole(self) -> ExpectedTensor:
        raise NotImplementedError

    def focus(self, actual: torch.Tensor) -> tuple[Array, ExpectedTensor]:
        """Looks at every element, and gives the flat positions and the bounds of the worst."""
        raise NotImplementedError

    def estimate(self, actual: torch.Tensor) -> torch.Tensor:
        """Gives values near the right ones. Where any value is right, it gives the actual one."""
        raise NotImplementedError

    def other_reading(self) -> "Answer | None":
        """Gives another answer that is as good, if PyTorch's own backends disagree."""
        return None


@dataclass(frozen=True)
class Elementwise(Answer):
    """Bounds each element on its own."""

    bounds_at: Callable[[Array], Bounds]  # It takes flat positions.

    def whole(self) -> ExpectedTensor:
        bounds = self.bounds_at(np.arange(math.prod(self.shape)))
        return ExpectedTensor(self.dtype, self.shape, bounds)

    def focus(self, actual: torch.Tensor) -> tuple[Array, ExpectedTensor]:
        flat = actual.reshape(-1)
        for start in range(0, max(len(flat), 1), _STRETCH):
            positions = np.arange(start, min(start + _STRETCH, len(flat)))
            bounds = self.bounds_at(positions)
            if bounds.misses(numbers(flat[start : start + _STRETCH])).any():
                break
        return positions, ExpectedTensor(self.dtype, positions.shape, bounds)

    def estimate(self, actual: torch.Tensor) -> torch.Tensor:
        bounds, values = self.whole().values, numbers(actual)
        nearest = np.where(bounds.misses(values), bounds.high, values)
        return torch.from_numpy(nearest).reshape(self.shape)


def require(holds: object, complaint: str) -> None:
    if not holds:
        raise InvalidCall(complaint)


def stored_as(dtype: torch.dtype, low: Array, high: Array) -> Bounds:
    """Rounds the ends of real ranges to nearest. Either sign of zero is right."""
    form = format_of(dtype)
    low, high = form.round(low), form.round(high)
    or_nan = np.isinf(low) | np.isinf(high)  # An infinity may have met its opposite on the way.
    if dtype.itemsize == 1:  # A float8 result may saturate, and must if it has no infinity.
        low, high = np.minimum(low, form.largest), np.maximum(high, -form.largest)
    return Bounds(np.where(low == 0, -0.0, low), high + 0.0, or_nan)
