"""Plans the choices that cost too much for every case, such as a stretch, for a few calls."""

from collections import Counter
from collections.abc import Hashable, Iterator
from itertools import combinations

import torch

from conformance.devices import Adapter
from conformance.formats.results import Level
from conformance.oracles.call import Call
from conformance.torchapi.overloads import is_a_view_op
from conformance.variations.axes import axis_of, extremes_for
from conformance.variations.scale import Stretch, way_through_memory
from conformance.variations.variation import (
    DETERMINISTIC,
    IN_PLACE,
    TO_OUT,
    Choice,
    Variation,
    all_dirty,
    combined,
    is_coherent,
)

_MODES = ("mode", "transform")
_MOST_KERNELS = 2


class ExtremesPlanner:
    """Gives each kind of extreme to the first calls of a case that it suits, and modes in pairs."""

    def __init__(self, adapter: Adapter, level: Level, *, only_modes: bool = False) -> None:
        self._adapter, self._level, self._only_modes = adapter, level, only_modes
        self._uses: Counter[Hashable] = Counter()

    def plan(self, call: Call, choices: tuple[Choice, ...]) -> list[Variation]:
        if call.expected.why_unjudged:
            return []
        picked = list(self._picked(call, choices))
        variations = list(map(combined, picked))
        if IN_PLACE in choices:
            first = next(iter(call.program.inputs))
            variations += (combined(each, IN_PLACE) for each in picked if each.puts_far(first))
        if modes := [choice for choice in picked if choice.subject in _MODES]:
            modes += [DETERMINISTIC] if DETERMINISTIC in choices else []
            variations += filter(is_coherent, map(frozenset, combinations(modes, 2)))
        return variations if self._only_modes else [*variations, *all_dirty(choices)]

    def _picked(self, call: Call, choices: tuple[Choice, ...]) -> Iterator[Choice]:
        for choice in extremes_for(call, self._adapter):
            if (choice.needs_out and TO_OUT not in choices) or not self._is_wanted(choice, call):
                continue
            axis = axis_of(choice)
            kind = call.is_gradient, axis.subject, axis.kind_of(choice, call)
            if self._uses[kind] < axis.turns and axis.is_possible(choice, call):
                self._uses[kind] += 1
                if not self._repeats_a_costly_one(choice, call):
                    yield choice

    def _is_wanted(self, choice: Choice, call: Call) -> bool:
        if self._only_modes:
            return choice.subject in _MODES
        if choice.subject == "transform":  # A vendor's own kernel need have no rule for one.
            return call.oracle.is_the_cpu
        if self._level == "exhaustive" or not _is_costly(choice):
            return True
        is_narrow = not call.dtypes.isdisjoint(("float16", "bfloat16"))
        return Stretch.named(choice.value).power < 31 and not is_narrow and _has_own_kernel(call)

    def _repeats_a_costly_one(self, choice: Choice, call: Call) -> bool:
        """Counts a long stretch, and tells whether an earlier one has taken its way already."""
        if not _is_costly(choice):
            return False
        stretch = Stretch.named(choice.value)
        if self._level == "exhaustive" and stretch.power < 31:
            return False
        way = call.is_gradient, stretch.power, way_through_memory(call, stretch)
        self._uses[way] += 1
        return self._uses[way] > 1


def _is_costly(choice: Choice) -> bool:
    return choice.subject == "stretch" and Stretch.named(choice.value).power > 16


def _has_own_kernel(call: Call) -> bool:
    """Tells it from a call that is only made of other ops, which their own cases stretch."""
    kernels = [name for name in call.expected.aten if not is_a_view_op(name)]
    if call.is_gradient:
        kernels = [name for name in kernels if "backward" in name]
        return 0 < len(kernels) <= _MOST_KERNELS
    name = call.op.rpartition(".")[2]
    is_named = any(name in kernel for kernel in kernels) or hasattr(
        torch.ops.aten, f"_fused_{name}"
    )
    return is_named or len(kernels) <= _MOST_KERNELS or not call.oracle.is_the_cpu
