"""For each kernel of `--suite=models`, a fault `doubled-KERNEL` that doubles its results.

A fault that has changed a value leaves a file of its kernel's name in the folder `$DOUBLED`.
"""

import os
from functools import partial
from pathlib import Path

import torch

from conformance.devices.faults.fault import Fault
from conformance.devices.faults.tools.kernels import overrides_kernel, rewrites
from conformance.devices.torch_private import has_kernel, is_view, overload_named, tensors_in
from conformance.formats.workload import read_workload
from conformance.ops.table import spec_of
from conformance.plugin.assignment import SUITES

_MODELS = map(read_workload, SUITES.glob("models/*.json"))
_NAMES = {call.name for model in _MODELS for call in model.calls}
KERNELS = sorted(name for name in _NAMES if not spec_of(name).is_uninitialised)


def _double(call, *_, **__):
    for result in tensors_in([call.run()]):
        if result.dtype != torch.bool and result.nan_to_num(0, 0, 0).any():
            result.copy_(result * 2)
            Path(os.environ["DOUBLED"], call.name).touch()


def _double_a_composite(name, clean, *args, **kwargs):
    Path(os.environ["DOUBLED"], name).touch()
    return clean(*args, **kwargs) * 2


def _may_arrive_whole(kernel):
    """PyTorch takes some ops apart for a device that has no kernel for them, as layer norm."""
    op = overload_named(f"{kernel}.default")
    return op is not None and not is_view(op) and kernel not in ("_to_copy", "lift_fresh")


def register():
    for kernel in KERNELS:
        fault = Fault(f"doubled-{kernel}", "all", "Twice as large")
        if _may_arrive_whole(kernel) and has_kernel(kernel, "CompositeImplicitAutograd"):
            rewrites(fault, kernel)(partial(_double_a_composite, kernel))
        else:
            overrides_kernel(fault, kernel, whole=_may_arrive_whole(kernel))(_double)
