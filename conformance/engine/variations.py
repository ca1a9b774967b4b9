"""The ways to vary a call, and their names."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from conformance.devices import Adapter
from conformance.engine.call import Call
from conformance.engine.layouts import TRAITS
from conformance.oracles.expected import Expected


class Choice(NamedTuple):
    subject: str  # A tensor argument, "out", or one of "form", "route", "state" and "read".
    value: str

    @property
    def is_layout(self) -> bool:
        return self.value in TRAITS


Variation = frozenset[Choice]
PLAIN: Variation = frozenset()
_OUT = Choice("form", "out")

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


def choices_for(call: Call, expected: Expected | None, adapter: Adapter) -> tuple[Choice, ...]:
    """Every single change that this call allows on this device."""
    has = adapter.features
    can_write = "eager" in has and expected is not None
    choices = [
        Choice("form", form)
        for form in call.forms
        if form != "plain" and (can_write or not form.endswith("out"))
    ]
    if "eager" not in has:
        return tuple(choices)
    layouts = {name: (tuple(t.shape), t.dtype) for name, t in call.tensors.items()}
    if expected and "out" in call.forms:
        layouts["out"] = (expected.shape, expected.dtype)
    # The CPU's `copy_` negates after it casts, so only a copy in one dtype has a settled result.
    is_cast = call.op.is_transfer and len(call.dtypes) > 1
    choices += [
        Choice(name, trait_name)
        for name, layout in layouts.items()
        for trait_name, trait in TRAITS.items()
        if trait.fits(*layout)
        and (name, trait_name) != ("out", "expanded")
        and not (is_cast and trait_name == "neg")
    ]
    if expected is None:
        return tuple(choices)
    moves, two_cards = call.op.is_transfer and "own_memory" in has, adapter.cards > 1
    queues = moves and {"non_blocking", "synchronize"} <= has
    possible = {
        Choice("route", "to_device"): moves,
        Choice("route", "to_host"): moves,
        Choice("route", "across_cards"): moves and two_cards,
        Choice("route", "to_device_non_blocking"): queues,
        Choice("route", "to_host_non_blocking"): queues,
        Choice("state", "again"): True,
        Choice("state", "among_others"): True,
        Choice("state", "deterministic"): True,
        Choice("state", "other_card"): two_cards,
        Choice("state", "other_card_current"): two_cards and "current_card" in has,
        Choice("state", "side_stream"): "streams" in has,
        Choice("read", "widened"): expected.dtype in WIDER,
    }
    return (*choices, *(choice for choice, is_possible in possible.items() if is_possible))


def is_coherent(variation: Variation) -> bool:
    aspects = {(c.subject, TRAITS[c.value].aspect if c.is_layout else "") for c in variation}
    subjects = {choice.subject for choice in variation}
    if "out" in subjects and _OUT not in variation:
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
