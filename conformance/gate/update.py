"""Works out what a baseline should say after a run, for `--update-baseline`."""

from collections import defaultdict
from collections.abc import Iterable, Set
from pathlib import Path
from typing import NamedTuple, cast

from msgspec.structs import asdict, replace

from conformance.formats.results import LEVELS, Case, DeviceInfo, Gate, Policy, Results
from conformance.gate import editing, inventory
from conformance.gate.baseline import Baseline, CaseSeverity, Entry, ListedStatus, load_baseline
from conformance.gate.evaluation import LENIENT, evaluate_run, run_findings
from conformance.gate.inventory import Section, SuiteInventory
from conformance.gate.matching import Comparison
from conformance.gate.patterns import abbreviate, matching, suite_of
from conformance.gate.rules import classify_case, how_worse
from conformance.gate.skips import Skip
from conformance.gate.unjudged import Unchecked, how_much_less, is_clearly_less, measure


def finalize(
    results: Results, path: Path | None = None, policy: Policy = LENIENT, *, update: bool = False
) -> Gate:
    """Ends a run or a merge: updates the baseline at `path` if asked, and returns the gate."""
    baseline = load_baseline(path, missing_ok=update) if path else None
    if not (update and path):
        return evaluate_run(results, baseline, policy)
    if problem := next(run_findings(results), None):
        gate = evaluate_run(results, baseline)
        return replace(gate, update=f"{path} not written: {problem.reason}")
    new = editing.save(path, baseline, *revise(results, baseline))
    outcome = "is up to date" if new == baseline else "updated" if baseline else "created"
    # An update accepts the run as it is, so the policy does not apply.
    return replace(evaluate_run(results, new), update=f"{path} {outcome}")


def baseline_of(results: Results, for_device: DeviceInfo) -> Baseline:
    """Makes the baseline that an update would make of this run, with an entry for each case."""
    comparison, run = Comparison(results, None), results.run
    return Baseline(
        device=for_device.name,
        emulated=for_device.emulated,
        level=run.level,
        seed=run.seed,
        known=tuple(
            _entry([case.id], [case], run.harness)
            for case in comparison.cases
            if _needs_an_entry(case)
        ),
        inventory=_inventory(comparison),
    )


def _needs_an_entry(case: Case) -> bool:
    return case.is_failure or case.status == "unjudged"


def _entry(names: list[str], cases: list[Case], harness: str) -> Entry:
    """Makes the entry for cases that all go wrong in the same way."""
    return Entry(
        cases=tuple(names),
        outcome=cast(ListedStatus, cases[0].status),
        kinds=tuple(cases[0].kinds),
        variations=tuple(cases[0].variations),
        seed=cases[0].seed,
        harness=harness,
        counterexamples=_counterexamples(cases),
        severity=_sort_by_case(_severities(cases)),
    )


class Revision(NamedTuple):
    """Holds an entry of the new baseline."""

    entry: Entry
    origin: int | None  # The position of the old entry whose comments it keeps.


def revise(results: Results, before: Baseline | None) -> tuple[Baseline, list[int | None]]:
    """Returns the new baseline, and for each entry the position of the one that it came from."""
    comparison = Comparison(results, before)
    old = comparison.baseline
    revisions = sorted(_Reviser(comparison).revisions(), key=lambda each: min(each.entry.cases))
    retired = comparison.index.skips.superseded(results)
    new = replace(
        old,
        level=old.level or results.run.level,
        seed=results.run.seed if old.seed is None else old.seed,
        known=tuple(each.entry for each in revisions),
        skips=tuple(skip for skip in old.skips if skip not in retired),
        inventory=_inventory(comparison),
    )
    return new, [each.origin for each in revisions]


