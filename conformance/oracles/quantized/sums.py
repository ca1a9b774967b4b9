"""Bounds a matrix product in closed form, given its decoded factors and its accumulator.

`docs/low-precision.md` derives each bound.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch

from conformance.oracles.expected import Bounds, Exact, ExpectedTensor, TypicalBounds
from conformance.oracles.quantized.answers import Answer, stored_as
from conformance.oracles.quantized.factors import Factor, Rows, decoded
from conformance.oracles.reference.bounds import most_outside
from conformance.torchapi.dtypes import Array, format_of, is_inexact

FLOAT8_STEP = 2.0**-13  # Hopper and Ada cut each term off 13 bits below the largest one.
FLOAT32_STEP = 2.0**-23  # Matrix units cut off there too, where other adders round.
_SCALING = 2.0**-21  # Up to eight roundings to float32, as scales are combined and applied.
_MOST_SPLITS = 16  # Of the inner dimension, whose partial sums may be stored in 16 bits.
_HOEFFDING = 4  # Independent errors exceed so many spreads less than once in 10^13 times.
_CONVINCING = 1 / 32  # Of an element's size. A larger error shows nothing, even if it is allowed.
_FEWEST_DISTINCT = 42  # With fewer, no count of errors could reach the limit that chance sets.
_MOST_SAMPLED = 4096
_SIDE, _LEAST_SIDE, _SUSPECTS = 64, 8, 2  # Rows and columns that stand for a large product.
_TILE = 2**21  # Elements of a factor that are decoded at a time.


class Accumulator(NamedTuple):
    """Says how much a correct kernel may lose. Each loss is relative."""

    step: float  # Of the running sum, at each addition.
    partial: float = 0  # Of a partial sum, when that is stored in 16 bits.
    operand: float = 0  # Of a term, when a factor is rounded before it is multiplied.


class Group(NamedTuple):
    """Holds one product of two matrices."""

    left: Factor
    right: Factor
    place: Any = ...  # The index of its part of the result.


class _Errors(NamedTuple):
    """Holds exact sums, and how far from each a correct kernel may come."""

    exact: Array
    worst: Array  # Whatever the terms and their order.
    spread: Array  # Of the errors that fall either way.
    below: Array  # These two are the errors that all terms may share.
    above: Array
    size: Array  # What the sum would be if its terms did not cancel by chance.


@dataclass(frozen=True)
class Sums(Answer):
    """Holds the result of a product. What no group covers may hold anything."""

    groups: list[Group]
    accumulator: Accumulator
    bias: torch.Tensor | None = None
    result_scale: torch.Tensor | None = None
    divides: bool = False  # By the result's scale, as the CPU does. CUDA multiplies.

    def other_reading(self) -> "Sums | None":
        return None if self.result_scale is None else replace(self, divides=not self.divides)

    def whole(self) -> ExpectedTensor:
        positions, errors = self._errors(
            (group, rows, columns)
            for group in self.groups
            for rows, columns in product(_slices(group.left), _slices(group.right))
        )
        in_order = np.zeros((len(errors), math.prod(self.shape)))
        in_order[:, positions] = errors
        is_unwritten = np.ones(in_order.shape[1], bool)
        is_unwritten[positions] = False
        expected = self._bounded(np.arange(in_order.shape[1]), _Errors(*in_order), self.shape)
        return expected.with_free(is_unwritten)

    def focus(self, actual: torch.Tensor) -> tuple[Array, ExpectedTensor]:
        generator = np.random.default_rng(0)
        side = max(_LEAST_SIDE, _SIDE // math.isqrt(max(len(self.groups), 1)))
        chosen: list[tuple[Group, Rows, Rows]] = []
        for group in self.groups:
            height, width = group.left.rows, group.right.rows
            if height and width:
                rows, columns = self._suspects(group, actual[group.place])
                # One row alone needs more columns, for enough errors to be counted.
                most = max(_TILE // max(group.left.inner, 1), side)
                for kept, count, across in (rows, height, width), (columns, width, height):
                    kept += list(
                        generator.permutation(count)[:most][: max(side, side**2 // across)]
                    )
                chosen.append((group, np.unique(rows), np.unique(columns)))
        positions, errors = self._errors(chosen)
        return positions, self._bounded(positions, _Errors(*errors), positions.shape)

    def estimate(self, actual: torch.Tensor) -> torch.Tensor:
        estimate = actual.to(torch.float64, copy=True)
        for group in self.groups:
            for rows, columns, values in self._tiles(group):
                estimate[group.place][rows, columns] = torch.from_numpy(values)
        return estimate

    def _tiles(self, group: Group) -> Iterator[tuple[slice, slice, Array]]:
        """Works the product out quickly, a part at a time. Only integers need float64 for that."""
        quick: Any = np.float32 if is_inexact(self.dtype) else np.float64
        for columns in _slices(group.right):
            with np.errstate(all="ignore"):
                right = group.right.values(columns).astype(quick).T
            for rows in _slices(group.left):
                with np.errstate(all="ignore"):
                    sums = group.left.values(rows).astype(quick) @ right
                    values = (sums + self._bias(np.arange(group.right.rows)[columns])) * self._scale
                yield rows, columns, values

    @np.errstate(all="ignore")
    def _suspects(self, group: Group, actual: torch.Tensor) -> tuple[list[int], list[int]]:
        """Finds the rows and the columns of the elements that are furthest off, by two measures."""
        found: list[list[tuple[float, int, int]]] = [[], []]
        for rows, columns, right in self._tiles(group):
            values = decoded(actual[rows, columns])
            if is_inexact(self.dtype):
                form = format_of(self.dtype)
                values, right = (x.clip(-form.largest, form.largest) for x in (values, right))
            error = np.nan_to_num(np.abs(values - right), nan=np.inf)
            error[np.isnan(values) & np.isnan(right)] = 0
            size = np.nan_to_num(np.abs(right)) + np.finfo(np.float32).tiny
            typical = size.mean(1, keepdims=True) * size.mean(0) / size.mean()
            if is_inexact(self.dtype):
                error -= format_of(self.dtype).roundoff * size
            for worst, scores in zip(
                found, (error / typical, error / (size + typical / 8)), strict=True
            ):
                row, column = np.unravel_index(scores.argmax(), scores.shape)
                worst.append((scores[row, column], rows.start + row, columns.start + column))
        suspects = [each for worst in found for each in sorted(worst)[-_SUSPECTS:]]
        return [row for _, row, _ in suspects], [column for _, _, column in suspects]

    def _errors(self, chosen: Iterable[tuple[Group, Rows, Rows]]) -> tuple[Array, Array]:
        """Gives the flat positions of some elements, and a row for each field of `_Errors`."""
        positions, errors = [np.zeros(0, np.int64)], [np.zeros((len(_Errors._fields), 0))]
        blank = torch.empty(self.shape, device="meta")
        for group, rows, columns in chosen:
            part = blank[group.place]
            down = np.arange(group.left.rows)[rows, None] * part.stride(0)
            across = np.arange(group.right.rows)[columns] + int(part.storage_offset())
            positions.append((down + across).ravel())
            found = _errors_of(group, rows, columns, self.accumulator)
            errors.append(np.stack([each.ravel() for each in found]))
        return np.concatenate(positions), np.concatenate(errors, axis=1)

    @np.errstate(all="ignore")
    def _bounded(self, positions: Array, errors: _Errors, shape: tuple[int, ...]) -> ExpectedTensor:
        exact, worst = errors.exact, errors.worst
        if not is_inexact(self.dtype):
            whole = exact.astype(np.int64).astype(np.int32)
            return ExpectedTensor(self.dtype, shape, Bounds(whole, whole)).with_free(whole != exact)
        bias = self._bias(positions % max(self.shape[-1], 1))

        def within(below: Array, above: Array, at: Rows = slice(None)) -> Bounds:
            below, above = np.minimum(below, worst)[at], np.minimum(above, worst)[at]
            return self._finished(exact[at] - below, exact[at] + above, bias[at])

        def within_spreads(count: float, at: Rows = slice(None)) -> Bounds:
            margin = count * errors.spread
            return within(errors.below + margin, errors.above + margin, at)

        # Equal terms err alike, so errors count as independent only if the sums are diverse.
        _, distinct = np.unique(exact, return_index=True)
        is_diverse = len(distinct) >= min(_FEWEST_DISTINCT, exact.size // 2 + 1)
        bounds = within_spreads(_HOEFFDING) if is_diverse else within(worst, worst)
        # The larger half shows a wrong factor best.
        clarity = np.abs(exact / errors.size)[distinct]
        count = min(max(len(distinct) // 2, _FEWEST_DISTINCT), _MOST_SAMPLED)
        sample = np.sort(distinct[np.argsort(-clarity)[:count]])
        sample = sample[np.isfinite(exact[sample]) & (exact[sample] != 0)]
        typical = []
        if len(sample) >= _FEWEST_DISTINCT:
            values, usual = (exact + bias)[sample] * self._scale, within_spreads(1 / 2, sample)
            limit = most_outside(len(sample))
            typical.append(TypicalBounds("too far off", sample, values, usual, limit))
        near = within(_CONVINCING * errors.size, _CONVINCING * errors.size)
        expected = ExpectedTensor(self.dtype, shape, bounds, typical=(*typical,), convincing=near)
        expected = replace(expected, exact=Exact((exact + bias) * self._scale, may_cancel=True))
        return expected.with_free(np.isinf(worst))

    def _finished(self, low: Array, high: Array, bias: Array) -> Bounds:
        """Follows a range of sums through the kernel's last steps, each of which may round."""
        narrow = torch.bfloat16 if self.dtype.itemsize == 1 else self.dtype
        if self.bias is not None:
            low, high = _perhaps_rounded(low, high, narrow)
            low, high = low + bias, high + bias
        if self.result_scale is not None:
            low, high = np.sort([low * self._scale, high * self._scale], axis=0)
            low, high = low * (1 - _SCALING * np.sign(low)), high * (1 + _SCALING * np.sign(high))
        if self.dtype.itemsize < 4:
            low, high = _perhaps_rounded(low, high, narrow)
        return stored_as(self.dtype, low, high)

    def _bias(self, columns: Array) -> Array:
        if self.bias is None:
            return np.zeros(len(columns))
        values: Array = decoded(self.bias.reshape(1, -1))[0, columns]
        return values

    @property
    def _scale(self) -> float:
        scale = np.float64(1 if self.result_scale is None else float(self.result_scale))
        return float(1 / scale if self.divides else scale)


