"""What every summary says about a run, as plain text that each format escapes in its own way."""

import math
import shlex
from collections import Counter, defaultdict
from typing import NamedTuple

from msgspec.structs import replace

from conformance.formats.results import (
    MODEL_SUITES,
    STATUSES,
    Case,
    DeviceInfo,
    Finding,
    Gate,
    Known,
    Results,
    Run,
    Status,
)
from conformance.gate import evaluate_run
from conformance.reports import portability
from conformance.reports.features import fallback_target
from conformance.reports.text import counted, first

EMULATED = "EMULATED: this run is no evidence about hardware."
MOST_SUITES = 20


class Section(NamedTuple):
    title: str
    items: list[str]


def gate_of(results: Results) -> Gate:
    return results.gate or evaluate_run(results)


def known_by_case(gate: Gate) -> dict[str, Known]:
    return {case_id: entry for entry in gate.known for case_id in entry.cases}


def identity(device: DeviceInfo, run: Run) -> dict[str, str]:
    """What ran, and how."""
    versions = device.versions | ({"harness": run.harness} if run.harness else {})
    state = "emulated" if device.emulated else "real"
    about = [state, device.chip.removeprefix(f"{state} "), counted(device.cards, "card")]
    chosen = [f"level {run.level}", f"seed {run.seed}", *_narrowings(run)]
    if run.audit:
        chosen = [f"audit of {run.audit}", f"rank {run.shard[0] - 1}" if run.shard else ""]
    facts = {
        "device": f"{device.name} ({', '.join(filter(None, about))})",
        "versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
        "run": ", ".join(filter(None, chosen)),
        "build": run.build_id,
        "faults": ", ".join(device.faults),
    }
    return {name: text for name, text in facts.items() if text}


def _narrowings(run: Run) -> list[str]:
    """Lists all that made the run partial, since `why_partial` gives only the first."""
    unsharded = replace(run, shard=None)
    unfiltered = replace(unsharded, filters=[])
    steps = run, unsharded, unfiltered, replace(unfiltered, budget=None)
    return list(dict.fromkeys(step.why_partial for step in steps))


def start_time(run: Run, *, with_seconds: bool = False) -> str:
    """Gives it in UTC."""
    return run.started[: 19 if with_seconds else 16].replace("T", " ")


def table(results: Results) -> list[list[str]]:
    """Cases by suite and status: a row of titles, the suites, and the total."""
    counts: dict[str, Counter[Status]] = defaultdict(Counter)
    for case in results.cases:
        counts[case.suite][case.status] += 1
    rows = sorted(counts.items())
    if len(rows) > MOST_SUITES:
        rows[MOST_SUITES:] = [("others", sum((row for _, row in rows[MOST_SUITES:]), Counter()))]
    rows.append(("total", Counter(results.summary)))
    shown: list[Status] = ["pass", *(s for s in STATUSES if s != "pass" and results.summary[s])]
    return [["suite", *shown], *([name, *(f"{row[s]:,}" for s in shown)] for name, row in rows)]


def percent(score: float) -> str:
    """Rounded down, so that only a perfect run shows 100%."""
    return f"{math.floor(score * 1000) / 10}%"


def why_no_score(results: Results) -> tuple[str, str]:
    """What stands in the score's place, and the cause if there is more to say."""
    if cause := results.why_incomplete:
        return "incomplete run", cause
    if results.run.audit:
        return "audit", ""
    if cause := results.run.why_partial:
        return "partial run", cause
    return "nothing judged", ""


def totals(results: Results, gate: Gate) -> str:
    checks = counted(sum(case.checks for case in results.cases), "check")
    if gate.score is not None:
        score = f"Score: {percent(gate.score)} at level {results.run.level}."
    elif results.run.audit:
        score = "An audit has no score."
    elif results.run.why_partial:
        score = "No score: this is a partial run."
    else:
        score = "No score: the run is incomplete, or judged nothing."
    return f"{checks} in {counted(len(results.cases), 'case')}. {score}"


def budget(results: Results) -> list[str]:
    """Says what `--budget` left out, or what it did with the time that remained."""
    if (spent := results.run.budget) is None:
        return []
    lead = f"The budget of {spent.name}"
    if not spent.left_out:
        again = f" Cases then ran {counted(spent.repeats, 'more time')}, with new seeds."
        return [f"{lead} left out no case.{again if spent.repeats else ''}"]
    suites = Counter(case_id.partition("/")[0] for case_id in spent.ids_left_out)
    largest = sorted(suites, key=lambda suite: (-suites[suite], suite))
    by_suite = ", ".join(first([f"{suite} {suites[suite]:,}" for suite in largest], 6))
    total = counted(suites.total() + len(results.cases), "case")
    lines = [f"{lead} left out {suites.total():,} of {total}: {by_suite}."]
    if ops := sorted(spent.left_out.keys() - {case.op for case in results.cases}):
        lines.append(f"No case ran for {counted(len(ops), 'op')}: {', '.join(first(ops, 8))}.")
    return lines


