"""Turns the CPU's result, and the float64 replays around it, into bounds."""

import math
from functools import cached_property

import numpy as np
import torch

from conformance.ops.spec import Cancellation
from conformance.oracles.expected import Bounds, Exact, ExpectedTensor, Ranges, TypicalBounds
from conformance.oracles.reference.error_model import (
    SAFETY,
    drift,
    relative_error,
    shared_error,
    working_dtype,
)
from conformance.oracles.reference.tape import Source, Tape
from conformance.torchapi.dtypes import (
    Array,
    Format,
    format_of,
    is_inexact,
    numbers,
    part_of,
    roundings,
)

# A result that is further off than this, beside a typical element, is not shown to be right by any
# bound. The usual bugs, such as a wrong divisor or a lost tile, move a result by more than 1%.
# In 16 bits, a few steps of rounding move it by a few percent, and a wrong result is off by half.
_CONVINCING = 0.01
_CONVINCING_IN_16_BITS = 0.25
# An exact result this far below its bound is the float64 replay's own error, and stands for zero.
# Replays err by 2^-29 of what float32 does, which leaves a factor of 500 for their conditioning.
_AS_GOOD_AS_ZERO = 2.0**-20
# Two replays with other stand-ins for NaN and infinity agree if they are this near, beside 1.
_SAME_LIMIT = 1e-9
# Past these, float64 itself may overflow on the way: in an exponential, and in a square.
_LARGEST_COMPLEX_OPERAND, _LARGEST_REAL_OPERAND = 700.0, 1e150
# PyTorch's notes on numerical accuracy promise nothing of these ops for values that are not finite.
LINEAR_ALGEBRA = ("linalg", "_linalg", "cholesky", "_cholesky", "triangular_solve", "ormqr")
_NORMS = (Cancellation.MEAN, Cancellation.MEAN_GRADIENT)
# The chance that one count blames a correct device. A run makes under a million such counts.
_FALSE_ALARM = 1e-9
# A replay disturbs each operand and result by a whole ulp, which is twice what a rounding does.
# So the furthest of 18 is four of a device's standard deviations out, and this makes eight.
_BIAS_SAFETY = 2
# An element that rounding moves by more than this share of itself is as good as zero. It is too
# large half of the time, which leaves no room for errors that are not quite independent.
_MOST_NOISE = 0.25
_MOST_COUNTED = 4096  # With this many, 55% outside is a failure. More would gain little.


