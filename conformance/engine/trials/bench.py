"""The device, as something to run trials on."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, cast

import torch

from conformance.devices import Adapter, Watch
from conformance.devices.torch_private import python_overrides
from conformance.dtypes import numbers
from conformance.engine.calls import expectations
from conformance.engine.calls.call import Call
from conformance.engine.calls.variations import WIDENED, Variation
from conformance.engine.source import portable
from conformance.engine.source.interpreter import evaluate, execute, new_scope
from conformance.engine.trials import coverage
from conformance.engine.trials.comparison import Difference, Result
from conformance.engine.trials.judging import judge
from conformance.engine.trials.program import write_program
from conformance.engine.trials.residents import Residents
from conformance.engine.trials.trial import Trial
from conformance.errors import in_brief
from conformance.results import Execution, Kind

HOST = Adapter(name="host", type="cpu", features=frozenset({"eager"}))  # For a second opinion.


class Bench:
    def __init__(self, adapter: Adapter, before: Callable[[Trial], None] | None = None) -> None:
        self.adapter = adapter
        self._before = before

    def attempt(
        self,
        call: Call,
        variation: Variation,
        *,
        is_valid: bool = True,
        residents: Residents | None = None,
    ) -> Trial:
        """Raises `InvalidCall` if the call is said to be valid and the oracle disagrees."""
        call = expectations.as_varied(call, variation)
        outcome = expectations.by_pytorch(call) if is_valid else None
        program = write_program(call, variation, outcome, self.adapter)
        trial = Trial(call, variation, program, is_valid, outcome)
        if self._before:  # It gets a script of the trial, which shares nothing with another.
            self._before(trial)
            residents = None
        side_effect = None
        try:
            with self.scope(trial) as scope:
                side_effect = self._run(trial, scope, residents)
        except Exception as error:
            trial.error = error
            with self.on_device():
                trial.poisoned = not self.adapter.is_healthy()
        judge(trial, self.adapter.declarations)
        if side_effect and (side_effect.kind == "write out of bounds" or not trial.difference):
            trial.difference = side_effect
        trial.is_misplaced = side_effect is not None and side_effect.kind == "placement"
        return trial

    def on_device(self) -> python_overrides:
        """A backend's global modes are on for its own tensors only."""
        return python_overrides(enabled=self.adapter is not HOST)

    @contextmanager
    def scope(self, trial: Trial) -> Iterator[dict[str, Any]]:
        program = trial.program
        scope = new_scope(trial.call.op.scope, program.data, {"run": self.adapter.run})
        with self.on_device(), ExitStack() as stack:
            for context in program.contexts:
                stack.enter_context(evaluate(context, scope))
            yield scope

    def ops_reached(self, trial: Trial) -> dict[str, Execution]:
        """The ATen ops of a trial that has run, and where each runs."""
        assert trial.outcome
        if "eager" not in self.adapter.features:
            return dict.fromkeys(trial.outcome.aten, "unknown")
        with self.scope(trial) as scope:
            execute(trial.program.setup, scope)
            call = partial(execute, trial.program.call[:1], scope)
            return coverage.observe(call, trial.call.op.function, self.adapter)

    def _run(
        self, trial: Trial, scope: dict[str, Any], residents: Residents | None
    ) -> Difference | None:
        """Returns the first claim that did not hold."""
        program, op = trial.program, trial.call.op
        spared = residents.lend(program, scope) if residents else set()
        execute([line for line in program.setup if line not in spared], scope)
        trial.was_set_up = True
        if residents:
            residents.keep(program, scope)
        aten = op.aten(trial.call.arguments) if op.aten and not trial.variation else None
        with self.adapter.watch(aten) if aten else nullcontext(Watch()) as watch:
            execute([*program.call, program.read], scope)
        trial.execution, trial.actual = watch.execution, scope["actual"]
        if trial.outcome is None:
            self.adapter.synchronize()  # An asynchronous device may raise only now.
            return None
        trial.results = _results(trial, scope["results"])
        try:
            canonical = evaluate(op.canonical, scope) if op.canonical else []
        except (RuntimeError, IndexError) as error:
            return Difference("value", f"the results do not fit together: {in_brief(error)}")
        trial.results += [Result(t.dtype, tuple(t.shape), numbers(t)) for t in canonical]
        try:
            claims = (*program.bystander_claims, *program.result_claims)
            execute([line for line in claims if line not in spared], scope)
        except portable.Mismatch as mismatch:
            if "current_card" in self.adapter.features:
                self.adapter.module.set_device(self.adapter.index)
            return Difference(cast(Kind, mismatch.kind), str(mismatch))
        return None


def _results(trial: Trial, on_device: list[torch.Tensor]) -> list[Result]:
    assert trial.outcome
    due, results = trial.outcome.parts, []
    for at, (tensor, actual) in enumerate(zip(on_device, trial.actual, strict=False)):
        # If the device and the host disagree on the dtype, the wrong one is judged.
        is_wrong = at >= len(due) or tensor.dtype != due[at].dtype
        says = tensor if is_wrong or WIDENED in trial.variation else actual
        results.append(Result(says.dtype, tuple(tensor.shape), numbers(actual)))
    return results
