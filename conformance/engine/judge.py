"""Judges what a program did: by PyTorch's rules, and then by the device's declarations.

`judge` is the one function that says whether a result is right. `compare` says where it is not.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np
import torch

from conformance.declarations import Declarations
from conformance.devices import CannotCompile
from conformance.engine.executors import Observation, Output, Phase
from conformance.errors import Gap, InvalidCall, Unjudgeable, in_brief, in_full
from conformance.formats.results import Element, Kind, acceptable
from conformance.ops.spec import OpSpec
from conformance.oracles.call import Call
from conformance.oracles.deviations import accepting_invalid, as_declared
from conformance.oracles.expected import (
    ACTUAL,
    MUST_RAISE,
    Bounds,
    Difference,
    Expected,
    ExpectedTensor,
    MustRaise,
    Piece,
    Pieces,
    Settled,
    TypicalBounds,
)
from conformance.oracles.reference import NO_FLOAT64
from conformance.program import helpers
from conformance.program.data import RESULT, Place, evaluate
from conformance.program.printing import short_name_of
from conformance.torchapi.dtypes import Array, bits_of, name_of, numbers
from conformance.variations.variation import DETERMINISTIC, PLAIN, TO_OUT, WIDENED, Variation

TOO_WIDE = "the result is far off, but so ill-conditioned that a correct device's may be too"
_MOST_BYTES_REMEMBERED = 2**24  # Each call with other values keeps a copy of its own.
_WINDOW = 16  # Elements that a failure shows: enough to see a pattern, in one screen.
_MOST_ANSWERS = 5  # That a message gives for one element.
_BEFORE_THE_FIRST = 3  # How many of them are right ones that lead up to the first wrong one.


class Judgement(NamedTuple):
    """Says how one run of a program compares with what it had to do."""

    expected: Expected | MustRaise  # What it was held against in the end.
    difference: Difference | None = None
    declared: Mapping[str, bool] = {}  # The declarations that applied, and if each was needed.
    # Apart from `difference`, so that a misplaced result is reported even if its values are wrong.
    is_misplaced: bool = False
    unjudged: Unjudgeable | None = None  # Why it shows nothing, though no difference was seen.
    free_elements: int = 0
    note: str = ""  # What was left out of judging it.

    @property
    def needed(self) -> tuple[str, ...]:
        return tuple(name for name, is_needed in self.declared.items() if is_needed)


def _is_copy(variation: Variation) -> bool:
    """Tells whether it turns a cast into a `copy_` or a transfer, which some deviations spare."""
    return TO_OUT in variation or any(choice.subject == "route" for choice in variation)


def judge(
    call: Call, variation: Variation, seen: Observation, declarations: Declarations
) -> Judgement:
    if not call.is_valid:
        return _judge_invalid_call(call, variation, seen, declarations)
    if call.oracle.judges_in_pieces:
        judgement = _judge_large_call(call, seen, declarations)
    else:
        judgement = _judge_outputs(call, variation, seen, declarations)
    if not seen.violations:
        return judgement
    stray_writes = (each for each in seen.violations if each.kind == "write out of bounds")
    kind, detail, assertion = next(stray_writes, seen.violations[0])
    if kind == "write out of bounds" or not judgement.difference:
        difference = Difference(cast(Kind, kind), detail, assertion=assertion)
        judgement = judgement._replace(difference=difference)
    return judgement._replace(is_misplaced=kind == "placement")


def _judge_invalid_call(
    call: Call, variation: Variation, seen: Observation, declarations: Declarations
) -> Judgement:
    names = accepting_invalid(call, declarations)
    if names and seen.error is None:
        return Judgement(MUST_RAISE, declared=dict.fromkeys(names, True))
    difference = _difference(call, variation, seen, MUST_RAISE)
    return Judgement(MUST_RAISE, difference, dict.fromkeys(names, False))


def _judge_large_call(call: Call, seen: Observation, declarations: Declarations) -> Judgement:
    if seen.error is not None:
        if seen.node != RESULT:
            raise Unjudgeable(f"its forward op raised {type(seen.error).__name__}")
        if not helpers.is_out_of_memory(seen.error):
            call.oracle.confirm_valid(call.program)
        return Judgement(call.expected, _difference(call, PLAIN, seen, call.expected))
    pieces = call.oracle.pieces(call.program, seen.returned)
    if seen.violations:
        return Judgement(call.expected)
    return judge_pieces(pieces, declarations)._replace(expected=call.expected)


def judge_pieces(pieces: Pieces, declarations: Declarations) -> Judgement:
    """Judges each piece of a large call as a call of its own."""
    outline, judgements, differences = Expected(parts=()), [], []
    try:
        for piece in pieces:
            if isinstance(piece, Piece):
                judgements.append(_judge_piece(piece, declarations))
            elif isinstance(piece, Settled):
                judgements.append(Judgement(outline, note=piece.note))
            else:
                judgements.append(Judgement(outline, piece))
            if difference := judgements[-1].difference:
                differences.append(difference)
                if difference.kind != "value":  # Later pieces count on the shapes and the dtypes.
                    break
    except (InvalidCall, Unjudgeable) as error:
        if not differences:
            reason = Unjudgeable("PyTorch's CPU does not take this call")
            raise (error if isinstance(error, Unjudgeable) else reason) from None
    if differences:
        return Judgement(outline, _as_bad_as_any(differences))
    if not judgements:
        raise Unjudgeable("it gives nothing to compare", Gap.HARMLESS)
    gaps = (each.unjudged for each in judgements if each.unjudged)
    return Judgement(
        outline,
        declared={name: True for each in judgements for name in each.needed},
        unjudged=max(gaps, key=lambda each: each.gap.value, default=None),
        free_elements=sum(each.free_elements for each in judgements),
        note=max(each.note for each in judgements),
    )


def _judge_piece(piece: Piece, declarations: Declarations) -> Judgement:
    call = Call(piece.op, piece.program.call.function, OpSpec(), piece.program, piece.oracle)
    # An oracle lists what the call has written to once more, after its outputs.
    tensors = [*piece.outputs, *(piece.inputs_after[name] for name in call.expected.written)]
    seen = Observation([Output(each.dtype, tuple(each.shape), each, each) for each in tensors])
    judgement = judge(call, PLAIN, seen, declarations)._replace(note=piece.note)
    if judgement.difference:
        expected = cast(Expected, judgement.expected)
        return judgement._replace(difference=piece.in_the_whole(judgement.difference, expected))
    # An ill-conditioned call is an accident of the data, but this would hold for the whole op.
    if str(judgement.unjudged) == NO_FLOAT64:
        return judgement._replace(unjudged=Unjudgeable(NO_FLOAT64, Gap.INCONCLUSIVE))
    return judgement


def _judge_outputs(
    call: Call, variation: Variation, seen: Observation, declarations: Declarations
) -> Judgement:
    """Most variations give the very bits that the plain call gave, which need no second look."""
    if seen.error or sum(output.on_host.nbytes for output in seen.outputs) > _MOST_BYTES_REMEMBERED:
        return _judge_afresh(call, variation, seen, declarations)
    bits = [
        (each.dtype, each.shape, each.on_host.dtype, bits_of(each.on_host)) for each in seen.outputs
    ]
    key = "accepted", _is_copy(variation), WIDENED in variation
    accepted_bits, accepted_by, accepted = call.memo.get(key, (None, None, None))
    if accepted_by is declarations and accepted_bits == bits:
        return cast(Judgement, accepted)
    judgement = _judge_afresh(call, variation, seen, declarations)
    if judgement.difference is None:
        call.memo[key] = bits, declarations, judgement
    return judgement


def _judge_afresh(
    call: Call, variation: Variation, seen: Observation, declarations: Declarations
) -> Judgement:
    judgement = _judge_against_bounds(call, variation, seen, declarations)
    expected = judgement.expected
    if judgement.difference or isinstance(expected, MustRaise):
        return judgement
    if expected.why_unjudged:
        return judgement._replace(unjudged=Unjudgeable(expected.why_unjudged, expected.gap))
    if not is_convincing(seen.outputs, expected):
        return judgement._replace(unjudged=Unjudgeable(TOO_WIDE))
    return judgement._replace(free_elements=expected.free_elements)


def _judge_against_bounds(
    call: Call, variation: Variation, seen: Observation, declarations: Declarations
) -> Judgement:
    expected = call.expected
    difference = _difference(call, variation, seen, expected)
    while difference and expected.looser and _may_be_too_tight(difference, expected):
        expected = expected.looser()
        difference = _difference(call, variation, seen, expected)
    if difference is None and not call.oracle.is_exact:
        # It has passed. To learn whether a declaration was needless would cost all the replays.
        return Judgement(expected)

    declaration = as_declared(call, declarations, is_copy=_is_copy(variation))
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
            return Difference("cannot compile", call.without_data(str(seen.error)))
        return Difference("unexpected error", call.without_data(in_full(seen.error)))
    if isinstance(expected, MustRaise):
        return Difference("missing error", "the call was accepted, expected an error")

    names = part_names(call, expected)
    difference = compare_outputs(seen.outputs, expected, names, is_widened=WIDENED in variation)
    if difference and difference.kind == "value" and call.is_private:
        difference = _without_values(difference, names)
    if difference and expected.why_unjudged:
        # A shape may follow from values that are not settled, as that of `nonzero` does.
        is_settled = difference.kind == "dtype" or not (
            difference.kind == "value" or expected.reads_values
        )
        return difference if is_settled else None
    if difference and expected.alternative:
        return difference if _difference(call, variation, seen, expected.alternative) else None
    return difference


def _without_values(difference: Difference, names: Sequence[str]) -> Difference:
    """Says how wrong a user's own results are, and quotes none of them."""
    error = difference.relative_error or 1
    how_far = f"by about {100 * error:.2g}%" if error < 0.99 else "by their own size or more"
    detail = f"{100 * difference.share_wrong:.3g}% of the elements are out of bounds, {how_far}"
    return _placed(replace(difference, detail=detail, elements=[]), names, difference.part or 0)


