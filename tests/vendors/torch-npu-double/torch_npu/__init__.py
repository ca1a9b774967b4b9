"""Loads as torch_npu does, from `import torch`. NPU_DOUBLE says what machine it finds."""

import os
from types import ModuleType, SimpleNamespace

import torch

from conformance.devices.npu import emulator

__version__ = "2.13.0"
_MACHINE = os.environ["NPU_DOUBLE"]

if _MACHINE == "no toolkit":
    raise ImportError("libhccl.so: cannot open shared object file")

emulator.install()  # For its kernels. The harness sees only the module below.
npu = ModuleType("torch_npu.npu")
vars(npu).update({name: v for name, v in vars(torch.npu).items() if not name.startswith("__")})
npu.device_count = lambda: 0 if _MACHINE == "no card" else 2
npu.get_device_name = lambda device_name=None: _MACHINE
npu.is_support_inf_nan = npu.is_bf16_supported = lambda: _MACHINE != "Ascend910A"
torch.npu = npu
utils = SimpleNamespace(get_cann_version={"CANN": "8.2.RC1", "DRIVER": "25.0.1"}.get)


def _autoload():
    """Importing the package has done it all."""
