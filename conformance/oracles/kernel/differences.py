"""Finds how a kernel's call is wrong, with an assertion that a script of any size can make.

Only the assertion holds any of the call's values, since those may be a customer's.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from conformance.devices import torch_private
from conformance.devices.torch_private import Op, map_leaves, tensors_in
from conformance.errors import Unjudgeable
from conformance.oracles.expected import Difference, Expected
from conformance.oracles.kernel.parts import Part
from conformance.oracles.kernel.pattern import pattern_of
from conformance.oracles.kernel.snapshot import Snapshot, to_float64
from conformance.oracles.reference.bounds import most_outside
from conformance.program import helpers
from conformance.program.data import Node
from conformance.torchapi.dtypes import Array, is_inexact, name_of, numbers

_WRONG_ASSERTED = 8  # Elements. A script needs only one to fail.
_UNTYPICAL_ASSERTED = 200  # Enough that a correct device is outside at far fewer of them.


@dataclass(frozen=True)
class Located:
    """Names an output of a call: a result by its position, or a written argument by its name."""

    key: str | int
    item: int = 0  # Its position in the lists of an op on lists.


def on_meta(op: Op, arguments: Mapping[str, Any]) -> Any:
    """Makes the call with tensors that have the same sizes and strides, and no memory."""

    def twin(value: Any) -> Any:
        if isinstance(value, torch.Generator):
            return None
        if isinstance(value, torch.UntypedStorage):
            return torch.UntypedStorage(value.nbytes(), device="meta")
        blank = torch.empty(0, dtype=value.dtype, device="meta")
        return blank.as_strided(value.shape, value.stride(), value.storage_offset())

    kinds = torch.Tensor, torch.Generator, torch.UntypedStorage
    given = {name: map_leaves(twin, value, kinds) for name, value in arguments.items()}
    if "device" in torch_private.required_names(op):
        given |= {"device": "meta", "pin_memory": None}
    return torch_private.call_by_name(op, given)


def wrong_outline(snapshot: Snapshot) -> Difference | None:
    """Finds a first result with another dtype or shape than PyTorch gives it."""
    if torch.Tag.dynamic_output_shape in snapshot.op.tags:
        return None
    place, actual = _outputs(snapshot)[0]
    if place.key and not snapshot.written:  # The first was not asked for.
        return None
    try:
        right = tensors_in(on_meta(snapshot.op, snapshot.before))[0]
    except (RuntimeError, NotImplementedError):  # Its rule alone then says what fits.
        return None
    assertion = Node(helpers.assert_types, (place, (right.dtype, tuple(right.shape))))
    if actual.dtype != right.dtype:
        detail = f"the dtype is {name_of(actual.dtype)}, not {name_of(right.dtype)}"
        return Difference("dtype", detail, assertion=assertion)
    if actual.shape != right.shape:
        detail = f"the shape is {tuple(actual.shape)}, expected {tuple(right.shape)}"
        return Difference("shape", detail, assertion=assertion)
    return None


def broken_rule(snapshot: Snapshot) -> Difference | None:
    """Raises `Unjudgeable` if the op has no rule."""
    op, rule = snapshot.op, snapshot.spec.rule
    if rule is None:
        raise Unjudgeable("its result is random, and the harness knows no rule for it")
    if op is torch.ops.aten.rrelu_with_noise_.default:
        raise Unjudgeable("its rule needs the input, which the call overwrites")
    given = torch_private.default_arguments(op) | dict(snapshot.before)
    given = {name: value for name, value in given.items() if name not in ("generator", "device")}
    found: Any = _outputs(snapshot)
    if not snapshot.written:  # A gradient that was not asked for keeps its place.
        found = [(None if r is None else Located(at), r) for at, r in enumerate(snapshot.results)]
    places, outputs = zip(*found, strict=True)
    try:
        helpers.assert_obeys(rule, list(outputs), given)
    except helpers.Mismatch as mismatch:
        located = {name: Located(name) if tensors_in(v) else v for name, v in given.items()}
        assertion = Node(helpers.assert_obeys, (rule, [*places], located))
        share = max(_share_of_junk(each) for each in tensors_in(outputs))
        return Difference("value", str(mismatch), assertion=assertion, share_wrong=share)
    return None


def _share_of_junk(result: torch.Tensor) -> float:
    """A rule measures no error, so a severity holds only what is not finite, or is all alike."""
    if result.numel() < 2 or not is_inexact(result.dtype):
        return 0.0
    wide = to_float64(result).flatten()
    return 1.0 if (wide == wide[0]).all() else float((~wide.isfinite()).double().mean())


def _outputs(snapshot: Snapshot) -> list[tuple[Located, torch.Tensor]]:
    return [(Located(key), tensors[0]) for key, tensors in snapshot.outputs.items() if tensors]


def wrong_index(call: Snapshot) -> Difference | None:
    """Of equal elements any may be chosen, so an index need only lead to its value."""
    first, second = map(Located, call.outputs)
    (values,), (indices,) = call.outputs.values()
    name = torch_private.full_name_of(call.op)
    merged = 3 if "pool3d" in name else 2 if "pool2d" in name else 1
    options = call.before.get("dim", -1), merged, name in ("sort", "topk")
    located = {n: Located(n) if torch.is_tensor(v) else v for n, v in call.before.items()}
    assertion = Node(helpers.assert_points_to, (first, second, Located("self"), *options))
    try:
        helpers.assert_points_to(values, indices, call.before["self"], *options)
        if merged > 1 and indices.numel():
            assertion = Node(helpers.assert_in_windows, (second, name, located))
            helpers.assert_in_windows(indices, name, dict(call.before))
    except helpers.Mismatch as mismatch:
        error = _how_far_indices_lead(values, indices, call.before["self"], *options[:2])
        return Difference("value", str(mismatch), assertion=assertion, relative_error=error)
    return None


def _how_far_indices_lead(
    values: torch.Tensor, indices: torch.Tensor, source: torch.Tensor, dim: int, merged: int
) -> float:
    """Gives their largest relative error, which is small if only the values are a little off."""
    try:
        found = helpers.pointed_to(indices, source, dim, merged).double().flatten()
    except (helpers.Mismatch, RuntimeError):
        return 1.0
    errors = (found - values.flatten()).abs() / (found.abs() + found.abs().nanmean())
    return min(float(errors.nan_to_num(0).max()), 1.0) or 1.0  # With none, an index is repeated.


def in_the_whole(
    whole: Snapshot, part: Part, item: int, difference: Difference, bounded: Expected
) -> Difference:
    """Restates a difference that was found in a part of a call, at one position of its lists."""
    at = difference.part or 0
    key, actual = [(key, each) for key, tensors in part.outputs.items() for each in tensors][at]
    output, expected = Located(key, item), bounded.parts[at]
    what = f"`{key}`" if isinstance(key, str) else f"result {key}"
    if difference.kind == "dtype":
        detail = f"the dtype of {what} is {name_of(actual.dtype)}, not {name_of(expected.dtype)}"
        arguments = "dtype", what, Node(getattr, (output, "dtype")), expected.dtype
        return Difference("dtype", detail, assertion=Node(helpers.assert_equal, arguments))
    if difference.kind != "value":
        assertion = Node(helpers.assert_types, (output, (expected.dtype, expected.shape)))
        return replace(difference, assertion=assertion)

    pattern = partial(pattern_of, whole, key)
    found = replace(difference, detail="values are out of bounds", elements=[], pattern=pattern)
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
        return replace(found, assertion=assertion)
    bounds = expected.values
    missed = np.flatnonzero(bounds.misses(values))[:_WRONG_ASSERTED]
    if missed.size:
        ends = _at(missed, bounds.low, bounds.high, bounds.nan_mask())
        others = {}
        if bounds.others and (kept := np.isin(bounds.others.positions, missed)).any():
            among = bounds.others._replace(positions=missed.searchsorted(bounds.others.positions))
            others["others"] = tuple(_at(kept, *among))
        assertion = Node(helpers.assert_within, (what, elements(missed), *ends), others)
        return replace(found, assertion=assertion)
    if expected.distinct_along is not None:
        assertion = Node(helpers.assert_distinct, (output, expected.distinct_along))
        return Difference("value", "an index is returned twice", assertion=assertion)
    assert expected.running_totals  # Each bin of a histogram may be right, and their sums wrong.
    bounds = expected.running_totals
    missed = np.flatnonzero(bounds.misses(values.astype(np.int64).cumsum()))[:_WRONG_ASSERTED]
    totals = Node(torch.cumsum, (elements(np.arange(missed[-1] + 1)), 0), {"dtype": torch.int64})
    checked = Node(helpers.elements_at, (totals, [missed.tolist()]))
    ends = _at(missed, bounds.low, bounds.high)
    assertion = Node(helpers.assert_within, ("running total", checked, *ends))
    return replace(found, detail="its bins do not add up", assertion=assertion, pattern=None)


def _at(positions: Array, *arrays: Array) -> list[torch.Tensor]:
    return [torch.from_numpy(np.array(array[positions])) for array in arrays]
