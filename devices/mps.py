"""Apple's GPUs, through torch's own `mps` backend. There is no emulator."""

import platform

import torch

from conformance.declarations import Declarations, Unsupported
from conformance.devices import probe
from conformance.devices.adapter import Adapter
from conformance.devices.eager import EagerAdapter, open_backend

# PyTorch says so in its own error for any such tensor.
DECLARATIONS = Declarations(
    unsupported=(Unsupported(dtypes=("float64", "complex128"), reason="Metal has no float64"),)
)


def find_stack() -> tuple[bool, str]:
    if torch.backends.mps.is_built():
        return True, "torch is built for MPS"
    return False, "this torch is built without MPS"


def open_real(index: int) -> Adapter:
    adapter = open_backend(EagerAdapter, "mps", index, "Check that this macOS is new enough.")
    adapter.declarations, adapter.pytorch_backend = DECLARATIONS, "mps"
    adapter.chip = adapter.chip or str(probe.attempt(lambda: torch.backends.mps.get_name()) or "")
    if macos := platform.mac_ver()[0]:
        adapter.versions["macos"] = macos
    return adapter
