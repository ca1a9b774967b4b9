"""Runs test files from outside the suites: seeded, and on an emulator with its stand-ins."""

from __future__ import annotations

import os
import random
import re
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import pytest

from conformance.formats.results import LENIENCY, Failure
from conformance.plugin.assignment import SUITES

if TYPE_CHECKING:
    from conformance.plugin.runner import Runner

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


class VendorTests:
    """Sets the scene for a vendor's tests. It imports torch late, as the runner does."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def pytest_collection(self, session: pytest.Session) -> None:
        session.config.addinivalue_line("markers", "gpu: a vendor's test that needs a GPU")

    @pytest.fixture
    def op_tester(self) -> Any:
        """Builds a PopART graph, runs it on the IPU, and compares it with a reference."""
        adapter = self._runner.adapter
        if (adapter.name, adapter.emulated) != ("ipu", True):
            pytest.skip("op_tester needs --device=ipu")
        from conformance.devices.standins.op_tester import OpTester

        return OpTester()

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, object, object]:
        if isinstance(collector, pytest.Session) or not _is_vendors(collector):
            return (yield)
        self._seed_from(collector.name)  # Workers must agree on what is drawn at import.
        with self._stand_ins():
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if not _is_vendors(item):
            return (yield)
        from conformance.plugin.selection import CASE

        self._seed_from(item.stash[CASE].id)
        with self._stand_ins():
            return (yield)

    @pytest.hookimpl(tryfirst=True)  # Before a fixture can fail.
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if _is_vendors(item):
            self._runner.current.script_by_rerun = partial(_rerun_script, item, self._runner)

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # The runner may call `runtest` twice.
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        if not _is_vendors(item):
            return (yield)
        import numpy as np

        from conformance.devices.standins import leniency

        runtest, states = item.runtest, (np.random.get_state(), random.getstate())

        def with_the_same_draws() -> None:
            __tracebackhide__ = True
            np.random.set_state(states[0])
            random.setstate(states[1])
            leniency.notes.clear()
            runtest()

        item.runtest = with_the_same_draws  # type: ignore[method-assign]
        try:
            return (yield)
        finally:
            vars(item).pop("runtest", None)
            if notes := leniency.notes:
                more = f" (and {len(notes) - 1} more)" if len(notes) > 1 else ""
                self._runner.current.observe(LENIENCY, notes[0] + more)

    def _seed_from(self, name: str) -> None:
        import numpy as np
        import torch

        from conformance.devices import probe

        seed = zlib.crc32(f"{self._runner.seed} {name}".encode())
        np.random.seed(seed)
        random.seed(seed)
        torch.default_generator.manual_seed(seed)
        probe.attempt(lambda: self._runner.adapter.module.manual_seed_all(seed))

    @contextmanager
    def _stand_ins(self) -> Iterator[None]:
        from conformance.devices import standins

        adapter = self._runner.adapter
        layer = standins.layer_for(adapter.name) if adapter.emulated else None
        if layer is None:
            yield
            return
        plain = adapter.setup_source
        adapter.setup_source += (
            f"\nfrom conformance.devices import standins\nstandins.install({adapter.name!r})"
        )
        try:
            with layer.active():
                yield
        finally:
            adapter.setup_source = plain


def _is_vendors(node: pytest.Item | pytest.Collector) -> bool:
    return not (node.path.is_relative_to(SUITES) or SUITES.is_relative_to(node.path))


def _rerun_script(item: pytest.Item, runner: Runner, failure: Failure) -> str:
    """Writes the repro of a test that leans on its class, its fixtures and its imports."""
    from conformance.plugin.selection import CASE
    from conformance.repro.scripts import comment

    case_id, assignment = item.stash[CASE].id, runner.assignment
    folder, rerun = item.config.invocation_params.dir, assignment.run.rerun
    options = [word for word in rerun if word.startswith("--") and not word.startswith("--fault=")]
    options.append(f"--call-timeout={assignment.settings.call_timeout}")
    if runner.clock.new_seed is not None:
        options.append(f"--seed={runner.seed}")
    paths = [os.path.relpath(item.path, folder)]
    if re.search(r"#\d+$", case_id):  # It is numbered among namesakes in the other files.
        paths = [word for word in rerun if not word.startswith("--")]
    body = _BODY.format(
        case_id=case_id,
        paths=paths,
        folder=str(folder),
        options=[*options, *_load_flags(item)],
        faults=",".join(assignment.settings.fault),
        runs=_FLAKY_RUNS if failure.kind == "not repeatable" else 1,
    )
    return "\n".join([comment(case_id, failure, runner.adapter, _USAGE), "", body])


def _load_flags(item: pytest.Item) -> Iterator[str]:
    """Yields those of pytest's own options that decide how a file and its fixtures are loaded."""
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
