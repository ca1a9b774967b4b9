"""The gate over a whole run."""

from collections import defaultdict
from collections.abc import Iterator

import msgspec

from conformance.gate.baseline import Baseline
from conformance.gate.matching import Comparison
from conformance.gate.unchecked import JUDGED_LESS
from conformance.gate.unjudged import ops_without_a_case
from conformance.gate.warnings import warnings
from conformance.results import (
    CATEGORIES,
    MISSING_SPELLING,
    Case,
    Category,
    Finding,
    Gate,
    Known,
    Results,
)


class Policy(msgspec.Struct, frozen=True, kw_only=True):
    """Rules that a vendor may add to the gate."""

    require_reasons: bool = False
    forbid_fallback: bool = False


LENIENT = Policy()


def evaluate_run(
    results: Results, baseline: Baseline | None = None, policy: Policy = LENIENT
) -> Gate:
    """Decide whether a run passes. Raises a `SetupError` if the baseline is another device's."""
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
    """What makes a run worthless as evidence, whatever the baseline says."""
    if reason := results.why_incomplete:
        yield Finding(category="incomplete", reason=reason)
    elif not any(case.has_verdict for case in results.cases):
        statuses = "skipped, unjudged" if results.summary["unjudged"] else "skipped"
        reason = f"every case was {statuses} or unsupported" if results.cases else "no case ran"
        yield Finding(category="nothing judged", reason=reason)


def _score(results: Results) -> float | None:
    """The share of all cases that pass with no help from a declaration."""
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
