"""Judges a call with a NaN or an infinity in it, where PyTorch does not settle every element.

Correct kernels differ on how far such a value spreads within its row: a convolution by Fourier
transforms loses the whole image. But it must reach what depends on it, and it must leave the
other rows of each independent dimension alone.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch

from conformance.errors import Gap, InvalidCall
from conformance.ops.spec import COUNTS, SERIES
from conformance.ops.table import spec_of
from conformance.oracles.dimensions import independent_dimension, results_on_the_cpu
from conformance.oracles.expected import USUAL, Arithmetic, Expected, ExpectedTensor, Ranges
from conformance.oracles.reference import ReferenceOracle
from conformance.oracles.reference.bounds import LINEAR_ALGEBRA
from conformance.program.data import Program, forward_of
from conformance.program.helpers import same_values
from conformance.torchapi.dtypes import Array

_FACTORIZATIONS = (*LINEAR_ALGEBRA, "geqrf")
_PLAIN_LINEAR_ALGEBRA = ("linalg_cross", "linalg_vector_norm")
# These give a neighbouring pixel a weight of zero, which does not keep its NaN out.
_OF_IMAGES = ("conv", "upsample", "grid_sampler")
_LEAST_EFFECT = 1e-3


def can_follow_a_bad_value(expected: Expected) -> bool:
    """Tells whether `BadValueOracle` can judge a call of which this is expected when clean."""
    ops = expected.aten.difference(_PLAIN_LINEAR_ALGEBRA)
    is_fixed = not (expected.has_dynamic_shape or expected.canonical or expected.draws)
    return is_fixed and not any(name.startswith(_FACTORIZATIONS) for name in ops)


@dataclass(frozen=True, kw_only=True)
class BadValueOracle(ReferenceOracle):
    """Expects what the call gives with a finite number in the bad value's place, where it can."""

    tensor: str  # The input that holds the bad value.
    stand_in: float

    def expect(self, program: Program, arithmetic: Arithmetic = USUAL) -> Expected:
        if self.tensor not in program.inputs or program.values[self.tensor].isfinite().all():
            return super().expect(program, arithmetic)
        clean = self._with(program, self.stand_in)
        expected = super().expect(clean, arithmetic)
        if expected.why_unjudged:
            return expected
        usual = results_on_the_cpu(self, clean, expected.written)
        read = [name for name in program.inputs if name not in expected.written]
        after = results_on_the_cpu(self, program, (*expected.written, *read))
        corrupted = after[: len(after) - len(read)]
        if not all(
            map(same_values, after[len(corrupted) :], map(program.values.__getitem__, read))
        ):
            # Batch norm with a momentum of 0 leaves its statistics alone only for finite values.
            raise InvalidCall("the bad value makes it write to another argument")
        if [each.shape for each in usual] != [each.shape for each in corrupted]:
            raise InvalidCall("a shape depends on the bad value")
        rows = self._rows(program, clean, expected)
        may = [row | (new != old) for row, new, old in zip(rows, corrupted, usual, strict=True)]
        reached = self._dependents(program, usual, expected)
        must = [each & ~new.isfinite() for each, new in zip(reached, corrupted, strict=True)]
        return _spread(expected, may, must)

    def _with(self, program: Program, number: float) -> Program:
        values = program.values[self.tensor]
        return program.with_values({self.tensor: values.masked_fill(~values.isfinite(), number)})

    def _rows(self, program: Program, clean: Program, expected: Expected) -> list[torch.Tensor]:
        """Masks the elements of each result that no independent dimension parts from the value."""
        masks = [torch.ones(part.shape, dtype=torch.bool) for part in expected.parts]
        places = (~program.values[self.tensor].isfinite()).nonzero()
        is_of_images = any(word in name for name in expected.aten for word in _OF_IMAGES)
        for dim in range(min(places.shape[1], 1) if is_of_images else places.shape[1]):
            found = independent_dimension(self, clean, (self.tensor, dim), expected)
            for mask, along in zip(masks, found.results, strict=True) if found else ():
                if along is not None:
                    rows = torch.zeros(mask.shape[along], dtype=torch.bool)
                    mask.movedim(along, -1).logical_and_(rows.index_fill(0, places[:, dim], True))
        return masks

    def _dependents(
        self, program: Program, usual: list[torch.Tensor], expected: Expected
    ) -> list[torch.Tensor]:
        """Masks the elements that plainly change with a finite number in the bad value's place."""
        masks = [torch.zeros(each.shape, dtype=torch.bool) for each in usual]
        if forward_of(program):  # A gradient is linear in the incoming one.
            other = self.stand_in + 4
        elif self._is_settled(program, expected):
            other = self.stand_in / 2 + 0.2  # It stays within most domains.
        else:
            return masks
        with suppress(InvalidCall):
            results = results_on_the_cpu(self, self._with(program, other), expected.written)
            for mask, new, old in zip(masks, results, usual, strict=True):
                if old.is_floating_point() and new.shape == old.shape:
                    noise = 2 * torch.finfo(old.dtype).eps * old.double().abs()
                    mask |= (new.double() - old.double()).abs() > noise + _LEAST_EFFECT
        return masks

    def _is_settled(self, program: Program, expected: Expected) -> bool:
        """A formula may have a limit at infinity. A series or a place may be anything for NaN."""
        is_a_series = any(
            name.startswith("special_") or spec_of(name).accuracy in (SERIES, COUNTS)
            for name in expected.aten
        )
        is_a_grid = self.tensor != next(iter(program.inputs)) and any(
            "grid_sampler" in name for name in expected.aten
        )
        return not (is_a_series or is_a_grid or program.values[self.tensor].isinf().any())


def _spread(expected: Expected, may: list[torch.Tensor], must: list[torch.Tensor]) -> Expected:
    parts = tuple(
        _not_finite(part.with_free(_flat(free & ~needed, part)), _flat(needed, part))
        for part, free, needed in zip(expected.parts, may, must, strict=True)
    )
    looser = expected.looser
    expected = replace(expected, parts=parts)
    if not expected.why_unjudged and all(part.free.all() for part in parts):
        reason = "PyTorch does not settle how far a NaN or an infinity spreads in this call"
        return replace(expected, looser=None, why_unjudged=reason, gap=Gap.HARMLESS)
    return replace(expected, looser=looser and cache(lambda: _spread(looser(), may, must)))


def _flat(mask: torch.Tensor, part: ExpectedTensor) -> Array:
    return mask.flatten().numpy().repeat(1 + part.dtype.is_complex)


def _not_finite(part: ExpectedTensor, mask: Array) -> ExpectedTensor:
    if not mask.any():
        return part
    low, high = (np.where(mask, np.nan, end) for end in (part.values.low, part.values.high))
    positions = np.flatnonzero(mask)
    ends = (np.full(positions.size, end) for end in (np.inf, -np.inf))
    infinite = (Ranges(positions, each, each) for each in ends)
    return part.with_values(replace(part.values, low=low, high=high).with_others(*infinite))
