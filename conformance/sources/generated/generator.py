"""Draws sound programs on a theme, which says what ops they favour and how they are called."""

import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto

import torch

from conformance.devices import Feature
from conformance.devices.torch_private import storage_id
from conformance.program.data import Ref
from conformance.sources.generated import guards, recipes
from conformance.sources.generated.data import (
    Arguments,
    Behaviour,
    Generated,
    lengths_in,
    with_length,
    with_other_scalars,
    with_other_values,
)
from conformance.sources.generated.drawing import Drawing, Recipe, Sizes
from conformance.sources.generated.soundness import Unsound, traces_of

Family = Sequence[Recipe]

OPS = {name: recipe for kind in recipes.KINDS for name, recipe in kind.items()}
POINTWISE, REDUCTIONS, MOVEMENTS, VIEWS, IDENTITIES, LAYERS, WRITES = (
    tuple(kind.values()) for kind in recipes.KINDS
)
_REPEATS: Family = (recipes.repeated,)
_ANY = (POINTWISE, POINTWISE, POINTWISE, REDUCTIONS, MOVEMENTS, VIEWS)
_USUAL_SIZES = Sizes()
_ATTEMPTS_AT_A_STEP = 20
_MOST_CHANGES = 4  # Dynamo compiles one function at most eight times.
_ATTEMPTS_AT_A_PROGRAM = 200  # So that a theme which a dtype cannot have ends in an error.


def _named(names: str) -> Family:
    return [
        recipe for name in names.split() for key, recipe in OPS.items() if name in key.split("|")
    ]


_SCALINGS = _named("scalar_mul scalar_mul scalar_add scalar_div")
_WITH_SCALARS = _named(
    "scalar_add scalar_mul masked_fill lerp pad full_like elu elu addcmul_ scalar_add_"
    + " clamp rms_norm" * 4
)
_COPIES = _named("copy_")
_ARITHMETIC, _PRODUCTS = _named("add sub mul"), _named("linear matmul addmm")


class Calls(Enum):
    """Says how a program's function is called."""

    ONCE = auto()
    WITH_OTHER_SCALARS = auto()
    WITH_OTHER_SHAPES = auto()
    NEARLY_ALIKE = auto()  # Each call differs from the first in one small thing.
    WITH_OTHER_OVERLAPS = auto()
    IN_OTHER_MODES = auto()
    WITH_AND_WITHOUT_AUTOCAST = auto()


@dataclass(frozen=True, kw_only=True)
class Theme:
    """A step's recipe is drawn from one of `families`, so one that is listed twice is likelier."""

    families: Sequence[Family]
    first: Family = ()  # If there are any, the first step is one of these.
    length: tuple[int, int] = (3, 6)  # The least and the most recipes.
    sizes: Sizes = _USUAL_SIZES
    calls: Calls = Calls.ONCE
    has_gradients: bool = False
    has_overlapping_inputs: bool = False
    has_like_inputs: bool = False  # There are three of one shape, and any may be written to.
    has_near_twins: bool = False  # A recipe is often followed twice, from the same value.
    needs: tuple[Feature, ...] = ()  # Of a graph device.


