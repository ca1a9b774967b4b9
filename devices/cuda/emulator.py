"""An emulated CUDA GPU: the torch device `cuda_emu`, with two cards."""

from collections.abc import Sequence
from functools import partial

import torch

from conformance.devices import precision
from conformance.devices.adapter import Adapter
from conformance.devices.cuda.declarations import DECLARATIONS
from conformance.devices.emulation import adapter, runtime
from conformance.devices.emulation.chips import Chip
from conformance.devices.emulation.dtypes import FLOATS, INTEGERS

_HALVES = (torch.float16, torch.bfloat16)
_MISSING_KERNELS = {  # The CPU has these.
    **dict.fromkeys(
        ("addbmm", "addmm", "addmv", "baddbmm", "bmm", "dot", "mm", "mv", "vdot"), INTEGERS
    ),
    **dict.fromkeys(("convolution", "avg_pool2d", "avg_pool3d"), INTEGERS),
    **dict.fromkeys(("max_pool2d_with_indices", "max_pool3d_with_indices"), INTEGERS),
    **dict.fromkeys(
        ("upsample_bicubic2d", "upsample_bilinear2d", "_upsample_bilinear2d_aa"), INTEGERS
    ),
    **dict.fromkeys(("angle", "igamma", "igammac"), _HALVES),
    **dict.fromkeys(
        ("histogram", "_histogramdd_bin_edges", "_histogramdd_from_bin_tensors"), FLOATS
    ),
}

CHIP = Chip(
    name="cuda",
    type="cuda_emu",  # Torch does not let a custom backend take the name "cuda".
    model="emulated CUDA GPU",
    declarations=DECLARATIONS,
    saturates_casts=True,
    adds_atomically=True,
    dispatches_as_cuda=True,
    missing_kernels=_MISSING_KERNELS,
    pytorch_backend="cuda",
)

check_available = partial(runtime.check_installable, CHIP)


def open_emulated(index: int, faults: Sequence[str]) -> Adapter:
    opened = adapter.open_emulated(CHIP, index, faults)
    opened.precision_switches = dict(precision.CUDA_SWITCHES)
    opened.unvaried_switches = dict(precision.CUDA_UNVARIED_SWITCHES)
    return opened


def install(faults: Sequence[str] = ()) -> None:
    """Register the device with torch. CONFORMANCE_FAULTS, when set, replaces `faults`."""
    adapter.install_for_repro(CHIP, faults)
