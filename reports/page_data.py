"""The cases of a report, as the page's scripts want them. `templates/data.js` is the reader."""

import re
from collections import defaultdict
from typing import Any

from conformance.declarations import DTYPES
from conformance.formats.results import Case, Failure, location
from conformance.reports import accuracy, facts, unjudged
from conformance.reports.features import explained, fallback_target
from conformance.reports.lineup import Column, Lineup
from conformance.reports.model_summary import maker_of
from conformance.reports.storage import encode
from conformance.reports.text import one_line
from conformance.reports.trend import Trend

_SHOWN = (  # The fields of a case that go to the page as they are.
    *("status", "message", "repro", "failure", "variations"),
    *("excuse", "refused", "observed", "modules", "free_elements"),
)
_DTYPE_NAME = re.compile(rf"\b(?:{'|'.join(DTYPES)})\b")

Fields = dict[str, Any]


class _Table:
    """Distinct values, numbered. Most cases differ from some other only in their id."""

    def __init__(self) -> None:
        self.values: list[Fields] = []
        self._numbers: dict[bytes, int] = {}

    def number(self, value: Fields) -> int:
        present = {name: field for name, field in value.items() if field}
        number = self._numbers.setdefault(encode(present), len(self.values))
        if number == len(self.values):
            self.values.append(present)
        return number


def page_data(lineup: Lineup) -> Fields:
    cases = {case.id: case for column in lineup.columns for case in column.results.cases}
    ids = sorted(cases)
    # Nearly every case has its own pair of op and dtypes, so each of the two has its own table.
    subjects, typings, outcomes = _Table(), _Table(), _Table()
    return {
        "dtypes": DTYPES,
        "ids": ids,
        "subjectOf": [subjects.number(_subject(cases[case_id])) for case_id in ids],
        "subjects": subjects.values,
        "typingOf": [typings.number(_typing(cases[case_id])) for case_id in ids],
        "typings": typings.values,
        "runs": [
            _run(column, ids, outcomes) | {"isSummarized": column in lineup.summarized}
            for column in lineup.columns
        ],
        "outcomes": outcomes.values,
        "isHistory": lineup.is_history,
        "changes": [change for change in lineup.changes if change.case],
        "accuracy": _accuracy(lineup),
    }


def _accuracy(lineup: Lineup) -> list[Fields]:
    """Gives a row for each op and dtype. A run that ends a series has the figures of all of it."""
    series = [
        [accuracy.table(results.cases) for results in column.trend.runs] if column.trend else []
        for column in lineup.columns
    ]
    is_worse = {change.subject: change.is_worse for change in lineup.accuracy_changes}
    return [
        {
            "op": subject.op,
            "name": subject.name,
            "dtype": subject.dtype,
            "isWorse": is_worse.get(subject),
            "figures": [each and each._asdict() for each in row],
            "series": [[_errors(table.get(subject)) for table in tables] for tables in series],
        }
        for subject, row in lineup.accuracy_table.items()
    ]


def _errors(figures: accuracy.Figures | None) -> tuple[float, float, float] | None:
    return figures and (figures.worst, figures.typical, figures.bound)


def _subject(case: Case) -> Fields:
    """Says what a case tests, which gives its row in the matrices."""
    entry = {"opinfo": case.params.get("op")} if case.suite == "opinfo" else {}
    maker = {"maker": maker_of(case)} if case.suite == "audit" else {}
    return {"suite": case.suite, "op": case.op, **entry, **maker}


def _typing(case: Case) -> Fields:
    """Says in which dtypes it does so, which gives its columns."""
    source, target = case.params.get("source"), case.params.get("target")
    cast = {"source": source, "target": target} if source in DTYPES and target in DTYPES else {}
    return {"dtypes": _dtype_parameters(case) or ["none"], **cast}


def _dtype_parameters(case: Case) -> list[str]:
    return sorted({value for value in case.params.values() if value in DTYPES})


def _dtypes_in(failure: Failure) -> list[str]:
    """Those of the result and the inputs, and any that the call names."""
    inputs = (text.partition("[")[0] for text in failure.arguments.values())
    return sorted(set(_DTYPE_NAME.findall(" ".join((failure.dtype, failure.call, *inputs)))))


