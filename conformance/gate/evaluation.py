"""Applies the gate to a whole run."""

import difflib
from collections import defaultdict
from collections.abc import Iterable, Iterator

from conformance.declarations import UNSUPPORTED, short_name
from conformance.formats.results import (
    CATEGORIES,
    DEFAULT_SUITES,
    LENIENCY,
    MISSING_SPELLING,
    Case,
    Category,
    Finding,
    Gate,
    Known,
    Policy,
    Results,
)
from conformance.gate.baseline import Baseline, facts_of
from conformance.gate.matching import Comparison
from conformance.gate.patterns import matching, suite_of
from conformance.gate.unjudged import JUDGED_LESS, ops_without_a_case

# No other op of PyTorch has a name like those of these suites, as `sinh` has like `sin`.
_SUITES_OF_DISTINCT_OPS = set(DEFAULT_SUITES) - {"device"}
LENIENT = Policy()


def evaluate_run(
    results: Results, baseline: Baseline | None = None, policy: Policy = LENIENT
) -> Gate:
    """Decides whether a run passes. Raises a `SetupError` if the baseline is another device's."""
    comparison = Comparison(results, baseline)
    findings = [*run_findings(results), *_policy_findings(comparison, policy)]
    findings += ops_without_a_case(results)
    known: dict[int, Known] = {}  # By the identity of an entry or a skip.
    shared: dict[tuple[Category, str], list[tuple[Case, str]]] = defaultdict(list)
    case_warnings = []
    for case in sorted(comparison.cases, key=lambda case: case.id):
        entry = comparison.entry_for(case)
        category, reason = comparison.classify(case, entry)
        if category == "broken copy":
            shared[category, min(case.variations, default="")].append((case, reason))
        elif category == "undeclared unsupported" and case.message.startswith(MISSING_SPELLING):
            shared[category, case.message.partition(" (")[0]].append((case, reason))
        elif category == "unjudged":
            reason = f"{case.op}: {reason or 'no reason given'}"
            cause = reason.rpartition("; ")[0] if JUDGED_LESS in reason else reason
            shared[category, cause].append((case, reason))
        elif category != "ok" and category != "known":
            findings.append(Finding(category=category, case=case.id, reason=reason))
        elif reason:
            case_warnings.append(f"{case.id}: {reason}")
        if category == "known" and (listing := entry or comparison.index.skip_for(case, entry)):
            group = Known(cases=[], reason=listing.reason, link=listing.link)
            known.setdefault(id(listing), group).cases.append(case.id)
    # One finding for each of these causes, however many cases it touches.
    for (category, _), ((first, reason), *others) in shared.items():
        other_ids = [case.id for case, _ in others]
        findings.append(Finding(category=category, case=first.id, reason=reason, others=other_ids))
    findings += [
        Finding(category="vanished", case=case_id, reason="in the baseline, but not in this run")
        for case_id in comparison.vanished
    ]
    findings.sort(key=lambda finding: (CATEGORIES.index(finding.category), finding.case))
    return Gate(
        passed=not findings,
        findings=findings,
        warnings=[*warnings(comparison), *case_warnings],
        known=list(known.values()),
        entries_without_reason=len(comparison.entries_without_reason),
        score=_score(results),
    )


def run_findings(results: Results) -> Iterator[Finding]:
    """Finds what makes a run worthless as evidence, whatever the baseline says."""
    if reason := results.why_incomplete:
        yield Finding(category="incomplete", reason=reason)
    elif not any(case.has_verdict for case in results.cases):
        statuses = "skipped, unjudged" if results.summary["unjudged"] else "skipped"
        reason = f"every case was {statuses} or unsupported" if results.cases else "no case ran"
        yield Finding(category="nothing judged", reason=reason)


def _score(results: Results) -> float | None:
    """Gives the share of all cases that pass with no help from a declaration."""
    if results.run.why_partial or any(run_findings(results)):
        return None
    passes = sum(
        case.status == "pass" and not any(case.declared.values()) for case in results.cases
    )
    return passes / len(results.cases)


