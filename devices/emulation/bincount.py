"""The bincount kernel."""

import numpy as np
import torch

from conformance.devices.emulation import cards, casts, chips, memory
from conformance.devices.emulation.dtypes import INTEGERS, Array

BAD_INPUT = "bincount only supports 1-d non-negative integral inputs."

_thread_order = np.random.default_rng(0)


def kernel(
    input: torch.Tensor, weights: torch.Tensor | None = None, minlength: int = 0
) -> torch.Tensor:
    card = cards.common("bincount", input, weights)
    check(input, weights, minlength)
    if input.numel() == 0:
        return memory.store(np.zeros(minlength, np.int64), card)
    indices = memory.read(input)
    length = count_bins(indices, minlength)
    if weights is None:
        return memory.store(count(indices, length), card)
    chips.installed.require_determinism("bincount with weights")
    addends = casts.convert(memory.read(weights), sum_dtype(weights.dtype))
    if chips.installed.adds_atomically:
        order = _thread_order.permutation(len(indices))
        indices, addends = indices[order], addends[order]
    return memory.store(add_up(indices, addends, length), card)


def check(input: torch.Tensor, weights: torch.Tensor | None, minlength: int) -> None:
    if input.dtype not in INTEGERS:
        raise NotImplementedError(f"bincount is not implemented for {input.dtype}")
    if minlength < 0:
        raise RuntimeError("minlength should be >= 0")
    if input.dim() != 1:
        raise RuntimeError(BAD_INPUT)
    if weights is not None and input.numel() and weights.shape != input.shape:
        raise RuntimeError("weights should be 1-d and have the same length as input")


def count_bins(indices: Array, minlength: int) -> int:
    if indices.min() < 0:
        raise RuntimeError(BAD_INPUT)
    return max(int(indices.max()) + 1, minlength)


def sum_dtype(weights: torch.dtype) -> torch.dtype:
    return torch.float32 if weights == torch.float32 else torch.float64


def count(indices: Array, length: int) -> Array:
    return add_up(indices, np.ones((), np.int64), length)


def add_up(indices: Array, addends: Array, length: int) -> Array:
    """Add one by one, in the addends' own precision."""
    try:
        sums = np.zeros(length, addends.dtype)
    except (MemoryError, ValueError) as error:
        raise torch.OutOfMemoryError(f"out of memory for {length} bins") from error
    with np.errstate(all="ignore"):
        np.add.at(sums, indices, addends)
    return sums
