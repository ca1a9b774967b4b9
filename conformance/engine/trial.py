"""Runs one variation of one call on the device, and judges it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import lru_cache, partial
from types import CodeType
from typing import Any, cast

import torch

from conformance.devices import Adapter, Watch
from conformance.devices.torch_private import python_overrides
from conformance.dtypes import numbers
from conformance.engine import coverage, expectations, portable
from conformance.engine.call import Call
from conformance.engine.comparison import Difference, Result, compare_all
from conformance.engine.program import Program, write_program
from conformance.engine.variations import Choice, Variation
from conformance.oracles.expected import Outcome
from conformance.results import Execution, Kind

_CPU = Adapter(name="cpu", type="cpu", features=frozenset({"eager"}))
_ON_ANY_CARD = {"other_card", "other_card_current", "side_stream"}


@dataclass
class Trial:
    call: Call
    variation: Variation
    program: Program
    is_valid: bool
    outcome: Outcome | None  # What it is held against. None if it must raise.
    difference: Difference | None = None  # None if it passed.
    error: Exception | None = None
    was_set_up: bool = False
    poisoned: bool = False  # The device has not worked since.
    actual: list[torch.Tensor] = field(default_factory=list)  # Its results, on the CPU.
    results: list[Result] | None = None
    execution: Execution = "unknown"
    declared: dict[str, bool] = field(default_factory=dict)  # Whether each was needed to pass.

    @property
    def kind(self) -> Kind | None:
        return self.difference.kind if self.difference else None

    @property
    def result_names(self) -> list[str]:
        """For a failure to say which result is wrong. Empty if there is only the one."""
        assert self.outcome
        outcome, named = self.outcome, self.call.op.result_names
        if len(outcome.parts) == 1 and not named:
            return []
        canonical = self.call.op.canonical.partition("(")[0]
        return [
            *(named or (f"result {at}" for at in range(outcome.returned))),
            *(f"`{name}`" for name in outcome.written),
            *(f"result {at} of {canonical}" for at in range(len(outcome.parts))),
        ]


def one_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [""]
    text = lines[0].partition(". This could be because")[0]  # The dispatcher goes on at length.
    return f"{type(error).__name__}: {text[:300]}".removesuffix(": ")


@lru_cache(maxsize=2**14)
def _compiled(source: str, mode: str) -> CodeType:
    return compile(source, "<trial>", mode)


def _execute(lines: Iterable[str], scope: dict[str, Any]) -> None:
    for line in lines:
        exec(_compiled(line, "exec"), scope)


class Bench:
    """The device, as something to run trials on."""

    def __init__(self, adapter: Adapter, before: Callable[[Trial], None] | None = None) -> None:
        self.adapter = adapter
        self._before = before

    def attempt(self, call: Call, variation: Variation, *, is_valid: bool = True) -> Trial:
        """Raises `InvalidCall` if the call is said to be valid and the oracle disagrees."""
        call = expectations.as_varied(call, variation)
        outcome = expectations.by_pytorch(call) if is_valid else None
        program = write_program(call, variation, outcome, self.adapter)
        trial = Trial(call, variation, program, is_valid, outcome)
        if self._before:
            self._before(trial)
        side_effect = None
        try:
            side_effect = self._run(trial)
        except Exception as error:
            trial.error = error
            with python_overrides(enabled=True):
                trial.poisoned = not self.adapter.is_healthy()
        self._judge(trial)
        if side_effect and (side_effect.kind == "write out of bounds" or not trial.difference):
            trial.difference = side_effect
        return trial

    @contextmanager
    def _scope(self, trial: Trial) -> Iterator[dict[str, Any]]:
        scope = {
            **portable.NAMES,
            **trial.call.op.scope,
            **trial.program.data,
            "run": self.adapter.run,
        }
        with python_overrides(enabled=self.adapter is not _CPU), ExitStack() as stack:
            for context in trial.program.contexts:
                stack.enter_context(eval(_compiled(context, "eval"), scope))
            yield scope

    def _run(self, trial: Trial) -> Difference | None:
        """Returns the first claim that did not hold."""
        program, call = trial.program, trial.call
        aten = call.op.aten(call.arguments) if call.op.aten and not trial.variation else None
        with self._scope(trial) as scope:
            _execute(program.setup, scope)
            trial.was_set_up = True
            with self.adapter.watch(aten) if aten else nullcontext(Watch()) as watch:
                _execute([*program.call, program.read], scope)
            trial.execution, trial.actual = watch.execution, scope["actual"]
            if trial.outcome is None:
                self.adapter.synchronize()  # An asynchronous device may raise only now.
                return None
            trial.results = _results(trial, scope["results"])
            if call.op.canonical:
                try:
                    canonical = eval(_compiled(call.op.canonical, "eval"), scope)
                except (RuntimeError, IndexError) as error:
                    return Difference(
                        "value", f"the results do not fit together: {one_line(error)}"
                    )
                trial.results += [Result(t.dtype, tuple(t.shape), numbers(t)) for t in canonical]
            try:
                _execute([*program.bystander_claims, *program.result_claims], scope)
            except portable.Mismatch as mismatch:
                if "current_card" in self.adapter.features:
                    self.adapter.module.set_device(self.adapter.index)
                return Difference(cast(Kind, mismatch.kind), str(mismatch))
        return None

    def _judge(self, trial: Trial) -> None:
        declarations = self.adapter.declarations
        trial.difference = _held_against(trial, trial.outcome)
        while trial.kind == "value" and trial.outcome and trial.outcome.looser:
            trial.outcome = trial.outcome.looser()
            trial.difference = _held_against(trial, trial.outcome)
        if trial.outcome is None:
            names = expectations.letting_through(trial.call, declarations)
            trial.declared = dict.fromkeys(names, trial.kind == "missing error")
            trial.difference = None if any(trial.declared.values()) else trial.difference
            return
        if trial.call.op.function and not trial.difference:
            return  # Its loosest bound is too dear to work out only to call a declaration stale.
        declared = expectations.by_declaration(trial.call, trial.variation, declarations)
        if declared is None:
            return
        from_declared = _held_against(trial, declared.outcome)
        if trial.difference is None:
            trial.declared = dict.fromkeys(declared.names, False) if from_declared else {}
        elif from_declared is None:
            trial.declared, trial.difference = dict.fromkeys(declared.names, True), None
            trial.outcome = declared.outcome
        elif from_declared.kind == "value" or trial.kind != "value":  # The nearer of the two.
            trial.outcome, trial.difference = declared.outcome, from_declared

    def ops_reached(self, trial: Trial) -> dict[str, Execution]:
        """The ATen ops of a trial that has run, and where each runs."""
        assert trial.outcome
        if "eager" not in self.adapter.features:
            return dict.fromkeys(trial.outcome.aten, "unknown")
        with self._scope(trial) as scope:
            _execute(trial.program.setup, scope)
            call = partial(_execute, trial.program.call[:1], scope)
            return coverage.observe(call, trial.call.op.function, self.adapter)

    def broken_copy(self, trial: Trial) -> str:
        """Why a failure cannot be laid on the op, or "": the same copies, with no call between."""
        is_widened = Choice("read", "widened") in trial.variation
        if trial.call.op.is_transfer and not is_widened:
            return ""
        try:
            with self._scope(trial) as scope:
                _execute(trial.program.setup, scope)
                if not trial.call.op.is_transfer:
                    for name, tensor in trial.call.tensors.items():
                        if not _arrived(scope[name], tensor):
                            return f"a {tensor.dtype} argument does not reach the device intact"
                    _execute(trial.program.bystander_claims, scope)
                for part in trial.outcome.on_device if trial.outcome else ():
                    example = part.example()
                    scope["results"] = [example.to(trial.program.card)]
                    _execute([trial.program.read], scope)
                    (actual,) = scope["actual"]
                    due = example.to(actual.dtype) if is_widened else example
                    if not portable.same_values(actual, due):
                        return f"a {example.dtype} result does not come back intact"
        except Exception as error:
            return f"its copies fail without the call ({type(error).__name__})"
        return ""


def is_invalid_variation(trial: Trial) -> bool:
    """Whether a failed variation is no valid call: `view` of a transposed tensor, say.

    A form that gives another result on the CPU is another function: `x.where` and `torch.where`.
    """
    if not (trial.call.op.runs_on_cpu and trial.variation):
        return False

    def on_cpu(choices: Iterable[Choice]) -> Kind | None:
        return Bench(_CPU).attempt(trial.call, frozenset(choices), is_valid=trial.is_valid).kind

    if (forms := [c for c in trial.variation if c.subject == "form"]) and on_cpu(forms):
        return True
    is_error = trial.kind in ("unexpected error", "missing error")
    choices = (c for c in trial.variation if c.value not in _ON_ANY_CARD and c.subject != "special")
    return is_error and on_cpu(choices) == trial.kind


def _results(trial: Trial, on_device: list[torch.Tensor]) -> list[Result]:
    assert trial.outcome
    is_widened = Choice("read", "widened") in trial.variation
    due = dict(enumerate(part.dtype for part in trial.outcome.parts))
    results = []
    for at, (tensor, actual) in enumerate(zip(on_device, trial.actual, strict=False)):
        # If the device and the host disagree on the dtype, the wrong one is judged.
        says = tensor if is_widened or tensor.dtype != due.get(at) else actual
        results.append(Result(says.dtype, tuple(tensor.shape), numbers(actual)))
    return results


def _arrived(placed: torch.Tensor, tensor: torch.Tensor) -> bool:
    """Read in two ways, since one of those may be what is broken."""
    readings = (read(placed).cpu() for read in (torch.Tensor.detach, torch.Tensor.clone))
    return any(portable.same_values(reading.to(tensor.dtype), tensor) for reading in readings)


def _held_against(trial: Trial, outcome: Outcome | None) -> Difference | None:
    if trial.error is None:
        if outcome is None or trial.results is None:
            return Difference("missing error", "the call was accepted, expected an error")
        return compare_all(trial.results, outcome, trial.result_names)
    may_refuse = Choice("state", "deterministic") in trial.variation
    is_due = outcome is None or (may_refuse and portable.refuses_determinism(trial.error))
    if is_due and trial.was_set_up:
        return None
    return Difference("unexpected error", one_line(trial.error))
