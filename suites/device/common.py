"""What the files of this suite share."""

import pytest
import torch

from conformance.api import Device

# Where a tensor is asked to be. A second card matters most when it is not the current one.
each_card = pytest.mark.parametrize("card", ["current", "other"])


def card_of(device: Device, card: str) -> str:
    device.require("eager")
    return device.card if card == "current" else device.other_card


def sample(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Small, distinct values that every dtype holds, so that a misplaced one shows."""
    count = torch.Size(shape).numel()
    values = (torch.arange(count) % 120 + 1).reshape(shape)
    if dtype == torch.bool:
        return values % 3 == 1
    return (values - 2j * values).to(dtype) if dtype.is_complex else values.to(dtype)
