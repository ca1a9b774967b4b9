"""Follows one device over a series of runs, with the comparison that `diff` and the gate use."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from conformance.formats.results import Case, Results
from conformance.gate.diff import Change, changes
from conformance.reports import facts

Ending = Literal["fixed", "possibly fixed", "now unsupported", "changed"]


class Point(msgspec.Struct, kw_only=True, rename="camel"):
    """Sums up one run of the series."""

    name: str  # That of its folder.
    started: str
    build: str
    passed: bool
    is_inconclusive: bool
    score: float | None
    score_text: str  # The percentage, or why there is none.
    is_comparable: bool  # It finished, and chose its cases as most of the runs did.
    passes: int
    failures: int
    crashes: int  # Among the failures, with hangs.
    fallbacks: int  # Cases.
    began: int  # Failures that the runs before did not have, or had in another way.
    fixed: int
    now_unsupported: int
    new_fallbacks: list[str]  # Ops that ran natively when they were last seen.
    changed: list[str]  # Since the run before, as in "torch 2.12.0 → 2.13.0".


class Onset(NamedTuple):
    """Says when a failure began. Runs are numbered from 0."""

    began: int
    before: int | None  # The last earlier run that judged the case, if any did.
    was_failing: bool = False  # It failed then too, but in another way or less badly.


class Episode(NamedTuple):
    """Spans the runs in which one case failed in one way, or had stopped working."""

    case: Case  # As it was in the first of them.
    onset: Onset
    description: str = ""  # What `diff` says of its beginning.
    ended: int | None = None  # The first run in which it was otherwise, if there has been one.
    ending: Ending | None = None


class Trend:
    """A run that does not have a case, or does not judge it, neither begins nor ends a failure."""

    def __init__(self, runs: Sequence[Results], names: Sequence[str] = ()) -> None:
        self.runs, self._names = runs, names
        self.episodes = _episodes(runs)
        self._counts = Counter[tuple[str | None, int | None]]()
        for episode in self.episodes:
            began = "now unsupported" if _is_excused(episode.case) else "began"
            self._counts.update([(began, episode.onset.began), (episode.ending, episode.ended)])
        [(self._usual_choice, _)] = Counter(map(_choice, runs)).most_common(1)
        minutes = [facts.start_time(results.run) for results in runs]
        self._shows_seconds = len(set(minutes)) < len(minutes)
        self.points = [self._point(at, ops) for at, ops in enumerate(_new_fallbacks(runs))]

    def changed_at(self, onset: Onset) -> list[str]:
        """Lists all that changed since the case was last judged, which may be several runs ago."""
        if onset.before is None:
            return self.points[onset.began].changed
        return differences(self.runs[onset.before], self.runs[onset.began])

    def _point(self, at: int, new_fallbacks: list[str]) -> Point:
        results = self.runs[at]
        gate = facts.gate_of(results)
        no_score = facts.why_no_score(results)[0]
        is_chosen_alike = _choice(results) == self._usual_choice
        return Point(
            name=self._names[at] if self._names else "",
            started=facts.start_time(results.run, with_seconds=self._shows_seconds),
            build=results.run.build_id,
            passed=gate.passed,
            is_inconclusive=gate.is_inconclusive,
            score=gate.score,
            score_text=no_score if gate.score is None else facts.percent(gate.score),
            is_comparable=is_chosen_alike and not results.why_incomplete,
            passes=results.summary["pass"],
            failures=sum(case.is_failure for case in results.cases),
            crashes=results.summary["crash"] + results.summary["timeout"],
            fallbacks=sum(bool(case.fallbacks) for case in results.cases),
            began=self._counts["began", at],
            fixed=self._counts["fixed", at],
            now_unsupported=self._counts["now unsupported", at],
            new_fallbacks=new_fallbacks,
            changed=differences(self.runs[at - 1], results) if at else [],
        )


def _choice(results: Results) -> object:
    """Tells apart the ways to choose cases. Any of them moves the counts with no new bug."""
    run = results.run
    cut_short = run.budget.seconds if run.budget and run.budget.left_out else None
    return run.level, *sorted(run.suites), *run.filters, cut_short


def _is_excused(case: Case) -> bool:
    return case.status == "unsupported" and not case.is_failure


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
    latest: dict[str, tuple[int, Case]] = {}  # Each case, from the last run that judged it.
    current: dict[str, Episode] = {}
    ended = []
    for at, results in enumerate(runs):
        judged = [c for c in results.cases if c.status not in ("skipped", "error", "unjudged")]
        for case, before, change in _changes(judged, latest, runs, results):
            episode = current.pop(case.id, None)
            if episode:
                ended.append(episode._replace(ended=at, ending=_ending(case, change)))
            has_stopped_working = change.direction == "regression" and case.status != "pass"
            if case.is_failure or has_stopped_working:
                was_failing = episode is not None and episode.case.is_failure
                current[case.id] = Episode(case, Onset(at, before, was_failing), change.description)
        latest.update((case.id, (at, case)) for case in judged)
    return [*ended, *current.values()]


def _changes(
    cases: list[Case], latest: dict[str, tuple[int, Case]], runs: Sequence[Results], new: Results
) -> Iterator[tuple[Case, int | None, Change]]:
    """Has `diff` compare each case that may have changed with the last run that judged it."""
    pairs: dict[int, dict[str, tuple[Case, Case]]] = defaultdict(dict)
    for case in cases:
        if case.id in latest:
            before, old = latest[case.id]
            if old.status != case.status or old.is_failure or case.is_failure:
                pairs[before][case.id] = old, case
        elif case.is_failure:
            yield case, None, Change("failure in a new case", case.id, "")
    for before, by_id in pairs.items():
        olds, news = map(list, zip(*by_id.values(), strict=True))
        found = changes(replace(runs[before], cases=olds), replace(new, cases=news))
        by_case = {change.case: change for change in found}
        for old, case in by_id.values():
            if case.id in by_case:
                yield case, before, by_case[case.id]
            elif old.is_failure != case.is_failure:  # A refusal has been declared since.
                yield case, before, Change("other", case.id, "")


def _ending(case: Case, change: Change) -> Ending:
    if change.direction == "fix":
        return "fixed"
    if change.direction == "other" and case.status in ("pass", "deviation"):
        return "possibly fixed"
    is_a_new_episode = change.direction == "regression"  # Then that one is counted as unsupported.
    return "now unsupported" if _is_excused(case) and not is_a_new_episode else "changed"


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
