"""Opens the device and runs the cases: in each worker, or in the one process of `-n0`."""

from __future__ import annotations

import atexit
import ctypes
import gc
import importlib
import sys
import time
from collections.abc import Callable, Generator, Iterator, Set
from pathlib import Path
from typing import TYPE_CHECKING

import pytest
from msgspec.structs import replace

from conformance.errors import SetupError
from conformance.formats.results import DEFAULT_SUITES, FAILING, Case, DeviceInfo, in_words
from conformance.formats.settings import SETTINGS, WORKLOADS
from conformance.gate import BaselineIndex, Entry
from conformance.gate.rules import Context, classify_case
from conformance.plugin.assignment import Assignment, suite_of, usage_errors
from conformance.plugin.budget import OUT_OF_TIME, Clock, shows_a_bug
from conformance.plugin.messages import Calling, Finished, LeftOut, Message, Probing, Ready, Started
from conformance.plugin.vendor_tests import VendorTests
from conformance.torchapi.versions import check_versions

# Whatever needs torch is imported late: a worker arms its watchdog first.
if TYPE_CHECKING:
    from conformance.cases.case_run import CaseRun, Conditions
    from conformance.cases.device import Device
    from conformance.devices import Adapter

_LONG_CASE = 0.02  # Seconds. A shorter one has had no time to use much memory.
_MANY_MODULES = 200

_PLANNERS = ("extremes", "modes", "pairwise", "triples")  # Markers. The closest one counts.


