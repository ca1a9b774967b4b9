"""What someone who moves a model to a device needs to know, besides its bugs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from conformance.declarations import DTYPES
from conformance.formats.results import ONLY_TAKES, OPTIONS_LEFT_OUT, Case, Results
from conformance.reports.features import explained, fallback_target
from conformance.reports.text import counted, first

_LIMITS_OF_A_KERNEL = OPTIONS_LEFT_OUT, ONLY_TAKES


class Note(NamedTuple):
    subject: str
    text: str
    scope: str = ""  # How widely it was seen.
    cases: Sequence[Case] = ()  # Those in which it was seen.


class Topic(NamedTuple):
    title: str
    meaning: str
    notes_of: Callable[[Results], Iterator[Note]]
    is_ranked: bool = False  # The commonest notes come first. Others are sorted by subject.
    elsewhere: str = ""  # What to say of a case that another row of the topic has.
    absent: str = "Not declared"  # What to say where only another run has a note with no cases.


Notes = list[tuple[Topic, Note]]  # Of one run. A link names a note by its place here, from 1.


class Cell(NamedTuple):
    """What one run has to say on one subject."""

    notes: dict[int, Note]  # By their numbers.
    instead: str = ""  # With no notes: what became of the cases that gave other runs theirs.


class Row(NamedTuple):
    subject: str
    cells: list[Cell]  # One for each run.

    @property
    def names(self) -> list[str]:
        """Lists all of its ops and dtypes, for the search. A note shows only a few."""
        cases = [case for cell in self.cells for note in cell.notes.values() for case in note.cases]
        if self.subject == "narrows-64-bit-types":  # It holds whichever cases have shown it.
            return sorted({"complex128", "float64", "int64", *(case.op for case in cases)})
        dtypes = {value for case in cases for value in case.params.values()}.intersection(DTYPES)
        return sorted(dtypes.union(case.op for case in cases))


def notes(results: Results) -> Notes:
    return [(topic, note) for topic in TOPICS for note in topic.notes_of(results)]


def tables(runs: Sequence[tuple[Results, Notes]]) -> list[tuple[Topic, list[Row]]]:
    """The rows of each topic, with the runs side by side."""
    cases = [{case.id: case for case in results.cases} for results, _ in runs]
    return [(topic, _rows(topic, runs, cases)) for topic in TOPICS]


def _rows(
    topic: Topic, runs: Sequence[tuple[Results, Notes]], cases: list[dict[str, Case]]
) -> list[Row]:
    by_subject: dict[str, list[dict[int, Note]]] = defaultdict(lambda: [{} for _ in runs])
    listed: list[set[str]] = [set() for _ in runs]
    for column, (_, run_notes) in enumerate(runs):
        for number, (its_topic, note) in enumerate(run_notes, 1):
            if its_topic is topic:
                by_subject[note.subject][column][number] = note
                listed[column].update(case.id for case in note.cases)

    rows = []
    for subject in by_subject if topic.is_ranked else sorted(by_subject):
        found = by_subject[subject]
        ids = {case.id for own in found for note in own.values() for case in note.cases}
        cells = [
            Cell(own, "" if own else _instead(topic, ids, cases[column], listed[column]))
            for column, own in enumerate(found)
        ]
        rows.append(Row(subject, cells))
    return rows


def _instead(topic: Topic, ids: set[str], cases: dict[str, Case], listed: set[str]) -> str:
    """Such as "The same cases: 3 pass, 1 not run"."""
    if not ids:
        return topic.absent

    def fate(case_id: str) -> str:
        if case_id not in cases:
            return "not run"
        if case_id in listed and topic.elsewhere:
            return topic.elsewhere
        return cases[case_id].status

    counts = Counter(map(fate, sorted(ids)))
    if list(counts) == ["not run"]:
        return "Not run"
    parts = (f"{count:,} {name}" for name, count in counts.most_common())
    return f"The same cases: {', '.join(parts)}"


def _deviations(results: Results) -> Iterator[Note]:
    held = _held(results)
    for deviation in results.device.declarations.deviations:
        cases = held[deviation.name]
        yield Note(deviation.name, deviation.reason, _sightings(cases), cases)
    for tolerance in results.device.declarations.tolerances:
        yield Note(tolerance.name, tolerance.reason, f"{tolerance.ulp:,} ulp beyond the bound")
    for autocast in results.device.declarations.autocast:
        yield Note(autocast.name, autocast.reason)


def _choices(results: Results) -> Iterator[Note]:
    return _grouped(
        (topic, "no single rule" if answer == "other" else answer, case)
        for case in results.cases
        for topic, answer in case.observed.items()
        if topic not in _LIMITS_OF_A_KERNEL
    )


def never_asked(results: Results) -> Iterator[Note]:
    return _grouped(
        (case.id.partition("[")[0], f"{topic} {case.observed[topic]}", case)
        for case in results.cases
        if case.observed
        for topic in _LIMITS_OF_A_KERNEL
        if topic in case.observed
    )


def _unsupported(results: Results) -> Iterator[Note]:
    held = _held(results)
    for declared in results.device.declarations.unsupported:
        cases = held[declared.key]
        yield Note(declared.name, declared.reason, f"declared, and {_sightings(cases)}", cases)
    undeclared = (
        case
        for case in results.cases
        if case.status == "unsupported" and not any(case.declared.values())
    )
    yield from _grouped((case.op, case.excuse or "not declared", case) for case in undeclared)


def _fallbacks(results: Results) -> Iterator[Note]:
    text = f"fell back to {fallback_target(results.device)}"
    cases = (case for case in results.cases if case.aten_ops)
    return _grouped((name, text, case) for case in cases for name in case.fallbacks)


def refused(results: Results) -> Iterator[Note]:
    """Only those that a case's status does not show."""
    cases = (case for case in results.cases if case.refused and case.has_verdict)
    return _ranked(((*each, case) for case in cases for each in case.refused.items()), "call")


