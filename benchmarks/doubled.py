"""For each kernel of `--suite=models`, a fault `doubled-KERNEL` that doubles its results.

A fault that has changed a value leaves a file of its kernel's name in the folder `$DOUBLED`.
"""

import os
from pathlib import Path

import torch

from conformance.devices.faults.fault import Fault
from conformance.devices.faults.tools.kernels import overrides_kernel
from conformance.devices.torch_private import tensors_in
from conformance.formats.workload import read_workload
from conformance.plugin.assignment import SUITES

_MODELS = map(read_workload, SUITES.glob("models/*.json"))
KERNELS = sorted({call.name for model in _MODELS for call in model.calls})


def _double(call, *_, **__):
    for result in tensors_in([call.run()]):
        if result.dtype != torch.bool and result.nan_to_num(0, 0, 0).any():
            result.copy_(result * 2)
            Path(os.environ["DOUBLED"], call.name).touch()


def register():
    for kernel in KERNELS:
        overrides_kernel(Fault(f"doubled-{kernel}", "all", "Twice as large"), kernel)(_double)
