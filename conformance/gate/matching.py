"""Matches the cases of a run with what a baseline says about each."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import chain, product

from msgspec.structs import replace

from conformance.formats.results import (
    DEFAULT_SUITES,
    Case,
    DeviceInfo,
    Kind,
    Results,
    Run,
    Standing,
)
from conformance.gate import inventory
from conformance.gate.baseline import Baseline, Entry
from conformance.gate.inventory import Section
from conformance.gate.patterns import matcher, matching, stem, suite_of
from conformance.gate.rules import KNOWN, UPDATE, Context, Verdict, classify_case
from conformance.gate.skips import Skip, SkipIndex
from conformance.gate.unjudged import (
    cases_of_unjudged_ops,
    how_much_less,
    lost_its_checks,
    why_unjudged,
)

_ANY_STEM = "*"


class BaselineIndex:
    """Applies a baseline to one run on one device. It refuses a baseline for another device."""

    def __init__(self, baseline: Baseline, device: DeviceInfo, run: Run) -> None:
        baseline.check_device(device)
        self.baseline = baseline
        self.run = run
        self.entries = [entry for entry in baseline.known if entry.applies_to(device)]
        self.skips = SkipIndex(baseline.skips, device)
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
        """Finds the entry that speaks for a case that is about to run."""
        return next(iter(self.candidates(case_id)), None)

    def skip_for(self, case: Case, entry: Entry | None) -> Skip | None:
        """Returns the skip that accounts for a failure of which the baseline knows nothing else."""
        skip = None if entry else self.skips.covering(case)
        return skip if skip and case.id not in self.standings else None

    @cached_property
    def standings(self) -> dict[str, Standing]:
        return inventory.standings(self.baseline.inventory)

    def may_run(self, case_id: str) -> bool:
        entry = self.entry(case_id)
        return entry is None or entry.run

    def candidates(self, case_id: str) -> list[Entry]:
        """Lists every entry that matches, strongest first."""
        patterns = [*self._patterns.get(stem(case_id), ()), *self._patterns.get(_ANY_STEM, ())]
        if not patterns and case_id not in self._exact:
            return []
        found = [(case_id, entry) for entry in self._exact.get(case_id, ())]
        found += [(name, entry) for name, entry in patterns if matcher(name)(case_id)]
        found.sort(key=lambda match: self._rank(*match))
        return [entry for _, entry in found if case_id not in entry.excluded]

    def choose(self, case: Case, candidates: Sequence[Entry]) -> Entry | None:
        """Picks the entry that judges a case. From other seeds, any that agrees will do."""
        if candidates and case.is_failure and self._has_worked_on_these_inputs(case):
            candidates = [each for each in candidates if not self._is_of_other_inputs(each, case)]
        if not candidates:
            return None
        best = candidates[0]
        if not best.run:
            return best
        exact = (entry for entry in candidates if self.same_inputs(entry, case))
        agreeing = (entry for entry in candidates if entry.outcome == case.status)
        return next(chain(exact, agreeing), best)

    def entry_for(self, case: Case) -> Entry | None:
        """Finds the entry that judges a case that has run."""
        return self.choose(case, self.candidates(case.id))

    def _has_worked_on_these_inputs(self, case: Case) -> bool:
        suite = self.baseline.inventory.get(case.suite)
        is_same_release = suite is not None and suite.harness == self.run.harness
        return is_same_release and self.same_inputs(None, case) and case.id in self.standings

    def _is_of_other_inputs(self, entry: Entry, case: Case) -> bool:
        """A flaky bug may strike any inputs."""
        return entry.run and entry.outcome != "flaky" and not self.same_inputs(entry, case)

    def same_inputs(self, entry: Entry | None, case: Case | None = None) -> bool:
        """Tells whether the run has the entry's level and seed, or with none, the baseline's.

        A case that a budget ran again has a seed of its own, or has passed at several.
        """
        level = entry.level if entry and entry.level else self.baseline.level
        seed = entry.seed if entry and entry.seed is not None else self.baseline.seed
        first, further = self.seed_of(case), case.further_seeds if entry and case else 0
        has_met_the_seed = seed is None or first <= seed <= first + further
        return level in (None, self.run.level) and has_met_the_seed

    def seed_of(self, case: Case | None) -> int:
        return self.run.seed if case is None or case.seed is None else case.seed

    def names(self, case_id: str, entry: Entry) -> bool:
        """Tells whether the entry gives this id in full, and not only through a pattern."""
        return any(each is entry for each in self._exact.get(case_id, ()))

    def _rank(self, name: str, entry: Entry) -> tuple[int, ...]:
        return entry.run, not self.same_inputs(entry), "*" in name, not entry.when, -len(name)


class Comparison:
    """Sets a finished run beside its baseline, for the gate, `diff` and an update to start from."""

    def __init__(self, results: Results, baseline: Baseline | None) -> None:
        device = results.device
        self.results = results
        self.baseline = baseline or Baseline(device=device.name, emulated=device.emulated)
        self.index = BaselineIndex(self.baseline, device, results.run)
        self.sections = inventory.sections(self.baseline.inventory)
        self.standings = self.index.standings
        self.left_out = results.run.budget.ids_left_out if results.run.budget else set()
        self.unchecked = inventory.unchecked(self.baseline.inventory, self.sections)
        answering = cases_of_unjudged_ops(results)
        self.cases = [self._mark_unjudged(case, case.id in answering) for case in results.cases]
        self.entries_without_reason = [
            *(entry.cases[0] for entry in self.baseline.known if not entry.reason.strip()),
            *(skip.name for skip in self.baseline.skips if not skip.reason.strip()),
        ]

    def _mark_unjudged(self, case: Case, answers_for_its_op: bool) -> Case:
        """Gives the status `unjudged` to a case that the gate treats as such.

        A listed one stays so in a run that judges its op elsewhere, or does not name it.
        """
        if not (case.status == "skipped" or lost_its_checks(case)):
            return case
        is_listed = any(entry.outcome == "unjudged" for entry in self.index.candidates(case.id))
        if (answers_for_its_op or is_listed) and self.index.may_run(case.id):
            return replace(case, status="unjudged", message=why_unjudged(case))
        return case

    def entry_for(self, case: Case) -> Entry | None:
        return self.index.entry_for(case)

    def context(self, case: Case, entry: Entry | None) -> Context:
        inventoried = case.id in self.sections if self.sections else None
        if entry and not inventoried and self.index.names(case.id, entry):
            inventoried = None  # Someone listed it by hand, so it is not news to the baseline.
        return Context(
            same_inputs=self.index.same_inputs(entry, case),
            inventoried=inventoried,
            standing=self.standings.get(case.id),
            same_release=not self._is_of_another_release(case, entry),
            is_audit=bool(self.results.run.audit),
        )

    def _is_of_another_release(self, case: Case, entry: Entry | None) -> bool:
        run = self.results.run
        if entry:
            return entry.is_of_another_release(run.harness)
        suite = self.baseline.inventory.get(case.suite)
        return suite is not None and run.counts_unjudged and suite.harness != run.harness

    @cached_property
    def _listed_by_another_release(self) -> dict[str, set[tuple[str, Kind]]]:
        """Holds the variations in which each op is listed as failing, with how it fails."""
        listed: dict[str, set[tuple[str, Kind]]] = defaultdict(set)
        for case in self.cases:
            entry = self.entry_for(case)
            if entry and entry.is_of_another_release(self.results.run.harness):
                listed[case.op].update(product(set(entry.variations) - {"plain"}, entry.kinds))
        return listed

    def _meets_a_listed_bug(self, case: Case) -> bool:
        """Tells whether a case may have passed only because another release picked otherwise."""
        if not (case.failing and self._is_of_another_release(case, None)):
            return False
        seen = {(each.name, kind) for each in case.failing for kind in each.kinds}
        return seen <= self._listed_by_another_release[case.op]

    def classify(self, case: Case, entry: Entry | None) -> Verdict:
        is_skipped = self.index.skip_for(case, entry)
        verdict = KNOWN if is_skipped else classify_case(case, entry, self.context(case, entry))
        if verdict.category == "new failure" and self._meets_a_listed_bug(case):
            verdict = Verdict("ok", f"it now meets a bug that other cases are listed for. {UPDATE}")
        # A listed bug is not fixed if the checks that showed it are no longer made.
        may_hide = verdict.passes or verdict.category == "unexpected pass"
        reason = self._how_much_less(case, entry) if may_hide else ""
        return Verdict("unjudged", reason) if reason else verdict

    def _how_much_less(self, case: Case, entry: Entry | None) -> str:
        run, before = self.results.run, self.unchecked.get(case.id)
        if before is None or not run.counts_unjudged or (entry and not entry.run):
            return ""
        if not (case.unchecked or case.unjudged or case.free_elements):  # As for most cases.
            return ""
        if case.status == "unjudged":  # Its entry says how much may go unjudged.
            if not (entry and case.id in entry.severity_by_case):
                return ""
            before = replace(before, unjudged=1)
        if entry and entry.outcome != "unjudged":  # Only checks that pass count free elements.
            before = replace(before, free_elements=max(before.free_elements, case.free_elements))
        if entry and entry.outcome in ("crash", "timeout"):  # Such a case counted nothing.
            before = replace(before, open=1)
        measured_by = self.baseline.inventory[self.sections[case.id].suite].harness
        is_exact = self.index.same_inputs(None, case) and measured_by == run.harness
        is_exact &= not (before.other_inputs or run.audit)
        return how_much_less(case, before, on_the_same_inputs=is_exact)

    def covers(self, section: Section) -> bool:
        """Tells whether the run is bound to hold every inventoried case of this suite and level."""
        if self.results.why_incomplete:
            return False
        return inventory.covers(self.results.run, section, self.baseline.inventory)

    @cached_property
    def vanished(self) -> set[str]:
        """Finds the inventoried cases that the run should hold, and does not."""
        covered = set(filter(self.covers, set(self.sections.values())))
        expected = {case_id for case_id, section in self.sections.items() if section in covered}
        missing = expected.difference(self.left_out, (case.id for case in self.results.cases))
        return {case_id for case_id in missing if self.index.may_run(case_id)}

    @cached_property
    def ids(self) -> list[str]:
        """Lists in order every case that exists, as far as the run and the inventory can tell."""
        in_the_run = self.left_out.union(case.id for case in self.results.cases)
        return sorted((self.sections.keys() - self.vanished) | in_the_run)

    def is_idle(self, name: str, entry: Entry) -> bool:
        """Tells whether an id or a pattern matches nothing, in a run that would have shown it."""
        run = self.results.run
        section = Section(suite_of(name), entry.level or self.baseline.level or run.level)
        if "*" in section.suite:
            section = section._replace(suite=DEFAULT_SUITES[0])
            if run.why_partial:
                return False
        return self.covers(section) and not any(matching(name, self.ids))
