"""Faults that a default used to hide. Load it with --device-import, and name one with --fault."""

import torch

from conformance.devices.faults.fault import Fault
from conformance.devices.faults.tools.kernels import overrides_kernel


@overrides_kernel(Fault("convolution-high", "all", "It is 0.05% high"), "convolution")
def _(call, *args):
    call.run().mul_(1.0005)


@overrides_kernel(Fault("tf32-high", "all", "With TF32 on, it is 5% high"), "convolution")
def _(call, *args):
    if torch.backends.cudnn.allow_tf32:
        call.run().mul_(1.05)


@overrides_kernel(Fault("softmax-inner", "all", "It is wrong off the last dimension"), "_softmax")
def _(call, input, dim, *args):
    if input.ndim > 1 and dim % input.ndim != input.ndim - 1:
        call.run().mul_(1.05)
