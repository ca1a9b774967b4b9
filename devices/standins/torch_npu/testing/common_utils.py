"""Random inputs, and the choice of card and chip."""

import os
from collections.abc import Callable, Sequence
from typing import Any
from unittest import skipUnless

import numpy as np
import torch

from .. import npu_format_cast

_CHIP_FAMILY = "Ascend910B"  # The emulator has its bfloat16, infinities and NaN.


def get_npu_device() -> str:
    return f"npu:{os.environ.get('SET_NPU_DEVICE', 0)}"


def create_common_tensor(
    item: Sequence[Any], minValue: float, maxValue: float, device: str | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The same uniform values on the CPU and on a card. `item` is numpy dtype, format and shape."""
    dtype, npu_format, shape = item[:3]
    values = np.random.uniform(minValue, maxValue, shape).astype(dtype)
    return _on_both(torch.from_numpy(values), npu_format, device)


def _on_both(
    tensor: torch.Tensor, npu_format: int, device: str | None
) -> tuple[torch.Tensor, torch.Tensor]:
    on_card = tensor.to(device or get_npu_device())
    return tensor, on_card if npu_format == -1 else npu_format_cast(on_card, npu_format)


def SupportedDevices(supported_devices: Sequence[str]) -> Callable[[Any], Any]:
    reason = f"needs {' or '.join(supported_devices)}, and the emulator models {_CHIP_FAMILY}"
    return skipUnless(_CHIP_FAMILY in supported_devices, reason)
