"""The themes: each says which ops a program favours, and how it is called."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from conformance.devices import Feature
from conformance.generated import recipes
from conformance.generated.drawing import Recipe
from conformance.generated.recipes import (
    IDENTITIES,
    LAYERS,
    MOVEMENTS,
    POINTWISE,
    REDUCTIONS,
    VIEWS,
    WITH_SCALARS,
    WRITES,
)

Family = Sequence[Recipe]

_REPEATS: Family = (recipes.repeated,)
_ANY = (POINTWISE, POINTWISE, POINTWISE, REDUCTIONS, MOVEMENTS, VIEWS)


class Calls(Enum):
    """How a program's function is called."""

    ONCE = auto()
    WITH_OTHER_SCALARS = auto()
    WITH_OTHER_SHAPES = auto()
    NEARLY_ALIKE = auto()  # Each call differs from the first in one small thing.


@dataclass(frozen=True, kw_only=True)
class Theme:
    """A step's recipe is drawn from one of `families`, so one that is listed twice is likelier."""

    families: Sequence[Family]
    first: Family = ()  # If there are any, the first step is one of these.
    length: tuple[int, int] = (3, 6)  # The least and the most recipes.
    calls: Calls = Calls.ONCE
    has_gradients: bool = False
    has_overlapping_inputs: bool = False
    has_near_twins: bool = False  # A recipe is often followed twice, from the same value.
    needs: tuple[Feature, ...] = ()  # Of a graph device.


THEMES = {
    "chains": Theme(families=_ANY),
    "diamonds": Theme(families=(*_ANY, _REPEATS), has_near_twins=True),
    "layers": Theme(first=LAYERS, families=(*[POINTWISE] * 4, LAYERS, VIEWS), length=(2, 3)),
    "identities": Theme(first=IDENTITIES, families=(IDENTITIES, WRITES, VIEWS), length=(2, 3)),
    "views": Theme(first=VIEWS, families=(VIEWS, WRITES, WRITES, POINTWISE), length=(3, 5)),
    "updates": Theme(first=WRITES, families=(*[WRITES] * 5, POINTWISE), length=(2, 4)),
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
        first=(recipes.scaled, recipes.scaled, recipes.with_a_scalar),
        families=(*[WITH_SCALARS] * 4, POINTWISE),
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
        first=WITH_SCALARS,
        families=(WITH_SCALARS, *_ANY),
        length=(1, 2),
        calls=Calls.NEARLY_ALIKE,
        needs=("graph_reuse", "graph_arguments", "graph_layouts"),
    ),
}
