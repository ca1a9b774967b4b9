"""A variation is a set of changes to a call that must not change its result.

A planner chooses those that each call is put through, within the budget of its level.
"""

import itertools
import random
import zlib
from collections.abc import Callable, Hashable, Iterator
from functools import cached_property, lru_cache
from itertools import islice
from typing import NamedTuple, Protocol

from conformance.formats.results import Level
from conformance.oracles.call import Call
from conformance.program.data import Program
from conformance.torchapi.dtypes import STANDARD_DTYPES, bits_of, name_of
from conformance.variations.layouts import TRAITS, FarLayout

_TOO_LARGE_TO_VARY = 2**22  # Elements. Laying out more takes seconds, for each variation.
_STANDARD = set(map(name_of, STANDARD_DTYPES))  # The rest share their copying code, by width.
_HIGHEST_RANK = 5  # Channels-last has kernels for four and five dimensions, and none for more.


class Choice(NamedTuple):
    """Names one change, such as `input=strided` or `form=in_place`."""

    subject: str  # An axis, or for a layout, the tensor that has it.
    value: str

    @property
    def is_layout(self) -> bool:
        return self.value in TRAITS

    @property
    def adds_neighbours(self) -> bool:
        """Tells whether it puts other ops into the call's graph."""
        return self.subject in ("operands", "afterwards") and not self.is_layout

    @property
    def is_of_an_out(self) -> bool:
        """Its subject is "out" for all of a call's, or as in "out_1", one of several."""
        return self.subject == "out" or self.subject.removeprefix("out_").isdigit()

    @property
    def needs_out(self) -> bool:
        """Tells whether it changes `out`, so that the call must have that form."""
        return self.is_of_an_out or self.puts_far("out") or self == ("dirty", "out")

    def puts_far(self, tensor: str) -> bool:
        return self.subject == "far" and FarLayout.named(self.value).tensor == tensor


Variation = frozenset[Choice]
PLAIN: Variation = frozenset()

TO_OUT = Choice("form", "out")
IN_PLACE = Choice("form", "in_place")
AS_GIVEN = Choice("layout", "as_given")
DETERMINISTIC = Choice("state", "deterministic")
WIDENED = Choice("read", "widened")
DIRTY_AROUND, DIRTY_OUT, DIRTY_FREED = (Choice("dirty", v) for v in ("around", "out", "freed"))
_REPEATS = {Choice("state", "again"), Choice("state", "among_others"), DETERMINISTIC}


def combined(*choices: Choice) -> Variation:
    """Joins the choices, and adds the form that a layout of `out` needs."""
    needs_out = any(choice.needs_out for choice in choices)
    return frozenset((*choices, TO_OUT) if needs_out else choices)


def named_choices(variation: Variation) -> list[Choice]:
    """Sorts the choices, and leaves out the form that a layout of `out` implies."""
    has_out_layout = any(choice.needs_out for choice in variation)
    return sorted(variation - {TO_OUT} if has_out_layout else variation)


def label(variation: Variation) -> str:
    """Names it as results and baselines do: "input=strided+route=to_host"."""
    return "+".join(f"{subject}={value}" for subject, value in named_choices(variation)) or "plain"


def is_coherent(variation: Variation) -> bool:
    """Tells whether the choices can all be made at once."""
    aspects = set(map(_aspect_of, variation))
    subjects = {choice.subject for choice in variation}
    if TO_OUT not in variation and any(choice.needs_out for choice in variation):
        return False
    if IN_PLACE in variation and not _REPEATS.isdisjoint(variation):
        return False
    if "route" in subjects and "form" in subjects and TO_OUT not in variation:
        return False  # Only `to` and `copy_` can move a tensor.
    if len(variation) > 1 and any(choice.adds_neighbours for choice in variation):
        return False  # They rewrite the plain call, and the other axes would undo that.
    if DIRTY_AROUND in variation and AS_GIVEN in variation:
        return False  # Each input would get a buffer of its own.
    return len(aspects) == len(variation)


def _aspect_of(choice: Choice) -> tuple[str, str]:
    """A variation has at most one choice of each aspect."""
    if choice.subject == "dirty":
        return choice
    return choice.subject, TRAITS[choice.value].aspect if choice.is_layout else ""


