"""What a baseline should say after a run: the logic of `--update-baseline`, with no I/O."""

from collections import defaultdict
from collections.abc import Iterable, Set
from typing import NamedTuple, cast

from msgspec.structs import replace

from conformance.gate import inventory
from conformance.gate.baseline import Baseline, Entry, Outcome
from conformance.gate.comparison import Comparison
from conformance.gate.inventory import Place, SuiteInventory
from conformance.gate.patterns import abbreviate, matching, suite_of
from conformance.results import LEVELS, Case, Results


class Revision(NamedTuple):
    """An entry of the new baseline."""

    entry: Entry
    origin: int | None  # The position of the old entry whose comments it keeps.


def revise(results: Results, old: Baseline) -> tuple[Baseline, list[int | None]]:
    """The new baseline, and for each of its entries the position of the one that it came from."""
    comparison = Comparison(results, old)
    revisions = sorted(_Reviser(comparison).revisions(), key=lambda each: min(each.entry.cases))
    new = replace(
        old,
        level=old.level or results.run.level,
        seed=results.run.seed if old.seed is None else old.seed,
        known=tuple(each.entry for each in revisions),
        inventory=_inventory(comparison),
    )
    return new, [each.origin for each in revisions]


class _Reviser:
    def __init__(self, comparison: Comparison) -> None:
        self.comparison = comparison
        self.run = comparison.results.run
        # These three are keyed by the identity of an old entry.
        self.leaving: dict[int, set[str]] = defaultdict(set)
        self.staying: dict[int, dict[str, Case]] = defaultdict(dict)
        self.changed: dict[int, list[Case]] = defaultdict(list)
        self.unlisted: dict[str, list[Case]] = defaultdict(list)  # By subject.
        for case in comparison.results.cases:
            if case.status != "skipped":
                self._sort_out(case)

    def _sort_out(self, case: Case) -> None:
        expectations = self.comparison.expectations
        candidates = expectations.candidates(case.id)
        fine = self.comparison.verdict(case, None).passes
        first = expectations.choose(case, candidates)
        while entry := expectations.choose(case, candidates):
            if self.comparison.verdict(case, entry).category == "known":
                self.staying[id(entry)][case.id] = case
                return
            context = self.comparison.context(case, entry)
            if fine and (entry.outcome == "flaky" or not entry.run):
                return
            if context.same_inputs or context.inventoried is False:
                self.leaving[id(entry)].add(case.id)
            elif not fine:
                break
            candidates = [each for each in candidates if each is not entry]
        if not fine:
            (self.changed[id(first)] if first else self.unlisted[_subject(case)]).append(case)

    def revisions(self) -> Iterable[Revision]:
        fresh = {
            (self._look(entry), subject): entry
            for subject, cases in self.unlisted.items()
            for entry in self._entries_for(cases)
        }
        applicable = set(map(id, self.comparison.expectations.entries))
        for origin, old in enumerate(self.comparison.baseline.known):
            if id(old) not in applicable or not old.run:
                yield Revision(old, origin)
                continue
            kept = self._remainder(old)
            # A new failure joins an entry like it, unless that would lend it a reason.
            subject = min(map(_subject, self.staying[id(old)].values()), default="")
            if kept and (twin := fresh.pop((self._look(kept), subject), None)):
                cases = tuple(sorted({*kept.cases, *twin.cases}))
                examples = kept.counterexamples | twin.counterexamples
                kept = replace(kept, cases=cases, counterexamples=examples)
            heirs = [
                replace(entry, reason=old.reason, link=old.link, when=old.when)
                for entry in self._entries_for(self.changed[id(old)])
            ]
            for position, entry in enumerate([kept, *heirs] if kept else heirs):
                yield Revision(entry, None if position else origin)
        yield from (Revision(entry, None) for entry in fresh.values())

    @staticmethod
    def _look(entry: Entry) -> str:
        """All of an entry but its cases, and their suite."""
        return repr(replace(entry, cases=(suite_of(entry.cases[0]),), counterexamples={}))

    def _remainder(self, old: Entry) -> Entry | None:
        """The entry without the cases that it no longer describes."""
        comparison, leaving, staying = self.comparison, self.leaving[id(old)], self.staying[id(old)]
        same_inputs = comparison.expectations.same_inputs(old)
        names, members, excluded = list[str](), set[str](), set(old.excluded)
        for name in old.cases:
            matched = set(matching(name, comparison.ids)).difference(old.excluded)
            members |= matched - leaving
            if leaving.isdisjoint(matched):
                if not (same_inputs and comparison.is_idle(name, old)):
                    names.append(name)
            elif "*" in name and not self._sees_all_of(suite_of(name)):
                # The pattern may stand for cases that this run knows nothing of.
                names.append(name)
                excluded |= matched & leaving
            else:
                names += self._names_for(matched - leaving)
        if not names:
            return None
        examples = {key: text for key, text in old.counterexamples.items() if key not in leaving}
        kept = replace(
            old,
            cases=old.cases if tuple(names) == old.cases else tuple(sorted(set(names))),
            excluded=old.excluded if excluded == set(old.excluded) else tuple(sorted(excluded)),
            counterexamples=_counterexamples(staying.values()) | examples,
        )
        seen_whole = all(self._sees_all_of(suite_of(name)) for name in names)
        if same_inputs and seen_whole and members == staying.keys() and old.outcome == "fail":
            return _tightened(kept, staying.values())
        return kept

    def _entries_for(self, cases: Iterable[Case]) -> Iterable[Entry]:
        """An entry for each way in which the cases of a suite go wrong."""
        groups: dict[tuple[object, ...], list[Case]] = defaultdict(list)
        for case in cases:
            groups[case.suite, case.status, tuple(case.kinds), tuple(case.variations)].append(case)
        baseline = self.comparison.baseline
        for group in groups.values():
            yield Entry(
                cases=tuple(self._names_for({case.id for case in group})),
                outcome=cast(Outcome, group[0].status),
                kinds=tuple(group[0].kinds),
                variations=tuple(group[0].variations),
                level=None if baseline.level in (None, self.run.level) else self.run.level,
                seed=None if baseline.seed in (None, self.run.seed) else self.run.seed,
                counterexamples=_counterexamples(group),
            )

    def _names_for(self, ids: Set[str]) -> list[str]:
        """Patterns only where the run saw the whole suite, so that none hides a passing case."""
        whole = all(map(self._sees_all_of, set(map(suite_of, ids))))
        return abbreviate(ids, self.comparison.ids) if whole else sorted(ids)

    def _sees_all_of(self, suite: str) -> bool:
        return "*" not in suite and inventory.covers(self.run, Place(suite, "smoke"), {})