class _Reviser:
    """Sorts the run's cases by what becomes of their entries, and then rewrites each entry."""

    def __init__(self, comparison: Comparison) -> None:
        self.comparison = comparison
        self.run = comparison.results.run
        self._suites_cut_short = set(map(suite_of, comparison.left_out))
        # These three are keyed by the identity of an old entry.
        self.leaving: dict[int, set[str]] = defaultdict(set)
        self.staying: dict[int, dict[str, Case]] = defaultdict(dict)
        self.changed: dict[int, list[Case]] = defaultdict(list)
        self.unlisted: dict[str, list[Case]] = defaultdict(list)  # By subject.
        self.skipped: dict[Skip, list[Case]] = defaultdict(list)
        for case in comparison.cases:
            if case.status not in ("skipped", "error"):
                self._sort_out(case)

    def _sort_out(self, case: Case) -> None:
        index = self.comparison.index
        candidates = index.candidates(case.id)
        is_fine = not _needs_an_entry(case)
        first = index.choose(case, candidates)
        while entry := index.choose(case, candidates):
            context = self.comparison.context(case, entry)
            category, warning = classify_case(case, entry, context)
            if category == "known" and not (warning and context.same_inputs):
                self.staying[id(entry)][case.id] = case
                return
            if is_fine and (entry.outcome == "flaky" or not entry.run):
                return
            if context.same_inputs or context.inventoried is False:
                self.leaving[id(entry)].add(case.id)
            elif not is_fine:
                break
            candidates = [each for each in candidates if each is not entry]
        if is_fine:
            return
        if skip := index.skip_for(case, first):
            self.skipped[skip].append(case)
        elif first and not (first.outcome == "unjudged" and case.is_failure):
            self.changed[id(first)].append(case)
        else:  # The reason why a case went unjudged is no reason for its failure.
            self.unlisted[_subject(case)].append(case)

    def revisions(self) -> Iterable[Revision]:
        fresh = {
            (self._likeness(entry), subject): entry
            for subject, cases in self.unlisted.items()
            for entry in self._entries_for(cases)
        }
        applicable = set(map(id, self.comparison.index.entries))
        for origin, old in enumerate(self.comparison.baseline.known):
            if id(old) not in applicable or not old.run:
                yield Revision(old, origin)
                continue
            kept = self._remainder(old)
            # A new failure joins an entry like it, unless that would lend it a reason.
            subject = min(map(_subject, self.staying[id(old)].values()), default="")
            if kept and (twin := fresh.pop((self._likeness(kept), subject), None)):
                cases = tuple(sorted({*kept.cases, *twin.cases}))
                examples = kept.counterexamples | twin.counterexamples
                severity = _sort_by_case(kept.severity_by_case | twin.severity_by_case)
                kept = replace(kept, cases=cases, counterexamples=examples, severity=severity)
            heirs = [
                replace(entry, reason=old.reason, link=old.link, when=old.when)
                for entry in self._entries_for(self.changed[id(old)])
            ]
            for position, entry in enumerate([kept, *heirs] if kept else heirs):
                yield Revision(entry, None if position else origin)
        yield from (Revision(entry, None) for entry in fresh.values())
        chip = self.comparison.results.device.chip
        for skip, covered in self.skipped.items():
            when = {"chip": chip} if skip.chips or skip.except_chips else {}
            for entry in self._entries_for(covered):
                yield Revision(replace(entry, reason=skip.reason, link=skip.link, when=when), None)

    @staticmethod
    def _likeness(entry: Entry) -> str:
        """Gives the entry's suite, and all of it that is not about one case."""
        suite = suite_of(entry.cases[0])
        return repr(replace(entry, cases=(suite,), counterexamples={}, severity=()))

    def _remainder(self, old: Entry) -> Entry | None:
        """Returns the entry without the cases that it no longer describes."""
        comparison, leaving, staying = self.comparison, self.leaving[id(old)], self.staying[id(old)]
        same_inputs = comparison.index.same_inputs(old)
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
            severity=self._revised_severity(old),
        )
        if not (same_inputs and members and members == staying.keys()):
            return kept
        if self.run.harness != old.harness:  # It has seen all of the cases.
            kept = replace(kept, harness=self.run.harness)
        seen_whole = all(self._sees_all_of(suite_of(name)) for name in names)
        return _tighten(kept, staying.values()) if seen_whole and old.outcome == "fail" else kept

    def _revised_severity(self, old: Entry) -> tuple[CaseSeverity, ...]:
        """A figure is replaced only by a clearly better one, so noise leaves the file alone."""
        gone = self.leaving[id(old)] | self.comparison.vanished
        listed = {each.case: each for each in old.severity if each.case not in gone}
        if not self.comparison.index.same_inputs(old):
            return _sort_by_case(listed)
        for case_id, now in _severities(self.staying[id(old)].values()).items():
            before = listed.get(case_id)
            if before is None or (old.outcome != "flaky" and _is_clearly_better(now, before)):
                listed[case_id] = now
        return _sort_by_case(listed)

    def _entries_for(self, cases: Iterable[Case]) -> Iterable[Entry]:
        """Yields an entry for each way in which the cases of a suite go wrong."""
        groups: dict[tuple[object, ...], list[Case]] = defaultdict(list)
        for case in cases:
            how = case.status, tuple(case.kinds), tuple(case.variations)
            groups[case.suite, case.seed, how].append(case)
        baseline = self.comparison.baseline
        usual_seed = self.run.seed if baseline.seed is None else baseline.seed
        for group in groups.values():
            seed = self.comparison.index.seed_of(group[0])
            yield replace(
                _entry(self._names_for({case.id for case in group}), group, self.run.harness),
                level=None if baseline.level in (None, self.run.level) else self.run.level,
                seed=None if seed == usual_seed else seed,
            )

    def _names_for(self, ids: Set[str]) -> list[str]:
        """Uses patterns only where the run saw the whole suite, so that none hides a pass."""
        whole = all(map(self._sees_all_of, set(map(suite_of, ids))))
        return abbreviate(ids, self.comparison.ids) if whole else sorted(ids)

    def _sees_all_of(self, suite: str) -> bool:
        if "*" in suite or suite in self._suites_cut_short:
            return False
        return inventory.covers(self.run, Section(suite, "smoke"), {})


def _subject(case: Case) -> str:
    """Each op's bug needs a reason of its own. Refusals can share one, as can a broken copy."""
    return "" if case.status == "unsupported" or case.blames_a_copy else case.params.get("op", "")


