"""A real GPU, through a CUDA build of torch."""

import ctypes
import sys
from pathlib import Path
from typing import Any

import torch

from conformance.devices import probe
from conformance.devices.adapter import Adapter
from conformance.devices.cuda.declarations import DECLARATIONS
from conformance.devices.eager import EagerAdapter, open_backend


class CudaAdapter(EagerAdapter):
    def operand_bits(self) -> dict[str, int]:
        """TF32 is on by default for convolutions, and off for matrix products."""
        backends: Any = torch.backends
        switches = {"matmul": backends.cuda.matmul, "convolution": backends.cudnn.conv}
        return {kind: 11 for kind, switch in switches.items() if switch.fp32_precision == "tf32"}


def find_stack() -> tuple[bool, str]:
    if torch.version.hip:
        return True, f"torch is built for ROCm {torch.version.hip}"
    if not torch.version.cuda:
        return False, "this torch is built without CUDA"
    # The default wheel on Linux is a CUDA build, so the build alone shows no intent to use a GPU.
    driver = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
    if probe.attempt(lambda: ctypes.CDLL(driver)) is None:
        return False, "there is no NVIDIA driver"
    return True, f"torch is built for CUDA {torch.version.cuda}, and the driver is installed"


def open_real(index: int) -> Adapter:
    remedy = "Check that the driver is new enough for this torch, and that the card is free."
    adapter = open_backend(CudaAdapter, "cuda", index, remedy)
    adapter.declarations = DECLARATIONS
    driver = probe.attempt(lambda: Path("/sys/module/nvidia/version").read_text().strip())
    stack = {"cuda": torch.version.cuda, "hip": torch.version.hip, "driver": driver}
    adapter.versions |= {name: str(version) for name, version in stack.items() if version}
    return adapter
