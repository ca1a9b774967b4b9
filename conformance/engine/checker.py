"""Puts a call through its variations, and decides who is to blame for each mismatch."""

import re
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field

import torch

from conformance.dtypes import LIMITED_DTYPES, name_of
from conformance.engine import expectations, repro
from conformance.engine.alibis import broken_copy, is_invalid_variation, is_pytorchs_own_bug
from conformance.engine.bench import Bench
from conformance.engine.call import Call
from conformance.engine.comparison import Difference
from conformance.engine.explanation import failure_of, in_words
from conformance.engine.ledger import Ledger
from conformance.engine.planning import Planner
from conformance.engine.refusals import declared_excuse
from conformance.engine.residents import Residents
from conformance.engine.shrinking import shrink
from conformance.engine.trial import Trial
from conformance.engine.variations import (
    PLAIN,
    Choice,
    Variation,
    choices_for,
    combined,
    label,
    simpler_than,
)
from conformance.errors import in_brief
from conformance.oracles.expected import InvalidCall, Unjudgeable
from conformance.results import Status

_RETRIES = 2
_MOST_BYTES_KEPT = 2**22  # Every layout of a call's inputs may be on the device at once.


class Poisoned(BaseException):
    """The device has stopped working, so the case ends. Not for a test's `except Exception`."""


class _InputChanged(Exception):
    """One of the variations so far has written to an input that they share."""


