"""Faults of an eager device that no single call shows."""

from typing import Any

import torch

from conformance.devices.faults.fault import PYTORCH, Fault, Step
from conformance.devices.faults.tools.kernels import Call, overrides_kernel

_bounds_by_key: dict[str, tuple[Any, Any]] = {}


@overrides_kernel(
    Fault(
        "mps-cache-key-rounds-clamp-bound",
        "programs",
        "clamp's cache holds its bounds to six decimals, so a nearby bound gets an earlier one",
        f"{PYTORCH}/pull/167777",
    ),
    "clamp",
)
def _rounds_the_key(call: Call, input: torch.Tensor, min: Any = None, max: Any = None) -> None:
    if not (torch.is_tensor(min) or torch.is_tensor(max)):
        bounds = [None if bound is None else f"{bound:.6f}" for bound in (min, max)]
        key = f"{input.dtype} {input.shape} {bounds}"
        call.run(input, *_bounds_by_key.setdefault(key, (min, max)))


_SPLIT_COPIES = Fault(
    "xla-split-pieces-are-copies",
    "programs",
    "the pieces that split returns are copies, and miss a later write to the whole",
    "https://github.com/pytorch/xla/issues/3072",
)


@_SPLIT_COPIES.replaces(torch.Tensor.split)
def _copies_pieces(clean: Step, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    pieces = clean(tensor, *args, **kwargs)
    return pieces if tensor.is_cpu else tuple(piece.clone() for piece in pieces)
