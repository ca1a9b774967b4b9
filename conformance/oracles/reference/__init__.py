"""Judges any function by what PyTorch's CPU gives, and how far from it rounding may lead.

The call is recorded on the CPU as a tape of ATen ops. If none of them rounds, the result must be
the CPU's. Otherwise the tape is replayed in float64, and then again with each op perturbed by as
much as it may err. How far those replays stray is the call's conditioning, and sets the bound.
"""

from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from conformance.devices.torch_private import is_view, writes_to
from conformance.errors import Gap, InvalidCall
from conformance.ops.open_choices import RANDOM
from conformance.ops.spec import OpenResults, UnsettledOperand
from conformance.oracles.custom_ops import call_with_references, reaches_a_reference
from conformance.oracles.expected import ACTUAL, USUAL, Arithmetic, Expected, Oracle
from conformance.oracles.reference import bounds, freedom
from conformance.oracles.reference.error_model import (
    FINITE_STAND_INS,
    OtherTerms,
    RoundingPerturbation,
    ways_to_overflow,
)
from conformance.oracles.reference.tape import (
    Both,
    Dependencies,
    Edit,
    NoReplay,
    Slot,
    Source,
    Step,
    Tape,
    record,
    replay,
    run_on_the_cpu,
    widened,
)
from conformance.oracles.references import has_references
from conformance.program.data import (
    Function,
    Node,
    Place,
    Program,
    arguments_in,
    evaluate,
    forward_call,
    forward_of,
    host_scope,
    run_nodes,
    substituted,
    with_forward_call,
)
from conformance.program.printing import path_of
from conformance.torchapi.dtypes import Array, bits_of, numbers

# How many perturbed replays each stage has made in all. The bound is that of the last stage, and
# each lies within the next, so a result that one accepts needs no later one. Most results need
# none or one. Three try each dtype that a scalar may be rounded to, and eighteen each six times.
_REPLAYS_BY_STAGE = (0, 1, 3, 18)
_LAST_STAGE = len(_REPLAYS_BY_STAGE) - 1

# A replay follows tensors, and loses a number at `item` or `tolist`.
_PYTHON_FLOAT = OpenResults(
    "the rounding of a Python float cannot be bounded: return it as a tensor", Gap.COUNTED
)
NO_FLOAT64 = "the call cannot be repeated in float64"
_LOST_DIVISOR = "the call divides by a number of which no digit is certain"


@dataclass(frozen=True)
class ReferenceForAnyValues:
    """Marks a reference that also says what the function must give for NaN and infinity."""

    function: Function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


