"""Follows what PyTorch leaves open in a step to the elements of the results that it reaches.

An open element gets its own set of right answers. Every other element is judged as usual.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from conformance.devices.torch_private import is_view, storage_id, tensors_in
from conformance.errors import Gap
from conformance.ops.open_choices import UNINITIALISED
from conformance.ops.spec import MOVES, OpenResults, Options, UnsettledOperand
from conformance.oracles.expected import Bounds, Expected, ExpectedTensor, Ranges
from conformance.oracles.reference.bounds import anything
from conformance.oracles.reference.tape import Edit, NoReplay, Slot, Step, Tape
from conformance.torchapi.dtypes import Array, format_of, is_inexact, numbers

# It replays the tape with an edit, and gives the numbers of each tensor that is compared.
Replay = Callable[[Edit | None], list[Array]]
Answers = list[tuple[Array, Array]]  # Of one tensor: some positions, and a right value for each.

_MOST_REPLAYS = 256  # One for each place in a window of 16 by 16.
_MIXED_CHOICES = 4
# What depends on an operand changes with NaN or with one of these, even through a comparison.
_STAND_INS = (101.5, -101.5, 0.001)


class Reach:
    """Finds the steps and the tensors that some open results of a tape have an effect on."""

    def __init__(self, tape: Tape, open_results: Mapping[Step, Sequence[Slot]]) -> None:
        self._tape = tape
        self._storages: set[int] = set()
        self.steps: dict[Step, int] = {}  # With the number of open operands that each reads.
        self.is_everywhere = False  # A shape or a Python number depends on them.
        for step in tape.steps:
            if count := sum(map(self._holds, step.operands)):
                self.steps[step] = count
                self.is_everywhere |= step.reads_values
            for slot in step.changed if count else open_results.get(step, ()):
                if tape.tensors[slot].numel():
                    self._storages.add(storage_id(tape.tensors[slot]))

    def __contains__(self, slot: Slot) -> bool:
        return self.is_everywhere or self._holds(slot)

    def _holds(self, slot: Slot) -> bool:
        return storage_id(self._tape.tensors[slot]) in self._storages


def open_results(tape: Tape, slots: Sequence[Slot]) -> dict[int, OpenResults]:
    """Finds the tensors among `slots` of which no element is settled, by their positions."""
    found = {at: UNINITIALISED for at, slot in enumerate(slots) if slot in tape.unwritten}
    for step in tape.steps:
        if isinstance(opening := step.opening, OpenResults):
            reach = Reach(tape, {step: _results_of(step, opening.results)})
            found = {at: opening for at, slot in enumerate(slots) if slot in reach} | found
    return found


def _results_of(step: Step, positions: Iterable[int] | None) -> list[Slot]:
    return step.changed if positions is None else [step.results[at] for at in positions]


def unjudged(expected: Expected, native: list[torch.Tensor], reason: str, gap: Gap) -> Expected:
    """Leaves only the dtypes and the shapes to be judged."""
    parts = tuple(map(anything, native))
    return replace(expected, parts=parts, canonical=None, looser=None, why_unjudged=reason, gap=gap)


def with_free_elements(expected: Expected, masks: list[Array], reason: str, gap: Gap) -> Expected:
    """Lets the numbers under each part's mask be anything. If that is all, nothing is judged."""
    parts = tuple(part.with_free(mask) for part, mask in zip(expected.parts, masks, strict=True))
    if any(mask.any() for mask in masks) and all(part.free.all() for part in parts):
        return replace(expected, parts=parts, why_unjudged=reason, gap=gap)
    return replace(expected, parts=parts)


def depend_on(unsettled: Mapping[Step, UnsettledOperand], replay: Replay) -> list[Array]:
    """Masks the numbers that change when those operands do. Raises `NoReplay`."""
    others = [replay(_StandIn(unsettled, value)) for value in _STAND_INS]
    with suppress(NoReplay):  # A factorisation refuses it.
        others.append(replay(_StandIn(unsettled, math.nan)))
    return _mask_changes(replay(None), others)