def _slices(factor: Factor) -> list[slice]:
    """Cuts its rows into runs that are small enough to decode at once."""
    step = min(max(_TILE // max(factor.inner, 1), 1), math.isqrt(_TILE))
    return [slice(start, start + step) for start in range(0, factor.rows, step)]


def _perhaps_rounded(low: Array, high: Array, dtype: torch.dtype) -> tuple[Array, Array]:
    for form in format_of(torch.float32), format_of(dtype):
        low, high = np.minimum(low, form.round(low)), np.maximum(high, form.round(high))
    return low, high


@np.errstate(all="ignore")
def _errors_of(group: Group, rows: Rows, columns: Rows, accumulator: Accumulator) -> _Errors:
    left, right = group.left.values(rows), group.right.values(columns)
    left_sizes, right_sizes = group.left.sizes(rows), group.right.sizes(columns)
    count, (step, partial, operand) = left.shape[1], accumulator
    exact, span = _sum_and_span(left, right)
    total, norm = left_sizes @ right_sizes.T, np.sqrt(left_sizes**2 @ right_sizes.T**2)
    reach = (total + np.abs(exact)) / 2  # No sum of any of the terms is larger.

    grain = np.outer(_grain(left, left_sizes), _grain(right, right_sizes))
    single = format_of(torch.float32)
    is_exact = (reach * max(accumulator) <= grain) & (grain >= single.smallest_normal)
    operand += _SCALING
    underflow = count * single.smallest_normal
    worst = (2 * count * step + 2 * _MOST_SPLITS * partial) * reach + operand * total + underflow
    worst = np.where(reach > single.largest, np.inf, np.where(is_exact, 0, worst))

    running = np.minimum(span + norm, reach)
    shares = count * step**2 + _MOST_SPLITS / 2 * partial**2
    spread = np.sqrt(shares * running**2 + (2 * operand * norm) ** 2)
    # Cutting off makes each term smaller, so the sum leans away from the commoner sign.
    leanings = np.sign(left) @ np.sign(right).T, count * np.nan_to_num(exact / total)
    down, up = (step * np.maximum(*(s * each for each in leanings)).clip(0) for s in (1, -1))
    if step <= FLOAT32_STEP:  # Rounding to nearest may drift either way.
        down = up = np.maximum(down, up)
    shared = operand * np.abs(exact) + underflow
    below, above = (running * drift / (1 + drift) + shared for drift in (down, up))
    errors = worst, spread, below, above, np.abs(exact) + norm
    return _Errors(exact, *(np.where(np.isfinite(exact), each, 0) for each in errors))


def _sum_and_span(left: Array, right: Array) -> tuple[Array, Array]:
    """Also finds how far apart the running sums lie, which bounds those of any split."""
    exact, least, most = (np.zeros((len(left), len(right))) for _ in range(3))
    length = max(math.ceil(left.shape[1] / _MOST_SPLITS), 32)
    for start in range(0, left.shape[1], length):
        exact += left[:, start : start + length] @ right[:, start : start + length].T
        least, most = np.minimum(least, exact), np.maximum(most, exact)
    return exact, most - least


def _grain(values: Array, sizes: Array) -> Array:
    """Finds, for each row, the largest power of two that divides all of its numbers."""
    fraction, exponent = np.frexp(np.concatenate([values, sizes], axis=1))
    digits = (fraction * 2.0**53).astype(np.int64)
    lowest = np.ldexp((digits & -digits).astype(np.float64), exponent - 53)
    grain: Array = np.where(digits == 0, np.inf, lowest).min(axis=1, initial=np.inf)
    return grain
