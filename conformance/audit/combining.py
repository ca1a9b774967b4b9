"""Makes one case of those that several processes have for the same op and dtype."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from conformance.formats.results import STATUSES, Case, Severity, least_native
from conformance.formats.workload import MOST_MODULES


def combined(cases: Sequence[Case]) -> Case:
    """Shows the worst of them, and the first among equals. Their counts are added up."""
    shown = min(cases, key=_badness)
    if len(cases) == 1:
        return shown
    kinds = sorted({kind for case in cases for kind in case.kinds})
    variations = {each.name: each for case in cases for each in case.failing}
    failing = [
        replace(
            variations[name],
            kinds=sorted({k for c in cases for v in c.failing if v.name == name for k in v.kinds}),
        )
        for name in sorted(variations)
    ]
    ops = sorted({name for case in cases for name in case.aten_ops})
    declared = {name for case in cases for name in case.declared}
    return replace(
        shown,
        calls=sum(case.calls for case in cases),
        checks=sum(case.checks for case in cases),
        free_elements=sum(case.free_elements for case in cases),
        refused=_added(case.refused for case in cases),
        unchecked=_added(case.unchecked for case in cases),
        unjudged=_added(case.unjudged for case in cases),
        kinds=kinds,
        failing=failing,
        variations=sorted(variations),
        severity=_worst([case.severity for case in cases if case.severity]),
        aten_ops={
            op: least_native(case.aten_ops[op] for case in cases if op in case.aten_ops)
            for op in ops
        },
        declared={name: any(case.declared.get(name) for case in cases) for name in declared},
        observed={topic: text for case in cases for topic, text in case.observed.items()},
        modules=list(dict.fromkeys(path for case in cases for path in case.modules))[:MOST_MODULES],
    )


def _badness(case: Case) -> tuple[int, int]:
    """A refusal with no excuse fails the gate, so no pass in another process may hide it."""
    is_refused = case.status == "unsupported" and not case.excuse
    return (STATUSES.index("flaky"), 1) if is_refused else (STATUSES.index(case.status), 0)


def _added(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    return dict(sum(map(Counter, counts), Counter[str]()))


def _worst(severities: list[Severity]) -> Severity | None:
    if not severities:
        return None
    return Severity(
        checks=max(each.checks for each in severities),
        elements=max(each.elements for each in severities),
        error=max((each.error for each in severities if each.error is not None), default=None),
    )
