"""Decides which kernel is to blame for each failure, and how sure that is.

The answer is kept in the results. Every report shows it, and none works out another.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Set
from functools import partial
from typing import NamedTuple

from conformance.declarations import short_name
from conformance.errors import abridged
from conformance.formats.results import MODEL_SUITES, Case, Culprit, Failure, Results
from conformance.gate.patterns import stem
from conformance.reports import facts
from conformance.reports.causes import shared_symptom, symptom
from conformance.reports.text import counted, first

TITLE = "What to fix first"
_OTHERS_NAMED = 3
# As in "Could not run 'aten::add_.Tensor'". All forms of an op have one name here.
_NAMED_OP = re.compile(r"\baten(?:::|\.)(__\w+__|\w*[^\W_])")
# As in "Expected all tensors to be on the same device".
_MIXED_DEVICES = re.compile(r"\b(?:same|different|two|multiple) (?:devices?|cards?)\b", re.I)
_INNERMOST_FRAME = re.compile(r'File "(.*)", line \d+ in (\w*)')
# The kernel behind each op of the default suites. Such a run lists no ATen ops to look one up in.
_KERNELS_OF_EXACT_OPS = {"to": "_to_copy"} | {
    name: name for name in ("bincount", "bucketize", "histc", "searchsorted")
}


class _Lead(NamedTuple):
    """Lists the kernels that could have caused one failure."""

    kernels: list[str]
    is_sure: bool = False  # There is one, and the failure shows that it is at fault.


def culprits_of(results: Results) -> list[Culprit]:
    """Those in the results. A file from an earlier release has none, so they are ranked now."""
    ids = {case.id for case in results.cases}
    are_intact = all(each.cases and ids.issuperset(each.cases) for each in results.culprits)
    return results.culprits if results.culprits and are_intact else rank(results)


def rank(results: Results) -> list[Culprit]:
    """Gives each failure to one kernel. Those with the most new failures come first."""
    aten_names = results.run.all_aten_ops.names if results.run.all_aten_ops else set()
    failures = [case for case in results.cases if case.is_failure]
    leads = {case.id: _lead(case, aten_names) for case in failures}
    confirmed = {lead.kernels[0] for lead in leads.values() if lead.is_sure}
    alone = {lead.kernels[0] for lead in leads.values() if len(lead.kernels) == 1}
    # One bug tends to show in one way, so only failures of the same kinds speak for each other.
    failed = Counter((name, *case.kinds) for case in failures for name in leads[case.id].kernels)
    passed = Counter(name for c in results.cases if c.status == "pass" for name in c.aten_ops)

    def likelihood(case: Case, name: str) -> tuple[bool, bool, float]:
        alike = failed[(name, *case.kinds)]
        # Ochiai's coefficient from fault localization, without its constant factor.
        return name in confirmed, name in alone, alike / math.sqrt(alike + passed[name])

    explained: dict[str, list[Case]] = defaultdict(list)
    for case in failures:
        if kernels := leads[case.id].kernels:
            explained[max(kernels, key=partial(likelihood, case))].append(case)
    known = facts.known_by_case(facts.gate_of(results)) if explained else {}
    guessed = {case_id for case_id, lead in leads.items() if not lead.is_sure}
    found = [_culprit(name, cases, known.keys(), guessed) for name, cases in explained.items()]
    return sorted(found, key=lambda c: (-c.new, -len(c.cases), not c.is_confirmed, c.op))


def _culprit(kernel: str, cases: list[Case], known: Set[str], guessed: Set[str]) -> Culprit:
    """Puts first the simplest case that shows the commonest symptom of its most telling cases."""

    def standing(case: Case) -> tuple[bool, bool]:
        return case.id in guessed, case.id in known

    cases = sorted(cases, key=lambda case: (standing(case), _complexity(case, kernel)))
    telling = [case for case in cases if standing(case) == standing(cases[0])]
    [(commonest, _)] = Counter(map(symptom, telling)).most_common(1)
    example = next(case for case in telling if symptom(case) == commonest)
    ids = [example.id, *(case.id for case in cases if case is not example)]
    return Culprit(
        op=kernel,
        cases=ids,
        symptom=shared_symptom(example, cases),
        error=_usual_error(cases),
        new=sum(case_id not in known for case_id in ids),
        is_confirmed=example.id not in guessed,
        guessed=[case_id for case_id in ids if case_id in guessed],
    )


def headline(culprit: Culprit) -> str:
    """Gives a line such as "mul: wrong dtype. A fix should clear 16 cases"."""
    cases, known = counted(len(culprit.cases), "case"), len(culprit.cases) - culprit.new
    asides = [f"{known:,} known to the baseline"] if known else []
    if culprit.is_confirmed and culprit.guessed:
        asides.append(f"{len(culprit.guessed):,} by a guess")
    aside = f" ({', '.join(asides)})" if asides else ""
    hedge, verb = ("", "should") if culprit.is_confirmed else ("probably ", "may")
    return f"{hedge}{culprit.op}: {culprit.symptom}. A fix {verb} clear {cases}{aside}"


def evidence(culprit: Culprit, simplest: Case) -> list[tuple[str, str]]:
    """What a summary shows below the headline, each with its label."""
    failure = simplest.failure
    inputs = [f"{name}: {text}" for name, text in failure.arguments.items()] if failure else []
    found = {
        "Simplest": simplest.id,
        "Call": _on_one_line(failure.call) if failure else "",
        "Inputs": "; ".join(inputs),
        "Result": abridged(failure.detail) if failure else simplest.message,
        "Also": ", ".join(first(culprit.cases[1:], _OTHERS_NAMED)),
    }
    return [(label, text) for label, text in found.items() if text]


def _on_one_line(call: str) -> str:
    """A generated program has several."""
    return "; ".join(line.strip() for line in call.split("\n")).replace("):;", "):")


def _lead(case: Case, aten_names: Set[str]) -> _Lead:
    """A kernel is right to refuse operands that an earlier one has put on the wrong card."""
    lead = _lead_as_shown(case, aten_names)
    return _Lead(lead.kernels) if _MIXED_DEVICES.search(_error(case)) else lead


def _lead_as_shown(case: Case, aten_names: Set[str]) -> _Lead:
    """Reads the failure that the case shows. Its other calls say nothing of that one."""
    failure = case.failure or Failure()
    if case.is_of_a_contract and not case.blames_a_copy:
        # Several of a vendor's functions may have one contract, and each has a test of its own.
        return _Lead([f"{case.op} ({stem(case.id)})"], is_sure=failure.kernels == [case.op])
    named = dict.fromkeys(_NAMED_OP.findall(_error(case)))
    if ops := [name for name in named if name in aten_names or not aten_names]:
        # It may be an op that a kernel calls out of the harness's sight.
        return _Lead(ops, is_sure=len(ops) == 1)
    if case.blames_a_copy:
        return _lead_of_a_copy(case)
    if len(failure.kernels) == 1:
        return _Lead(failure.kernels, is_sure=True)
    if failure.is_between_ops:
        return _Lead([])
    if case.suite == "audit" and case.status in ("crash", "timeout") and failure.call:
        return _Lead([case.op], is_sure=True)  # An audit waits for each call, and noted this one.
    innermost = _INNERMOST_FRAME.search(failure.stack)
    if innermost and "/torch/" in innermost[1].replace("\\", "/") and innermost[2] in aten_names:
        return _Lead([innermost[2]])
    own = own_aten_op(case, aten_names)
    return _Lead([*failure.kernels, *failure.suspects] or ([own] if own else []))


def _lead_of_a_copy(case: Case) -> _Lead:
    """A view can be read only by copying it, so either may be what is wrong with one."""
    is_a_view = "copy=view" in case.variations
    return _Lead(["as_strided"]) if is_a_view else _Lead(["_to_copy"], is_sure=True)


def broken_copy(case: Case) -> str:
    """Names the culprit of a case that blames a copy, with the mark of a guess."""
    lead = _lead_of_a_copy(case)
    return lead.kernels[0] if lead.is_sure else f"probably {lead.kernels[0]}"


def own_aten_op(case: Case, aten_names: Set[str]) -> str:
    """Gives the ATen op that a case is named for, or "" if there is none."""
    if case.op in _KERNELS_OF_EXACT_OPS:
        return _KERNELS_OF_EXACT_OPS[case.op]
    if case.suite in MODEL_SUITES:
        return case.op
    # A case that names no op has its suite's name, which may be `device`.
    if case.op == case.suite or case.is_of_a_contract:
        return ""
    return next((name for name in (case.op, short_name(case.op)) if name in aten_names), "")


def _error(case: Case) -> str:
    """The error that the device raised, in one line, or "" if it raised none."""
    if case.failure and case.failure.kind in ("unexpected error", "cannot compile", "broken copy"):
        is_raised = case.failure.kind != "broken copy" or "Error: " in case.failure.detail
        return abridged(case.failure.detail) if is_raised else ""
    return case.message if case.status == "unsupported" else ""


def _usual_error(cases: list[Case]) -> str:
    errors = list(filter(None, map(_error, cases)))
    return Counter(errors).most_common(1)[0][0] if 2 * len(errors) > len(cases) else ""


def _complexity(case: Case, kernel: str) -> tuple[object, ...]:
    """The simplest failure has a script, and the kernel alone in a plain and short call."""
    changes = min((name.count("=") for name in case.variations), default=0)
    length = sum(map(len, case.failure.arguments.values())) if case.failure else 0
    return (
        case.repro is None,
        len(case.aten_ops.keys() - {kernel}),
        changes,
        length,
        case.id,
    )
