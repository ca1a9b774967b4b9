"""The one function that decides what a case's result means for the gate."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from conformance.gate.baseline import Entry
from conformance.results import Case, Category


class Context(NamedTuple):
    """What the rest of the run and the baseline say about one case."""

    same_inputs: bool = True  # The run is at the entry's level and seed.
    inventoried: bool | None = None  # The baseline saw it judged. None if there is no inventory.


class Verdict(NamedTuple):
    category: Category | Literal["ok", "known"]
    reason: str = ""

    @property
    def passes(self) -> bool:
        return self.category in ("ok", "known")


OK = Verdict("ok")
KNOWN = Verdict("known")


def verdict(case: Case, entry: Entry | None, context: Context) -> Verdict:
    if case.status in ("pass", "deviation"):
        return _of_a_pass(entry, context)
    if entry and not entry.run:
        return KNOWN
    if case.status == "skipped":
        return Verdict("became skipped", case.message) if context.inventoried else OK
    if case.status == "unsupported" and case.excuse:
        return OK
    if entry:
        return _of_a_listed_failure(case, entry, context)
    if case.status == "unsupported":
        return Verdict("undeclared unsupported", case.message)
    category: Category = "failure in a new case" if context.inventoried is False else "new failure"
    return Verdict(category, f"{case.status}: {case.message}" if case.message else case.status)


def _of_a_pass(entry: Entry | None, context: Context) -> Verdict:
    if not entry or not entry.run or entry.outcome == "flaky" or not context.same_inputs:
        return OK
    if context.inventoried is False:  # A pattern has caught a case that is newer than it.
        return OK
    return Verdict("unexpected pass", f"was {entry.outcome}. Run with --update-baseline")


def _of_a_listed_failure(case: Case, entry: Entry, context: Context) -> Verdict:
    if entry.outcome == "flaky" and case.status in ("flaky", "fail"):
        return KNOWN
    if case.status != entry.outcome:
        return Verdict("changed outcome", f"was {entry.outcome}, now {case.status}: {case.message}")
    if not context.same_inputs:  # Other inputs may show the same bug in other ways.
        return KNOWN
    if entry.kinds and not set(case.kinds) <= set(entry.kinds):
        was, now = " and ".join(entry.kinds), " and ".join(case.kinds)
        return Verdict("changed kind", f"was {was}, now {now} ({case.message})")
    if entry.variations and (new := _new_variations(case.variations, entry.variations)):
        return Verdict("new variation", f"now fails with {'; '.join(new)} too")
    return KNOWN


def _new_variations(now: Sequence[str], before: Sequence[str]) -> list[str]:
    """A case lists only its smallest, so a fix may uncover ones that they hid."""
    fixed = [_conditions(name) for name in before if name not in now]
    return [
        name
        for name in now
        if name not in before and not any(smaller < _conditions(name) for smaller in fixed)
    ]


def _conditions(variation: str) -> set[str]:
    return set(variation.split("+")) - {"plain"}
