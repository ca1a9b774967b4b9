"""Runs one test function, and turns all that happened in it into a `Case`."""

import inspect
import math
import unittest
import warnings
import zlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import pytest
import torch
from hypothesis.errors import Flaky
from msgspec.structs import replace

from conformance.cases.accuracy import AccuracyMeter
from conformance.cases.checker import Checker
from conformance.cases.device import Device, NoResult, StopAtFailure, checking
from conformance.cases.examples import Examples, Test, seeded
from conformance.cases.packing import PackingChecker
from conformance.cases.raised_by_test import as_refusal, is_the_tests_own
from conformance.cases.summary import shown_explanation, summarize
from conformance.devices import Adapter, CannotCompile
from conformance.devices.torch_private import python_overrides
from conformance.engine.executors import executor_for
from conformance.engine.trial import (
    POISONED,
    CheckResult,
    Deviated,
    Errored,
    Explanation,
    Extent,
    Failed,
    NotChecked,
    Passed,
    TrialRunner,
)
from conformance.errors import Gap, InvalidCall, in_brief, in_full
from conformance.formats.results import FAILING, Case, Failure, Kind, Level, in_words
from conformance.formats.workload import MOST_MODULES
from conformance.oracles.call import Call
from conformance.program.data import Program
from conformance.program.helpers import Mismatch, is_out_of_memory
from conformance.repro.of_tests import script_of_test
from conformance.repro.scripts import Frame
from conformance.sources.recorded import Origin
from conformance.triage.explanation import running
from conformance.triage.tracing import blame_of_test
from conformance.triage.triage import out_of_memory
from conformance.variations.extremes import ExtremesPlanner
from conformance.variations.pairwise import PairwisePlanner
from conformance.variations.variation import Planner, SamplingPlanner, Variation


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """Says how a case is to be run."""

    level: Level
    seed: int
    samples_variations: bool = False  # It repeats another case in another dtype.
    planner: str = ""  # The marker that says how its variations are picked, if it has one.
    shrinks: bool = True  # False for a known failure.
    seconds_to_shrink: float = math.inf  # For each failure, if that is less than its call allows.
    # A backend's global modes see CPU tensors too, and may break them. This keeps the modes
    # out of the test's own code, until `device.require` says that it uses the device directly.
    shields_inputs: bool = False
    stops_at_failure: bool = False  # For a debugger.
    skips_unsafe_calls: bool = False
    counterexample: str = ""  # Replayed before any example is drawn.
    on_progress: Callable[[], None] = lambda: None  # Called before each call on the device.
    # Told of each call before it is made, with its repro, in case the process dies or hangs.
    journal: Callable[[Failure, str], None] | None = None
    timeout: float = 60  # After this many seconds, a call counts as a hang.


