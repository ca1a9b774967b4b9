"""Says what a collective must give one rank, from what all of the ranks gave it."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch

from conformance.errors import Unjudgeable
from conformance.oracles.expected import USUAL, Arithmetic, Bounds, Expected, ExpectedTensor, Oracle
from conformance.program.data import Program
from conformance.torchapi.dtypes import Array, format_of, is_inexact, numbers

_ON_INTEGERS: dict[str, Any] = {
    "sum": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


@dataclass(frozen=True)
class CollectiveOracle(Oracle):
    """The program's inputs are the terms of one result. A lone one has only been moved."""

    name: str
    reduction: str  # As "sum" or "avg", or "" if the collective only moves values.

    def kernel(self, program: Program) -> str:
        return self.name

    def expect(self, program: Program, arithmetic: Arithmetic = USUAL) -> Expected:
        terms = list(program.values.values())
        first = terms[0]
        if not self.reduction:
            values = numbers(first)
            bounds = Bounds(values, values)
        elif is_inexact(first.dtype):
            bounds = _of_floats(self.reduction, np.stack(list(map(numbers, terms))), first.dtype)
        elif self.reduction in _ON_INTEGERS:
            values = numbers(reduce(_ON_INTEGERS[self.reduction], terms))
            bounds = Bounds(values, values)
        else:
            raise Unjudgeable(f"the reduction `{self.reduction}` of integers is not known")
        return Expected(parts=(ExpectedTensor(first.dtype, tuple(first.shape), bounds),))


@np.errstate(all="ignore")
def _of_floats(reduction: str, terms: Array, dtype: torch.dtype) -> Bounds:
    """The ranks may combine their terms in any order, and round each partial result."""
    count, form = len(terms), format_of(dtype)
    # An average may scale each term first. The reference rounds as often, in float64.
    share = (1 + form.roundoff + 2.0**-53) ** (count + 1) - 1
    sizes = np.abs(terms)
    if reduction in ("sum", "avg"):
        scale = 1 / count if reduction == "avg" else 1
        exact, total = terms.sum(0) * scale, sizes.sum(0)
        error = share * total * scale + count * form.smallest_normal  # Subnormals may be flushed.
        is_free = np.where(np.isfinite(terms), sizes, 0).sum(0) * (1 + share) > form.largest
    elif reduction == "product" and not dtype.is_complex:
        exact = terms.prod(0)
        error = share * np.abs(exact)
        least = np.where(sizes == 0, 1, np.minimum(sizes, 1)).prod(0)
        is_free = (np.maximum(sizes, 1).prod(0) > form.largest) | (least < form.smallest_normal)
    elif reduction in ("min", "max"):
        exact = terms.min(0) if reduction == "min" else terms.max(0)
        error, is_free = np.zeros_like(exact), np.isnan(exact)  # Libraries differ over NaN.
    else:
        raise Unjudgeable(f"the reduction `{reduction}` of this dtype is not known")
    error = np.where(np.isfinite(exact), error, 0)
    low = np.where(is_free, -np.inf, exact - error)
    high = np.where(is_free, np.inf, exact + error)
    return Bounds(np.where(low == 0, -0.0, low), high + 0.0, is_free)
