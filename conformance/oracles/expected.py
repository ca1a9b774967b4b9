"""An oracle gives the set of acceptable results of a call. A difference says how one is missed."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from conformance.errors import Gap, InvalidCall
from conformance.formats.results import Element, Kind
from conformance.program.data import Node, Program, Ref
from conformance.torchapi.dtypes import Array, from_numbers, is_inexact, numpy_dtype


class Ranges(NamedTuple):
    """Holds closed ranges for some of a tensor's numbers. One position may have several."""

    positions: Array
    low: Array
    high: Array


@dataclass(frozen=True)
class Bounds:
    """Holds a closed range for each number. A range that starts at NaN holds NaN alone."""

    low: Array
    high: Array
    or_nan: Array | None = None  # Where NaN is acceptable besides.
    others: Ranges | None = None  # Further right answers, such as another of the values written.
    # Where a part of a complex number may be anything, if the other part is infinite or NaN.
    beside_non_finite: Array | None = None

    def misses(self, actual: Array) -> Array:
        """Gives a mask of the numbers that are out of bounds."""
        held = (self.low <= actual) & (actual <= self.high)
        if actual.dtype.kind == "f" and not (held & (actual != 0)).all():
            # Comparisons cannot tell -0.0 from 0.0.
            sign = np.signbit(actual)
            held &= (sign == np.signbit(self.low)) | (sign == np.signbit(self.high))
            held |= np.isnan(actual) & self.nan_mask()
        if self.others:
            positions, low, high = self.others
            held[positions[~Bounds(low, high).misses(actual[positions])]] = True
        if self.beside_non_finite is not None:
            held |= self.beside_non_finite & ~np.isfinite(actual.reshape(-1, 2)[:, ::-1].ravel())
        missed: Array = ~held
        return missed

    def with_others(self, *more: Ranges | None) -> "Bounds":
        found = [each for each in (self.others, *more) if each and each.positions.size]
        if not found:
            return self
        return replace(self, others=Ranges(*map(np.concatenate, zip(*found, strict=True))))

    def has_others(self) -> Array:
        """Masks the numbers that have further right answers."""
        mask = np.zeros(self.low.shape, bool)
        if self.others:
            mask[self.others.positions] = True
        return mask

    def nan_mask(self) -> Array:
        is_nan: Array = np.isnan(self.low)
        return is_nan if self.or_nan is None else is_nan | self.or_nan


@dataclass(frozen=True)
class TypicalBounds:
    """Ranges for some of a tensor's numbers, which most of those numbers must lie in."""

    complaint: str  # What is wrong with a number that is outside, as in "too large in magnitude".
    positions: Array
    exact: Array  # At those positions, as the ranges are.
    values: Bounds
    most_outside: int

    def outside(self, actual: Array) -> Array:
        """Gives a mask over `positions`."""
        counted = actual[self.positions]
        is_outside: Array = (counted < self.values.low) | (counted > self.values.high)
        return is_outside


@dataclass(frozen=True)
class Freedom:
    """Describes a choice that PyTorch leaves to the device, and the answers that have a name."""

    topic: str
    where: Array
    answers: Callable[[], Mapping[str, Array]]  # Each holds the numbers under `where` only.

    def choice(self, actual: Array) -> str:
        chosen = actual[self.where]
        matches = (
            name
            for name, answer in self.answers().items()
            if np.array_equal(chosen, answer, equal_nan=True)
        )
        return next(matches, "other")


class Exact(NamedTuple):
    """Holds a result as it is before any rounding. Accuracy is measured from it."""

    values: Array
    may_cancel: bool = False  # It adds terms up, so a small element errs as much as the others.


