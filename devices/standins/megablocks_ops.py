"""A stand-in for MegaBlocks' compiled extension, whose kernels write to their last argument."""

import numpy as np
import torch

from conformance.devices.emulation import cards, memory
from conformance.devices.emulation.dtypes import Array


def replicate_forward(x: torch.Tensor, bins: torch.Tensor, out: torch.Tensor) -> None:
    """Repeat each column of `x` over its bin. `bins` holds where each bin ends."""
    cards.common("replicate_forward", x, bins, out)
    memory.write(out, np.repeat(memory.read(x), _widths(bins), axis=1))


def replicate_backward(grad: torch.Tensor, bins: torch.Tensor, out: torch.Tensor) -> None:
    """Add up the columns of each bin."""
    cards.common("replicate_backward", grad, bins, out)
    parts = np.split(memory.read(grad), memory.read(bins), axis=1)[:-1]
    memory.write(out, np.stack([part.sum(axis=1, dtype=np.float64) for part in parts], axis=1))


def _widths(bins: torch.Tensor) -> Array:
    return np.diff(memory.read(bins), prepend=0)
