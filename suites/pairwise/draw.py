"""`Draw` makes the choices for one call, and recipes turn those into an op's arguments."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from conformance.api import random_tensor
from conformance.inputs.covering import CoveringArray

Shape = tuple[int, ...]


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def arguments(*args: Any, **kwargs: Any) -> Arguments:
    return Arguments(args, kwargs)


class Lengths(NamedTuple):
    """Those of the axis that an op works along, and those of any other axis."""

    main: tuple[int, ...]
    other: tuple[int, ...]


# Powers of two, other multiples of 64, the neighbours of both, and some that are near neither.
MANY = Lengths(
    (0, 1, 2, 7, 16, 33, 63, 64, 65, 100, 192, 257, 781, 1023, 1024, 2112, 4097),
    (0, 64, 577, 4160),
)
FEW = Lengths((0, 1, 7, 65, 192, 781, 1023, 4097), (64, 1025))
PAST_16_BITS = 65537
LONG = Lengths((PAST_16_BITS,), (PAST_16_BITS,))
NEXT_TO_NOTHING = 2**-40  # Numbers that differ by this are equal in float32.
ANY_RANK = (0, 1, 2, 3, 4, 5, 7)  # Many kernels have a general path for more than five.

# The short axes give way to keep a tensor under this size, which takes a millisecond to judge.
_USUAL_ELEMENTS = 2**13
_SHORT_SIZES = {"small": (3, 2, 4, 2, 3), "some ones": (1, 3, 1, 2, 1), "tiles": (17, 16, 2, 1, 2)}


class Draw:
    """The choices for one call. Each goes to the value that covers the most new pairs."""

    def __init__(
        self,
        array: CoveringArray,
        op: str,
        dtype: torch.dtype,
        lengths: Lengths,
        *,
        for_gradients: bool = False,
    ) -> None:
        self.op, self.dtype, self.for_gradients = op, dtype, for_gradients
        self._array, self._lengths = array, lengths
        self.data = self.one_of("data", "uniform", "repeats", "whole numbers", "sentinels")
        self.unconstrained: list[Tensor] = []  # The tensors that may hold any values.
        self.constants: list[Tensor] = []  # The float tensors that can have no gradient.

    def one_of(self, factor: str, *values: Hashable) -> Any:
        return self._array.choose(factor, values)

    def flag(self, factor: str) -> bool:
        return bool(self.one_of(factor, False, True))

    def maybe(self, factor: str, tensor: Tensor) -> Tensor | None:
        return tensor if self.flag(factor) else None

    def sizes(
        self,
        count: int,
        *,
        least: int = 0,
        most: int = PAST_16_BITS,
        least_other: int | None = None,
        most_other: int | None = None,
    ) -> list[int]:
        """The first is that of the main axis. One of them is long, and the others are short."""
        limits = {True: (least, most)}
        if count > 1:
            limits[False] = least if least_other is None else least_other, most_other or most
        lengths = [
            (is_main, size)
            for is_main, (low, high) in limits.items()
            for size in (self._lengths.main if is_main else self._lengths.other)
            if low <= size <= high
        ] or [(True, most)]
        is_main, length = self.one_of("length", *lengths)
        style = self.one_of("short sizes", *_SHORT_SIZES)
        short = [_SHORT_SIZES[style][at % 5] for at in range(count - 1)]
        if length == 1 and self.flag("one element"):
            return [1] * count
        for at in reversed(range(len(short))):
            if length * math.prod(short) > _USUAL_ELEMENTS:
                short[at] = min(short[at], 1 if at else 2)
        short.insert(0 if is_main else self.one_of("other axis", *range(1, count)), length)
        return short

    def shape_and_dim(self, ranks: Sequence[int] = range(1, 6), **limits: int) -> tuple[Shape, int]:
        """`dim` is the main axis, counted from either end."""
        rank = self.one_of("rank", *ranks)
        if rank == 0:
            return (), self.one_of("dim of a scalar", 0, -1)
        main, *others = self.sizes(rank, **limits)
        places = {"last": rank - 1, "first": 0, "second": 1, "last but one": rank - 2}
        dim = places[self.one_of("dim", *list(places)[:rank])]
        others.insert(dim, main)
        return tuple(others), dim - rank if self.flag("negative dim") else dim

    def shape(self, ranks: Sequence[int] = ANY_RANK, **limits: int) -> Shape:
        return self.shape_and_dim(ranks, **limits)[0]

    def broadcastable(self, factor: str, shape: Shape) -> Shape:
        """A shape that broadcasts to this one."""
        if not shape:
            return ()
        shapes = {
            "same": shape,
            "same again": shape,
            "0-dim": (),
            "last axis": shape[-1:],
            "but the last axis": (*shape[:-1], 1),
            "but the first axis": (1, *shape[1:]),
        }
        return shapes[self.one_of(f"{factor} shape", *shapes)]

    def between(self, shape: int | Sequence[int], low: float, high: float) -> Tensor:
        """For an argument with a domain."""
        shape = (shape,) if isinstance(shape, int) else tuple(shape)
        return random_tensor(shape, self.dtype, low, high)

    def tensor(self, shape: int | Sequence[int]) -> Tensor:
        """Of values whose sums and products overflow in no float dtype."""
        shape = (shape,) if isinstance(shape, int) else tuple(shape)
        if not self.is_inexact:
            reach = 100 if self.data == "uniform" else 4
            tensor = self.between(shape, -reach, reach)
        elif self.data == "whole numbers":
            tensor = random_tensor(shape, torch.int8, -2, 2).to(self.dtype)
        elif self.data == "repeats":
            tensor = (random_tensor(shape, torch.int8, -16, 16) / 4).to(self.dtype)
        else:
            tensor = self.between(shape, -2, 2)
        self.unconstrained.append(tensor)
        return tensor

    def wide(self, shape: Sequence[int]) -> Tensor:
        """For an op that moves or compares: a detour through a narrower dtype would lose these."""
        if self.data != "uniform":
            return self.tensor(shape)
        return self.between(shape, *((-100, 100) if self.is_inexact else (-(2**60), 2**60)))

    def summable(self, shape: Sequence[int]) -> Tensor:
        """Floats whose sums do not overflow, or integers that a float would not hold."""
        return self.tensor(shape) if self.is_inexact else self.wide(shape)

    def selectable(self, shape: Sequence[int]) -> Tensor:
        """For an op that picks elements. Ties leave its gradient open, so that call has none.

        The values are negative, so that padding with zeros shows.
        """
        if not self.for_gradients:
            return self.wide(shape)
        order = torch.randperm(math.prod(shape)).view(tuple(shape))
        steps = int(1 / torch.finfo(self.dtype).eps)  # Between one power of two and the next.
        steps = min(steps, max(order.numel(), 1))
        return (-(1 + order % steps / steps) * 2.0 ** (order // steps % 24 - 12)).to(self.dtype)

    def in_another_dtype(self, tensor: Tensor) -> Tensor:
        """Of small positive values, which are in any op's domain, and which every dtype holds."""
        others = torch.float32, torch.float64, torch.float16, torch.int64, torch.uint8
        dtype = self.one_of("other dtype", *(each for each in others if each != self.dtype))
        return torch.randint(2, 8, tensor.shape).div(2 if dtype.is_floating_point else 1).to(dtype)

    def fill_value(self) -> Any:
        kind = self.one_of("value", "a number", "a tensor", "a tensor of another dtype")
        if kind == "a number":
            return self.scalar()
        return self.tensor(()) if kind == "a tensor" else self.in_another_dtype(torch.ones(()))

    def constant(self, tensor: Tensor) -> Tensor:
        self.constants.append(tensor)
        return tensor

    def junk(self, tensor: Tensor, where: Tensor) -> Tensor:
        """With NaN, or else a large number, in the elements that the op must not read."""
        return tensor.masked_fill(where, torch.nan if self.is_inexact else 99)

    def mask(self, factor: str, shape: Sequence[int]) -> Tensor:
        share: float = self.one_of(f"{factor} share", 0.5, 0.1, 0, 1)
        return torch.rand(tuple(shape)) < share

    def scalar(self) -> bool | int | float:
        """One that the dtype holds."""
        if self.dtype == torch.bool:
            return self.flag("scalar")
        numbers = (0, 3, -0.5, -math.inf) if self.dtype.is_floating_point else (0, 1, 100)
        number: int | float = self.one_of("scalar", *numbers)
        return number

    @property
    def is_for_long_axes(self) -> bool:
        return self._lengths is LONG

    @property
    def is_inexact(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex

    @property
    def dimensions(self) -> int:
        """Of an op with a name such as "conv2d"."""
        return int(self.op[-2])


class SmallDraw(Draw):
    """Makes calls for the engine to take to extremes. Few of their lengths are equal, or 1."""

    _SIZES = (3, 2, 4, 5, 6)

    # For each turn, a place among the ranks from 2 up. The costly extremes go to the first calls,
    # and a matrix, along either dimension, is what kernels most often have a path of its own for.
    _RANKS = (0, -1, 0, 1, 2, 3)

    def __init__(
        self, array: CoveringArray, op: str, dtype: torch.dtype, turn: int, **options: bool
    ) -> None:
        self._turn = turn
        super().__init__(array, op, dtype, FEW, **options)
        self.data = "uniform"

    def one_of(self, factor: str, *values: Any) -> Any:
        if factor == "rank" and self._turn < len(self._RANKS):
            ranks = sorted(rank for rank in values if rank > 1) or values
            values = (ranks[min(self._RANKS[self._turn], len(ranks) - 1)],)
        return super().one_of(factor, *values)

    def sizes(self, count: int, **limits: Any) -> list[int]:
        sizes = [*self._SIZES, *[2] * count][:count]
        return (
            sizes
            if self.flag("the main axis is the shorter")
            else [*sizes[1:2], *sizes[:1], *sizes[2:]]
        )


class TripleDraw(Draw):
    """Chooses each size on its own: 1, short, just past a tile, and in an empty call, 0."""

    # By how many dimensions are past a tile, so that a call stays quick to judge.
    _PAST_A_TILE = (0, 129, 65, 17, 9)

    def __init__(
        self, array: CoveringArray, op: str, dtype: torch.dtype, *, is_empty: bool, **options: bool
    ) -> None:
        super().__init__(array, op, dtype, FEW, **options)
        self._is_empty = is_empty

    def sizes(
        self,
        count: int,
        *,
        least: int = 0,
        most: int = PAST_16_BITS,
        least_other: int | None = None,
        most_other: int | None = None,
    ) -> list[int]:
        floors = [least, *[least if least_other is None else least_other] * (count - 1)]
        may_be_empty = [at for at, floor in enumerate(floors) if self._is_empty and not floor]
        empty = self.one_of("empty dimension", *may_be_empty) if may_be_empty else None
        kinds: list[Any] = []
        for at in range(count):
            has_room = kinds.count("long") < len(self._PAST_A_TILE) - 1
            others = [1, 3, *(["long"] if has_room else []), *([0] if at in may_be_empty else [])]
            kinds.append(self.one_of(f"size {at}", *([0] if at == empty else others)))
        long = min(self._PAST_A_TILE[kinds.count("long")], most, most_other or most)
        pairs = zip(kinds, floors, strict=True)
        return [max(long if kind == "long" else kind, floor) for kind, floor in pairs]


Recipe = Callable[[Draw], Arguments]
RECIPES: dict[str, Recipe] = {}


def recipe(names: str) -> Callable[[Recipe], Recipe]:
    """Says how to make these ops' tensors and required arguments. Schemas give their options."""

    def register(function: Recipe) -> Recipe:
        RECIPES.update(dict.fromkeys(names.replace("F.", "nn.functional.").split(), function))
        return function

    return register


def resized(shape: Sequence[int], dim: int, size: int) -> Shape:
    sizes = list(shape)
    if sizes:
        sizes[dim] = size
    return tuple(sizes)


def length_of(shape: Sequence[int], dim: int) -> int:
    return shape[dim] if shape else 1