class CaseRun:
    """Gathers the results of one case while it runs. `summarize` makes the case of them."""

    def __init__(self, case: Case, adapter: Adapter, conditions: Conditions) -> None:
        self._case, self._adapter, self._conditions = case, adapter, conditions
        self._seed = zlib.crc32(f"{conditions.seed} {case.id}".encode())
        self._results: list[CheckResult] = []
        self._examples: Examples | None = None
        self._shield = ExitStack()
        self._is_shielded = False
        self.raised: BaseException | None = None  # By the test, and already among the results.
        # Writes the repro script of a test whose source cannot stand alone.
        self.script_by_rerun: Callable[[Failure], str] = lambda failure: ""

        self._runner = TrialRunner(executor_for(adapter), self._before_each_trial)
        self._runner.seconds_to_shrink = conditions.seconds_to_shrink
        self._runner.pace.timeout = conditions.timeout
        self._runner.traces_kernels = conditions.journal is None  # It may be what crashed.
        # A crash, a debugger and a counterexample each need to know which one call failed.
        packs = "graph_packing" in adapter.features and not (
            conditions.journal or conditions.stops_at_failure or case.is_property
        )
        self._checker = (PackingChecker if packs else Checker)(
            self._runner,
            case.id,
            self._record,
            self._new_planner,
            shrinks=conditions.shrinks,
            caches_inputs=conditions.journal is None,  # Each call's script must stand alone.
        )
        self._scripts = self._checker.scripts
        self._checker.meter = self._meter = AccuracyMeter()
        self.device = Device(
            self._checker,
            case.op,
            on_direct_use=self._drop_shield,
            on_progress=conditions.on_progress,
            origin=Origin(adapter, self._seed),
            packs=packs,
            skips_unsafe_calls=conditions.skips_unsafe_calls,
        )

    @property
    def results(self) -> list[CheckResult]:
        return [*self._results, *self._checker.refusals.in_doubt]

    @property
    def case(self) -> Case:
        case = summarize(self._case, self.results)
        case.accuracy = self._meter.figures
        case.modules = list(self.device.modules)[:MOST_MODULES]
        if self._examples and case.status in FAILING:
            case.counterexample = self._examples.counterexample
        return case

    @property
    def script(self) -> str:
        explanation = shown_explanation(self.results)
        return explanation.script if explanation else ""

    @property
    def has_met_a_failure(self) -> bool:
        """Tells whether anything has gone wrong so far, even if it is still being explained."""
        in_an_example = self._examples is not None and self._examples.has_failed
        is_recorded = any(isinstance(result, Failed | Errored) for result in self._results)
        return bool(self.raised) or in_an_example or is_recorded or self._checker.has_met_a_failure

    @property
    def is_poisoned(self) -> bool:
        return self._runner.is_poisoned

    def run(self, call: Callable[[], object], test: Test, arguments: Mapping[str, Any]) -> None:
        """`call` runs `test` with `arguments`. Raises the test's own exception, if it has one."""
        __tracebackhide__ = True
        on_progress = self._conditions.on_progress
        self._examples = examples = Examples(
            test, arguments, self.device, self._results, on_progress
        )
        if self._conditions.journal:
            failure = Failure(call=f"{test.__name__}()")
            frame = Frame(hang_limit=self._conditions.timeout)
            self._conditions.journal(failure, self._explain(failure, examples, frame).script)
        attempt = partial(self._attempt, call, examples, uses_the_fixture="device" in arguments)
        try:
            with self._adapter.watch_graph() as graphs:
                attempt()
        except unittest.SkipTest:
            raise
        except (Exception, pytest.fail.Exception) as error:
            self.raised = error
            if result := self._result_of_error(error, test, examples, attempt):
                self._results.append(result)
            raise
        # An invalid call that the test caught itself may have poisoned the device.
        self._runner.is_poisoned = self.is_poisoned or not self._adapter.is_healthy()
        if all(isinstance(r, NotChecked) and r.extent is Extent.VARIATION for r in self.results):
            if "device" in arguments and not self.device.is_used_directly:
                self.skipped("it made no check, and never used the device")
            elif graphs.is_idle:
                self.skipped("it made no check, and gave the compiler nothing")
            else:  # It made no check, and its own assertions held.
                self._results.append(Passed(is_by_the_test=True))

    def skipped(self, reason: str) -> None:
        self._results.append(
            NotChecked(reason or "skipped with no reason", Extent.REST_OF_THE_TEST, Gap.HARMLESS)
        )

    def expected_to_fail(self, reason: str) -> None:
        """Records a vendor's own xfail mark, under which nothing is shown either way."""
        self._results.clear()
        self.skipped(f"the test is marked to fail: {reason}")

    def errored(self, error: BaseException) -> None:
        """Records an error in a fixture, which may have used the device."""
        if is_out_of_memory(error):
            self._results.append(out_of_memory())
            return
        failure = Failure(kind="unexpected error", detail=in_full(error))
        explanation = Explanation(failure=failure, script=self.script_by_rerun(failure))
        kinds = frozenset[Kind](["unexpected error"])
        self._results.append(Failed(kinds=kinds, explanation=explanation, is_by_the_test=True))

    def observe(self, topic: str, text: str) -> None:
        self._case = replace(self._case, observed={**self._case.observed, topic: text})

    def _new_planner(self) -> Planner:
        case, conditions = self._case, self._conditions
        if conditions.planner in ("extremes", "modes"):
            only_modes = conditions.planner == "modes"
            return ExtremesPlanner(self._adapter, conditions.level, only_modes=only_modes)
        if conditions.planner:
            in_triples = conditions.planner == "triples"
            return PairwisePlanner(case.id, conditions.level, in_triples=in_triples)
        return SamplingPlanner(
            case.id,
            conditions.level,
            by_input=case.is_property,
            samples_variations=conditions.samples_variations,
        )

    def _record(self, result: CheckResult) -> None:
        __tracebackhide__ = True
        if isinstance(result, Passed) and self.device.declaration:
            result = Deviated(names=(self.device.declaration,), notes=result.notes)
        self._results.append(result)
        if self._conditions.stops_at_failure and isinstance(result, Failed) and result.explanation:
            raise StopAtFailure(in_words(result.explanation.failure))

    def _before_each_trial(self, call: Call, variation: Variation, program: Program) -> None:
        if journal := self._conditions.journal:
            failure = running(call, variation, program, self._runner.executor)
            limit = self._conditions.timeout
            journal(
                failure,
                self._scripts.of_call_about_to_run(failure, call, variation, program, limit),
            )
        self._conditions.on_progress()

    def _attempt(
        self, call: Callable[[], object], examples: Examples, *, uses_the_fixture: bool
    ) -> None:
        __tracebackhide__ = True
        self._conditions.on_progress()
        torch.default_generator.manual_seed(self._seed)
        with seeded(self._seed), examples.watched() as inner, warnings.catch_warnings():
            if uses_the_fixture:  # Odd layouts and lossy casts are on purpose.
                warnings.filterwarnings("ignore", category=UserWarning)
            try:
                with suppress(NoResult), self._shield:
                    if self._conditions.shields_inputs:
                        self._shield.enter_context(python_overrides(enabled=False))
                        self._is_shielded = True
                    if self._conditions.counterexample:
                        examples.replay(self._conditions.counterexample, inner)
                    call()
            finally:
                self._restore_card()
                with checking(self._checker):
                    self._checker.finish()

    def _drop_shield(self) -> None:
        self._shield.close()
        self._is_shielded = False

    def _restore_card(self) -> None:
        if "current_card" in self._adapter.features:
            with suppress(Exception):  # A poisoned device is found by its probe.
                self._adapter.module.set_device(self._adapter.index)

    def _result_of_error(
        self, error: BaseException, test: Test, examples: Examples, attempt: Callable[[], None]
    ) -> CheckResult | None:
        """Says what it means that the test raised, or gives None if the results say so already."""
        if isinstance(error, StopAtFailure) or any(isinstance(r, Errored) for r in self._results):
            return None
        if self.is_poisoned:
            return NotChecked(POISONED, Extent.REST_OF_THE_TEST)
        is_asserted = isinstance(error, Mismatch) or is_the_tests_own(error, test)
        if not is_asserted and (self._is_shielded or isinstance(error, InvalidCall)):
            return Errored(f"in the test: {in_brief(error)}")  # It had not touched the device.
        self._runner.is_poisoned = not self._adapter.is_healthy()
        rerun = None if self.is_poisoned else partial(self._rerun, attempt)
        if not is_asserted:
            if is_out_of_memory(error):
                return out_of_memory()
            if refused := as_refusal(error, self._case, self._adapter, rerun):
                failure = Failure(kind="unexpected error", detail=in_full(error))
                return refused.explained_by(lambda: self._explain(failure, examples, Frame()))

        # Hypothesis has already run its last example twice, and says so if they disagreed.
        is_flaky = isinstance(error, Flaky)
        if self._case.is_property:
            examples.keep_latest()
        elif rerun:
            with suppress(Exception, pytest.fail.Exception, pytest.skip.Exception):
                rerun()
                is_flaky = True
        kind: Kind = "assertion" if is_asserted else "unexpected error"
        detail = in_full(error)
        if isinstance(error, CannotCompile):
            kind, detail = "cannot compile", str(error)
        if isinstance(error, Mismatch):
            kind, detail = cast(Kind, error.kind), str(error)
        kind = "not repeatable" if is_flaky else kind
        failure = Failure(kind=kind, detail=detail)
        is_installed = self._conditions.shields_inputs  # A vendor's test may have side effects.
        if rerun and is_installed and not self._case.is_property:
            failure.kernels, failure.suspects = blame_of_test(rerun, error, self._runner)
        explanation = self._explain(failure, examples, Frame(is_flaky=is_flaky))
        return Failed(
            kinds=frozenset([kind]), is_flaky=is_flaky, explanation=explanation, is_by_the_test=True
        )

    def _rerun(self, attempt: Callable[[], None]) -> None:
        """Runs the test again, without counting its checks a second time."""
        count = len(self._results)
        try:
            attempt()
        finally:
            del self._results[count:]
            self._runner.is_poisoned = self.is_poisoned or not self._adapter.is_healthy()

    def _explain(self, failure: Failure, examples: Examples, frame: Frame) -> Explanation:
        """Explains a failure with a script that runs the test itself."""
        test, arguments = examples.latest
        is_a_plain_function = "self" not in arguments and not inspect.ismethod(test)
        explanation = None
        if is_a_plain_function and arguments.get("device") is self.device:
            explanation = script_of_test(self._scripts, failure, test, arguments, self._seed, frame)
        return explanation or Explanation(failure=failure, script=self.script_by_rerun(failure))
