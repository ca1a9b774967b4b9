"""Opens an emulated chip, for a test run or for a repro script."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import get_args

from conformance.devices import faults as known_faults
from conformance.devices import probe
from conformance.devices.adapter import GRAPH_FEATURES, Adapter, Feature, Watch
from conformance.devices.eager import EagerAdapter
from conformance.devices.emulation import cards, fallback, runtime
from conformance.devices.emulation.chips import Chip

FEATURES = (
    frozenset[Feature](get_args(Feature))
    - GRAPH_FEATURES
    - {"compiles", "generators", "pinned_memory"}
)


class EmulatedAdapter(EagerAdapter):
    @contextmanager
    def watch(self, aten_op: str) -> Iterator[Watch]:
        watch, before = Watch(), fallback.calls
        yield watch
        watch.execution = "native" if fallback.calls == before else "fallback"


def install(chip: Chip, faults: Sequence[str]) -> None:
    """Install a chip with exactly these faults, and no others."""
    chosen = known_faults.choose(faults, chip.name)
    runtime.install(chip)
    known_faults.switch_on(chosen)


def install_for_repro(chip: Chip, faults: Sequence[str]) -> None:
    """Like `install`, but CONFORMANCE_FAULTS, when set, replaces the faults."""
    install(chip, faults_for_repro(faults))


def faults_for_repro(faults: Sequence[str]) -> list[str]:
    listed = os.environ.get("CONFORMANCE_FAULTS", ",".join(faults))
    return [name.strip() for name in listed.split(",") if name.strip()]


def open_emulated(chip: Chip, index: int, faults: Sequence[str]) -> Adapter:
    probe.require_card(chip.name, index, cards.COUNT)
    install(chip, faults)
    adapter = EmulatedAdapter(
        name=chip.name,
        type=chip.type,
        index=index,
        cards=cards.COUNT,
        emulated=True,
        chip=chip.model,
        versions=probe.versions("numpy"),
        features=FEATURES,
        declarations=chip.declarations,
        pytorch_backend=chip.pytorch_backend,
        faults=tuple(faults),
        setup_source=(
            f"from conformance.devices.{chip.name} import emulator\n"
            f"emulator.install(faults={list(faults)!r})"
        ),
    )
    adapter.select_card()
    return adapter
