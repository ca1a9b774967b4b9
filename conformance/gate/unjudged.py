"""Finds the ops that a run met, or was asked for, and of which it judged no call."""

from collections import defaultdict
from collections.abc import Iterator

from conformance.gate.patterns import stem
from conformance.results import CORE_SUITES, Case, Finding, Results


def cases_of_unjudged_ops(results: Results) -> set[str]:
    """Return the ids of the cases that answer for such ops, though their own status would pass."""
    if not _sees_whole_ops(results):
        return set()
    by_op: dict[str, list[Case]] = defaultdict(list)
    by_option: dict[str, list[Case]] = defaultdict(list)
    for case in results.cases:
        # A test that names no op has the name of its suite, whose other tests are about other ops.
        is_unnamed = case.op == case.suite and case.suite not in CORE_SUITES
        by_op[stem(case.id) if is_unnamed else case.op].append(case)
        for option in case.selected_by:
            by_option[option].append(case)

    found = {
        case.id
        for cases in by_op.values()
        if not any(case.has_verdict for case in cases)
        for case in cases
        if lost_its_checks(case)
    }
    for cases in by_option.values():
        # Any other status is a verdict, a refusal, or a finding already.
        if all(case.status == "skipped" and case.id not in found for case in cases):
            found |= {case.id for case in cases}
    return found


def lost_its_checks(case: Case) -> bool:
    """Tell whether the case had checks to make and made none, yet has a status that passes."""
    is_excused = case.status == "unsupported" and bool(case.excuse)
    return bool(case.unjudged) and not case.checks and (case.status == "skipped" or is_excused)


def why_unjudged(case: Case) -> str:
    """Return the commonest reason among its unjudged checks, or else its message."""
    return max(sorted(case.unjudged), key=case.unjudged.__getitem__, default=case.message)


def ops_without_a_case(results: Results) -> Iterator[Finding]:
    """Yield a finding for each op that `--op` names, and whose cases the run all left out."""
    selecting = {option for case in results.cases for option in case.selected_by}
    # `--case` overrides `--op`, and earlier releases did not say what selected a case.
    if not _sees_whole_ops(results) or not any(each.startswith("--op=") for each in selecting):
        return
    for option in results.run.filters:
        if option.startswith("--op="):
            for op in dict.fromkeys(option.removeprefix("--op=").split(",")):
                if f"--op={op}" not in selecting:
                    reason = f"{op}: the run's level and filters leave it no case"
                    yield Finding(category="unjudged", reason=reason)


def _sees_whole_ops(results: Results) -> bool:
    """Another shard may judge an op. The ranks of an audit each make calls of their own."""
    run = results.run
    return not results.why_incomplete and (bool(run.audit) or not run.is_shard)
