"""What a call must give by a device's declared deviations and tolerances."""

from dataclasses import dataclass
from typing import NamedTuple, cast

from conformance.call import Call
from conformance.declarations import Declarations
from conformance.ops.table import spec_of
from conformance.oracles.deviations import RULES, DeviatingOracle, DeviationRule, with_tolerance
from conformance.oracles.expected import (
    MUST_RAISE,
    USUAL,
    Arithmetic,
    Expected,
    InvalidCall,
    MustRaise,
    Oracle,
    Unjudgeable,
)
from conformance.program.data import Program
from conformance.variations.variation import TO_OUT, Variation


class Declared(NamedTuple):
    names: tuple[str, ...]  # The declarations that change what the call must give.
    expected: Expected | MustRaise
    if_accepted: Expected | None = None  # What will do as well as an error.


@dataclass(frozen=True)
class _Loosest:
    """A call's oracle, at its full bound. Most deviations leave most calls as they are."""

    call: Call

    def expect(self, program: Program, arithmetic: Arithmetic = USUAL) -> Expected:
        if program is self.call.program and not _matters(arithmetic, self.call):
            return self.call.expected.loosest()
        return self.call.oracle.expect(program, arithmetic).loosest()


def _matters(arithmetic: Arithmetic, call: Call) -> bool:
    """Whether it can change the call's result, whose bounds may take seconds to work out again."""
    if call.is_core:
        return arithmetic != USUAL
    ops = call.expected.aten
    has_a_scan = any(spec_of(op).is_scan for op in ops)
    return (arithmetic.casts_to_float32 and "_to_copy" in ops) or (
        arithmetic.rounds_partial_sums and has_a_scan
    )


def is_copy(variation: Variation) -> bool:
    """Whether it turns a cast into a `copy_` or a transfer, which some deviations spare."""
    return TO_OUT in variation or any(choice.subject == "route" for choice in variation)


def expectation(call: Call, variation: Variation, declarations: Declarations) -> Declared | None:
    """None if no declaration changes what this call must give."""
    key = expectation, is_copy(variation)
    if key not in call.memo or call.memo[key][0] is not declarations:
        try:
            call.memo[key] = declarations, _expectation(call, declarations, is_copy(variation))
        except Unjudgeable:
            call.memo[key] = declarations, None
    return cast(Declared | None, call.memo[key][1])


def _expectation(call: Call, declarations: Declarations, is_copy: bool) -> Declared | None:
    rules = _rules_for(call, declarations)
    rules = {name: rule for name, rule in rules.items() if not (is_copy and rule.spares_copies)}
    tolerance = next((t for t in declarations.tolerances if t.covers(call.op, call.dtypes)), None)
    if not (rules or tolerance):
        return None
    oracle: Oracle = _Loosest(call)
    expected, names = oracle.expect(call.program), []
    for name, rule in rules.items():
        oracle = DeviatingOracle(oracle, rule)
        try:
            before, expected = expected, oracle.expect(call.program)
        except InvalidCall:
            if_accepted = rule.if_accepted(expected) if rule.if_accepted else None
            return Declared((name,), MUST_RAISE, if_accepted)
        if not expected.same_as(before):
            names.append(name)
    if tolerance:
        expected = with_tolerance(expected, tolerance.ulp)
        names.append(f"tolerance: {tolerance.name}")
    return Declared(tuple(names), expected) if names else None


def accepting_invalid(call: Call, declarations: Declarations) -> list[str]:
    """The deviations by which the device accepts this invalid call."""
    rules = _rules_for(call, declarations).items()
    return [name for name, rule in rules if rule.accepts_invalid(call.program)]


def _rules_for(call: Call, declarations: Declarations) -> dict[str, DeviationRule]:
    names = {deviation.name for deviation in declarations.deviations}
    core_op = call.op if call.is_core else ""
    return {
        n: rule for n, rule in RULES.items() if n in names and rule.concerns(core_op, call.program)
    }
