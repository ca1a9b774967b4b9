"""Turns a failed trial into the `Failure` that reports show."""

from contextlib import suppress

import torch

from conformance.call import Call
from conformance.declarations import Declarations, Deviation, DeviationName
from conformance.engine.executors import Executor
from conformance.engine.judge import judge
from conformance.engine.trial import Trial
from conformance.oracles.deviations import RULES
from conformance.program.data import Place, Program
from conformance.program.literals import describe
from conformance.program.rendering import Renderer
from conformance.results import Failure
from conformance.variations.axes import diagnosis
from conformance.variations.variation import Variation, label


def running(call: Call, variation: Variation, program: Program, executor: Executor) -> Failure:
    """For a program that is about to run, in case it never returns."""
    arguments = {}
    for name, spec in call.program.inputs.items():
        where = "" if spec.place is Place.CARD else f", on the {spec.place.value}"
        arguments[name] = describe(spec.values) + where
    renderer = Renderer(executor.cards(program))
    if call.program.definitions:
        text = "\n".join(renderer.statements(call.program.nodes))
    else:  # The diagnosis tells of any graph that a variation has put around it.
        text = renderer.expression((call.program if program.definitions else program).call)
    return Failure(
        call=text,
        arguments=arguments,
        diagnosis=f"the variation that was running: {label(variation)}",
    )


def failure_of(
    trial: Trial, executor: Executor, unshrunk: Trial, spoilt: Trial | None, *, is_flaky: bool
) -> Failure:
    """If `trial` is a control, `spoilt` is the trial of the op that it was made for."""
    assert trial.difference
    failure = running(trial.call, trial.variation, trial.program, executor)
    failure.kind, failure.detail = trial.difference.kind, trial.difference.detail
    failure.dtype, failure.elements = trial.difference.dtype, trial.difference.elements
    failure.diagnosis = diagnosis(trial.variation)
    declarations = executor.adapter.declarations
    for name in RULES:
        fits_both = all(_fits(each, name, declarations) for each in (trial, unshrunk))
        if fits_both and not _is_ruled_out(name, trial, executor):
            failure.detail += f". That fits the deviation `{name}`, which is not declared"
            break
    if trial.kind == "missing error" and _is_valid_on_the_cpu(trial.call):
        failure.detail += ". The CPU accepts it too, so the test may be wrong"
    if spoilt:
        failure.kind = "broken copy"
        failure.diagnosis += f". No op is involved, so {spoilt.call.op} could not be judged"
    if is_flaky:
        failure.kind = "not repeatable"
        failure.diagnosis = f"the same call failed and then passed ({label(trial.variation)})"
    return failure


def _is_valid_on_the_cpu(call: Call) -> bool:
    """The CPU cannot say so of a call whose tensors lie on several devices."""
    is_on_one_card = all(spec.place is Place.CARD for spec in call.program.inputs.values())
    return is_on_one_card and call.runs_on_cpu and call.oracle.accepts(call.program)


def _is_ruled_out(name: DeviationName, trial: Trial, executor: Executor) -> bool:
    """A deviation holds for the whole device, so a bug that only looks like it gets no hint."""
    if any(choice.is_layout or choice.subject in ("layout", "state") for choice in trial.variation):
        return True  # The same values passed in the plain call.
    adapter = executor.adapter
    if "eager" not in adapter.features:
        return False
    card = adapter.card(adapter.index)
    with executor.on_device(), suppress(Exception):
        if name == "narrows-64-bit-types":
            wide = torch.float64, torch.int64
            return all(torch.ones(1, dtype=each).to(card).dtype == each for each in wide)
        if name == "float64-cast-gives-float32":
            return torch.ones(1).to(card).to(torch.float64).dtype == torch.float64
    return False


def _fits(trial: Trial, name: DeviationName, declarations: Declarations) -> bool:
    """Whether the trial would have passed, had the device declared this deviation too."""
    if trial.seen.error:
        return False
    supposed = declarations + Declarations(deviations=(Deviation(name=name, reason="supposed"),))
    judgement = judge(trial.call, trial.variation, trial.seen, supposed)
    is_judged = not getattr(judgement.expected, "why_unjudged", "")
    return judgement.difference is None and is_judged and name in judgement.declared
