"""Decides what a case's result means for the gate, and for `diff`."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from conformance.formats.results import Case, Category, Severity, Standing
from conformance.gate.baseline import Entry
from conformance.gate.inventory import STANDINGS, standing_of
from conformance.gate.unjudged import Unchecked, how_much_less


class Context(NamedTuple):
    """Holds what the rest of the run and the baseline say about one case."""

    same_inputs: bool = True  # The run is at the entry's level and seed.
    inventoried: bool | None = None  # The baseline saw it judged. None if there is no inventory.
    standing: Standing | None = None  # How well it worked in the baseline's run, if it did.
    same_release: bool = True  # This release wrote the entry, or with none, the inventory.
    is_audit: bool = False  # A script's data may differ from one run to the next.

    @property
    def is_exact(self) -> bool:
        """Tells whether the case has met the very checks that the baseline speaks of."""
        return self.same_inputs and self.same_release


class Verdict(NamedTuple):
    """Says what the gate makes of one case. A reason with "ok" or "known" is a warning."""

    category: Category | Literal["ok", "known"]
    reason: str = ""

    @property
    def passes(self) -> bool:
        return self.category in ("ok", "known")


OK = Verdict("ok")
KNOWN = Verdict("known")
UPDATE = "Run with --update-baseline"


class _Margin(NamedTuple):
    """Says how far a severity may move and still be the same bug."""

    factor: float  # A share may grow to `factor * share + offset`.
    offset: float
    powers_of_ten: int  # The error may grow by this many.


# On the same inputs only races and unwritten memory move a severity. An error that lies near a
# power of ten can be rounded to either side of it, so one power is no change.
_ON_THE_SAME_INPUTS = _Margin(factor=2, offset=0.1, powers_of_ten=1)
# Other inputs meet the same bug more or less often, and at other values.
_ON_OTHER_INPUTS = _Margin(factor=4, offset=0.5, powers_of_ten=2)
# A failure counts as steady when it comes three times running. One that strikes a tenth of all
# checks at random does that by chance in any variation, once in a hundred times.
_OFTEN = 0.1


def classify_case(case: Case, entry: Entry | None, context: Context) -> Verdict:
    if case.status == "error":
        return Verdict("error", case.message)
    if entry and not entry.run:
        return OK if standing_of(case) else KNOWN
    if case.status == "skipped":
        return Verdict("became skipped", case.message) if context.inventoried else OK
    if case.status == "unjudged":
        return _classify_unjudged(case, entry, context)
    if standing_of(case):
        return _classify_loss(case, context) or _classify_pass(entry, context)
    if case.status == "unsupported" and case.excuse:
        is_listed = entry is not None and entry.outcome == "unsupported"
        return OK if is_listed else _classify_loss(case, context) or OK
    if entry:
        return _classify_listed_failure(case, entry, context)
    if case.status == "unsupported":
        return Verdict("undeclared unsupported", case.message)
    if case.blames_a_copy:
        reason = case.message.removeprefix("broken copy: ")
        if case.failure:  # The call alone does not show which view is broken.
            reason += f". It {case.failure.diagnosis}"
        return Verdict("broken copy", reason)
    category: Category = "failure in a new case" if context.inventoried is False else "new failure"
    return Verdict(category, f"{case.status}: {case.message}" if case.message else case.status)


def _classify_unjudged(case: Case, entry: Entry | None, context: Context) -> Verdict:
    """An entry for a failure does not accept it, or a bug could hide by going unjudged."""
    if not entry or entry.outcome != "unjudged":
        return Verdict("unjudged", case.message)
    if listed := entry.severity_by_case.get(case.id):
        is_exact = context.is_exact and not context.is_audit
        # The inventory holds the other figures.
        before = Unchecked(unjudged=listed.unjudged, open=1, free_elements=case.free_elements)
        if reason := how_much_less(case, before, on_the_same_inputs=is_exact):
            return Verdict("unjudged", reason)
    return KNOWN


def _classify_loss(case: Case, context: Context) -> Verdict | None:
    """No excuse or declaration covers the loss of what worked in the baseline's run."""
    before, now = context.standing, standing_of(case)
    if before is None:
        return None
    if now is None:
        return Verdict("stopped working", f"it worked, and is now unsupported: {case.message}")
    # Whether a case meets a deviation or a refusal depends on its inputs.
    if context.is_exact and STANDINGS.index(now) > STANDINGS.index(before):
        if now == "deviated":
            return Verdict("stopped working", f"it passed, and now deviates {case.message}")
        return Verdict("stopped working", f"it worked, and now {min(case.refused, default='')}")
    return None


