"""Draws sound programs on a theme."""

import random
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from conformance.devices.torch_private import storage_id
from conformance.generated import calls
from conformance.generated.data import Arguments, Behaviour, Generated
from conformance.generated.drawing import Drawing
from conformance.generated.recipes import WRITES
from conformance.generated.soundness import Unsound, traces_of
from conformance.generated.themes import Calls, Family, Theme
from conformance.program.data import Ref

_ATTEMPTS_AT_A_STEP = 20
_ATTEMPTS_AT_A_PROGRAM = 200  # So that a theme which a dtype cannot have ends in an error.


@dataclass(frozen=True, kw_only=True)
class Generator:
    """What it draws follows from `random` alone, and from what the device can be given."""

    random: random.Random
    theme: Theme
    dtype: torch.dtype
    takes_views: bool
    writes_inputs: bool

    def program(self) -> Generated:
        for _ in range(_ATTEMPTS_AT_A_PROGRAM):
            with suppress(Unsound):
                program = self._called(self._function())
                writes = traces_of(program)[0].writes_an_input
                if not (program.returned or writes):
                    continue
                return program.numbered_afresh()
        raise ValueError(f"no program on this theme can be drawn in {self.dtype}")

    def _function(self) -> Generated:
        theme = self.theme
        draw = Drawing(
            self.random, self.dtype, has_gradients=theme.has_gradients, has_views=self.takes_views
        )
        self._add_first_inputs(draw)
        for number in range(self.random.randint(*theme.length)):
            family = theme.first if theme.first and not number else draw.one_of(theme.families)
            self._add_a_step(draw, family)
        program = draw.program
        # A device may lose what it does not have to return, so only some values are.
        used = {name for step in program.steps for name in step.operands}
        used -= {step.target for step in program.steps}
        returned = [name for name in program.values if name not in used or draw.chance(0.15)]
        if not self.writes_inputs and draw.trace.writes_an_input:
            raise Unsound("the device cannot show a write to an input")
        return replace(program, returned=tuple(returned)).pruned()

    def _add_first_inputs(self, draw: Drawing) -> None:
        shape = draw.new_shape()
        if self.theme.has_overlapping_inputs:
            base = draw.tensor(draw.input((shape[0] + 1, *shape[1:]), self.dtype)).clone()
            draw.program = Generated(calls=({},))
            pairs = (base[1:], base[:-1]), (base, base[:]), (base, base[1]), (base[::2], base[1:])
            for view in draw.one_of(pairs):
                draw.parameter("x", view)
        else:
            first = draw.input(shape, self.dtype)
            has_writes = WRITES in (self.theme.first, *self.theme.families)
            if has_writes and not self.writes_inputs:
                draw.add(Behaviour.MOVES, torch.clone, first)
        if self.theme.calls in (Calls.WITH_OTHER_SCALARS, Calls.NEARLY_ALIKE):
            floats = (0.0, 0.5, 1.0) if self.theme.calls is Calls.NEARLY_ALIKE else (0.25, 0.5)
            draw.parameter("s", draw.one_of(floats if self.dtype.is_floating_point else (2, 3)))

    def _add_a_step(self, draw: Drawing, family: Family) -> None:
        for _ in range(_ATTEMPTS_AT_A_STEP):
            recipe, start = draw.one_of(family), self._start(draw, family)
            if draw.attempt(recipe, start):
                if self.theme.has_near_twins and draw.chance(0.4):
                    draw.attempt(recipe, start)
                return
        raise Unsound("no recipe suits the program")

    def _start(self, draw: Drawing, family: Family) -> Ref:
        """Writes keep to one storage, so that each meets the views and the writes before it."""
        if family is not WRITES or draw.chance(0.25):
            return draw.any_value()
        tensors = draw.trace.tensors
        names = draw.program.parameters if self.writes_inputs else draw.program.values
        storage = storage_id(tensors[draw.one_of(names[:1])])
        return Ref(draw.one_of([n for n, t in tensors.items() if storage_id(t) == storage]))

    def _called(self, program: Generated) -> Generated:
        if not program.steps:
            raise Unsound("nothing is left of it")
        first = program.calls[0]
        return replace(program, calls=tuple(self._calls_like(first)))

    def _calls_like(self, first: Arguments) -> list[Arguments]:
        """A compiler makes dynamic what the second call changes. The third then reuses that."""
        match self.theme.calls:
            case Calls.WITH_OTHER_SCALARS:
                return [calls.with_other_scalars(first, shift) for shift in range(3)]
            case Calls.WITH_OTHER_SHAPES:
                lengths = [length for length in calls.lengths_in(first) if length > 3]
                if not lengths:
                    raise Unsound("no axis is long enough to vary")
                old = self.random.choice(lengths)
                new = self.random.sample(range(2, old), 2)
                return [*(calls.with_length(first, old, each) for each in new), first]
            case Calls.NEARLY_ALIKE:
                return [first, *calls.nearly_alike(first, self.random)]
        return [first]
