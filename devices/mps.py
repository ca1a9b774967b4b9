"""Apple's GPUs, through torch's own `mps` backend. There is no emulator."""

import platform

import torch

from conformance.declarations import Autocast, CastPolicy, Declarations, Deviation, Unsupported
from conformance.devices import probe, torch_private
from conformance.devices.adapter import Adapter
from conformance.devices.eager import EagerAdapter, open_backend

DECLARATIONS = Declarations(
    # PyTorch says so in its own error for any such tensor.
    unsupported=(Unsupported(dtypes=("float64", "complex128"), reason="Metal has no float64"),),
    deviations=(
        Deviation(
            name="flushes-subnormals",
            reason="Apple's GPUs flush them in float32 and bfloat16 (PyTorch's issue 125051)",
        ),
    ),
)


def declared_autocast() -> Declarations:
    """PyTorch gives MPS shorter cast lists than CUDA. This reads them from the installed torch."""
    reason = "PyTorch's cast lists for MPS leave it out"
    listed = set(torch_private.overloads_with_a_kernel("AutocastMPS"))
    lacking: dict[CastPolicy, set[str]] = {"none": set(), "by-parts": set()}
    for op in set(torch_private.overloads_with_a_kernel("AutocastCUDA")) - listed:
        is_composite = torch_private.composite_kernel(op, "mps") is not None
        lacking["by-parts" if is_composite else "none"].add(torch_private.name_of(op))
    found = [
        Autocast(ops=tuple(sorted(ops)), policy=policy, reason=reason)
        for policy, ops in lacking.items()
        if ops
    ]
    wide = Autocast(
        ops=("conv_transpose3d",), policy="float32", reason="so PyTorch lists it for MPS"
    )
    return Declarations(autocast=(*found, wide))


def find_stack() -> tuple[bool, str]:
    if torch.backends.mps.is_built():
        return True, "torch is built for MPS"
    return False, "this torch is built without MPS"


def open_real(index: int) -> Adapter:
    adapter = open_backend(EagerAdapter, "mps", index, "Check that this macOS is new enough.")
    adapter.declarations, adapter.pytorch_backend = DECLARATIONS + declared_autocast(), "mps"
    adapter.chip = adapter.chip or str(probe.attempt(lambda: torch.backends.mps.get_name()) or "")
    if macos := platform.mac_ver()[0]:
        adapter.versions["macos"] = macos
    return adapter
