"""How much a run set out to cover, and whether it got there."""

from collections.abc import Iterator

from conformance.results import CORE_SUITES, Case, Finding, Results, Run


def why_incomplete(results: Results) -> str:
    ran, selected = len(results.cases), results.run.selected
    return results.run.incomplete or (f"only {ran} of {selected} cases ran" * (ran < selected))


def why_partial(run: Run) -> str:
    """What narrowed the run to less than the core suites. Empty if nothing did."""
    if run.shard and is_shard(run):
        return "shard {}/{}".format(*run.shard)
    if run.filters:
        return " ".join(run.filters)
    missing = [suite for suite in CORE_SUITES if suite not in run.suites]
    if not run.suites or not missing:
        return ""
    is_few = len(run.suites) < len(CORE_SUITES)
    return f"only {', '.join(run.suites)}" if is_few else f"without {', '.join(missing)}"


def is_shard(run: Run) -> bool:
    return run.shard is not None and run.shard[1] > 1


def run_findings(results: Results) -> Iterator[Finding]:
    """What makes a run worthless as evidence, whatever the baseline says."""
    if reason := why_incomplete(results):
        yield Finding(category="incomplete", reason=reason)
    elif not any(map(has_verdict, results.cases)):
        reason = "every case was skipped or unsupported" if results.cases else "no case ran"
        yield Finding(category="nothing judged", reason=reason)


def has_verdict(case: Case) -> bool:
    return case.status not in ("skipped", "unsupported")
