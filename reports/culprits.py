"""Ranks the ATen kernels that explain a run's failures, so that a vendor knows where to start."""

import math
import re
from collections import Counter, defaultdict

from conformance.reports import facts
from conformance.reports.causes import symptom_of
from conformance.results import MODEL_SUITES, Case, Culprit, Results

_NAMED_OP = re.compile(r"\baten::(\w+)")
# The kernel behind each op of the core suites. Such a run lists no ATen ops to look a name up in.
_CORE_KERNELS = {"to": "_to_copy"} | {
    name: name for name in ("bincount", "bucketize", "histc", "searchsorted")
}


def culprits_of(results: Results) -> list[Culprit]:
    """Those in the results. A file from an earlier release has none, so they are ranked now."""
    return results.culprits or rank(results)


def rank(results: Results) -> list[Culprit]:
    """Those with new failures come first, and then those that explain the most."""
    inventory = results.run.all_aten_ops
    aten_names = {*inventory.core, *inventory.other} if inventory else set()
    failures = [case for case in results.cases if case.is_failure]
    suspects = {case.id: _suspects(case, aten_names) for case in failures}
    confirmed = {names[0] for names in suspects.values() if len(names) == 1}
    failed = Counter(name for names in suspects.values() for name in names)
    passed = Counter(name for c in results.cases if c.status == "pass" for name in c.aten_ops)

    def likelihood(name: str) -> tuple[bool, float, str]:
        # Ochiai's coefficient, without its constant factor.
        return name in confirmed, failed[name] / math.sqrt(failed[name] + passed[name]), name

    explained: dict[str, list[Case]] = defaultdict(list)
    for case in failures:
        if suspects[case.id]:
            explained[max(suspects[case.id], key=likelihood)].append(case)
    known = facts.known_by_case(facts.gate_of(results))
    found = [
        Culprit(
            op=name,
            cases=[case.id for case in sorted(cases, key=lambda case: _complexity(case, name))],
            symptom=symptom_of(cases),
            new=sum(case.id not in known for case in cases),
            is_confirmed=name in confirmed,
        )
        for name, cases in explained.items()
    ]
    return sorted(found, key=lambda c: (-c.new, -len(c.cases), not c.is_confirmed, c.op))


def _suspects(case: Case, aten_names: set[str]) -> list[str]:
    """The kernels that could be at fault, by the best evidence that the case holds."""
    if case.blames_a_copy:
        return ["as_strided" if "copy=view" in case.variations else "_to_copy"]
    if named := _NAMED_OP.search(case.message):
        return [named[1]]
    if case.failure and case.failure.kernels:
        return case.failure.kernels
    if case.aten_ops:
        return list(case.aten_ops)
    if case.op in _CORE_KERNELS:
        return [_CORE_KERNELS[case.op]]
    return [case.op] if case.op in aten_names or case.suite in MODEL_SUITES else []


def _complexity(case: Case, kernel: str) -> tuple[object, ...]:
    return case.failure is None, case.op != kernel, len(case.aten_ops), case.id
