"""Grouping failures by likely cause, so that one bug in many cases reads as one finding."""

import re
from collections import Counter, defaultdict
from typing import NamedTuple

from conformance.errors import abridged
from conformance.formats.results import Case, Culprit, Gate, Kind, Known
from conformance.gate.patterns import stem
from conformance.reports.facts import Section, known_by_case
from conformance.reports.text import counted, first, one_line

SHARED_BY = 3  # A symptom of this many ops points to code that they share.
SHARE_OF_OPS = 0.05  # Among hundreds of ops, a few mishandle a layout each in a way of its own.

_SUBJECTS = {"to": "cast"}  # Ops whose own name reads badly in a title.
_SYMPTOMS: dict[Kind, str] = {
    "value": "wrong values",
    "dtype": "wrong dtype",
    "shape": "wrong shape",
    "placement": "result on the wrong device",
    "missing error": "accepts an invalid call",
    "unexpected error": "raises on a valid call",
    "input changed": "changes its input",
    "write out of bounds": "writes out of bounds",
    "state changed": "changes global state",
    "not repeatable": "results vary",
    "assertion": "an assertion fails",
    "broken copy": "a copy is wrong",
    "aliasing": "shares memory wrongly",
    "cannot compile": "does not compile",
}
_OUTCOMES = {
    "crash": "crashes",
    "error": "an error in the test or the harness",
    "timeout": "hangs",
    "flaky": "results vary",
    "unsupported": "refused, but not declared unsupported",
}
# Choices that one bug tends to break together have the same words.
_CONDITIONS = {
    choice: words
    for words, choices in {
        "a tensor is not contiguous": "strided transposed padded channels_last expanded",
        "a tensor has a storage offset": "offset unaligned",
        "a tensor is lazily conjugated or negated": "conj neg",
        "the result goes to an existing tensor": "out",
        "it is done in place": "in_place",
        "`out` must be resized": "empty_out",
        "copying to the device": "to_device",
        "copying to the host": "to_host",
        "copying across cards": "across_cards",
        "the copy is non-blocking": "to_device_non_blocking to_host_non_blocking",
        "other calls came before": "again among_others",
        "deterministic mode is on": "deterministic",
        "a second card is used": "other_card other_card_current",
        "tensors keep the layout that they were given": "as_given",
        "a tensor does not go to the device and back intact": "transfer",
        "a view of a tensor is wrong": "view",
        "a side stream is current": "side_stream",
        "the result is widened on the device": "widened",
    }.items()
    for choice in choices.split()
}

Conditions = tuple[str, ...]  # All must hold for a failure. Empty if the plainest call fails.


class Cause(NamedTuple):
    title: str
    cases: list[Case]
    is_new: bool  # The baseline does not account for it.


def causes(cases: list[Case], gate: Gate) -> list[Cause]:
    """Each failure is in one group. New ones come first, and then the largest."""
    known = known_by_case(gate)
    failures = [case for case in cases if case.is_failure or case.status == "error"]
    conditions = _likeliest_conditions(failures)
    symptoms = {case.id: _symptom_across_ops(case, conditions[case.id]) for case in failures}
    ops: dict[object, set[str]] = defaultdict(set)
    for case in failures:
        ops[symptoms[case.id]].add(case.op)

    many = max(SHARED_BY, SHARE_OF_OPS * len({case.op for case in cases}))
    groups: dict[tuple[object, ...], list[Case]] = defaultdict(list)
    for case in failures:
        shared = symptoms[case.id]
        is_shared = shared and len(ops[shared]) >= (SHARED_BY if _raises(case) else many)
        # Each kernel test is of another function, though several may have one contract.
        subject = stem(case.id) if case.is_of_a_contract else case.op
        sign = shared if is_shared else (subject, conditions[case.id] or _signature(case))
        if case.blames_a_copy:
            sign = conditions[case.id]
        groups[sign, case.status, _excuse(known.get(case.id))].append(case)
    found = [
        Cause(_title(group, conditions[group[0].id]), group, group[0].id not in known)
        for group in groups.values()
    ]
    return sorted(found, key=lambda cause: (not cause.is_new, -len(cause.cases), cause.title))


