"""Runs one variation of one call on the device, and judges it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any, cast

import torch

from conformance.devices import Adapter, Watch
from conformance.devices.torch_private import python_overrides
from conformance.dtypes import numbers
from conformance.engine import expectations, portable
from conformance.engine.call import Call
from conformance.engine.comparison import Difference, Result, compare
from conformance.engine.program import Program, write_program
from conformance.engine.variations import Choice, Variation
from conformance.oracles.expected import Expected
from conformance.results import Execution, Kind

_HELPERS = {**vars(portable), "__name__": "trial"}


@dataclass
class Trial:
    call: Call
    variation: Variation
    program: Program
    is_valid: bool
    expected: Expected | None  # What it is held against. None if it must raise.
    difference: Difference | None = None  # None if it passed.
    error: Exception | None = None
    was_set_up: bool = False
    poisoned: bool = False  # The device has not worked since.
    actual: torch.Tensor | None = None
    result: Result | None = None
    execution: Execution = "unknown"
    declared: dict[str, bool] = field(default_factory=dict)  # Whether each was needed to pass.

    @property
    def kind(self) -> Kind | None:
        return self.difference.kind if self.difference else None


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
        expected = expectations.by_pytorch(call) if is_valid else None
        program = write_program(call, variation, expected, self.adapter)
        trial = Trial(call, variation, program, is_valid, expected)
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
        scope = {**_HELPERS, **trial.call.op.scope, **trial.program.data, "run": self.adapter.run}
        with python_overrides(enabled=True), ExitStack() as stack:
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
            if trial.expected is None:
                self.adapter.synchronize()  # An asynchronous device may raise only now.
                return None
            result = scope["result"]
            read = result if Choice("read", "widened") in trial.variation else scope["actual"]
            # If the device and the host disagree on these, the wrong one is judged.
            says = result if result.dtype != trial.expected.dtype else read
            trial.result = Result(says.dtype, tuple(result.shape), numbers(scope["actual"]))
            try:
                _execute([*program.bystander_claims, *program.result_claims], scope)
            except portable.Mismatch as mismatch:
                if "current_card" in self.adapter.features:
                    self.adapter.module.set_device(self.adapter.index)
                return Difference(cast(Kind, mismatch.kind), str(mismatch))
        return None

    def _judge(self, trial: Trial) -> None:
        declarations = self.adapter.declarations
        trial.difference = _held_against(trial, trial.expected)
        if trial.expected is None:
            names = expectations.letting_through(trial.call, declarations)
            trial.declared = dict.fromkeys(names, trial.kind == "missing error")
            trial.difference = None if any(trial.declared.values()) else trial.difference
            return
        declared = expectations.by_declaration(trial.call, trial.variation, declarations)
        if declared is None:
            return
        from_declared = _held_against(trial, declared.expected)
        if trial.difference is None:
            trial.declared = dict.fromkeys(declared.names, False) if from_declared else {}
        elif from_declared is None:
            trial.declared, trial.difference = dict.fromkeys(declared.names, True), None
            trial.expected = declared.expected
        elif from_declared.kind == "value" or trial.kind != "value":  # The nearer of the two.
            trial.expected, trial.difference = declared.expected, from_declared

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
                if trial.expected is not None:
                    example = trial.expected.example()
                    scope["result"] = example.to(trial.program.card)
                    _execute([trial.program.read], scope)
                    actual = scope["actual"]
                    if not portable.same_values(
                        actual, example.to(actual.dtype) if is_widened else example
                    ):
                        return f"a {example.dtype} result does not come back intact"
        except Exception as error:
            return f"its copies fail without the call ({type(error).__name__})"
        return ""


def _arrived(placed: torch.Tensor, tensor: torch.Tensor) -> bool:
    """Read in two ways, since one of those may be what is broken."""
    readings = (read(placed).cpu() for read in (torch.Tensor.detach, torch.Tensor.clone))
    return any(portable.same_values(reading.to(tensor.dtype), tensor) for reading in readings)


def _held_against(trial: Trial, expected: Expected | None) -> Difference | None:
    if trial.error is None:
        if expected is None or trial.result is None:
            return Difference("missing error", "the call was accepted, expected an error")
        return compare(trial.result, expected)
    # PyTorch lets any op refuse deterministic mode, in these words.
    is_due = expected is None or (
        Choice("state", "deterministic") in trial.variation
        and "does not have a deterministic implementation" in str(trial.error)
    )
    if is_due and trial.was_set_up:
        return None
    return Difference("unexpected error", one_line(trial.error))