def _run(column: Column, ids: list[str], outcomes: _Table) -> Fields:
    results = column.results
    context = _context(column)
    numbers = {
        case.id: outcomes.number(_outcome(case) | context.get(case.id, {}))
        for case in results.cases
    }
    checks = {case.id: case.checks for case in results.cases}
    return {
        "label": column.label,
        "emulated": results.device.emulated,
        "fallbackTarget": fallback_target(results.device),
        "rerun": facts.rerun_prefix(results),
        "whyIncomplete": results.why_incomplete,
        "isAudit": bool(results.run.audit),
        "causes": [{"title": cause.title, "isNew": cause.is_new} for cause in column.causes],
        "culprits": [{"op": each.op, "symptom": each.symptom} for each in column.culprits],
        "notes": [f"{topic.title}: {note.subject}" for topic, note in column.notes],
        "coverage": column.coverage,
        "trend": column.trend and _trend(column.trend),
        "outcomeOf": [numbers.get(case_id, -1) for case_id in ids],
        # With this count in them, few passes would share an outcome.
        "checksOf": [checks.get(case_id, 0) for case_id in ids],
    }


def _outcome(case: Case) -> Fields:
    fields = {name: getattr(case, name) for name in _SHOWN}
    fields["isFailure"] = case.is_failure
    if case.aten_ops:
        fields["aten"], fields["fallbacks"] = list(case.aten_ops), case.fallbacks
    if case.unchecked:
        fields["unchecked"] = {explained(why): count for why, count in case.unchecked.items()}
    if case.seed is not None:  # As text, since it may be 0, or too large for JavaScript.
        fields["seed"] = str(case.seed)
    if case.unjudged:
        fields["unjudged"] = case.unjudged_checks
    if case.status in ("skipped", "unjudged"):
        fields["message"] = explained(case.message)
    if case.failure and case.failure.where:
        fields["where"] = location(case.failure.where)
    if case.failure and not _dtype_parameters(case):
        fields["dtypes"] = _dtypes_in(case.failure)
    return fields


def _context(column: Column) -> dict[str, Fields]:
    """What the gate and the rest of the report say of each case. Numbers count from 1."""
    context: dict[str, Fields] = defaultdict(dict)
    for case_id, entry in facts.known_by_case(column.gate).items():
        context[case_id]["known"] = {"reason": entry.reason, "link": entry.link}
    for finding in column.gate.findings:
        for case_id in finding.cases:
            context[case_id].setdefault("findings", {})[finding.category] = finding.reason
            if finding.category == "unjudged":
                context[case_id]["remedy"] = unjudged.remedy(finding)
    for case in column.results.cases if column.unplaced_ops else ():
        if unplaced := column.unplaced_ops.intersection(case.aten_ops):
            context[case.id]["unplaced"] = sorted(unplaced)
    for number, cause in enumerate(column.causes, 1):
        for case in cause.cases:
            context[case.id] |= {"cause": number, "isNew": cause.is_new}
    for number, culprit in enumerate(column.culprits, 1):
        for case_id in culprit.cases:
            context[case_id]["culprit"] = number
        for case_id in culprit.guessed if culprit.is_confirmed else culprit.cases:
            context[case_id]["isGuess"] = True
    for number, (_, note) in enumerate(column.notes, 1):
        for case in note.cases:
            context[case.id].setdefault("notes", []).append(number)
    return context


def _trend(trend: Trend) -> Fields:
    onsets = list(dict.fromkeys(episode.onset for episode in trend.episodes))
    numbers = {onset: number for number, onset in enumerate(onsets)}
    return {
        "points": trend.points,
        "onsets": [
            {
                "began": onset.began,
                "before": onset.before,
                "wasFailing": onset.was_failing,
                "changed": trend.changed_at(onset),
            }
            for onset in onsets
        ],
        "episodes": [
            {
                "id": each.case.id,
                "status": each.case.status,
                "isFailure": each.case.is_failure,
                "message": one_line(each.description or each.case.message),
                "onset": numbers[each.onset],
                "ended": each.ended,
                "ending": each.ending,
            }
            for each in trend.episodes
        ],
    }
