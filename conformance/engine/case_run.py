"""Runs one test function, and turns all that happened in it into a `Case`."""

import inspect
import unittest
import warnings
import zlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, cast

import pytest
import torch

from conformance.devices import Adapter
from conformance.devices.torch_private import python_overrides
from conformance.engine import properties
from conformance.engine.calls.planning import Planner
from conformance.engine.checker import Checker
from conformance.engine.device import Device, NoResult
from conformance.engine.examples import Examples, Test
from conformance.engine.source.portable import Mismatch
from conformance.engine.trials.bench import Bench
from conformance.engine.trials.trial import Trial
from conformance.engine.verdicts import repro
from conformance.engine.verdicts.assertions import is_the_tests_own
from conformance.engine.verdicts.blame import Blame, Poisoned
from conformance.engine.verdicts.explanation import running
from conformance.engine.verdicts.ledger import Ledger
from conformance.engine.verdicts.refusals import (
    declared_excuse,
    dtypes_refused_with,
    says_an_op_is_missing,
)
from conformance.errors import in_brief
from conformance.results import Case, Failure, Kind, Level


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """How a case is to be run."""

    level: Level
    seed: int
    is_light: bool = False  # It repeats another case in another dtype, so it samples variations.
    shrinks: bool = True  # False for a known failure.
    # A backend's global modes see CPU tensors too, and may break them. This keeps the modes
    # out of the test's own code, until `device.require` says that it uses the device directly.
    shields_inputs: bool = False
    stops_at_failure: bool = False  # For a debugger.
    counterexample: str = ""  # Replayed before any example is drawn.
    # Told of each call before it is made, with its repro, in case the process dies or hangs.
    journal: Callable[[Failure, str], None] | None = None
    timeout: float = 60  # How long such a repro waits for the call.


