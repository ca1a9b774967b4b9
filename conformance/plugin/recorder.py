"""Gathers the cases as they finish, and ends the run with its gate, report and exit status."""

import signal
import threading
import time
from collections.abc import Generator
from contextlib import ExitStack
from pathlib import Path

import pytest
from msgspec.structs import replace

from conformance.errors import SetupError
from conformance.formats.results import Case, DeviceInfo, Results
from conformance.gate import finalize
from conformance.gate.inventory import standing_of
from conformance.plugin import options
from conformance.plugin.assignment import HAS_STARTED, Assignment, usage_errors
from conformance.plugin.budget import Agenda
from conformance.plugin.messages import Finished, LeftOut, Message, Ready
from conformance.reports import Journal, terminal
from conformance.reports.claim import FolderClaim

_LETTERS = {"deviation": "d", "unsupported": "u"}


def _interrupt_once(*_: object) -> None:
    """`timeout` signals a process and then its group, and the report is still to be written."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt


def _refuse_too_short_a_budget(results: Results) -> None:
    budget = results.run.budget
    has_shown_nothing = not any(case.has_verdict or case.is_failure for case in results.cases)
    if budget and budget.left_out and has_shown_nothing and not results.why_incomplete:
        raise SetupError(
            f"--budget={budget.name} is too short to judge anything: the run had no verdict after "
            f"{results.run.seconds:g} s, which include its start. Give it more time."
        )


class Recorder:
    """Writes each finished case to the report folder. It is a plugin of the controller."""

    def __init__(self, config: pytest.Config, assignment: Assignment) -> None:
        self._config, self._assignment = config, assignment
        self._run = replace(assignment.run)
        self._folder = Path(assignment.settings.report_dir).absolute()
        self._claim: FolderClaim | None = None
        self._journal: Journal | None = None
        self._cases: list[Case] = []
        self._start = time.monotonic()
        self._footer: list[str] = []
        self._passed = False
        self.device: DeviceInfo | None = None
        self.agenda: Agenda | None = None
        if self._run.budget and options.runs_cases(config):
            self.agenda = Agenda(self._run.budget.seconds, self._run.seed)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        if self._assignment.writes_report:
            with usage_errors():
                self._claim = FolderClaim(self._folder)
                self._config.add_cleanup(self._claim.release)
                self._claim.hide_last_report()
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, _interrupt_once)
            restoring = ExitStack()
            restoring.callback(signal.signal, signal.SIGTERM, before)
            self._config.add_cleanup(restoring.close)

    def receive(self, message: Message) -> None:
        with usage_errors():
            if isinstance(message, Ready):
                self._run.all_aten_ops = message.all_aten_ops
                if message.warning and not self.device:
                    self.say(f"WARNING: {message.warning}")
                if self.agenda and not self.device:
                    self.agenda.begin(message.order)
                self._begin(message.device, message.selected)
            elif isinstance(message, Finished):
                if self.agenda:
                    self.agenda.record(message)
                if message.case.seed is None:
                    self._cases.append(self._saved(message))
            elif isinstance(message, LeftOut) and self.agenda:
                self.agenda.leave_out(message.case)

    def _saved(self, finished: Finished) -> Case:
        case, journal = finished.case, self._journal
        return journal.append(case, finished.script) if journal else case

    def _close_agenda(self, agenda: Agenda) -> None:
        """Records what was left out. A failure at a new seed takes the place of its case's pass."""
        self._run.budget = agenda.spent
        self._run.selected -= len(self._run.budget.ids_left_out)
        failures = {each.case.id: self._saved(each) for each in agenda.later_failures}
        for at, case in enumerate(self._cases):
            if case.id in failures:
                self._cases[at] = replace(failures[case.id], standing=standing_of(case))
            elif standing_of(case):
                case.further_seeds = agenda.further_seeds(case)

    def _begin(self, device: DeviceInfo, selected: int) -> None:
        if self.device:
            if (device.emulated, device.versions) != (self.device.emulated, self.device.versions):
                raise SetupError("the workers differ in device or versions. Run each host apart.")
            return
        self.device, self._run.selected = device, selected
        self._config.stash[HAS_STARTED] = True
        if self._claim:
            self._claim.restore_last_report()  # For the journal to clear, scripts and all.
            self._journal = Journal(self._folder, device, self._run)
        self.say(*terminal.header(device, self._run), f"cases: {selected:,}")

    def say(self, *lines: str) -> None:
        if reporter := self._config.pluginmanager.get_plugin("terminalreporter"):
            reporter.ensure_newline()
            for line in lines:
                reporter.write_line(line, bold=True)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._run.incomplete = f"{report.nodeid or 'the tests'} could not be collected"

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        try:
            return (yield)
        except pytest.UsageError as error:
            if not self._cases:
                raise
            self._run.incomplete = f"the run could not go on: {error}"
        except KeyboardInterrupt as interruption:
            if not str(interruption).startswith("stopping after"):  # How xdist ends `-x`.
                raise
            self._run.incomplete = str(interruption)
        return True

    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        status = getattr(report, "conformance_status", "")
        if status == "unjudged":  # It counts for `-x` and `--lf`, but is shown as no failure.
            return status, "?", status.upper()
        if status in _LETTERS and not report.failed:
            return status, _LETTERS[status], status.upper()
        return None

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if self.device is None:
            return
        option = self._config.option
        if option.collectonly or option.setuponly or option.setupplan:
            return
        run, settings = self._run, self._assignment.settings
        run.seconds = round(time.monotonic() - self._start, 1)
        if self.agenda:
            self._close_agenda(self.agenda)
        if len(self._cases) < run.selected and not run.incomplete:
            was_interrupted = exitstatus == pytest.ExitCode.INTERRUPTED
            run.incomplete = "interrupted" if was_interrupted else str(session.shouldfail or "")
        results = Results(device=self.device, run=run, cases=self._cases)
        try:
            try:
                path, update = settings.baseline_path, settings.update_baseline
                results.gate = finalize(results, path, settings.policy, update=update)
                _refuse_too_short_a_budget(results)
            finally:
                if self._journal:
                    self._journal.finish(results)
        except SetupError as error:
            # All but the verdict, which the error takes the place of.
            self._footer = [*terminal.footer(results)[:-1], f"ERROR: {error}"]
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
            return
        folder = Path(settings.report_dir) if self._journal else None
        self._footer, self._passed = terminal.footer(results, folder), results.gate.passed
        if exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            session.exitstatus = 0 if self._passed else 1

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # So that the verdict comes after all the rest.
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> Generator[None]:
        yield
        if self._footer:
            terminalreporter.write_sep("=", "conformance")
            for line in self._footer[:-1]:
                terminalreporter.write_line(line)
            passed = self._passed
            terminalreporter.write_line(self._footer[-1], bold=True, green=passed, red=not passed)
