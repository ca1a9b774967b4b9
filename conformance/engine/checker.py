"""Puts a call through its variations."""

from collections.abc import Hashable
from contextlib import suppress

from conformance.engine.calls import expectations
from conformance.engine.calls.call import Call
from conformance.engine.calls.planning import Planner
from conformance.engine.calls.variations import (
    PLAIN,
    Choice,
    Variation,
    choices_for,
    combined,
    simpler_than,
)
from conformance.engine.trials.comparison import Difference
from conformance.engine.trials.residents import Residents
from conformance.engine.trials.trial import Trial, fail_alike
from conformance.engine.verdicts.alibis import is_invalid_variation
from conformance.engine.verdicts.blame import Blame, Poisoned
from conformance.engine.verdicts.refusals import Refusals
from conformance.oracles.expected import InvalidCall, Unjudgeable

_MOST_BYTES_KEPT = 2**22  # Every layout of a call's inputs may be on the device at once.


class _InputChanged(Exception):
    """One of the variations so far has written to an input that they share."""


class Checker:
    def __init__(self, blame: Blame, planner: Planner) -> None:
        self.bench, self.ledger = blame.bench, blame.ledger
        self._blame, self._planner, self._refusals = blame, planner, Refusals(blame)
        self._watched: set[Hashable] = set()

    def check(self, call: Call) -> Trial | None:
        """Returns the plain trial, unless the call cannot be judged."""
        __tracebackhide__ = True
        if call.op.runs_on_cpu and not call.tensors and "=card" not in call.forms["plain"]:
            self.ledger.not_checked("no argument puts the call on the device", is_plain=True)
            return None
        is_small = sum(tensor.nbytes for tensor in call.tensors.values()) <= _MOST_BYTES_KEPT
        residents = Residents() if is_small else None
        try:
            plain = self.bench.attempt(call, PLAIN, residents=residents)
        except InvalidCall as error:
            raise self.rejects(f"{error}. An invalid one goes to check_raises") from None
        except Unjudgeable as reason:
            self.ledger.not_checked(str(reason), is_plain=True)
            return None
        if self._refusals.is_refused(plain):
            return plain
        if plain.results is not None:
            self._refusals.note_working(plain)
            self._note_ops_reached(plain)
        choices = choices_for(call, expectations.by_pytorch(call), self.bench.adapter)
        if call.op.function and any(plain.declared.values()):  # No dtype is known for its `out`.
            choices = tuple(c for c in choices if c.subject not in ("form", "out"))
        variations = self._planner.plan(call, choices)
        try:
            self._vary(plain, variations.copy(), residents)
        except _InputChanged:  # Find out by which variation, with fresh inputs for each.
            plain = self.bench.attempt(call, PLAIN)
            if self._vary(plain, variations):
                plain.difference = Difference("input changed", "a variation changed an input")
                self._blame.lay(plain)
        return plain

    def rejects(self, problem: str) -> InvalidCall:
        """A suite may go on from this, but a case that makes no valid call must not pass."""
        self.ledger.note("skipped", "PyTorch has no such call for these dtypes")
        return InvalidCall(f"check needs a valid call, but {problem}.")

    def _note_ops_reached(self, plain: Trial) -> None:
        assert plain.outcome
        op = plain.call.op
        if op.aten:
            self.ledger.reached({op.aten(plain.call.arguments).partition(".")[0]: plain.execution})
        elif (op.function, plain.outcome.aten) not in self._watched:
            self._watched.add((op.function, plain.outcome.aten))
            self.ledger.reached(self.bench.ops_reached(plain))

    def check_raises(self, call: Call, control: Call) -> None:
        __tracebackhide__ = True
        try:
            trial = self.bench.attempt(control, PLAIN)
        except Unjudgeable as reason:
            self.ledger.not_checked(
                f"the valid call beside an invalid one: {reason}", is_plain=True
            )
            return
        if self._refusals.is_refused(trial):
            return
        if trial.error:
            self._blame.record(trial)
        needs_out = "out" in call.arguments and "out" in control.forms
        if trial.error or (needs_out and self._refuses_any_out(control)):
            cause = "the valid call beside an invalid one raises too"
            self.ledger.not_checked(cause, is_plain=True)
            return
        choices = choices_for(call, None, self.bench.adapter)
        # Expanding could drop the value that makes the call invalid.
        singles = [c for c in choices if c.value != "expanded" and c.subject != "out"]
        plain = self.bench.attempt(call, PLAIN, is_valid=False)
        self._vary(plain, [frozenset([choice]) for choice in singles])

    def _refuses_any_out(self, control: Call) -> bool:
        trial = self.bench.attempt(control, combined(Choice("form", "out")))
        if trial.poisoned:
            self._blame.record(trial)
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
            self._blame.record(plain)
            while variations:
                variation = variations.pop(0)
                with suppress(InvalidCall, Unjudgeable):  # The variation's values made it so.
                    trial = attempt(variation)
                    if trial.difference and not trial.poisoned:
                        if is_invalid_variation(trial):
                            continue
                        simpler = map(attempt, simpler_than(variation))
                        alike = (t for t in simpler if t.poisoned or fail_alike(t, trial))
                        trial = next(alike, trial)
                    all_passed &= not trial.difference
                    self._blame.record(trial)
        except Poisoned:
            if variations:
                self.ledger.unchecked["an earlier check poisoned the device"] += len(variations)
            raise
        verify_inputs()
        return all_passed
