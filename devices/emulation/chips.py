"""What sets one emulated chip apart from another, and which of them this process has."""

import warnings
from dataclasses import dataclass
from functools import cache

import torch

from conformance.declarations import Declarations, DeviationName
from conformance.devices.emulation.dtypes import NAMES


@dataclass(frozen=True, kw_only=True, eq=False)
class Chip:
    name: str  # As `--device` takes it.
    type: str  # Its torch device type.
    model: str
    declarations: Declarations
    saturates_casts: bool = False  # A float that does not fit an integer type is clamped.
    adds_atomically: bool = False  # Float sums have no fixed order.

    def deviates(self, name: DeviationName) -> bool:
        return any(deviation.name == name for deviation in self.declarations.deviations)

    @cache  # noqa: B019  (A chip lives as long as its process.)
    def require(self, op: str, *dtypes: torch.dtype) -> None:
        """Refuse what the declarations say that the chip refuses."""
        if strange := [dtype for dtype in dtypes if dtype not in NAMES]:
            raise NotImplementedError(f"{self.type} has no {strange[0]}")
        names = {NAMES[dtype] for dtype in dtypes}
        for gap in self.declarations.unsupported:
            if gap.covers(op, names):
                listed = ", ".join(sorted(names))
                raise NotImplementedError(f"{op} on {listed} is not supported: {gap.reason}")

    def require_determinism(self, what: str) -> None:
        """Refuse an op that adds floats, if their order is free and must not be."""
        if self.adds_atomically and torch.are_deterministic_algorithms_enabled():
            message = f"{what} does not have a deterministic implementation on {self.type}"
            if not torch.is_deterministic_algorithms_warn_only_enabled():
                raise RuntimeError(message)
            warnings.warn(message, stacklevel=2)


installed: Chip  # Set by `runtime.install`.
