"""An emulated Ascend NPU: the torch device `npu`, with two cards."""

from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from conformance.declarations import SCALED_PRODUCTS
from conformance.devices.emulation import adapter, runtime
from conformance.devices.emulation.chips import Chip
from conformance.devices.npu.declarations import DECLARATIONS

# The emulator runs the scaled products all the same, so that they can be tried with no card.
_UNSUPPORTED = tuple(
    gap if gap.ops else replace(gap, except_ops=SCALED_PRODUCTS) for gap in DECLARATIONS.unsupported
)

CHIP = Chip(
    name="npu",
    type="npu",
    model="emulated Ascend NPU",
    declarations=replace(DECLARATIONS, unsupported=_UNSUPPORTED),
    holds_any_dtype=True,
)

check_available = partial(runtime.check_installable, CHIP)
open_emulated = partial(adapter.open_emulated, CHIP)


def install(faults: Sequence[str] = ()) -> None:
    """Register the device with torch. CONFORMANCE_FAULTS, when set, replaces `faults`."""
    adapter.install_for_repro(CHIP, faults)
