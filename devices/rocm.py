"""AMD's GPUs, which a ROCm build of torch calls `cuda`. There is no emulator."""

import torch

from conformance.devices.adapter import Adapter
from conformance.devices.cuda import real


def find_stack() -> tuple[bool, str]:
    return real.find_stack() if torch.version.hip else (False, "this torch is built without ROCm")


def open_real(index: int) -> Adapter:
    adapter = real.open_real(index)
    adapter.name = "rocm"
    return adapter
