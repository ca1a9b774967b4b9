"""Which ops a run judged. It is counted from the calls that were seen, and not from a list."""

from collections import defaultdict
from collections.abc import Iterable, Set
from typing import NamedTuple

from conformance.declarations import short_name
from conformance.formats.results import (
    MODEL_SUITES,
    AtenOps,
    Case,
    Execution,
    Results,
    least_native,
)
from conformance.reports.text import counted

_PLACES: dict[Execution, str] = {
    "native": "ran natively",
    "fallback": "fell back",
    "unknown": "could not be told",
}
# The kernel behind each op of the default suites. Such a run lists no ATen ops to look one up in.
_KERNELS_OF_EXACT_OPS = {"to": "_to_copy"} | {
    name: name for name in ("bincount", "bucketize", "histc", "searchsorted")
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
    scopes = _aten(results.cases, results.run.all_aten_ops) if results.run.all_aten_ops else []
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


def own_aten_op(case: Case, aten_names: Set[str]) -> str:
    """The ATen op that a case is named for, or "" if there is none."""
    if case.op in _KERNELS_OF_EXACT_OPS:
        return _KERNELS_OF_EXACT_OPS[case.op]
    if case.suite in MODEL_SUITES:
        return case.op
    if case.op == case.suite:  # It names no op, though its suite may be called `device`.
        return ""
    return next((name for name in (case.op, short_name(case.op)) if name in aten_names), "")


def _sizes(groups: dict[str, Names]) -> list[str]:
    return [f"{len(names):,} {label}" for label, names in groups.items() if names]


def _aten(cases: list[Case], inventory: AtenOps) -> list[Scope]:
    ran: dict[str, Execution] = {}
    failed: set[str] = set()
    unjudged: Names = {}
    names = inventory.names
    for case in cases:
        own = own_aten_op(case, names)
        kernels = set(case.failure.kernels if case.failure else ())
        if _is_judged(case):
            for name, execution in case.aten_ops.items():
                if execution != "unknown" or name not in kernels:  # A failing call is not watched.
                    ran[name] = least_native([execution, ran.get(name, execution)])
        if _fails_for_its_op(case):
            failed.update(kernels | {own} if kernels or own else case.aten_ops)
        elif case.status in ("unsupported", "crash", "timeout", "unjudged"):
            unjudged[own] = _why_unjudged(case)
    ran = {**dict.fromkeys(failed, "unknown"), **ran}

    def scope(title: str, ops: set[str]) -> Scope:
        judged = ops & ran.keys()
        left_out = (ops - judged) & inventory.left_out.keys()
        places = {
            label: _names(name for name in judged if ran[name] == execution)
            for execution, label in _PLACES.items()
        }
        gaps = {"left out": {name: inventory.left_out[name] for name in sorted(left_out)}}
        if tried := (ops - judged - left_out) & unjudged.keys():
            gaps["not judged"] = {name: unjudged[name] for name in sorted(tried)}
        gaps["not reached"] = _names(ops - judged - left_out - tried)
        of_those = places | {"with a failure": _names(judged & failed)}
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
