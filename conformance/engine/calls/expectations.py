"""What a call should give: by PyTorch's rules, and by the device's declarations."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch

from conformance.declarations import Declarations, DeviationName
from conformance.engine.calls.call import Call
from conformance.engine.calls.layouts import broadcastable
from conformance.engine.calls.variations import SPECIAL_VALUES, Choice, Variation
from conformance.oracles import deviations
from conformance.oracles.expected import Expected, InvalidCall, Oracle, Outcome, Unjudgeable


@dataclass(frozen=True)
class Declared:
    names: tuple[str, ...]  # The declarations that speak of the call.
    outcome: Outcome | None  # None if they say that it raises.


def as_varied(call: Call, variation: Variation) -> Call:
    """The call that a variation really makes: an expanded tensor cannot hold just any values."""
    if special := dict(variation).get("special"):
        call = _with_special_values(call, special)
    names = frozenset(name for name, value in variation if value == "expanded")
    return _expanded(call, names) if names else call


# Calls hash by identity. The caches are small, since a check needs only its own few calls.
@lru_cache(maxsize=4)
def _expanded(call: Call, names: frozenset[str]) -> Call:
    return call.changing(**{name: broadcastable(call.tensors[name]) for name in names})


@lru_cache(maxsize=3)
def _with_special_values(call: Call, special: str) -> Call:
    """Far enough apart that most results of a reduction still hold a number."""
    changed = {}
    floats = (pair for pair in call.tensors.items() if pair[1].is_floating_point())
    for at, (name, tensor) in enumerate(floats):
        changed[name] = tensor.clone(memory_format=torch.contiguous_format)
        flat, step = changed[name].view(-1), math.isqrt(tensor.numel()) * 2 + 3
        for turn, value in enumerate(SPECIAL_VALUES[special]):
            flat[at % 2 + turn * step :: step * 2] = value
    return call.changing(**changed)


@lru_cache(maxsize=6)
def by_pytorch(call: Call) -> Outcome:
    return _outcome(call.op.oracle(**call.arguments))


def _outcome(answer: Expected | Outcome) -> Outcome:
    return answer if isinstance(answer, Outcome) else Outcome((answer,))


def by_declaration(call: Call, variation: Variation, declared: Declarations) -> Declared | None:
    is_copy = Choice("form", "out") in variation or "route" in dict(variation)
    return _by_declaration(call, is_copy, declared)


@lru_cache(maxsize=8)
def _by_declaration(call: Call, is_copy: bool, declared: Declarations) -> Declared | None:
    meant = [
        name
        for name in _deviations_of(call, declared)
        if not (is_copy and deviations.MEANINGS[name].spares_copies)
    ]
    tolerance = next((t for t in declared.tolerances if t.covers(call.op.name, call.dtypes)), None)
    if not (meant or tolerance):
        return None
    outcome = by_pytorch(call).loosest()
    parts, names = [], {}
    for index, expected in enumerate(outcome.parts):
        oracle = _oracle_of_part(call, index)
        for name in meant:
            oracle = deviations.overridden(oracle, name, is_function=call.op.function is not None)
            try:
                before, expected = expected, oracle(**call.arguments)
            except InvalidCall:
                return Declared((name,), None)
            except Unjudgeable:
                return None
            if not expected.same_as(before):
                names[str(name)] = True
        if tolerance:
            expected = deviations.widened(expected, tolerance.ulp)
            names[f"tolerance: {tolerance.name}"] = True
        parts.append(expected)
    return Declared(tuple(names), replace(outcome, parts=tuple(parts))) if names else None


def _oracle_of_part(call: Call, index: int) -> Oracle:
    def oracle(**arguments: Any) -> Expected:
        """Most deviations leave most calls alone, and those need not be worked out again."""
        same = all(call.arguments.get(name, ...) is value for name, value in arguments.items())
        outcome = by_pytorch(call) if same else _outcome(call.op.oracle(**arguments))
        return outcome.loosest().parts[index]

    return oracle


def letting_through(call: Call, declared: Declarations) -> tuple[str, ...]:
    """The deviations by which the device accepts this invalid call."""
    meanings = ((name, deviations.MEANINGS[name]) for name in _deviations_of(call, declared))
    return tuple(name for name, meaning in meanings if meaning.accepts(call.arguments))


def _deviations_of(call: Call, declared: Declarations) -> list[DeviationName]:
    names = {deviation.name for deviation in declared.deviations}

    def speaks_of_it(meaning: deviations.Meaning) -> bool:
        is_named = meaning.within_functions if call.op.function else call.op.name in meaning.ops
        return bool(is_named or not meaning.ops)

    return [
        name for name, each in deviations.MEANINGS.items() if name in names and speaks_of_it(each)
    ]
