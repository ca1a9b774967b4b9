"""Which cases each test of the suite has, and how many calls each of those makes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import torch

from conformance.api import FLOAT_DTYPES, STANDARD_DTYPES
from conformance.inputs.covering import CoveringArray
from conformance.suites.opinfo.database import entries_named
from conformance.suites.opinfo.exceptions import NO_UNIQUE_GRADIENT
from conformance.suites.pairwise import (  # noqa: F401  (Importing registers their recipes.)
    indexing,
    linear_algebra,
    networks,
    pointwise,
    reductions,
    shapes,
    windows,
)
from conformance.suites.pairwise.checks import Check, check_row
from conformance.suites.pairwise.draw import FEW, LONG, MANY, RECIPES, Draw, Lengths

Level = Literal["smoke", "standard", "exhaustive"]

_CALLS_WITH_A_LONG_AXIS = 6  # Each takes as long as twenty others.
_POINTWISE_CALLS_WITH_A_LONG_AXIS = 2
_SMOKE_OPS = """add cat gather index_put mm nn.functional.conv2d nn.functional.cross_entropy
    nn.functional.layer_norm scatter_add softmax sort sum"""
_EXHAUSTIVE_DTYPES = torch.int16, torch.complex128  # Kernels treat them as their neighbours.


def op_of(key: str) -> str:
    """A recipe's key is an op's name, and after a colon, one of its kernels."""
    return key.partition(":")[0]


def names_of(key: str) -> tuple[str, ...]:
    """All that `--op` takes for it."""
    op = op_of(key)
    short = op.removeprefix("nn.functional.")
    kernels = [f"native_{short}"] if short in ("batch_norm", "group_norm", "layer_norm") else []
    aliases = {name for entry in entries_named(op) for name in entry.aliases}
    return op, key, short, *kernels, *sorted(aliases)


def dtypes_of(op: str, *, for_gradients: bool = False) -> list[torch.dtype]:
    """Lists those that the CPU has for an op or for its gradient, with the main one first."""
    variants = [entry for entry in entries_named(op) if entry.variant == op] or entries_named(op)
    if not variants:  # OpInfo does not have every op.
        listed = set(FLOAT_DTYPES)
    elif not for_gradients:
        listed = {dtype for entry in variants for dtype in entry.dtypes}
    elif op in NO_UNIQUE_GRADIENT:
        listed = set()
    else:
        listed = {dtype for entry in variants for dtype in entry.gradient_dtypes}
    in_order = dict.fromkeys((torch.float32, torch.int64, torch.complex64, *STANDARD_DTYPES))
    return [dtype for dtype in in_order if dtype in listed]


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What one test covers."""

    name: str  # It seeds the covering arrays, so to change it changes the calls.
    has_op: Callable[[str], bool] = lambda key: True
    dtypes: Callable[[list[torch.dtype]], list[torch.dtype]] = list  # Of the op's, the main first.
    lowest_level: Level = "smoke"
    for_gradients: bool = False
    lengths: Lengths | None = None  # With None, they depend on the dtype.
    rounds: tuple[int, int] = (2, 1)  # Of the main dtype, and of others. Each has every length.

    def cases(self, key: str) -> Iterator[tuple[torch.dtype, Level]]:
        for dtype in self.dtypes(self._dtypes_of(op_of(key))) if self.has_op(key) else ():
            if self.lowest_level == "exhaustive" or dtype in _EXHAUSTIVE_DTYPES:
                yield dtype, "exhaustive"
            elif key in _SMOKE_OPS.split() and dtype == torch.float32:
                yield dtype, self.lowest_level
            else:
                yield dtype, "standard"

    def run(self, key: str, dtype: torch.dtype, check: Check) -> None:
        op, array = op_of(key), CoveringArray(f"{self.name} {key} {dtype}")
        lengths, count = self._lengths_and_count(key, dtype)
        for _ in range(count):
            array.start_row()
            draw = Draw(array, op, dtype, lengths, for_gradients=self.for_gradients)
            check_row(array, key, draw, check)

    def _lengths_and_count(self, key: str, dtype: torch.dtype) -> tuple[Lengths, int]:
        is_pointwise = RECIPES[key].__module__ == pointwise.__name__
        if self.lengths is LONG:
            return (
                LONG,
                _POINTWISE_CALLS_WITH_A_LONG_AXIS if is_pointwise else _CALLS_WITH_A_LONG_AXIS,
            )
        is_main = dtype == self._dtypes_of(op_of(key))[0]
        # The 16-bit floats have kernels with tiles of their own.
        has_many = is_main or (dtype in (torch.float16, torch.bfloat16) and not is_pointwise)
        lengths = self.lengths or (MANY if has_many else FEW)
        return lengths, self.rounds[0 if is_main else 1] * (len(lengths.main) + len(lengths.other))

    def _dtypes_of(self, op: str) -> list[torch.dtype]:
        return dtypes_of(op, for_gradients=self.for_gradients)
