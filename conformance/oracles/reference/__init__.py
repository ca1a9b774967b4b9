"""The oracle of any function: what PyTorch's CPU gives, and how far from it rounding may lead.

The call is recorded on the CPU as a tape of ATen ops. If none of them rounds, the result must be
the CPU's. Otherwise the tape is replayed in float64, and then again with each op perturbed by as
much as it may err. How far those replays stray is the call's conditioning, and sets the bound.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from conformance.devices.torch_private import is_view, writes_to
from conformance.dtypes import Array, bits_of, numbers
from conformance.oracles.expected import ACTUAL, USUAL, Arithmetic, Expected
from conformance.oracles.reference import bounds
from conformance.oracles.reference.dependencies import Dependencies, Source
from conformance.oracles.reference.replay import RoundingPerturbation, replay, widened
from conformance.oracles.reference.tape import Slot, Tape, record, safe_cpu_kernels
from conformance.program.data import (
    Function,
    Node,
    Place,
    Program,
    arguments_in,
    evaluate,
    host_scope,
    run_nodes,
)
from conformance.program.transforms import forward_call, forward_of, substituted, with_forward_call

# How many perturbed replays each stage has made in all. The bound is that of the last stage, and
# each lies within the next, so a result that one accepts needs no later one. Most results need
# none. Three try each dtype that a scalar may be rounded to, and eighteen try each six times.
_REPLAYS_BY_STAGE = (0, 3, 18)
_LAST_STAGE = len(_REPLAYS_BY_STAGE) - 1

# A replay follows tensors, and loses a number at `item` or `tolist`.
_PYTHON_FLOAT = "the rounding of a Python float cannot be bounded: return it as a tensor"


@dataclass(frozen=True)
class ReferenceForAnyValues:
    """A reference that also says what the function must give for NaN and infinity."""

    function: Function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


@dataclass(frozen=True, kw_only=True)
class ReferenceOracle:
    """Expects what the CPU gives for the call, but for rounding."""

    reference: Function | None = None  # Runs on the CPU in place of the call's own function.
    canonical: Function | None = None  # Turns a result that is not unique into tensors that are.
    # For "matmul" and "convolution", the precision that the device may cut float32 operands to.
    operand_bits: Mapping[str, int] = field(default_factory=dict)
    allows_rewriting: bool = False  # As a compiler may do to a program of several ops.

    def on_the_cpu(self, program: Program) -> Program:
        if self.reference is None:
            return program
        return with_forward_call(program, replace(forward_call(program), function=self.reference))

    def accepts(self, program: Program) -> bool:
        """Whether the CPU runs it with no error. That is much quicker to learn than its bounds."""
        try:
            with safe_cpu_kernels(program):
                run_nodes(self.on_the_cpu(program).nodes, host_scope(program))
        except Exception:
            return False
        return True

    def expect(self, program: Program, arithmetic: Arithmetic = USUAL) -> Expected:
        arithmetic = replace(arithmetic, is_rewritten=self.allows_rewriting)
        tape = record(self.on_the_cpu(program), arithmetic)
        written = tuple(name for name in program.inputs if _was_written(name, program, tape))
        slots = [*tape.results, *(tape.input_slots[name] for name in written)]
        native = [tape.tensors[slot] for slot in slots]
        if not slots and not tape.returns_an_empty_list:
            raise ValueError(
                "the call returns no tensor and no number, and writes to none of its arguments, "
                "so there is nothing to compare"
            )
        outline = Expected(
            parts=(),
            returned=len(tape.results),
            result_names=tape.result_names,
            written=written,
            aten=frozenset(step.name for step in tape.steps),
            takes_any_values=all(step.accuracy.takes_any_values for step in tape.steps),
            has_dynamic_shape=any(torch.Tag.dynamic_output_shape in s.op.tags for s in tape.steps),
            reads_values=any(step.reads_values for step in tape.steps),
            needs_a_kernel=not all(is_view(step.op) for step in tape.steps),
            uncompared=tuple(tape.uncompared),
            captures_tensors=tape.captures_tensors,
        )
        if reason := tape.left_open(has_canonical=self.canonical is not None):
            return _unjudged(outline, native, reason)
        if self.canonical:
            free = tuple(map(bounds.anything, native))
            outline = replace(outline, parts=free, canonical=self.canonical_of(program))
        if not tape.rounding_steps:
            exact = (bounds.exactly(t, tape) for t in _compared(native, outline.canonical))
            return replace(outline, parts=(*outline.parts, *exact))
        if tape.python_floats and not self.canonical:
            if tape.python_floats.issuperset(slots):
                return _unjudged(outline, native, _PYTHON_FLOAT)
            outline = replace(outline, uncompared=(*outline.uncompared, _PYTHON_FLOAT))
        try:
            return _Replays(self, program, tape, slots, outline).stage(0)
        except _NoReplay:
            return _unjudged(outline, native, "the call cannot be repeated in float64")

    def canonical_of(self, program: Program, *, in_float64: bool = False) -> Node | None:
        """The call of `canonical`, with the program's inputs in it as CPU tensors."""
        if self.canonical is None:
            return None
        tensors = {name: spec.values.contiguous() for name, spec in program.inputs.items()}
        if in_float64:
            tensors = {name: widened(tensor) for name, tensor in tensors.items()}
        args, kwargs = substituted((program.call.args, dict(program.call.kwargs)), tensors)
        return Node(self.canonical, (ACTUAL, *args), kwargs)