def leads(cases: list[Case], gate: Gate, culprits: list[Culprit], listed: int) -> list[Section]:
    """The causes of new failures that have no culprit, if they are too many to list each case."""
    explained = {case_id for culprit in culprits for case_id in culprit.cases}
    others = [case for case in cases if case.id not in explained]
    new = [cause for cause in causes(others, gate) if cause.is_new]
    if sum(len(cause.cases) for cause in new) <= listed:
        return []
    title = "Other likely causes" if culprits else "Likely causes"
    return [Section(title, [f"{counted(len(c.cases), 'case')}: {c.title}" for c in new])]


def shared_symptom(example: Case, cases: list[Case]) -> str:
    """Says what the example shows, with a condition only if all of the cases fail under it."""
    when, *other_ways = _ways(example)
    is_shared = when and not other_ways and all(when in _ways(case) for case in cases)
    text = f"{symptom(example)} when {' and '.join(when)}" if is_shared else symptom(example)
    return f"{text}, among other symptoms" if len(set(map(symptom, cases))) > 1 else text


def symptom(case: Case) -> str:
    """Puts the failure that a case shows into a few words."""
    kind = case.failure.kind if case.failure else None
    return _OUTCOMES.get(case.status) or (_SYMPTOMS[kind] if kind else "fails")


def _likeliest_conditions(failures: list[Case]) -> dict[str, Conditions]:
    """Of the ways in which each case fails, the simplest, and then the commonest for its op."""
    ways = {case.id: _ways(case) for case in failures}
    votes = Counter((case.op, way) for case in failures for way in ways[case.id])
    return {
        case.id: min((len(way), -votes[case.op, way], way) for way in ways[case.id])[-1]
        for case in failures
    }


def _ways(case: Case) -> set[Conditions]:
    """Resizing is no condition of a failure that any `out` triggers."""
    names = [
        name
        for name in case.variations
        if "form=empty_out" not in name
        or name.replace("form=empty_out", "form=out") not in case.variations
    ]
    return set(map(_conditions, names)) or {()}


def _conditions(variation: str) -> Conditions:
    choices = (choice for choice in variation.split("+") if choice != "plain")
    return tuple(sorted({_CONDITIONS.get(each.partition("=")[2], each) for each in choices}))


def _symptom_across_ops(case: Case, when: Conditions) -> object:
    """What code that many ops share could cause. Plain wrong values say nothing of the sort."""
    if case.status == "unsupported":
        return case.status
    return (when, _signature(case)) if when or _raises(case) else None


def _raises(case: Case) -> bool:
    is_an_error = case.failure is not None and case.failure.kind == "unexpected error"
    return is_an_error and case.status != "unsupported"


def _signature(case: Case) -> object:
    """What tells two bugs of an op apart, where no variation does."""
    kind = case.failure.kind if case.failure else None
    if case.failure and kind == "unexpected error":
        return re.sub(r"'[^']*'|\w*\d\w*", "", abridged(case.failure.detail))
    if kind == "assertion":
        return stem(case.id)
    return kind or (case.failure.signal if case.failure else "")


def _excuse(entry: Known | None) -> tuple[str, str] | None:
    return (entry.reason, entry.link) if entry else None


def _title(cases: list[Case], when: Conditions) -> str:
    case = cases[0]
    if case.blames_a_copy:
        return f"Broken copy, and no fault of these cases' ops: {' and '.join(when)}"
    kinds = Counter(each.failure.kind for each in cases if each.failure and each.failure.kind)
    kind = kinds.most_common(1)[0][0] if kinds else None
    subject = ", ".join(first(sorted({_SUBJECTS.get(each.op, each.op) for each in cases}), 3))
    if case.is_of_a_contract and len({stem(each.id) for each in cases}) == 1:
        subject = f"{case.op} ({stem(case.id)})"
    words = _OUTCOMES.get(case.status) or (_SYMPTOMS[kind] if kind else "fails")
    if when:
        words += f" when {' and '.join(when)}"
    elif kind == "assertion":
        subject = stem(case.id)
    elif case.failure and _raises(case):
        words += f" ({one_line(abridged(case.failure.detail), 200)})"
    elif case.failure and case.failure.signal:
        words += f" ({case.failure.signal})"
    return f"{subject}: {words}"
