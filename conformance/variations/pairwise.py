"""Plans many changes at once, so that few variations cover every pair of them."""

from collections.abc import Hashable

from conformance.formats.results import Level
from conformance.inputs.covering import CoveringArray, TripleArray
from conformance.oracles.call import Call
from conformance.program.data import forward_call, forward_of
from conformance.variations.axes import with_views
from conformance.variations.layouts import FORMATS, TRAITS
from conformance.variations.special import SpecialValuesAxis
from conformance.variations.variation import (
    DETERMINISTIC,
    IN_PLACE,
    TO_OUT,
    WIDENED,
    Choice,
    Variation,
    combined,
    is_coherent,
)

_VARIATIONS_OF_A_CALL: dict[Level, int] = {"smoke": 2, "standard": 2, "exhaustive": 8}
_UNCHANGED = ""
# These set the layouts themselves, widen the bounds, or leave inputs unused.
_TRIED_ALONE = ("layout", "precision", "incoming")


class PairwisePlanner:
    """Crosses layouts and forms with each other, and with the sizes and options of the calls.

    Triage finds which of a failing variation's choices matter.
    """

    def __init__(self, case_id: str, level: Level, *, in_triples: bool = False) -> None:
        self._array = TripleArray(case_id) if in_triples else CoveringArray(case_id)
        self._in_triples = in_triples
        self._count = _VARIATIONS_OF_A_CALL[level]

    def plan(self, call: Call, choices: tuple[Choice, ...]) -> list[Variation]:
        given, layouts = _features_of(call), [c for c in with_views(call, choices) if c.is_layout]
        variations = [combined(choice) for choice in choices if choice.subject in _TRIED_ALONE]
        if self._in_triples:  # The op's pairwise cases have those that are tried alone.
            given, variations = given | _shapes_of(call), []
            choices = (*choices, *SpecialValuesAxis.of_one_element(call))
        # Images have kernels for channels-last, and the most dimensions to take a view of.
        is_image = any(values.ndim in (4, 5) for values in call.program.values.values())
        for turn in range(self._count + is_image):
            self._array.start_row(given)
            picked = self._form(choices)
            picked += self._layouts(layouts, picked)
            if turn % 2:  # Special values can hide a wrong result, so half have none.
                picked += self._extra(choices, picked)
            else:  # Poison hides nothing, but a stray read of a decoy may show where NaN does not.
                dirty = [each for each in choices if each.subject == "dirty"]
                picked += [each for each in dirty if TO_OUT in picked or not each.needs_out]
            self._array.end_row()
            variations.append(frozenset(picked))
        if neighbours := [choice for choice in choices if choice.adds_neighbours]:
            self._array.start_row(given)
            variations.append(combined(self._array.choose("neighbours", neighbours)))
            self._array.end_row()
        return list(filter(None, dict.fromkeys(variations)))

    def _form(self, choices: tuple[Choice, ...]) -> list[Choice]:
        # A method reaches the same kernel as its function.
        forms = [each for each in choices if each.subject == "form" and each.value != "method"]
        # An `out` has layouts to go through, and so gets more turns than the other forms.
        if TO_OUT in forms and self._array.choose("out's turn", range(3)) == 0:
            return [TO_OUT]
        return self._at_most_one("form", forms)

    def _extra(self, choices: tuple[Choice, ...], picked: list[Choice]) -> list[Choice]:
        extras = [c for c in choices if c.subject == "special" or c in (DETERMINISTIC, WIDENED)]
        return self._at_most_one("extra", [c for c in extras if is_coherent(combined(*picked, c))])

    def _at_most_one(self, factor: str, choices: list[Choice]) -> list[Choice]:
        chosen = self._array.choose(factor, [None, *choices])
        return [chosen] if chosen else []

    def _layouts(self, layouts: list[Choice], picked: list[Choice]) -> list[Choice]:
        offered: dict[str, list[str]] = {}
        for choice in layouts:
            if TO_OUT in picked or not choice.is_of_an_out:
                offered.setdefault(choice.subject, []).append(choice.value)
        if not offered:
            return []
        first = next(iter(offered))
        if IN_PLACE in picked:
            offered[first] = [name for name in offered[first] if TRAITS[name].kind != "expanded"]

        # A kernel's quick paths want all of its tensors alike, or all but one of them contiguous.
        scope = self._array.choose("scope", ("each", "each again", "alike", "one"))
        if scope == "one":
            only = self._array.choose("the one", list(offered))
            offered = {only: offered[only]}
        traits: dict[str, list[str]] = {}
        for subject, names in offered.items():
            if scope == "alike" and subject != first:
                traits[subject] = [name for name in traits[first] if name in names]
            else:
                traits[subject] = self._traits(subject, names)
        return [Choice(subject, name) for subject in traits for name in traits[subject]]

    def _traits(self, subject: str, offered: list[str]) -> list[str]:
        """Picks a memory format, a view of one dimension on top of it, and an offset."""
        kinds: dict[str, list[str]] = {}
        for name in offered:
            if TRAITS[name].aspect in ("view", "lazy") or name in FORMATS:
                kinds.setdefault(TRAITS[name].kind or name, []).append(name)
        kind = self._array.choose(f"{subject} layout", [_UNCHANGED, *kinds])
        names = [self._array.choose(f"{subject} {kind}", kinds[kind])] if kind else []
        if names and TRAITS[names[0]].aspect == "view":
            formats = [name for name in FORMATS if name in offered]
            names.append(self._array.choose(f"{subject} format", [_UNCHANGED, *formats]))
        names.append(self._array.choose(f"{subject} offset", (_UNCHANGED, "offset", "unaligned")))
        return list(filter(None, names))


def _features_of(call: Call) -> dict[str, Hashable]:
    """Lists what may send the call down a path of its own through a kernel."""
    node, forward = forward_call(call.program), forward_of(call.program)
    features: dict[str, Hashable] = {"gradients": forward and forward.parameters}
    for name, value in (*enumerate(node.args), *node.kwargs.items()):
        if isinstance(value, bool | int | float | str | None):
            features[f"argument {name}"] = value
    if shapes := [tuple(values.shape) for values in call.program.values.values()]:
        shape = max(shapes, key=lambda each: max(each, default=0))
        longest = max(shape, default=1)
        features["rank"] = len(shapes[0])
        features["size"] = longest.bit_length() // 3
        features["remainder"] = longest >= 63 and min((longest + 1) % 64, 3)
        features["axes after the longest"] = shape and min(shape[::-1].index(longest), 2)
    return features


def _shapes_of(call: Call) -> dict[str, Hashable]:
    """Says of each dimension whether it is empty, 1, short or past a tile, and gives the dtype."""
    features: dict[str, Hashable] = {"dtypes": call.dtypes}
    for name, values in list(call.program.values.items())[:2]:
        for dim, size in enumerate(reversed(values.shape)):
            features[f"{name} {dim}"] = min(size, 2) + (size > 8)
    return features
