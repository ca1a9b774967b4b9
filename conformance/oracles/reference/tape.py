"""Records a call on the CPU as the ATen ops that it is made of."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from conformance.devices import torch_private
from conformance.devices.torch_private import Op, map_leaves, tensors_in
from conformance.dtypes import is_inexact, part_of
from conformance.oracles.expected import InvalidCall, Unjudgeable
from conformance.oracles.reference.accuracy import (
    FORMULA,
    NEVER_IN_FLOAT64,
    SELECTS,
    Accuracy,
    accuracy_of,
)
from conformance.oracles.reference.choices import RANDOM, choice_in
from conformance.oracles.rounding import format_of

Tensors = Mapping[str, torch.Tensor]


class Slot(int):
    """Stands for a tensor among a step's arguments."""


@dataclass(frozen=True)
class Step:
    op: Op
    name: str
    arguments: dict[str, Any]  # By name, with a `Slot` for each tensor.
    operands: list[Slot]
    results: list[Slot]
    accuracy: Accuracy
    dtype: torch.dtype  # The narrowest float among its results, or else its operands.
    terms: int  # About how many numbers go into one element of a result.
    choice: str  # What PyTorch left open in it, if anything.


@dataclass
class Tape:
    inputs: Tensors  # As the call left them.
    recast: Mapping[torch.dtype, torch.dtype]
    input_slots: dict[str, Slot] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    results: list[Slot] = field(default_factory=list)
    tensors: list[torch.Tensor] = field(default_factory=list)  # By slot. Held, so no id recurs.
    _slots: dict[Hashable, Slot] = field(default_factory=dict)

    @cached_property
    def rounding_steps(self) -> list[Step]:
        return [step for step in self.steps if step.accuracy.rounds]

    @cached_property
    def is_normwise(self) -> bool:
        return any(step.accuracy.is_normwise for step in self.rounding_steps)

    @cached_property
    def feeds_infinity_to_a_formula(self) -> bool:
        formulas = (s for s in self.steps if s.accuracy is FORMULA or s.name.endswith("_mean"))
        return any(self.tensors[slot].isinf().any() for step in formulas for slot in step.operands)

    def slot(self, tensor: torch.Tensor, *, is_result: bool = False) -> Slot:
        """Autograd hands back what it saved as another object, which is known by its memory."""
        if id(tensor) in self._slots:
            return self._slots[id(tensor)]
        if tensor.layout != torch.strided or tensor.is_quantized:
            raise Unjudgeable("only dense tensors are judged")
        memory = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj()
        slot = None if is_result else self._slots.get(memory)
        if slot is None:
            slot = self._slots[id(tensor)] = self._slots[memory] = Slot(len(self.tensors))
            self.tensors.append(tensor)
        return slot

    def add_step(self, op: Op, *args: Any, **kwargs: Any) -> Any:
        name = torch_private.name_of(op)
        if name == "_to_copy" and kwargs.get("dtype") in self.recast.keys() - {args[0].dtype}:
            kwargs["dtype"] = self.recast[kwargs["dtype"]]
        given = torch_private.by_name(op, args, kwargs)
        operands = tensors_in(list(given.values()))
        if name == "lift_fresh":  # A constant, which a later step may write to.
            given = {"self": args[0].clone()}
        arguments = {key: map_leaves(self.slot, value) for key, value in given.items()}
        slots = list(map(self.slot, operands))
        may_draw = torch.Tag.nondeterministic_seeded in op.tags
        state = torch.get_rng_state() if may_draw else None
        result = op(*args, **kwargs)
        has_drawn = state is not None and not torch.equal(state, torch.get_rng_state())
        results = tensors_in(result)
        floats = [tensor.dtype for tensor in results if is_inexact(tensor.dtype)]
        dtypes = {tensor.dtype for tensor in operands}
        dtype = min(floats or filter(is_inexact, dtypes), key=_precision, default=torch.float64)
        if name in NEVER_IN_FLOAT64 and dtype == torch.float64:
            dtype = torch.float32
        self.steps.append(
            Step(
                op,
                name,
                arguments,
                slots,
                [self.slot(tensor, is_result=True) for tensor in results],
                accuracy_of(op, name, given, dtypes, dtype) if floats else SELECTS,
                part_of(dtype),
                _terms(name, operands, results),
                RANDOM if has_drawn else choice_in(name, given, results),
            )
        )
        return result


def _precision(dtype: torch.dtype) -> int:
    return format_of(dtype).precision


def _terms(name: str, operands: list[torch.Tensor], results: list[torch.Tensor]) -> int:
    if name in ("mm", "bmm", "addmm", "baddbmm", "mv", "addmv"):
        return operands[-2].shape[-1]
    fewest = min((tensor.numel() for tensor in results if tensor.numel()), default=1)
    return max((max((t.numel() // fewest, *t.shape)) for t in operands), default=1)


def record(
    function: Callable[[Tensors], list[torch.Tensor]],
    tensors: Tensors,
    recast: Mapping[torch.dtype, torch.dtype],
) -> Tape:
    copies = {name: dense_copy(tensor, tensor.dtype) for name, tensor in tensors.items()}
    tape = Tape(copies, recast)
    tape.input_slots = {name: tape.slot(copy, is_result=True) for name, copy in copies.items()}
    try:
        with torch_private.only_intercepting(tape.add_step):
            results = function(copies)
    except Unjudgeable:
        raise
    except Exception as error:
        if "not implemented for '" in str(error):
            raise Unjudgeable("the CPU has no kernel for this dtype") from None
        raise InvalidCall(f"the CPU raised {error!r}") from error
    tape.results = [tape.slot(tensor) for tensor in results]
    return tape


def dense_copy(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=dtype).copy_(tensor.detach())
