"""Turns the CPU's result, and the float64 replays around it, into bounds."""

import numpy as np
import torch

from conformance.dtypes import Array, is_inexact, numbers, part_of
from conformance.oracles.expected import Bounds, ExpectedTensor, TypicalBounds
from conformance.oracles.reference.dependencies import Source
from conformance.oracles.reference.error_model import (
    SAFETY,
    drift,
    relative_error,
    shared_error,
    working_dtype,
)
from conformance.oracles.reference.tape import Tape
from conformance.oracles.reference.typical import ErrorSample
from conformance.oracles.rounding import format_of, roundings

# A result that is further off than this, beside a typical element, is not shown to be right by any
# bound. The usual bugs, such as a wrong divisor or a lost tile, move a result by more than 1%.
# In 16 bits, a few steps of rounding move it by a few percent, and a wrong result is off by half.
_CONVINCING = 0.01
_CONVINCING_IN_16_BITS = 0.25
# An exact result this far below its bound is the float64 replay's own error, and stands for zero.
# Replays err by 2^-29 of what float32 does, which leaves a factor of 500 for their conditioning.
_AS_GOOD_AS_ZERO = 2.0**-20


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
    keeps_sign = all(step.accuracy.keeps_sign_of_zero for step in tape.steps)
    if keeps_sign and not tape.arithmetic.is_rewritten:
        return low, high
    return np.where(low == 0, -0.0, low), high + 0.0