def _operand_bits(bits: Mapping[str, int], program: Program) -> Mapping[str, int]:
    """A recurrent layer runs in the library that has the convolutions, at their precision."""
    classes = (each for each in arguments_in(program.nodes) if isinstance(each, type))
    if "convolution" in bits and any(issubclass(each, torch.nn.RNNBase) for each in classes):
        return {"matmul": bits["convolution"], **bits}
    return bits


def _was_written(name: str, program: Program, tape: Tape) -> bool:
    after = tape.inputs[name]
    # The first write made the copy. Batch norm's to its statistics is not counted, so look too.
    before = program.inputs[name].values
    return writes_to(after) > 1 or bits_of(after) != bits_of(before)


def _unjudged(outline: Expected, native: list[torch.Tensor], reason: str) -> Expected:
    parts = tuple(map(bounds.anything, native))
    return replace(outline, parts=parts, canonical=None, why_unjudged=reason)


def _compared(results: list[torch.Tensor], canonical: Node | None) -> list[torch.Tensor]:
    if canonical is None:
        return results
    return list(evaluate(canonical, {ACTUAL.name: results, Place.CARD: "cpu"}))


class _NoReplay(Exception):
    """The tape does not run with these operands, or gives other shapes."""


class _Replays:
    """The replays of one tape. It makes more of them each time that a looser bound is asked for."""

    def __init__(
        self,
        oracle: ReferenceOracle,
        program: Program,
        tape: Tape,
        slots: list[Slot],
        outline: Expected,
    ) -> None:
        self._program, self._tape, self._slots, self._outline = program, tape, slots, outline
        self._operand_bits = _operand_bits(oracle.operand_bits, program)
        self._canonical = oracle.canonical_of(program, in_float64=True)
        self._results = [tape.tensors[slot] for slot in slots]
        self._native = _compared(self._results, outline.canonical)
        self._dependencies = Dependencies(tape)
        self._envelopes = [
            bounds.ReplayEnvelope(native, center, behind, tape)
            for native, center, behind in zip(
                self._native, self._replay(None), self._sources(), strict=True
            )
        ]
        self._later_stages: dict[int, Expected] = {}
        self._has_been_perturbed = self._has_lost_a_divisor = False

    def _sources(self) -> list[list[Source]]:
        """For each tensor that is compared."""
        every = self._dependencies.every_source
        if self._canonical:  # It may mix any of the results.
            return [every] * len(self._native)
        sources = list(map(self._dependencies.sources_of, self._slots))
        if forward_of(self._program):
            # Autograd has other formulas while it is recorded. Unrecorded, the gradient of a
            # product of one factor is no constant, but the product over that factor.
            return [behind or every for behind in sources]
        return sources

    def stage(self, index: int) -> Expected:
        tape, envelopes = self._tape, self._envelopes
        judged = [envelope.expected(drifts=index == _LAST_STAGE) for envelope in envelopes]
        for at, slot in enumerate(self._slots):
            if slot in tape.python_floats and not self._canonical:
                judged[at] = bounds.anything(self._results[at])
        parts = (*self._outline.parts, *judged)
        if index < _LAST_STAGE:
            return replace(self._outline, parts=parts, looser=partial(self._advance, index + 1))
        if not self._has_been_perturbed:
            reason = "any rounding makes the call invalid, so its error is unknown"
        elif self._has_lost_a_divisor:
            reason = "the call divides by a number of which no digit is certain"
        elif any(map(bounds.ReplayEnvelope.is_lost, envelopes, judged)):
            reason = "the call is so ill-conditioned that no digit of it is certain"
        elif any(map(bounds.ReplayEnvelope.has_no_measure, envelopes, judged)):
            reason = "any rounding turns the result to NaN, so its error is unknown"
        else:
            return replace(self._outline, parts=parts)
        return _unjudged(self._outline, self._results, reason)

    def _advance(self, index: int) -> Expected:
        if index not in self._later_stages:
            if index == 1:
                self._add_float32_kernels()
            for seed in range(_REPLAYS_BY_STAGE[index - 1], _REPLAYS_BY_STAGE[index]):
                self._add_perturbed(seed, drifts=index == _LAST_STAGE)
            self._later_stages[index] = self.stage(index)
        return self._later_stages[index]

    def _add_perturbed(self, seed: int, *, drifts: bool) -> None:
        last_steps = () if self._canonical else self._dependencies.last_steps
        perturbation = RoundingPerturbation(seed, self._operand_bits, last_steps, drifts=drifts)
        with suppress(_NoReplay):  # The perturbation left the function's domain.
            for envelope, values in zip(self._envelopes, self._replay(perturbation), strict=True):
                envelope.add(values)
            self._has_been_perturbed = True
            self._has_lost_a_divisor |= perturbation.has_lost_a_divisor

    def _add_float32_kernels(self) -> None:
        """A device may work out a 16-bit op with PyTorch's float32 kernel, NaNs and all."""
        if self._canonical or all(step.dtype.itemsize != 2 for step in self._tape.rounding_steps):
            return
        with suppress(_NoReplay):
            in_float32 = self._replay(None, torch.float32)
            for envelope, values in zip(self._envelopes, in_float32, strict=True):
                envelope.add_float32_kernel(values)

    def _replay(
        self, perturbation: RoundingPerturbation | None, dtype: torch.dtype = torch.float64
    ) -> list[Array]:
        try:
            held = replay(self._tape, self._program.inputs, perturbation, dtype)
            results = _compared([held[slot] for slot in self._slots], self._canonical)
        except RuntimeError:
            raise _NoReplay from None
        if [result.shape for result in results] != [tensor.shape for tensor in self._native]:
            raise _NoReplay
        return [numbers(result) for result in results]
