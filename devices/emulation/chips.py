"""What sets one emulated chip apart from another, and which of them this process has."""

import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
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
    # It takes a tensor of any dtype, and only a kernel refuses it, with a plain `RuntimeError`.
    holds_any_dtype: bool = False
    # The dtypes that PyTorch has no kernel for on such a chip, by ATen op. Nothing declares these.
    missing_kernels: Mapping[str, Collection[torch.dtype]] = field(default_factory=dict)
    # Attention and batch norm go to CUDA's fused ops, where their arguments allow it.
    dispatches_as_cuda: bool = False
    pytorch_backend: str = ""  # As `Adapter` has it.

    def deviates(self, name: DeviationName) -> bool:
        return any(deviation.name == name for deviation in self.declarations.deviations)

    @cache  # noqa: B019  (A chip lives as long as its process.)
    def require(self, op: str, *dtypes: torch.dtype) -> None:
        """Refuse what the chip has no kernel for."""
        if strange := [dtype for dtype in dtypes if dtype not in NAMES]:
            raise NotImplementedError(f"{self.type} has no {strange[0]}")
        names = {NAMES[dtype] for dtype in dtypes}
        for gap in self.declarations.unsupported:
            if gap.covers(op, names):
                listed = ", ".join(sorted(names))
                error = RuntimeError if self.holds_any_dtype else NotImplementedError
                raise error(f"{op} on {listed} is not supported: {gap.reason}")
        if dtypes and dtypes[0] in self.missing_kernels.get(op, ()):
            raise NotImplementedError(f"{op} has no {self.name} kernel for {NAMES[dtypes[0]]}")

    def require_storage(self, dtype: torch.dtype) -> None:
        """Refuse a dtype that the chip cannot even hold."""
        if not (self.holds_any_dtype and dtype in NAMES):
            self.require("to", dtype)

    def require_copy(self, source: torch.Tensor, dtype: torch.dtype, *, to_host: bool) -> None:
        """A transfer moves bytes. A cast, or a copy from card to card, takes a kernel."""
        if source.dtype == dtype and source.is_cpu != to_host:
            self.require_storage(dtype)
        else:
            self.require("to", source.dtype, dtype)

    def require_determinism(self, what: str) -> None:
        """Refuse an op that adds floats, if their order is free and must not be."""
        if self.adds_atomically and torch.are_deterministic_algorithms_enabled():
            message = f"{what} does not have a deterministic implementation on {self.type}"
            if not torch.is_deterministic_algorithms_warn_only_enabled():
                raise RuntimeError(message)
            warnings.warn(message, stacklevel=2)


installed: Chip  # Set by `runtime.install`.
