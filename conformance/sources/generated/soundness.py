"""Runs a generated program on the CPU, and rejects it unless its results are beyond dispute.

A program is sound if PyTorch defines what it does, and no rounding can change that by much.
"""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch

from conformance.devices.torch_private import storage_id
from conformance.program.data import Place, evaluate
from conformance.sources.generated.data import Arguments, Behaviour, Generated, Step

_LARGEST_FLOAT = 256  # The square of a larger one would overflow float16.
_LARGEST_INTEGER = 2**15  # The product of two still fits int32, where overflow is undefined.
_LEAST_POSITIVE = 0.125
_GRID = 64  # Multiples of 1/64 up to the largest float have 15 bits, so float32 adds them exactly.


class Unsound(Exception):
    """The program cannot be judged, or could blame a correct device."""


@dataclass
class Trace:
    """Records one call of a program, made on copies of its arguments."""

    values: dict[str, Any]  # By name, as they are at the end.
    has_gradients: bool
    as_defined: dict[str, torch.Tensor] = field(default_factory=dict)  # Before any later write.
    writes_an_input: bool = False
    _inputs: set[int] = field(default_factory=set)  # Their storages.
    _rounded: set[int] = field(default_factory=set)  # The storages on which devices may differ.
    _dense: set[str] = field(default_factory=set)  # The values that are contiguous on any device.

    @classmethod
    def of(cls, program: Generated, arguments: Arguments) -> "Trace":
        """Raises `Unsound`."""
        trace = cls(copy.deepcopy(dict(arguments)), has_gradients=bool(program.leaves))
        for name in program.leaves:
            trace.values[name].requires_grad_()
        trace._dense = {name for name, t in trace.tensors.items() if t.is_contiguous()}
        trace._inputs = set(map(storage_id, trace.tensors.values()))
        for step in program.steps:
            trace._take(step)
        return trace

    def with_argument(self, name: str, value: Any, *, is_leaf: bool) -> "Trace":
        """Adds one that shares no memory with the others, and leaves this trace as it is."""
        trace = self._copy()
        trace.values[name], trace.has_gradients = value, self.has_gradients or is_leaf
        if torch.is_tensor(value):
            own = value.detach().untyped_storage().clone()
            tensor = value.new_empty(0).set_(own, *_place_of(value)).requires_grad_(is_leaf)
            trace.values[name] = tensor
            trace._inputs.add(storage_id(tensor))
            trace._dense.update([name] if tensor.is_contiguous() else [])
        return trace

    def with_step(self, step: Step) -> "Trace":
        """Takes a step that writes nothing, and leaves this trace as it is. Raises `Unsound`."""
        trace = self._copy()
        trace._take(step)
        return trace

    def _copy(self) -> "Trace":
        return Trace(**{name: copy.copy(value) for name, value in vars(self).items()})

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: value for name, value in self.values.items() if torch.is_tensor(value)}

    def is_exact(self, name: str) -> bool:
        """Tells whether every correct device gives it these very values."""
        return storage_id(self.values[name]) not in self._rounded

    def _take(self, step: Step) -> None:
        operands = [name for name in step.operands if torch.is_tensor(self.values[name])]
        are_exact = all(map(self.is_exact, operands))
        self._refuse_if_unsettled(step, operands, are_exact=are_exact)
        try:
            returned = evaluate(step.node, {**self.values, Place.CARD: "cpu"})
        except (
            RuntimeError,
            IndexError,
            ValueError,
            TypeError,
            ZeroDivisionError,
            AssertionError,
        ) as error:
            raise Unsound from error
        result = self.values[step.target] if step.target else returned
        _refuse_if_extreme(result)
        self.writes_an_input |= bool(step.target) and storage_id(result) in self._inputs
        if not (are_exact and _rounds_nothing(step.behaviour, result)):
            self._rounded.add(storage_id(result))
        if name := step.node.name:
            self.values[name], self.as_defined[name] = result, result.detach().clone()
            if result.is_contiguous() and self._dense.issuperset(operands):
                self._dense.add(name)

    def _refuse_if_unsettled(self, step: Step, operands: list[str], *, are_exact: bool) -> None:
        has_a_kink = step.behaviour is Behaviour.HAS_A_KINK and self.has_gradients
        if (step.behaviour is Behaviour.JUMPS or has_a_kink) and not are_exact:
            raise Unsound("a rounding could take an operand across a jump")
        if step.positive and self.values[step.positive].min() < _LEAST_POSITIVE:
            raise Unsound("an operand is too near a pole")
        if step.needs_dense and not self._dense.issuperset(operands):
            raise Unsound("a device may choose other strides, and so make a copy")
        if step.target:
            target = self.values[step.target]
            places = _places(target)
            others = (self.values[name] for name in operands if name != step.target)
            if len(places) < target.numel() or any(_overlap(target, each) for each in others):
                raise Unsound("the result would depend on the order of the writes")


def traces_of(program: Generated) -> list[Trace]:
    """Traces each call. Raises `Unsound`."""
    traces = [Trace.of(program, arguments) for arguments in program.calls]
    for trace in traces if program.leaves else ():
        _refuse_without_gradients(program, trace)
    return traces


def _refuse_without_gradients(program: Generated, trace: Trace) -> None:
    results = [trace.values[name] for name in program.returned if trace.values[name].requires_grad]
    if not results:
        raise Unsound("no result has a gradient")
    leaves = [trace.values[name] for name in program.leaves]
    upstream = [torch.ones_like(result) for result in results]
    try:
        gradients = torch.autograd.grad(results, leaves, upstream, materialize_grads=True)
    except RuntimeError as error:  # A write has changed a tensor that the backward pass needs.
        raise Unsound from error
    for gradient in gradients:
        _refuse_if_extreme(gradient)


def _refuse_if_extreme(result: torch.Tensor) -> None:
    largest = _LARGEST_FLOAT if result.is_floating_point() else _LARGEST_INTEGER
    if not (0 < result.numel() <= 2**14 and result.detach().double().abs().max() <= largest):
        raise Unsound("a result is empty, huge or not finite")


def _rounds_nothing(behaviour: Behaviour, result: torch.Tensor) -> bool:
    if not result.is_floating_point() or behaviour not in (Behaviour.ARITHMETIC, Behaviour.ROUNDS):
        return True
    if behaviour is Behaviour.ROUNDS or result.dtype.itemsize < 4:
        return False
    scaled = result.detach() * _GRID
    return torch.equal(scaled, scaled.round())


def _place_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _places(tensor: torch.Tensor) -> set[int]:
    """Finds the places in its storage that a tensor covers."""
    every = torch.arange(tensor.untyped_storage().nbytes() // tensor.itemsize)
    view = every.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return set(view.flatten().tolist())


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    is_one_storage = storage_id(first) == storage_id(second)
    return is_one_storage and not _places(first).isdisjoint(_places(second))
