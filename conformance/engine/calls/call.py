"""One call of an op, with its arguments by name and on the CPU."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import torch

from conformance.dtypes import name_of
from conformance.engine.calls.functions import Request, op_of
from conformance.engine.calls.layouts import Layout, lay_out
from conformance.engine.calls.ops import OPS, Arguments, Op

Place = Literal["host", "other card"]


@dataclass(frozen=True)
class Misplaced:
    """An argument that an invalid call puts somewhere else than the card under test."""

    tensor: torch.Tensor
    place: Place


@dataclass(frozen=True, eq=False)
class Call:
    op: Op
    arguments: Arguments
    places: Mapping[str, Place] = field(default_factory=dict)
    _layouts: dict[Hashable, Layout] = field(default_factory=dict, init=False)

    @cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {n: value for n, value in self.arguments.items() if isinstance(value, torch.Tensor)}

    @cached_property
    def forms(self) -> dict[str, str]:
        return self.op.forms(self.arguments)

    @cached_property
    def dtypes(self) -> set[str]:
        named = (getattr(value, "dtype", value) for value in self.arguments.values())
        return {name_of(dtype) for dtype in named if isinstance(dtype, torch.dtype)}

    def laid_out(self, name: str, traits: frozenset[str]) -> Layout:
        if (name, traits) not in self._layouts:
            self._layouts[name, traits] = lay_out(self.tensors[name], traits)
        return self._layouts[name, traits]

    def changing(self, /, **arguments: Any) -> "Call":
        return replace(self, arguments={**self.arguments, **arguments})

    def simplest(self) -> "Call":
        return Call(self.op, self.op.simplest(self.arguments))


def bind(request: Request, op_name: str, operand_bits: Mapping[str, int]) -> Call:
    """Name the arguments. `op_name` stands for a function that the engine does not know."""
    is_plain = not (request.reference or request.canonical or request.upstream)
    if is_plain and (op := OPS.get(request.function)):
        names = list(op.signature.parameters)
        given = dict(zip(names[: len(request.args)], request.args, strict=True))
        given.update(request.kwargs)
        arguments: Arguments = {name: given[name] for name in (*names, *given) if name in given}
    else:
        op, arguments = op_of(request, op_name, operand_bits)
    call = Call(
        op,
        {name: _bare(value) for name, value in arguments.items()},
        {name: v.place for name, v in arguments.items() if isinstance(v, Misplaced)},
    )
    for name, tensor in call.tensors.items():
        if not tensor.is_cpu:
            raise TypeError(f"`{name}` is on {tensor.device}: give CPU tensors, and they are moved")
    return call


def _bare(value: Any) -> Any:
    value = value.tensor if isinstance(value, Misplaced) else value
    return value.detach() if torch.is_tensor(value) and value.requires_grad else value