def _severities(cases: Iterable[Case]) -> dict[str, CaseSeverity]:
    found = {}
    for case in cases:
        if case.severity:
            found[case.id] = CaseSeverity(case=case.id, **asdict(case.severity))
        elif case.status == "unjudged" and case.checks:  # With no check, it can get no worse.
            found[case.id] = CaseSeverity(case=case.id, unjudged=measure(case).unjudged)
    return found


def _is_clearly_better(now: CaseSeverity, before: CaseSeverity) -> bool:
    return bool(how_worse(before, now, on_the_same_inputs=True)) or is_clearly_less(
        Unchecked(unjudged=now.unjudged), Unchecked(unjudged=before.unjudged)
    )


def _sort_by_case(severities: dict[str, CaseSeverity]) -> tuple[CaseSeverity, ...]:
    return tuple(severities[case_id] for case_id in sorted(severities))


def _counterexamples(cases: Iterable[Case]) -> dict[str, str]:
    return dict(sorted((case.id, case.counterexample) for case in cases if case.counterexample))


def _tighten(entry: Entry, cases: Iterable[Case]) -> Entry:
    """Drops the kinds and variations that were fixed, so that the gate notices their return."""
    kinds = {kind for case in cases for kind in case.kinds}
    variations = {name for case in cases for name in case.variations}
    if entry.kinds and kinds and kinds != set(entry.kinds):
        entry = replace(entry, kinds=tuple(sorted(kinds)))
    if entry.variations and variations and variations != set(entry.variations):
        entry = replace(entry, variations=tuple(sorted(variations)))
    return entry


def _inventory(comparison: Comparison) -> dict[str, SuiteInventory]:
    """Returns the old inventory, with what this run showed of each of its cases."""
    sections = {
        key: at for key, at in comparison.sections.items() if key not in comparison.vanished
    }
    standings = dict(comparison.standings)
    for case in comparison.cases:
        same_inputs = case.seed is None and comparison.index.same_inputs(None)
        if case.status == "skipped":
            if comparison.index.may_run(case.id):
                sections.pop(case.id, None)
        elif case.status != "error":
            sections[case.id] = Section(case.suite, case.level)
            if (standing := inventory.standing_of(case)) is None:
                if same_inputs or case.status == "unsupported":
                    standings.pop(case.id, None)
                elif case.standing and comparison.index.same_inputs(None):
                    standings[case.id] = case.standing
            elif same_inputs or case.id not in standings:
                standings[case.id] = standing

    ids: dict[tuple[str, str], list[str]] = defaultdict(list)  # By suite, and level or standing.
    for case_id, section in sections.items():
        ids[section].append(case_id)
        if case_id in standings:
            ids[section.suite, standings[case_id]].append(case_id)
    filters = tuple(comparison.results.run.filters)
    ran = {case.suite for case in comparison.results.cases}
    unchecked, revised = _unchecked(comparison), {}
    for suite in sorted({suite for suite, _ in ids}):
        before = comparison.baseline.inventory.get(suite, SuiteInventory(filters)).filters
        lines = {key: inventory.pack(ids[suite, key]) for key in (*LEVELS, *inventory.STANDINGS)}
        is_mixed = suite in ran and before != filters
        members = {case_id for level in LEVELS for case_id in ids[suite, level]}
        figures = {case_id: unchecked[case_id] for case_id in members & unchecked.keys()}
        revised[suite] = SuiteInventory(
            filters=() if is_mixed else before,
            harness=_measuring_release(comparison, suite, figures.keys()) if figures else "",
            unchecked=inventory.pack_unchecked(figures),
            unmeasured=inventory.pack(members - figures.keys()) if figures else (),
            **lines,
        )
    return revised


def _unchecked(comparison: Comparison) -> dict[str, Unchecked]:
    """Returns the old figures, but for those that the run shows to be clearly wrong."""
    run, figures = comparison.results.run, dict(comparison.unchecked)
    if not run.counts_unjudged:
        return figures
    for case in comparison.cases:
        if case.status in ("skipped", "error"):
            continue
        same_inputs = case.seed is None and comparison.index.same_inputs(None)
        now, before = replace(measure(case), other_inputs=not same_inputs), figures.get(case.id)
        if run.audit:  # They follow the script's data, so the gate never compares them.
            now = replace(now, free_elements=0)
        if (
            before is None
            or how_much_less(case, before, on_the_same_inputs=same_inputs and not run.audit)
            or (same_inputs and (before.other_inputs or is_clearly_less(now, before)))
        ):
            figures[case.id] = now
    return figures


def _measuring_release(comparison: Comparison, suite: str, measured: Set[str]) -> str:
    """Returns the old release until this one has seen every case, so that margins stay wide."""
    run, old = comparison.results.run, comparison.baseline.inventory.get(suite, SuiteInventory())
    unseen = measured - {case.id for case in comparison.cases}
    sections = comparison.sections
    has_seen_all = all(LEVELS.index(sections[c].level) > LEVELS.index(run.level) for c in unseen)
    is_renewed = run.counts_unjudged and has_seen_all and comparison.index.same_inputs(None)
    return run.harness if is_renewed or not old.harness else old.harness
