"""Inputs that both searches are given."""

import torch

from conformance.api import edge_values, neighbours, random_tensor


def increasing(count: int, dtype: torch.dtype) -> torch.Tensor:
    """At most `count` distinct boundaries, in order: a narrow dtype runs out of them."""
    reach = min(50 + 2 * count, 60_000 if dtype == torch.float16 else 10**6)
    values = random_tensor(3 * count, dtype, -reach, reach).unique()
    return values[torch.randperm(len(values))[:count]].sort().values


def extremes(dtype: torch.dtype) -> torch.Tensor:
    """The dtype's edge values as boundaries: distinct, in order, and with no NaN."""
    values = edge_values(dtype)
    return values[values == values].unique()


def probes(boundaries: torch.Tensor) -> torch.Tensor:
    """Each boundary with both its neighbours, in no order."""
    values = neighbours(boundaries[boundaries != 0])
    values = torch.cat([values, values.new_zeros(1)])
    return values[torch.randperm(len(values))]
