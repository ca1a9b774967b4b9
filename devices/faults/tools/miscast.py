"""A short way to write a fault that spoils the values of some casts."""

from collections.abc import Callable, Collection

import numpy as np
import torch

from conformance.devices.emulation import copies, memory
from conformance.devices.emulation.dtypes import Array
from conformance.devices.faults.fault import Fault, Step

Spoil = Callable[[Array], Array]


def miscasts(
    fault: Fault, sources: Collection[torch.dtype], targets: Collection[torch.dtype]
) -> Callable[[Spoil], Spoil]:
    """Make casts on the device, between these dtypes, put their values through a function."""

    def register(spoil: Spoil) -> Spoil:
        @fault.replaces(copies.transfer)
        def transfer(clean: Step, source: torch.Tensor, target: torch.Tensor, *rest: bool) -> None:
            on_device = not (source.is_cpu or target.is_cpu)
            if on_device and source.dtype in sources and target.dtype in targets:
                with np.errstate(all="ignore"):
                    spoilt = np.asarray(spoil(memory.read(source)))
                source = memory.store(spoilt, source.device.index)
            clean(source, target, *rest)

        return spoil

    return register
