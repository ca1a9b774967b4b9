"""The gate over a whole run."""

from collections.abc import Iterator

import msgspec

from conformance.gate.baseline import Baseline
from conformance.gate.comparison import Comparison
from conformance.gate.extent import has_verdict, run_findings, why_partial
from conformance.gate.warnings import warnings
from conformance.results import CATEGORIES, Finding, Gate, Known, Results


class Policy(msgspec.Struct, frozen=True, kw_only=True):
    """Rules that a vendor may add to the gate."""

    require_reasons: bool = False
    forbid_fallback: bool = False


LENIENT = Policy()


def judge(results: Results, baseline: Baseline | None = None, policy: Policy = LENIENT) -> Gate:
    """Decide whether a run passes. Raises a `SetupError` if the baseline is another device's."""
    comparison = Comparison(results, baseline)
    findings = [*run_findings(results), *_policy_findings(comparison, policy)]
    known: dict[int, Known] = {}
    for case in sorted(results.cases, key=lambda case: case.id):
        entry = comparison.expectations.choose(case, comparison.expectations.candidates(case.id))
        category, reason = comparison.verdict(case, entry)
        if category != "ok" and category != "known":
            findings.append(Finding(category=category, case=case.id, reason=reason))
        elif category == "known" and entry:
            group = Known(cases=[], reason=entry.reason, link=entry.link)
            known.setdefault(id(entry), group).cases.append(case.id)
    findings += [
        Finding(category="vanished", case=case_id, reason="in the baseline, but not in this run")
        for case_id in comparison.vanished
    ]
    findings.sort(key=lambda finding: (CATEGORIES.index(finding.category), finding.case))
    return Gate(
        passed=not findings,
        findings=findings,
        warnings=warnings(comparison),
        known=list(known.values()),
        entries_without_reason=len(comparison.entries_without_reason),
        score=_score(results),
    )


def _score(results: Results) -> float | None:
    """The share of all cases that pass with no help from a declaration."""
    if why_partial(results.run) or any(run_findings(results)):
        return None
    passes = sum(
        case.status == "pass" and not any(case.declared.values()) for case in results.cases
    )
    return passes / len(results.cases)


def _policy_findings(comparison: Comparison, policy: Policy) -> Iterator[Finding]:
    if policy.require_reasons:
        for entry in comparison.entries_without_reason:
            yield Finding(category="no reason", reason=f"the baseline entry for {entry.cases[0]}")
    if policy.forbid_fallback:
        for case in comparison.results.cases:
            if case.fallbacks and has_verdict(case):
                reason = f"{', '.join(case.fallbacks)} ran on the CPU"
                yield Finding(category="fallback", case=case.id, reason=reason)
