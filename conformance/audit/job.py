"""Plans an audit, and concludes it. Neither step needs torch."""

import os
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from conformance import __version__
from conformance.audit.shared_folder import SharedFolder
from conformance.declarations import Declarations, load_declarations
from conformance.errors import SetupError
from conformance.files import check_writable, write_atomically
from conformance.formats.results import Case, DeviceInfo, Results, Run
from conformance.formats.settings import Settings, resolve
from conformance.gate import finalize, load_baseline
from conformance.reports import terminal, write_reports


class Job(msgspec.Struct, kw_only=True):
    settings: Settings
    declarations: Declarations
    run: Run
    folder: str  # Absolute, since a script may change its own.
    baseline: str
    every_call: bool
    save_inputs: bool
    start: str  # The folder that it began in.
    # These are known once the device has been tried.
    device: DeviceInfo | None = None
    type: str = ""  # Of its tensors.
    wraps_tensors: bool = False

    @property
    def names_a_card(self) -> bool:
        return ":" in self.settings.device

    @property
    def rank(self) -> int | None:
        return self.run.shard[0] - 1 if self.run.shard else None


def plan(options: Mapping[str, Any], name: str, *, every_call: bool, save_inputs: bool) -> Job:
    """`options` are a run's, by the names of their settings. `name` stands for what is audited."""
    settings = resolve(options, Path.cwd())
    if not settings.device:
        raise SetupError("name the device to audit, as in --device=npu")
    shard = _rank_and_size()
    if shard:
        if settings.update_baseline:
            raise SetupError("ranks cannot all update one baseline. Let `conformance merge` do it.")
        folder = Path(settings.report_dir, f"rank-{shard[0] - 1}")
        settings = replace(settings, report_dir=str(folder))
    if baseline := settings.baseline_path:  # So that its errors come before the script, not after.
        load_baseline(baseline, missing_ok=settings.update_baseline)
        if settings.update_baseline:
            check_writable(baseline)
    run = Run(
        harness=__version__,
        started=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        seed=settings.seed,
        suites=["audit"],
        filters=[f"audit of {name}"],
        shard=shard,
        build_id=settings.build_id,
        audit=name,
        rerun=list(settings.rerun),
    )
    declared = settings.declarations
    return Job(
        settings=settings,
        declarations=load_declarations(Path(declared)) if declared else Declarations(),
        run=run,
        folder=str(Path(settings.report_dir).absolute()),
        baseline=str(baseline.absolute()) if baseline else "",
        every_call=every_call,
        save_inputs=save_inputs,
        start=str(Path.cwd()),
    )


def write_job(job: Job, shared: SharedFolder) -> None:
    write_atomically(shared.job, msgspec.json.encode(job))


def read_job(shared: SharedFolder) -> Job:
    return msgspec.json.decode(shared.job.read_bytes(), type=Job)


def _rank_and_size() -> tuple[int, int] | None:
    """Numbers the rank from 1, as a shard. It gives None unless a launcher has started several."""
    rank, size = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
    is_one_of_several = rank.isdecimal() and size.isdecimal() and int(rank) < int(size) > 1
    return (int(rank) + 1, int(size)) if is_one_of_several else None


def case_of(run: Run, name: str, **params: str) -> Case:
    """Makes the case of an op, before anything is known of it."""
    if run.shard:
        params["rank"] = str(run.shard[0] - 1)
    listed = ",".join(f"{key}={value}" for key, value in params.items())
    case_id = f"audit/{name}[{listed}]".removesuffix("[]")
    return Case(id=case_id, suite="audit", op=name, status="skipped", params=params)


def conclude(job: Job, results: Results) -> bool:
    """Gates the results, writes the reports and prints the summary. True if the gate passes.

    If a file cannot be written, it prints what was found, and raises `SetupError`.
    """
    settings = job.settings
    try:
        try:
            baseline = Path(job.baseline) if job.baseline else None
            results.gate = finalize(
                results, baseline, settings.policy, update=settings.update_baseline
            )
        finally:
            write_reports(results, Path(job.folder))
    except SetupError:
        show_unsaved(results)
        raise
    _show(results, terminal.footer(results, Path(settings.report_dir)))
    return results.gate.passed


def show_unsaved(results: Results) -> None:
    """Prints the summary with no verdict, since an error is to follow."""
    with suppress(OSError):  # The output may go to a file on the disk that is full.
        _show(results, terminal.footer(results)[:-1])


def _show(results: Results, footer: list[str]) -> None:
    print("", *terminal.header(results.device, results.run), "", *footer, sep="\n", flush=True)
