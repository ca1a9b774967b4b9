"""Judges what a program did: by PyTorch's rules, and then by the device's declarations."""

from collections.abc import Mapping
from typing import NamedTuple, cast

from conformance.call import Call
from conformance.declarations import Declarations
from conformance.devices import CannotCompile
from conformance.dtypes import bits_of
from conformance.engine import declared
from conformance.engine.compare import Difference, compare_outputs, is_convincing
from conformance.engine.executors import Observation, Phase
from conformance.errors import in_full
from conformance.oracles.expected import MUST_RAISE, Expected, MustRaise, Unjudgeable
from conformance.program import helpers
from conformance.program.naming import short_name_of
from conformance.results import Kind
from conformance.variations.variation import DETERMINISTIC, WIDENED, Variation

TOO_WIDE = "the result is far off, but so ill-conditioned that a correct device's may be too"
_MOST_BYTES_REMEMBERED = 2**20  # Past this, comparing again is cheaper than keeping a copy.


class Judgement(NamedTuple):
    """How one run of a program compares with what it had to do."""

    expected: Expected | MustRaise  # What it was held against in the end.
    difference: Difference | None = None
    declared: Mapping[str, bool] = {}  # The declarations that applied, and if each was needed.
    # Apart from `difference`, so that a misplaced result is reported even if its values are wrong.
    is_misplaced: bool = False
    is_convincing: bool = True  # False if it holds only because its bound is very wide.

    @property
    def unjudged(self) -> Unjudgeable | None:
        """Says why it shows nothing of the values, if no difference was seen."""
        if isinstance(self.expected, Expected) and self.expected.why_unjudged:
            return Unjudgeable(self.expected.why_unjudged, self.expected.gap)
        return None if self.is_convincing else Unjudgeable(TOO_WIDE)

    @property
    def free_elements(self) -> int:
        return self.expected.free_elements if isinstance(self.expected, Expected) else 0


def judge(
    call: Call, variation: Variation, seen: Observation, declarations: Declarations
) -> Judgement:
    if not call.is_valid:
        return _of_an_invalid_call(call, variation, seen, declarations)
    judgement = _of_the_outputs(call, variation, seen, declarations)
    if not seen.violations:
        return judgement
    stray_writes = (each for each in seen.violations if each.kind == "write out of bounds")
    kind, detail, assertion = next(stray_writes, seen.violations[0])
    if kind == "write out of bounds" or not judgement.difference:
        difference = Difference(cast(Kind, kind), detail, assertion=assertion)
        judgement = judgement._replace(difference=difference)
    return judgement._replace(is_misplaced=kind == "placement")


def _of_an_invalid_call(
    call: Call, variation: Variation, seen: Observation, declarations: Declarations
) -> Judgement:
    names = declared.accepting_invalid(call, declarations)
    if names and seen.error is None:
        return Judgement(MUST_RAISE, declared=dict.fromkeys(names, True))
    difference = _difference(call, variation, seen, MUST_RAISE)
    return Judgement(MUST_RAISE, difference, dict.fromkeys(names, False))


def _of_the_outputs(
    call: Call, variation: Variation, seen: Observation, declarations: Declarations
) -> Judgement:
    """Most variations give the very bits that the plain call gave, which need no second look."""
    if seen.error or sum(output.on_host.nbytes for output in seen.outputs) > _MOST_BYTES_REMEMBERED:
        return _weighed(call, variation, seen, declarations)
    bits = [
        (each.dtype, each.shape, each.on_host.dtype, bits_of(each.on_host)) for each in seen.outputs
    ]
    key = "accepted", declared.is_copy(variation), WIDENED in variation
    accepted_bits, accepted_by, accepted = call.memo.get(key, (None, None, None))
    if accepted_by is declarations and accepted_bits == bits:
        return cast(Judgement, accepted)
    judgement = _weighed(call, variation, seen, declarations)
    if judgement.difference is None:
        call.memo[key] = bits, declarations, judgement
    return judgement