def _mask_changes(usual: list[Array], others: Iterable[list[Array]]) -> list[Array]:
    masks = [np.zeros(each.shape, bool) for each in usual]
    for other in others:
        for mask, ours, theirs in zip(masks, usual, other, strict=True):
            mask |= _differ(ours, theirs)
    return masks


def _differ(first: Array, second: Array) -> Array:
    differs: Array = (first != second) & ~(np.isnan(first) & np.isnan(second))
    differs |= (np.signbit(first) != np.signbit(second)) & (first == 0)
    return differs


class _StandIn(Edit):
    """Puts one number in place of the unsettled elements of operands."""

    def __init__(self, unsettled: Mapping[Step, UnsettledOperand], value: float) -> None:
        self._unsettled, self._value = unsettled, value

    def touches(self, step: Step) -> bool:
        return step in self._unsettled

    def operand(self, step: Step, name: str, value: Any) -> Any:
        if name != self._unsettled[step].operand:
            return value
        pairs = zip(tensors_in(value), self._unsettled[step].masks, strict=True)
        changed = [t.masked_fill(mask, self._value) if mask.any() else t for t, mask in pairs]
        return changed if isinstance(value, list) else changed[0]


class _OtherChoice(Edit):
    """Moves each open element on by some turns through its options, from the CPU's own."""

    def __init__(self, options: Mapping[Step, Options], turns: int, *, is_uneven: bool) -> None:
        self._options, self._turns, self._is_uneven = options, turns, is_uneven

    def touches(self, step: Step) -> bool:
        return step in self._options

    def results(self, step: Step, results: list[torch.Tensor], given: dict[str, Any]) -> None:
        options = self._options[step]
        result = results[options.result]
        positions, order = options.positions.sort(stable=True)
        values = options.values[order].to(result.dtype)
        places, owner, counts = positions.unique(return_inverse=True, return_counts=True)
        starts, flat = counts.cumsum(0) - counts, result.flatten().clone()
        # Ties all move on together, so that the indices of a sort stay distinct.
        is_own = values == flat[positions]
        own = starts.clone()
        own[owner[is_own]] = is_own.nonzero().flatten()
        turns: Any = self._turns
        if self._is_uneven:
            generator = torch.Generator().manual_seed(turns)
            turns = torch.randint(2**20, places.shape, generator=generator)
        flat[places] = values[starts + (own - starts + turns) % counts]
        result.copy_(flat.view(result.shape))


