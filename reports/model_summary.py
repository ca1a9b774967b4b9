"""What an audit or a workload says of a model: which ops are wrong, missing or slow, and where."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from conformance.formats.results import FAILING, PARTLY_JUDGED, SAMPLED_OUT, Case, Results, location
from conformance.reports.culprits import broken_copy
from conformance.reports.facts import Section, gate_of, is_of_a_model, order_of_failure
from conformance.reports.features import fallback_target
from conformance.reports.text import counted, first

_MODULES_NAMED = 3
_FEW_OPS = 5


class Followed(NamedTuple):
    """Holds an audit's cases of one sort of call."""

    maker: str  # As in "compiled graphs".
    cases: list[Case]


def sections(results: Results) -> list[Section]:
    """Empty for any other run."""
    if not is_of_a_model(results):
        return []
    cases = results.cases
    wrong = wrong_cases(results)
    wrong_ops = _by_op(wrong, wrong_op)
    found = [
        _opening(results, wrong),
        Section("Wrong ops", wrong_ops if len(wrong_ops) > 1 else []),
        Section("Missing ops", _by_op((case for case in cases if case.refused), _with_dtype)),
        Section(f"Ops that fell back to {fallback_target(results.device)}", _fallbacks(cases)),
        Section("Calls that were not judged", _not_judged(cases)),
        Section("Ops that were judged in part", _partly_judged(cases)),
    ]
    return [section for section in found if section.items]


def wrong_cases(results: Results) -> list[Case]:
    """Lists them in the order in which the script met them."""
    return sorted((c for c in results.cases if c.status in FAILING), key=order_of_failure)


def followed(results: Results) -> list[Followed]:
    """Groups an audit's cases by what made their calls, if anything but ATen ops did."""
    groups: dict[str, list[Case]] = defaultdict(list)
    for case in results.cases if results.run.audit else ():
        if maker := maker_of(case):
            groups[maker].append(case)
    return [Followed(maker, cases) for maker, cases in sorted(groups.items())]


def maker_of(case: Case) -> str:
    """Says what an audit's case is of, or gives "" for an ATen op."""
    namespace, has_one, _ = case.op.partition("::")
    if case.op == "torch.compile":
        return "compiled graphs"
    if "c10d" in namespace:
        return "collectives"
    return "" if not has_one else "Triton kernels" if namespace == "triton" else "custom ops"


def share_not_judged(results: Results) -> str:
    """Gives the share of an audit's calls, rounded up so that only none shows as 0%."""
    calls, judged = sum(c.calls for c in results.cases), sum(c.checks for c in results.cases)
    return f"{math.ceil(100 * max(calls - judged, 0) / (calls or 1))}%"


def extent(results: Results) -> str:
    """How much was judged, and how much was not."""
    cases = results.cases
    judged = sum(case.checks for case in cases)
    if not results.run.audit:
        calls = judged + sum(sum((*c.unchecked.values(), *c.refused.values())) for c in cases)
        return f"{judged:,} of {counted(calls, 'distinct call')} were judged"
    calls, ops = sum(case.calls for case in cases), {case.op for case in cases}
    judged_ops = {case.op for case in cases if case.checks}
    return (
        f"{judged:,} of {counted(calls, 'call')} were judged, "
        f"in {len(judged_ops):,} of {counted(len(ops), 'op')}"
    )


def _opening(results: Results, wrong: list[Case]) -> Section:
    if results.run.audit and not (results.cases or results.run.incomplete):
        advice = f"Does it move its tensors to the {results.device.name}?"
        return Section("Nothing to audit", [f"The script made no call on the device. {advice}"])
    if not wrong:
        early = [f"It ended early: {results.run.incomplete}"] if results.run.incomplete else []
        return Section(_title_with_no_wrong_op(results), [extent(results), *early])
    case, failure = wrong[0], wrong[0].failure
    lines = [case.message]
    if failure:
        lines = [
            location(failure.where) if failure.where else "",
            failure.call,
            *(f"{name}: {text}" for name, text in failure.arguments.items()),
            failure.detail,
            failure.diagnosis,
        ]
    rank = f", on rank {case.params['rank']}" if "rank" in case.params else ""
    return Section("First wrong op", [wrong_op(case) + rank, *filter(None, lines), extent(results)])


def _title_with_no_wrong_op(results: Results) -> str:
    if not any(case.checks for case in results.cases):
        return "No call was judged"
    if gate_of(results).unjudged:
        return "INCONCLUSIVE, since a wrong op could hide in the calls that went unjudged"
    has_gaps = any(case.unjudged for case in results.cases)
    return f"No wrong op was found{' in the calls that were judged' if has_gaps else ''}"


def wrong_op(case: Case) -> str:
    return broken_copy(case) if case.blames_a_copy else case.op


def _with_dtype(case: Case) -> str:
    return f"{case.op} for {case.params.get('dtype')}"


def _by_op(
    cases: Iterable[Case], name_of: Callable[[Case], str] = lambda case: case.op
) -> list[str]:
    modules: dict[str, dict[str, None]] = defaultdict(dict)
    for case in cases:
        where = case.failure.where if case.failure else None
        modules[name_of(case)] |= dict.fromkeys(
            [where.module] if where and where.module else case.modules
        )
    return [
        f"{name}, in {', '.join(first(list(paths), _MODULES_NAMED))}" if paths else name
        for name, paths in modules.items()
    ]


def _fallbacks(cases: list[Case]) -> list[str]:
    """If they are many, their names come first, since a summary has room for few lines."""
    lines = _by_op(case for case in cases if case.fallbacks)
    names = sorted({case.op for case in cases if case.fallbacks})
    return [f"{len(names)} ops: {', '.join(names)}", *lines] if len(names) > _FEW_OPS else lines


def _not_judged(cases: list[Case]) -> list[str]:
    calls, ops = Counter[str](), defaultdict(set)
    for case in cases:
        calls.update(case.unchecked)
        for reason in case.unchecked:
            ops[reason].add(case.op)
    return [
        f"{count:,}: {reason}"
        + ("" if reason == SAMPLED_OUT else f" ({', '.join(first(sorted(ops[reason]), 5))})")
        for reason, count in calls.most_common()
    ]


def _partly_judged(cases: list[Case]) -> list[str]:
    ops: dict[str, set[str]] = defaultdict(set)
    for case in cases:
        if PARTLY_JUDGED in case.observed:
            ops[case.observed[PARTLY_JUDGED]].add(case.op)
    return [f"{', '.join(first(sorted(names), 5))}: {why}" for why, names in ops.items()]
