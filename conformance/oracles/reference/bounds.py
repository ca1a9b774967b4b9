"""Turns the CPU's result, and the float64 replays around it, into bounds."""

import numpy as np
import torch

from conformance.dtypes import Array, is_inexact, numbers, part_of
from conformance.oracles.expected import Bounds, ExpectedTensor
from conformance.oracles.reference.replay import drift, relative_error, working_dtype
from conformance.oracles.reference.tape import Tape
from conformance.oracles.rounding import format_of, roundings

# Each replay draws its errors evenly from their range, so a typical one has half of the largest
# that is allowed, and several in one formula partly cancel. A device's own may all be at the limit.
_SAFETY = 3


def anything(tensor: torch.Tensor) -> ExpectedTensor:
    """Any values, in this dtype and shape."""
    size, inexact = tensor.numel() * (1 + tensor.is_complex()), is_inexact(tensor.dtype)
    most = np.inf if inexact else 2**63 - 1
    bounds = Bounds(np.full(size, -most - 1), np.full(size, most), np.full(size, inexact))
    return ExpectedTensor(tensor.dtype, tuple(tensor.shape), bounds)


def exactly(tensor: torch.Tensor, tape: Tape) -> ExpectedTensor:
    values = numbers(tensor)
    low, high = _with_zeros(values, values, tape) if is_inexact(tensor.dtype) else (values, values)
    return ExpectedTensor(tensor.dtype, tuple(tensor.shape), Bounds(low, high))


def _with_zeros(low: Array, high: Array, tape: Tape) -> tuple[Array, Array]:
    if all(step.accuracy.keeps_sign_of_zero for step in tape.steps):
        return low, high
    return np.where(low == 0, -0.0, low), high + 0.0


class ReplayEnvelope:
    """Of one result: its float64 values, and how far the perturbed replays have strayed."""

    def __init__(self, native: torch.Tensor, center: Array) -> None:
        self._native, self._center = native, center
        self._least = self._most = center
        self._is_unsettled = np.zeros(center.shape, bool)
        self._is_unmeasured = np.isfinite(center)  # No replay has given a number there.

    def add(self, values: Array) -> None:
        self._is_unmeasured &= np.isnan(values)
        if values.dtype.kind == "f":
            # The sign of an overflow may turn on a rounding, as that of a huge odd power does.
            self._is_unsettled |= np.isinf(values) & (values == -self._center)
            # A replay that overflowed says nothing of the size of errors.
            values = np.where(np.isfinite(values), values, self._center)
        self._least, self._most = np.minimum(self._least, values), np.maximum(self._most, values)

    def add_float32_kernel(self, values: Array) -> None:
        """Where that kernel makes NaN of an infinity, or the reverse, PyTorch settles nothing."""
        self._is_unsettled |= ~np.isfinite(self._center) & (
            np.isnan(values) != np.isnan(self._center)
        )

    def expected(self, tape: Tape) -> ExpectedTensor:
        dtype, native = self._native.dtype, numbers(self._native)
        if is_inexact(dtype):
            with np.errstate(all="ignore"):
                bounds = self._float_bounds(native, part_of(dtype), tape)
        else:  # An index or a count, of values that were rounded.
            bounds = Bounds(np.minimum(self._least, native), np.maximum(self._most, native))
        return ExpectedTensor(dtype, tuple(self._native.shape), bounds)

    def is_lost(self, tape: Tape) -> bool:
        """Whether the replays stray by more than the result, and the CPU further still."""
        if not (is_inexact(self._native.dtype) and tape.is_normwise):
            return False
        strayed, sizes = self._by_element(self._most - self._least), self._by_element(self._center)
        has_strayed = strayed.max(initial=0) > max(np.abs(sizes).max(initial=0), 1)
        return bool(has_strayed and self.expected(tape).values.misses(numbers(self._native)).any())

    def has_no_measure(self, tape: Tape) -> bool:
        """Whether the CPU misses a bound that no replay has had a part in."""
        if not self._is_unmeasured.any():
            return False
        return bool(
            (self._is_unmeasured & self.expected(tape).values.misses(numbers(self._native))).any()
        )

    def _float_bounds(self, native: Array, dtype: torch.dtype, tape: Tape) -> Bounds:
        center, steps = self._center, tape.rounding_steps
        is_finite = np.isfinite(center)
        strayed = self._by_element(np.maximum(center - self._least, self._most - center))
        if tape.is_normwise:
            strayed = np.maximum(strayed, _root_mean_square(strayed))
        margin = max(
            relative_error(step.accuracy, dtype, step.terms) + drift(step, dtype) for step in steps
        )
        margin *= 2 if dtype == torch.float64 else 1  # The replay errs as much as the device.
        error = margin * self._by_element(np.abs(center)) + _SAFETY * strayed
        if not all(step.accuracy.is_nearest for step in steps):
            stored = format_of(dtype)
            error += format_of(working_dtype(dtype)).smallest_normal
            error += stored.smallest_normal * stored.roundoff * 2
        is_widened = is_finite & (error > 0)
        low = np.minimum(*roundings(np.where(is_widened, center - error, center), dtype))
        high = np.maximum(*roundings(np.where(is_widened, center + error, center), dtype))
        low, high = _with_zeros(low, high, tape)
        is_special = ~(is_finite & np.isfinite(native))
        if tape.is_normwise or self._native.is_complex():
            is_free = self._by_element(is_special.astype(np.float64)) > 0
        else:  # Nothing is settled where the CPU overflows on the way, or differs on NaN.
            is_free = self._is_unsettled | (is_special & Bounds(low, high).misses(native))
            if tape.feeds_infinity_to_a_formula:  # Its NaN is an accident, as in gelu(-inf).
                is_free |= np.isnan(center)
        return Bounds(np.where(is_free, -np.inf, low), np.where(is_free, np.inf, high), is_free)

    def _by_element(self, sizes: Array) -> Array:
        """Both parts of a complex number may err by as much as the larger."""
        sizes = np.where(np.isfinite(sizes), sizes, 0.0)
        return sizes.reshape(-1, 2).max(axis=1).repeat(2) if self._native.is_complex() else sizes


def _root_mean_square(sizes: Array) -> float:
    largest = float(sizes.max(initial=0))
    return largest and largest * float(np.sqrt(np.mean((sizes / largest) ** 2)))
