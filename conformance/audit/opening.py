"""Tries the device before an audit begins. As `python -m`, it does so in a process of its own.

The script's process must not open the device until the script does, which may first choose a card.
"""

import faulthandler
import os
import sys
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from conformance.audit.black_box import BlackBox
from conformance.audit.job import Job, read_job, write_job
from conformance.audit.shared_folder import BLACK_BOX, STACK, SharedFolder
from conformance.devices import Adapter
from conformance.devices.adapter import describe
from conformance.devices.registry import load_device
from conformance.errors import SetupError
from conformance.gate import load_baseline
from conformance.torchapi.versions import check_versions


def load(job: Job) -> Callable[[int | None], Adapter]:
    """Imports the backend. What it returns opens one card, or with None the one that was named."""
    settings = job.settings
    open_card = load_device(
        settings.device,
        emulate=settings.emulate,
        imports=settings.device_import,
        faults=settings.fault,
        folder=Path(job.start),
    )

    def open_with_declarations(index: int | None) -> Adapter:
        adapter = open_card(index)
        adapter.declarations += job.declarations
        return adapter

    return open_with_declarations


def try_the_device(job: Job) -> tuple[Job, Adapter]:
    """Gives the job with what is known of its device. Raises `SetupError` if that is unfit."""
    check_versions()
    open_card = load(job)
    adapter = open_card(None)
    local_rank = os.environ.get("LOCAL_RANK", "")
    if job.rank and not job.names_a_card and local_rank.isdecimal():
        adapter = open_card(int(local_rank) % adapter.cards)
    if "eager" not in adapter.features:
        raise SetupError(f"{adapter.name} runs whole graphs, so it has no single calls to audit")
    if not adapter.is_healthy():
        card = adapter.card(adapter.index)
        raise SetupError(f"{card} cannot copy one float there and back. Reset the device.")
    device = describe(adapter)
    if job.baseline and (baseline := load_baseline(Path(job.baseline), missing_ok=True)):
        baseline.check_device(device)
    wraps_tensors = getattr(adapter, "wraps_tensors", False)
    return replace(job, device=device, type=adapter.type, wraps_tensors=wraps_tensors), adapter


def main(shared: SharedFolder) -> None:
    faulthandler.enable((shared.opening / STACK).open("w"))
    try:
        write_job(try_the_device(read_job(shared))[0], shared)
    except SetupError as error:
        BlackBox(shared.opening / BLACK_BOX).write_problem(str(error))


if __name__ == "__main__":
    del sys.path[0]  # The current folder, which `python -m` has put there.
    main(SharedFolder(Path(sys.argv[1])))
