"""Finding the baseline's entries for a case."""

from collections import defaultdict
from collections.abc import Sequence

from conformance.gate.baseline import Baseline, Entry
from conformance.gate.patterns import matcher, stem
from conformance.results import Case, DeviceInfo, Run

_ANY_STEM = "*"


class Expectations:
    """A baseline as it applies to one run on one device. Refuses a baseline for another."""

    def __init__(self, baseline: Baseline, device: DeviceInfo, run: Run) -> None:
        baseline.check_device(device)
        self.baseline = baseline
        self.run = run
        self.entries = [entry for entry in baseline.known if entry.applies_to(device)]
        self._exact: dict[str, list[Entry]] = defaultdict(list)
        self._patterns: dict[str, list[tuple[str, Entry]]] = defaultdict(list)
        for entry in self.entries:
            for name in entry.cases:
                if "*" in name:
                    key = _ANY_STEM if "*" in stem(name) else stem(name)
                    self._patterns[key].append((name, entry))
                else:
                    self._exact[name].append(entry)

    def entry(self, case_id: str) -> Entry | None:
        """The entry that speaks for a case that is about to run."""
        return next(iter(self.candidates(case_id)), None)

    def candidates(self, case_id: str) -> list[Entry]:
        """Every entry that matches, strongest first."""
        patterns = [*self._patterns.get(stem(case_id), ()), *self._patterns.get(_ANY_STEM, ())]
        if not patterns and case_id not in self._exact:
            return []
        found = [(case_id, entry) for entry in self._exact.get(case_id, ())]
        found += [(name, entry) for name, entry in patterns if matcher(name)(case_id)]
        found.sort(key=lambda match: self._rank(*match))
        return [entry for _, entry in found if case_id not in entry.excluded]

    def choose(self, case: Case, candidates: Sequence[Entry]) -> Entry | None:
        """The entry to judge a case by. Of those from other seeds, any that agrees will do."""
        if not candidates:
            return None
        best = candidates[0]
        if not best.run or self.same_inputs(best):
            return best
        return next((entry for entry in candidates if entry.outcome == case.status), best)

    def same_inputs(self, entry: Entry) -> bool:
        return self.baseline.same_inputs(entry, self.run)

    def names(self, case_id: str, entry: Entry) -> bool:
        """Whether the entry gives this id in full, and not only through a pattern."""
        return any(each is entry for each in self._exact.get(case_id, ()))

    def _rank(self, name: str, entry: Entry) -> tuple[int, ...]:
        return entry.run, not self.same_inputs(entry), "*" in name, not entry.when, -len(name)
