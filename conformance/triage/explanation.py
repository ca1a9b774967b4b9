"""Explains a failed trial: it shrinks the call, puts it in words, and has its script written."""

import math
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from msgspec import structs

from conformance.declarations import Declarations, Deviation, DeviationName
from conformance.engine.executors import Executor
from conformance.engine.judge import judge
from conformance.engine.trial import Explanation, Trial, TrialRunner
from conformance.errors import Unjudgeable, in_brief
from conformance.formats.results import Failure
from conformance.oracles.call import Call, Diagnosis, Outcome
from conformance.oracles.deviations import RULES
from conformance.oracles.dimensions import axes_by_length
from conformance.program.data import (
    Place,
    Program,
    forward_call,
    with_forward_call,
    without_unused_inputs,
)
from conformance.program.printing import Renderer, describe
from conformance.repro.scripts import ScriptWriter
from conformance.triage.controls import fails_on_the_cpu_too, is_no_valid_call
from conformance.triage.tracing import blame_of_trial, origin_of_error
from conformance.variations.axes import diagnosis_of, is_offered
from conformance.variations.variation import Variation, label

_FEW_ELEMENTS = 8  # Up to this many, each is made plainer on its own.
_SAME_VALUES = ("dirty", "far", "layout", "mode", "state", "stretch")


def running(call: Call, variation: Variation, program: Program, executor: Executor) -> Failure:
    """Describes a program that is about to run, in case it never returns."""
    if described := call.describe():
        return described
    arguments = {}
    for name, spec in call.program.inputs.items():
        where = "" if spec.place is Place.CARD else f", on the {spec.place.value}"
        if program.folding and (shape := program.values[name].shape) != spec.values.shape:
            where += f", repeated to the shape {list(shape)}"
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
        if diagnosis.text and trial.variation:
            failure.diagnosis += f"; {diagnosis.text}"
        elif diagnosis.text or call.is_of_a_model:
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
        if not control_of:
            failure.kernels, failure.suspects = blame_of_trial(smallest, self._runner, diagnosis)
            failure.diagnosis = ". ".join(
                filter(None, (failure.diagnosis, origin_of_error(smallest)))
            )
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
            failure.kernels, failure.suspects = blame_of_trial(trial, self._runner, Diagnosis())
        if trial.call.is_private:
            return Explanation(failure=failure, script="")
        return self._scripts.of_trial(failure, trial)

    def _smallest(self, trial: Trial) -> tuple[Trial, Diagnosis]:
        assert trial.difference
        stand_ins = map(self._runner.try_to_run, trial.call.stand_ins(trial.difference))
        trial = next((each for each in stand_ins if each and each.fails_like(trial)), trial)
        # A stretched call has been cut down to the least that can be repeated.
        if trial.program.folding or not (self._shrinks or trial.call.is_private):
            return trial, Diagnosis()
        shrinker = Shrinker(trial, self._runner)
        smallest = shrinker.smallest()
        return smallest, trial.call.diagnose(smallest.call, shrinker.attempt)

    def failure_of(self, trial: Trial, unshrunk: Trial) -> Failure:
        difference, executor = trial.difference, self._runner.executor
        assert difference
        failure = running(trial.call, trial.variation, trial.program, executor)
        failure.kind = difference.kind
        failure.detail = difference.pattern() if difference.pattern else difference.detail
        if difference.item is not None:
            failure.detail += f", at position {difference.item} of the lists"
        if (row := trial.seen.oddest_row) and (folding := trial.program.folding):
            failure.detail += f". Its rows from {folding.period} on stand for those from {row:,} on"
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
    if any(choice.is_layout or choice.subject in _SAME_VALUES for choice in trial.variation):
        return True  # The same values passed in the plain call.
    if any(choice.subject == "special" and "_in_" in choice.value for choice in trial.variation):
        return True  # It is about where one value spreads.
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
    """Tells whether the trial would have passed, had the device declared this deviation too."""
    if trial.seen.error:
        return False
    deviations = *declarations.deviations, Deviation(name=name, reason="supposed")
    supposed = structs.replace(declarations, deviations=deviations)
    judgement = judge(trial.call, trial.variation, trial.seen, supposed)
    is_judged = not getattr(judgement.expected, "why_unjudged", "")
    return judgement.difference is None and is_judged and name in judgement.declared


