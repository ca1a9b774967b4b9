"""An emulated CUDA GPU: the torch device `cuda_emu`, with two cards."""

from collections.abc import Sequence
from functools import partial

from conformance.devices.cuda.declarations import DECLARATIONS
from conformance.devices.emulation import adapter, runtime
from conformance.devices.emulation.chips import Chip

CHIP = Chip(
    name="cuda",
    type="cuda_emu",  # Torch does not let a custom backend take the name "cuda".
    model="emulated CUDA GPU",
    declarations=DECLARATIONS,
    saturates_casts=True,
    adds_atomically=True,
)

check_available = partial(runtime.check_installable, CHIP)
open_emulated = partial(adapter.open_emulated, CHIP)


def install(faults: Sequence[str] = ()) -> None:
    """Register the device with torch. CONFORMANCE_FAULTS, when set, replaces `faults`."""
    adapter.install_for_repro(CHIP, faults)
