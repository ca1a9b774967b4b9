"""Picks the calls that an audit judges: the first, one of each layer, and ever fewer later ones."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch

from conformance.devices.torch_private import Op, full_name_of, tensors_in
from conformance.formats.results import Where
from conformance.ops.table import spec_of, writable_names

_FIRST = 2  # An optimizer's first step starts from zeros, so the second is judged too.
_LEAST_GAP_OF_A_SIGNATURE, _LEAST_GAP_OF_AN_OP = 10, 25
# Later, a gap is this share of the calls so far. So a bug that begins at the hundredth call is met
# by the 125th, and a million calls cost about fifty checks.
_GAP_SHARE = 0.25
# For one module on one line. What looks like a weight may be a temporary, at ever new addresses.
_MOST_WEIGHTS = 256
# Bytes of operands. Copying more at each step, in case it is the last, would cost too much.
LARGEST_KEPT = 2**22


@dataclass
class Schedule:
    """Counts the calls of one op, or of those with one signature."""

    calls: int = 0
    last_judged: int = 0

    def is_overdue(self, least_gap: int) -> bool:
        return self.calls - self.last_judged >= max(least_gap, self.last_judged * _GAP_SHARE)

    def is_due_now(self, of_op: "Schedule | None" = None, *, is_needed: bool = False) -> bool:
        """Counts a call, also in the schedule of its op, and says whether to judge it."""
        of_op = of_op or Schedule()
        self.calls += 1
        of_op.calls += 1
        if (
            is_needed
            or self.calls <= _FIRST
            or self.is_overdue(_LEAST_GAP_OF_A_SIGNATURE)
            or of_op.is_overdue(_LEAST_GAP_OF_AN_OP)
        ):
            self.last_judged, of_op.last_judged = self.calls, of_op.calls
            return True
        return False


def rough_sizes(values: list[Any]) -> Hashable:
    """Is the same for tensors whose sizes differ little, as those of a growing cache do."""
    return tuple(
        (each.dtype, *((size - 1).bit_length() for size in each.shape))
        for each in tensors_in(values)
        if not each.is_nested
    )


@dataclass(eq=False)
class Line:
    """Stands for the calls of one op from one line of source, with roughly the same sizes.

    The layers of a model share their lines. Each is known by its module, and by its weights.
    """

    first_module: str
    _weights: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))

    def is_a_new_layer(self, op: Op, arguments: Mapping[str, Any], where: Where) -> bool:
        """Notes the call's layer, and tells whether this line has not met it before."""
        is_new = where.module not in self._weights
        known = self._weights[where.module]
        if len(known) < _MOST_WEIGHTS:
            before = len(known)
            with suppress(RuntimeError):  # A tracing backend's tensors have no address.
                known.update(each.data_ptr() for each in _weights_among(op, arguments, where))
            is_new |= len(known) > before
        return is_new


def _weights_among(op: Op, arguments: Mapping[str, Any], where: Where) -> list[torch.Tensor]:
    """One module may go through many weights, as a mixture of experts does, or there is none."""
    if where.phase == "optimizer":
        return tensors_in([arguments.get(name) for name in writable_names(op)])
    if where.phase == "backward" or not is_a_product(op):
        return []
    if not where.module:
        return tensors_in(list(arguments.values()))
    named = tensors_in([arguments.get("mat2"), arguments.get("weight")])
    return [each for each in named if each.ndim == 2 or "weight" in arguments]


@cache
def is_a_product(op: Op) -> bool:
    """Tells whether it multiplies matrices or convolves. A custom op may do either."""
    return op.namespace != "aten" or bool(spec_of(full_name_of(op)).precision_switch)
