"""Gives common kernels of generated programs a fault each, for `culprits.py` to switch on."""

from conformance.devices.faults.fault import Fault
from conformance.devices.faults.tools.kernels import Call, overrides_kernel

KERNELS = (
    *("_softmax", "abs", "add", "addmm", "amax", "bmm", "cat", "clamp", "convolution", "cos"),
    *("cumsum", "div", "exp", "flip", "gather", "gelu", "mean", "mm", "mul", "neg", "relu"),
    *("sigmoid", "sin", "sub", "sum", "tanh", "where"),
)
FAULTS = [Fault(f"planted-{name}", "programs", f"{name} is 25% too large") for name in KERNELS]


def _too_large(call: Call, *_: object, **__: object) -> None:
    if (result := call.run()).is_floating_point():
        result.mul_(1.25)


for name, fault in zip(KERNELS, FAULTS, strict=True):
    overrides_kernel(fault, name)(_too_large)
