"""Intel's GPUs, through torch's own `xpu` backend. There is no emulator."""

import torch

from conformance.declarations import Declarations, Unsupported
from conformance.devices import probe
from conformance.devices.adapter import Adapter
from conformance.devices.eager import EagerAdapter, open_backend
from conformance.devices.precision import PrecisionSwitch

NO_FLOAT64 = Declarations(
    unsupported=(
        Unsupported(dtypes=("float64", "complex128"), reason="the card says it has no float64"),
    )
)


def find_stack() -> tuple[bool, str]:
    if torch.version.xpu or torch.xpu.is_available():
        return True, "torch is built for XPU"
    return False, "this torch is built without XPU"


def open_real(index: int) -> Adapter:
    adapter = open_backend(EagerAdapter, "xpu", index, "Check the driver with xpu-smi discovery.")
    adapter.pytorch_backend = "xpu"
    adapter.precision_switches["convolution"] = PrecisionSwitch("backends.mkldnn.allow_tf32")
    properties = probe.attempt(lambda: adapter.module.get_device_properties(index))
    if getattr(properties, "has_fp64", True) is False:
        adapter.declarations = NO_FLOAT64
    stack = {"xpu": torch.version.xpu, "driver": getattr(properties, "driver_version", None)}
    adapter.versions |= {name: str(version) for name, version in stack.items() if version}
    return adapter
