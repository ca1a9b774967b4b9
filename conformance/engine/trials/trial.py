"""The record of one variation of one call."""

from dataclasses import dataclass, field

import torch

from conformance.engine.calls.call import Call
from conformance.engine.calls.variations import Variation
from conformance.engine.trials.comparison import Difference, Result
from conformance.engine.trials.program import Program
from conformance.oracles.expected import Outcome
from conformance.results import Execution, Kind


@dataclass
class Trial:
    call: Call
    variation: Variation
    program: Program
    is_valid: bool
    outcome: Outcome | None  # What it is held against. None if it must raise.
    difference: Difference | None = None  # None if it passed.
    # Kept apart, or junk that now and then holds the right values would hide and show it by turns.
    is_misplaced: bool = False
    error: Exception | None = None
    was_set_up: bool = False
    poisoned: bool = False  # The device has not worked since.
    actual: list[torch.Tensor] = field(default_factory=list)  # Its results, on the CPU.
    results: list[Result] | None = None
    execution: Execution = "unknown"
    declared: dict[str, bool] = field(default_factory=dict)  # Whether each was needed to pass.

    @property
    def kind(self) -> Kind | None:
        return self.difference.kind if self.difference else None

    @property
    def kinds(self) -> set[Kind]:
        also: set[Kind] = {"placement"} if self.is_misplaced else set()
        return also | {self.difference.kind} if self.difference else also

    @property
    def result_names(self) -> list[str]:
        """For a failure to say which result is wrong. Empty if there is only the one."""
        assert self.outcome
        outcome, named = self.outcome, self.call.op.result_names
        if len(outcome.parts) == 1 and not named:
            return []
        canonical = self.call.op.canonical.partition("(")[0]
        return [
            *(named or (f"result {at}" for at in range(outcome.returned))),
            *(f"`{name}`" for name in outcome.written),
            *(f"result {at} of {canonical}" for at in range(len(outcome.parts))),
        ]


def fail_alike(simpler: Trial, trial: Trial) -> bool:
    return (
        trial.kinds <= simpler.kinds
        and simpler.was_set_up == trial.was_set_up
        and type(simpler.error) is type(trial.error)
    )
