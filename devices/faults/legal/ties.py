"""Correct devices that choose otherwise where PyTorch leaves the choice open."""

from typing import Any

import torch
from torch import Tensor

from conformance.devices.emulation import memory
from conformance.devices.faults.fault import Fault
from conformance.devices.faults.tools import writes
from conformance.devices.faults.tools.kernels import Call, overrides_kernel

_OTHER_TIES = Fault(
    "legal-other-ties",
    "all",
    "Equal elements are sorted and selected in another order, and an unsorted topk is reversed",
    legal=True,
    ops=("sort", "argsort", "topk", "kthvalue", "median", "nanmedian", "mode"),
)


def _order(input: Tensor, dim: int, descending: bool) -> Tensor:
    """Indices that sort it, with the last of equal elements first."""
    backwards = input.flip(dim).argsort(dim=dim, descending=descending, stable=True)
    return input.shape[dim] - 1 - backwards


def _choose(results: tuple[Tensor, Tensor], input: Tensor, dim: int, chosen: Tensor) -> None:
    values, indices = results
    values.copy_(input.gather(dim, chosen).view(values.shape))  # 0.0 and -0.0 tie, yet differ.
    indices.copy_(chosen.view(indices.shape))


@overrides_kernel(_OTHER_TIES, "sort")
def _sorts_unstably(
    call: Call, input: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> None:
    if not stable and input.numel() > 1:
        _choose(call.run(), input, dim, _order(input, dim, descending))


@overrides_kernel(_OTHER_TIES, "topk")
def _takes_last_ties(
    call: Call, input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> None:
    if input.numel() > 1:
        results = call.run()
        chosen = _order(input, dim, largest).narrow(dim, 0, k)
        _choose(results, input, dim, chosen if sorted else chosen.flip(dim))


@overrides_kernel(_OTHER_TIES, "kthvalue", "median", "nanmedian", "mode")
def _selects_another(call: Call, input: Tensor, *args: Any) -> None:
    results = call.run()
    if isinstance(results, Tensor) or input.numel() < 2:
        return
    dim = (*args[call.name == "kthvalue" :], -1)[0]
    values, indices = (t if t.dim() == input.dim() else t.unsqueeze(dim) for t in results)
    equal = (input == values).byte()
    first = equal.argmax(dim, keepdim=True)
    last = input.shape[dim] - 1 - equal.flip(dim).argmax(dim, keepdim=True)
    other = torch.where(indices == first, last, first)
    _choose(results, input, dim, torch.where(values.isnan(), indices, other))


@overrides_kernel(
    Fault(
        "legal-first-write-wins",
        "all",
        "Of several values for one place, a scatter keeps the first",
        legal=True,
        ops=("scatter", "index_put", "index_copy", "put"),
    ),
    *("scatter", "_index_put_impl", "index_copy", "put"),
)
def _first_write_wins(call: Call, input: Tensor, *args: Any, reduce: str | None = None) -> None:
    one_value = call.name == "scatter" and not isinstance(args[2], Tensor)
    if reduce or one_value or writes.accumulates(call.name, input, *args):
        return
    result = call.run()
    if writes.can_reorder(result):
        places, values = writes.flatten(call.name, input, *args)
        flat = memory.read(result).flatten()
        flat[places.numpy()[::-1]] = memory.read(values.to(result.dtype))[::-1]
        memory.write(result, flat.reshape(result.shape))