def _classify_pass(entry: Entry | None, context: Context) -> Verdict:
    if not entry or not context.same_inputs:
        return OK
    if entry.outcome == "flaky":
        return Verdict("ok", "it is listed as flaky, and passed. Remove its entry if it is fixed")
    if not context.same_release:
        return Verdict("ok", f"release {entry.harness} listed it, and it passed. {UPDATE}")
    if context.inventoried is False:  # A pattern has caught a case that is newer than it.
        return OK
    return Verdict("unexpected pass", f"was {entry.outcome}. {UPDATE}")


def _classify_listed_failure(case: Case, entry: Entry, context: Context) -> Verdict:
    listed = entry.severity_by_case.get(case.id)
    if entry.outcome == "flaky" and case.status in ("flaky", "fail"):
        return _classify_flaky(case, entry, listed) if listed else KNOWN
    if case.status != entry.outcome:
        return Verdict("changed outcome", f"was {entry.outcome}, now {case.status}: {case.message}")

    kinds, warnings = set(case.kinds), []
    if not context.same_release and entry.variations and case.failing:
        # It cannot have spoken of how the variations fail that it did not pick.
        kinds = {
            kind for each in case.failing if each.name in entry.variations for kind in each.kinds
        }
    here = "at this level and seed" if context.same_release else "with this release of the harness"

    if entry.kinds and not kinds <= set(entry.kinds):
        was, now = " and ".join(entry.kinds), " and ".join(case.kinds)
        reason = f"was {was}, now {now} ({case.message})"
        if context.same_inputs or listed:
            return Verdict("changed kind", reason)
        warnings.append(f"{here} it {reason}")

    if entry.variations and (new := _new_variations(case.variations, entry.variations)):
        reason = f"now fails with {'; '.join(new)} too"
        if context.is_exact:
            return Verdict("new variation", reason)
        warnings.append(f"{here} it {reason}")  # Other inputs are put through other variations.

    if listed and case.status == "unsupported" and not case.checks:
        return Verdict(
            "worse failure", f"only some calls were refused, and now all are ({case.message})"
        )
    if listed and case.severity:
        reason = how_worse(case.severity, listed, on_the_same_inputs=context.is_exact)
        if reason:
            return Verdict("worse failure", f"{reason} ({case.message})")
    return Verdict("known", "; ".join(warnings))


def _classify_flaky(case: Case, entry: Entry, listed: Severity) -> Verdict:
    """A flaky bug may strike several times running, but its entry must not hide a steady one."""
    if case.status == "fail":
        is_elsewhere = not set(case.variations) <= set(entry.variations)
        if is_elsewhere and listed.checks < _OFTEN:
            return Verdict("changed outcome", f"was flaky, now fail: {case.message}")
        if case.severity and (reason := how_worse(case.severity, listed, on_the_same_inputs=True)):
            return Verdict("worse failure", f"{reason} ({case.message})")
    return KNOWN


def how_worse(now: Severity, before: Severity, *, on_the_same_inputs: bool) -> str:
    """Says in what `now` is clearly worse than `before`, or "" if the difference may be noise."""
    margin = _ON_THE_SAME_INPUTS if on_the_same_inputs else _ON_OTHER_INPUTS
    if now.refused > before.refused and (on_the_same_inputs or not before.refused):
        return f"{now.refused} calls are refused, and {before.refused} were"
    if now.checks > margin.factor * before.checks + margin.offset:
        return f"{now.checks:.0%} of its checks fail, and {before.checks:.1%} did"
    if now.elements > margin.factor * before.elements + margin.offset:
        return f"{now.elements:.0%} of the elements are wrong, and {before.elements:.1%} were"
    if now.error is None or before.error is None:
        return ""
    if now.error > before.error + margin.powers_of_ten:
        return f"the relative error is about 1e{now.error}, and was about 1e{before.error}"
    return ""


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
