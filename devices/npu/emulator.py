"""An emulated Ascend NPU: the torch device `npu`, with two cards."""

from collections.abc import Sequence

from conformance.devices.adapter import Adapter
from conformance.devices.emulation import adapter, runtime
from conformance.devices.emulation.chips import Chip
from conformance.devices.npu.declarations import DECLARATIONS

CHIP = Chip(name="npu", type="npu", model="emulated Ascend NPU", declarations=DECLARATIONS)


def install(faults: Sequence[str] = ()) -> None:
    """Register the device with torch. CONFORMANCE_FAULTS, when set, replaces `faults`."""
    adapter.install_for_repro(CHIP, faults)


def check_available() -> None:
    runtime.check_installable(CHIP)


def open_emulated(index: int, faults: Sequence[str]) -> Adapter:
    return adapter.open_emulated(CHIP, index, faults)
