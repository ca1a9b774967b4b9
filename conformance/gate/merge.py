"""Joins the shards of a run."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from conformance.errors import SetupError
from conformance.formats.results import Budget, Results

Named = tuple[str, Results]  # A shard, and what to call it in an error.


def merge(shards: Sequence[Named], build_id: str = "") -> Results:
    """Gives the results of one whole run. Refuses shards that do not make up one run."""
    for name, results in shards:
        if build_id not in ("", results.run.build_id):
            found = results.run.build_id or "none"
            raise SetupError(f"cannot merge: the build id of {name} is {found}, not {build_id}")
    _check_alike(shards)
    _check_numbers(shards)
    parts = sorted((results for _, results in shards), key=_number)
    cases = sorted((case for part in parts for case in part.cases), key=lambda case: case.id)
    for case_id, count in Counter(case.id for case in cases).most_common(1):
        if count > 1:
            raise SetupError(f"cannot merge: the case {case_id} appears {count} times")
    unfinished = [
        "shard {}/{}: {}".format(*_number(part), why)
        for part in parts
        if (why := part.why_incomplete)
    ]
    run = replace(
        parts[0].run,
        started=min(part.run.started for part in parts),
        seconds=max(part.run.seconds for part in parts),  # They ran side by side.
        shard=None,
        superseded="",  # It is among the reasons why the whole is incomplete.
        selected=sum(part.run.selected for part in parts),
        incomplete="; ".join(unfinished),
        budget=_joined([part.run.budget for part in parts if part.run.budget]),
        processes=dict(sum((Counter(part.run.processes) for part in parts), Counter[str]())),
    )
    return Results(device=parts[0].device, run=run, cases=cases)


def _joined(budgets: Sequence[Budget]) -> Budget | None:
    if not budgets:
        return None
    left_out: dict[str, list[str]] = defaultdict(list)
    for budget in budgets:
        for op, ids in budget.left_out.items():
            left_out[op] += ids
    return Budget(
        seconds=max(budget.seconds for budget in budgets),
        left_out={op: sorted(ids) for op, ids in sorted(left_out.items())},
        repeats=sum(budget.repeats for budget in budgets),
    )


def _number(results: Results) -> tuple[int, int]:
    return results.run.shard or (1, 1)


def _traits(results: Results) -> Mapping[str, object]:
    """Gathers what all the shards of a run have in common."""
    device, run = results.device, results.run
    return {
        "build id": run.build_id or "none",
        "device": device.name,
        "emulation": "emulated" if device.emulated else "real",
        "chip": device.chip,
        "versions": device.versions,
        "harness version": run.harness,
        "faults": sorted(device.faults),
        "declarations": device.declarations,
        "seed": run.seed,
        "level": run.level,
        "suites": sorted(run.suites),
        "filters": run.filters,
        "number of shards": _number(results)[1],
    }


def _check_alike(shards: Sequence[Named]) -> None:
    (first_name, first), *others = shards
    for name, other in others:
        for trait, wanted in _traits(first).items():
            if (found := _traits(other)[trait]) != wanted:
                values = "" if trait == "declarations" else f": {wanted} and {found}"
                raise SetupError(f"cannot merge: {first_name} and {name} differ in {trait}{values}")


def _check_numbers(shards: Sequence[Named]) -> None:
    total = _number(shards[0][1])[1]
    names: dict[int, str] = {}
    for name, results in shards:
        index = _number(results)[0]
        if not 1 <= index <= total:
            raise SetupError(f"cannot merge: {name} claims to be shard {index}/{total}")
        if index in names:
            what = f"shard {index}/{total}" if total > 1 else "a whole run, not a shard"
            raise SetupError(f"cannot merge: {names[index]} and {name} are each {what}")
        names[index] = name
    if len(names) < total:
        gap = next(index for index in range(1, total + 1) if index not in names)
        raise SetupError(f"cannot merge: shard {gap}/{total} is missing ({len(names)} given)")
