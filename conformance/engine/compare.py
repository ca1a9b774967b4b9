"""Holds the tensors that came back against their acceptable set, and says where they differ."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from conformance.dtypes import Array, name_of, numbers
from conformance.engine.executors import Output
from conformance.errors import in_brief
from conformance.oracles.expected import ACTUAL, Bounds, Expected, ExpectedTensor, TypicalBounds
from conformance.program.data import Node, Place, evaluate
from conformance.results import Element, Kind
from conformance.wording import acceptable

_WINDOW = 16  # Elements that a failure shows: enough to see a pattern, in one screen.
_MOST_ANSWERS = 5  # That a message gives for one element.
_BEFORE_THE_FIRST = 3  # How many of them are right ones that lead up to the first wrong one.


@dataclass(frozen=True)
class Difference:
    """How what the device did differs from what it should have."""

    kind: Kind
    detail: str
    dtype: str = ""
    elements: list[Element] = field(default_factory=list)
    share_wrong: float = 0.0  # Of the elements.
    relative_error: float | None = None  # That of a typical wrong element, and at most 1.
    assertion: Node | None = None  # The one that did not hold, if that is how it showed.
    part: int | None = None  # Which of the expected tensors it is in.
    is_of_all_elements: bool = False  # No one element is wrong, but their errors together are.


@dataclass(frozen=True)
class Actual:
    """One tensor, ready to be compared."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    values: Array  # As `conformance.dtypes.numbers` gives them.


def compare_outputs(
    outputs: Sequence[Output], expected: Expected, names: Sequence[str], *, is_widened: bool
) -> Difference | None:
    """`names` are those of the parts, for a difference to say which is wrong."""
    if len(outputs) != len(expected.on_device):
        detail = f"{len(outputs)} tensors came back, expected {len(expected.on_device)}"
        return Difference("shape", detail)
    for at, (output, part) in enumerate(zip(outputs, expected.parts, strict=False)):
        # If the device and the host disagree on the dtype, the wrong one is judged.
        dtype = output.dtype if is_widened or output.dtype != part.dtype else output.on_host.dtype
        if difference := compare(Actual(dtype, output.shape, numbers(output.on_host)), part):
            return _placed(difference, names, at)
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
    """Of outputs that are within their bounds: whether they are also near enough to show much."""
    for output, part in zip(outputs, expected.parts, strict=False):
        if part.convincing and output.shape == part.shape:
            actual = numbers(output.on_host)
            if ((actual < part.convincing.low) | (actual > part.convincing.high)).any():
                return False
    return True


def _relative_error(actual: Array, missed: Array, expected: ExpectedTensor) -> float:
    """Junk, NaN and infinity all count as 1, so that unwritten memory gives a steady figure."""
    bounds = expected.values
    found, low, high = (
        each[missed].astype(np.float64) for each in (actual, bounds.low, bounds.high)
    )
    with np.errstate(all="ignore"):
        middle = low / 2 + high / 2
        return float(np.median(np.fmin(np.abs(found - middle) / np.abs(middle), 1)))


def _elements(actual: Array, missed: Array, expected: ExpectedTensor) -> list[Element]:
    """A stretch that holds the first wrong number. The parts of a complex one are a last axis."""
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