@dataclass(frozen=True, kw_only=True)
class ReferenceOracle(Oracle):
    """Expects what the CPU gives for the call, but for rounding."""

    reference: Function | None = None  # Runs on the CPU in place of the call's own function.
    uses_references: bool = False  # The call reaches custom ops whose references are registered.
    canonical: Function | None = None  # Turns a result that is not unique into tensors that are.
    # For "matmul" and "convolution", the precision that the device may cut float32 operands to.
    operand_bits: Mapping[str, int] = field(default_factory=dict)
    allows_rewriting: bool = False  # As a compiler may do to a program of several ops.

    @property
    def is_the_cpu(self) -> bool:
        return self.reference is None and not self.uses_references

    @property
    def takes_any_values(self) -> bool:
        """A vendor's own kernel need not take them, unless its reference says so."""
        return self.is_the_cpu or isinstance(self.reference, ReferenceForAnyValues)

    def on_the_cpu(self, program: Program) -> Program:
        if self.is_the_cpu:
            return program
        call = forward_call(program)
        if self.reference:
            return with_forward_call(program, replace(call, function=self.reference))
        call = replace(call, function=call_with_references, args=(call.function, *call.args))
        return with_forward_call(program, call)

    def for_program(self, program: Program) -> "ReferenceOracle":
        """Gives an oracle that uses the registered references, if the program reaches any."""
        if self.reference or not has_references() or path_of(program.call.function):
            return self
        is_reached = reaches_a_reference(lambda: run_nodes(program.nodes, host_scope(program)))
        return replace(self, uses_references=is_reached)

    def accepts(self, program: Program) -> bool:
        """Tells whether the CPU runs it with no error, which is far quicker than bounding it."""
        try:
            run_on_the_cpu(self.on_the_cpu(program), host_scope(program))
        except InvalidCall:
            return False
        return True

    def expect(self, program: Program, arithmetic: Arithmetic = USUAL) -> Expected:
        if "float16 sums" in self.operand_bits:
            arithmetic = replace(arithmetic, adds_products_in_float16=True)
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
            takes_any_values=not tape.has_custom_ops
            and all(step.accuracy.takes_any_values for step in tape.steps),
            has_dynamic_shape=any(torch.Tag.dynamic_output_shape in s.op.tags for s in tape.steps),
            reads_values=any(step.reads_values for step in tape.steps),
            draws=tape.draws,
            needs_a_kernel=not all(is_view(step.op) for step in tape.steps),
            uncompared=tuple(tape.uncompared),
            captures_tensors=tape.captures_tensors,
        )
        if self.canonical:
            if tape.draws:
                return freedom.unjudged(outline, native, RANDOM.reason, RANDOM.gap)
            free = tuple(map(bounds.anything, native))
            outline = replace(outline, parts=free, canonical=self.canonical_of(program))
            return self._add_bounds(outline, _Replayer(self, program, tape, slots, outline))
        is_open = bool(tape.unwritten) or any(step.opening for step in tape.steps)
        open_results = freedom.open_results(tape, slots) if is_open else {}
        if tape.rounding_steps:
            in_python = (at for at, slot in enumerate(slots) if slot in tape.python_floats)
            open_results = dict.fromkeys(in_python, _PYTHON_FLOAT) | open_results
        if open_results and all(at in open_results or not t.numel() for at, t in enumerate(native)):
            reason, gap, _ = max(open_results.values(), key=lambda each: each.gap.value)
            return freedom.unjudged(outline, native, reason, gap)
        limits = (each.reason for each in open_results.values() if each.gap is not Gap.HARMLESS)
        outline = replace(outline, uncompared=(*outline.uncompared, *dict.fromkeys(limits)))
        replayer = _Replayer(self, program, tape, slots, outline)
        open_elements = freedom.OpenElements(tape, slots, replayer) if is_open else None
        expected = self._add_bounds(outline, replayer)
        if not (open_results or open_elements):
            return expected
        return _opened(expected, {at: native[at] for at in open_results}, open_elements)

    def _add_bounds(self, outline: Expected, replayer: "_Replayer") -> Expected:
        """Gives the results that rounding allows, if a device makes the CPU's choices."""
        tape = replayer.tape
        if not tape.rounding_steps:
            exact = (bounds.exactly(tensor, tape) for tensor in replayer.native)
            return replace(outline, parts=(*outline.parts, *exact))
        bits = self.operand_bits
        if "convolution" in bits and has_a_recurrent_layer(replayer.program):
            bits = {"matmul": bits["convolution"], **bits}
        try:
            return _Stages(replayer, bits, outline).stage(0)
        except NoReplay:
            return freedom.unjudged(outline, replayer.results, NO_FLOAT64, Gap.COUNTED)

    def canonical_of(self, program: Program, *, in_float64: bool = False) -> Node | None:
        """Builds the call of `canonical`, with the program's inputs in it as CPU tensors."""
        if self.canonical is None:
            return None
        tensors = {name: spec.values.contiguous() for name, spec in program.inputs.items()}
        if in_float64:
            tensors = {name: widened(tensor) for name, tensor in tensors.items()}
        args, kwargs = substituted((program.call.args, dict(program.call.kwargs)), tensors)
        return Node(self.canonical, (ACTUAL, *args), kwargs)


def _opened(
    expected: Expected, free: Mapping[int, torch.Tensor], elements: freedom.OpenElements | None
) -> Expected:
    """Frees some whole results, and then elements. Most devices make the CPU's own choices."""
    parts = enumerate(expected.parts)
    opened = tuple(bounds.anything(free[at]) if at in free else part for at, part in parts)
    expected = replace(expected, parts=opened)
    if looser := expected.looser:
        return replace(expected, looser=cache(lambda: _opened(looser(), free, elements)))
    if elements and not expected.why_unjudged:
        return replace(expected, looser=cache(partial(elements.added_to, expected)))
    return expected


