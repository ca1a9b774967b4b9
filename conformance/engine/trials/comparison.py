"""Holds a result against its acceptable set, and says where they differ."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from conformance.dtypes import Array, name_of
from conformance.oracles.expected import Expected, Outcome
from conformance.results import Element, Kind

_WINDOW = 16


@dataclass(frozen=True)
class Difference:
    kind: Kind
    detail: str
    dtype: str = ""
    elements: list[Element] = field(default_factory=list)


@dataclass(frozen=True)
class Result:
    """What came back from the device."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    values: Array  # As `conformance.dtypes.numbers` gives them.


def compare_all(
    results: Sequence[Result], outcome: Outcome, names: Sequence[str]
) -> Difference | None:
    """`results` may lack the canonical ones, if those could not be made."""
    due = outcome.on_device
    if len(results) not in (len(due), len(outcome.parts)):
        return Difference("shape", f"{len(results)} tensors came back, expected {len(due)}")
    for at, (result, part) in enumerate(zip(results, outcome.parts, strict=False)):
        if difference := compare(
            result if at < len(due) else replace(result, dtype=part.dtype), part
        ):
            place = f"in {names[at]}, " if names else ""
            return replace(difference, detail=place + difference.detail)
    return None


def compare(result: Result, expected: Expected) -> Difference | None:
    if result.dtype != expected.dtype:
        found, due = name_of(result.dtype), name_of(expected.dtype)
        return Difference("dtype", f"the dtype is {found}, expected {due}")
    if result.shape != expected.shape:
        return Difference("shape", f"the shape is {result.shape}, expected {expected.shape}")
    if result.values.size != expected.values.low.size:
        return Difference("shape", "reading the result back changed its size")
    missed = expected.values.misses(result.values)
    if missed.any():
        elements = _elements(result.values, missed, expected)
        first = next(element for element in elements if element.wrong)
        detail = (
            f"result{first.position or ''} is {first.actual}, expected {acceptable(first)} "
            f"({np.count_nonzero(missed)} of {missed.size} wrong)"
        )
        return Difference("value", detail, name_of(expected.dtype), elements)
    if (totals := expected.running_totals) is not None:
        running = result.values.astype(np.int64).cumsum()
        if (wrong := np.flatnonzero(totals.misses(running))).size:
            at = wrong[0]
            due = acceptable(Element([], "", str(totals.low[at]), str(totals.high[at]), True))
            detail = f"bins 0 to {at} hold {running[at]} elements, expected {due}"
            elements = _elements(result.values, np.arange(running.size) == at, expected)
            return Difference("value", detail, name_of(expected.dtype), elements)
    return None


def acceptable(element: Element) -> str:
    return element.low if element.low == element.high else f"{element.low} to {element.high}"


def _elements(actual: Array, missed: Array, expected: Expected) -> list[Element]:
    """A stretch that holds the first wrong number. The parts of a complex one are a last axis."""
    shape = (*expected.shape, 2) if expected.dtype.is_complex else expected.shape
    start = max(0, min(int(missed.argmax()) - 3, actual.size - _WINDOW))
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
