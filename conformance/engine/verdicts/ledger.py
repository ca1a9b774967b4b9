"""Adds up the checks of one case."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import msgspec

from conformance.engine.calls.variations import label
from conformance.engine.trials.trial import Trial
from conformance.results import (
    FAILING,
    STATUSES,
    Case,
    Execution,
    Failure,
    Kind,
    Status,
    least_native,
)


def worst(statuses: Iterable[Status]) -> Status:
    return min(statuses, key=STATUSES.index)


@dataclass
class Ledger:
    checks: int = 0
    messages: dict[Status, str] = field(default_factory=dict)  # The first for each status seen.
    failure: Failure | None = None
    repro: str = ""
    counterexample: str = ""
    failing: set[tuple[str, Kind]] = field(default_factory=set)  # Variation and kind.
    excuses: list[str] = field(default_factory=list)  # One for each refusal, "" if it has none.
    unchecked: Counter[str] = field(default_factory=Counter)
    refused: Counter[str] = field(default_factory=Counter)  # Unchecked, if the status hides them.
    declared: dict[str, bool] = field(default_factory=dict)
    observed: dict[str, str] = field(default_factory=dict)
    aten_ops: dict[str, Execution] = field(default_factory=dict)
    poisoned: bool = False
    mismatches: int = 0

    def note(self, status: Status, message: str = "") -> None:
        self.messages.setdefault(status, message)

    def not_checked(self, reason: str, *, is_plain: bool) -> None:
        self.unchecked[reason] += 1
        if is_plain:
            self.note("skipped", reason)

    def reached(self, ops: Mapping[str, Execution]) -> None:
        for name, execution in ops.items():
            self.aten_ops[name] = least_native([execution, self.aten_ops.get(name, "native")])

    def passed(self, trial: Trial) -> None:
        self.checks += 1
        for name, was_needed in trial.declared.items():
            self.declared[name] = self.declared.get(name, False) or was_needed
        if needed := [name for name, was_needed in trial.declared.items() if was_needed]:
            self.note("deviation", f"as declared: {', '.join(needed)}")
        self.note("pass")
        if not trial.variation and trial.results and trial.outcome:
            for freedom in trial.outcome.parts[0].freedoms:
                if freedom.topic not in self.observed and freedom.where.any():
                    self.observed[freedom.topic] = freedom.choice(trial.results[0].values)

    def failed(self, trial: Trial, kinds: Iterable[Kind]) -> None:
        self.checks += 1
        self.mismatches += 1
        self.failing.update((label(trial.variation), kind) for kind in kinds)

    def explain(self, status: Status, failure: Failure, repro: str) -> None:
        """Keep the case's first failure, unless this one is steady and that one was flaky."""
        if status in self.messages:
            return
        call = f"{failure.call}: " if failure.call else ""
        self.note(status, f"{failure.kind}: {call}{failure.detail.partition(chr(10))[0]}")
        if status == worst(self.messages):
            self.failure, self.repro = failure, repro

    def into(self, case: Case) -> Case:
        status = worst(self.messages)
        return msgspec.structs.replace(
            case,
            status=status,
            message=self.messages[status],
            checks=self.checks,
            aten_ops=dict(sorted(self.aten_ops.items())),
            failure=self.failure,
            kinds=sorted({kind for _, kind in self.failing}),
            variations=sorted({variation for variation, _ in self.failing}),
            counterexample=self.counterexample if status in FAILING else "",
            excuse=min(self.excuses, key=bool, default="") if status == "unsupported" else "",
            unchecked=dict(
                self.unchecked + (Counter() if status == "unsupported" else self.refused)
            ),
            declared=self.declared,
            observed=self.observed,
        )
