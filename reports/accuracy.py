"""Tabulates accuracy by op and dtype, for one run or several, and finds what changed in it."""

import csv
import io
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from conformance.formats.results import FAILING, Accuracy, Case, Results
from conformance.reports.text import counted, visible

FILE = "accuracy.csv"
_FEWEST_SAMPLES = 32  # The figures of fewer elements are mostly chance.

Measured = tuple[Accuracy, Case]


class Subject(NamedTuple):
    """Names one row of a table of accuracy."""

    op: str
    is_gradient: bool
    dtype: str  # That of the result.

    @property
    def name(self) -> str:
        return f"the gradient of {self.op}" if self.is_gradient else self.op


class Figures(NamedTuple):
    """Sums up the cases of one run that measured one subject. Errors are in ulp."""

    worst: float
    typical: float
    bound: float  # That of the worst element.
    worst_case: str  # The id of the case that has it.
    samples: int
    cases: int
    failing_cases: int


class Change(NamedTuple):
    """Holds the figures of a subject that two runs differ in by more than noise."""

    subject: Subject
    old: Figures
    new: Figures
    is_worse: bool

    def __str__(self) -> str:
        old, new = self.old, self.new
        return (
            f"{self.subject.name} in {self.subject.dtype}: "
            f"typical {old.typical:g} -> {new.typical:g} ulp over {counted(new.cases, 'case')}, "
            f"worst {old.worst:g} -> {new.worst:g} ulp against a bound of {new.bound:g}, "
            f"in {(new if self.is_worse else old).worst_case}"
        )


def table(cases: Iterable[Case]) -> dict[Subject, Figures]:
    """Gives the figures of one run, in the order of their subjects."""
    measured: dict[Subject, list[Measured]] = defaultdict(list)
    for case in cases:
        for each in case.accuracy:
            measured[_subject(each)].append((each, case))
    return {subject: _sum_up(measured[subject]) for subject in sorted(measured)}


def side_by_side(runs: Sequence[Results]) -> dict[Subject, list[Figures | None]]:
    """Gives each subject's figures in each run, of any device. None means it was not measured."""
    tables = [table(results.cases) for results in runs]
    subjects = sorted({subject for each in tables for subject in each})
    return {subject: [each.get(subject) for each in tables] for subject in subjects}


def as_csv(runs: Sequence[Results]) -> str:
    """Writes a line for each subject in each run."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    of_the_run = "device", "chip", "emulated", "build", "started"
    errors = "worst_ulp", "typical_ulp", "bound_ulp"
    writer.writerow(["op", "pass", "dtype", *of_the_run, *errors, *Figures._fields[len(errors) :]])
    for subject, row in side_by_side(runs).items():
        for results, figures in zip(runs, row, strict=True):
            if figures:
                device, run = results.device, results.run
                cells = [subject.op, "backward" if subject.is_gradient else "forward"]
                cells += [subject.dtype, device.name, device.chip, str(device.emulated).lower()]
                writer.writerow(map(_inert, [*cells, run.build_id, run.started, *figures]))
    return text.getvalue()


def changes(old: Results, new: Results) -> list[Change]:
    """Lists what got less or more accurate, with the largest change first.

    Only what both runs measured in the same case is compared, so a narrower run changes nothing.
    """
    before, after = _measurements(old), _measurements(new)
    pairs: dict[Subject, list[tuple[Measured, Measured]]] = defaultdict(list)
    for key in (key for key in after if key in before):
        pairs[key[-1]].append((before[key], after[key]))
    inputs = {(each.run.seed, each.run.level, each.run.harness) for each in (old, new)}
    is_alike, found = len(inputs) == 1, []
    for subject, old_and_new in pairs.items():
        if loss := _loss(old_and_new, on_the_same_inputs=is_alike):
            then, now = loss
            found.append(Change(subject, then, now, is_worse=True))
        new_and_old = [(second, first) for first, second in old_and_new]
        if gain := _loss(new_and_old, on_the_same_inputs=is_alike):
            now, then = gain
            found.append(Change(subject, then, now, is_worse=False))
    return sorted(found, key=lambda change: (-_size(change), change.subject))


def _loss(
    pairs: list[tuple[Measured, Measured]], *, on_the_same_inputs: bool
) -> tuple[Figures, Figures] | None:
    """Gives the figures of both sides, if the second is less accurate in all cases or in some."""
    better, worse = _sum_up_sides(pairs)
    if _is_clearly_worse(worse, better, on_the_same_inputs=on_the_same_inputs):
        return better, worse
    # A kernel may lose accuracy on one path only, which the other cases outvote.
    moved = [pair for pair in pairs if _has_left_its_range(*pair)]
    return _sum_up_sides(moved) if moved else None


def _sum_up_sides(pairs: list[tuple[Measured, Measured]]) -> tuple[Figures, Figures]:
    return _sum_up([first for first, _ in pairs]), _sum_up([second for _, second in pairs])


def _has_left_its_range(better: Measured, worse: Measured) -> bool:
    """Tells whether one case's typical error is well past its worst in the other run."""
    has_enough = min(better[0].samples, worse[0].samples) >= _FEWEST_SAMPLES
    return has_enough and worse[0].typical > 2 * better[0].worst + 1


def _is_clearly_worse(now: Figures, then: Figures, *, on_the_same_inputs: bool) -> bool:
    """Another order of additions moves the worst error more than the typical one.

    On other inputs, the worst error says how unlucky they were, and is not compared.
    """
    if min(now.samples, then.samples) < _FEWEST_SAMPLES:
        return on_the_same_inputs and now.typical > 4 * then.worst + 2
    if not on_the_same_inputs:
        return now.typical > 3 * then.typical + 1
    return now.typical > 2 * then.typical + 0.25 or now.worst > 3 * then.worst + 2


def _size(change: Change) -> float:
    old, new = change.old, change.new
    ratios = (new.typical + 1) / (old.typical + 1), (new.worst + 1) / (old.worst + 1)
    return max(max(ratio, 1 / ratio) for ratio in ratios)


def _subject(accuracy: Accuracy) -> Subject:
    return Subject(accuracy.op, accuracy.is_gradient, accuracy.dtype)


def _measurements(results: Results) -> dict[tuple[str, int | None, Subject], Measured]:
    return {(c.id, c.seed, _subject(each)): (each, c) for c in results.cases for each in c.accuracy}


def _sum_up(measured: list[Measured]) -> Figures:
    """The typical error is the median of the cases' own, each weighted by its samples."""
    worst, worst_case = max(measured, key=lambda each: (each[0].worst, each[1].id))
    by_typical = sorted((each for each, _ in measured), key=lambda each: each.typical)
    totals = list(accumulate(each.samples for each in by_typical))
    return Figures(
        worst=worst.worst,
        typical=by_typical[bisect_left(totals, totals[-1] / 2)].typical,
        bound=worst.bound,
        worst_case=worst_case.id,
        samples=totals[-1],
        cases=len(measured),
        failing_cases=sum(case.status in FAILING for _, case in measured),
    )


def _inert(cell: object) -> object:
    """Keeps a spreadsheet from taking a vendor's text for a formula."""
    if not isinstance(cell, str):
        return cell
    return f"'{visible(cell)}" if cell.lstrip().startswith(("=", "+", "-", "@")) else visible(cell)