class Runner:
    """Runs the cases. It is the plugin of the process that holds the device."""

    adapter: Adapter
    info: DeviceInfo
    current: CaseRun

    def __init__(
        self, assignment: Assignment, send: Callable[[Message], None], suspects: Set[str]
    ) -> None:
        self.assignment, self._settings = assignment, assignment.settings
        self._send, self._suspects = send, suspects
        self._index: BaselineIndex | None = None
        self._entry: Entry | None = None
        self._float8: set[str] = set()  # The 8-bit floats that the run covers.
        self._has_chosen = False
        self._version_warning = ""
        self.on_progress: Callable[[], None] = lambda: None  # A worker's watchdog replaces it.
        self.clock = Clock(self._settings.budget_seconds)
        self._is_left_out = self._must_finish = False  # These are about the current case.

    @property
    def seed(self) -> int:
        """Gives the current case's seed, which is the run's until a budget goes on to new ones."""
        return self._settings.seed if self.clock.new_seed is None else self.clock.new_seed

    def register(self, config: pytest.Config) -> None:
        for plugin in (self, _Tuning(), VendorTests(self)):
            config.pluginmanager.register(plugin)

    @pytest.fixture
    def device(self) -> Device:
        """Gives the device under test."""
        return self.current.device

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        session.config.stash[SETTINGS] = self._settings
        session.config.stash[WORKLOADS] = self.assignment.workloads
        with usage_errors():
            self._version_warning = check_versions()

        import torch

        from conformance.cases.examples import configure_hypothesis
        from conformance.devices.adapter import describe
        from conformance.sources.recorded.workloads import validate_workloads

        torch.set_num_threads(1)  # The CPU's half-precision results vary with the count.
        configure_hypothesis(self._settings.level)
        with usage_errors():
            validate_workloads(self.assignment.workloads)
            self.adapter = self._open()
            self.info = describe(self.adapter)
            if baseline := self.assignment.baseline:
                self._index = BaselineIndex(baseline, self.info, self.assignment.run)

    def _open(self) -> Adapter:
        from conformance.devices import open_device, probe

        settings, deadly = self._settings, self.assignment.deadly_probes

        def may_probe(feature: str) -> bool:
            self._send(Probing(feature))
            return feature not in deadly

        probe.may_probe = may_probe

        def open_card(spec: str) -> Adapter:
            imports, faults = settings.device_import, settings.fault
            return open_device(spec, emulate=settings.emulate, imports=imports, faults=faults)

        adapter = open_card(settings.device)
        if ":" not in settings.device and (index := self.assignment.slot % adapter.cards):
            adapter = open_card(f"{settings.device}:{index}")
        if adapter.cards > 1 and may_probe("second card"):
            adapter.other_card_problem = probe.why_busy(adapter.card(adapter.other_index))
        adapter.use_full_precision()
        adapter.declarations += self.assignment.declarations
        self._float8 = {*adapter.declarations.float8, *probe.undeclared_float8(adapter)}
        self._send(Probing(""))
        adapter.why += "".join(f"; probing `{name}` killed the process" for name in deadly)
        if not adapter.is_healthy():
            card = adapter.card(adapter.index)
            raise SetupError(f"{card} cannot copy one float there and back. Reset the device.")
        if settings.compile:
            from conformance.devices.compiling import through_compiler

            return through_compiler(adapter, settings.compile)
        return adapter

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        suite, suites = suite_of(collection_path), self.assignment.run.suites
        return True if suite and suites and suite not in suites else None

    def pytest_make_parametrize_id(self, val: object) -> str | None:
        is_dtype = (type(val).__module__, type(val).__name__) == ("torch", "dtype")
        return str(val).removeprefix("torch.") if is_dtype else None

    @pytest.hookimpl(tryfirst=True)  # Before `-k`, which may match ids.
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        from conformance.plugin import selection

        with usage_errors():
            selection.identify(items)
            chosen = selection.choose(items, self.assignment, self._float8)
            for option, selected in self._named_selections(items, chosen):
                for item in selected:
                    case = item.stash[selection.CASE]
                    case.selected_by = [*case.selected_by, option]
            if self.assignment.run.budget:
                chosen = selection.most_telling_first(chosen, items, self.assignment, self._float8)
            items[:] = chosen
        self._has_chosen = True

    def _named_selections(
        self, items: list[pytest.Item], chosen: list[pytest.Item]
    ) -> Iterator[tuple[str, list[pytest.Item]]]:
        """Yields each case or op that the user named, with the items that it selects.

        An op has many names, so the selection itself is asked about each.
        """
        from conformance.plugin import selection

        if self._settings.case:
            yield from ((f"--case={item.stash[selection.CASE].id}", [item]) for item in chosen)
            return
        for op in dict.fromkeys(self._settings.op):
            alone = replace(self.assignment, settings=replace(self._settings, op=(op,)))
            yield f"--op={op}", selection.choose(items, alone, self._float8)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if not self._has_chosen:  # pytest calls this after a usage error, too.
            return
        from conformance.plugin.selection import CASE
        from conformance.torchapi.opinfo import aten_ops

        is_wide = not set(self.assignment.run.suites) <= set(DEFAULT_SUITES)
        ops = aten_ops() if is_wide else None
        cases = (item.stash[CASE] for item in session.items if self.assignment.run.budget)
        order = [(case.id, case.op) for case in cases]
        self._send(Ready(self.info, len(session.items), ops, self._version_warning, order))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        from conformance.cases.case_run import CaseRun
        from conformance.cases.examples import limit_shrinking
        from conformance.plugin.selection import CASE

        case = replace(item.stash[CASE], seed=self.clock.new_seed)
        self._entry = self._index.entry(case.id) if self._index else None
        # A worker's death says nothing until the case has run again.
        self._is_left_out, self._must_finish = False, case.id in self._suspects
        limit_shrinking(self.clock.seconds_to_shrink)
        self.current = CaseRun(case, self.adapter, self._conditions(case, item))
        self._send(Started(item.nodeid, case))
        start = time.perf_counter()
        result = yield
        seconds, has_failed = round(time.perf_counter() - start, 4), False
        if self._is_left_out:
            self._send(LeftOut(case))
        elif self.current.results:  # Empty under `--setup-only`.
            finished = self.current.case
            finished.seconds, has_failed = seconds, finished.status in FAILING
            self._send(Finished(finished, self.current.script))
        self.clock.end_turn(seconds if has_failed and not self._entry else 0)
        if self.current.is_poisoned:  # A worker leaves instead, and is replaced.
            item.session.shouldfail = f"{case.id} poisoned the device, and there are no workers"
        return result

    def _conditions(self, case: Case, item: pytest.Item) -> Conditions:
        from conformance.cases.case_run import Conditions

        entry, settings = self._entry, self._settings
        is_suspect = case.id in self._suspects or (entry and entry.outcome in ("crash", "timeout"))
        return Conditions(
            level=settings.level,
            seed=self.seed,
            samples_variations=case.level != "smoke"
            and item.get_closest_marker("sweep") is not None,
            planner=next((m.name for m in item.iter_markers() if m.name in _PLANNERS), ""),
            shrinks=not is_suspect and (entry is None or bool(settings.case)),
            seconds_to_shrink=self.clock.seconds_to_shrink,
            shields_inputs=suite_of(item.path) is not None,
            stops_at_failure=item.config.option.usepdb,
            skips_unsafe_calls=settings.skip_unsafe_calls,
            on_progress=self._before_each_call,
            counterexample=entry.counterexamples.get(case.id, "") if entry else "",
            journal=(lambda *call: self._send(Calling(*call))) if is_suspect else None,
            timeout=settings.call_timeout,
        )

    def _before_each_call(self) -> None:
        self.on_progress()
        self._leave_out_if_late()

    def _leave_out_if_late(self) -> None:
        """Ends the current case once the budget has run out, unless it has found a new failure.

        Half a case is no verdict. It may pass where the whole fails, or fail in fewer ways.
        """
        if self._must_finish or not self.clock.has_run_out:
            return
        if self.current.has_met_a_failure and not (self._is_left_out or self._entry):
            self._must_finish = True
            return
        self._is_left_out = True
        pytest.skip(OUT_OF_TIME)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None]:
        try:
            return (yield)
        finally:
            if nextitem is item:  # It runs again, and pytest would keep its fixtures.
                item.session._setupstate.teardown_exact(item.parent)  # type: ignore[arg-type]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._leave_out_if_late()
        if self._entry and not self._entry.run:
            pytest.skip(f"the baseline says not to run it: {self._entry.reason}")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        runtest = item.runtest

        def call() -> None:
            __tracebackhide__ = True
            runtest()
            if swallowed := vars(item).pop("_excinfo", None):  # As pytest does for unittest.
                raise swallowed[0].value

        def run() -> None:
            __tracebackhide__ = True
            fixtures = getattr(item, "funcargs", {})
            wanted = getattr(getattr(item, "_fixtureinfo", None), "argnames", ())
            arguments = {name: fixtures[name] for name in wanted}
            self.current.run(call, getattr(item, "obj", None) or runtest, arguments)

        item.runtest = run  # type: ignore[method-assign]
        try:
            return (yield)
        finally:
            del item.runtest

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        run = self.current
        if self._is_left_out:
            if report.failed:  # Being cut short may have made it raise.
                report.outcome, report.longrepr = "skipped", (str(item.path), 0, OUT_OF_TIME)
            return report
        if report.skipped:
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else ""
            if hasattr(report, "wasxfail"):
                run.expected_to_fail(report.wasxfail)
            else:
                run.skipped(reason.removeprefix("Skipped: "))
        elif report.failed and (
            call.excinfo is None or call.excinfo.value is not run.raised
        ):  # In a fixture or a subtest.
            run.errored(call.excinfo.value if call.excinfo else AssertionError(report.longrepr))
        if report.when == "call" and run.results and not hasattr(report, "wasxfail"):
            self._show(run.case, report, item)
        return report

    def _show(self, case: Case, report: pytest.TestReport, item: pytest.Item) -> None:
        """Makes pytest's outcome agree with the gate, for the sake of `-x` and `--lf`."""
        vars(report)["conformance_status"] = case.status
        if case.seed is not None and not shows_a_bug(case):
            vars(report)["conformance_status"] = "pass"
        if vars(report)["conformance_status"] in ("pass", "deviation"):
            report.outcome, report.longrepr = "passed", None
            return
        entry = self._index.entry_for(case) if self._index else None
        context = Context(
            same_inputs=self._index is None or self._index.same_inputs(entry, case),
            same_release=not (entry and entry.is_of_another_release(self.assignment.run.harness)),
        )
        is_listed = entry and classify_case(case, entry, context).category == "known"
        skip = self._index.skip_for(case, entry) if self._index else None
        if listing := (entry if is_listed else skip):
            report.outcome, report.wasxfail = "skipped", listing.reason
            del vars(report)["conformance_status"]
        elif case.status == "unjudged":
            report.outcome, report.longrepr = "failed", f"{case.id}\nunjudged: {case.message}"
        elif case.status not in (*FAILING, "error"):  # The gate lists what is undeclared.
            report.outcome, report.longrepr = "skipped", (str(item.path), 0, case.message)
        elif not report.failed:
            shown = case.failure if case.status != "error" else None
            lines = [case.id, in_words(shown) if shown else f"{case.status}: {case.message}"]
            if len(case.variations) > 1:
                lines.append(f"failing variations: {', '.join(case.variations)}")
            report.outcome, report.longrepr = "failed", "\n".join(lines)


