"""Starts a run: works out all that each worker is handed, and notes a start that fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import msgspec
import pytest

from conformance import __version__
from conformance.declarations import Declarations, load_declarations
from conformance.errors import SetupError
from conformance.files import check_writable
from conformance.formats.project import project_settings
from conformance.formats.results import Budget, Run
from conformance.formats.settings import Settings, report_folder, resolve
from conformance.formats.workload import Workload, read_workload
from conformance.gate import Baseline, load_baseline
from conformance.plugin import options

SUITES = Path(find_spec("conformance.suites").origin).parent  # type: ignore[union-attr, arg-type]
HAS_STARTED = pytest.StashKey[bool]()


class Assignment(msgspec.Struct, kw_only=True):
    """Holds all that a worker needs, since its host may have none of the user's files."""

    settings: Settings
    run: Run
    declarations: Declarations
    baseline: Baseline | None
    workloads: list[Workload]
    writes_report: bool
    slot: int = 0  # Workers that spread over the cards count them from this.
    is_local: bool = True
    deadly_probes: list[str] = []  # Features that killed a worker, and are taken as absent.
    suspects: list[str] = []  # Cases that killed a worker, and are run again with a journal.


@contextmanager
def usage_errors() -> Iterator[None]:
    """Turns a `SetupError` into the error that pytest shows as one line, with exit status 4."""
    try:
        yield
    except SetupError as error:
        from conformance.reports.text import one_line  # A worker seldom needs the reports.

        raise pytest.UsageError(one_line(str(error), 1000)) from None


@cache
def suite_of(path: Path) -> str | None:
    """Names the installed suite that a file or folder belongs to."""
    if path == SUITES or not path.is_relative_to(SUITES):
        return None
    return path.relative_to(SUITES).parts[0].removeprefix("test_").removesuffix(".py")


def assign(config: pytest.Config) -> Assignment:
    given = options.given(config)
    settings = resolve(given, config.invocation_params.dir)
    paths = [str(path) for path in config.option.file_or_dir]
    files = (*SUITES.glob("test_*.py"), *SUITES.glob("*/test_*.py"))
    installed = sorted({suite_of(file) or "" for file in files})
    suites = settings.suites_among(installed)
    if named := {case_id.partition("/")[0] for case_id in settings.case}:
        suites = sorted(named) if named <= set(installed) else installed
    workloads = _read_workloads(settings.workload)
    run = Run(
        harness=__version__,
        started=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        level=settings.level,
        seed=settings.seed,
        suites=[] if paths else suites,
        filters=[*paths, *_filters(config, settings), *(f"workload {w.name}" for w in workloads)],
        shard=settings.shard_of,
        build_id=settings.build_id,
        rerun=[*settings.rerun, *paths],
        budget=Budget(seconds=seconds) if (seconds := settings.budget_seconds) else None,
    )
    declared, baseline = settings.declarations, settings.baseline_path
    if baseline and settings.update_baseline:
        check_writable(baseline)
    return Assignment(
        settings=settings,
        run=run,
        declarations=load_declarations(Path(declared)) if declared else Declarations(),
        baseline=load_baseline(baseline, missing_ok=settings.update_baseline) if baseline else None,
        workloads=workloads,
        writes_report=options.writes_report(config, given),
    )


def _filters(config: pytest.Config, settings: Settings) -> Iterator[str]:
    option = vars(config.option)
    valued = {
        "-k ": [option["keyword"]],
        "-m ": [option["markexpr"]],
        "--op=": [",".join(settings.op)],
        "--case=": settings.case,
        "--deselect=": option["deselect"],
        "--ignore=": option["ignore"],
        "--ignore-glob=": option["ignore_glob"],
    }
    for flag, values in valued.items():
        yield from (f"{flag}{value}" for value in values or () if value)
    yield from (f"--{flag}" for flag in ("lf", "stepwise") if option.get(flag))


def _read_workloads(files: tuple[str, ...]) -> list[Workload]:
    workloads: dict[str, Workload] = {}
    for file in dict.fromkeys(files):
        workload = read_workload(Path(file))
        if workloads.setdefault(workload.name, workload) is not workload:
            raise SetupError(f'two workloads are named {workload.name}. Change "name" in {file}.')
    return list(workloads.values())


def supersede_unless_started(config: pytest.Config) -> None:
    """Sees to it that a run which never starts leaves no report that says "Gate passed"."""
    if config.stash.get(HAS_STARTED, False) or hasattr(config, "workerinput"):
        return
    start = config.invocation_params.dir
    given = options.given(config) or options.parse(list(config.invocation_params.args))
    settings = project_settings(start, lenient=True)[1]
    if ("device" in given or "device" in settings) and options.writes_report(config, given):
        from conformance.reports.claim import note_failed_start

        note_failed_start(Path(start, report_folder(given, start)))
