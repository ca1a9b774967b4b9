"""Importing this package registers `torch.ops.acme.histogram`."""

import numpy as np
import torch

__version__ = "1.0.0"


@torch.library.custom_op("acme::histogram", mutates_args=())
def histogram(x: torch.Tensor, bins: int) -> torch.Tensor:
    """How often each of 0 to `bins` - 1 occurs in `x`, as int32. Other values are dropped."""
    if x.dtype not in (torch.int16, torch.int32, torch.int64) or bins <= 0:
        raise RuntimeError("histogram takes int16, int32 or int64, and at least one bin")
    values = x.numpy().reshape(-1).astype(np.int64)
    counters = np.zeros(bins, np.uint16)  # Too narrow. This is the bug in the baseline.
    np.add.at(counters, values[(values >= 0) & (values < bins)], 1)
    return torch.from_numpy(counters.astype(np.int32))
