"""For each kernel of `--suite=models`, a fault `doubled-KERNEL` that doubles its results.

A fault that has changed a value leaves a file of its kernel's name in the folder `$DOUBLED`.
"""

import os
from pathlib import Path

import torch

from conformance.devices.faults.fault import Fault
from conformance.devices.faults.tools.kernels import overrides_kernel
from conformance.devices.torch_private import has_kernel, is_view, overload_named, tensors_in
from conformance.formats.workload import read_workload
from conformance.plugin.assignment import SUITES

_MODELS = map(read_workload, SUITES.glob("models/*.json"))
KERNELS = sorted({call.name for model in _MODELS for call in model.calls})


def _double(call, *_, **__):
    for result in tensors_in([call.run()]):
        if result.dtype != torch.bool and result.nan_to_num(0, 0, 0).any():
            result.copy_(result * 2)
            Path(os.environ["DOUBLED"], call.name).touch()


def _may_arrive_whole(kernel):
    """PyTorch takes some ops apart for a device that has no kernel for them, as layer norm."""
    op = overload_named(f"{kernel}.default")
    is_a_kernel = op is not None and not is_view(op) and kernel not in ("_to_copy", "lift_fresh")
    return is_a_kernel and not has_kernel(kernel, "CompositeImplicitAutograd")


def register():
    for kernel in KERNELS:
        fault = Fault(f"doubled-{kernel}", "all", "Twice as large")
        overrides_kernel(fault, kernel, whole=_may_arrive_whole(kernel))(_double)
