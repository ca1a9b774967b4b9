"""Finds the other results that a correct device may give where an infinity or a NaN arises."""

from collections.abc import Collection, Iterator
from itertools import combinations
from typing import Any

import torch

from conformance.devices.torch_private import map_leaves
from conformance.dtypes import is_inexact
from conformance.ops.table import writable_names
from conformance.oracles.reference.replay import Edit
from conformance.oracles.reference.tape import Step, Tape

_MOST_COMBINED = 4  # Steps that overflow. Each set of them costs a replay.


class Overflowing(Edit):
    """Has some steps overflow as their own dtype would. A device may keep any of them wider."""

    def __init__(self, steps: Collection[Step]) -> None:
        self._steps = steps

    def touches(self, step: Step) -> bool:
        return step in self._steps

    def results(self, step: Step, results: list[torch.Tensor], given: dict[str, Any]) -> None:
        for result in results:
            if result.is_floating_point():
                narrow = result.to(step.dtype)
                result.copy_(torch.where(narrow.isinf(), narrow, result))


def ways_to_overflow(tape: Tape) -> Iterator[Overflowing]:
    steps = tape.overflowing_steps
    for count in range(1, _MOST_COMBINED + 1):
        yield from map(Overflowing, combinations(steps[:_MOST_COMBINED], count))
    if len(steps) > _MOST_COMBINED:
        yield Overflowing(steps)


class Finite(Edit):
    """Gives each step that rounds a number in place of NaN, and a huge one in place of infinity.

    An element that comes out the same for two such pairs has a right answer that is finite. Either
    it is a limit, as 0 is of gelu(-inf), or the NaN was only multiplied by a zero, such as that of
    a convolution's padding, which a kernel may skip.
    """

    def __init__(self, for_nan: float, for_infinity: float) -> None:
        self._numbers = for_nan, for_infinity, -for_infinity

    def touches(self, step: Step) -> bool:
        return step.accuracy.rounds

    def operand(self, step: Step, name: str, value: Any) -> Any:
        is_written = name in writable_names(step.op)

        def finite(tensor: torch.Tensor) -> torch.Tensor:
            if not is_inexact(tensor.dtype) or tensor.isfinite().all():
                return tensor
            numbers = tensor.nan_to_num(*self._numbers)
            return tensor.copy_(numbers) if is_written else numbers

        return map_leaves(finite, value)


# The squares and the cubes of these still fit float64.
FINITE_STAND_INS = Finite(0.7, 1e40), Finite(-1.3, 1e80)
