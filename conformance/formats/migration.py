"""Brings a file of an earlier release up to date as it is read. No other code knows of those."""

import re
from collections.abc import Mapping
from typing import Any

from conformance.formats.results import Failure, Results

_FIRST_RELEASE = "0.1.0"


def migrate_results(results: Results) -> Results:
    release = tuple(map(int, re.findall(r"\d{1,6}", results.run.harness)[:2]))
    if not release:
        return results
    if release < (0, 3):
        results.run.counts_unjudged = False
        _mark_guesses(results)
    for case in results.cases if release < (0, 2) else ():
        # Refusals were counted among the checks that were not made.
        for reason in [each for each in case.unchecked if " is refused for some " in each]:
            case.refused[reason] = case.unchecked.pop(reason)
    return results


def _mark_guesses(results: Results) -> None:
    """Those releases took a case's own op for a finding, even if nothing pointed to it."""
    failures = {case.id: case.failure or Failure() for case in results.cases}
    for culprit in results.culprits:
        for case_id in culprit.cases:
            failure = failures.get(case_id, Failure())
            if failure.kernels != [culprit.op] and f"aten::{culprit.op}" not in failure.detail:
                culprit.guessed.append(case_id)
        culprit.is_confirmed &= culprit.guessed != culprit.cases


def release_of_unsigned_entries(inventory: Mapping[str, Any]) -> str:
    """Names the release of a baseline's entries that name none, or gives "" if people wrote them.

    The first release signed no entry. It is known by its inventory, which says of no case how
    well it worked.
    """
    works = (
        suite.passed or suite.deviated or suite.partly_refused or suite.harness
        for suite in inventory.values()
    )
    return _FIRST_RELEASE if inventory and not any(works) else ""
