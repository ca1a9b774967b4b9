"""Finds the ops that a run met, or was asked for, and of which it judged no call."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated, NamedTuple

import msgspec

from conformance.formats.results import DEFAULT_SUITES, Case, Finding, Results
from conformance.gate.patterns import stem

JUDGED_LESS = "less was judged than in the baseline's run"  # How the reason for growth begins.
Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
# Figures are recorded coarsely, so that many cases share a line and noise changes none.
_STEPS = 20
_FEW_ELEMENTS = 8


def cases_of_unjudged_ops(results: Results) -> set[str]:
    """Returns the ids of the cases that answer for such ops, though their own status would pass."""
    if not _sees_whole_ops(results):
        return set()
    by_op: dict[str, list[Case]] = defaultdict(list)
    by_option: dict[str, list[Case]] = defaultdict(list)
    for case in results.cases:
        # A test that names no op has the name of its suite, whose other tests are about other ops.
        is_unnamed = case.op == case.suite and case.suite not in DEFAULT_SUITES
        by_op[stem(case.id) if is_unnamed else case.op].append(case)
        for option in case.selected_by:
            by_option[option].append(case)

    # A case that a budget left out may judge its op.
    left_out = results.run.budget.left_out if results.run.budget else {}
    unfinished = {*left_out, *(stem(case_id) for ids in left_out.values() for case_id in ids)}
    found = {
        case.id
        for op, cases in by_op.items()
        if op not in unfinished and not any(case.has_verdict for case in cases)
        for case in cases
        if lost_its_checks(case)
    }
    for cases in by_option.values():
        # Any other status is a verdict, a refusal, or a finding already.
        if all(case.status == "skipped" and case.id not in found for case in cases):
            found |= {case.id for case in cases}
    return found


def lost_its_checks(case: Case) -> bool:
    """Tells whether the case had checks to make and made none, yet has a status that passes."""
    is_excused = case.status == "unsupported" and bool(case.excuse)
    return bool(case.unjudged) and not case.checks and (case.status == "skipped" or is_excused)


def why_unjudged(case: Case) -> str:
    """Returns the commonest reason among its unjudged checks, or else its message."""
    return max(sorted(case.unjudged), key=case.unjudged.__getitem__, default=case.message)


def ops_without_a_case(results: Results) -> Iterator[Finding]:
    """Yields a finding for each op or case that an option names, and that the run left out."""
    budget = results.run.budget
    left_out = budget.ids_left_out if budget else set()
    for option in results.run.filters if left_out else ():
        if option.startswith("--case=") and (name := option.removeprefix("--case=")) in left_out:
            yield Finding(category="unjudged", reason=f"{name}: the budget left it out")
    limits = "level, filters and budget" if left_out else "level and filters"
    selecting = {option for case in results.cases for option in case.selected_by}
    # `--case` overrides `--op`, and a stored run may not say what selected a case.
    if not _sees_whole_ops(results) or not any(each.startswith("--op=") for each in selecting):
        return
    for option in results.run.filters:
        if option.startswith("--op="):
            for op in dict.fromkeys(option.removeprefix("--op=").split(",")):
                if f"--op={op}" not in selecting:
                    reason = f"{op}: the run's {limits} leave it no case"
                    yield Finding(category="unjudged", reason=reason)


def _sees_whole_ops(results: Results) -> bool:
    """Another shard may judge an op. The ranks of an audit each make calls of their own."""
    run = results.run
    return not results.why_incomplete and (bool(run.audit) or not run.is_shard)


class Unchecked(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Says how much of a case went unchecked."""

    unjudged: Share = 0.0  # The share of its checks that had a right answer, and were not made.
    open: Share = 0.0  # The share that PyTorch leaves open, or that were no valid call.
    free_elements: Annotated[int, msgspec.Meta(ge=0)] = 0
    other_inputs: bool = False  # It was measured at another level or seed than the baseline's.


class _Margin(NamedTuple):
    """Says how far a share may grow by chance."""

    of_the_share: float  # It may grow by `of_the_share * share + offset`,
    offset: float
    of_the_rest: float  # and by no more than this part of what was checked.
    fewest_checks: int  # Fewer unchecked ones than this are never growth.


_ON_THE_SAME_INPUTS = _Margin(of_the_share=0.5, offset=0.05, of_the_rest=0.5, fewest_checks=1)
# Other inputs go through other variations, and in a small case a few checks are a large share.
_ON_OTHER_INPUTS = _Margin(of_the_share=1, offset=0.3, of_the_rest=0.75, fewest_checks=4)


def measure(case: Case) -> Unchecked:
    """Returns the case's figures, rounded as a baseline records them."""
    total, free = _total(case), case.free_elements
    return Unchecked(
        unjudged=round(case.unjudged_checks / total * _STEPS) / _STEPS,
        open=round(case.open_checks / total * _STEPS) / _STEPS,
        free_elements=1 << (free - 1).bit_length() if free >= _FEW_ELEMENTS else 0,
    )


def how_much_less(case: Case, before: Unchecked, *, on_the_same_inputs: bool) -> str:
    """Says in what clearly less of the case was judged than before, or returns ""."""
    margin = _ON_THE_SAME_INPUTS if on_the_same_inputs else _ON_OTHER_INPUTS
    for count, listed, why in (
        (case.unjudged_checks, before.unjudged, why_unjudged(case)),
        (case.open_checks, before.open, "more checks were left open, or were no valid call"),
    ):
        share = count / _total(case)
        if share > _most(listed, margin) and (count >= margin.fewest_checks or not case.checks):
            figures = f"{share:.0%} of the checks of {case.id}, up from {listed:.0%}"
            return f"{JUDGED_LESS}: {why}; {figures}"
    # Other inputs may be of any size, so their counts of elements cannot be compared.
    if on_the_same_inputs and case.free_elements > _most_elements(before.free_elements):
        figures = f"{case.free_elements:,} in {case.id}, up from about {before.free_elements:,}"
        return f"{JUDGED_LESS}: more elements could hold any value; {figures}"
    return ""


def is_clearly_less(now: Unchecked, before: Unchecked) -> bool:
    """Tells whether so much less went unchecked that a baseline should record it."""
    return (
        before.unjudged > _most(now.unjudged, _ON_THE_SAME_INPUTS)
        or before.open > _most(now.open, _ON_THE_SAME_INPUTS)
        or before.free_elements > _most_elements(now.free_elements)
    )


def _total(case: Case) -> int:
    return case.checks + case.unjudged_checks + case.open_checks + sum(case.refused.values()) or 1


def _most(share: float, margin: _Margin) -> float:
    growth = min(margin.of_the_share * share + margin.offset, margin.of_the_rest * (1 - share))
    return share + max(growth, 1 / _STEPS)  # Rounding alone must never look like growth.


def _most_elements(count: int) -> int:
    return 2 * (count + _FEW_ELEMENTS)