@dataclass(frozen=True)
class ExpectedTensor:
    """Holds the acceptable values of a tensor. Its bounds are flat, as `dtypes.numbers` gives."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    values: Bounds
    # Of a histogram: an element may choose between two bins, but it is counted once.
    running_totals: Bounds | None = None
    freedoms: tuple[Freedom, ...] = ()
    typical: tuple[TypicalBounds, ...] = ()
    # Where `values` are too wide to mean anything, these narrower ones would. A result that lies
    # between the two may be right, and may not.
    convincing: Bounds | None = None
    # A sort's indices may be those of any tie, but none may recur along this dimension.
    distinct_along: int | None = None
    exact: Exact | None = None  # It has no part in the verdict.

    def with_values(self, values: Bounds) -> "ExpectedTensor":
        """Takes other bounds. What was typical still is, unless they differ where it is counted."""
        differs = (values.low != self.values.low) | (values.high != self.values.high)
        if values.others is not self.values.others:
            differs |= values.has_others()
        typical = tuple(each for each in self.typical if not differs[each.positions].any())
        convincing = self.convincing and Bounds(
            np.where(differs, -np.inf, self.convincing.low),
            np.where(differs, np.inf, self.convincing.high),
        )
        return replace(self, values=values, typical=typical, convincing=convincing)

    def with_free(self, mask: Array) -> "ExpectedTensor":
        """Lets the numbers under the mask be anything."""
        if not mask.any():
            return self
        bounds, (least, most) = self.values, _ends_of(self.dtype)
        low, high = bounds.low.copy(), bounds.high.copy()
        low[mask], high[mask] = least, most
        or_nan = bounds.nan_mask() | mask if is_inexact(self.dtype) else None
        return self.with_values(replace(bounds, low=low, high=high, or_nan=or_nan))

    @cached_property
    def free(self) -> Array:
        """Masks the numbers that may be anything."""
        least, most = _ends_of(self.dtype)
        mask: Array = (self.values.low <= least) & (self.values.high >= most)
        return mask

    @cached_property
    def is_unique(self) -> bool:
        bounds = self.values
        alike = np.array_equal(bounds.low, bounds.high, equal_nan=True)
        return alike and not bounds.others and (bounds.or_nan is None or not bounds.or_nan.any())

    def same_as(self, other: "ExpectedTensor") -> bool:
        ends = (self.values.low, other.values.low), (self.values.high, other.values.high)
        if self.values.others is not other.values.others:
            return False
        return (self.dtype, self.shape) == (other.dtype, other.shape) and all(
            ours is theirs or np.array_equal(ours, theirs, equal_nan=True) for ours, theirs in ends
        )

    def example(self) -> torch.Tensor:
        """Makes a tensor that is within the bounds of each element."""
        high = self.values.high
        valid = np.minimum(high, 1) if self.dtype == torch.bool else high  # It is read as a byte.
        return from_numbers(valid, self.dtype, self.shape)


def _ends_of(dtype: torch.dtype) -> tuple[float, float]:
    if is_inexact(dtype):
        return -np.inf, np.inf
    limits = np.iinfo(numpy_dtype(dtype))
    return (0, 1) if dtype == torch.bool else (limits.min, limits.max)


@dataclass(frozen=True)
class Expected:
    """Holds all that a valid call must give."""

    # For each returned tensor, each argument that is written to, and each canonical tensor.
    parts: tuple[ExpectedTensor, ...]
    returned: int = 1  # How many tensors it returns.
    result_names: tuple[str, ...] = ()  # Their keys, if it returns them in a dict.
    written: tuple[str, ...] = ()  # The inputs that it writes to.
    aten: frozenset[str] = frozenset()  # The ops that the CPU makes the call of.
    takes_any_values: bool = True  # Its floats could as well be zero, infinite or NaN.
    has_dynamic_shape: bool = False  # A shape depends on the inputs' values, as in `nonzero`.
    reads_values: bool = False  # A shape or a Python number on the way comes of a tensor's values.
    draws: bool = False  # It draws random numbers, though some results may not depend on them.
    needs_a_kernel: bool = True  # False if it returns only its input, or views of it.
    # For a result that is not unique: makes the canonical tensors of the list `ACTUAL`.
    canonical: Node | None = None
    why_unjudged: str = ""  # If PyTorch does not settle the values. `parts` then hold anything.
    gap: Gap = Gap.COUNTED  # What that means for the run.
    uncompared: tuple[str, ...] = ()  # In words, what it gives that cannot be compared.
    captures_tensors: bool = False  # It uses tensors that are no arguments, and so are not moved.
    # The full bound is expensive, so `parts` may be tighter, and this gives the next.
    looser: "Callable[[], Expected] | None" = None
    alternative: "Expected | None" = None  # Another set of results that is as good.

    @property
    def on_device(self) -> tuple[ExpectedTensor, ...]:
        return self.parts[: self.returned + len(self.written)]

    @cached_property
    def is_unique(self) -> bool:
        return self.looser is None and all(part.is_unique for part in self.parts)

    @cached_property
    def free_elements(self) -> int:
        """Counts the elements that may hold anything. Canonical tensors stand for all others."""
        parts = self.parts[len(self.on_device) :] if self.canonical else self.parts
        return sum(
            int(np.count_nonzero(part.free)) // (1 + part.dtype.is_complex) for part in parts
        )

    def loosest(self) -> "Expected":
        return self.looser().loosest() if self.looser else self

    def same_as(self, other: "Expected") -> bool:
        if self.alternative is not other.alternative or len(self.parts) != len(other.parts):
            return False
        return all(map(ExpectedTensor.same_as, self.parts, other.parts))


class MustRaise:
    """Says what is expected of an invalid call."""


MUST_RAISE = MustRaise()
ACTUAL = Ref("actual")


@dataclass(frozen=True)
class Arithmetic:
    """Says how a device's arithmetic is declared to differ, in any op that a call is made of."""

    casts_to_float32: bool = False  # Where float64 is asked for.
    rounds_partial_sums: bool = False  # Those of a 16-bit scan, which PyTorch keeps in float32.
    adds_products_in_float16: bool = False  # A script has allowed that for matrix products.
    is_rewritten: bool = False  # A compiler may regroup a chain of sums, and fold `x + 0`.