def part_names(call: Call, expected: Expected) -> list[str]:
    """Names each result, for a failure to say which is wrong. A lone result gets no name."""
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


@dataclass(frozen=True)
class Actual:
    """Holds one tensor, ready to be compared."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    values: Array  # As `dtypes.numbers` gives them.


def compare_outputs(
    outputs: Sequence[Output], expected: Expected, names: Sequence[str], *, is_widened: bool
) -> Difference | None:
    """`names` are those of the parts, for a difference to say which is wrong."""
    if len(outputs) != len(expected.on_device):
        detail = f"{len(outputs)} tensors came back, expected {len(expected.on_device)}"
        return Difference("shape", detail)
    found = []
    for at, (output, part) in enumerate(zip(outputs, expected.parts, strict=False)):
        # If the device and the host disagree on the dtype, the wrong one is judged.
        dtype = output.dtype if is_widened or output.dtype != part.dtype else output.on_host.dtype
        if difference := compare(Actual(dtype, output.shape, numbers(output.on_host)), part):
            found.append(_placed(difference, names, at))
    if found:
        return _as_bad_as_any(found)
    if expected.canonical is None:
        return None
    scope = {ACTUAL.name: [output.on_host for output in outputs], Place.CARD: "cpu"}
    try:
        canonical = evaluate(expected.canonical, scope)
    except (RuntimeError, IndexError) as error:  # As for an index that is out of range.
        return Difference("value", f"the results do not fit together: {in_brief(error)}")
    for at, tensor in enumerate(canonical, start=len(outputs)):
        part = expected.parts[at]
        if difference := compare(Actual(part.dtype, tuple(tensor.shape), numbers(tensor)), part):
            return _placed(difference, names, at)
    return None


def _as_bad_as_any(differences: list[Difference]) -> Difference:
    """Shows the first, and takes the severity of the worst, so that no result hides behind it."""
    errors = (each.relative_error for each in differences if each.relative_error)
    share = max(each.share_wrong for each in differences)
    return replace(differences[0], share_wrong=share, relative_error=max(errors, default=None))


def _placed(difference: Difference, names: Sequence[str], at: int) -> Difference:
    detail = f"in {names[at]}, {difference.detail}" if names else difference.detail
    return replace(difference, detail=detail, part=at)


def compare(actual: Actual, expected: ExpectedTensor) -> Difference | None:
    if actual.dtype != expected.dtype:
        detail = f"the dtype is {name_of(actual.dtype)}, expected {name_of(expected.dtype)}"
        return Difference("dtype", detail)
    if actual.shape != expected.shape:
        return Difference("shape", f"the shape is {actual.shape}, expected {expected.shape}")
    if actual.values.size != expected.values.low.size:
        return Difference("shape", "reading the result back changed its size")
    missed = expected.values.misses(actual.values)
    if missed.any():
        elements = _elements(actual.values, missed, expected)
        first = next(element for element in elements if element.wrong)
        wrong = int(np.count_nonzero(missed))
        right = " or ".join(_answers(first, int(missed.argmax()), expected.values))
        detail = (
            f"result{first.position or ''} is {first.actual}, expected {right} "
            f"({wrong} of {missed.size} wrong)"
        )
        error = _relative_error(actual.values, missed, expected)
        return Difference(
            "value", detail, name_of(expected.dtype), elements, wrong / missed.size, error
        )
    for typical in expected.typical:
        if (outside := typical.outside(actual.values)).sum() > typical.most_outside:
            return _untypical(actual.values, outside, typical, expected)
    if (dim := expected.distinct_along) is not None:
        is_repeated = np.diff(np.sort(actual.values.reshape(actual.shape), dim), axis=dim) == 0
        if is_repeated.any():
            share = float(is_repeated.mean())
            return Difference("value", "an index is returned twice", share_wrong=share)
    if (totals := expected.running_totals) is not None:
        running = actual.values.astype(np.int64).cumsum()
        if (missed_totals := np.flatnonzero(totals.misses(running))).size:
            at = missed_totals[0]
            total = acceptable(Element([], "", str(totals.low[at]), str(totals.high[at]), True))
            detail = f"bins 0 to {at} hold {running[at]} elements, expected {total}"
            elements = _elements(actual.values, np.arange(running.size) == at, expected)
            return Difference("value", detail, name_of(expected.dtype), elements, 1 / running.size)
    return None


def _answers(element: Element, at: int, bounds: Bounds) -> list[str]:
    """Puts the first few right answers of one number in words."""
    texts = [acceptable(element)]
    if bounds.others:
        positions, low, high = bounds.others
        for other in np.flatnonzero(positions == at):
            least, most = (repr(end[other].item()) for end in (low, high))
            texts.append(acceptable(Element([], "", least, most, True)))
    if bounds.or_nan is not None and bounds.or_nan[at]:
        texts.append("nan")
    return list(dict.fromkeys(texts))[:_MOST_ANSWERS]


def _untypical(
    actual: Array, outside: Array, typical: TypicalBounds, expected: ExpectedTensor
) -> Difference:
    """Each element could be right, but not all of them together."""
    error = float(np.median(np.abs(actual[typical.positions] / typical.exact - 1)))
    detail = (
        f"{outside.sum()} of {outside.size} sampled elements are {typical.complaint}, typically by "
        f"{100 * error:.2g}%. Rounding explains at most {typical.most_outside}"
    )
    low, high = expected.values.low.copy(), expected.values.high.copy()
    low[typical.positions] = np.maximum(low[typical.positions], typical.values.low)
    high[typical.positions] = np.minimum(high[typical.positions], typical.values.high)
    missed = np.zeros(actual.size, bool)
    missed[typical.positions] = outside
    elements = _elements(actual, missed, replace(expected, values=Bounds(low, high)))
    dtype, share = name_of(expected.dtype), float(outside.mean())
    return Difference(
        "value", detail, dtype, elements, share, min(error, 1), is_of_all_elements=True
    )


def is_convincing(outputs: Sequence[Output], expected: Expected) -> bool:
    """Tells whether outputs that are within their bounds are also near enough to show much."""
    for output, part in zip(outputs, expected.parts, strict=False):
        if part.convincing and output.shape == part.shape:
            actual = numbers(output.on_host)
            if ((actual < part.convincing.low) | (actual > part.convincing.high)).any():
                return False
    return True


def _relative_error(actual: Array, missed: Array, expected: ExpectedTensor) -> float:
    """Gives that of a typical wrong element, or that of the worst if it is larger, and at most 1.

    The worst is measured against the whole result too, as an element near zero would always be it.
    Junk, NaN and infinity count as 1, so that unwritten memory gives a steady figure.
    """
    with np.errstate(all="ignore"):
        middle = expected.values.low / 2 + expected.values.high / 2
        errors, sizes = np.abs(actual[missed] - middle[missed]), np.abs(middle[missed])
        finite = np.abs(middle[np.isfinite(middle)])
        worst = np.fmin(errors / (sizes + finite.sum() / max(finite.size, 1)), 1).max()
        return float(max(np.median(np.fmin(errors / sizes, 1)), worst))


def _elements(actual: Array, missed: Array, expected: ExpectedTensor) -> list[Element]:
    """Picks a stretch with the first wrong number. The parts of a complex one are a last axis."""
    shape = (*expected.shape, 2) if expected.dtype.is_complex else expected.shape
    start = max(0, min(int(missed.argmax()) - _BEFORE_THE_FIRST, actual.size - _WINDOW))
    low, high = expected.values.low, expected.values.high
    return [
        Element(
            [int(index) for index in np.unravel_index(at, shape)],
            repr(actual[at].item()),
            repr((high if low[at] == high[at] else low)[at].item()),  # Zero, if of either sign.
            repr(high[at].item()),
            bool(missed[at]),
        )
        for at in range(start, min(start + _WINDOW, actual.size))
    ]
