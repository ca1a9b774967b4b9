"""Makes a case of its checks' results. No other code decides a status."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import TypeVar

from msgspec import structs

from conformance.declarations import UNSUPPORTED
from conformance.engine.trial import (
    CheckResult,
    Deviated,
    Errored,
    Explanation,
    Extent,
    Failed,
    NotChecked,
    Notes,
    Passed,
    Refused,
)
from conformance.errors import Gap, abridged
from conformance.formats.results import (
    Case,
    Execution,
    FailingVariation,
    Kind,
    Severity,
    Status,
    least_native,
)

Result = TypeVar("Result")


_HAVE_NOTES = (Passed, Deviated, Failed, Refused)


def summarize(case: Case, results: Sequence[CheckResult]) -> Case:
    """`case` holds what was known before it ran, such as its id."""
    failed, refused = _only(Failed, results), _only(Refused, results)
    passed = _only(Passed, results)
    judged = len(passed) + len(_only(Deviated, results)) + len(failed)
    by_the_test = sum(p.is_by_the_test for p in passed) + sum(f.is_by_the_test for f in failed)
    status, message = _status(results)
    notes = [result.notes for result in results if isinstance(result, _HAVE_NOTES) and result.notes]
    explanation = shown_explanation(results)
    failing = _failing_variations(failed)
    return structs.replace(
        case,
        status=status,
        message=message,
        checks=judged - by_the_test,
        aten_ops=_aten_ops(notes, explanation if failed else None),
        failure=explanation.failure if explanation else None,
        kinds=sorted({kind for each in failing for kind in each.kinds}),
        variations=[each.name for each in failing],
        failing=failing,
        severity=_severity(failed, refused, judged),
        excuse=min((r.excuse for r in refused), key=bool) if status == "unsupported" else "",
        refused=dict(Counter(result.reason for result in refused)),
        unchecked=_unchecked(results),
        unjudged=dict(
            Counter(r.reason for r in _only(NotChecked, results) if r.gap is not Gap.HARMLESS)
        ),
        free_elements=sum(result.free_elements for result in passed),
        declared=_declared(notes),
        observed=case.observed
        | {k: v for note in reversed(notes) for k, v in note.observed.items()},
        warnings=[*case.warnings, *(explanation.warnings if explanation else ())],
    )


def _only(kind: type[Result], results: Sequence[CheckResult]) -> list[Result]:
    return [result for result in results if isinstance(result, kind)]


def _status(results: Sequence[CheckResult]) -> tuple[Status, str]:
    """The first rule that applies gives the status and its message."""
    failed, refused = _only(Failed, results), _only(Refused, results)
    unmade = _only(NotChecked, results)
    if errors := _only(Errored, results):
        return "error", errors[0].message
    if failed:
        return "flaky" if all(each.is_flaky for each in failed) else "fail", _message(results)
    if telling := [each for each in refused if not each.excuse or each.ends_the_test]:
        return "unsupported", min(telling, key=lambda each: bool(each.excuse)).reason
    if inconclusive := [each for each in unmade if each.gap is Gap.INCONCLUSIVE]:
        return "unjudged", inconclusive[0].reason
    if deviated := _only(Deviated, results):
        return "deviation", f"as declared: {', '.join(deviated[0].names)}"
    if _only(Passed, results):
        return "pass", ""
    if refused:
        return "unsupported", refused[0].reason
    whole = [each for each in unmade if each.extent is not Extent.VARIATION]
    return "skipped", next((each.reason for each in (*whole, *unmade)), "it made no check")


def shown_explanation(results: Sequence[CheckResult]) -> Explanation | None:
    """Picks the failure that says most: a steady one, the op's own, the plainest, the first.

    With no failure, it is that of the first refusal that nothing excuses.
    """
    if not (failed := _only(Failed, results)):
        return next(filter(None, (each.explanation for each in _only(Refused, results))), None)
    explained = [each for each in failed if each.explanation]
    explained.sort(key=lambda f: (f.is_flaky, "broken copy" in f.kinds, f.variation != "plain"))
    return explained[0].explanation if explained else None


def _message(results: Sequence[CheckResult]) -> str:
    if (explanation := shown_explanation(results)) is None:
        return ""
    failure = explanation.failure
    call = "" if "\n" in failure.call else failure.call  # A whole program is too long.
    return ": ".join(filter(None, (failure.kind, call, abridged(failure.detail))))


def _failing_variations(failed: list[Failed]) -> list[FailingVariation]:
    kinds: dict[str, set[Kind]] = defaultdict(set)
    for result in failed:
        kinds[result.variation] |= result.kinds
    return [FailingVariation(name=name, kinds=sorted(kinds[name])) for name in sorted(kinds)]


def _severity(failed: list[Failed], refused: list[Refused], judged: int) -> Severity | None:
    unexcused = sum(not result.excuse for result in refused)
    if not failed:  # A case that is refused altogether can get no worse.
        return Severity(refused=unexcused) if unexcused and judged else None
    shares = [result.share_wrong for result in failed if result.share_wrong]
    errors = [result.relative_error for result in failed if result.relative_error]
    return Severity(
        checks=_two_digits(len(failed) / judged),
        elements=_two_digits(fmean(shares)) if shares else 0.0,
        error=round(math.log10(max(errors))) if errors else None,
        refused=unexcused,
    )


def _two_digits(share: float) -> float:
    return float(f"{share:.2g}")


def _unchecked(results: Sequence[CheckResult]) -> dict[str, int]:
    unmade = _only(NotChecked, results)
    endings = [(each.extent, each.gap) for each in unmade]
    if len(results) == 1 and endings == [(Extent.REST_OF_THE_TEST, Gap.HARMLESS)]:
        return {}  # It is a skipped case, and its message says why.
    return dict(Counter(result.reason for result in unmade))


def _aten_ops(notes: list[Notes], failure: Explanation | None) -> dict[str, Execution]:
    executions: dict[str, list[Execution]] = defaultdict(list)
    for note in notes:
        for name, execution in note.aten_ops.items():
            executions[name].append(execution)
    for name in failure.failure.kernels if failure else ():  # A call that raises has no notes.
        executions.setdefault(name, ["unknown"])
    return {name: least_native(executions[name]) for name in sorted(executions)}


def _declared(notes: list[Notes]) -> dict[str, bool]:
    """A deviation holds if any check needed it. What is unsupported must be refused in each."""
    held: dict[str, list[bool]] = defaultdict(list)
    for note in notes:
        for name, has_held in note.declared.items():
            held[name].append(has_held)
    return {name: all(v) if name.startswith(UNSUPPORTED) else any(v) for name, v in held.items()}
