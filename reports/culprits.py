"""Ranks the ATen kernels that explain a run's failures, so that a vendor knows where to start."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Set
from functools import partial

from conformance.errors import abridged
from conformance.formats.results import Case, Culprit, Results
from conformance.reports import facts
from conformance.reports.causes import symptom_of
from conformance.reports.coverage import own_aten_op
from conformance.reports.text import counted, first

TITLE = "What to fix first"
_OTHERS_NAMED = 3
# As in "Could not run 'aten::add_.Tensor'". All forms of an op have one name here.
_NAMED_OP = re.compile(r"\baten(?:::|\.)(__\w+__|\w*[^\W_])")


def culprits_of(results: Results) -> list[Culprit]:
    """Those in the results. A file from an earlier release has none, so they are ranked now."""
    ids = {case.id for case in results.cases}
    are_intact = all(each.cases and ids.issuperset(each.cases) for each in results.culprits)
    return results.culprits if results.culprits and are_intact else rank(results)


def rank(results: Results) -> list[Culprit]:
    """Those with the most new failures come first, and then those with the most known ones."""
    aten_names = results.run.all_aten_ops.names if results.run.all_aten_ops else set()
    failures = [case for case in results.cases if case.is_failure]
    suspects = {case.id: _suspects(case, aten_names) for case in failures}
    confirmed = {names[0] for names in suspects.values() if len(names) == 1}
    # One bug tends to show in one way, so only failures of the same kinds speak for each other.
    failed = Counter((name, *case.kinds) for case in failures for name in suspects[case.id])
    passed = Counter(name for c in results.cases if c.status == "pass" for name in c.aten_ops)

    def likelihood(case: Case, name: str) -> tuple[bool, float, str]:
        alike = failed[(name, *case.kinds)]
        # Ochiai's coefficient from fault localization, without its constant factor.
        return name in confirmed, alike / math.sqrt(alike + passed[name]), name

    explained: dict[str, list[Case]] = defaultdict(list)
    for case in failures:
        if suspects[case.id]:
            explained[max(suspects[case.id], key=partial(likelihood, case))].append(case)
    known = facts.known_by_case(facts.gate_of(results)) if explained else {}
    found = []
    for name, cases in explained.items():
        cases.sort(key=lambda c: (c.id in known, *_complexity(c, len(suspects[c.id]), name)))
        found.append(
            Culprit(
                op=name,
                cases=[case.id for case in cases],
                symptom=symptom_of(cases),
                error=_usual_error(cases),
                new=sum(case.id not in known for case in cases),
                is_confirmed=name in confirmed,
            )
        )
    return sorted(found, key=lambda c: (-c.new, -len(c.cases), not c.is_confirmed, c.op))


def headline(culprit: Culprit) -> str:
    """As in "mul: wrong dtype. A fix should clear 16 cases"."""
    name = culprit.op if culprit.is_confirmed else f"probably {culprit.op}"
    cases, known = counted(len(culprit.cases), "case"), len(culprit.cases) - culprit.new
    aside = f" ({known:,} known to the baseline)" if known else ""
    return f"{name}: {culprit.symptom}. A fix should clear {cases}{aside}"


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


def _suspects(case: Case, aten_names: Set[str]) -> list[str]:
    """The kernels that could be at fault, by the best evidence that the case holds."""
    named = _NAMED_OP.search(_error(case))
    if named and (named[1] in aten_names or not aten_names):
        return [named[1]]  # It may be an op that a kernel calls out of the harness's sight.
    if case.blames_a_copy:
        return ["as_strided" if "copy=view" in case.variations else "_to_copy"]
    traced = case.failure.kernels if case.failure else []
    if len(traced) == 1:
        return traced
    if case.failure and case.failure.is_between_ops:
        return []
    reached = traced or ([] if case.status == "unsupported" else case.aten_ops)
    return list(filter(None, dict.fromkeys([*reached, own_aten_op(case, aten_names)])))


def _error(case: Case) -> str:
    """The error that the device raised, in one line, or "" if it raised none."""
    if case.failure and case.failure.kind in ("unexpected error", "cannot compile", "broken copy"):
        is_raised = case.failure.kind != "broken copy" or "Error: " in case.failure.detail
        return abridged(case.failure.detail) if is_raised else ""
    return case.message if case.status == "unsupported" else ""


def _usual_error(cases: list[Case]) -> str:
    errors = list(filter(None, map(_error, cases)))
    return Counter(errors).most_common(1)[0][0] if 2 * len(errors) > len(cases) else ""


def _complexity(case: Case, suspects: int, kernel: str) -> tuple[object, ...]:
    """The simplest failure has a script, and the kernel alone in a plain and short call."""
    changes = min((name.count("=") for name in case.variations), default=0)
    length = sum(map(len, case.failure.arguments.values())) if case.failure else 0
    return (
        case.repro is None,
        suspects,
        len(case.aten_ops.keys() - {kernel}),
        changes,
        length,
        case.id,
    )