class CaseRun:
    _examples: Examples

    def __init__(self, case: Case, adapter: Adapter, conditions: Conditions) -> None:
        self._case, self._adapter, self._conditions = case, adapter, conditions
        self._seed = zlib.crc32(f"{conditions.seed} {case.id}".encode())
        self.ledger = Ledger()
        self.raised: BaseException | None = None  # By the test, and already in the ledger.
        # Writes the repro script of a test whose source cannot stand alone.
        self.script_by_rerun: Callable[[Failure], str] = lambda failure: ""
        bench = Bench(adapter, self._journal_trial if conditions.journal else None)
        checker = Checker(
            Blame(case.id, bench, self.ledger, conditions.shrinks, conditions.stops_at_failure),
            Planner(
                case.id, conditions.level, by_input=case.is_property, is_light=conditions.is_light
            ),
        )
        self._on_the_cpu = ExitStack()
        self.device = Device(checker, case.op, on_direct_use=self._on_the_cpu.close)

    @property
    def case(self) -> Case:
        return self.ledger.into(self._case)

    def run(self, call: Callable[[], object], test: Test, arguments: Mapping[str, Any]) -> None:
        """`call` runs `test` with `arguments`. Raises the test's own exception, if it has one."""
        __tracebackhide__ = True
        self._examples = Examples(test, arguments, self.device, self.ledger)
        if self._conditions.journal:
            failure = Failure(call=f"{test.__name__}()")
            script = self._script(failure, isolated_for=self._conditions.timeout)
            self._conditions.journal(failure, script)
        try:
            self._attempt(call, arguments)
        except unittest.SkipTest:
            raise
        except Poisoned:
            pass
        except (Exception, pytest.fail.Exception) as error:
            self.raised = error
            if not (self._conditions.stops_at_failure and self.ledger.failure):
                self._record(error, test, lambda: self._attempt(call, arguments))
            raise
        else:
            # An invalid call that the test caught itself may have poisoned the device.
            self.ledger.poisoned = not self._adapter.is_healthy()
            # A test that made no check is judged by its own assertions.
            if not self.ledger.messages:
                self.ledger.note("pass")

    def skipped(self, reason: str) -> None:
        if self.ledger.messages:
            self.ledger.unchecked[reason] += 1
        self.ledger.note("skipped", reason or "skipped with no reason")

    def expected_to_fail(self, reason: str) -> None:
        """A vendor's own xfail mark: nothing was shown, either way."""
        self.ledger = Ledger(poisoned=self.ledger.poisoned)
        self.ledger.note("skipped", f"the test is marked to fail: {reason}")

    def errored(self, error: BaseException) -> None:
        """For an error outside the test function, in a fixture."""
        self.ledger.failing.add(("plain", "unexpected error"))
        failure = Failure(kind="unexpected error", detail=in_brief(error))
        self.ledger.explain("fail", failure, self.script_by_rerun(failure))

    def _attempt(self, call: Callable[[], object], arguments: Mapping[str, Any]) -> None:
        __tracebackhide__ = True
        torch.default_generator.manual_seed(self._seed)
        with (
            properties.seeded(self._seed),
            self._examples.watched() as inner,
            warnings.catch_warnings(),
        ):
            if "device" in arguments:  # Odd layouts and lossy casts are on purpose.
                warnings.filterwarnings("ignore", category=UserWarning)
            try:
                with suppress(NoResult), self._on_the_cpu:
                    if self._conditions.shields_inputs:
                        self._on_the_cpu.enter_context(python_overrides(enabled=False))
                    if self._conditions.counterexample:
                        self._examples.replay(self._conditions.counterexample, inner)
                    call()
            finally:
                self._restore_card()

    def _restore_card(self) -> None:
        if "current_card" in self._adapter.features:
            with suppress(Exception):  # A poisoned device is found by its probe.
                self._adapter.module.set_device(self._adapter.index)

    def _record(self, error: BaseException, test: Test, retry: Callable[[], None]) -> None:
        """A test raised, from an assertion of its own or from the device."""
        self.ledger.poisoned = not self._adapter.is_healthy()
        asserted = isinstance(error, Mismatch) or is_the_tests_own(error, test)
        if not (asserted or self.ledger.poisoned) and self._is_refusal(error):
            return
        if isinstance(error, Mismatch):
            failure = Failure(kind=cast(Kind, error.kind), detail=str(error))
        else:
            kind: Kind = "assertion" if asserted else "unexpected error"
            failure = Failure(kind=kind, detail=in_brief(error))
        # Hypothesis has already run its last example twice, and says so if they disagreed.
        is_flaky = properties.is_flaky(error) or (
            not (self._case.is_property or self.ledger.poisoned) and self._passes(retry)
        )
        if self._case.is_property:
            self._examples.keep_latest()
        failure.kind = "not repeatable" if is_flaky else failure.kind or "assertion"
        self.ledger.failing.add(("plain", failure.kind))
        script = self._script(failure, is_flaky=is_flaky)
        self.ledger.explain("flaky" if is_flaky else "fail", failure, script)

    def _is_refusal(self, error: BaseException) -> bool:
        """Whether the test needs a dtype or an op that the device lacks. If so, records that."""
        dtypes = dtypes_refused_with(error, self._adapter)
        if not dtypes and not says_an_op_is_missing(error):
            return False
        self.ledger.note("unsupported", in_brief(error))
        op, declared = "to" if dtypes else self._case.op, self._adapter.declarations
        dtypes = dtypes or set(self._case.params.values())
        self.ledger.excuses.append(declared_excuse(declared, op, dtypes, self.ledger))
        return True

    def _passes(self, retry: Callable[[], None]) -> bool:
        checks = self.ledger.checks
        try:
            retry()
        except (Exception, Poisoned, pytest.fail.Exception, pytest.skip.Exception):
            self.ledger.poisoned = not self._adapter.is_healthy()
            return False
        finally:
            self.ledger.checks = checks
        return True

    def _script(self, failure: Failure, **how: Any) -> str:
        test, arguments = self._examples.latest
        if (
            arguments.get("device") is not self.device
            or "self" in arguments
            or inspect.ismethod(test)
        ):
            return self.script_by_rerun(failure)
        return repro.of_test(
            self._case.id, failure, test, arguments, self._adapter, self._seed, **how
        ) or self.script_by_rerun(failure)

    def _journal_trial(self, trial: Trial) -> None:
        assert self._conditions.journal
        failure, seconds = running(trial), self._conditions.timeout
        script = repro.of_trial(self._case.id, failure, trial, self._adapter, isolated_for=seconds)
        self._conditions.journal(failure, script)
