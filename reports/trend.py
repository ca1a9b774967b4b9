"""How one device did over a series of runs, and in which run each failure began."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from conformance.formats.results import Results
from conformance.reports import facts


class Point(msgspec.Struct, kw_only=True, rename="camel"):
    """One run of the series."""

    started: str
    build: str
    passed: bool
    is_inconclusive: bool
    score: float | None
    score_text: str  # The percentage, or why there is none.
    is_whole: bool  # If not, its counts cannot be compared with those of other runs.
    failures: int
    fallbacks: int  # Cases.
    began: int  # Failures that the runs before did not have.
    ended: int
    new_fallbacks: list[str]  # Ops that ran natively when they were last seen.
    changed: list[str]  # Since the run before, as in "torch 2.12.0 → 2.13.0".


class Onset(NamedTuple):
    """When a failure began. Runs are numbered from 0."""

    began: int
    last_good: int | None  # The last run that judged the case and saw no failure, if any did.


class Episode(NamedTuple):
    """The runs in which one case failed, with no good run between them."""

    case: str
    onset: Onset
    ended: int | None  # The first good run after it. None if there has been none.


class Trend:
    """A run that does not have a case, or does not judge it, neither begins nor ends a failure."""

    def __init__(self, runs: Sequence[Results]) -> None:
        self._runs = runs
        self.episodes = _episodes(runs)
        began = Counter(episode.onset.began for episode in self.episodes)
        ended = Counter(episode.ended for episode in self.episodes)
        self.points = [
            self._point(at, began[at], ended[at], ops)
            for at, ops in enumerate(_new_fallbacks(runs))
        ]

    def changed_at(self, onset: Onset) -> list[str]:
        """All that changed since the last good run, which need not be the run before."""
        if onset.last_good is None:
            return self.points[onset.began].changed
        return differences(self._runs[onset.last_good], self._runs[onset.began])

    def _point(self, at: int, began: int, ended: int, new_fallbacks: list[str]) -> Point:
        results = self._runs[at]
        gate = facts.gate_of(results)
        no_score = facts.why_no_score(results)[0]
        return Point(
            started=facts.start_time(results.run),
            build=results.run.build_id,
            passed=gate.passed,
            is_inconclusive=gate.is_inconclusive,
            score=gate.score,
            score_text=no_score if gate.score is None else facts.percent(gate.score),
            is_whole=not (results.why_incomplete or results.run.why_partial),
            failures=sum(case.is_failure for case in results.cases),
            fallbacks=sum(bool(case.fallbacks) for case in results.cases),
            began=began,
            ended=ended,
            new_fallbacks=new_fallbacks,
            changed=differences(self._runs[at - 1], results) if at else [],
        )


def differences(old: Results, new: Results) -> list[str]:
    """The versions and settings in which two runs differ."""
    before, after = _setup(old), _setup(new)
    return [
        f"{name} {before.get(name) or 'none'} → {after.get(name) or 'none'}"
        for name in before | after
        if before.get(name, "") != after.get(name, "")
    ]


def _setup(results: Results) -> dict[str, str]:
    device, run = results.device, results.run
    return device.versions | {
        "harness": run.harness,
        "chip": device.chip,
        "cards": str(device.cards),
        "faults": ", ".join(device.faults),
        "level": run.level,
        "seed": str(run.seed),
        "suites": ", ".join(run.suites),
    }


def _episodes(runs: Sequence[Results]) -> list[Episode]:
    last_good: dict[str, int] = {}
    failing: dict[str, Onset] = {}
    ended = []
    for at, results in enumerate(runs):
        for case in results.cases:
            if case.is_failure:
                failing.setdefault(case.id, Onset(at, last_good.get(case.id)))
            elif case.status not in ("skipped", "error", "unjudged"):
                last_good[case.id] = at
                if case.id in failing:
                    ended.append(Episode(case.id, failing.pop(case.id), at))
    return [*ended, *(Episode(case_id, onset, None) for case_id, onset in failing.items())]


def _new_fallbacks(runs: Sequence[Results]) -> list[list[str]]:
    """For each run, the ops that fell back in a case in which they last ran natively."""
    ran_natively: set[tuple[str, str]] = set()
    found = []
    for results in runs:
        ops = set()
        for case in results.cases:
            for op, execution in case.aten_ops.items():
                if execution == "native":
                    ran_natively.add((case.id, op))
                elif execution == "fallback" and (case.id, op) in ran_natively:
                    ran_natively.remove((case.id, op))
                    ops.add(op)
        found.append(sorted(ops))
    return found
