"""What changed between two runs."""

from typing import Literal, NamedTuple, cast

from conformance.gate import inventory
from conformance.gate.baseline import Entry, Outcome
from conformance.gate.extent import run_findings, why_incomplete
from conformance.gate.verdict import Context, verdict
from conformance.results import FAILING, Case, Results

Direction = Literal["regression", "failure in a new case", "fix", "other"]

# How much each status shows of a working device.
_MERIT = {"pass": 3, "deviation": 2, "unsupported": 1, "skipped": 1}


class Change(NamedTuple):
    direction: Direction
    case: str  # Empty for a change in the run as a whole.
    description: str


def changes(old: Results, new: Results) -> list[Change]:
    found = [Change("regression", "", f"{f.category}: {f.reason}") for f in run_findings(new)]
    before = {case.id: case for case in old.cases}
    same_inputs = (old.run.level, old.run.seed) == (new.run.level, new.run.seed)
    for case in new.cases:
        if change := _change(before.pop(case.id, None), case, same_inputs):
            found.append(change)
    if not why_incomplete(new):
        found += [
            Change("regression", case.id, f"{case.status} -> vanished")
            for case in before.values()
            if case.status != "skipped" and _was_due(case, old, new)
        ]
    return sorted(found, key=lambda change: change.case)


def _was_due(case: Case, old: Results, new: Results) -> bool:
    """Whether the new run was chosen in a way that would include this old case."""
    taken_with = {case.suite: inventory.SuiteInventory(tuple(old.run.filters))}
    place = inventory.Place(case.suite, case.level)
    return inventory.covers(new.run, place, taken_with)


def _change(old: Case | None, new: Case, same_inputs: bool) -> Change | None:
    step = ": ".join(filter(None, (f"{old.status if old else 'new'} -> {new.status}", new.message)))
    if old is None:
        return Change("failure in a new case", new.id, step) if new.status in FAILING else None
    if old.status in FAILING and new.status in FAILING:
        entry = Entry(
            cases=(old.id,),
            outcome=cast(Outcome, old.status),
            kinds=tuple(old.kinds),
            variations=tuple(old.variations),
        )
        result = verdict(new, entry, Context(same_inputs))
        return None if result.passes else Change("regression", new.id, result.reason)
    if old.status == new.status:
        return None
    was, now = _MERIT.get(old.status, 0), _MERIT.get(new.status, 0)
    if now < was or new.status == "skipped":
        return Change("regression", new.id, step)
    fixed = new.status in ("pass", "deviation") and old.status != "skipped"
    return Change("fix" if fixed else "other", new.id, step)