def unchecked(results: Results) -> Iterator[Note]:
    return _ranked(
        ((*each, case) for case in results.cases for each in case.unchecked.items()), "check"
    )


def skipped(results: Results) -> Iterator[Note]:
    return _ranked(((c.message, 1, c) for c in results.cases if c.status == "skipped"), "case")


def _left_out(results: Results) -> Iterator[Note]:
    left_out = results.run.budget.left_out if results.run.budget else {}
    ran = Counter(case.op for case in results.cases) if left_out else Counter()
    for op, ids in left_out.items():
        text = f"{len(ids):,} of {counted(len(ids) + ran[op], 'case')}"
        yield Note(op, text, ", ".join(first(ids, 3)))


def _ranked(sightings: Iterable[tuple[str, int, Case]], noun: str) -> Iterator[Note]:
    """A note for each reason, the commonest first."""
    counts: Counter[str] = Counter()
    cases: dict[str, list[Case]] = defaultdict(list)
    for reason, count, case in sightings:
        counts[reason] += count
        cases[reason].append(case)
    for reason, count in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
        names = ", ".join(first(sorted({case.op for case in cases[reason]}), 12))
        subject = explained(reason) or "no reason given"
        yield Note(subject, counted(count, noun), names, cases[reason])


def _held(results: Results) -> dict[str, list[Case]]:
    """The cases that bore out each declaration."""
    cases = defaultdict(list)
    for case in results.cases:
        for name, held in case.declared.items():
            if held:
                cases[name].append(case)
    return cases


def _sightings(cases: list[Case]) -> str:
    return f"seen in {counted(len(cases), 'case')}" if cases else "not seen in this run"


def _grouped(sightings: Iterable[tuple[str, str, Case]]) -> Iterator[Note]:
    groups: dict[tuple[str, str], list[Case]] = defaultdict(list)
    for subject, text, case in sightings:
        groups[subject, text].append(case)
    for (subject, text), cases in sorted(groups.items(), key=lambda item: -len(item[1])):
        yield Note(subject, text, _scope(cases), cases)


def _scope(cases: list[Case]) -> str:
    """Such as "12 cases: float32, float64 to int8"."""
    ends = [
        ", ".join(first(sorted(dtypes, key=DTYPES.index), 6))
        for names in (("dtype", "source"), ("target",))
        if (dtypes := {case.params.get(name, "") for case in cases for name in names} & {*DTYPES})
    ]
    return ": ".join(filter(None, (counted(len(cases), "case"), " → ".join(ends))))


TOPICS = (
    Topic(
        "Declared deviations",
        "Where the vendor says that the device differs from PyTorch. Each is itself checked.",
        _deviations,
    ),
    Topic(
        "Where PyTorch is undefined",
        "Each answer here is legal, so code that relies on one may not carry over.",
        _choices,
    ),
    Topic(
        "Unsupported",
        "Calls that the device refuses with a clean error.",
        _unsupported,
        elsewhere="refused, under another row",
    ),
    Topic(
        "Refused",
        "Calls that the device refused, in cases where it made others.",
        refused,
        is_ranked=True,
        elsewhere="refused in other words",
    ),
    Topic(
        "Fallback",
        "Ops that the device left to the CPU, or that a compiler left to eager mode.",
        _fallbacks,
        elsewhere="fell back in other ops",
    ),
    Topic(
        "Not checked",
        "Checks that the harness or PyTorch cannot settle.",
        unchecked,
        is_ranked=True,
        elsewhere="not checked for another reason",
    ),
    Topic(
        "Never asked",
        "Parts of a contract that a kernel's test leaves out, so this run says nothing of them.",
        never_asked,
    ),
    Topic(
        "Skipped",
        "Cases that this run gives no evidence about.",
        skipped,
        is_ranked=True,
        elsewhere="skipped for another reason",
    ),
    Topic(
        "Left out by the budget",
        "Cases that the run had no time for. The gate counts them as neither fixed nor missing.",
        _left_out,
        absent="None left out",
    ),
)
