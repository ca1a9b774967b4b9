"""Stand-ins for the vendors' own software, so that their test files run on an emulator."""

import atexit
from contextlib import ExitStack
from functools import cache
from importlib import import_module

from conformance.devices.standins.layer import Layer


@cache
def layer_for(device: str) -> Layer | None:
    """The stand-ins that go with the emulator of this name."""
    if device not in ("npu", "cuda", "ipu"):
        return None
    layer: Layer = import_module(f"{__name__}.{device}").LAYER
    return layer


def install(device: str) -> None:
    """For a script, whose emulator is installed: switch its stand-ins on until the process ends."""
    if layer := layer_for(device):
        stack = ExitStack()
        stack.enter_context(layer.active())
        atexit.register(stack.close)  # Any later, Python has taken `sys.meta_path` away.
