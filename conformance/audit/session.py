"""Runs an audit in the process that runs the script."""

import os
from contextlib import ExitStack
from pathlib import Path

import torch

from conformance.audit.auditor import Auditor
from conformance.audit.black_box import BlackBox
from conformance.audit.interception import intercepting
from conformance.audit.job import Job
from conformance.audit.progress import Progress
from conformance.audit.unseen import Unseen
from conformance.devices import Adapter, open_device, torch_private
from conformance.devices.adapter import describe
from conformance.errors import SetupError
from conformance.formats.results import Results, describe_latest_call
from conformance.gate import load_baseline
from conformance.torchapi.versions import check_versions


class Session:
    """It audits from when it is made until `finish`. Raises `SetupError` if it cannot start."""

    def __init__(self, job: Job, box: BlackBox, *, is_a_block: bool = False) -> None:
        check_versions()
        adapter = _open(job)
        device = describe(adapter)
        if job.baseline and (baseline := load_baseline(Path(job.baseline), missing_ok=True)):
            baseline.check_device(device)
        self._box = box
        folder = Path(job.folder)
        self._progress = Progress(folder, device, job.run, box, saves_inputs=job.save_inputs)
        auditor = Auditor(
            adapter,
            self._progress,
            box,
            every_call=job.every_call,
            seed=job.run.seed,
        )
        wraps_tensors = getattr(adapter, "wraps_tensors", False)
        self._stack, unseen = ExitStack(), Unseen(self._progress)
        self._stack.enter_context(unseen.child_processes())
        if adapter.type != "cpu":  # There, a loader's work is no part of the model.
            self._stack.enter_context(unseen.data_loaders(adapter.type))
        if is_a_block:  # Before a script starts, the only threads are the backend's own.
            self._stack.enter_context(unseen.earlier_threads())
        self._stack.enter_context(unseen.compiled_code())
        self._stack.enter_context(torch.compiler.set_stance("force_eager"))
        self._stack.enter_context(
            torch_private.wrapping_own_composites(adapter.type, auditor.on_call)
        )
        self._stack.enter_context(auditor.locator.following_modules())
        self._stack.enter_context(
            intercepting(auditor.on_call, {adapter.type}, wraps_tensors=wraps_tensors)
        )

    def finish(self, ending: BaseException | None) -> Results:
        """`ending` is what the script raised, if anything."""
        self._stack.close()
        incomplete = _why_incomplete(ending)
        if incomplete and (latest := self._box.read()):
            incomplete += f". {describe_latest_call(latest.failure, latest.where)}"
        self._progress.save(incomplete)
        return self._progress.results(incomplete)


def _open(job: Job) -> Adapter:
    settings = job.settings

    def open_card(spec: str) -> Adapter:
        imports, faults = settings.device_import, settings.fault
        return open_device(spec, emulate=settings.emulate, imports=imports, faults=faults)

    adapter = open_card(settings.device)
    local_rank = os.environ.get("LOCAL_RANK", "")
    if job.rank and ":" not in settings.device and local_rank.isdecimal():
        adapter = open_card(f"{settings.device}:{int(local_rank) % adapter.cards}")
    if "eager" not in adapter.features:
        raise SetupError(f"{adapter.name} runs whole graphs, so it has no single calls to audit")
    adapter.declarations += job.declarations
    if not adapter.is_healthy():
        card = adapter.card(adapter.index)
        raise SetupError(f"{card} cannot copy one float there and back. Reset the device.")
    return adapter


def _why_incomplete(ending: BaseException | None) -> str:
    """The text of an exception may quote the script's data, so only the terminal shows it."""
    if isinstance(ending, SystemExit):
        if isinstance(ending.code, int | None):
            return f"the script exited with {ending.code}" if ending.code else ""
        return "the script exited with a message"
    if isinstance(ending, KeyboardInterrupt):
        return "interrupted"
    return "" if ending is None else f"the script raised {type(ending).__name__}"
