"""Finds what changed between two runs, by gating the new with the old as its baseline."""

from typing import Literal, NamedTuple

from conformance.formats.results import FAILING, Case, Results
from conformance.gate.evaluation import run_findings
from conformance.gate.matching import Comparison
from conformance.gate.rules import Verdict
from conformance.gate.unjudged import JUDGED_LESS, ops_without_a_case
from conformance.gate.update import baseline_of

Direction = Literal["regression", "failure in a new case", "fix", "other"]


class Change(NamedTuple):
    direction: Direction
    case: str  # Empty for a change in the run as a whole.
    description: str


def changes(old: Results, new: Results) -> list[Change]:
    comparison = Comparison(new, baseline_of(old, for_device=new.device))
    before = {case.id: case for case in old.cases}
    lacking = list(ops_without_a_case(old))
    run_wide = [*run_findings(new), *(f for f in ops_without_a_case(new) if f not in lacking)]
    found = [Change("regression", "", f"{f.category}: {f.reason}") for f in run_wide]
    for case, gated in zip(new.cases, comparison.cases, strict=True):
        verdict = comparison.classify(gated, comparison.entry_for(gated))
        if change := _change(before.get(case.id), case, verdict):
            found.append(change)
    for case_id in comparison.vanished:
        found.append(Change("regression", case_id, f"{before[case_id].status} -> vanished"))
    compared = {case.id for case in new.cases}.union(comparison.vanished)
    if missing := [case for case in old.cases if case.id not in compared]:
        failures = sum(case.is_failure for case in missing)
        share = f"{len(missing):,} of the old run's {len(old.cases):,} cases"
        found.append(
            Change("other", "", f"the new run lacks {share}, of which {failures:,} failed")
        )
    return sorted(found, key=lambda change: change.case)


def _change(old: Case | None, new: Case, verdict: Verdict) -> Change | None:
    was = _status(old) if old else "new"
    step = ": ".join(filter(None, (f"{was} -> {_status(new)}", new.message)))
    if not verdict.passes and verdict.category != "unexpected pass":
        if old is None:
            return Change("failure in a new case", new.id, step)
        is_explained = old.status == new.status or verdict.category == "changed outcome"
        is_explained |= verdict.reason.startswith(JUDGED_LESS)
        return Change("regression", new.id, verdict.reason if is_explained else step)
    if old is None or old.status == new.status:
        return None
    is_fixed = old.status not in ("skipped", "unjudged") and (
        new.status == "pass" or (new.status == "deviation" and old.status != "pass")
    )
    # One that failed at a further seed passed at the run's before, too.
    is_fixed &= old.seed is None or verdict.category == "unexpected pass"
    if is_fixed and old.status in FAILING and verdict.category != "unexpected pass":
        # The gate does not take this pass for proof either.
        doubt = "that may be chance" if old.status == "flaky" else "other inputs may miss the bug"
        return Change("other", new.id, f"{step}, but {doubt}")
    return Change("fix" if is_fixed else "other", new.id, step)


def _status(case: Case) -> str:
    """A failure that a budget met at a further seed may have been there all along."""
    return case.status if case.seed is None else f"{case.status} at seed {case.seed}"
