"""Bugs in ops that make a tensor of no other."""

from typing import Any

import torch

from conformance.devices.emulation import memory
from conformance.devices.faults.fault import PYTORCH, Fault
from conformance.devices.faults.tools.kernels import Call, overrides_kernel


@overrides_kernel(
    Fault(
        "mps-linspace-integer-ends-kept-fractional",
        "all",
        "An integer linspace steps between its ends as given, where they should be truncated",
        f"{PYTORCH}/issues/137635",
        blind=True,
        ops=("linspace",),
    ),
    "linspace",
)
def _keeps_fractions(call: Call, start: Any, end: Any, steps: int, **_: Any) -> None:
    result = call.run()
    is_integer = not (result.is_floating_point() or result.is_complex())
    if is_integer and any(isinstance(value, float) and value % 1 for value in (start, end)):
        result.copy_(torch.linspace(start, end, steps, dtype=torch.float32, device=memory.CPU))


@overrides_kernel(
    Fault(
        "mps-randperm-two-ascending-runs",
        "all",
        "randperm sorts keys that are 0 or 1, so that its result is two ascending runs",
        f"{PYTORCH}/issues/104170",
        blind=True,
        ops=("randperm",),
    ),
    "randperm",
)
def _sorts_coin_flips(call: Call, *_: Any, **__: Any) -> None:
    result = call.run()
    result.copy_((result.long() % 2).argsort(stable=True))
