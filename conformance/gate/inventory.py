"""The inventory records which cases were judged, as products such as `a/b[x={1|2},y={3|4}]`."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, get_args
from urllib.parse import unquote

import msgspec
from msgspec.structs import asdict, astuple

from conformance.formats.results import LEVELS, Case, Level, Run, Standing
from conformance.gate.patterns import split
from conformance.gate.unjudged import Unchecked

# Every id is held in memory. These limits keep that to about a gigabyte.
MOST_CASES = 2_000_000
MOST_CHARACTERS = 200_000_000

STANDINGS: tuple[Standing, ...] = get_args(Standing)

_CHOICE = re.compile(r"\{([^{}]*)\}")
_RESERVED = str.maketrans({char: f"%{ord(char):02X}" for char in "%{|}"})


class UncheckedCases(Unchecked, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Says how much went unchecked in each of the cases that one line stands for."""

    cases: str


class SuiteInventory(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Lists a suite's cases by the lowest level that runs them, and by how well they worked."""

    filters: tuple[str, ...] = ()  # Set if every run that it was taken from had just these.
    smoke: tuple[str, ...] = ()
    standard: tuple[str, ...] = ()
    exhaustive: tuple[str, ...] = ()
    passed: tuple[str, ...] = ()
    deviated: tuple[str, ...] = ()
    partly_refused: tuple[str, ...] = ()
    harness: str = ""  # The release that measured `unchecked`. Empty if none has.
    unchecked: tuple[UncheckedCases, ...] = ()  # A case with no line had next to nothing unchecked,
    unmeasured: tuple[str, ...] = ()  # unless it is among these, which came from an older release.


class Section(NamedTuple):
    """Says where a case lies in the inventory."""

    suite: str
    level: Level


Inventory = Mapping[str, SuiteInventory]


def sections(inventory: Inventory) -> dict[str, Section]:
    """Maps every id in the inventory to its suite and level."""
    found: dict[str, Section] = {}
    for suite, level in itertools.product(inventory, LEVELS):
        found |= dict.fromkeys(unpack(getattr(inventory[suite], level)), Section(suite, level))
    return found


def standings(inventory: Inventory) -> dict[str, Standing]:
    """Maps every id that the inventory says worked to how well it did."""
    found: dict[str, Standing] = {}
    for suite, standing in itertools.product(inventory.values(), STANDINGS):
        found |= dict.fromkeys(unpack(getattr(suite, standing)), standing)
    return found


def unchecked(inventory: Inventory, sections: Mapping[str, Section]) -> dict[str, Unchecked]:
    """Returns how much went unchecked of each case for which the inventory can tell."""
    measured = (case_id for case_id, at in sections.items() if inventory[at.suite].harness)
    found = dict.fromkeys(measured, Unchecked())
    for suite in inventory.values():
        for line in suite.unchecked:
            figures = Unchecked(**{k: v for k, v in asdict(line).items() if k != "cases"})
            found |= {case_id: figures for case_id in unpack([line.cases]) if case_id in found}
        for case_id in unpack(suite.unmeasured):
            found.pop(case_id, None)
    return found


def pack_unchecked(figures: Mapping[str, Unchecked]) -> tuple[UncheckedCases, ...]:
    """Returns sorted lines for the cases in which anything went unchecked."""
    alike: dict[Unchecked, list[str]] = defaultdict(list)
    for case_id, each in figures.items():
        if any(astuple(each)):
            alike[each].append(case_id)
    lines = (
        UncheckedCases(cases=line, **asdict(each))
        for each, ids in alike.items()
        for line in pack(ids)
    )
    return tuple(sorted(lines, key=lambda line: line.cases))


def standing_of(case: Case) -> Standing | None:
    """Says how well a case worked, or gives None if it failed or did not work at all."""
    if case.status not in ("pass", "deviation"):
        return None
    if case.refused:
        return "partly_refused"
    return "passed" if case.status == "pass" else "deviated"


def exceeded_limit(inventory: Inventory) -> str:
    """Names the limit that the ids would exceed, or gives "". It does not make the ids."""
    suites = inventory.values()
    for lines in (
        [line for suite in suites for key in LEVELS for line in getattr(suite, key)],
        [line for suite in suites for key in STANDINGS for line in getattr(suite, key)],
        [line for s in suites for line in (*s.unmeasured, *(each.cases for each in s.unchecked))],
    ):
        counts = list(map(_count_of_ids, lines))
        if sum(counts) > MOST_CASES:
            return f"{MOST_CASES:,} cases"
        lengths = map(_average_length_of_ids, lines)
        if sum(n * length for n, length in zip(counts, lengths, strict=True)) > MOST_CHARACTERS:
            return f"{MOST_CHARACTERS:,} characters in all its ids"
    return ""


def _count_of_ids(line: str) -> int:
    return math.prod(piece.count("|") + 1 for piece in _CHOICE.split(line))


def _average_length_of_ids(line: str) -> float:
    return sum(len(piece) / (piece.count("|") + 1) for piece in _CHOICE.split(line))


def covers(run: Run, section: Section, inventory: Inventory) -> bool:
    """Tells whether the run was bound to hold every inventoried case of this suite and level."""
    taken_with = inventory.get(section.suite, SuiteInventory()).filters
    return (
        not run.is_shard
        and (not run.filters or tuple(run.filters) == taken_with)
        and (not run.suites or section.suite in run.suites)
        and LEVELS.index(section.level) <= LEVELS.index(run.level)
    )


def pack(ids: Iterable[str]) -> tuple[str, ...]:
    """Makes sorted lines that `unpack` turns into exactly these ids."""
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
    """Makes one row of those that differ in this column alone."""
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
