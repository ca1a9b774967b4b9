"""MegaBlocks' kernels, in numpy."""

from typing import Any

import numpy as np
import torch

from conformance.devices.emulation import bincount, memory
from conformance.devices.emulation.dtypes import Array
from conformance.devices.standins import megablocks_ops


def histogram(x: torch.Tensor, max_val: int, /) -> torch.Tensor:
    """How often each of 0 to `max_val` - 1 occurs in each row. Other values are dropped."""
    rows = np.atleast_2d(_integers(x, ranks=(1, 2))).astype(np.int64)
    counts = np.zeros((len(rows), max_val), np.int32)
    for at, row in enumerate(rows):
        counts[at] = bincount.count(row[(row >= 0) & (row < max_val)], max_val)
    return memory.store(counts.reshape(*x.shape[:-1], max_val), x.device.index)


def inclusive_cumsum(x: torch.Tensor, dim: int, /) -> torch.Tensor:
    values = _integers(x, ranks=(1, 2))
    if x.dim() == 2 and dim != 1:
        raise RuntimeError("cumsum runs along the rows: dim must be 1")
    sums = memory.store(values.cumsum(axis=-1, dtype=values.dtype), x.device.index)
    return sums.squeeze() if x.dim() == 1 else sums


def exclusive_cumsum(x: torch.Tensor, dim: int, /) -> torch.Tensor:
    sums = inclusive_cumsum(x, dim)
    return sums - x.reshape(sums.shape)


def sort(x: torch.Tensor, end_bit: int | None = None, /) -> tuple[torch.Tensor, torch.Tensor]:
    """A stable sort by the bits below `end_bit`. The positions come in the input's dtype."""
    keys = values = _integers(x, ranks=(1,))
    if end_bit is not None and end_bit < 8 * values.itemsize:
        keys = values & ((1 << end_bit) - 1)
    order, card = np.argsort(keys, kind="stable"), x.device.index
    return memory.store(values[order], card), memory.store(order.astype(values.dtype), card)


def round_up(x: torch.Tensor, value: int) -> torch.Tensor:
    return (x + value - 1) // value * value


def topology(
    padded_bins: torch.Tensor, block_size: int, block_rows: int, block_columns: int, /
) -> torch.Tensor:
    """The column of each block of a block-diagonal matrix that has one band for each bin."""
    ends = _integers(padded_bins, ranks=(1,)) // block_size
    bands = np.searchsorted(ends, np.arange(block_rows), side="right")
    columns = bands[:, None] * block_columns + np.arange(block_columns)
    return memory.store(columns.reshape(-1).astype(np.int16), padded_bins.device.index)


class _Replicate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, bins: torch.Tensor, num_outputs: int) -> torch.Tensor:
        ctx.bins = bins
        megablocks_ops.replicate_forward(x, bins, out := x.new_empty(len(x), num_outputs))
        return out

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        out = grad.new_empty(len(grad), len(ctx.bins))
        megablocks_ops.replicate_backward(grad, ctx.bins, out)
        return out, None, None


replicate = _Replicate.apply


def _integers(x: torch.Tensor, ranks: tuple[int, ...]) -> Array:
    if x.is_cpu or x.dim() not in ranks or x.dtype not in (torch.int16, torch.int32, torch.int64):
        raise RuntimeError(
            f"expected int16, int32 or int64 on a GPU, of rank {' or '.join(map(str, ranks))}, "
            f"but got {x.dtype} on {x.device}, of rank {x.dim()}"
        )
    return memory.read(x)
