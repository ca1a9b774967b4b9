"""Which ops a run judged. It is counted from the calls that were seen, and not from a list."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from conformance.formats.results import AtenOps, Case, Culprit, Execution, Results
from conformance.reports.culprits import culprits_of, own_aten_op
from conformance.reports.text import counted

_PLACES: dict[Execution, str] = {
    "native": "ran natively",
    "fallback": "fell back",
    "unknown": "could not be told",
}

Names = dict[str, str]  # Sorted, each with its reason if it needs one.


class Scope(NamedTuple):
    """A set of ops. Each is either judged or in one of `gaps`."""

    title: str
    link: str  # The page's filter that finds the cases of one name.
    judged: Names
    of_those: dict[str, Names]
    gaps: dict[str, Names]

    @property
    def total(self) -> int:
        return len(self.judged) + sum(map(len, self.gaps.values()))

    @property
    def share(self) -> str:
        return f"{len(self.judged):,} of {self.total:,} {self.title}"


class Coverage(NamedTuple):
    partial: str  # Why a whole run would have covered more. Empty if this is one.
    scopes: list[Scope]  # Empty for a run of the default suites.


def coverage(results: Results) -> Coverage:
    inventory = results.run.all_aten_ops
    scopes = _aten(results.cases, inventory, culprits_of(results)) if inventory else []
    scopes.append(_opinfo(results.cases))
    partial = results.why_incomplete or results.run.why_partial
    return Coverage(partial, [scope for scope in scopes if scope.total])


def lines(results: Results) -> list[str]:
    """For a summary: the share of each scope, and then the first of them in detail."""
    partial, scopes = coverage(results)
    if not scopes:
        return []
    suites = counted(len({case.suite for case in results.cases}), "suite")
    extent = "Partial coverage" if partial else f"Coverage by {suites}"
    first = scopes[0]
    detail = f"{len(first.judged):,} judged"
    if of_those := _sizes(first.of_those):
        detail += f" ({', '.join(of_those)})"
    return [
        f"{extent}: judged {', '.join(scope.share for scope in scopes)}.",
        f"{first.title}: {', '.join([detail, *_sizes(first.gaps)])}.",
    ]


def places(cases: list[Case]) -> dict[str, Execution]:
    """Says where each op ran. One fallback settles it, and a call that was not seen never does."""
    seen: dict[str, set[Execution]] = defaultdict(set)
    for case in cases:
        if _is_judged(case) and not case.is_of_a_contract:
            for name, execution in case.aten_ops.items():
                seen[name].add(execution)
    telling: tuple[Execution, ...] = ("fallback", "native", "unknown")
    return {name: min(executions, key=telling.index) for name, executions in seen.items()}


def _sizes(groups: dict[str, Names]) -> list[str]:
    return [f"{len(names):,} {label}" for label, names in groups.items() if names]


def _aten(cases: list[Case], inventory: AtenOps, culprits: list[Culprit]) -> list[Scope]:
    names, ran = inventory.names, places(cases)
    culprit_of = {case_id: culprit.op for culprit in culprits for case_id in culprit.cases}
    unjudged: Names = {}
    for case in cases:
        if case.status in ("fail", "flaky"):
            ran.setdefault(culprit_of.get(case.id, ""), "unknown")  # A failing call is not watched.
        elif case.status in ("unsupported", "crash", "timeout", "unjudged"):
            for name in own_aten_op(case, names), culprit_of.get(case.id, ""):
                unjudged[name] = _why_unjudged(case)
    failed = {culprit.op for culprit in culprits if culprit.is_confirmed}
    suspected = {culprit.op for culprit in culprits} - failed

    def scope(title: str, ops: set[str]) -> Scope:
        judged = ops & ran.keys()
        left_out = (ops - judged) & inventory.left_out.keys()
        of_those = {
            label: _names(name for name in judged if ran[name] == execution)
            for execution, label in _PLACES.items()
        }
        gaps = {"left out": {name: inventory.left_out[name] for name in sorted(left_out)}}
        if tried := (ops - judged - left_out) & unjudged.keys():
            gaps["not judged"] = {name: unjudged[name] for name in sorted(tried)}
        gaps["not reached"] = _names(ops - judged - left_out - tried)
        of_those["with a failure"] = _names(judged & failed)
        of_those["probably with a failure"] = _names(judged & suspected)
        return Scope(title, "aten", _names(judged), of_those, gaps)

    return [
        scope("Core ATen ops", {*inventory.core}),
        scope("ATen ops", names),
    ]


def _opinfo(cases: list[Case]) -> Scope:
    entries: dict[str, list[Case]] = defaultdict(list)
    for case in cases:
        if case.suite == "opinfo" and "op" in case.params:
            entries[case.params["op"]].append(case)
    judged: Names = {}
    failed: Names = {}
    gaps: dict[str, Names] = {"left out": {}, "not judged": {}}
    for name, own in sorted(entries.items()):
        if any(_is_judged(case) and case.checks for case in own):
            judged[name] = ""
            if any(map(_fails_for_its_op, own)):
                failed[name] = ""
        elif own[0].id.startswith("opinfo/left_out["):
            gaps["left out"][name] = own[0].message
        else:
            gaps["not judged"][name] = "; ".join(sorted(set(map(_why_unjudged, own))))
    return Scope("OpInfo entries", "opinfo", judged, {"with a failure": failed}, gaps)


def _is_judged(case: Case) -> bool:
    return case.has_verdict and case.status not in ("crash", "timeout")  # These leave no result.


def _fails_for_its_op(case: Case) -> bool:
    return case.status in ("fail", "flaky") and not case.blames_a_copy


def _why_unjudged(case: Case) -> str:
    if case.status == "unsupported":  # The message is the device's own, and differs by dtype.
        return f"unsupported: {case.excuse or 'not declared'}"
    if case.status in ("skipped", "unjudged"):
        return f"{case.status}: {case.message or 'no reason given'}"
    return "no check was made" if case.status in ("pass", "deviation") else case.status


def _names(names: Iterable[str]) -> Names:
    return dict.fromkeys(sorted(names), "")