class _Tuning:
    """Keeps a worker quick to start, since it starts again after each crash, and small."""

    def __init__(self) -> None:
        self._frozen_modules = 0

    def pytest_runtest_logstart(self) -> None:
        """A case may have imported a compiler, which each full collection would walk through."""
        if len(sys.modules) > self._frozen_modules + _MANY_MODULES:
            gc.collect()
            self._freeze()

    def pytest_sessionfinish(self) -> None:
        self._freeze()  # pytest goes on to make several full collections.
        if "triton" in sys.modules:  # At exit, it lists each of its frozen objects as a leak.
            atexit.register(gc.unfreeze)

    def _freeze(self) -> None:
        gc.freeze()
        self._frozen_modules = len(sys.modules)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """glibc keeps the pages of freed tensors for as long as any small object lies past them."""
        is_due = report.duration > _LONG_CASE and sys.platform == "linux"
        if is_due and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, object, object]:
        gc.disable()  # Imports make a great many objects, and almost no garbage.
        try:
            _import_unrewritten(session.config, "hypothesis.stateful")
            return (yield)
        finally:
            self._freeze()
            gc.enable()


def _import_unrewritten(config: pytest.Config, module: str) -> None:
    """pytest recompiles every module of a package that has a plugin, where it cannot cache."""
    finders = list(sys.meta_path)
    rewriter = getattr(config.pluginmanager, "rewrite_hook", None)
    sys.meta_path[:] = [finder for finder in finders if finder is not rewriter]
    try:
        importlib.import_module(module)
    finally:
        sys.meta_path[:] = finders
