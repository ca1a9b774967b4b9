"""Chooses the variations that each check runs, within the budget of its level."""

import itertools
import random
import zlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from conformance.dtypes import STANDARD_DTYPES, name_of, raw_bytes
from conformance.engine.call import Call
from conformance.engine.variations import IN_PLACE, Choice, Variation, combined, is_coherent
from conformance.results import Level

_TOO_LARGE_TO_VARY = 2**22
_STANDARD = set(map(name_of, STANDARD_DTYPES))  # The rest share their copying code, by width.
_KEY_ROUTES = (Choice("route", "to_device"), Choice("route", "to_host"))


class _Effort(NamedTuple):
    key_pairs: bool  # This and the next are for the first call of its kind in a case.
    first_pairs: int
    later_singles: int
    later_pairs: int


_EFFORT: dict[Level, _Effort] = {
    "smoke": _Effort(key_pairs=False, first_pairs=4, later_singles=1, later_pairs=0),
    "standard": _Effort(key_pairs=True, first_pairs=6, later_singles=1, later_pairs=1),
    "exhaustive": _Effort(key_pairs=True, first_pairs=10**6, later_singles=8, later_pairs=8),
}


@dataclass(frozen=True)
class _Menu:
    singles: list[Variation]
    key_pairs: list[Variation]
    other_pairs: list[Variation]

    @property
    def spellings(self) -> list[Variation]:
        return [each for each in self.singles if {c.subject for c in each} <= {"form", "route"}]


@cache
def _menu(choices: tuple[Choice, ...]) -> _Menu:
    menu = _Menu([combined(choice) for choice in choices], [], [])
    for first, second in itertools.combinations(choices, 2):
        pair = combined(first, second)
        if is_coherent(pair) and pair not in menu.singles:
            (menu.key_pairs if _is_key(first, second) else menu.other_pairs).append(pair)
            if _is_key(first, second) and second.is_layout:  # Alike, a copy may take a short cut.
                menu.key_pairs.extend(pair | {route} for route in choices if route in _KEY_ROUTES)
    return menu


@cache
def _key_combinations(choices: tuple[Choice, ...]) -> list[Variation]:
    """In place of the key pairs, for a function that may have many arguments."""
    layouts = [choice for choice in choices if choice.is_layout]
    first = [choice for choice in layouts if choice.subject == layouts[0].subject]
    traits = dict.fromkeys(choice.value for choice in layouts)
    found = [
        *(combined(*(choice for choice in layouts if choice.value == trait)) for trait in traits),
        *(combined(choice, Choice(choice.subject, "offset")) for choice in first),
        *(combined(choice, IN_PLACE) for choice in layouts if IN_PLACE in choices),
    ]
    return [variation for variation in found if len(variation) > 1 and is_coherent(variation)]


def _is_key(first: Choice, second: Choice) -> bool:
    """Pairs that select code of their own: a route with a layout, and two like layouts."""
    if second.subject == "route":
        return second in _KEY_ROUTES
    return first.is_layout and first.value == second.value


class Planner:
    """For one case. The seed plays no part, so a known failure keeps its variations.

    The first call of each kind meets every single change, the key pairs and a few more. Later
    ones take turns through all of them. Where layouts matter least, in a light case, for an
    empty tensor or a rare dtype, it meets every form and route, and a few other single changes.
    """

    def __init__(
        self, case_id: str, level: Level, *, by_input: bool, is_light: bool = False
    ) -> None:
        self._case_id, self._level = case_id, level
        self._is_light = is_light and level != "exhaustive"
        self._effort = _EFFORT["smoke" if self._is_light else level]
        self._by_input = by_input  # A drawn example must get the same ones when it is replayed.
        self._kinds: set[Hashable] = set()
        self._decks: dict[tuple[Choice, ...], tuple[Iterator[Variation], Iterator[Variation]]] = {}

    def plan(self, call: Call, choices: tuple[Choice, ...]) -> list[Variation]:
        tensors, menu, effort = call.tensors.values(), _menu(choices), self._effort
        sizes = [tensor.numel() for tensor in tensors] or [0]
        if max(sizes) > _TOO_LARGE_TO_VARY:
            return []
        if self._by_input:
            data = b"".join(raw_bytes(tensor).tobytes() for tensor in tensors)
            singles, pairs = _decks(menu, zlib.crc32(call.forms["plain"].encode() + data))
        else:
            if choices not in self._decks:
                self._decks[choices] = _decks(menu, f"{self._case_id} {len(self._decks)}")
            singles, pairs = self._decks[choices]
            # Calls of one kind are likely to take the same path through a kernel.
            is_core = call.op.function is None
            size = min(sizes) if is_core else max(sizes)  # Other ops often take a 0-dim tensor.
            is_trivial = size <= 1
            shape = size if is_trivial else choices
            # Channels-last has kernels of its own for four and for five dimensions.
            rank = 0 if is_core else min(max((t.ndim for t in tensors), default=0), 5)
            kind = (
                call.op.function or call.op.name,
                tuple(call.tensors),
                frozenset(call.dtypes),
                shape,
                rank,
            )
            if kind not in self._kinds:
                self._kinds.add(kind)
                if effort.first_pairs >= len(menu.other_pairs):
                    return (
                        menu.singles
                        + menu.key_pairs
                        + menu.other_pairs
                        + ([] if is_core else _key_combinations(choices))
                    )
                is_light = self._is_light or (call.op.runs_on_cpu and self._level == "smoke")
                if is_light or min(sizes) == 0 or not call.dtypes <= _STANDARD:
                    return [*menu.spellings, *itertools.islice(singles, effort.first_pairs)]
                key_pairs = menu.key_pairs if is_core else _key_combinations(choices)
                key_pairs = key_pairs if effort.key_pairs and not is_trivial else []
                return [*menu.singles, *key_pairs, *itertools.islice(pairs, effort.first_pairs)]
        return [
            *itertools.islice(singles, effort.later_singles),
            *itertools.islice(pairs, effort.later_pairs),
        ]


def _decks(menu: _Menu, seed: int | str) -> tuple[Iterator[Variation], Iterator[Variation]]:
    """Of singles and of pairs. Each is dealt whole, and then shuffled again."""
    generator = random.Random(seed)

    def deal(deck: list[Variation]) -> Iterator[Variation]:
        while deck:
            yield from generator.sample(deck, len(deck))

    return deal(menu.singles), deal(menu.key_pairs + menu.other_pairs)