@dataclass
class Checker:
    case_id: str
    bench: Bench
    planner: Planner
    ledger: Ledger
    shrinks: bool = True
    stops_at_failure: bool = False
    _working: set[Hashable] = field(default_factory=set)  # Functions and dtypes that have run.
    _doubtful: dict[Hashable, list[Trial]] = field(default_factory=dict)  # Taken as refused.
    _has_shown_plain: bool = False
    _watched: set[Hashable] = field(default_factory=set)

    def check(self, call: Call) -> Trial | None:
        """Returns the plain trial, unless the call cannot be judged."""
        __tracebackhide__ = True
        is_small = sum(tensor.nbytes for tensor in call.tensors.values()) <= _MOST_BYTES_KEPT
        residents = Residents() if is_small else None
        try:
            plain = self.bench.attempt(call, PLAIN, residents=residents)
        except InvalidCall as error:
            raise self.rejects(str(error)) from None
        except Unjudgeable as reason:
            self._not_checked(str(reason), is_plain=True)
            return None
        if self._is_refused(plain):
            return plain
        if plain.results is not None:
            self._note_working(plain)
        choices = choices_for(call, expectations.by_pytorch(call), self.bench.adapter)
        if call.op.function and any(plain.declared.values()):  # No dtype is known for its `out`.
            choices = tuple(c for c in choices if c.subject not in ("form", "out"))
        variations = self.planner.plan(call, choices)
        try:
            self._vary(plain, variations.copy(), residents)
        except _InputChanged:  # Find out by which variation, with fresh inputs for each.
            plain = self.bench.attempt(call, PLAIN)
            if self._vary(plain, variations):
                plain.difference = Difference("input changed", "a variation changed an input")
                self._blame(plain)
        return plain

    def rejects(self, problem: str) -> InvalidCall:
        """A suite may go on from this, but a case that makes no valid call must not pass."""
        self.ledger.note("skipped", "PyTorch has no such call for these dtypes")
        return InvalidCall(f"check needs a valid call, but {problem}. Use check_raises.")

    def _note_working(self, plain: Trial) -> None:
        __tracebackhide__ = True
        assert plain.outcome
        call, op = plain.call, plain.call.op
        self._working.add(_kernel_of(call))
        for earlier in self._doubtful.pop(_kernel_of(call), ()):  # So only some inputs are refused.
            self.ledger.refused[_some_are_refused(call)] -= 1
            self._record(earlier)
        if op.aten:
            self.ledger.reached({op.aten(call.arguments).partition(".")[0]: plain.execution})
        elif (op.function, plain.outcome.aten) not in self._watched:
            self._watched.add((op.function, plain.outcome.aten))
            self.ledger.reached(self.bench.ops_reached(plain))
        for declaration in self.bench.adapter.declarations.unsupported:
            if declaration.covers(op.name, call.dtypes) and not plain.difference:
                self.ledger.declared[f"unsupported: {declaration.name}"] = False

    def check_raises(self, call: Call, control: Call) -> None:
        __tracebackhide__ = True
        try:
            trial = self.bench.attempt(control, PLAIN)
        except Unjudgeable as reason:
            self._not_checked(f"the valid call beside an invalid one: {reason}", is_plain=True)
            return
        if self._is_refused(trial):
            return
        if trial.error:
            self._record(trial)
            self._not_checked("the valid call beside an invalid one raises too", is_plain=True)
            return
        if "out" in call.arguments and "out" in control.forms and self._refuses_any_out(control):
            self._not_checked("the valid call beside an invalid one raises too", is_plain=True)
            return
        choices = choices_for(call, None, self.bench.adapter)
        # Expanding could drop the value that makes the call invalid.
        singles = [c for c in choices if c.value != "expanded" and c.subject != "out"]
        plain = self.bench.attempt(call, PLAIN, is_valid=False)
        self._vary(plain, [frozenset([choice]) for choice in singles])

    def _refuses_any_out(self, control: Call) -> bool:
        trial = self.bench.attempt(control, combined(Choice("form", "out")))
        if trial.poisoned:
            self._record(trial)
        return trial.error is not None

    def _vary(
        self, plain: Trial, variations: list[Variation], residents: Residents | None = None
    ) -> bool:
        """Returns whether all of them passed."""
        __tracebackhide__ = True
        trials, all_passed = {PLAIN: plain}, not plain.difference

        def verify_inputs() -> None:
            with self.bench.on_device():
                if residents and not residents.are_intact():
                    raise _InputChanged

        def attempt(variation: Variation) -> Trial:
            if variation not in trials:
                trials[variation] = trial = self.bench.attempt(
                    plain.call, variation, is_valid=plain.is_valid, residents=residents
                )
                if trial.difference and not trial.poisoned:
                    verify_inputs()
            return trials[variation]

        if plain.difference and not plain.poisoned:
            verify_inputs()
        try:
            self._record(plain)
            while variations:
                variation = variations.pop(0)
                with suppress(InvalidCall, Unjudgeable):  # The variation's values made it so.
                    trial = attempt(variation)
                    if trial.difference and not trial.poisoned:
                        if is_invalid_variation(trial):
                            continue
                        simpler = map(attempt, simpler_than(variation))
                        alike = (t for t in simpler if t.poisoned or _fail_alike(t, trial))
                        trial = next(alike, trial)
                    all_passed &= not trial.difference
                    self._record(trial)
        except Poisoned:
            if variations:
                self.ledger.unchecked["an earlier check poisoned the device"] += len(variations)
            raise
        verify_inputs()
        return all_passed

    def _record(self, trial: Trial) -> None:
        __tracebackhide__ = True
        is_transfer = trial.call.op.is_transfer and not trial.variation
        if trial.difference is None:
            self.ledger.passed(trial)
        elif trial.error and not (trial.was_set_up or is_transfer or trial.poisoned):
            # With no sizes in it, one cause reads the same in every case, and is shown once.
            what = "a variation" if trial.variation else "the arguments"
            cause = re.sub(r"\b\d+\b", "N", in_brief(trial.error))[:120]
            self._not_checked(f"cannot set up {what}: {cause}", is_plain=not trial.variation)
        elif (label(trial.variation), trial.difference.kind) in self.ledger.failing:
            self.ledger.failed(trial, trial.difference.kind)
        elif not trial.poisoned and (cause := broken_copy(trial, self.bench)):
            self._not_checked(cause, is_plain=not trial.variation)
        elif self.bench.adapter.name != "cpu" and is_pytorchs_own_bug(trial):
            self._not_checked("PyTorch's CPU gets this variation just as wrong", is_plain=False)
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
        # The plain call's failure is the one to show, even if a variation failed before it.
        is_first_plain = not trial.variation and not self._has_shown_plain
        if status in self.ledger.messages and not is_first_plain:
            return
        self._has_shown_plain |= is_first_plain
        self.ledger.messages.pop(status, None)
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
                outcome = expectations.by_pytorch(call)
                if not trial.variation <= set(choices_for(call, outcome, self.bench.adapter)):
                    return False
                again = self._again(trial, call)
            except (InvalidCall, Unjudgeable):
                return False
            if again and _fail_alike(again, trial) and not is_invalid_variation(again):
                smallest = again
            return smallest is again

        shrink(trial.call, still_fails)
        return smallest

    def _is_refused(self, plain: Trial) -> bool:
        """Whether even the simplest call with these dtypes is refused. If so, records that."""
        call, trial = plain.call, plain
        if plain.kind != "unexpected error" or plain.poisoned:
            return False
        if call.op.function and _kernel_of(call) in self._working:
            return False
        try:
            trial = self.bench.attempt(call.simplest(), PLAIN)
        except (InvalidCall, Unjudgeable):  # No simpler call is known, so later ones will tell.
            if call.op.function is None:
                return False
        if trial.poisoned:
            self._record(trial)
        if trial.error is None or trial.difference is None:
            return False
        if call.op.function:
            self._doubtful.setdefault(_kernel_of(call), []).append(plain)
        reason = f"{call.op.name} is refused for {', '.join(sorted(call.dtypes))}"
        self.ledger.refused[_some_are_refused(call)] += 1
        self.ledger.note("unsupported", f"{reason} ({in_brief(trial.error)})")
        self.ledger.excuses.append(self._excuse(trial))
        return True

    def _excuse(self, trial: Trial) -> str:
        call, declared = trial.call, self.bench.adapter.declarations
        dtypes = call.dtypes
        if call.op.function and trial.outcome:
            dtypes = dtypes | {name_of(part.dtype) for part in trial.outcome.on_device}
        if excuse := declared_excuse(declared, call.op.name, dtypes, self.ledger):
            return excuse
        if not dtypes.isdisjoint(map(name_of, LIMITED_DTYPES)):
            return "PyTorch's own support for this dtype is partial"
        if call.op.function:  # Its reference has run.
            return ""
        try:
            eval(call.forms["plain"], {"torch": torch, **call.tensors})
        except RuntimeError:
            return "the CPU refuses it too"
        return ""


def _kernel_of(call: Call) -> Hashable:
    return call.op.function, frozenset(call.dtypes)


def _some_are_refused(call: Call) -> str:
    return f"{call.op.name} is refused for some of the case's dtypes"


def _fail_alike(first: Trial, second: Trial) -> bool:
    return (first.kind, first.was_set_up, type(first.error)) == (
        second.kind,
        second.was_set_up,
        type(second.error),
    )
