"""Chooses the variations that each check runs, within the budget of its level."""

import itertools
import random
import zlib
from collections.abc import Callable, Hashable, Iterator
from functools import cached_property, lru_cache
from itertools import islice
from typing import NamedTuple

from conformance.dtypes import STANDARD_DTYPES, name_of, raw_bytes
from conformance.engine.calls.call import Call
from conformance.engine.calls.variations import IN_PLACE, Choice, Variation, combined, is_coherent
from conformance.results import Level

_Deck = Iterator[Variation]
_TOO_LARGE_TO_VARY = 2**22
_STANDARD = set(map(name_of, STANDARD_DTYPES))  # The rest share their copying code, by width.
_KEY_ROUTES = (Choice("route", "to_device"), Choice("route", "to_host"))


class _Effort(NamedTuple):
    key_pairs: bool  # This and the next are for the first call of its kind in a case.
    first_pairs: int  # At the exhaustive level, it meets every pair.
    later_singles: int
    later_pairs: int


_EFFORT: dict[Level, _Effort] = {
    "smoke": _Effort(key_pairs=False, first_pairs=4, later_singles=1, later_pairs=0),
    "standard": _Effort(key_pairs=True, first_pairs=6, later_singles=1, later_pairs=1),
    "exhaustive": _Effort(key_pairs=True, first_pairs=0, later_singles=8, later_pairs=8),
}


class _Menu:
    """The variations that a call's choices make. Many calls never need the pairs."""

    def __init__(self, choices: tuple[Choice, ...]) -> None:
        self._choices = choices
        self.singles = [combined(choice) for choice in choices]
        self.spellings = [
            each for each in self.singles if {c.subject for c in each} <= {"form", "route"}
        ]

    @cached_property
    def pairs(self) -> tuple[list[Variation], list[Variation]]:
        """The key ones, and the others."""
        key: list[Variation] = []
        others: list[Variation] = []
        singles, routes = set(self.singles), [c for c in self._choices if c in _KEY_ROUTES]
        for first, second in itertools.combinations(self._choices, 2):
            pair = combined(first, second)
            if is_coherent(pair) and pair not in singles:
                (key if _is_key(first, second) else others).append(pair)
                if _is_key(first, second) and second.is_layout:  # A copy may take a short cut.
                    key.extend(pair | {route} for route in routes)
        return key, others

    @cached_property
    def key_combinations(self) -> list[Variation]:
        """In place of the key pairs, for a function that may have many arguments."""
        layouts = [choice for choice in self._choices if choice.is_layout]
        first = [choice for choice in layouts if choice.subject == layouts[0].subject]
        traits = dict.fromkeys(choice.value for choice in layouts)
        found = [
            *(combined(*(each for each in layouts if each.value == trait)) for trait in traits),
            *(combined(choice, Choice(choice.subject, "offset")) for choice in first),
            *(combined(choice, IN_PLACE) for choice in layouts if IN_PLACE in self._choices),
        ]
        return [variation for variation in found if len(variation) > 1 and is_coherent(variation)]


_menu = lru_cache(maxsize=128)(_Menu)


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
        self._decks: dict[tuple[Choice, ...], tuple[_Deck, _Deck]] = {}

    def plan(self, call: Call, choices: tuple[Choice, ...]) -> list[Variation]:
        tensors, menu, effort = call.tensors.values(), _menu(choices), self._effort
        if any(tensor.numel() > _TOO_LARGE_TO_VARY for tensor in tensors):
            return []
        if self._by_input:
            data = b"".join(raw_bytes(tensor).tobytes() for tensor in tensors)
            singles, pairs = _decks(menu, zlib.crc32(call.forms["plain"].encode() + data))
        else:
            if choices not in self._decks:
                self._decks[choices] = _decks(menu, f"{self._case_id} {len(self._decks)}")
            singles, pairs = self._decks[choices]
            if (kind := _kind_of(call, choices)) not in self._kinds:
                self._kinds.add(kind)
                return self._for_a_first_call(call, menu, singles, pairs)
        return [*islice(singles, effort.later_singles), *islice(pairs, effort.later_pairs)]

    def _for_a_first_call(
        self, call: Call, menu: _Menu, singles: _Deck, pairs: _Deck
    ) -> list[Variation]:
        effort, is_core = self._effort, call.op.function is None
        is_light = self._is_light or (call.op.runs_on_cpu and self._level == "smoke")
        is_empty = min((tensor.numel() for tensor in call.tensors.values()), default=0) == 0
        if self._level == "exhaustive":
            return [
                *menu.singles,
                *itertools.chain(*menu.pairs),
                *menu.key_combinations * (not is_core),
            ]
        if is_light or is_empty or not call.dtypes <= _STANDARD:
            return [*menu.spellings, *islice(singles, effort.first_pairs)]
        key = []
        if effort.key_pairs and _size_of(call) > 1:
            key = menu.pairs[0] if is_core else menu.key_combinations
        return [*menu.singles, *key, *islice(pairs, effort.first_pairs)]


def _size_of(call: Call) -> int:
    """A core op is trivial if any tensor is. Other functions often take a 0-dim one."""
    sizes = [tensor.numel() for tensor in call.tensors.values()] or [0]
    return max(sizes) if call.op.function else min(sizes)


def _kind_of(call: Call, choices: tuple[Choice, ...]) -> Hashable:
    """Calls of one kind are likely to take the same path through a kernel."""
    size = _size_of(call)
    # Channels-last has kernels of its own for four and for five dimensions.
    ranks = [min(tensor.ndim, 5) for tensor in call.tensors.values() if call.op.function]
    shape = size if size <= 1 else choices, max(ranks, default=0)
    return call.op.function or call.op.name, tuple(call.tensors), frozenset(call.dtypes), shape


def _decks(menu: _Menu, seed: int | str) -> tuple[_Deck, _Deck]:
    """Of singles and of pairs. Each is dealt whole, and then shuffled again."""
    generator = random.Random(seed)

    def deal(cards: Callable[[], list[Variation]]) -> _Deck:
        while deck := cards():
            yield from generator.sample(deck, len(deck))

    return deal(lambda: menu.singles), deal(lambda: [*itertools.chain(*menu.pairs)])
