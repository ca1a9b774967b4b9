"""Turns a failed trial into what a report shows: a small call in words, and its repro script."""

from contextlib import suppress

import torch

from conformance.declarations import Declarations, Deviation, DeviationName
from conformance.engine.check_results import Explanation
from conformance.engine.executors import Executor
from conformance.engine.judge import judge
from conformance.engine.trial import Trial, TrialRunner
from conformance.formats.results import Failure
from conformance.oracles.call import Call, Diagnosis
from conformance.oracles.deviations import RULES
from conformance.program.data import Place, Program
from conformance.program.printing import Renderer, describe
from conformance.repro.scripts import ScriptWriter
from conformance.triage.controls import fails_on_the_cpu_too
from conformance.triage.shrinking import Shrinker
from conformance.triage.tracing import kernels_of_trial
from conformance.variations.axes import diagnosis_of
from conformance.variations.variation import Variation, label


def running(call: Call, variation: Variation, program: Program, executor: Executor) -> Failure:
    """Describes a program that is about to run, in case it never returns."""
    if described := call.describe():
        return described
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


class Explainer:
    """Explains the failures of one case."""

    def __init__(self, runner: TrialRunner, scripts: ScriptWriter, *, shrinks: bool) -> None:
        self._runner, self._scripts, self._shrinks = runner, scripts, shrinks
        self.has_seen_a_pass = False

    def explain(
        self, trial: Trial, control_of: Trial | None = None, *, is_flaky: bool
    ) -> Explanation:
        """Shrinks a failure and traces it to a kernel. It may be that of a trial's control."""
        call, smallest, diagnosis = trial.call, trial, Diagnosis()
        if call.is_valid and not is_flaky and trial.kind != "missing error":
            smallest, diagnosis = self._smallest(trial)
        # A model's call is shown at its real size, and only its script is shrunk.
        failure = self.failure_of(trial if call.is_of_a_model else smallest, trial)
        if smallest.seen.error and smallest.difference and not smallest.call.is_private:
            failure.detail = smallest.difference.detail
        if diagnosis.text or call.is_of_a_model:
            failure.diagnosis = diagnosis.text
        if control_of:
            failure.kind = "broken copy"
            failure.diagnosis += f". No op is involved, so {control_of.call.op} could not be judged"
        if is_flaky:
            failure.kind = "not repeatable"
            failure.diagnosis = f"the same call failed and then passed ({label(trial.variation)})"
        if self._runner.adapter.name != "cpu" and fails_on_the_cpu_too(trial):
            failure.diagnosis += (
                ". This is PyTorch's own bug: its CPU gets this variation wrong too"
            )
        failure.is_between_ops = diagnosis.is_between_ops
        failure.kernels = [] if control_of else kernels_of_trial(smallest, self._runner)
        if smallest.call.is_private and not diagnosis.has_saved_inputs:
            return Explanation(failure=failure, script="")
        # A fresh process too may have to make a model's call many times before it goes wrong.
        may_be_late = call.is_of_a_model and (self.has_seen_a_pass or call.expected.draws)
        return self._scripts.of_trial(failure, smallest, is_flaky=is_flaky or may_be_late)

    def explain_as_it_is(self, trial: Trial, diagnosis: str = "") -> Explanation:
        """Explains a refusal, or with a `diagnosis`, a failure that lies between several calls."""
        failure = self.failure_of(trial, trial)
        if diagnosis:
            failure.diagnosis, failure.is_between_ops = diagnosis, True
        else:
            failure.kernels = kernels_of_trial(trial, self._runner)
        if trial.call.is_private:
            return Explanation(failure=failure, script="")
        return self._scripts.of_trial(failure, trial)

    def _smallest(self, trial: Trial) -> tuple[Trial, Diagnosis]:
        assert trial.difference
        stand_ins = map(self._runner.try_to_run, trial.call.stand_ins(trial.difference))
        trial = next((each for each in stand_ins if each and each.fails_like(trial)), trial)
        if not self._shrinks and not trial.call.is_private:
            return trial, Diagnosis()
        shrinker = Shrinker(trial, self._runner)
        smallest = trial if trial.call.is_private else shrinker.smallest()
        return smallest, trial.call.diagnose(smallest.call, shrinker.attempt)

    def failure_of(self, trial: Trial, unshrunk: Trial) -> Failure:
        difference, executor = trial.difference, self._runner.executor
        assert difference
        failure = running(trial.call, trial.variation, trial.program, executor)
        failure.kind = difference.kind
        failure.detail = difference.pattern() if difference.pattern else difference.detail
        if difference.item is not None:
            failure.detail += f", at position {difference.item} of the lists"
        if trial.call.is_of_a_model:
            return failure
        failure.dtype, failure.elements = difference.dtype, difference.elements
        failure.diagnosis = diagnosis_of(trial.variation)
        declarations = executor.adapter.declarations
        for name in RULES:
            fits_both = all(_fits(each, name, declarations) for each in (trial, unshrunk))
            if fits_both and not _is_ruled_out(name, trial, executor):
                failure.detail += f". That fits the deviation `{name}`, which is not declared"
                break
        if trial.kind == "missing error" and _is_valid_on_the_cpu(trial.call):
            failure.detail += ". The CPU accepts it too, so the test may be wrong"
        return failure


def _is_valid_on_the_cpu(call: Call) -> bool:
    """The CPU cannot say so of a call whose tensors lie on several devices."""
    is_on_one_card = all(spec.place is Place.CARD for spec in call.program.inputs.values())
    return is_on_one_card and call.oracle.is_the_cpu and call.oracle.accepts(call.program)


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
