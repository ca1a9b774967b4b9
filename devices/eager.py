"""The adapter for any backend whose tensors live on the device."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch

from conformance.devices import execution, probe, torch_private
from conformance.devices.adapter import Adapter, Watch
from conformance.errors import SetupError, in_brief


@dataclass(kw_only=True)
class EagerAdapter(Adapter):
    # Its tensors are a subclass that takes ops before the dispatcher's table is consulted.
    wraps_tensors: bool = False

    def select_card(self) -> None:
        """Make the card under test current, here and in repro scripts."""
        if hasattr(self.module, "set_device") and (self.cards > 1 or self.index):
            self.module.set_device(self.index)
            line = f"torch.{self.type}.set_device({self.index})"
            self.setup_source = f"{self.setup_source}\n{line}".strip()

    def free_memory(self) -> int | None:
        if self.emulated or self.type == "cpu":
            return probe.free_host_memory()
        free: int | None = probe.attempt(lambda: int(self.module.mem_get_info(self.index)[0]))
        return free

    @contextmanager
    def watch(self, aten_op: str) -> Iterator[Watch]:
        if self.type == "cpu":
            yield Watch("native")
        elif self.type in ("lazy", "xla"):
            is_lazy = self.type == "lazy"
            metrics = torch_private.lazy_metrics() if is_lazy else _xla_metrics()
            with execution.by_counters(aten_op, metrics, self.type) as watch:
                yield watch
        elif self.wraps_tensors:
            yield Watch()
        else:
            yield Watch(execution.from_kernel_table(aten_op, self.type))


def _xla_metrics() -> object:
    return importlib.import_module("torch_xla.debug.metrics")


Eager = TypeVar("Eager", bound=EagerAdapter)


def open_backend(
    kind: type[Eager],
    device_type: str,
    index: int,
    remedy: str = "Load its backend with --device-import=MODULE[:FUNC].",
) -> Eager:
    """Open a real backend, with all that probing can learn about it."""
    cards = probe.count_cards(device_type)
    probe.require_card(device_type, index, cards)
    adapter = kind(name=device_type, type=device_type, index=index, cards=cards)
    try:
        adapter.select_card()
        sample = torch.tensor([1.0]).to(adapter.card(index))
    except Exception as error:
        raise SetupError(
            f"cannot put a tensor on {adapter.card(index)} ({in_brief(error)}). {remedy}"
        ) from error
    adapter.wraps_tensors = type(sample) is not torch.Tensor
    adapter.features = probe.features(device_type, adapter.card(index))
    adapter.chip = str(probe.attempt(lambda: adapter.module.get_device_name(index)) or "")
    package = f"torch_{device_type}"
    adapter.versions = probe.versions(*([package] if package in sys.modules else []))
    return adapter
