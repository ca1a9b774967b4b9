"""The IPU's own kernels. They take and return CPU tensors, already narrowed to 32 bits."""

from typing import Any

import numpy as np
import torch

from conformance.devices.emulation import bincount as eager_bincount
from conformance.devices.emulation import casts, memory, search
from conformance.devices.emulation.dtypes import TORCH, Array

NARROWED = {torch.int64: torch.int32, torch.float64: torch.float32}
_LONGEST_SCAN = 64


def _tensor(values: Array) -> torch.Tensor:
    tensor = torch.empty(values.shape, dtype=TORCH[values.dtype], device=memory.CPU)
    memory.write(tensor, values)
    return tensor


def cast(input: torch.Tensor, *, dtype: torch.dtype | None = None, **_: Any) -> torch.Tensor:
    dtype = dtype or input.dtype
    return _tensor(casts.convert(memory.read(input), NARROWED.get(dtype, dtype)))


def copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    memory.refuse_self_overlap(target)
    memory.write(target, casts.convert(memory.read(source.expand(target.shape)), target.dtype))
    return target


def bincount(
    input: torch.Tensor, weights: torch.Tensor | None = None, minlength: int = 0
) -> torch.Tensor:
    eager_bincount.check(input, weights, minlength)
    if minlength == 0:
        raise RuntimeError("bincount needs a constant minlength above 0: shapes are static")
    indices = memory.read(input).astype(np.int64)
    # A graph cannot raise on the strength of its data.
    counted = np.flatnonzero((indices >= 0) & (indices < minlength))
    if weights is None:
        return _tensor(eager_bincount.count(indices[counted], minlength).astype(np.int32))
    accumulator = torch.float32 if weights.is_floating_point() else torch.int32
    addends = casts.convert(memory.read(weights).reshape(-1)[counted], accumulator)
    sums = eager_bincount.add_up(indices[counted], addends, minlength)
    return _tensor(casts.convert(sums, weights.dtype))


def bucketize(
    input: search.Input,
    boundaries: torch.Tensor,
    *,
    out_int32: bool = False,
    right: bool = False,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    search.check_flat(boundaries)
    edges, values = search.promote(boundaries, input)
    # On sorted edges a binary search gives what the scan does, much sooner.
    skips_scan = len(edges) == 0 or (len(edges) > _LONGEST_SCAN and search.is_sorted(edges))
    result = _tensor((search.find if skips_scan else scan)(edges, values, right).astype(np.int32))
    if out is None:
        return result
    search.check_out(out, torch.int32)
    return copy(out.resize_(result.shape), result)


def scan(edges: Array, values: Array, right: bool) -> Array:
    """Try each interval, from the last to the first. What lies in none goes after them all."""
    precedes, follows = (np.less, np.greater_equal) if right else (np.less_equal, np.greater)
    found = np.where(precedes(values, edges[0]), 0, len(edges))
    for index in range(len(edges) - 1, 0, -1):
        found[follows(values, edges[index - 1]) & precedes(values, edges[index])] = index
    return found