def anything(tensor: torch.Tensor) -> ExpectedTensor:
    """Accepts any values, in this dtype and shape."""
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
    """Holds one result's float64 values, and how far the perturbed replays have strayed."""

    def __init__(
        self, native: torch.Tensor, center: Array, sources: list[Source], tape: Tape
    ) -> None:
        self._native, self._center, self._sources, self._tape = native, center, sources, tape
        self._is_normwise = any(source.step.accuracy.is_normwise for source in sources)
        self._least = self._most = center
        self._answers: list[tuple[Array, Array]] = []  # Other right values, after their positions.
        self._has_been_finite = np.zeros(center.shape, bool)  # In a perturbed replay.
        self._is_unmeasured = np.isfinite(center)  # No replay has given a number there.
        self.has_non_finite = not self._is_unmeasured.all()
        self._sample: ErrorSample | None = None
        self._uncancelled = 0.0  # The size of a typical element, if no terms were to cancel.

    @cached_property
    def _native_numbers(self) -> Array:
        return numbers(self._native)

    def add(self, values: Array) -> None:
        self._is_unmeasured &= np.isnan(values)
        if values.dtype.kind == "f":
            is_finite = np.isfinite(values)
            self._has_been_finite |= is_finite
            if not is_finite.all():
                # The sign of an overflow may turn on a rounding, as that of a huge odd power does.
                self._add_answers(values, np.isinf(values) & (values == -self._center))
                # A replay that overflowed says nothing of the size of errors.
                values = np.where(is_finite, values, self._center)
        self._least, self._most = np.minimum(self._least, values), np.maximum(self._most, values)
        if self._native.is_floating_point():
            self._sample = self._sample or ErrorSample(self._center, format_of(self._native.dtype))
            self._sample.add(values)

    def add_float32_kernel(self, values: Array) -> None:
        """A device may work out a 16-bit op with PyTorch's float32 kernel, NaNs and all."""
        self._add_answers(values, ~np.isfinite(self._center))

    def add_uncancelled(self, values: Array) -> None:
        """A sum that cancels is shown to be right by an error that is small beside its terms."""
        self._uncancelled = _root_mean_square(self._by_element(np.abs(values)))

    def add_answer(self, values: Array) -> None:
        self._add_answers(values, values != self._center)

    def add_limit(self, first: Array, second: Array) -> None:
        """Takes the results of two replays, which had other numbers for NaN and infinity."""
        if is_inexact(self._native.dtype) and self._depends_on_the_formula:
            with np.errstate(all="ignore"):
                agree = np.abs(first - second) <= _SAME_LIMIT * (1 + np.abs(second))
            self._add_answers(second, agree & np.isfinite(second) & self._is_special(self._center))

    def _add_answers(self, values: Array, mask: Array) -> None:
        if mask.any():
            self._answers.append((np.flatnonzero(mask), values[mask]))

    @property
    def _depends_on_the_formula(self) -> bool:
        """Tells whether correct kernels may differ on which infinity or NaN they give, if any."""
        is_complex = self._native.is_complex()
        return self._is_normwise or is_complex or self._tape.feeds_infinity_to_a_formula

    def _is_special(self, values: Array) -> Array:
        """Masks the numbers that are not finite. Both parts of a complex one count."""
        is_special: Array = self._by_element((~np.isfinite(values)).astype(np.float64)) > 0
        return is_special

    def expected(self, *, drifts: bool) -> ExpectedTensor:
        """Drift takes time to measure, and few devices have any, so a first bound leaves it out."""
        if not self._sources:
            return exactly(self._native, self._tape)
        dtype, native = self._native.dtype, self._native_numbers
        if is_inexact(dtype):
            with np.errstate(all="ignore"):
                return self._expected_floats(native, part_of(dtype), drifts=drifts)
        # An index or a count, of values that were rounded.
        bounds = Bounds(np.minimum(self._least, native), np.maximum(self._most, native))
        bounds = bounds.with_others(*(Ranges(at, each, each) for at, each in self._answers))
        return ExpectedTensor(dtype, tuple(self._native.shape), bounds)

    def is_lost(self, expected: ExpectedTensor) -> bool:
        """Tells whether the replays stray by more than the result, and the CPU further still."""
        if not (is_inexact(self._native.dtype) and self._is_normwise):
            return False
        with np.errstate(invalid="ignore"):
            strayed = self._by_element(self._most - self._least)
        sizes = self._by_element(self._center)
        has_strayed = strayed.max(initial=0) > max(np.abs(sizes).max(initial=0), 1)
        return bool(has_strayed and expected.values.misses(self._native_numbers).any())

    def unmeasured(self, expected: ExpectedTensor) -> Array:
        """Masks the numbers at which the CPU misses a bound that no replay has had a part in."""
        if not self._is_unmeasured.any():
            return self._is_unmeasured
        mask: Array = self._is_unmeasured & expected.values.misses(self._native_numbers)
        return mask

    def _expected_floats(
        self, native: Array, dtype: torch.dtype, *, drifts: bool
    ) -> ExpectedTensor:
        center, sources, stored = self._center, self._sources, format_of(dtype)
        strayed = self._strayed()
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
        error = own_error + SAFETY * strayed if self._has_replays else own_error
        bounds = self._bounds_around(center, error, dtype)
        is_open = np.zeros(center.shape, bool)
        if self._answers or self.has_non_finite or not np.isfinite(native).all():
            bounds = self._with_other_answers(bounds, native, error, margin, dtype)
            is_open = bounds.has_others() | bounds.nan_mask()
        typical: tuple[TypicalBounds, ...] = ()
        if self._sample:
            shared = factor * max(shared_error(each, dtype) + drifted[each] for each in sources)
            rounded = own_error + stored.roundoff * sizes
            typical = self._sample.bounds(strayed, is_open, rounded, max(shared, stored.roundoff))
        # Before any replay, the bound is a share of each element, and seldom a large one.
        may_be_wide = self._has_replays or margin > _CONVINCING
        return ExpectedTensor(
            self._native.dtype,
            tuple(self._native.shape),
            bounds,
            typical=typical,
            convincing=self._narrower_bounds(error, sizes, is_open) if may_be_wide else None,
            exact=Exact(center, any(source.step.accuracy.adds_up for source in sources)),
        )

    @property
    def _has_replays(self) -> bool:
        return self._least is not self._center

    def _strayed(self) -> Array:
        """Gives how far the perturbed replays have taken each number from its exact value."""
        if not self._has_replays:
            return np.zeros(self._center.shape)
        center = self._center
        strayed = self._by_element(np.maximum(center - self._least, self._most - center))
        if self._is_normwise:
            strayed = np.maximum(strayed, self._typical_deviation(strayed))
        return strayed

    def _typical_deviation(self, strayed: Array) -> float:
        """Gives how far a typical element has strayed, which any other may err by too."""
        steps = [source.step for source in self._sources if source.step.accuracy.is_normwise]
        if all(step.spec.cancellation in _NORMS for step in steps):
            # A row of equal values is ill-conditioned, and has no effect on the other rows.
            limit = self._convincing_share * _root_mean_square(self._by_element(abs(self._center)))
            if (strayed <= limit).any():
                strayed = strayed[strayed <= limit]
        return _root_mean_square(strayed)

    def _bounds_around(self, center: Array, error: Array, dtype: torch.dtype) -> Bounds:
        low, high = center - error, center + error
        if not (is_widened := np.isfinite(center) & (error > 0)).all():
            low, high = np.where(is_widened, low, center), np.where(is_widened, high, center)
        low, high = np.minimum(*roundings(low, dtype)), np.maximum(*roundings(high, dtype))
        return Bounds(*_with_zeros(low, high, self._tape))

    def _with_other_answers(
        self, bounds: Bounds, native: Array, error: Array, margin: float, dtype: torch.dtype
    ) -> Bounds:
        """Adds what a correct device may give instead, where an infinity or a NaN arises."""
        center, is_complex = self._center, self._native.is_complex()
        is_special = self._is_special(center) | self._is_special(native)
        # There the CPU overflows on the way, or differs from float64 on NaN.
        cpu_differs = is_special & bounds.misses(native)
        any_non_finite = np.zeros(center.shape, bool)
        if self._is_normwise or is_complex:
            any_non_finite = is_special
        elif any(source.step.accuracy.is_conditioned for source in self._sources):
            any_non_finite = cpu_differs  # Another order or formula may overflow in another way.
        if self._tape.feeds_infinity_to_a_formula:  # Its NaN is an accident, as in gelu(-inf).
            is_lost = any(source.step.spec.cancels_infinity for source in self._sources)
            any_non_finite = any_non_finite | (is_special if is_lost else np.isnan(center))
        answers = [*self._answers, (np.flatnonzero(cpu_differs), native[cpu_differs])]
        positions = np.flatnonzero(any_non_finite)
        answers += [(positions, np.full(positions.size, end)) for end in (np.inf, -np.inf)]
        others = []
        for positions, values in (answer for answer in answers if answer[0].size):
            sizes = np.abs(np.nan_to_num(values, posinf=0, neginf=0))
            if self._is_normwise or is_complex:
                sizes = np.maximum(sizes, _root_mean_square(sizes))
            own_error = SAFETY * len(self._sources) * max(margin, format_of(dtype).roundoff) * sizes
            around = self._bounds_around(values, error[positions] + own_error, dtype)
            others.append(Ranges(positions, around.low, around.high))
        is_free = is_special & self._has_no_right_answer()
        return Bounds(
            np.where(is_free, -np.inf, bounds.low),
            np.where(is_free, np.inf, bounds.high),
            or_nan=any_non_finite | is_free,
            beside_non_finite=is_special if is_complex else None,
        ).with_others(*others)

    def _has_no_right_answer(self) -> Array:
        """Masks the numbers at which a result that is not finite shows nothing of the true one."""
        center, steps = self._center, [source.step for source in self._sources]
        if any(
            step.name.startswith(LINEAR_ALGEBRA) and step.accuracy.is_normwise for step in steps
        ):
            return np.ones(center.shape, bool)
        is_unknown = np.zeros(center.shape, bool)
        if not (self._is_normwise or self._native.is_complex()):
            return is_unknown
        is_lost = ~np.isfinite(center)
        is_widest = all(step.dtype == torch.float64 for step in steps)  # No replay is any wider.
        if not self._native.is_complex():
            is_unknown |= is_widest and self._tape.has_a_number_beyond(_LARGEST_REAL_OPERAND)
        elif any(step.accuracy.is_conditioned for step in steps):
            is_undefined = is_widest | np.isnan(center).reshape(-1, 2).all(axis=1).repeat(2)
            is_unknown |= is_undefined & self._tape.has_a_number_beyond(_LARGEST_COMPLEX_OPERAND)
        # A rounding may decide between a pole and a number.
        return self._by_element((is_lost & (is_unknown | self._has_been_finite)) * 1.0) > 0

    @property
    def _convincing_share(self) -> float:
        # A wider result may come from 16-bit steps.
        is_narrow = any(source.step.dtype.itemsize <= 2 for source in self._sources)
        return _CONVINCING_IN_16_BITS if is_narrow else _CONVINCING

    def _narrower_bounds(self, error: Array, sizes: Array, is_free: Array) -> Bounds | None:
        """Gives narrower bounds for the elements whose own are too wide, if there are any."""
        stored, native = format_of(self._native.dtype), self._native_numbers
        typical = max(_root_mean_square(sizes), self._uncancelled)
        limit = self._convincing_share * np.maximum(sizes, typical) + stored.smallest_normal
        is_wide = (error > limit) & (sizes > _AS_GOOD_AS_ZERO * error) & ~is_free
        is_wide &= sizes < stored.largest / 2  # Past that, infinity is a near miss.
        if not is_wide.any():
            return None
        limit = np.where(is_wide, limit, np.inf)
        # A result that is as near to the truth as PyTorch's own is no less convincing.
        return Bounds(np.fmin(self._center, native) - limit, np.fmax(self._center, native) + limit)

    def _by_element(self, sizes: Array) -> Array:
        """Both parts of a complex number may err by as much as the larger."""
        sizes = np.where(np.isfinite(sizes), sizes, 0.0)
        return np.maximum(sizes[::2], sizes[1::2]).repeat(2) if self._native.is_complex() else sizes


