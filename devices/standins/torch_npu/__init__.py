"""A stand-in for torch_npu, on the emulated NPU."""

import sys

import torch

from conformance.devices.emulation import device_module as npu

sys.modules[f"{__name__}.npu"] = npu

_FORMATS = {0, 1, 2, 3, 4, 12, 16, 27, 29, 30, 32, 33, 35, 47, *range(50, 55)}


def npu_format_cast(tensor: torch.Tensor, acl_format: int) -> torch.Tensor:
    """A format changes how values are stored and never what they are. The emulator has one."""
    if tensor.device.type != "npu":
        raise RuntimeError(f"npu_format_cast needs a tensor on an NPU, not on {tensor.device}")
    if acl_format not in _FORMATS:
        raise RuntimeError(f"unknown format {acl_format}")
    return tensor