def verdict(results: Results, gate: Gate) -> str:
    counts = Counter(finding.category for finding in gate.findings)
    parts = [f"{category}: {count:,}" for category, count in counts.items()]
    if known := sum(len(group.cases) for group in gate.known):
        parts.append(f"known to the baseline: {known:,}")
    if left_out := len(results.run.budget.ids_left_out) if results.run.budget else 0:
        parts.append(f"left out: {left_out:,} of {counted(left_out + len(results.cases), 'case')}")
    emulated = " on an EMULATED device" if results.device.emulated else ""
    why = f" ({', '.join(parts)})" if parts else ""
    headline = f"Gate {'passed' if gate.passed else 'FAILED'}{emulated}"
    if gate.is_inconclusive:
        return f"{headline}: the run is INCONCLUSIVE{why}"
    return f"{headline}{why}{'. Part of the run is INCONCLUSIVE' if gate.unjudged else ''}"


def describe(finding: Finding) -> str:
    if finding.category == "broken copy":  # The copy is what to name, and no one case.
        return f"{finding.reason}. This copy corrupted {counted(len(finding.cases), 'case')}"
    if finding.category == "unjudged" and finding.others:  # The reason names the op.
        return f"{finding.reason} ({counted(len(finding.cases), 'case')})"
    if finding.category == "unjudged" and finding.case:
        return finding.reason + ("" if finding.case in finding.reason else f" ({finding.case})")
    return ": ".join(filter(None, (finding.case, finding.reason)))


def findings(gate: Gate) -> list[Section]:
    groups: dict[str, list[str]] = defaultdict(list)
    for finding in gate.findings:
        groups[finding.category].append(describe(finding))
    return [Section(category.capitalize(), items) for category, items in groups.items()]


def is_of_a_model(results: Results) -> bool:
    """Whether it is an audit, or a run of workloads alone."""
    suites = results.run.suites
    return bool(suites) and set(suites) <= set(MODEL_SUITES)


def notes(results: Results, gate: Gate) -> list[Section]:
    """What does not fail the gate, but qualifies a pass."""
    fallback = sorted({name for case in results.cases for name in case.fallbacks})
    declared = results.device.declarations
    baseline = [gate.update] if gate.update else []
    if gate.entries_without_reason:
        baseline.append(
            f"{counted(gate.entries_without_reason, 'entry', 'entries')} without a reason"
        )
    of_calls = [
        Section("Refused", [f"{n.text}: {n.subject}" for n in portability.refused(results)]),
        Section("Not checked", [f"{n.text}: {n.subject}" for n in portability.unchecked(results)]),
        Section("Skipped", [f"{n.text}: {n.subject}" for n in portability.skipped(results)]),
        Section(
            f"Fell back to {fallback_target(results.device)}",
            [", ".join(first(fallback, 12))] if fallback else [],
        ),
    ]
    sections = [
        *([] if is_of_a_model(results) else of_calls),  # Its own summary says all that.
        Section(
            "Never asked", [f"{n.subject}: {n.text}" for n in portability.never_asked(results)]
        ),
        Section("Declared deviations", [f"{d.name}: {d.reason}" for d in declared.deviations]),
        Section(
            "Declared tolerances",
            [f"{each.ulp} ulp for {each.name}: {each.reason}" for each in declared.tolerances],
        ),
        Section("Declared autocast", [f"{each.name}: {each.reason}" for each in declared.autocast]),
        Section("Warnings", gate.warnings),
        Section("Baseline", baseline),
    ]
    return [section for section in sections if section.items]


def rerun_prefix(results: Results) -> str:
    """For an audit, the whole command. No case of it can run alone."""
    options = results.run.rerun or [f"--device={results.device.name}"]
    if audited := results.run.audit:
        target = audited.split(" ", 1) if audited.startswith("-m ") else [audited]
        return shlex.join(["conformance", "audit", *options, *target])
    return shlex.join(["pytest", *options])


def rerun(results: Results, case: Case) -> str:
    if results.run.audit:
        return rerun_prefix(results)
    seeds = [] if case.seed is None else [f"--seed={case.seed}"]  # The last one given counts.
    return f"{rerun_prefix(results)} {shlex.join([*seeds, f'--case={case.id}'])}"


def first_to_rerun(results: Results, gate: Gate) -> Case | None:
    """The first case that fails the gate, and would fail with no baseline and no policy too."""
    passing_alone = "unexpected pass", "vanished", "fallback"
    cases = {case.id: case for case in results.cases}
    ids = (each.case for each in gate.findings if each.category not in passing_alone)
    found = list(filter(None, map(cases.get, ids)))
    failures = [case for case in found if case.is_failure]  # Only these have a script.
    return min(failures or found, key=order_of_failure, default=None)


def order_of_failure(case: Case) -> int:
    """When an audited script met it. It is 0 for any other case."""
    return case.failure.where.call if case.failure and case.failure.where else 0
