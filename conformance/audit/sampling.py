"""Which calls an audit judges, when it does not judge every one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from conformance.devices import torch_private
from conformance.devices.torch_private import Op, map_leaves, tensors_in
from conformance.ops.table import writable_names

_FIRST = 2  # An optimizer's first step starts from zeros, so the second is judged too.
_LEAST_GAP_OF_A_SIGNATURE, _LEAST_GAP_OF_AN_OP = 10, 25
# Later, a gap is this share of the calls so far. So a bug that begins at the hundredth call is met
# by the 125th, and a million calls cost about fifty checks.
_GAP_SHARE = 0.25
# These do not read what they write to.
_OVERWRITE = ("bernoulli", "copy", "exponential", "fill", "normal", "random", "uniform", "zero")


@dataclass
class Schedule:
    """Of the calls of one op, or of those with one signature."""

    calls: int = 0
    last_judged: int = 0

    def is_overdue(self, least_gap: int) -> bool:
        return self.calls - self.last_judged >= max(least_gap, self.last_judged * _GAP_SHARE)


def is_due(of_signature: Schedule, of_op: Schedule) -> bool:
    """Counts a call in both schedules, and says whether to judge it."""
    of_signature.calls += 1
    of_op.calls += 1
    if (
        of_signature.calls <= _FIRST
        or of_signature.is_overdue(_LEAST_GAP_OF_A_SIGNATURE)
        or of_op.is_overdue(_LEAST_GAP_OF_AN_OP)
    ):
        of_signature.last_judged, of_op.last_judged = of_signature.calls, of_op.calls
        return True
    return False


def with_copies_of_the_written(op: Op, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments as they are now, kept on the device in case the call makes a NaN."""
    kept = writable_names(op) - _never_read(op)
    return {n: map_leaves(torch.clone, v) if n in kept else v for n, v in arguments.items()}


def makes_nan_or_infinity(
    op: Op, before: Mapping[str, Any], after: Mapping[str, Any], result: Any
) -> bool:
    """From finite inputs."""
    written = tensors_in([after.get(name) for name in writable_names(op)])
    outputs = {id(tensor): tensor for tensor in (*tensors_in(result), *written)}
    if all(map(_is_finite, outputs.values())):
        return False
    read = [value for name, value in before.items() if name not in _never_read(op)]
    numbers = [
        torch.tensor(value, device="cpu", dtype=torch.float64)
        for value in read
        if isinstance(value, float)
    ]
    return all(map(_is_finite, [*numbers, *tensors_in(read)]))


def _never_read(op: Op) -> set[str]:
    overwritten = torch_private.written_names(op) if torch_private.name_of(op) in _OVERWRITE else ()
    return {*torch_private.out_names(op), *overwritten}


def _is_finite(tensor: torch.Tensor) -> bool:
    """A sum is the cheapest way to ask a device. Only if that is not finite is the tensor read."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return True
    try:
        total = tensor.sum(dtype=torch.float32 if tensor.dtype == torch.float16 else None)
        if total.cpu().isfinite():
            return True
    except Exception:  # The device cannot add this tensor, which is no fault of the script's call.
        pass
    on_host = tensor.cpu()
    return bool((on_host.float() if tensor.itemsize == 1 else on_host).isfinite().all())
