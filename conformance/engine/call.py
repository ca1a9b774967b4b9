"""One call of an op, with its arguments by name and on the CPU."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import torch

from conformance.dtypes import name_of
from conformance.engine.ops import OPS, Arguments, Op, op_from_reference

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

    def changing(self, **arguments: Any) -> "Call":
        return replace(self, arguments={**self.arguments, **arguments})

    def simplest(self) -> "Call":
        return Call(self.op, self.op.simplest(self.arguments))


def bind(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Arguments,
    reference: Callable[..., Any] | None,
    op_name: str,
) -> Call:
    """Name the arguments. `op_name` stands for a function that the engine does not know."""
    op = None if reference else OPS.get(function)
    if op:
        names = list(op.signature.parameters)
    else:
        names = _parameter_names(function, len(args))
        op = op_from_reference(op_name, function, reference or function, names)
    given = dict(zip(names[: len(args)], args, strict=True)) | dict(kwargs)
    ordered = {name: given[name] for name in (*names, *given) if name in given}
    call = Call(
        op,
        {name: v.tensor if isinstance(v, Misplaced) else v for name, v in ordered.items()},
        {name: v.place for name, v in ordered.items() if isinstance(v, Misplaced)},
    )
    for name, tensor in call.tensors.items():
        if not tensor.is_cpu:
            raise TypeError(f"`{name}` is on {tensor.device}: give CPU tensors, and they are moved")
    return call


def _parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    """Of the first `count` parameters. Built-in functions have none to show."""
    declared = inspect.getfullargspec(function).args if inspect.isfunction(function) else []
    return [declared[at] if at < len(declared) else f"arg{at}" for at in range(count)]
