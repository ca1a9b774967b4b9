"""The oracle of any function: what PyTorch's CPU gives, and how far from it rounding may lead.

The call is recorded on the CPU as a tape of ATen ops. If none of them rounds, the result must be
the CPU's. Otherwise the tape is replayed in float64, and then again with each op disturbed by as
much as it may err. How far those replays stray is the call's conditioning, and sets the bound.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from conformance.devices.torch_private import writes_to
from conformance.dtypes import Array, numbers, raw_bytes
from conformance.oracles.expected import Outcome, Unjudgeable
from conformance.oracles.reference import bounds, choices
from conformance.oracles.reference.replay import Disturbance, promoted, replay
from conformance.oracles.reference.tape import Tape, Tensors, record

Canonical = Callable[[list[torch.Tensor], Tensors], Sequence[torch.Tensor]]

# The bound is that of the last stage. Each lies within the next, so a pass needs no later one.
_REPLAYS_BY_STAGE = (0, 3, 18)


def by_reference(
    function: Callable[[Tensors], list[torch.Tensor]],
    tensors: Tensors,
    *,
    canonical: Canonical | None = None,
    operand_bits: Mapping[str, int],
    recast: Mapping[torch.dtype, torch.dtype],
) -> Outcome:
    """`canonical` turns a result that is not unique into tensors that are.

    `operand_bits` holds, for "matmul" and "convolution", the precision that the device's switches
    let it cut float32 operands to. `recast` is for a device whose casts give another dtype.
    """
    tape = record(function, tensors, recast)
    if reason := choices.left_open(tape, has_canonical=canonical is not None):
        raise Unjudgeable(reason)
    written = tuple(
        name
        for name, tensor in tape.inputs.items()
        # The first write made the copy. Batch norm's to its statistics is not counted.
        if writes_to(tensor) > 1 or not np.array_equal(raw_bytes(tensor), raw_bytes(tensors[name]))
    )
    slots = [*tape.results, *(tape.input_slots[name] for name in written)]
    native = [tape.tensors[slot] for slot in slots]
    unsettled = [bounds.anything(tensor) for tensor in native] if canonical else []
    if canonical:
        native = list(canonical(native, tensors))
    outcome = Outcome(
        parts=(),
        returned=len(tape.results),
        written=written,
        aten=frozenset(step.name for step in tape.steps),
        takes_any_values=all(step.accuracy.takes_any_values for step in tape.steps),
    )
    if not tape.rounding_steps:
        return replace(outcome, parts=(*unsettled, *(bounds.exactly(t, tape) for t in native)))

    def in_float64(disturbance: Disturbance | None) -> list[Array]:
        held = replay(tape, tensors, disturbance)
        results = [held[slot] for slot in slots]
        if canonical:
            results = list(canonical(results, {n: promoted(t) for n, t in tensors.items()}))
        if [t.shape for t in results] != [t.shape for t in native]:
            raise RuntimeError("the shapes differ")
        return [numbers(tensor) for tensor in results]

    try:
        spreads = list(map(bounds.Spread, native, in_float64(None)))
    except RuntimeError:
        raise Unjudgeable("the call cannot be repeated in float64") from None
    is_counted = canonical is None and _rounds_only_at_the_end(tape)

    @cache
    def stage(index: int) -> Outcome:
        for seed in range(_REPLAYS_BY_STAGE[max(index - 1, 0)], _REPLAYS_BY_STAGE[index]):
            try:
                disturbed = in_float64(Disturbance(seed, operand_bits, spares_results=is_counted))
            except RuntimeError:  # The disturbance left the function's domain.
                continue
            for spread, values in zip(spreads, disturbed, strict=True):
                spread.add(values)
        parts = (*unsettled, *(spread.expected(tape) for spread in spreads))
        is_last = index + 1 == len(_REPLAYS_BY_STAGE)
        if is_last and any(spread.is_lost(tape) for spread in spreads):
            raise Unjudgeable("the call is so ill-conditioned that no digit of it is certain")
        if is_last and any(spread.has_no_measure(tape) for spread in spreads):
            raise Unjudgeable("any rounding turns the result to NaN, so its error is unknown")
        return replace(outcome, parts=parts, looser=None if is_last else lambda: stage(index + 1))

    return stage(0)


def _rounds_only_at_the_end(tape: Tape) -> bool:
    """Then the first stage's margin is its whole error. A formula also rounds on the way."""
    (step, *others) = tape.rounding_steps
    return not (others or step.accuracy.is_conditioned) and set(tape.results) <= set(step.results)
