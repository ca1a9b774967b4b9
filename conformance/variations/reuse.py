"""Makes programs that call one compiled function several times, for `ReuseAxis`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from conformance.program.data import (
    Method,
    Node,
    Place,
    Program,
    Ref,
    forward_call,
    substituted,
    with_forward_call,
)
from conformance.program.graphs import GraphLimits, as_graph

Tensors = Mapping[str, torch.Tensor]

# torch.compile takes a first call as static, and makes dynamic whatever a second one changes.
# So with two calls before it, the judged call runs code that was compiled for other arguments.
_CUTS = (2, 1)
_FACTORS = (0.5, 0.75)
_SHORTEST_DYNAMIC = 2  # Compilers treat the lengths 0 and 1 as constants.


def between_other_values(program: Program, others: Tensors, limits: GraphLimits) -> Program:
    """Before, a value must not be baked in. After, a later call must not write to the result."""
    program = as_graph(program, limits)
    other = _call_on(program, others)
    return _with_calls(program, [other], [other])


def can_be_shortened(program: Program) -> bool:
    return _longest(program) - max(_CUTS) >= _SHORTEST_DYNAMIC


def shortened(program: Program) -> list[Program]:
    """The longest axes are cut together, as an input and its weights must be."""
    longest = _longest(program)

    def cut(tensor: torch.Tensor, by: int) -> torch.Tensor:
        return tensor[tuple(slice(size - by if size == longest else size) for size in tensor.shape)]

    return [
        program.with_values({name: cut(tensor, by) for name, tensor in program.values.items()})
        for by in _CUTS
    ]


def after_other_tensors(
    program: Program, others: Sequence[Tensors], limits: GraphLimits
) -> Program:
    program = as_graph(program, limits)
    return _with_calls(program, [_call_on(program, tensors) for tensors in others])


def floats_of(program: Program) -> dict[int | str, float]:
    """Finds the call's float arguments that scaling would change, by position or by keyword."""
    call = forward_call(program)
    arguments: dict[Any, Any] = {**dict(enumerate(call.args)), **call.kwargs}
    return {at: v for at, v in arguments.items() if type(v) is float and math.isfinite(v) and v}


def with_other_floats(program: Program) -> list[Program]:
    floats = floats_of(program)
    return [
        _with_arguments(program, {at: value * factor for at, value in floats.items()})
        for factor in _FACTORS
    ]


def after_other_floats(program: Program, limits: GraphLimits) -> Program:
    floats = floats_of(program)
    general = _with_arguments(program, {at: Ref(f"_float_{at}") for at in floats})

    def scaled(factor: float) -> Program:
        return as_graph(general, limits, {f"_float_{at}": v * factor for at, v in floats.items()})

    return _with_calls(scaled(1), [_call_on(scaled(each), program.values) for each in _FACTORS])


def _longest(program: Program) -> int:
    return max((size for tensor in program.values.values() for size in tensor.shape), default=0)


def _with_arguments(program: Program, new: Mapping[int | str, Any]) -> Program:
    call = forward_call(program)
    args = tuple(new.get(at, value) for at, value in enumerate(call.args))
    kwargs = {name: new.get(name, value) for name, value in call.kwargs.items()}
    return with_forward_call(program, replace(call, args=args, kwargs=kwargs))


def _call_on(program: Program, tensors: Tensors) -> Node:
    """Makes the program's call on copies of these tensors, with its result left unused."""
    uploads = {
        name: Node(Method("to"), (tensor.contiguous(), Place.CARD), {"copy": True})
        for name, tensor in tensors.items()
    }
    call: Node = substituted(program.call, uploads)
    return replace(call, name="")


def _with_calls(program: Program, before: Sequence[Node], after: Sequence[Node] = ()) -> Program:
    return program._replace(nodes=(*program.definitions, *before, program.call, *after))
