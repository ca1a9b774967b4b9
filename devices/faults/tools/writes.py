"""The scattering ops in one form: a list of places, and of the values that go there."""

from typing import Any

import torch
from torch import Tensor

from conformance.devices.faults.tools.tensors import positions


def can_reorder(result: Tensor) -> bool:
    """Whether it has several places, each with memory of its own."""
    return result.dim() > 0 and result.numel() > 0 and 0 not in result.stride()


def accumulates(name: str, *args: Any) -> bool:
    if name in ("_index_put_impl", "put"):
        return len(args) > 3 and bool(args[3])
    return name in ("scatter_add", "index_add")


def flatten(name: str, input: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    """The places, as indices into the flattened input, and the values, in the CPU's order."""
    grid = positions(input.numel()).view(input.shape)
    if name == "_index_put_impl":
        places = torch.ops.aten.index(grid, args[0])
        return places.flatten(), args[1].expand(places.shape).flatten()
    if name == "put":
        return grid.take(args[0]).flatten(), args[1].flatten()
    dim, index, source = args
    if not index.numel():
        return positions(0), source.new_empty(0)
    if name in ("index_add", "index_copy"):
        return grid.index_select(dim, index).flatten(), source.flatten()
    used = torch.atleast_1d(source)[tuple(slice(size) for size in index.shape or (1,))]
    return grid.gather(dim, index).flatten(), used.flatten()
