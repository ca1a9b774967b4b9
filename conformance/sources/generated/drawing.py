"""Holds a program while it is drawn. Each op's recipe takes operands from here, and adds a step."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch

from conformance.program.data import Method, Node, Operator, Place, Ref, Shape
from conformance.sources.generated.data import Behaviour, Generated, Step
from conformance.sources.generated.soundness import Trace, Unsound

Item = TypeVar("Item")
# It adds steps that start from the given value, and names what they give or write to.
Recipe = Callable[["Drawing", Ref], Ref]

_FACTORIES = ("full", "arange", "tensor")


class Sizes(NamedTuple):
    """Says how long the axes of new inputs are. Only the last of them may be a long one."""

    # Short lengths keep a program readable. The long ones leave a tail after a whole vector.
    short: tuple[int, ...] = (2, 3, 4, 4, 5, 6, 8, 8)
    long: tuple[int, ...] = (16, 17, 33, 40, 67)
    share_of_long: float = 0.15


class Drawing:
    """Every method that adds a step raises `Unsound` if the step would make the program unsound."""

    def __init__(
        self,
        generator: random.Random,
        dtype: torch.dtype,
        sizes: Sizes,
        *,
        has_gradients: bool,
        has_views: bool,
    ) -> None:
        """With `has_views`, some inputs are not contiguous."""
        self.random, self.dtype, self._sizes = generator, dtype, sizes
        self._has_gradients, self._has_views = has_gradients, has_views
        self.program = Generated(calls=({},))
        self.trace = Trace.of(self.program, {})

    def attempt(self, recipe: Recipe, start: Ref) -> Ref | None:
        """Follows the recipe, or if that fails, leaves the program as it was."""
        before = self.program, self.trace
        try:
            return recipe(self, start)
        except Unsound:
            self.program, self.trace = before
            return None

    def one_of(self, items: Sequence[Item]) -> Item:
        if not items:
            raise Unsound("there is nothing to choose from")
        return self.random.choice(items)

    def chance(self, share: float) -> bool:
        return self.random.random() < share

    def length(self) -> int:
        short, long, share_of_long = self._sizes
        return self.one_of(long if self.chance(share_of_long) else short)

    def new_shape(self) -> Shape:
        rank, short = self.one_of((1, 2, 2, 2, 3)), self._sizes.short
        if rank == 2 and self.chance(0.3):  # A square has the shape of its transpose.
            return (self.one_of(short),) * 2
        return (*(self.one_of(short) for _ in range(rank - 1)), self.length())

    def tensor(self, value: Ref) -> torch.Tensor:
        """Gives what it holds by now."""
        tensor: torch.Tensor = self.trace.values[value.name]
        return tensor

    def shape(self, value: Ref) -> Shape:
        return tuple(self.tensor(value).shape)

    def dim(self, value: Ref) -> int:
        rank = self.tensor(value).ndim
        return self.one_of(range(-rank, rank))

    def any_value(self) -> Ref:
        """The latest is the likeliest, which makes chains. Any other makes a diamond."""
        names = [name for name in self.trace.tensors if not name.startswith("index")]
        defined = self.program.values
        return Ref(defined[-1] if defined and self.chance(0.6) else self.one_of(names))

    def operand_like(self, value: Ref, *, may_broadcast: bool = True) -> Ref:
        """Picks another tensor of its dtype, which has its shape or broadcasts to that."""
        like = self.tensor(value)
        fitting = [
            Ref(name)
            for name, tensor in self.trace.tensors.items()
            if (tensor.shape, tensor.dtype) == (like.shape, like.dtype) and "index" not in name
        ]
        if self.chance(0.55):
            return self.one_of(fitting)
        if self.chance(0.2):
            return self.constant_like(value, self.one_of(_FACTORIES) if may_broadcast else "full")
        shape = self.shape(value)
        if may_broadcast and self.chance(0.35):
            kept = shape[self.one_of(range(len(shape) + 1)) :]
            shape = tuple(1 if self.chance(0.3) else size for size in kept)
        return self.input(shape, like.dtype)

    def constant_like(self, value: Ref, factory: str) -> Ref:
        """Makes a tensor inside the program, which broadcasts to the value's shape."""
        shape, number = self.shape(value), self.constant(value)
        arguments = {"full": (shape, number), "arange": shape[-1:], "tensor": (number,)}[factory]
        options = {"dtype": self.tensor(value).dtype, "device": Place.CARD}
        return self.add(Behaviour.MOVES, getattr(torch, factory), *arguments, **options)

    def input(self, shape: Sequence[int], dtype: torch.dtype, *, scale: float = 1) -> Ref:
        """Floats are multiples of 1/8, which every dtype holds and a script shows in full."""
        values = self._random_values(tuple(shape), dtype, scale)
        if self._has_views and values.ndim and self.chance(0.25):
            if values.ndim > 1 and self.chance(0.6):
                values = values.mT.contiguous().mT
            else:
                values = torch.stack([values.flip(0), values], -1)[..., 1]
        return self.parameter("x", values)

    def indices(self, below: int, shape: Shape, *, are_distinct: bool = False) -> Ref:
        count = torch.Size(shape).numel()
        pick = self.random.sample if are_distinct else self.random.choices
        return self.parameter("index", torch.tensor(pick(range(below), k=count)).view(shape))

    def parameter(self, stem: str, value: Any) -> Ref:
        name, program = f"{stem}{len(self.program.parameters)}", self.program
        is_leaf = self._has_gradients and torch.is_tensor(value) and value.is_floating_point()
        if is_leaf and (not program.leaves or self.chance(0.7)):
            program = replace(program, leaves=(*program.leaves, name))
        self.program = replace(program, calls=({**program.calls[0], name: value},))
        self.trace = self.trace.with_argument(name, value, is_leaf=name in program.leaves)
        return Ref(name)

    def constant(self, like: Ref) -> float | int:
        """Draws a number that the dtype of `like` holds exactly."""
        if not self.tensor(like).is_floating_point():
            return self.one_of((1, 2, 3, 5, 7))
        return self.one_of((-2, -1, -0.5, 0.25, 0.5, 1.0, 1.5, 2, 3))

    def scalar(self, like: Ref) -> Any:
        """Draws a constant, or a number that the program takes as an argument, if it takes any."""
        kind = float if self.tensor(like).is_floating_point() else int
        arguments = [Ref(name) for name, v in self.trace.values.items() if type(v) is kind]
        if not arguments or self.chance(0.15):
            return self.constant(like)
        if self.chance(0.7):
            return self.one_of(arguments)
        return Node(Operator(self.one_of("*+")), (self.one_of(arguments), 2))

    def float_parameter(self) -> Any:
        """Draws a positive float for a parameter that cannot be a tensor."""
        arguments = [Ref(name) for name, v in self.trace.values.items() if type(v) is float and v]
        if not arguments:
            return self.one_of((1e-5, 0.125))
        argument = self.one_of(arguments)
        return argument if self.chance(0.3) else Node(Operator("*"), (argument, 0.5))

    def positive(self, value: Ref) -> Ref:
        """Gives the value if it is well above zero, and else one that is made of it."""
        if self.tensor(value).min() >= 0.5:
            return value
        square = self.add(Behaviour.ARITHMETIC, torch.mul, value, value)
        return self.add(Behaviour.ARITHMETIC, torch.add, square, 1)

    def add(self, behaviour: Behaviour, function: Any, /, *args: Any, **kwargs: Any) -> Ref:
        """Adds a step that calls the function, or the method of that name."""
        node = call(function, *args, **kwargs)
        return self.add_step(Step(name_of(node), node, behaviour))

    def write(self, behaviour: Behaviour, method: str, target: Ref, *args: Any, **kw: Any) -> Ref:
        return self.add_step(
            Step(method, call(method, target, *args, **kw), behaviour, target.name)
        )

    def add_step(self, step: Step) -> Ref:
        name = "" if step.target else f"v{len(self.program.steps)}"
        step = replace(step, node=replace(step.node, name=name))
        program = replace(self.program, steps=(*self.program.steps, step))
        if step.target:  # A write could not be taken back, so it gets fresh tensors.
            self.start_again(program)
        else:
            self.trace, self.program = self.trace.with_step(step), program
        return Ref(name or step.target)

    def start_again(self, program: Generated) -> None:
        self.trace, self.program = Trace.of(program, program.calls[0]), program

    def _random_values(self, shape: Shape, dtype: torch.dtype, scale: float) -> torch.Tensor:
        generator = torch.Generator().manual_seed(self.random.getrandbits(32))
        if dtype.is_floating_point:
            return (torch.randint(-16, 17, shape, generator=generator) / 8 * scale).to(dtype)
        low, high = {torch.bool: (0, 2), torch.uint8: (0, 256)}.get(dtype, (-20, 21))
        return torch.randint(low, high, shape, generator=generator).to(dtype)


def call(function: Any, /, *args: Any, **kwargs: Any) -> Node:
    return Node(Method(function) if isinstance(function, str) else function, args, kwargs)


def name_of(node: Node) -> str:
    """Names a node's op. A step that picks one of an op's results is named after the op."""
    if isinstance(node.function, Operator):
        return name_of(node.args[0]) if isinstance(node.args[0], Node) else "__getitem__"
    return node.function.name if isinstance(node.function, Method) else node.function.__name__
