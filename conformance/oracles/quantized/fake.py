"""Judges fake quantization, which rounds floats to a grid of integers and scales them back.

A kernel may divide by the scale or multiply by its inverse, and add the zero point before or after
it rounds. So a value that is nearly halfway may go to either neighbour, and no other may.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch

from conformance.errors import Unjudgeable
from conformance.oracles.expected import Bounds
from conformance.oracles.quantized.answers import Answer, Backend, Elementwise, require, stored_as
from conformance.torchapi.dtypes import FLOAT_DTYPES, Array, format_of, numbers

_FEW_ROUNDINGS = 2.0**-22  # Four in float32, in which PyTorch keeps a scale even for float64.
_SMALLEST_SCALE = 6.1e-5  # The CPU's observer raises a smaller one to this, and CUDA's does not.
_STRETCH = 2**18  # Elements whose gradients are added up at a time.
_STATE = "running_min", "running_max", "scale", "zero_point"


@dataclass(frozen=True)
class _Grid:
    """Holds a tensor with the grid of each of its channels."""

    input: torch.Tensor
    scales: Array
    zeros: tuple[Array, Array]  # The least and the greatest zero point that is right.
    ends: tuple[int, int]
    run: int = 1  # How many elements in a row belong to one channel.
    slack: float = _FEW_ROUNDINGS  # How far off a scale may be, relatively.

    def channels(self, at: Array) -> Array:
        channels: Array = at // self.run % len(self.scales)
        return channels

    def readings(self, at: Array) -> list[tuple[Array, Array, Array]]:
        """Lists the right ways to quantize these elements, each before it is clamped.

        A way holds the elements in units of their scale, their zero points, and their levels.
        """
        channel = self.channels(at)
        scale = self.scales[channel]
        steps, found = _elements(self.input, at) / scale, []
        for zero in (each[channel] for each in self.zeros):
            level = steps + zero
            doubt = np.nan_to_num(self.slack * (np.abs(steps) + np.abs(zero)), posinf=0)
            # Here nothing rounds on the way, and every formula takes a tie to the even level.
            is_exact = (np.frexp(scale)[0] == 0.5) & (zero % 2 == 0) & (steps % 0.5 == 0)
            is_exact &= self.slack == _FEW_ROUNDINGS
            for near in np.ceil(level - doubt - 0.5), np.floor(level + doubt + 0.5):
                found.append((steps, zero, np.where(is_exact, np.rint(level), near)))
        return found

    @np.errstate(all="ignore")
    def values(self, at: Array) -> Bounds:
        scale = self.scales[self.channels(at)]
        found = [(level.clip(*self.ends) - zero) * scale for _, zero, level in self.readings(at)]
        low, high = np.min(found, axis=0), np.max(found, axis=0)
        is_nan = np.isnan(low)  # No integer stands for NaN, so PyTorch does not settle it.
        low = np.where(is_nan, -np.inf, low - self.slack * np.abs(low))
        high = np.where(is_nan, np.inf, high + self.slack * np.abs(high))
        return stored_as(self.input.dtype, low, high)

    @np.errstate(all="ignore")
    def mask(self, at: Array) -> Bounds:
        levels = np.array([level for _, _, level in self.readings(at)])
        is_inside = levels.clip(*self.ends) == levels
        may_be_inside = is_inside.any(axis=0) | np.isnan(levels[0])
        return Bounds(is_inside.all(axis=0).astype(np.uint8), may_be_inside.astype(np.uint8))

    @np.errstate(all="ignore")
    def passed_on(self, upstream: torch.Tensor, at: Array) -> Bounds:
        mask, gradient = self.mask(at), _elements(upstream, at)
        low, high = np.sort([gradient * mask.low, gradient * mask.high], axis=0)
        slack = _FEW_ROUNDINGS * np.nan_to_num(np.abs(gradient), posinf=0)
        slack *= mask.high * (self.input.dtype == torch.float64)
        return stored_as(self.input.dtype, low - slack, high + slack)


def _elements(tensor: torch.Tensor, at: Array) -> Array:
    """`at` is a stretch of flat positions."""
    return numbers(tensor.reshape(-1)[int(at[0]) : int(at[-1]) + 1]) if at.size else np.zeros(0)


def _vector(value: Any) -> Array:
    return np.array(numbers(value) if torch.is_tensor(value) else [value], np.float64)


def _grid(given: Mapping[str, Any], *, is_backward: bool = False) -> _Grid:
    input, ends = given["self"], (given["quant_min"], given["quant_max"])
    require(input.dtype in FLOAT_DTYPES, "the input must be a float")
    require(ends[0] <= ends[1], "`quant_min` is above `quant_max`")
    scales, zeros, run = _vector(given["scale"]), _vector(given["zero_point"]), 1
    if (axis := given.get("axis")) is None:
        require(scales.size == zeros.size == 1, "a tensor has one scale and one zero point")
    else:
        require(0 <= axis < input.ndim, "there is no such axis")
        require(scales.size == zeros.size == input.shape[axis], "each channel needs one scale")
        run = max(math.prod(input.shape[axis + 1 :]), 1)
    require(((scales > 2.0**-126) & (scales < 2.0**126)).all(), "each scale must be positive")
    least = most = zeros
    if "grad_factor" in given:  # A zero point that is learnt is rounded and clamped first.
        least = most = np.rint(zeros).clip(*ends)
        if is_backward and axis is None:  # There PyTorch adds a half, and cuts the fraction off.
            least, most = np.sort([least, np.trunc(zeros + 0.5).clip(*ends)], axis=0)
    require(((least >= ends[0]) & (most <= ends[1])).all(), "a zero point is out of range")
    return _Grid(input.contiguous(), scales, (least, most), ends, run)


def _results(grid: _Grid) -> list[Answer]:
    shape = tuple(grid.input.shape)
    return [
        Elementwise(grid.input.dtype, shape, grid.values),
        Elementwise(torch.bool, shape, grid.mask),
    ]


def _unchanged(tensor: torch.Tensor, written: str = "") -> Answer:
    values = numbers(tensor)
    return _between(tensor.dtype, tuple(tensor.shape), Bounds(values, values), written)


def _between(dtype: torch.dtype, shape: tuple[int, ...], ends: Bounds, written: str = "") -> Answer:
    def at(positions: Array) -> Bounds:
        or_nan = None if ends.or_nan is None else ends.or_nan[positions]
        return Bounds(ends.low[positions], ends.high[positions], or_nan)

    return Elementwise(dtype, shape, at, written=written)


def _switched_off(input: torch.Tensor) -> list[Answer]:
    return [_unchanged(input), _unchanged(torch.ones(input.shape, dtype=torch.bool))]


def with_mask(given: Mapping[str, Any], backend: Backend) -> list[Answer]:
    if "fake_quant_enabled" in given and not given["fake_quant_enabled"].any():
        return _switched_off(given["self"])
    return _results(_grid(given))


def without_mask(given: Mapping[str, Any], backend: Backend) -> list[Answer]:
    return with_mask(given, backend)[:1]


def gradients(
    given: Mapping[str, Any], upstream: torch.Tensor, backend: Backend
) -> dict[str, Answer]:
    """The gradient passes straight through, but for the elements that were clamped."""
    require(upstream.numel() == given["self"].numel(), "the gradient has another size")
    grid, upstream = _grid(given, is_backward=True), upstream.contiguous()
    found = {"self": _passed_on(grid, upstream)}
    if "grad_factor" in given:
        sums = _learnt(grid, upstream, given["grad_factor"])
        for name, (low, high) in zip(("scale", "zero_point"), sums, strict=True):
            like = given[name]
            found[name] = _between(like.dtype, tuple(like.shape), stored_as(like.dtype, low, high))
    return found


def _passed_on(grid: _Grid, upstream: torch.Tensor) -> Answer:
    return Elementwise(grid.input.dtype, tuple(grid.input.shape), partial(grid.passed_on, upstream))


def backward(given: Mapping[str, Any], backend: Backend) -> list[Answer]:
    if {given[name].dtype for name in ("self", "scale", "zero_point")} != {torch.float32}:
        raise Unjudgeable("PyTorch does not settle the dtypes of these gradients but in float32")
    return list(gradients(given, given["grad"], backend).values())


@np.errstate(all="ignore")
def _learnt(grid: _Grid, upstream: torch.Tensor, factor: float) -> Array:
    """Gives the least and the greatest gradient of each scale, and then of each zero point."""
    count, channels = grid.input.numel(), len(grid.scales)
    sums = np.zeros((2, 2, channels))
    adding = (16 + math.sqrt(count / max(channels, 1))) * 2 * format_of(torch.float32).roundoff
    for start in range(0, count, _STRETCH):
        at = np.arange(start, min(start + _STRETCH, count))
        weight, channel = _elements(upstream, at) * factor, grid.channels(at)
        terms, margins = [], (0, 1)  # The CPU counts the last level as clamped, and CUDA does not.
        for (steps, zero, level), margin in product(grid.readings(at), margins):
            is_inside = (level >= grid.ends[0] + margin) & (level <= grid.ends[1] - margin)
            kept = level.clip(*grid.ends) - zero
            of_zero = np.where(is_inside, 0, -grid.scales[channel])
            terms.append([weight * np.where(is_inside, kept - steps, kept), weight * of_zero])
        # The difference of two nearly equal numbers has the error of either.
        cancelled = np.array([grid.slack * np.abs(weight) * (np.abs(kept) + 1), np.zeros(at.size)])
        error = adding * np.abs(terms).max(axis=0) + cancelled
        for end, values in enumerate([np.min(terms, 0) - error, np.max(terms, 0) + error]):
            sums[:, end] += [np.bincount(channel, each, channels) for each in values]
    return np.where(np.isnan(sums), np.array([[-np.inf], [np.inf]]), sums)


def _observed(given: Mapping[str, Any]) -> tuple[_Grid | None, list[Answer]]:
    """Gives the grid that an observer chooses, if it is to quantize, and its new state."""
    input, axis = given["self"], given["ch_axis"] if given["per_row_fake_quant"] else None
    if {input.dtype, given["running_min"].dtype} != {torch.float32} or axis not in (None, 0):
        raise Unjudgeable("backends agree on an observer only in float32, and along axis 0")
    require(input.numel() and (axis is None or input.ndim > 1), "there is nothing to observe")
    rows = numbers(input).reshape(1 if axis is None else len(input), -1)
    state = {name: given[name] for name in _STATE}
    if is_fresh := axis is not None and not given["running_min"].numel():
        starts = math.inf, -math.inf, 1.0, 0
        state = {n: state[n].new_full((len(rows),), x) for n, x in zip(_STATE, starts, strict=True)}
    require(all(each.numel() == len(rows) for each in state.values()), "the state does not fit")
    answers = {name: _unchanged(each, name) for name, each in state.items()}

    def update(name: str, bounds: Bounds) -> None:
        answers[name] = _between(state[name].dtype, tuple(state[name].shape), bounds, name)

    extremes, error = [], np.zeros(len(rows))
    for name, seen in ("running_min", rows.min(axis=1)), ("running_max", rows.max(axis=1)):
        new = old = numbers(state[name])
        if given["observer_on"].any():
            old = np.where(np.isinf(old), seen, old)
            new = old + given["averaging_const"] * (seen - old)
            doubt = _FEW_ROUNDINGS * (np.abs(old) + np.abs(new - old))
            update(name, stored_as(torch.float32, new - doubt, new + doubt))
            error += doubt
        extremes.append(new)
    if not given["fake_quant_on"].any():
        if is_fresh:
            raise Unjudgeable("the scales of a fresh observer are uninitialised until it quantizes")
        return None, list(answers.values())
    grid = _chosen_grid(given, extremes[0], extremes[1], error)
    scales = grid.scales * (1 - grid.slack), grid.scales * (1 + grid.slack)
    update("scale", stored_as(torch.float32, *scales))
    update("zero_point", Bounds(grid.zeros[0].astype(np.int32), grid.zeros[1].astype(np.int32)))
    return replace(grid, run=rows.shape[1]), list(answers.values())


def _chosen_grid(given: Mapping[str, Any], least: Array, most: Array, error: Array) -> _Grid:
    """The grid spans the observed range and zero. `error` is that of the range's ends."""
    first, last = ends = given["quant_min"], given["quant_max"]
    require(last - first > 1 and (least <= most).all(), "the range is empty")
    is_symmetric = given["symmetric_quant"] & (least < 0) & (most > 0)
    half = (last - first) // 2
    scales = np.where(
        is_symmetric,
        np.maximum(-least / (half + 1), most / half) * (2 * half + 1),
        most.clip(min=0) - least.clip(max=0),
    ) / (last - first)
    if not (np.isfinite(scales) & (scales > _SMALLEST_SCALE)).all():
        raise Unjudgeable("backends choose different scales for a range that is tiny or infinite")
    slack = 2 * _FEW_ROUNDINGS + float((2 * error / (scales * (last - first))).max())
    zero, doubt = first - least.clip(max=0) / scales, 2 * slack * (last - first)
    low, high = (
        np.where(is_symmetric, np.rint((first + last) / 2), near).clip(*ends)
        for near in (np.ceil(zero - doubt - 0.5), np.floor(zero + doubt + 0.5))
    )
    return _Grid(given["self"].contiguous(), scales, (low, high), ends, slack=slack)


def observer_with_mask(given: Mapping[str, Any], backend: Backend) -> list[Answer]:
    grid, state = _observed(given)
    return [*(_results(grid) if grid else _switched_off(given["self"])), *state]


def observer(given: Mapping[str, Any], backend: Backend) -> list[Answer]:
    values, _, *state = observer_with_mask(given, backend)
    return [values, *state]


def observer_gradients(
    given: Mapping[str, Any], upstream: torch.Tensor, backend: Backend
) -> dict[str, Answer]:
    grid, _ = _observed(given)
    return {"self": _passed_on(grid, upstream.contiguous()) if grid else _unchanged(upstream)}
