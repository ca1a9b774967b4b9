"""How a recorded call is wrong, with an assertion by which a script of any size can show that."""

from dataclasses import dataclass

import numpy as np
import torch

from conformance.dtypes import Array, name_of, numbers
from conformance.engine.compare import Difference
from conformance.oracles.expected import ExpectedTensor
from conformance.oracles.reference.typical import most_outside
from conformance.program import helpers
from conformance.program.data import Node
from conformance.recorded.parts import Part
from conformance.recorded.snapshot import Snapshot
from conformance.results import Kind

_WRONG_ASSERTED = 8  # Elements. A script needs only one to fail.
_UNTYPICAL_ASSERTED = 200  # Enough that a correct device is outside at far fewer of them.


@dataclass(frozen=True)
class Located:
    """An output of a call: a result by its position, or a written argument by its name."""

    key: str | int
    item: int = 0  # Its position in the lists of an op on lists.


@dataclass(frozen=True)
class Wrong:
    """How a call differs from what it had to give. Only the assertion holds any of its values."""

    kind: Kind
    detail: str = ""  # Empty for wrong values, which are described by their pattern.
    assertion: Node | None = None  # It has a `Located` for each tensor.
    output: Located = Located(0)
    call: Snapshot | None = None  # All of the call that has that output, as the CPU would get it.


def wrong_of(
    difference: Difference, output: Located, part: Part, expected: ExpectedTensor
) -> Wrong:
    """`difference` is between this output of the part and `expected`."""
    actual = part.outputs[output.key][0]
    what = f"`{output.key}`" if isinstance(output.key, str) else f"result {output.key}"
    if difference.kind == "dtype":
        detail = f"the dtype of {what} is {name_of(actual.dtype)}, not {name_of(expected.dtype)}"
        arguments = "dtype", what, Node(getattr, (output, "dtype")), expected.dtype
        return Wrong("dtype", detail, Node(helpers.assert_equal, arguments))
    if difference.kind != "value":
        assertion = Node(helpers.assert_types, (output, (expected.dtype, expected.shape)))
        return Wrong(difference.kind, difference.detail, assertion)

    values = numbers(actual)
    shape = (*actual.shape, 2) if actual.is_complex() else tuple(actual.shape)

    def elements(positions: Array) -> Node:
        return Node(helpers.elements_at, (output, part.in_the_whole(output.key, shape, positions)))

    if difference.is_of_all_elements:
        typical = next(t for t in expected.typical if t.outside(values).sum() > t.most_outside)
        chosen = np.flatnonzero(typical.outside(values))[:_UNTYPICAL_ASSERTED]
        sample = elements(typical.positions[chosen]), slice(None)
        ends = _at(chosen, typical.values.low, typical.values.high)
        limit = min(most_outside(len(chosen)), len(chosen) - 1)
        assertion = Node(helpers.assert_mostly_within, (typical.complaint, *sample, *ends, limit))
        return Wrong("value", assertion=assertion)
    bounds = expected.values
    missed = np.flatnonzero(bounds.misses(values))[:_WRONG_ASSERTED]
    if missed.size:
        ends = _at(missed, bounds.low, bounds.high, bounds.nan_mask())
        others = {}
        if bounds.others and (kept := np.isin(bounds.others.positions, missed)).any():
            among = bounds.others._replace(positions=missed.searchsorted(bounds.others.positions))
            others["others"] = tuple(_at(kept, *among))
        assertion = Node(helpers.assert_within, (what, elements(missed), *ends), others)
        return Wrong("value", assertion=assertion)
    if expected.distinct_along is not None:
        assertion = Node(helpers.assert_distinct, (output, expected.distinct_along))
        return Wrong("value", difference.detail, assertion)
    assert expected.running_totals  # Each bin of a histogram may be right, and their sums wrong.
    bounds = expected.running_totals
    missed = np.flatnonzero(bounds.misses(values.astype(np.int64).cumsum()))[:_WRONG_ASSERTED]
    totals = Node(torch.cumsum, (elements(np.arange(missed[-1] + 1)), 0), {"dtype": torch.int64})
    checked = Node(helpers.elements_at, (totals, [missed.tolist()]))
    ends = _at(missed, bounds.low, bounds.high)
    assertion = Node(helpers.assert_within, ("running total", checked, *ends))
    return Wrong("value", "its bins do not add up", assertion)


def _at(positions: Array, *arrays: Array) -> list[torch.Tensor]:
    return [torch.from_numpy(np.array(array[positions])) for array in arrays]
