"""Puts a call through its variations, and decides who is to blame for each mismatch."""

import re
from contextlib import suppress
from dataclasses import dataclass

import torch

from conformance.dtypes import LIMITED_DTYPES, name_of
from conformance.engine import expectations, repro
from conformance.engine.call import Call
from conformance.engine.explanation import failure_of, in_words
from conformance.engine.ledger import Ledger
from conformance.engine.planning import Planner
from conformance.engine.refusals import declared_excuse
from conformance.engine.shrinking import shrink
from conformance.engine.trial import Bench, Trial, one_line
from conformance.engine.variations import (
    PLAIN,
    Variation,
    choices_for,
    label,
    simpler_than,
)
from conformance.oracles.expected import InvalidCall
from conformance.results import Status

_RETRIES = 2


class Poisoned(BaseException):
    """The device has stopped working, so the case ends. Not for a test's `except Exception`."""


@dataclass
class Checker:
    case_id: str
    bench: Bench
    planner: Planner
    ledger: Ledger
    shrinks: bool = True
    stops_at_failure: bool = False

    def check(self, call: Call) -> Trial:
        """Returns the plain trial."""
        __tracebackhide__ = True
        try:
            expected = expectations.by_pytorch(call)
        except InvalidCall as error:
            raise ValueError(f"check needs a valid call, but {error}. Use check_raises.") from None
        plain = self.bench.attempt(call, PLAIN)
        if plain.kind == "unexpected error" and not plain.poisoned and self._is_refused(call):
            return plain
        if plain.actual is not None:
            self.ledger.executions.add(plain.execution)
            for declaration in self.bench.adapter.declarations.unsupported:
                if declaration.covers(call.op.name, call.dtypes) and not plain.difference:
                    self.ledger.declared[f"unsupported: {declaration.name}"] = False
        choices = choices_for(call, expected, self.bench.adapter)
        self._vary(plain, self.planner.plan(call, choices), is_valid=True)
        return plain

    def check_raises(self, call: Call, control: Call) -> None:
        __tracebackhide__ = True
        trial = self.bench.attempt(control, PLAIN)
        if trial.kind == "unexpected error" and not trial.poisoned and self._is_refused(control):
            return
        if trial.error:
            self._record(trial)
            self._not_checked("the valid call beside an invalid one raises too", is_plain=True)
            return
        choices = choices_for(call, None, self.bench.adapter)
        # Expanding could drop the value that makes the call invalid.
        singles = [c for c in choices if c.value != "expanded" and c.subject != "out"]
        plain = self.bench.attempt(call, PLAIN, is_valid=False)
        self._vary(plain, [frozenset([choice]) for choice in singles], is_valid=False)

    def _vary(self, plain: Trial, variations: list[Variation], *, is_valid: bool) -> None:
        __tracebackhide__ = True
        call, trials = plain.call, {PLAIN: plain}

        def attempt(variation: Variation) -> Trial:
            if variation not in trials:
                trials[variation] = self.bench.attempt(call, variation, is_valid=is_valid)
            return trials[variation]

        try:
            self._record(plain)
            while variations:
                variation = variations.pop(0)
                with suppress(InvalidCall):  # Expanding an argument made it so.
                    trial = attempt(variation)
                    if trial.difference and not trial.poisoned:
                        simpler = map(attempt, simpler_than(variation))
                        alike = (t for t in simpler if t.poisoned or _fail_alike(t, trial))
                        trial = next(alike, trial)
                    self._record(trial)
        except Poisoned:
            if variations:
                self.ledger.unchecked["an earlier check poisoned the device"] += len(variations)
            raise

    def _record(self, trial: Trial) -> None:
        __tracebackhide__ = True
        is_transfer = trial.call.op.is_transfer and not trial.variation
        if trial.difference is None:
            self.ledger.passed(trial)
        elif trial.error and not (trial.was_set_up or is_transfer or trial.poisoned):
            # With no sizes in it, one cause reads the same in every case, and is shown once.
            what = "a variation" if trial.variation else "the arguments"
            cause = re.sub(r"\b\d+\b", "N", one_line(trial.error))[:120]
            self._not_checked(f"cannot set up {what}: {cause}", is_plain=not trial.variation)
        elif (label(trial.variation), trial.difference.kind) in self.ledger.failing:
            self.ledger.failed(trial, trial.difference.kind)
        elif not trial.poisoned and (cause := self.bench.broken_copy(trial)):
            self._not_checked(cause, is_plain=not trial.variation)
        else:
            self._blame(trial)
        if trial.poisoned or self.ledger.poisoned:
            self.ledger.poisoned = True
            raise Poisoned

    def _not_checked(self, reason: str, *, is_plain: bool) -> None:
        self.ledger.unchecked[reason] += 1
        if is_plain:
            self.ledger.note("skipped", reason)

    def _blame(self, trial: Trial) -> None:
        __tracebackhide__ = True
        assert trial.kind
        retries = (self._again(trial, trial.call) for _ in range(_RETRIES))
        is_flaky = any(again and not again.difference for again in retries)
        status: Status = "flaky" if is_flaky else "fail"
        self.ledger.failed(trial, "not repeatable" if is_flaky else trial.kind)
        if status in self.ledger.messages:
            return
        if self.shrinks and not is_flaky and trial.kind != "missing error":
            trial = self._shrunk(trial)
        failure = failure_of(trial, is_flaky=is_flaky)
        script = repro.of_trial(self.case_id, failure, trial, self.bench.adapter, is_flaky=is_flaky)
        self.ledger.explain(status, failure, script)
        if self.stops_at_failure:
            raise AssertionError(in_words(failure))

    def _again(self, trial: Trial, call: Call) -> Trial | None:
        """The same variation of `call`, if the device still works."""
        if trial.poisoned or self.ledger.poisoned:
            return None
        again = self.bench.attempt(call, trial.variation, is_valid=trial.is_valid)
        self.ledger.poisoned = again.poisoned
        return again

    def _shrunk(self, trial: Trial) -> Trial:
        smallest = trial

        def still_fails(call: Call) -> bool:
            nonlocal smallest
            try:
                expected = expectations.by_pytorch(call)
                if not trial.variation <= set(choices_for(call, expected, self.bench.adapter)):
                    return False
                again = self._again(trial, call)
            except InvalidCall:
                return False
            if again and _fail_alike(again, trial):
                smallest = again
            return smallest is again

        shrink(trial.call, still_fails)
        return smallest

    def _is_refused(self, call: Call) -> bool:
        """Whether even the simplest call with these dtypes is refused. If so, records that."""
        try:
            trial = self.bench.attempt(call.simplest(), PLAIN)
        except InvalidCall:
            return False
        if trial.poisoned:
            self._record(trial)
        if trial.error is None or trial.difference is None:
            return False
        reason = f"{call.op.name} is refused for {', '.join(sorted(call.dtypes))}"
        self.ledger.refused[f"{call.op.name} is refused for some of the case's dtypes"] += 1
        self.ledger.note("unsupported", f"{reason} ({one_line(trial.error)})")
        self.ledger.excuses.append(self._excuse(trial.call))
        return True

    def _excuse(self, call: Call) -> str:
        declared = self.bench.adapter.declarations
        if excuse := declared_excuse(declared, call.op.name, call.dtypes, self.ledger):
            return excuse
        if not call.dtypes.isdisjoint(map(name_of, LIMITED_DTYPES)):
            return "PyTorch's own support for this dtype is partial"
        try:
            eval(call.forms["plain"], {"torch": torch, **call.op.scope, **call.tensors})
        except RuntimeError:
            return "the CPU refuses it too"
        return ""


def _fail_alike(first: Trial, second: Trial) -> bool:
    return (first.kind, first.was_set_up, type(first.error)) == (
        second.kind,
        second.was_set_up,
        type(second.error),
    )
