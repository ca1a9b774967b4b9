"""The runs that one report shows, and what to call each."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from conformance.formats.results import Case, Category, Finding, Results
from conformance.gate.diff import Change, changes
from conformance.reports import accuracy, portability
from conformance.reports.causes import Cause, causes
from conformance.reports.coverage import coverage, places
from conformance.reports.culprits import culprits_of
from conformance.reports.facts import gate_of
from conformance.reports.trend import Trend, differences

Source = tuple[Results, Path]  # With the folder that holds its repro scripts.

FEWEST_FOR_A_TREND = 3  # Two runs are easier to read side by side.


class Findings(NamedTuple):
    """Holds the gate's findings of one category."""

    findings: list[Finding]
    cases: int  # How many of the run's cases they name.
    others: int  # How many of them name none, such as that of a case that has vanished.


class Column:
    """A run whose cases the report holds."""

    def __init__(self, source: Source, label: str, trend: Trend | None = None) -> None:
        self.results, self.folder = source
        self.label = label
        self.trend = trend  # Of the series that ends with this run.
        self.gate = gate_of(self.results)
        self.causes = causes(self.results.cases, self.gate)
        self.coverage = coverage(self.results)
        self.culprits = culprits_of(self.results)
        self.notes = portability.notes(self.results)

    @cached_property
    def cases(self) -> dict[str, Case]:
        return {case.id: case for case in self.results.cases}

    @cached_property
    def findings(self) -> dict[Category, Findings]:
        groups: dict[Category, list[Finding]] = defaultdict(list)
        for finding in self.gate.findings:
            groups[finding.category].append(finding)
        return {
            category: Findings(
                group,
                cases=len(self.cases.keys() & {name for each in group for name in each.cases}),
                others=sum(each.case not in self.cases for each in group),
            )
            for category, group in groups.items()
        }

    @cached_property
    def new_failures(self) -> int:
        return sum(len(cause.cases) for cause in self.causes if cause.is_new)

    @cached_property
    def tally(self) -> Counter[str]:
        """Counts cases by status, but a refusal with no excuse apart, since it is a failure."""
        return Counter(
            "refused" if case.status == "unsupported" and case.is_failure else case.status
            for case in self.results.cases
        )

    @cached_property
    def unplaced_ops(self) -> set[str]:
        """Finds the ops of which no call in the run could be seen to run anywhere."""
        return {op for op, place in places(self.results.cases).items() if place == "unknown"}

    @cached_property
    def unexplained_causes(self) -> list[tuple[int, Cause]]:
        """The new failures that have no culprit, by cause. Each cause comes with its number."""
        explained = {case_id for culprit in self.culprits for case_id in culprit.cases}
        found = []
        for number, cause in enumerate(self.causes, 1):
            cases = [case for case in cause.cases if case.id not in explained]
            if cause.is_new and cases:
                found.append((number, cause._replace(cases=cases)))
        return sorted(found, key=lambda numbered: -len(numbered[1].cases))


class Lineup:
    """Devices stand side by side. Of one device's runs, the last two are an old and a new one.

    A longer series adds a trend. Only its latest run is then summarized, and beside other devices
    only that run is a column.
    """

    def __init__(self, sources: Sequence[Source]) -> None:
        series = _series(sources)
        names = [results.device.name for results, _ in sources]
        if len(series) == 1 and len(sources) >= FEWEST_FOR_A_TREND:
            [runs] = series
            latest = Column(runs[-1], names[0], _trend(runs))
            self.is_history = True
            self.columns = [Column(runs[-2], f"previous {names[0]}"), latest]
            self.summarized = [latest]
        elif len(names) == 2 and names[0] == names[1]:
            self.is_history = True
            self.columns = [
                Column(sources[0], f"old {names[0]}"),
                Column(sources[1], f"new {names[1]}"),
            ]
            self.summarized = self.columns
        else:
            self.is_history = False
            labels = _unique([runs[-1][0].device.name for runs in series])
            self.columns = [
                Column(runs[-1], label, _trend(runs))
                for runs, label in zip(series, labels, strict=True)
            ]
            self.summarized = self.columns

    @cached_property
    def changes(self) -> list[Change]:
        return changes(*(column.results for column in self.columns)) if self.is_history else []

    @cached_property
    def accuracy_table(self) -> dict[accuracy.Subject, list[accuracy.Figures | None]]:
        return accuracy.side_by_side([column.results for column in self.columns])

    @cached_property
    def accuracy_changes(self) -> list[accuracy.Change]:
        runs = [column.results for column in self.columns]
        return accuracy.changes(*runs) if self.is_history else []

    @property
    def changed_setup(self) -> list[str]:
        return differences(*(column.results for column in self.columns)) if self.is_history else []


def _series(sources: Sequence[Source]) -> list[list[Source]]:
    """Runs that are enough alike to make a trend go together, and each other run stands alone."""
    keys = [_series_key(results) for results, _ in sources]
    sizes = Counter(keys)
    series: dict[object, list[Source]] = defaultdict(list)
    for at, (key, source) in enumerate(zip(keys, sources, strict=True)):
        series[key if sizes[key] >= FEWEST_FOR_A_TREND else at].append(source)
    return [_in_order_of_time(runs) for runs in series.values()]


def _series_key(results: Results) -> object:
    """An emulated run is never part of a real device's trend, nor one shard of another's."""
    return results.device.name, results.device.emulated, results.run.audit, results.run.shard


def _in_order_of_time(runs: list[Source]) -> list[Source]:
    """A shell lists `night-10` before `night-2`, so the order given is only the last resort."""
    if all(results.run.started for results, _ in runs):
        return sorted(runs, key=lambda source: source[0].run.started)
    return runs


def _trend(runs: list[Source]) -> Trend | None:
    if len(runs) < 2:
        return None
    return Trend([results for results, _ in runs], _folder_names([folder for _, folder in runs]))


def _folder_names(folders: list[Path]) -> list[str]:
    """Gives the last part of the paths in which they differ, as in `monday/conformance-report`."""
    for parts in zip(*(reversed(folder.resolve().parts) for folder in folders), strict=False):
        if len(set(parts)) > 1:
            return list(parts)
    return []


def _unique(names: list[str]) -> list[str]:
    counts = Counter(names)
    return [f"{name} ({at})" if counts[name] > 1 else name for at, name in enumerate(names, 1)]
