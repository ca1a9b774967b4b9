"""A generated program: one short function, and the calls that are made of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import torch

from conformance.program.data import Node, Ref
from conformance.program.transforms import names_in, substituted

Arguments = Mapping[str, Any]  # CPU tensors and numbers, by the name of their parameter.


class Behaviour(Enum):
    """What an op does to rounding errors, which decides where a program may have it."""

    MOVES = auto()  # It copies or picks elements, and rounds nothing.
    ARITHMETIC = auto()  # It adds and multiplies, which is exact for numbers with few digits.
    ROUNDS = auto()
    HAS_A_KINK = auto()  # As MOVES, but its gradient jumps, as that of `relu` does.
    JUMPS = auto()  # Its result jumps, as that of `floor` or a comparison does.


@dataclass(frozen=True)
class Step:
    """One line of the function. One that writes in place has a node with no name."""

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

    @property
    def parameters(self) -> list[str]:
        return list(self.calls[0])

    @property
    def values(self) -> list[str]:
        """The names that its steps define."""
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
        return Generated(calls, steps, self.returned, leaves).with_replaced(new)

    def pruned(self) -> "Generated":
        """Without the steps and the parameters that nothing uses."""
        used, steps = set(self.returned), list[Step]()
        for step in reversed(self.steps):
            if step.target or step.node.name in used:
                used.update(step.operands)
                steps.insert(0, step)
        calls = tuple({n: value for n, value in call.items() if n in used} for call in self.calls)
        leaves = tuple(name for name in self.leaves if name in used)
        return Generated(calls, tuple(steps), self.returned, leaves)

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
    """One function that does what each of these does. They must have as many calls."""
    members = [each.numbered_afresh(f"_{at}") for at, each in enumerate(programs)]
    calls = zip(*(member.calls for member in members), strict=True)
    return Generated(
        calls=tuple({name: v for call in each for name, v in call.items()} for each in calls),
        steps=tuple(step for member in members for step in member.steps),
        returned=tuple(name for member in members for name in member.returned),
        leaves=tuple(name for member in members for name in member.leaves),
    )