class Shrinker:
    """Looks into one failed trial, within the budget of its call."""

    def __init__(self, trial: Trial, runner: TrialRunner) -> None:
        self._failed, self._runner = trial, runner
        self._deadline = time.monotonic() + min(trial.call.budget.seconds, runner.seconds_to_shrink)
        self._latest: Trial | None = None

    def smallest(self) -> Trial:
        """Finds the trial of the smallest call that fails in the same way."""
        smallest, attempts = self._failed, 0
        budget, stages = smallest.call.budget, smallest.call.stages() or _STAGES_OF_ONE_CALL
        for _ in range(budget.rounds):
            before = smallest
            for stage in stages:
                candidates = filter(None, stage(smallest.call))
                while candidate := next(candidates, None):
                    attempts += 1
                    if attempts > budget.attempts or time.monotonic() > self._deadline:
                        return smallest
                    if self.attempt(candidate) is Outcome.FAILS and self._latest:
                        smallest, candidates = self._latest, filter(None, stage(candidate))
            if smallest is before:
                break
        return smallest

    def attempt(self, call: Call | None) -> Outcome:
        """Runs another call in the failed trial's variation."""
        if call is None:
            return Outcome.UNKNOWN
        if time.monotonic() > self._deadline:
            return Outcome.NOT_TRIED
        failed = self._failed
        try:
            if failed.variation and not is_offered(call, failed.variation, self._runner.adapter):
                return Outcome.UNKNOWN
            self._latest = again = self._runner.run(call, failed.variation)
        # The CPU, or a suite's `canonical`, need not take so small a call or so few arguments.
        except (Unjudgeable, ValueError, RuntimeError, IndexError, TypeError):
            return Outcome.UNKNOWN
        if not again.has_failed:
            return Outcome.UNKNOWN if again.judgement.unjudged else Outcome.PASSES
        is_alike = again.fails_like(failed) and _gist(again) == _gist(failed)
        return (
            Outcome.FAILS if is_alike and not is_no_valid_call(again) else Outcome.FAILS_OTHERWISE
        )


def _gist(trial: Trial) -> str:
    """Gives the words of its error, without the numbers and the names that shrinking changes."""
    return re.sub(r"[\W_]|\w*\d\w*", "", in_brief(trial.seen.error)) if trial.seen.error else ""


def _without_an_option(call: Call) -> Iterator[Call]:
    """Drops one keyword, or a last positional argument that is no tensor."""
    node = forward_call(call.program)
    smaller = [
        replace(node, kwargs={key: value for key, value in node.kwargs.items() if key != name})
        for name in node.kwargs
        if node.kwargs[name] is not Place.CARD
    ]
    if (
        len(node.args) > 1
        and not call.oracle.is_exact
        and isinstance(node.args[-1], int | float | str | None)
    ):
        smaller.append(replace(node, args=node.args[:-1]))
    for each in smaller:
        yield call.with_program(without_unused_inputs(with_forward_call(call.program, each)))


def _halvings(number: int) -> Iterator[int]:
    while number := number // 2:
        yield number


def _sliced(call: Call) -> Iterator[Call]:
    """Axes of one length are first cut together, as an input and its weights must be."""
    tensors = call.program.values
    for size, together in sorted(axes_by_length(call.program).items(), reverse=True):
        # Some of PyTorch's kernels trust the length of a per-channel vector, and read past its end.
        is_tied = not call.oracle.is_exact and any(tensors[name].ndim == 1 for name, _ in together)
        groups = [together]
        if len(together) > 1 and not is_tied:
            groups += [[axis] for axis in together]
        for cut in _halvings(size):
            for group in groups:
                for start in (0, cut):
                    sliced = dict(tensors)
                    for name, dim in group:
                        sliced[name] = sliced[name].narrow(dim, start, size - cut)
                    yield call.with_program(call.program.with_values(sliced))
    for name, tensor in tensors.items():
        if tensor.ndim > 1:
            yield call.with_program(call.program.with_values({name: tensor.flatten()}))


def _with_a_plainer_scalar(call: Call) -> Iterator[Call]:
    node = forward_call(call.program)
    for args, kwargs in _plainer((node.args, dict(node.kwargs))):
        yield call.with_program(
            with_forward_call(call.program, replace(node, args=args, kwargs=kwargs))
        )


def _plainer(value: Any) -> Iterator[Any]:
    """Changes one number in a value. No size becomes 0, since kernels divide by sizes."""
    if value is True:
        yield False
    elif type(value) is int and value > 1:
        yield from (value - cut for cut in _halvings(value))
    elif type(value) is float and value not in (0, 1):
        yield 1.0
        if math.isfinite(value) and round(value) not in (0, 1, value):
            yield float(round(value))
    elif type(value) in (list, tuple):
        for at, item in enumerate(value):
            yield from (type(value)([*value[:at], new, *value[at + 1 :]]) for new in _plainer(item))
    elif type(value) is dict:
        for key, item in value.items():
            yield from ({**value, key: new} for new in _plainer(item))


def _with_plainer_values(call: Call) -> Iterator[Call]:
    for name, tensor in call.program.values.items():
        for plainer in _plainer_tensors(tensor):
            yield call.with_program(call.program.with_values({name: plainer}))


def _plainer_tensors(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    flat = tensor.reshape(-1)
    if tensor.numel() > _FEW_ELEMENTS:
        if any(value not in (0, 1) for value in flat[: _FEW_ELEMENTS**2].tolist()):
            yield from (torch.full(tensor.shape, plain).to(tensor.dtype) for plain in (0, 1))
        return
    for at, value in enumerate(flat.tolist()):
        for plain in () if value == 0 else (0,) if value == 1 else (0, 1):
            plainer = tensor.clone(memory_format=torch.contiguous_format)
            plainer.view(-1)[at] = torch.tensor(plain).to(tensor.dtype)
            yield plainer


_STAGES_OF_ONE_CALL = _without_an_option, _sliced, _with_a_plainer_scalar, _with_plainer_values
