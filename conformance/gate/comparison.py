"""A run set beside its baseline: what both the gate and an update need to know."""

from functools import cached_property

from conformance.gate import inventory
from conformance.gate.baseline import Baseline, Entry
from conformance.gate.expectations import Expectations
from conformance.gate.extent import why_incomplete, why_partial
from conformance.gate.inventory import Place
from conformance.gate.patterns import matching, suite_of
from conformance.gate.verdict import Context, Verdict, verdict
from conformance.results import CORE_SUITES, Case, Results


class Comparison:
    def __init__(self, results: Results, baseline: Baseline | None) -> None:
        device = results.device
        self.results = results
        self.baseline = baseline or Baseline(device=device.name, emulated=device.emulated)
        self.expectations = Expectations(self.baseline, device, results.run)
        self.places = inventory.places(self.baseline.inventory)
        self.entries_without_reason = [
            entry for entry in self.baseline.known if not entry.reason.strip()
        ]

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
