"""A covering array is a few rows of choices, in which every two or three choices meet."""

import random
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import cache
from typing import TypeVar

import numpy as np

from conformance.torchapi.dtypes import Array

Value = TypeVar("Value", bound=Hashable)

# A row that turns out to be no valid call still counts for this much. So each of its pairs is
# tried again, and one that is never valid is given up after a few tries.
_WEIGHT_OF_AN_INVALID_ROW = 0.4


@cache
def _worth(meetings: float | None) -> float:
    """Says how much it is worth that two choices meet once more."""
    return float(0.25 ** (meetings or 0))


class CoveringArray:
    """Makes rows one choice at a time, so that what is on offer may depend on earlier choices.

    Each choice goes to a value that has not been used, or else to the one that has met the rest of
    its row least often. That takes about twice as many rows as the fewest possible.
    """

    def __init__(self, seed: str) -> None:
        self._random = random.Random(seed)
        self._ids: dict[Hashable, int] = {}
        # How often each choice has met each other. Its meetings with itself are its uses.
        self._meetings: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        self._row: list[int] = []

    def start_row(self, given: Mapping[str, Hashable] | None = None) -> None:
        """`given` holds the choices that someone else has made for this row."""
        self._row = [self._id(factor, value) for factor, value in (given or {}).items()]

    def choose(self, factor: str, values: Sequence[Value]) -> Value:
        def novelty(value: Value) -> tuple[bool, float, float]:
            own = self._id(factor, value)
            met = self._meetings[own]
            pairs = sum(map(_worth, map(met.get, (own, *self._row))))
            return met.get(own, 0) < 1, pairs, self._random.random()

        chosen = max(values, key=novelty)
        self._row.append(self._id(factor, chosen))
        return chosen

    def end_row(self, *, is_valid: bool = True) -> None:
        weight = 1 if is_valid else _WEIGHT_OF_AN_INVALID_ROW
        for first in self._row:
            met = self._meetings[first]
            for second in self._row:
                met[second] += weight

    def _id(self, factor: str, value: Hashable) -> int:
        # With its type, since 0, 0.0 and False are equal.
        return self._ids.setdefault((factor, type(value), value), len(self._ids))


class TripleArray(CoveringArray):
    """Each choice goes to the value that makes the most new triples with the rest of its row."""

    def __init__(self, seed: str) -> None:
        super().__init__(seed)
        self._earlier = np.zeros((0, 0), np.float32)  # For each row, a 1 for each of its choices.

    def choose(self, factor: str, values: Sequence[Value]) -> Value:
        ids = {value: self._id(factor, value) for value in values}
        rows = self._widened()
        beside = rows[:, self._row]

        def novelty(value: Value) -> tuple[int, float, float]:
            uses = beside[rows[:, ids[value]] > 0]
            return int(np.count_nonzero(uses.T @ uses == 0)), -len(uses), self._random.random()

        chosen = max(values, key=novelty)
        self._row.append(self._id(factor, chosen))
        return chosen

    def end_row(self, *, is_valid: bool = True) -> None:
        """Some invalid rows count too, so that triples which are never valid are given up."""
        if is_valid or self._random.random() < _WEIGHT_OF_AN_INVALID_ROW:
            row = np.zeros((1, self._widened().shape[1]), np.float32)
            row[0, self._row] = 1
            self._earlier = np.concatenate([self._earlier, row])

    def _widened(self) -> Array:
        if missing := len(self._ids) - self._earlier.shape[1]:
            self._earlier = np.pad(self._earlier, ((0, 0), (0, missing)))
        return self._earlier