class OpenElements:
    """Finds the right answers that a tape's open elements have, besides the CPU's own."""

    def __init__(self, tape: Tape, slots: list[Slot], replay: Replay) -> None:
        self._tape, self._slots, self._replay = tape, slots, replay
        self._options = {s: s.opening for s in tape.steps if isinstance(s.opening, Options)}
        self._unsettled = {
            step: step.opening for step in tape.steps if isinstance(step.opening, UnsettledOperand)
        }
        open_slots = {step: [step.results[each.result]] for step, each in self._options.items()}
        self._reach = Reach(tape, open_slots)

    def __bool__(self) -> bool:
        return bool(self._unsettled) or any(slot in self._reach for slot in self._slots)

    def added_to(self, expected: Expected) -> Expected:
        reason = next(s.opening.reason for s in (*self._unsettled, *self._options) if s.opening)
        try:
            if self._options:
                expected = self._with_options(expected, reason)
            if self._unsettled:
                if Reach(self._tape, {s: s.changed for s in self._unsettled}).is_everywhere:
                    raise NoReplay
                masks = depend_on(self._unsettled, self._replay)
                expected = with_free_elements(expected, masks, reason, Gap.HARMLESS)
        except NoReplay:
            native = [self._tape.tensors[slot] for slot in self._slots]
            reason += ", and the harness cannot follow where that leads"
            return unjudged(expected, native, reason, Gap.COUNTED)
        return expected

    def _with_options(self, expected: Expected, reason: str) -> Expected:
        if not self._reach.steps and (direct := self._direct_answers()) is not None:
            return self._with_distinct_indices(self._with_answers(expected, direct))
        count = max(int(each.positions.bincount().max()) for each in self._options.values())
        if self._reach.is_everywhere or count > _MOST_REPLAYS:
            raise NoReplay
        usual = self._replay(None)
        if not self._are_only_moved():  # Each mix of choices would give another answer.
            masks = _mask_changes(usual, self._other_choices(count, mixed=True))
            return with_free_elements(expected, masks, reason, Gap.COUNTED)
        answers: list[Answers] = [[] for _ in usual]
        for other in self._other_choices(count, mixed=False):
            for found, ours, theirs in zip(answers, usual, other, strict=True):
                positions = np.flatnonzero(_differ(ours, theirs))
                found.append((positions, theirs[positions]))
        return self._with_answers(expected, answers)

    def _with_distinct_indices(self, expected: Expected) -> Expected:
        dims = {step.results[o.result]: o.distinct_along for step, o in self._options.items()}
        pairs = zip(expected.parts, self._slots, strict=True)
        parts = tuple(replace(part, distinct_along=dims.get(slot)) for part, slot in pairs)
        return replace(expected, parts=parts)

    def _other_choices(self, count: int, *, mixed: bool) -> Iterator[list[Array]]:
        for turns in range(count):
            yield self._replay(_OtherChoice(self._options, turns, is_uneven=False))
        for seed in range(_MIXED_CHOICES if mixed else 0):  # Like choices may cancel out.
            yield self._replay(_OtherChoice(self._options, seed, is_uneven=True))

    def _direct_answers(self) -> list[Answers] | None:
        """Gives the options as they are, if the open tensors themselves are compared."""
        by_slot = {step.results[each.result]: each for step, each in self._options.items()}
        answers: list[Answers] = []
        for slot in self._slots:
            if options := by_slot.get(slot):
                positions = options.positions.numpy()
                if options.values.is_complex():
                    positions = (2 * positions[:, None] + [0, 1]).ravel()
                answers.append([(positions, numbers(options.values))])
            elif slot in self._reach:
                return None
            else:
                answers.append([])
        return answers

    def _are_only_moved(self) -> bool:
        """Tells whether each element of a result depends on the choice of only one open element."""
        are_apart = all(options.are_apart for options in self._options.values())
        return all(
            (open_operands == 1 or step.name in ("cat", "stack"))
            and step not in self._options
            and (
                step.spec.accuracy is MOVES
                or is_view(step.op)
                or step.name in ("_to_copy", "copy")
                or (are_apart and "max_pool" in step.name)
            )
            for step, open_operands in self._reach.steps.items()
        )

    def _with_answers(self, expected: Expected, answers: list[Answers]) -> Expected:
        are_ends = any(options.are_ends for options in self._options.values())
        rounds = bool(self._tape.rounding_steps)
        parts = [
            _with_ranges(part, found, are_ends=are_ends, rounds=rounds) if found else part
            for part, found in zip(expected.parts, answers, strict=True)
        ]
        return replace(expected, parts=tuple(parts))


def _with_ranges(
    part: ExpectedTensor, answers: Answers, *, are_ends: bool, rounds: bool
) -> ExpectedTensor:
    positions, values = map(np.concatenate, zip(*answers, strict=True))
    bounds = part.values
    if are_ends:
        low, high = bounds.low.copy(), bounds.high.copy()
        np.minimum.at(low, positions, values)
        np.maximum.at(high, positions, values)
        return part.with_values(replace(bounds, low=low, high=high))
    low = high = values
    if rounds and is_inexact(part.dtype):
        low, high = _with_error(values, bounds, format_of(part.dtype).roundoff)
    return part.with_values(bounds.with_others(Ranges(positions, low, high)))


def _with_error(values: Array, bounds: Bounds, roundoff: float) -> tuple[Array, Array]:
    """Another answer has been through the same steps as the others, and may err as much."""
    with np.errstate(invalid="ignore", over="ignore"):
        widths = bounds.high - bounds.low
        error = widths[np.isfinite(widths)].max(initial=0) + 2 * roundoff * np.abs(values)
        error = np.where(np.isfinite(values), error, 0)
    return np.where(values == error, -0.0, values - error), values + error