def all_dirty(choices: tuple[Choice, ...]) -> list[Variation]:
    """Poisons all that can be at once: for a new result, and then for `out` and after offsets."""
    dirty = [choice for choice in (DIRTY_AROUND, DIRTY_FREED) if choice in choices]
    more = [each for each in choices if each.value == "offset" and not each.is_of_an_out]
    more += [DIRTY_OUT] if DIRTY_OUT in choices and TO_OUT in choices else []
    return [combined(*dirty), combined(*dirty, *more)] if dirty else []


def simpler_than(variation: Variation) -> Iterator[Variation]:
    """Yields its coherent proper subsets, smallest first."""
    for size in range(len(variation)):
        subsets = map(frozenset, itertools.combinations(sorted(variation), size))
        yield from filter(is_coherent, subsets)


ShuffledCycle = Iterator[Variation]  # Gives each of a list once, and then shuffles it again.
_KEY_ROUTES = (Choice("route", "to_device"), Choice("route", "to_host"))


class _Effort(NamedTuple):
    """Says how many variations a level spends on a call, besides a first one's single changes."""

    key_pairs: bool  # This and the next are for the first call of its kind in a case.
    first_pairs: int  # At the exhaustive level, it meets every pair.
    later_singles: int
    later_pairs: int


_EFFORT: dict[Level, _Effort] = {
    "smoke": _Effort(key_pairs=False, first_pairs=4, later_singles=1, later_pairs=0),
    "standard": _Effort(key_pairs=True, first_pairs=6, later_singles=1, later_pairs=1),
    "exhaustive": _Effort(key_pairs=True, first_pairs=0, later_singles=8, later_pairs=8),
}


class _Candidates:
    """Lists the variations that a call's choices make. Many calls never need the pairs."""

    def __init__(self, choices: tuple[Choice, ...]) -> None:
        self._choices = choices
        clean = (combined(choice) for choice in choices if choice.subject != "dirty")
        self.singles = [*clean, *dict.fromkeys(all_dirty(choices))]
        self.neighbours = [combined(choice) for choice in choices if choice.adds_neighbours]
        # Each of these reaches code of its own, whatever the sizes and the dtype.
        subjects = {"form", "incoming", "route", "precision"}
        self.other_kernels = [v for v in self.singles if {c.subject for c in v} <= subjects]

    @cached_property
    def pairs(self) -> tuple[list[Variation], list[Variation]]:
        """Lists the key pairs, and the others."""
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
    def routed_copies(self) -> list[Variation]:
        """A copy within one dtype has the most short cuts, so each layout goes each way."""
        layouts = [choice for choice in self._choices if choice.is_layout]
        routes = [choice for choice in self._choices if choice.subject == "route"]
        pairs = [combined(*pair) for pair in itertools.product(layouts, routes)]
        into_out = [pair | {TO_OUT} for pair in pairs] if TO_OUT in self._choices else []
        return [each for each in dict.fromkeys([*pairs, *into_out]) if each not in self.pairs[0]]

    @cached_property
    def key_combinations(self) -> list[Variation]:
        """These take the place of the key pairs, for a function that may have many arguments."""
        layouts = [choice for choice in self._choices if choice.is_layout]
        first = [choice for choice in layouts if choice.subject == layouts[0].subject]
        traits = dict.fromkeys(choice.value for choice in layouts)
        found = [
            *(combined(*(each for each in layouts if each.value == trait)) for trait in traits),
            *(combined(choice, Choice(choice.subject, "offset")) for choice in first),
            *(combined(choice, IN_PLACE) for choice in layouts if IN_PLACE in self._choices),
        ]
        return [variation for variation in found if len(variation) > 1 and is_coherent(variation)]


_candidates = lru_cache(maxsize=128)(_Candidates)  # The calls of a suite have few sets of choices.


def _is_key(first: Choice, second: Choice) -> bool:
    """Pairs that select code of their own: a route with a layout, and two like layouts."""
    if second.subject == "route":
        return second in _KEY_ROUTES
    return first.is_layout and first.value == second.value


class Planner(Protocol):
    """Picks the variations for the calls of one case."""

    def plan(self, call: Call, choices: tuple[Choice, ...]) -> list[Variation]: ...