def _root_mean_square(sizes: Array) -> float:
    largest = float(sizes.max(initial=0))
    return largest and largest * float(np.sqrt(np.mean((sizes / largest) ** 2)))


def most_outside(count: int) -> int:
    """Applies Hoeffding's inequality to independent elements, each likelier inside than out."""
    return math.floor(count / 2 + math.sqrt(count * math.log(1 / _FALSE_ALARM) / 2))


class ErrorSample:
    """Bounds a result's errors taken together, which is tighter than the bound on any one.

    Each element's own bound must hold for the unluckiest of millions. But rounding errors fall
    either way, and most are far from their limit. A bug usually moves every element one way.
    """

    def __init__(self, exact: Array, stored: Format) -> None:
        # Near the ends of its range, a dtype's errors are not relative ones.
        sizes = np.abs(exact)
        is_normal = (sizes > stored.smallest_normal) & (sizes < stored.largest / 2)
        positions = np.flatnonzero(is_normal)
        if len(positions) > _MOST_COUNTED:
            positions = np.random.default_rng(0).choice(positions, _MOST_COUNTED, replace=False)
        # Equal results come from equal operands, as in a broadcast, and share one error.
        _, firsts = np.unique(sizes[positions], return_index=True)
        self._positions = np.sort(positions[firsts])
        self._exact = exact[self._positions]
        self._errors: list[Array] = []

    def add(self, replayed: Array) -> None:
        self._errors.append(replayed[self._positions] - self._exact)

    def bounds(
        self, strayed: Array, is_free: Array, own_error: Array, shared_error: float
    ) -> tuple[TypicalBounds, ...]:
        """`own_error` is what each element may be off by, apart from how far replays `strayed`."""
        is_clear = strayed[self._positions] < _MOST_NOISE * np.abs(self._exact)
        counted = is_clear & ~is_free[self._positions]
        positions, exact = self._positions[counted], self._exact[counted]
        most = most_outside(len(positions))
        if most >= len(positions) or not self._errors:
            return ()
        errors, strayed = np.nan_to_num(np.stack(self._errors)[:, counted]), strayed[positions]

        replayed_bias = np.abs(np.median(errors / exact, 1)).max()
        bias = math.hypot(shared_error, _BIAS_SAFETY * replayed_bias)  # The two are independent.
        share = np.median(np.nan_to_num(np.abs(errors) / strayed), 1).max()
        spread = own_error[positions] + SAFETY * share * strayed

        def within(complaint: str, first: Array, second: Array) -> TypicalBounds:
            ends = Bounds(np.minimum(first, second), np.maximum(first, second))
            return TypicalBounds(complaint, positions, exact, ends, most)

        return (
            within("too large in magnitude", exact * (1 + bias), exact * -np.inf),
            within("too small in magnitude", exact * (1 - bias), exact * np.inf),
            within("further off than rounding usually is", exact - spread, exact + spread),
        )
