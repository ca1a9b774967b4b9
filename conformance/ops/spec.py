"""`OpSpec`: the facts that can be stated about an op."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from conformance.devices.torch_private import Op
from conformance.dtypes import Array
from conformance.ops.accuracy import Accuracy, Cancellation
from conformance.ops.forms import Forms, usual_forms
from conformance.ops.independence import Split
from conformance.oracles.expected import ExpectedTensor, Gap

Arguments = Mapping[str, Any]  # By the names of the op's parameters.


class AtenCall(NamedTuple):
    """One call of an ATen op, as the CPU has made it."""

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


@dataclass(frozen=True, kw_only=True)
class CoreOp:
    """What a core op has besides: an oracle in numpy, since the CPU has bugs of its own."""

    function: Callable[..., Any]  # As a suite gives it to `check`.
    oracle: Callable[..., ExpectedTensor]  # Its parameters name the op's arguments.
    simplest: Callable[[Arguments], Arguments]  # A tiny valid call with the same dtypes.
    positional: int  # How many arguments go by position. The others go by keyword.
    overload: Callable[[Arguments], str]  # The ATen overload, for telling a fallback.
    method: str = ""  # The tensor method that spells the plain call, if no function does.

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.oracle)

    @cached_property
    def parameters(self) -> list[str]:
        return list(self.signature.parameters)


@dataclass(frozen=True)
class OpSpec:
    """All that is known of one op. The defaults suit an op of which nothing is."""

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
    reads_storage: bool = False  # Its result rightly depends on its input's layout.
    core: CoreOp | None = None