class SamplingPlanner:
    """Makes one or two changes at a time. The run's seed plays no part in which.

    The first call of each kind meets every single change, the key pairs and a few more. Later
    ones take turns through all of them. Where layouts matter least, as for an empty tensor or a
    rare dtype, a first call meets every form and route, and a sample of the other changes.
    """

    def __init__(
        self, case_id: str, level: Level, *, by_input: bool, samples_variations: bool = False
    ) -> None:
        self._case_id, self._level = case_id, level
        self._samples = samples_variations and level != "exhaustive"
        self._effort = _EFFORT["smoke" if self._samples else level]
        self._by_input = by_input  # A drawn example must get the same ones when it is replayed.
        self._kinds: set[Hashable] = set()
        self._turns = itertools.count()
        self._cycles: dict[tuple[Choice, ...], tuple[ShuffledCycle, ShuffledCycle]] = {}

    def plan(self, call: Call, choices: tuple[Choice, ...]) -> list[Variation]:
        if any(size > _TOO_LARGE_TO_VARY for size in _sizes(call)):
            return []
        # The test chose these strides for this very call, so no other call can try them instead.
        as_given = [combined(AS_GIVEN)] if AS_GIVEN in choices else []
        return [*self._sample(call, tuple(c for c in choices if c != AS_GIVEN)), *as_given]

    def _sample(self, call: Call, choices: tuple[Choice, ...]) -> list[Variation]:
        candidates, effort = _candidates(choices), self._effort
        if self._by_input:
            singles, pairs = _cycles(candidates, _checksum(call.program))
        else:
            if choices not in self._cycles:
                self._cycles[choices] = _cycles(candidates, f"{self._case_id} {len(self._cycles)}")
            singles, pairs = self._cycles[choices]
            if (kind := _kind_of(call, choices)) not in self._kinds:
                self._kinds.add(kind)
                return self._for_a_first_call(call, candidates, singles, pairs)
        later = [*islice(singles, effort.later_singles), *islice(pairs, effort.later_pairs)]
        # A later call often has other options, and neighbours are in no pair.
        if candidates.neighbours and not self._by_input:
            later.append(candidates.neighbours[next(self._turns) % len(candidates.neighbours)])
        return list(dict.fromkeys(later)) if candidates.neighbours else later

    def _for_a_first_call(
        self, call: Call, candidates: _Candidates, singles: ShuffledCycle, pairs: ShuffledCycle
    ) -> list[Variation]:
        if self._level == "exhaustive":
            combinations = [] if call.oracle.is_exact else candidates.key_combinations
            combinations = candidates.routed_copies if _is_a_plain_copy(call) else combinations
            return [*candidates.singles, *itertools.chain(*candidates.pairs), *combinations]
        samples = self._samples or (call.oracle.is_the_cpu and self._level == "smoke")
        if samples or min(_sizes(call)) == 0 or not call.dtypes <= _STANDARD:
            return [*candidates.other_kernels, *islice(singles, self._effort.first_pairs)]
        key = []
        if self._effort.key_pairs and _size_of(call) > 1:
            key = candidates.pairs[0] if call.oracle.is_exact else candidates.key_combinations
            key = [*key, *candidates.routed_copies] if _is_a_plain_copy(call) else key
        return [*candidates.singles, *key, *islice(pairs, self._effort.first_pairs)]


def _is_a_plain_copy(call: Call) -> bool:
    return call.spec.is_transfer and len(call.dtypes) == 1


def _checksum(program: Program) -> int:
    return zlib.crc32(b"".join(map(bits_of, program.values.values())))


def _sizes(call: Call) -> list[int]:
    return [spec.values.numel() for spec in call.program.inputs.values()] or [0]


def _size_of(call: Call) -> int:
    """An op with an exact oracle is trivial if any tensor is. Others often take a 0-dim one."""
    return min(_sizes(call)) if call.oracle.is_exact else max(_sizes(call))


def _kind_of(call: Call, choices: tuple[Choice, ...]) -> Hashable:
    """Calls of one kind are likely to take the same path through a kernel."""
    inputs, size = call.program.inputs, _size_of(call)
    rank = (
        0
        if call.oracle.is_exact
        else max((spec.values.ndim for spec in inputs.values()), default=0)
    )
    shape = size if size <= 1 else choices, min(rank, _HIGHEST_RANK)
    return call.function_key, tuple(inputs), call.dtypes, shape


def _cycles(candidates: _Candidates, seed: int | str) -> tuple[ShuffledCycle, ShuffledCycle]:
    """Makes one of the single changes, and one of the pairs."""
    generator = random.Random(seed)

    def cycle(variations: Callable[[], list[Variation]]) -> ShuffledCycle:
        while listed := variations():
            yield from generator.sample(listed, len(listed))

    return cycle(lambda: candidates.singles), cycle(lambda: [*itertools.chain(*candidates.pairs)])