def has_a_recurrent_layer(program: Program) -> bool:
    """Such a layer runs in the library that has the convolutions, at their precision."""
    classes = (each for each in arguments_in(program.nodes) if isinstance(each, type))
    return any(issubclass(each, torch.nn.RNNBase) for each in classes)


def _was_written(name: str, program: Program, tape: Tape) -> bool:
    after = tape.inputs[name]
    # The first write made the copy. Batch norm's to its statistics is not counted, so look too.
    before = program.inputs[name].values
    return writes_to(after) > 1 or bits_of(after) != bits_of(before)


def _apply_canonical(results: list[torch.Tensor], canonical: Node | None) -> list[torch.Tensor]:
    if canonical is None:
        return results
    return list(evaluate(canonical, {ACTUAL.name: results, Place.CARD: "cpu"}))


class _Replayer:
    """Replays one tape, and gives the numbers of each tensor that is compared."""

    def __init__(
        self,
        oracle: ReferenceOracle,
        program: Program,
        tape: Tape,
        slots: list[Slot],
        outline: Expected,
    ) -> None:
        self.program, self.tape, self.slots = program, tape, slots
        self.canonical = oracle.canonical_of(program, in_float64=True)
        self.results = [tape.tensors[slot] for slot in slots]
        self.native = _apply_canonical(self.results, outline.canonical)

    def __call__(self, edit: Edit | None, dtype: torch.dtype = torch.float64) -> list[Array]:
        # How many replays are made depends on the device, and the case's next inputs must not.
        try:
            with torch.random.fork_rng([]) if self.tape.draws else nullcontext():
                held = replay(self.tape, self.program.inputs, edit, dtype)
            results = _apply_canonical([held[slot] for slot in self.slots], self.canonical)
        except (RuntimeError, IndexError, ValueError):
            raise NoReplay from None
        if [result.shape for result in results] != [tensor.shape for tensor in self.native]:
            raise NoReplay
        return [numbers(result) for result in results]


