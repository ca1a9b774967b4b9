"""Turns a failed trial into a `Failure`, and that into words."""

from conformance.engine.calls.variations import diagnosis, label
from conformance.engine.source.literals import describe
from conformance.engine.trials.comparison import acceptable
from conformance.engine.trials.trial import Trial
from conformance.results import Failure

_WRONG_SHOWN = 5


def running(trial: Trial) -> Failure:
    """For a trial that is about to run, in case it never returns."""
    return Failure(
        call=trial.program.expression,
        arguments={name: describe(tensor) for name, tensor in trial.call.tensors.items()},
        diagnosis=f"the variation that was running: {label(trial.variation)}",
    )


def failure_of(trial: Trial, *, is_flaky: bool) -> Failure:
    assert trial.difference
    failure = running(trial)
    failure.kind, failure.detail = trial.difference.kind, trial.difference.detail
    failure.dtype, failure.elements = trial.difference.dtype, trial.difference.elements
    failure.diagnosis = diagnosis(trial.variation)
    for name, place in trial.call.places.items():
        failure.arguments[name] += f", on the {place}"
    if is_flaky:
        failure.kind = "not repeatable"
        failure.diagnosis = f"the same call failed and then passed ({label(trial.variation)})"
    return failure


def in_words(failure: Failure) -> str:
    wrong = [element for element in failure.elements if element.wrong][:_WRONG_SHOWN]
    lines = [
        failure.call,
        *(f"  {name}: {value}" for name, value in failure.arguments.items()),
        f"{failure.kind}: {failure.detail}" if failure.kind else failure.detail,
        *(f"  result{e.position} is {e.actual}, expected {acceptable(e)}" for e in wrong[1:]),
        failure.diagnosis,
    ]
    return "\n".join(filter(None, lines))
