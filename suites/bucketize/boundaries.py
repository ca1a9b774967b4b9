"""Inputs that both searches are given."""

import torch

from conformance.api import edge_values, neighbours, random_tensor


def increasing(count: int, dtype: torch.dtype) -> torch.Tensor:
    """At most `count` distinct boundaries, in order: a narrow dtype runs out of them."""
    reach = min(90 + count, 60_000) if dtype == torch.float16 else 90 + count
    spread = torch.arange(count) + random_tensor(count, torch.float64, 0, 0.4)
    least, most = -reach, reach
    if not dtype.is_floating_point:
        least, most = max(least, torch.iinfo(dtype).min), min(most, torch.iinfo(dtype).max)
    values = least + spread * (most - least + 1) / max(count, 1)
    values = (values if dtype.is_floating_point else values.floor()).to(dtype)
    return torch.cat([values[:1], values[1:][values[1:] != values[:-1]]])


def extremes(dtype: torch.dtype) -> torch.Tensor:
    """The dtype's edge values as boundaries: distinct, in order, and with no NaN."""
    values = edge_values(dtype)
    distinct: torch.Tensor = values[values == values].unique()
    return distinct


def probes(boundaries: torch.Tensor) -> torch.Tensor:
    """Each boundary with both its neighbours, in no order."""
    values = neighbours(boundaries[boundaries != 0])
    values = torch.cat([values, values.new_zeros(1)])
    return values[torch.randperm(len(values))]
