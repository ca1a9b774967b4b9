"""The baseline's record of which cases were judged, as products: `a/b[x={1|2},y={3|4}]`."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple
from urllib.parse import unquote

import msgspec

from conformance.gate.extent import is_shard
from conformance.gate.patterns import split
from conformance.results import LEVELS, Level, Run

MOST_CASES = 2_000_000

_CHOICE = re.compile(r"\{([^{}]*)\}")
_RESERVED = str.maketrans({char: f"%{ord(char):02X}" for char in "%{|}"})


class SuiteInventory(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """One suite's cases, by the lowest level that runs them."""

    filters: tuple[str, ...] = ()  # Set if every run that it was taken from had just these.
    smoke: tuple[str, ...] = ()
    standard: tuple[str, ...] = ()
    exhaustive: tuple[str, ...] = ()


class Place(NamedTuple):
    suite: str
    level: Level


Inventory = Mapping[str, SuiteInventory]


def places(inventory: Inventory) -> dict[str, Place]:
    """Every id in the inventory, with its suite and level."""
    found: dict[str, Place] = {}
    for place, lines in _sections(inventory):
        found.update(dict.fromkeys(unpack(lines), place))
    return found


def size(inventory: Inventory) -> int:
    """How many ids there are, without making them."""
    return sum(
        math.prod(choice.count("|") + 1 for choice in _CHOICE.findall(line))
        for _, lines in _sections(inventory)
        for line in lines
    )


def _sections(inventory: Inventory) -> Iterator[tuple[Place, tuple[str, ...]]]:
    for suite, level in itertools.product(inventory, LEVELS):
        yield Place(suite, level), getattr(inventory[suite], level)


def covers(run: Run, place: Place, inventory: Inventory) -> bool:
    """Whether the run was bound to hold every inventoried case of this suite and level."""
    taken_with = inventory.get(place.suite, SuiteInventory()).filters
    return (
        not is_shard(run)
        and (not run.filters or tuple(run.filters) == taken_with)
        and (not run.suites or place.suite in run.suites)
        and LEVELS.index(place.level) <= LEVELS.index(run.level)
    )


def pack(ids: Iterable[str]) -> tuple[str, ...]:
    """Sorted lines that `unpack` turns into exactly these ids."""
    tests: dict[tuple[str, ...], list[list[str]]] = defaultdict(list)
    for case_id in ids:
        pieces = split(case_id.translate(_RESERVED))
        tests[tuple(pieces[::2])].append(pieces)
    lines: list[str] = []
    for rows in tests.values():
        for column in reversed(range(1, len(rows[0]), 2)):
            rows = _join_on(column, rows)
        lines += map("".join, rows)
    return tuple(sorted(lines))


def _join_on(column: int, rows: list[list[str]]) -> list[list[str]]:
    """Make one row of those that differ in this column alone."""
    choices: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for row in rows:
        choices[(*row[:column], *row[column + 1 :])].append(row[column])
    return [[*rest[:column], _choice(values), *rest[column:]] for rest, values in choices.items()]


def _choice(values: list[str]) -> str:
    return values[0] if len(values) == 1 else "{" + "|".join(sorted(values)) + "}"


def unpack(lines: Iterable[str]) -> Iterator[str]:
    for line in lines:
        pieces = [[unquote(value) for value in piece.split("|")] for piece in _CHOICE.split(line)]
        yield from map("".join, itertools.product(*pieces))
