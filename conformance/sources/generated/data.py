"""A generated program is one short function, with the calls that are made of it."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import torch

from conformance.program import helpers
from conformance.program.data import InTorch, Node, Place, Ref, names_in, substituted

Arguments = Mapping[str, Any]  # CPU tensors and numbers, by the name of their parameter.
_SHORTEST = 2  # Compilers treat the lengths 0 and 1 as constants.
MODES = {
    "inference": Node(InTorch("inference_mode")),
    "no_grad": Node(InTorch("no_grad")),
    "deterministic": Node(helpers.deterministic_mode),
    "bfloat16": Node(helpers.autocast_on, (Place.CARD, torch.bfloat16)),
    "float16": Node(helpers.autocast_on, (Place.CARD, torch.float16)),
}


class Behaviour(Enum):
    """Says what an op does to rounding errors, which decides where a program may have it."""

    MOVES = auto()  # It copies or picks elements, and rounds nothing.
    ARITHMETIC = auto()  # It adds and multiplies, which is exact for numbers with few digits.
    ROUNDS = auto()
    HAS_A_KINK = auto()  # As MOVES, but its gradient jumps, as that of `relu` does.
    JUMPS = auto()  # Its result jumps, as that of `floor` or a comparison does.


@dataclass(frozen=True)
class Step:
    """Holds one line of the function. One that writes in place has a node with no name."""

    op: str
    node: Node
    behaviour: Behaviour
    target: str = ""  # The value that it writes to.
    positive: str = ""  # An operand that must stay well above zero.
    needs_dense: bool = False  # It gives a view only if its operand is contiguous.

    @property
    def operands(self) -> list[str]:
        return names_in(self.node)


@dataclass(frozen=True)
class Generated:
    """All calls have the same parameters, and no tensor is part of two calls."""

    calls: tuple[Arguments, ...]
    steps: tuple[Step, ...] = ()
    returned: tuple[str, ...] = ()
    leaves: tuple[str, ...] = ()  # The parameters whose gradients are judged.
    modes: tuple[str, ...] = ()  # For each call, if any has one: a key of `MODES`, or "".

    @property
    def parameters(self) -> list[str]:
        return list(self.calls[0])

    @property
    def values(self) -> list[str]:
        """Lists the names that its steps define."""
        return [step.node.name for step in self.steps if step.node.name]

    def with_replaced(self, new: Mapping[str, str]) -> "Generated":
        """Wherever a step or the result uses one of these names, it uses the new one."""
        refs = {old: Ref(name) for old, name in new.items()}
        steps = tuple(
            replace(
                step,
                node=substituted(step.node, refs),
                target=new.get(step.target, step.target),
                positive=new.get(step.positive, step.positive),
            )
            for step in self.steps
        )
        returned = dict.fromkeys(new.get(name, name) for name in self.returned)
        return replace(self, steps=steps, returned=tuple(returned))

    def renamed(self, new: Mapping[str, str]) -> "Generated":
        """`new` has a name for each parameter and each value."""
        steps = tuple(
            replace(step, node=replace(step.node, name=new.get(step.node.name, "")))
            for step in self.steps
        )
        calls = tuple({new[name]: value for name, value in call.items()} for call in self.calls)
        leaves = tuple(new[name] for name in self.leaves)
        return Generated(calls, steps, self.returned, leaves, self.modes).with_replaced(new)

    def pruned(self) -> "Generated":
        """Drops the steps and the parameters that nothing uses."""
        used, steps = set(self.returned), list[Step]()
        for step in reversed(self.steps):
            if step.target or step.node.name in used:
                used.update(step.operands)
                steps.insert(0, step)
        calls = tuple({n: value for n, value in call.items() if n in used} for call in self.calls)
        leaves = tuple(name for name in self.leaves if name in used)
        return Generated(calls, tuple(steps), self.returned, leaves, self.modes)

    def numbered_afresh(self, suffix: str = "") -> "Generated":
        """Tensors are x0, x1 and so on, numbers s0, s1, and values v0, v1."""
        tensors = [name for name, value in self.calls[0].items() if torch.is_tensor(value)]
        numbers = [name for name in self.parameters if name not in tensors]
        groups = {"x": tensors, "s": numbers, "v": self.values}
        return self.renamed(
            {
                name: f"{letter}{at}{suffix}"
                for letter, names in groups.items()
                for at, name in enumerate(names)
            }
        )


def side_by_side(programs: Sequence[Generated]) -> Generated:
    """Makes one function that does what each of these does. They must have as many calls."""
    members = [each.numbered_afresh(f"_{at}") for at, each in enumerate(programs)]
    calls = zip(*(member.calls for member in members), strict=True)
    return Generated(
        calls=tuple({name: v for call in each for name, v in call.items()} for each in calls),
        steps=tuple(step for member in members for step in member.steps),
        returned=tuple(name for member in members for name in member.returned),
        leaves=tuple(name for member in members for name in member.leaves),
    )


def with_other_values(arguments: Arguments, shift: int) -> Arguments:
    """Moves the same elements to other places, so that indices stay valid. Strides stay too."""
    other = copy.deepcopy(dict(arguments))
    for tensor in filter(torch.is_tensor, other.values()):
        tensor.copy_(tensor.flatten().roll(shift).view(tensor.shape))
    return other


def with_other_scalars(arguments: Arguments, shift: int) -> Arguments:
    steps = {float: 0.375 * shift, int: shift}
    other = with_other_values(arguments, shift)
    return {name: v + steps[type(v)] if type(v) in steps else v for name, v in other.items()}


def lengths_in(arguments: Arguments) -> list[int]:
    """Lists the lengths that could be shorter, the longest first."""
    tensors = filter(torch.is_tensor, arguments.values())
    return sorted({size for t in tensors for size in t.shape if size > _SHORTEST}, reverse=True)


def with_length(arguments: Arguments, old: int, new: int) -> Arguments:
    """Each axis of the old length is cut to the new one. The tensors become contiguous."""

    def cut(tensor: torch.Tensor) -> torch.Tensor:
        return dense(tensor[tuple(slice(new if size == old else size) for size in tensor.shape)])

    return map_tensors(cut, arguments)


def contiguous(arguments: Arguments) -> Arguments:
    return map_tensors(dense, arguments)


def dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], arguments: Arguments) -> Arguments:
    return {name: change(v) if torch.is_tensor(v) else v for name, v in arguments.items()}