def _weighed(
    call: Call, variation: Variation, seen: Observation, declarations: Declarations
) -> Judgement:
    judgement = _by_the_rules(call, variation, seen, declarations)
    if judgement.difference or isinstance(judgement.expected, MustRaise):
        return judgement
    return judgement._replace(is_convincing=is_convincing(seen.outputs, judgement.expected))


def _by_the_rules(
    call: Call, variation: Variation, seen: Observation, declarations: Declarations
) -> Judgement:
    expected = call.expected
    difference = _difference(call, variation, seen, expected)
    while difference and expected.looser and _may_be_too_tight(difference, expected):
        expected = expected.looser()
        difference = _difference(call, variation, seen, expected)
    if difference is None and not call.is_core:
        # It has passed. To learn whether a declaration was needless would cost all the replays.
        return Judgement(expected)

    declaration = declared.expectation(call, variation, declarations)
    if declaration is None:
        return Judgement(expected, difference)
    if declaration.if_accepted and seen.error is None:
        declaration = declaration._replace(expected=declaration.if_accepted)
    from_declared = _difference(call, variation, seen, declaration.expected)
    if difference is None:
        untrue = declaration.names if from_declared else ()
        return Judgement(expected, declared=dict.fromkeys(untrue, False))
    if from_declared is None:
        return Judgement(declaration.expected, declared=dict.fromkeys(declaration.names, True))
    if from_declared.kind == "value" or difference.kind != "value":  # The nearer of the two.
        return Judgement(declaration.expected, from_declared)
    return Judgement(expected, difference)


def _may_be_too_tight(difference: Difference, expected: Expected) -> bool:
    return difference.kind == "value" or (difference.kind == "shape" and expected.reads_values)


def _difference(
    call: Call, variation: Variation, seen: Observation, expected: Expected | MustRaise
) -> Difference | None:
    if seen.error is not None:
        is_the_calls = seen.phase in (Phase.CALL, Phase.DOWNLOAD)
        if isinstance(expected, MustRaise):
            may_raise = helpers.is_rejection(seen.error) or (
                helpers.is_out_of_memory(seen.error) and call.is_too_large
            )
        else:
            may_raise = DETERMINISTIC in variation and helpers.refuses_determinism(seen.error)
        if is_the_calls and may_raise:
            return None
        if isinstance(seen.error, CannotCompile):
            return Difference("cannot compile", str(seen.error))
        return Difference("unexpected error", in_full(seen.error))
    if isinstance(expected, MustRaise):
        return Difference("missing error", "the call was accepted, expected an error")

    names = part_names(call, expected)
    difference = compare_outputs(seen.outputs, expected, names, is_widened=WIDENED in variation)
    if difference and expected.why_unjudged:
        # A shape may follow from values that are not settled, as that of `nonzero` does.
        is_settled = difference.kind == "dtype" or not (
            difference.kind == "value" or expected.reads_values
        )
        return difference if is_settled else None
    if difference and expected.alternative:
        return difference if _difference(call, variation, seen, expected.alternative) else None
    return difference


def part_names(call: Call, expected: Expected) -> list[str]:
    """For a failure to say which result is wrong. Empty if there is only the one."""
    if call.program.result_names:
        returned = list(call.program.result_names)
    elif call.is_gradient:
        returned = [f"the gradient of `{name}`" for name in call.program.call.args[0].parameters]
    elif len(expected.parts) == 1 and expected.returned:
        return []
    elif expected.result_names:
        returned = [f"the result {name!r}" for name in expected.result_names]
    else:
        returned = [f"result {at}" for at in range(expected.returned)]
    names = [*returned, *(f"`{name}`" for name in expected.written)]
    if expected.canonical:
        function = short_name_of(expected.canonical.function)
        names += [f"result {at} of {function}" for at in range(len(expected.parts) - len(names))]
    return names
