"""The runs that one report shows, and what to call each."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from conformance.gate.diff import Change, changes
from conformance.reports.causes import causes
from conformance.reports.coverage import coverage
from conformance.reports.facts import gate_of
from conformance.results import Results

Source = tuple[Results, Path]  # With the folder that holds its repro scripts.


class Column:
    """One run of a report."""

    def __init__(self, results: Results, folder: Path, label: str) -> None:
        self.results = results
        self.folder = folder
        self.label = label
        self.gate = gate_of(results)
        self.causes = causes(results.cases, self.gate)
        self.coverage = coverage(results)


class Lineup:
    """Two runs of one device are an old and a new one. Any others stand side by side."""

    def __init__(self, sources: Sequence[Source]) -> None:
        names = [results.device.name for results, _ in sources]
        self.is_history = len(names) == 2 and names[0] == names[1]
        labels = [f"old {names[0]}", f"new {names[1]}"] if self.is_history else _unique(names)
        self.columns = [
            Column(*source, label) for source, label in zip(sources, labels, strict=True)
        ]

    @cached_property
    def changes(self) -> list[Change]:
        return changes(*(column.results for column in self.columns)) if self.is_history else []


def _unique(names: list[str]) -> list[str]:
    counts = Counter(names)
    return [f"{name} ({at})" if counts[name] > 1 else name for at, name in enumerate(names, 1)]
