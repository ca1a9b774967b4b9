"""Defines the facts that can be stated about an op, such as how accurate it is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from conformance.devices.torch_private import Op
from conformance.errors import Gap
from conformance.ops.independence import Split
from conformance.program.building import Forms, usual_forms
from conformance.torchapi.dtypes import Array

Arguments = Mapping[str, Any]  # By the names of the op's parameters.


@dataclass(frozen=True, eq=False)
class Accuracy:
    """Describes the errors of a class of kernels. `oracles/reference` turns them into bounds."""

    rounds: bool = True
    ulps: int = 16  # In float32 or float64. OpenCL allows no math function more.
    is_nearest: bool = False  # A 16-bit result is rounded once, from float32. Else it is off too.
    is_conditioned: bool = True  # It may give the result of slightly different operands.
    adds_up: bool = False  # Its error grows with the number of terms.
    is_atomic: bool = False  # Each partial sum may be rounded to the result's dtype.
    is_normwise: bool = False  # Small elements may be as far off as large ones.
    mixes_operand: bool = False  # It may act as if small operands were as far off as large ones.
    keeps_sign_of_zero: bool = False
    takes_any_values: bool = True  # What NaN, infinity and zero give is settled.


MOVES = Accuracy(rounds=False, keeps_sign_of_zero=True)
SELECTS = Accuracy(rounds=False)
ROUNDED = Accuracy(ulps=0, is_nearest=True, is_conditioned=False, keeps_sign_of_zero=True)
DIVIDES = Accuracy(ulps=3, is_nearest=True, is_conditioned=False, keeps_sign_of_zero=True)
ELEMENTARY = Accuracy(is_conditioned=False)
FORMULA = Accuracy()
COUNTS = Accuracy(rounds=False, takes_any_values=False)
SERIES = Accuracy(takes_any_values=False)
SUM = Accuracy(adds_up=True)
ATOMIC = Accuracy(adds_up=True, is_atomic=True)
ALGORITHM = Accuracy(adds_up=True, is_normwise=True, takes_any_values=False)
# Reflections and rotations spread each error over the whole matrix. LAPACK promises no better.
ORTHOGONAL = Accuracy(adds_up=True, is_normwise=True, mixes_operand=True, takes_any_values=False)
ATOMIC_ALGORITHM = Accuracy(adds_up=True, is_atomic=True, is_normwise=True, takes_any_values=False)


class Cancellation(Enum):
    """Says how an op's usual formula subtracts nearly equal terms, so small results err more."""

    NONE = auto()
    FROM_ONE = auto()  # It takes something from 1, as exp(x) - 1 does.
    GATE = auto()  # The same, and then it multiplies by x, as gelu does.
    GRADIENT = auto()  # The gradient of such an op, which PyTorch makes of ops that each round.
    MEAN = auto()  # It takes the mean off, and returns its result, the mean and 1 / deviation.
    MEAN_GRADIENT = auto()  # The gradient of such an op, which takes a mean off too.
    PRODUCTS = auto()  # It takes differences of products of its first two operands.
    SQUARES = auto()  # It finds a squared distance as |x|² + |y|² - 2 x·y, and takes the root.
    COORDINATES = auto()  # It takes the whole part off a pixel's coordinate, to leave a weight.


class AtenCall(NamedTuple):
    """Holds one call of an ATen op, as the CPU has made it."""

    op: Op
    arguments: Arguments
    operands: list[torch.Tensor]
    results: list[torch.Tensor]
    dtype: torch.dtype  # The narrowest float among its results, or else among its operands.


class Options(NamedTuple):
    """Some elements of one result may each hold any of a few values, as a tied index may."""

    reason: str
    result: int  # Its position among the results.
    positions: torch.Tensor  # Flat. A position is listed once for each of its values.
    values: torch.Tensor
    are_ends: bool = False  # Whatever lies between an element's values is right too.
    distinct_along: int | None = None  # They are indices, and none may recur along this dimension.
    are_apart: bool = False  # They are indices, and no two elements may point to one place.


class UnsettledOperand(NamedTuple):
    """PyTorch does not say what becomes of some elements of an operand."""

    reason: str
    operand: str  # Its name.
    masks: list[torch.Tensor]  # One for the tensor, or for each tensor of a list.


class OpenResults(NamedTuple):
    """No element of some results can be compared."""

    reason: str
    gap: Gap
    results: tuple[int, ...] | None = None  # None stands for all of them.


Opening = Options | UnsettledOperand | OpenResults


@dataclass(frozen=True)
class OpSpec:
    """Holds all that is known of one op. The defaults suit an op of which nothing is."""

    # How accurate it is. None is `FORMULA` for a pointwise op, and `ALGORITHM` for any other.
    accuracy: Accuracy | None = None
    accuracy_for: Callable[[AtenCall], Accuracy | None] | None = None  # Of some calls only.
    # How many terms go into one element: of any result, or of each. With None, they are guessed.
    terms: Callable[[AtenCall], int | list[int]] | None = None
    summands: Callable[[AtenCall], list[torch.Tensor]] | None = None  # The terms themselves.
    only_adds: bool = False  # Elements, or products of two. So small whole numbers add exactly.
    cancellation: Cancellation = Cancellation.NONE
    precision_switch: str = ""  # "matmul" or "convolution", if a switch such as TF32 speaks of it.
    multiplies_parts: bool = False  # It is a formula for complex numbers, though not for real ones.
    casts_operand: bool = False  # It rounds a wider operand first, as pointwise ops do.
    exact_operand: str = ""  # One that no kernel rounds, and that may be at the end of its domain.
    is_scan: bool = False  # It returns each partial sum.
    subtracts_maximum: bool = False  # It must take the maximum along `dim` off first.
    works_in_float32: bool = False  # A device may do so even for float64.
    works_in_narrowest: bool = False  # Part of it is in a narrower operand's dtype.
    cancels_infinity: bool = False  # Its NaN for an infinite operand is an accident of a formula.
    also_writes: frozenset[str] = frozenset()  # Arguments that its schema does not mark so.
    in_float64: Callable[[Array, Array], Array] | None = None  # Where the CPU's own is wrong.
    misreads_one_column: bool = False  # The CPU resizes an image to a width of 1 wrongly.

    # What PyTorch leaves open in a call, or None if the result is settled.
    open_choice: Callable[[AtenCall], Opening | None] | None = None
    is_uninitialised: bool = False  # Its result holds whatever the memory did.

    # For a call that is judged on its own, as those of a model are.
    splits: Callable[[Arguments], list[Split]] | None = None  # A pointwise op needs none.
    # Not unique, and so judged by `rule`. Or kept in any form, and judged by the backward pass.
    free_results: tuple[int, ...] = ()
    # What its results must obey if they are free, random or in any order. See `ops/rules`.
    rule: Callable[[list[torch.Tensor], Arguments], None] | None = None

    # How it is varied.
    forms: Forms = usual_forms
    is_transfer: bool = False  # It moves data between devices, so copies are its own business.
    needs_its_strides: bool = False  # PyTorch takes it only with certain strides and alignments.
    reads_storage: bool = False  # Its result rightly depends on its input's layout.
    # The CPU's kernel may crash if any dimension but these is cut. With None, it checks its sizes.
    safe_dims: tuple[int, ...] | None = None
    copies_storage: bool = False  # Its result has a copy of all the storage that its input lies in.