USUAL = Arithmetic()


@dataclass(frozen=True)
class Difference:
    """Says how what the device did differs from what it should have."""

    kind: Kind
    detail: str
    dtype: str = ""
    elements: list[Element] = field(default_factory=list)
    share_wrong: float = 0.0  # Of the elements.
    relative_error: float | None = None  # It is at most 1.
    assertion: Node | None = None  # The one that did not hold, if that is how it showed.
    part: int | None = None  # Which of the expected tensors it is in.
    is_of_all_elements: bool = False  # No one element is wrong, but their errors together are.
    item: int | None = None  # Its position in the lists of an op on lists.
    # Words for how the values are wrong, in place of `detail`. They are slow to work out.
    pattern: Callable[[], str] | None = None


class Settled(NamedTuple):
    """A piece of a call is right, and needs no bounds to show it."""

    note: str = ""  # What was left out of judging it.


class Piece(NamedTuple):
    """Holds a small call whose results are some of those of a large one, and stand for them."""

    op: str
    program: Program
    oracle: "Oracle"
    outputs: list[torch.Tensor]
    inputs_after: Mapping[str, torch.Tensor]
    in_the_whole: Callable[[Difference, Expected], Difference]  # Finds a difference's true place.
    note: str = ""


Pieces = Iterator[Piece | Settled | Difference]
# For each output of a program: each of its leaves on the device, with its copy if it is no None.
Returned = Mapping[str, list[tuple[Any, torch.Tensor | None]]]


class Oracle:
    """Says what a program must give, without a device."""

    is_exact: ClassVar[bool] = False  # It knows every form of its op, and never asks the CPU.
    # The call may be too large to bound, so `expect` gives no parts, and `pieces` must be judged.
    judges_in_pieces: ClassVar[bool] = False

    @property
    def is_the_cpu(self) -> bool:
        """Tells whether the CPU runs the call itself, so that it can judge any variation too."""
        return False

    @property
    def takes_any_values(self) -> bool:
        """Tells whether it may be asked about NaN and infinity that the test did not choose."""
        return False

    def expect(self, program: Program, arithmetic: Arithmetic = USUAL) -> Expected:
        """Raises `InvalidCall` if it has no result, and `Unjudgeable` if nothing is known of it."""
        raise NotImplementedError

    def accepts(self, program: Program) -> bool:
        try:
            self.expect(program)
        except InvalidCall:
            return False
        return True

    def pieces(self, program: Program, returned: Returned) -> Pieces:
        """Cuts the call up, around the elements that are furthest off."""
        raise NotImplementedError

    def confirm_valid(self, program: Program) -> None:
        """Raises `Unjudgeable` if the device's error may be right, though `expect` found none."""

    def kernel(self, program: Program) -> str:
        """Names the one ATen overload that the call ends in, if that is known."""
        return ""

    def on_the_cpu(self, program: Program) -> Program:
        """Gives the program that the CPU would run in this one's place."""
        return program

    def simplest(self, program: Program) -> Program:
        """Makes a tiny call with the same dtypes. That of an exact oracle is always valid."""
        tensors = program.values.items()
        return program.with_values({name: t[(slice(1),) * t.ndim] for name, t in tensors})
