"""The ways to vary a call, and their names."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from conformance.devices import Adapter
from conformance.engine.calls.call import Call
from conformance.engine.calls.layouts import TRAITS
from conformance.oracles.expected import Outcome


class Choice(NamedTuple):
    subject: str  # A tensor argument, "out", or "form", "route", "state", "special" or "read".
    value: str

    @property
    def is_layout(self) -> bool:
        return self.value in TRAITS


Variation = frozenset[Choice]
PLAIN: Variation = frozenset()
_OUT = Choice("form", "out")
WIDENED = Choice("read", "widened")
IN_PLACE = Choice("form", "in_place")
_REPEATS = {Choice("state", state) for state in ("again", "among_others", "deterministic")}
_MOST_TENSORS = 6  # Of a long list, the first few and the last are varied.

SPECIAL_VALUES = {
    "nan": (math.nan,),
    "infinite": (math.inf, -math.inf),
    "zero": (-0.0, 0.0),
    "large": (100.0, -100.0),  # Its exponential overflows float32.
}

WIDER = {
    torch.bool: torch.int32,
    torch.uint8: torch.int32,
    torch.int8: torch.int32,
    torch.int16: torch.int32,
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
}
_PHRASES = {
    "out": "the result is written to an existing tensor",
    "in_place": "it is done in place",
    "nan": "some values are NaN",
    "infinite": "some values are infinite",
    "zero": "some values are zero",
    "large": "some values are as large as 100",
    "empty_out": "`out` must be resized",
    "to_device": "the copy goes from the host to the device",
    "to_host": "the copy goes from the device to the host",
    "across_cards": "the copy goes from one card to another",
    "to_device_non_blocking": "the copy to the device is non-blocking",
    "to_host_non_blocking": "the copy to the host is non-blocking",
    "again": "the call is repeated",
    "among_others": "calls on other values come before and after it",
    "deterministic": "deterministic mode is on",
    "other_card": "the tensors are not on the current card",
    "other_card_current": "another card is current and holds the tensors",
    "side_stream": "the current stream is not the default one",
    "widened": "the result is widened on the device before it is read",
}


def _named(variation: Variation) -> list[Choice]:
    """Without the choice that a layout of `out` implies."""
    has_out_layout = any(choice.subject == "out" for choice in variation)
    return sorted(variation - {_OUT} if has_out_layout else variation)


def label(variation: Variation) -> str:
    """As results and baselines name it: "input=strided+route=to_host"."""
    return "+".join(f"{subject}={value}" for subject, value in _named(variation)) or "plain"


def diagnosis(variation: Variation) -> str:
    """For a variation that fails where every simpler one passes."""
    if not variation:
        return "fails in the plainest form, with contiguous tensors"
    choices = _named(variation)
    phrases = [
        f"`{subject}` {TRAITS[value].phrase}"
        if value in TRAITS
        else _PHRASES.get(value, f"it is spelled in the `{value}` form")
        for subject, value in choices
    ]
    if len(choices) > 1:
        return f"passes without any one of these; fails when {' and '.join(phrases)}"
    passes = "when contiguous" if choices[0].is_layout else "in the plainest form"
    return f"passes {passes}; fails when {phrases[0]}"


def choices_for(call: Call, outcome: Outcome | None, adapter: Adapter) -> tuple[Choice, ...]:
    """Every single change that this call allows on this device."""
    has = adapter.features
    forms = [form for form in call.forms if _has_form(call, form, outcome, "eager" in has)]
    choices = [Choice("form", form) for form in forms if form != "plain"]
    is_any_float = any(tensor.is_floating_point() for tensor in call.tensors.values())
    if outcome and outcome.takes_any_values and call.op.takes_special_values and is_any_float:
        choices += [Choice("special", special) for special in SPECIAL_VALUES]
    if "eager" not in has:
        return tuple(choices)
    choices += _layouts_for(call, outcome, has_out="out" in forms)
    if outcome is None:
        return tuple(choices)
    moves, two_cards = call.op.is_transfer and "own_memory" in has, adapter.cards > 1
    queues = moves and {"non_blocking", "synchronize"} <= has
    possible = {
        Choice("route", "to_device"): moves,
        Choice("route", "to_host"): moves,
        Choice("route", "across_cards"): moves and two_cards,
        Choice("route", "to_device_non_blocking"): queues,
        Choice("route", "to_host_non_blocking"): queues,
        Choice("state", "again"): not outcome.written,
        Choice("state", "among_others"): not outcome.written and outcome.takes_any_values,
        Choice("state", "deterministic"): not outcome.written,
        Choice("state", "other_card"): two_cards,
        Choice("state", "other_card_current"): two_cards and "current_card" in has,
        Choice("state", "side_stream"): "streams" in has,
        WIDENED: len(outcome.parts) == 1 and outcome.parts[0].dtype in WIDER,
    }
    return (*choices, *(choice for choice, is_possible in possible.items() if is_possible))


def _has_form(call: Call, form: str, outcome: Outcome | None, is_eager: bool) -> bool:
    if not form.endswith(("out", "in_place")):
        return True
    if outcome is None or outcome.written or not is_eager:
        return False
    if form != "in_place":
        return True
    first = next(iter(call.tensors.values()))
    return [(part.shape, part.dtype) for part in outcome.parts] == [(first.shape, first.dtype)]


def _layouts_for(call: Call, outcome: Outcome | None, *, has_out: bool) -> list[Choice]:
    if call.op.reads_storage:
        return []
    names = list(call.tensors)
    del names[_MOST_TENSORS - 1 : -1]
    held = {name: [(tuple(call.tensors[name].shape), call.tensors[name].dtype)] for name in names}
    if outcome and has_out:
        held["out"] = [(part.shape, part.dtype) for part in outcome.parts[: outcome.returned]]
    never_expanded = ["out", *(outcome.written if outcome else ())]
    if outcome and call.op.result_names and "as_strided" in outcome.aten:
        never_expanded += names  # Its gradient is shared out among elements that overlap.
    # The CPU's `copy_` negates after it casts, so only a copy in one dtype has a settled result.
    is_cast = (call.op.is_transfer or call.op.function is not None) and len(call.dtypes) > 1
    return [
        Choice(name, trait_name)
        for name, tensors in held.items()
        for trait_name, trait in TRAITS.items()
        if all(trait.fits(*tensor) for tensor in tensors)
        and not (trait_name == "expanded" and name in never_expanded)
        and not (trait_name == "neg" and is_cast)
    ]


def is_coherent(variation: Variation) -> bool:
    aspects = {(c.subject, TRAITS[c.value].aspect if c.is_layout else "") for c in variation}
    subjects = {choice.subject for choice in variation}
    if "out" in subjects and _OUT not in variation:
        return False
    if IN_PLACE in variation and not _REPEATS.isdisjoint(variation):
        return False
    if "route" in subjects and "form" in subjects and _OUT not in variation:
        return False  # Only `to` and `copy_` can move a tensor.
    return len(aspects) == len(variation)


def combined(*choices: Choice) -> Variation:
    return frozenset((*choices, *(_OUT for choice in choices if choice.subject == "out")))


def simpler_than(variation: Variation) -> Iterator[Variation]:
    """Its coherent proper subsets, smallest first."""
    for size in range(len(variation)):
        subsets = map(frozenset, itertools.combinations(sorted(variation), size))
        yield from filter(is_coherent, subsets)
