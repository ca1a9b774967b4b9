"""The gate over a whole run."""

from collections.abc import Iterator
from functools import cached_property

import msgspec

from conformance.gate import inventory
from conformance.gate.baseline import Baseline, Entry, facts_of
from conformance.gate.declared import untrue_declarations
from conformance.gate.expectations import Expectations
from conformance.gate.inventory import Place
from conformance.gate.patterns import matching, suite_of
from conformance.gate.verdict import Context, Verdict, verdict
from conformance.results import (
    CATEGORIES,
    CORE_SUITES,
    LENIENCY,
    Case,
    Finding,
    Gate,
    Known,
    Results,
    Run,
)


class Policy(msgspec.Struct, frozen=True, kw_only=True):
    """Rules that a vendor may add to the gate."""

    require_reasons: bool = False
    forbid_fallback: bool = False


LENIENT = Policy()


def judge(results: Results, baseline: Baseline | None = None, policy: Policy = LENIENT) -> Gate:
    """Decide whether a run passes. Raises a `SetupError` if the baseline is another device's."""
    comparison = Comparison(results, baseline)
    findings = [*run_findings(results), *_policy_findings(comparison, policy)]
    known: dict[int, Known] = {}
    for case in sorted(results.cases, key=lambda case: case.id):
        entry = comparison.expectations.choose(case, comparison.expectations.candidates(case.id))
        category, reason = comparison.verdict(case, entry)
        if category != "ok" and category != "known":
            findings.append(Finding(category=category, case=case.id, reason=reason))
        elif category == "known" and entry:
            group = Known(cases=[], reason=entry.reason, link=entry.link)
            known.setdefault(id(entry), group).cases.append(case.id)
    findings += [
        Finding(category="vanished", case=case_id, reason="in the baseline, but not in this run")
        for case_id in comparison.vanished
    ]
    findings.sort(key=lambda finding: (CATEGORIES.index(finding.category), finding.case))
    return Gate(
        passed=not findings,
        findings=findings,
        warnings=[
            *untrue_declarations(results.cases),
            *_idle_entries(comparison),
            *sorted(
                f"{c.id}: {c.observed[LENIENCY]}" for c in results.cases if LENIENCY in c.observed
            ),
        ],
        known=list(known.values()),
        unexplained=len(comparison.unexplained),
        score=score(results),
    )


class Comparison:
    """A run set beside its baseline."""

    def __init__(self, results: Results, baseline: Baseline | None) -> None:
        device = results.device
        self.results = results
        self.baseline = baseline or Baseline(device=device.name, emulated=device.emulated)
        self.expectations = Expectations(self.baseline, device, results.run)
        self.places = inventory.places(self.baseline.inventory)
        self.unexplained = [entry for entry in self.baseline.known if not entry.reason.strip()]

    def context(self, case: Case, entry: Entry | None) -> Context:
        inventoried = case.id in self.places if self.places else None
        if entry and not inventoried and self.expectations.names(case.id, entry):
            inventoried = None  # Someone listed it by hand, so it is not news to the baseline.
        return Context(entry is None or self.expectations.same_inputs(entry), inventoried)

    def verdict(self, case: Case, entry: Entry | None) -> Verdict:
        return verdict(case, entry, self.context(case, entry))

    def covers(self, place: Place) -> bool:
        run = self.results.run
        return not self._unfinished and inventory.covers(run, place, self.baseline.inventory)

    @cached_property
    def _unfinished(self) -> str:
        return why_incomplete(self.results)

    @cached_property
    def vanished(self) -> set[str]:
        covered = set(filter(self.covers, set(self.places.values())))
        due = {case_id for case_id, place in self.places.items() if place in covered}
        missing = due.difference(case.id for case in self.results.cases)
        return {name for name in missing if not (e := self.expectations.entry(name)) or e.run}

    @cached_property
    def ids(self) -> list[str]:
        """Every case that exists, as far as the run and the inventory can tell. Sorted."""
        return sorted((self.places.keys() - self.vanished) | {c.id for c in self.results.cases})

    def is_idle(self, name: str, entry: Entry) -> bool:
        """Whether an id or a pattern matches nothing, in a run that would have shown it."""
        run = self.results.run
        place = Place(suite_of(name), entry.level or self.baseline.level or run.level)
        if "*" in place.suite:
            place = place._replace(suite=CORE_SUITES[0])
            if why_partial(run):
                return False
        return self.covers(place) and not any(matching(name, self.ids))


def why_incomplete(results: Results) -> str:
    ran, selected = len(results.cases), results.run.selected
    return results.run.incomplete or (f"only {ran} of {selected} cases ran" * (ran < selected))


def why_partial(run: Run) -> str:
    """What narrowed the run to less than the core suites. Empty if nothing did."""
    if run.shard and inventory.is_shard(run):
        return "shard {}/{}".format(*run.shard)
    if run.filters:
        return " ".join(run.filters)
    return f"only {', '.join(run.suites)}" if run.suites and {*CORE_SUITES} - {*run.suites} else ""


def score(results: Results) -> float | None:
    """The share of all cases that pass with no help from a declaration."""
    if why_partial(results.run) or any(run_findings(results)):
        return None
    passes = sum(
        case.status == "pass" and not any(case.declared.values()) for case in results.cases
    )
    return passes / len(results.cases)


def run_findings(results: Results) -> Iterator[Finding]:
    """What makes a run worthless as evidence, whatever the baseline says."""
    if reason := why_incomplete(results):
        yield Finding(category="incomplete", reason=reason)
    elif not any(map(_is_judged, results.cases)):
        reason = "every case was skipped or unsupported" if results.cases else "no case ran"
        yield Finding(category="nothing judged", reason=reason)


def _is_judged(case: Case) -> bool:
    return case.status not in ("skipped", "unsupported")


def _policy_findings(comparison: Comparison, policy: Policy) -> Iterator[Finding]:
    if policy.require_reasons:
        for entry in comparison.unexplained:
            yield Finding(category="no reason", reason=f"the baseline entry for {entry.cases[0]}")
    if policy.forbid_fallback:
        for case in comparison.results.cases:
            if case.execution == "fallback" and _is_judged(case):
                yield Finding(category="fallback", case=case.id, reason=f"{case.op} ran on the CPU")


def _idle_entries(comparison: Comparison) -> Iterator[str]:
    for entry in comparison.expectations.entries:
        for name in entry.cases:
            if comparison.is_idle(name, entry) or _misspelt_suite(name, comparison):
                yield f"the baseline entry {name} matches no case"
    facts = facts_of(comparison.results.device)
    asked = {name.lower() for entry in comparison.baseline.known for name in entry.when}
    for name in sorted(asked - facts.keys()):
        yield f"a baseline condition asks for '{name}', but the device has only {', '.join(facts)}"


def _misspelt_suite(name: str, comparison: Comparison) -> bool:
    """Whether neither a full run nor the inventory knows a case by this name."""
    results = comparison.results
    return (
        bool(comparison.places)
        and suite_of(name) not in results.run.suites
        and not (why_partial(results.run) or why_incomplete(results))
        and not any(matching(name, comparison.ids))
    )