def _subject(case: Case) -> str:
    """In a suite of many ops, each op's bug needs a reason of its own. Refusals can share one."""
    return "" if case.status == "unsupported" else case.params.get("op", "")


def _counterexamples(cases: Iterable[Case]) -> dict[str, str]:
    return dict(sorted((case.id, case.counterexample) for case in cases if case.counterexample))


def _tightened(entry: Entry, cases: Iterable[Case]) -> Entry:
    """Drop the kinds and variations that were fixed, so that the gate notices their return."""
    kinds = {kind for case in cases for kind in case.kinds}
    variations = {name for case in cases for name in case.variations}
    if entry.kinds and kinds and kinds != set(entry.kinds):
        entry = replace(entry, kinds=tuple(sorted(kinds)))
    if entry.variations and variations and variations != set(entry.variations):
        entry = replace(entry, variations=tuple(sorted(variations)))
    return entry


def _inventory(comparison: Comparison) -> dict[str, SuiteInventory]:
    places = {key: at for key, at in comparison.places.items() if key not in comparison.vanished}
    for case in comparison.results.cases:
        if case.status != "skipped":
            places[case.id] = Place(case.suite, case.level)
        elif not (entry := comparison.expectations.entry(case.id)) or entry.run:
            places.pop(case.id, None)
    ids: dict[Place, list[str]] = defaultdict(list)
    for case_id, place in places.items():
        ids[place].append(case_id)
    filters = tuple(comparison.results.run.filters)
    ran = {case.suite for case in comparison.results.cases}
    revised = {}
    for suite in sorted({place.suite for place in ids}):
        before = comparison.baseline.inventory.get(suite, SuiteInventory(filters)).filters
        levels = {level: inventory.pack(ids[Place(suite, level)]) for level in LEVELS}
        mixed = suite in ran and before != filters
        revised[suite] = SuiteInventory(() if mixed else before, *levels.values())
    return revised
