"""The repro script of a vendor's test, which leans on its class, its fixtures and its imports."""

import os
import re
from collections.abc import Iterator

import pytest

from conformance.devices import Adapter
from conformance.formats.results import Failure
from conformance.plugin.assignment import Assignment
from conformance.repro.scripts import comment

_FLAKY_RUNS = 10  # Each starts pytest afresh.

_USAGE = """\
Exits 1 while the test fails, 0 once it passes, and 2 if it is skipped or cannot run.
It reruns that one test through pytest, so it needs the test's file and the harness.
Its own arguments go on to pytest."""

_BODY = """\
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

CASE = {case_id!r}
PATHS = {paths!r}
FIRST_RAN_IN = {folder!r}
OPTIONS = {options!r}
FAULTS = os.environ.get("CONFORMANCE_FAULTS", {faults!r})


def status():
    is_here = all(Path(path.partition("::")[0]).exists() for path in PATHS)
    folder = FIRST_RAN_IN if not is_here and Path(FIRST_RAN_IN).is_dir() else None
    with tempfile.TemporaryDirectory() as report:
        # With no baseline, since a known failure is still a failure.
        command = [sys.executable, "-m", "pytest", *OPTIONS, "--baseline=", f"--case={{CASE}}"]
        command += [f"--fault={{FAULTS}}", f"--report-dir={{report}}", *sys.argv[1:], *PATHS]
        subprocess.run(command, cwd=folder)
        results = Path(report, "results.json")
        cases = json.loads(results.read_bytes())["cases"] if results.exists() else []
    return cases[0]["status"] if cases else "skipped"


for _ in range({runs}):
    outcome = status()
    if outcome in ("skipped", "error"):
        print("NOT RUN: start this in the folder that holds", *PATHS, file=sys.stderr)
        sys.exit(2)
    if outcome not in ("pass", "deviation"):
        sys.exit(f"FAILED ({{outcome}}): {{CASE}}")
print("passed")
"""


def rerun_script(
    item: pytest.Item, case_id: str, assignment: Assignment, adapter: Adapter, failure: Failure
) -> str:
    folder, rerun = item.config.invocation_params.dir, assignment.run.rerun
    options = [word for word in rerun if word.startswith("--") and not word.startswith("--fault=")]
    paths = [os.path.relpath(item.path, folder)]
    if re.search(r"#\d+$", case_id):  # It is numbered among namesakes in the other files.
        paths = [word for word in rerun if not word.startswith("--")]
    body = _BODY.format(
        case_id=case_id,
        paths=paths,
        folder=str(folder),
        options=[*options, f"--call-timeout={assignment.settings.call_timeout}", *_loading(item)],
        faults=",".join(assignment.settings.fault),
        runs=_FLAKY_RUNS if failure.kind == "not repeatable" else 1,
    )
    return "\n".join([comment(case_id, failure, adapter, _USAGE), "", body])


def _loading(item: pytest.Item) -> Iterator[str]:
    """Those of pytest's own options that decide how a file and its fixtures are loaded."""
    option = item.config.option
    if option.noconftest:
        yield "--noconftest"
    valued = {
        "-p": [name for name in option.plugins if name != "no:terminal"],  # A worker's own.
        "--override-ini=": option.override_ini or [],
        "--config-file=": [option.inifilename],
        "--confcutdir=": [option.confcutdir],
        "--import-mode=": [option.importmode],
    }
    for flag, values in valued.items():
        yield from (f"{flag}{value}" for value in values if value)
