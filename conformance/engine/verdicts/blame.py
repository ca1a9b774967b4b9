"""Decides whom a mismatch is against, and writes down the device's failures."""

import re
from dataclasses import dataclass

from conformance.engine.calls import expectations
from conformance.engine.calls.call import Call
from conformance.engine.calls.variations import (
    choices_for,
    label,
)
from conformance.engine.trials.bench import Bench
from conformance.engine.trials.trial import Trial, fail_alike
from conformance.engine.verdicts import repro
from conformance.engine.verdicts.alibis import (
    broken_copy,
    is_invalid_variation,
    is_pytorchs_own_bug,
)
from conformance.engine.verdicts.explanation import failure_of, in_words
from conformance.engine.verdicts.ledger import Ledger
from conformance.engine.verdicts.shrinking import shrink
from conformance.errors import in_brief
from conformance.oracles.expected import InvalidCall, Unjudgeable
from conformance.results import Status

_RETRIES = 2


class Poisoned(BaseException):
    """The device has stopped working, so the case ends. Not for a test's `except Exception`."""


@dataclass
class Blame:
    case_id: str
    bench: Bench
    ledger: Ledger
    shrinks: bool = True
    stops_at_failure: bool = False
    _has_shown_plain: bool = False

    def record(self, trial: Trial) -> None:
        __tracebackhide__ = True
        is_transfer = trial.call.op.is_transfer and not trial.variation
        if trial.difference is None:
            self.ledger.passed(trial)
        elif trial.error and not (trial.was_set_up or is_transfer or trial.poisoned):
            # With no sizes in it, one cause reads the same in every case, and is shown once.
            what = "a variation" if trial.variation else "the arguments"
            cause = re.sub(r"\b\d+\b", "N", in_brief(trial.error))[:120]
            self.ledger.not_checked(f"cannot set up {what}: {cause}", is_plain=not trial.variation)
        elif (label(trial.variation), trial.difference.kind) in self.ledger.failing:
            self.ledger.failed(trial, trial.kinds)
        elif not trial.poisoned and (cause := broken_copy(trial, self.bench)):
            self.ledger.not_checked(cause, is_plain=not trial.variation)
        elif self.bench.adapter.name != "cpu" and is_pytorchs_own_bug(trial):
            self.ledger.not_checked(
                "PyTorch's CPU gets this variation just as wrong", is_plain=False
            )
        else:
            self.lay(trial)
        if trial.poisoned or self.ledger.poisoned:
            self.ledger.poisoned = True
            raise Poisoned

    def lay(self, trial: Trial) -> None:
        """The failure is the device's. It is flaky if it does not happen again."""
        __tracebackhide__ = True
        assert trial.kind
        retries = (self._again(trial, trial.call) for _ in range(_RETRIES))
        is_flaky = any(again and not again.difference for again in retries)
        status: Status = "flaky" if is_flaky else "fail"
        self.ledger.failed(trial, ["not repeatable"] if is_flaky else trial.kinds)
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
            except (
                RuntimeError,
                IndexError,
            ):  # A suite's `canonical` need not take so small a call.
                return False
            if again and fail_alike(again, trial) and not is_invalid_variation(again):
                smallest = again
            return smallest is again

        shrink(trial.call, still_fails)
        return smallest
