"""What a call should give: by PyTorch's rules, and by the device's declarations."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from conformance.declarations import Declarations, DeviationName
from conformance.engine.call import Call
from conformance.engine.layouts import broadcastable
from conformance.engine.variations import Choice, Variation
from conformance.oracles import deviations
from conformance.oracles.expected import Expected, InvalidCall, Oracle


@dataclass(frozen=True)
class Declared:
    names: tuple[str, ...]  # The declarations that speak of the call.
    expected: Expected | None  # None if they say that it raises.


# Calls hash by identity. The caches are small, since a check needs only its own few calls.
@lru_cache(maxsize=4)
def _expanded(call: Call, names: frozenset[str]) -> Call:
    return call.changing(**{name: broadcastable(call.tensors[name]) for name in names})


def as_varied(call: Call, variation: Variation) -> Call:
    """The call that a variation really makes: an expanded tensor cannot hold just any values."""
    names = frozenset(name for name, value in variation if value == "expanded")
    return _expanded(call, names) if names else call


@lru_cache(maxsize=4)
def by_pytorch(call: Call) -> Expected:
    return call.op.oracle(**call.arguments)


def by_declaration(call: Call, variation: Variation, declared: Declarations) -> Declared | None:
    is_copy = Choice("form", "out") in variation or "route" in dict(variation)
    return _by_declaration(call, is_copy, declared)


@lru_cache(maxsize=8)
def _by_declaration(call: Call, is_copy: bool, declared: Declarations) -> Declared | None:
    expected = unchanged = by_pytorch(call)

    def pytorch(**arguments: Any) -> Expected:
        """Most deviations leave most calls alone, and those need not be worked out again."""
        same = all(call.arguments.get(name, ...) is value for name, value in arguments.items())
        return unchanged if same else call.op.oracle(**arguments)

    oracle: Oracle = pytorch
    names: list[str] = []
    for name in _deviations_of(call, declared):
        if is_copy and deviations.MEANINGS[name].spares_copies:
            continue
        oracle = deviations.overridden(oracle, name)
        try:
            before, expected = expected, oracle(**call.arguments)
        except InvalidCall:
            return Declared((name,), None)
        if not expected.same_as(before):
            names.append(name)
    for tolerance in declared.tolerances:
        if tolerance.covers(call.op.name, call.dtypes):
            expected = deviations.widened(expected, tolerance.ulp)
            names.append(f"tolerance: {tolerance.name}")
            break
    return Declared(tuple(names), expected) if names else None


def letting_through(call: Call, declared: Declarations) -> tuple[str, ...]:
    """The deviations by which the device accepts this invalid call."""
    meanings = ((name, deviations.MEANINGS[name]) for name in _deviations_of(call, declared))
    return tuple(name for name, meaning in meanings if meaning.accepts(call.arguments))


def _deviations_of(call: Call, declared: Declarations) -> list[DeviationName]:
    names = {deviation.name for deviation in declared.deviations}
    op = None if call.op.scope else call.op.name  # A suite's own function has other arguments.
    return [
        name
        for name, meaning in deviations.MEANINGS.items()
        if name in names and (not meaning.ops or op in meaning.ops)
    ]