THEMES = {
    "chains": Theme(families=_ANY),
    "diamonds": Theme(families=(*_ANY, _REPEATS), has_near_twins=True),
    "layers": Theme(first=LAYERS, families=(*[POINTWISE] * 4, LAYERS, VIEWS), length=(2, 3)),
    "identities": Theme(first=IDENTITIES, families=(IDENTITIES, WRITES, VIEWS), length=(2, 3)),
    "views": Theme(first=VIEWS, families=(VIEWS, WRITES, WRITES, POINTWISE), length=(3, 5)),
    "updates": Theme(first=WRITES, families=(*[WRITES] * 5, POINTWISE), length=(2, 4)),
    "exchanges": Theme(
        families=(*[_COPIES] * 3, WRITES, WRITES, IDENTITIES),
        length=(2, 4),
        has_like_inputs=True,
        needs=("graph_in_place",),
    ),
    # Past about a thousand elements, compilers split a reduction or give it a loop.
    "long": Theme(
        families=(POINTWISE, POINTWISE, REDUCTIONS, REDUCTIONS, MOVEMENTS, VIEWS),
        length=(2, 4),
        sizes=Sizes(short=(1, 2, 3), long=(1031, 2053, 8209), share_of_long=1),
    ),
    # Compilers drop an axis of length 1, and with it some of their indexing.
    "ones": Theme(
        families=(*_ANY, LAYERS, LAYERS, WRITES), length=(2, 4), sizes=Sizes(short=(1, 1, 1, 2))
    ),
    "overlaps": Theme(
        families=(WRITES, WRITES, POINTWISE, REDUCTIONS, VIEWS),
        length=(2, 4),
        has_overlapping_inputs=True,
        needs=("graph_layouts", "graph_in_place"),
    ),
    "gradients": Theme(
        families=(*_ANY, LAYERS, IDENTITIES, WRITES, _REPEATS, _REPEATS),
        length=(2, 5),
        has_gradients=True,
        needs=("graph_gradients",),
    ),
    "scalars": Theme(
        # A compiler can make a tensor of the number for the first op, and often not for the next.
        first=_SCALINGS,
        families=(*[_WITH_SCALARS] * 4, POINTWISE),
        length=(2, 3),
        calls=Calls.WITH_OTHER_SCALARS,
        needs=("graph_reuse", "graph_arguments"),
    ),
    "shapes": Theme(
        families=(*_ANY, LAYERS, WRITES),
        length=(2, 4),
        calls=Calls.WITH_OTHER_SHAPES,
        needs=("graph_reuse",),
    ),
    "repeats": Theme(
        first=_WITH_SCALARS,
        families=(_WITH_SCALARS, *_ANY),
        length=(1, 2),
        calls=Calls.NEARLY_ALIKE,
        needs=("graph_reuse", "graph_arguments", "graph_layouts"),
    ),
    "aliases": Theme(
        first=WRITES,
        families=(WRITES, POINTWISE, REDUCTIONS),
        length=(1, 2),
        calls=Calls.WITH_OTHER_OVERLAPS,
        needs=("graph_reuse", "graph_layouts", "graph_in_place"),
    ),
    "modes": Theme(
        families=(*_ANY, LAYERS, IDENTITIES, WRITES, WRITES),
        length=(2, 4),
        calls=Calls.IN_OTHER_MODES,
        needs=("graph_reuse", "compiles"),
    ),
    # Every backend's autocast treats these ops alike.
    "autocast": Theme(
        first=_PRODUCTS,
        families=(_PRODUCTS, _ARITHMETIC),
        length=(1, 3),
        calls=Calls.WITH_AND_WITHOUT_AUTOCAST,
        needs=("graph_reuse", "compiles"),
    ),
}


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
                return self.finished(self._drawing())
        raise ValueError(f"no program on this theme can be drawn in {self.dtype}")

    def new_drawing(self) -> Drawing:
        theme = self.theme
        draw = Drawing(
            self.random,
            self.dtype,
            theme.sizes,
            has_gradients=theme.has_gradients,
            has_views=self.takes_views,
        )
        self._add_first_inputs(draw)
        return draw

    def finished(self, draw: Drawing) -> Generated:
        """Picks what the function returns, and how it is called. Raises `Unsound`."""
        if not self.writes_inputs and draw.trace.writes_an_input:
            raise Unsound("the device cannot show a write to an input")
        # A device may lose what it does not have to return, so only some values are.
        steps, values = draw.program.steps, draw.trace.values
        used = {name for step in steps for name in step.operands}
        written = {storage_id(values[step.target]) for step in steps if step.target}
        returned = [
            name
            for name in draw.program.values
            if name not in used or draw.chance(0.7 if storage_id(values[name]) in written else 0.1)
        ]
        returned += [step.target for step in steps[-1:] if step.target in draw.program.values]
        program = replace(draw.program, returned=tuple(dict.fromkeys(returned))).pruned()
        if not (program.steps and (program.returned or draw.trace.writes_an_input)):
            raise Unsound("nothing comes of it")
        program = self._with_its_calls(program)
        traces_of(program)
        return program.numbered_afresh()

    def _drawing(self) -> Drawing:
        theme, draw = self.theme, self.new_drawing()
        for number in range(self.random.randint(*theme.length)):
            family = theme.first if theme.first and not number else draw.one_of(theme.families)
            self._add_a_step(draw, family)
        if theme.calls is Calls.WITH_OTHER_OVERLAPS:  # It reads the other input after the writes.
            draw.add(Behaviour.ARITHMETIC, torch.add, Ref("x1"), draw.one_of((1, Ref("x0"))))
        return draw

    def _add_first_inputs(self, draw: Drawing) -> None:
        shape = draw.new_shape()
        if self.theme.has_overlapping_inputs:
            base = draw.tensor(draw.input((shape[0] + 1, *shape[1:]), self.dtype)).clone()
            pairs = (base[1:], base[:-1]), (base, base[:]), (base, base[1]), (base[::2], base[1:])
            draw.start_again(
                Generated(calls=(dict(zip(("x0", "x1"), draw.one_of(pairs), strict=True)),))
            )
        else:
            first = draw.input(shape, self.dtype)
            has_writes = WRITES in (self.theme.first, *self.theme.families)
            if has_writes and not self.writes_inputs:
                draw.add(Behaviour.MOVES, torch.clone, first)
        if self.theme.calls is Calls.WITH_OTHER_OVERLAPS:
            draw.input(shape, self.dtype)
        for _ in range(2 if self.theme.has_like_inputs else 0):
            draw.input(shape, self.dtype)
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
        if family is not WRITES or self.theme.has_like_inputs or draw.chance(0.25):
            return draw.any_value()
        tensors = draw.trace.tensors
        names = draw.program.parameters if self.writes_inputs else draw.program.values
        storage = storage_id(tensors[draw.one_of(names[:1])])
        return Ref(draw.one_of([n for n, t in tensors.items() if storage_id(t) == storage]))

    def _with_its_calls(self, program: Generated) -> Generated:
        first, modes = program.calls[0], list[str]()
        match self.theme.calls:
            case Calls.ONCE:
                return program
            case Calls.WITH_OTHER_SCALARS:
                calls = [with_other_scalars(first, shift) for shift in range(3)]
            case Calls.WITH_OTHER_SHAPES:
                calls = self._in_other_shapes(first)
            case Calls.NEARLY_ALIKE:
                changes = [*guards.OF_SCALARS.values(), *guards.OF_TENSORS.values()]
                calls = [
                    first,
                    *self._changed(program, changes[:1]),
                    *self._changed(program, changes[1:]),
                ]
            case Calls.WITH_OTHER_OVERLAPS:
                calls = self._changed(program, list(guards.OF_MEMORY.values()))
                if len(calls) < len(guards.OF_MEMORY):
                    raise Unsound("some overlap leaves its result open")
            case Calls.IN_OTHER_MODES:
                modes = ["inference", *self.random.sample(["", "no_grad", "deterministic"], 2)]
            case Calls.WITH_AND_WITHOUT_AUTOCAST:
                modes = ["", "bfloat16", "float16"]
        if modes:
            self.random.shuffle(modes)
            calls = [with_other_values(first, shift) for shift in range(len(modes))]
        return replace(program, calls=tuple(calls), modes=tuple(modes))

    def _in_other_shapes(self, first: Arguments) -> list[Arguments]:
        """A compiler makes dynamic what the second call changes. The third then reuses that."""
        lengths = [length for length in lengths_in(first) if length > 3]
        if not lengths:
            raise Unsound("no axis is long enough to vary")
        old = self.random.choice(lengths)
        new = self.random.sample(range(2, old), 2)
        return [*(with_length(first, old, each) for each in new), first]

    def _changed(self, program: Generated, changes: list[guards.Change]) -> list[Arguments]:
        """Makes a call with each of a few of the changes that leave the program sound."""
        calls: list[Arguments] = []
        for change in self.random.sample(changes, len(changes)):
            with suppress(Unsound, IndexError):
                if len(calls) < _MOST_CHANGES:
                    call = change(program.calls[0])
                    traces_of(replace(program, calls=(call,)))
                    calls.append(call)
        return calls
