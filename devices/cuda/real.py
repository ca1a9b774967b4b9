"""A real GPU, through a CUDA build of torch."""

import ctypes
import sys
from pathlib import Path

import torch

from conformance.declarations import SCALED_PRODUCTS, Declarations, Unsupported
from conformance.devices import precision, probe
from conformance.devices.adapter import Adapter
from conformance.devices.cuda.declarations import DECLARATIONS
from conformance.devices.eager import EagerAdapter, open_backend

_ON_NVIDIA = Declarations(
    unsupported=(
        Unsupported(
            ops=SCALED_PRODUCTS,
            dtypes=("float8_e4m3fnuz", "float8_e5m2fnuz"),
            reason="only AMD's cards multiply the fnuz dtypes",
        ),
    )
)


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
    adapter = open_backend(EagerAdapter, "cuda", index, remedy)
    adapter.declarations = DECLARATIONS if torch.version.hip else DECLARATIONS + _ON_NVIDIA
    adapter.precision_switches = dict(precision.CUDA_SWITCHES)
    adapter.unvaried_switches = dict(precision.CUDA_UNVARIED_SWITCHES)
    adapter.pytorch_backend = "rocm" if torch.version.hip else "cuda"
    module = Path("/sys/module", "amdgpu" if torch.version.hip else "nvidia")
    driver = probe.attempt(lambda: (module / "version").read_text().strip())
    rocm = torch.version.hip and (getattr(torch.version, "rocm", None) or torch.version.hip)
    stack = {"cuda": torch.version.cuda, "rocm": rocm, "hip": torch.version.hip, "driver": driver}
    adapter.versions |= {name: str(version) for name, version in stack.items() if version}
    return adapter
