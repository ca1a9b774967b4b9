"""Judges the results of a call that cannot be compared with the CPU's: by shape, and by a rule."""

from collections.abc import Mapping
from typing import Any

import torch

from conformance.devices import torch_private
from conformance.devices.torch_private import Op, map_leaves, tensors_in
from conformance.dtypes import name_of
from conformance.oracles.expected import Unjudgeable
from conformance.program import helpers
from conformance.program.data import Node
from conformance.recorded.snapshot import Snapshot
from conformance.recorded.wrong import Located, Wrong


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


def wrong_outline(snapshot: Snapshot) -> Wrong | None:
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
        return Wrong("dtype", detail, assertion)
    if actual.shape != right.shape:
        detail = f"the shape is {tuple(actual.shape)}, expected {tuple(right.shape)}"
        return Wrong("shape", detail, assertion)
    return None


def broken_rule(snapshot: Snapshot) -> Wrong | None:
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
        return Wrong("value", str(mismatch), Node(helpers.assert_obeys, (rule, [*places], located)))
    return None


def _outputs(snapshot: Snapshot) -> list[tuple[Located, torch.Tensor]]:
    return [(Located(key), tensors[0]) for key, tensors in snapshot.outputs.items() if tensors]