class ReplayEnvelope:
    """Of one result: its float64 values, and how far the perturbed replays have strayed."""

    def __init__(
        self, native: torch.Tensor, center: Array, sources: list[Source], tape: Tape
    ) -> None:
        self._native, self._center, self._sources, self._tape = native, center, sources, tape
        self._is_normwise = any(source.step.accuracy.is_normwise for source in sources)
        self._least = self._most = center
        self._is_unsettled = np.zeros(center.shape, bool)
        self._is_unmeasured = np.isfinite(center)  # No replay has given a number there.
        self._sample: ErrorSample | None = None

    def add(self, values: Array) -> None:
        self._is_unmeasured &= np.isnan(values)
        if values.dtype.kind == "f":
            # The sign of an overflow may turn on a rounding, as that of a huge odd power does.
            self._is_unsettled |= np.isinf(values) & (values == -self._center)
            # A replay that overflowed says nothing of the size of errors.
            values = np.where(np.isfinite(values), values, self._center)
        self._least, self._most = np.minimum(self._least, values), np.maximum(self._most, values)
        if self._native.is_floating_point():
            self._sample = self._sample or ErrorSample(self._center, format_of(self._native.dtype))
            self._sample.add(values)

    def add_float32_kernel(self, values: Array) -> None:
        """Where that kernel makes NaN of an infinity, or the reverse, PyTorch settles nothing."""
        self._is_unsettled |= ~np.isfinite(self._center) & (
            np.isnan(values) != np.isnan(self._center)
        )

    def expected(self, *, drifts: bool) -> ExpectedTensor:
        """Drift takes time to measure, and few devices have any, so a first bound leaves it out."""
        if not self._sources:
            return exactly(self._native, self._tape)
        dtype, native = self._native.dtype, numbers(self._native)
        if is_inexact(dtype):
            with np.errstate(all="ignore"):
                return self._expected_floats(native, part_of(dtype), drifts=drifts)
        # An index or a count, of values that were rounded.
        bounds = Bounds(np.minimum(self._least, native), np.maximum(self._most, native))
        return ExpectedTensor(dtype, tuple(self._native.shape), bounds)

    def is_lost(self, expected: ExpectedTensor) -> bool:
        """Whether the replays stray by more than the result, and the CPU further still."""
        if not (is_inexact(self._native.dtype) and self._is_normwise):
            return False
        strayed, sizes = self._by_element(self._most - self._least), self._by_element(self._center)
        has_strayed = strayed.max(initial=0) > max(np.abs(sizes).max(initial=0), 1)
        return bool(has_strayed and expected.values.misses(numbers(self._native)).any())

    def has_no_measure(self, expected: ExpectedTensor) -> bool:
        """Whether the CPU misses a bound that no replay has had a part in."""
        if not self._is_unmeasured.any():
            return False
        return bool((self._is_unmeasured & expected.values.misses(numbers(self._native))).any())

    def _expected_floats(
        self, native: Array, dtype: torch.dtype, *, drifts: bool
    ) -> ExpectedTensor:
        center, sources, stored = self._center, self._sources, format_of(dtype)
        strayed = self._by_element(np.maximum(center - self._least, self._most - center))
        if self._is_normwise:
            strayed = np.maximum(strayed, _root_mean_square(strayed))
        drifted = {source: drift(source, dtype) if drifts else 0.0 for source in sources}
        factor = 2 if dtype == torch.float64 else 1  # The replay errs as much as the device.
        margin = factor * max(
            relative_error(source.step.accuracy, dtype, source.terms) + drifted[source]
            for source in sources
        )
        sizes = self._by_element(np.abs(center))
        own_error = margin * sizes
        if not all(source.step.accuracy.is_nearest for source in sources):
            # A step on the way may underflow, and the result may be the next subnormal number.
            own_error += format_of(working_dtype(dtype)).smallest_normal
            own_error += stored.smallest_normal * stored.roundoff * 2
        error = own_error + SAFETY * strayed
        bounds = self._bounds(native, error, dtype, is_widest=drifts)
        assert bounds.or_nan is not None
        typical: tuple[TypicalBounds, ...] = ()
        if self._sample:
            shared = factor * max(shared_error(each, dtype) + drifted[each] for each in sources)
            rounded = own_error + stored.roundoff * sizes
            typical = self._sample.bounds(
                strayed, bounds.or_nan, rounded, max(shared, stored.roundoff)
            )
        # Before any replay, the bound is a share of each element, and seldom a large one.
        may_be_wide = self._least is not center or margin > _CONVINCING
        return ExpectedTensor(
            self._native.dtype,
            tuple(self._native.shape),
            bounds,
            typical=typical,
            convincing=self._convincing(error, sizes, bounds.or_nan) if may_be_wide else None,
        )

    def _bounds(
        self, native: Array, error: Array, dtype: torch.dtype, *, is_widest: bool
    ) -> Bounds:
        center = self._center
        is_finite = np.isfinite(center)
        is_widened = is_finite & (error > 0)
        low = np.minimum(*roundings(np.where(is_widened, center - error, center), dtype))
        high = np.maximum(*roundings(np.where(is_widened, center + error, center), dtype))
        low, high = _with_zeros(low, high, self._tape)
        is_special = ~(is_finite & np.isfinite(native))
        if self._is_normwise or self._native.is_complex():
            is_free = self._by_element(is_special.astype(np.float64)) > 0
        else:  # Nothing is settled where the CPU overflows on the way, or differs on NaN.
            missed = Bounds(low, high).misses(native)
            # The CPU often misses a tighter bound by rounding alone, which must free nothing.
            if not (is_widest and missed.any() and self._tape.overflows_on_the_way):
                missed &= is_special
            is_free = self._is_unsettled | missed
            if self._tape.feeds_infinity_to_a_formula:  # Its NaN is an accident, as in gelu(-inf).
                is_free |= np.isnan(center)
        return Bounds(np.where(is_free, -np.inf, low), np.where(is_free, np.inf, high), is_free)

    def _convincing(self, error: Array, sizes: Array, is_free: Array) -> Bounds | None:
        """None if no element's bound is too wide."""
        stored = format_of(self._native.dtype)
        # A wider result may come of 16-bit steps.
        is_narrow = any(source.step.dtype.itemsize <= 2 for source in self._sources)
        share = _CONVINCING_IN_16_BITS if is_narrow else _CONVINCING
        limit = share * np.maximum(sizes, _root_mean_square(sizes)) + stored.smallest_normal
        is_wide = (error > limit) & (sizes > _AS_GOOD_AS_ZERO * error) & ~is_free
        is_wide &= sizes < stored.largest / 2  # Past that, infinity is a near miss.
        if not is_wide.any():
            return None
        limit = np.where(is_wide, limit, np.inf)
        return Bounds(self._center - limit, self._center + limit)

    def _by_element(self, sizes: Array) -> Array:
        """Both parts of a complex number may err by as much as the larger."""
        sizes = np.where(np.isfinite(sizes), sizes, 0.0)
        return sizes.reshape(-1, 2).max(axis=1).repeat(2) if self._native.is_complex() else sizes


def _root_mean_square(sizes: Array) -> float:
    largest = float(sizes.max(initial=0))
    return largest and largest * float(np.sqrt(np.mean((sizes / largest) ** 2)))