def _policy_findings(comparison: Comparison, policy: Policy) -> Iterator[Finding]:
    if policy.require_reasons:
        for name in comparison.entries_without_reason:
            yield Finding(category="no reason", reason=f"the baseline entry for {name}")
    if policy.forbid_fallback:
        is_compiled = "compiles" in comparison.results.device.features
        fell_back = "ran in eager mode" if is_compiled else "ran on the CPU"
        for case in comparison.results.cases:
            if case.fallbacks and case.has_verdict:
                reason = f"{', '.join(case.fallbacks)} {fell_back}"
                yield Finding(category="fallback", case=case.id, reason=reason)


def warnings(comparison: Comparison) -> list[str]:
    cases = comparison.results.cases
    return [
        *_needless_skips(comparison),
        *_vague_skips(comparison),
        *_untrue_declarations(cases),
        *_misspelt_ops(comparison.results),
        *_idle_entries(comparison),
        *sorted(f"{c.id}: {c.observed[LENIENCY]}" for c in cases if LENIENCY in c.observed),
        *sorted(f"{case.id}: {warning}" for case in cases for warning in case.warnings),
    ]


def _needless_skips(comparison: Comparison) -> Iterator[str]:
    for skip, count in comparison.index.skips.needless(comparison.results).items():
        cases = "its case passes" if count == 1 else f"its {count:,} cases pass"
        tests = f". It came from {', '.join(skip.tests)}" if skip.tests else ""
        yield f"the skip of {skip.name} is no longer needed: {cases} in this run{tests}"


def _vague_skips(comparison: Comparison) -> Iterator[str]:
    for skip in comparison.baseline.skips:
        if not (skip.tests or skip.covers):
            yield (
                f"the skip of {skip.name} names no test, so it covers only refusals. "
                'Say what it is for, as in covers = ["values"]'
            )


def _untrue_declarations(cases: Iterable[Case]) -> Iterator[str]:
    """A deviation need only show somewhere. What is unsupported must be refused everywhere."""
    held: set[str] = set()
    broken: dict[str, list[str]] = defaultdict(list)
    for case in cases:
        for name, holds in case.declared.items():
            if holds:
                held.add(name)
            else:
                broken[name].append(case.id)
    for name, ids in sorted(broken.items()):
        if name not in held or name.startswith(UNSUPPORTED):
            yield f"the declaration '{name}' proved untrue, as in {min(ids)}"


def _misspelt_ops(results: Results) -> Iterator[str]:
    """A declared op with no case may just lie outside the run, so only a near miss is reported."""
    run, declarations = results.run, results.device.declarations
    declared = {op for d in (*declarations.unsupported, *declarations.tolerances) for op in d.ops}
    declared |= {op for each in declarations.autocast for op in each.ops}
    has_every_op = "opinfo" in run.suites and not (run.why_partial or results.why_incomplete)
    ops = {c.op for c in results.cases if has_every_op or c.suite in _SUITES_OF_DISTINCT_OPS}
    matched = set(map(short_name, {case.op for case in results.cases}))
    for name in sorted(op for op in declared if short_name(op) not in matched):
        # A vendor's `npu_bincount` is another op, and no slip of the finger.
        alike = [op for op in ops if abs(len(op) - len(name)) <= 1]
        for near in difflib.get_close_matches(name.lower(), alike, n=1, cutoff=0.8):
            yield f"the declared op '{name}' matches no case. Did you mean '{near}'?"


def _idle_entries(comparison: Comparison) -> Iterator[str]:
    for entry in comparison.index.entries:
        for name in entry.cases:
            if comparison.is_idle(name, entry) or _misspelt_suite(name, comparison):
                yield f"the baseline entry {name} matches no case"
    facts = facts_of(comparison.results.device)
    asked = {name.lower() for entry in comparison.baseline.known for name in entry.when}
    for name in sorted(asked - facts.keys()):
        yield f"a baseline condition asks for '{name}', but the device has only {', '.join(facts)}"


def _misspelt_suite(name: str, comparison: Comparison) -> bool:
    """Tells whether neither a full run nor the inventory knows a case by this name."""
    results = comparison.results
    return (
        bool(comparison.sections)
        and suite_of(name) not in results.run.suites
        and not (results.run.why_partial or results.why_incomplete)
        and not any(matching(name, comparison.ids))
    )