class _Stages:
    """Bounds one tape. It makes more replays each time that a looser bound is asked for."""

    def __init__(self, replayer: _Replayer, bits: Mapping[str, int], outline: Expected) -> None:
        self._replay, self._tape, self._operand_bits = replayer, replayer.tape, bits
        self._outline, self._is_canonical = outline, replayer.canonical is not None
        self._dependencies = Dependencies(self._tape)
        self._envelopes = [
            bounds.ReplayEnvelope(native, center, behind, self._tape)
            for native, center, behind in zip(
                replayer.native, replayer(None), self._sources(), strict=True
            )
        ]
        self._has_been_perturbed = self._has_tried_other_terms = False
        # Each after the seed of the replay that lost them, and whether that one drifted.
        self._lost_divisors: list[tuple[int, bool, dict[Step, torch.Tensor]]] = []

    def _sources(self) -> list[list[Source]]:
        """Lists the steps whose errors reach each tensor that is compared."""
        every = self._dependencies.every_source
        if self._is_canonical:  # It may mix any of the results.
            return [every] * len(self._replay.native)
        sources = list(map(self._dependencies.sources_of, self._replay.slots))
        if forward_of(self._replay.program):
            # Autograd has other formulas while it is recorded. Unrecorded, the gradient of a
            # product of one factor is no constant, but the product over that factor.
            return [behind or every for behind in sources]
        return sources

    def stage(self, index: int) -> Expected:
        envelopes = self._envelopes
        judged = [envelope.expected(drifts=index == _LAST_STAGE) for envelope in envelopes]
        if any(part.convincing for part in judged) and self._add_uncancelled():
            judged = [envelope.expected(drifts=index == _LAST_STAGE) for envelope in envelopes]
        expected = replace(self._outline, parts=(*self._outline.parts, *judged))
        if index < _LAST_STAGE:
            return replace(expected, looser=cache(partial(self._advance, index + 1)))
        if not self._has_been_perturbed:
            return self._unjudged("any rounding makes the call invalid, so its error is unknown")
        try:
            for seed, drifts, lost in self._lost_divisors:
                quotients = self._quotients(seed, drifts, lost)
                expected = self._set_free(expected, quotients, _LOST_DIVISOR)
        except NoReplay:
            return self._unjudged(_LOST_DIVISOR)
        judged = list(expected.parts[len(self._outline.parts) :])
        if any(map(bounds.ReplayEnvelope.is_lost, envelopes, judged)):
            return self._unjudged("the call is so ill-conditioned that no digit of it is certain")
        unmeasured = list(map(bounds.ReplayEnvelope.unmeasured, envelopes, judged))
        reason = "any rounding turns the result to NaN, so its error is unknown"
        return self._set_free(expected, unmeasured, reason)

    def _add_uncancelled(self) -> bool:
        """Measures how large each result would be if no terms cancelled. Says if that is news."""
        if self._has_tried_other_terms or not any(s.accuracy.adds_up for s in self._tape.steps):
            return False
        self._has_tried_other_terms = True
        with suppress(NoReplay):
            for envelope, values in zip(self._envelopes, self._replay(OtherTerms()), strict=True):
                envelope.add_uncancelled(values)
        return True

    def _set_free(self, expected: Expected, masks: list[Array], reason: str) -> Expected:
        if not any(mask.any() for mask in masks):
            return expected
        unchanged = [np.zeros(part.free.shape, bool) for part in self._outline.parts]
        return freedom.with_free_elements(expected, [*unchanged, *masks], reason, Gap.COUNTED)

    def _unjudged(self, reason: str) -> Expected:
        return freedom.unjudged(self._outline, self._replay.results, reason, Gap.COUNTED)

    def _advance(self, index: int) -> Expected:
        if index == 1:
            self._add_other_answers()
        for seed in range(_REPLAYS_BY_STAGE[index - 1], _REPLAYS_BY_STAGE[index]):
            self._add_perturbed(seed, drifts=index == _LAST_STAGE)
        return self.stage(index)

    def _add_perturbed(self, seed: int, *, drifts: bool) -> None:
        perturbation = self._perturbation(seed, drifts=drifts)
        with suppress(NoReplay):  # The perturbation left the function's domain.
            for envelope, values in zip(self._envelopes, self._replay(perturbation), strict=True):
                envelope.add(values)
            self._has_been_perturbed = True
            if perturbation.lost_divisors:
                self._lost_divisors.append((seed, drifts, perturbation.lost_divisors))

    def _perturbation(self, seed: int, *, drifts: bool) -> RoundingPerturbation:
        last_steps = () if self._is_canonical else self._dependencies.last_steps
        return RoundingPerturbation(seed, self._operand_bits, last_steps, drifts=drifts)

    def _quotients(self, seed: int, drifts: bool, lost: dict[Step, torch.Tensor]) -> list[Array]:
        """Masks what depends on the divisors that one perturbed replay has lost."""
        divisors = {step: UnsettledOperand(_LOST_DIVISOR, "other", [lost[step]]) for step in lost}
        return freedom.depend_on(
            divisors, lambda edit: self._replay(Both(self._perturbation(seed, drifts=drifts), edit))
        )

    def _add_other_answers(self) -> None:
        """Finds what else a correct device may give where an infinity or a NaN arises."""
        envelopes = self._envelopes
        for overflowing in ways_to_overflow(self._tape):
            with suppress(NoReplay):
                for envelope, values in zip(envelopes, self._replay(overflowing), strict=True):
                    envelope.add_answer(values)
        if not any(envelope.has_non_finite for envelope in envelopes):
            return
        with suppress(NoReplay):
            first, second = map(self._replay, FINITE_STAND_INS)
            for envelope, one, other in zip(envelopes, first, second, strict=True):
                envelope.add_limit(one, other)
        if any(step.dtype.itemsize == 2 for step in self._tape.rounding_steps):
            with suppress(NoReplay):
                kernels = self._replay(None, torch.float32)
                for envelope, kernel in zip(envelopes, kernels, strict=True):
                    envelope.add_float32_kernel(kernel)
