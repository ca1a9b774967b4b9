"""Says how far one step of a correct device may be off, and imitates that in a replay.

Each constant has its derivation beside it. Here `u` is a dtype's roundoff, the largest relative
error of one rounding. An ulp is at most `2u`.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from conformance.devices.torch_private import (
    integer_names,
    is_symbolic_zero,
    map_leaves,
    written_names,
)
from conformance.ops.spec import Accuracy, Cancellation
from conformance.ops.table import is_elementwise, works_on_lists, writable_names
from conformance.oracles.reference.tape import (
    EXACT_INTEGERS,
    Edit,
    Source,
    Step,
    Tape,
    holds_floats,
    rounded_to,
)
from conformance.torchapi.dtypes import Array, format_of, is_inexact

# Each replay draws its errors evenly from their range, so a typical one has half of the largest
# that is allowed, and several in one formula partly cancel. A device's own may all be at the limit.
# The furthest of 18 replays is about two standard deviations out, so this makes six of them.
SAFETY = 3

# OpenCL allows most 16-bit math functions two ulp. A formula gets more through its replays.
_STORED_ULPS_OF_A_FUNCTION = 2
_STORED_ULPS_OF_A_FORMULA = 1

# In roundoffs. A 16-bit kernel may store a divisor, and then its reciprocal, and every element of
# a row then shares those two errors. If the divisor's significand is m, between 1 and 2, they are
# at most u / m and u * m / 2, whose sum is at most 1.5 u.
_SHARED_BY_A_ROW = 1.5

# Drift is measured from each end of a sum. A term that swamps all those after it does so to at
# least half of the others in one of those two orders, and to all of them in the worst.
_WORST_ORDER = 2
# Up to this many terms, the worst drift is 64 ulp, which is not worth the time to measure.
_FEW_TERMS = 256
# Up to this many, it is 16 ulp of each term, and the replays move each term by more than that.
_FEW_TERMS_THAT_CANCEL = 64
_FEW_TO_NORMALISE = 4  # Elements to a mean, up to which its rounding outweighs their conditioning.
# The replays in which errors do not fall at random. Both are among the first three.
_ROUNDS_UPWARDS, _CUTS_OPERANDS = 1, 2
_FIRST_BY_VALUE = 3  # Hashing takes time, and most results are accepted before this replay.
# Its fraction in 64 bits is the usual multiplier of a hash.
_GOLDEN_RATIO = 0x9E3779B97F4A7C15 - 2**64
_MOST_COMBINED = 4  # Steps that overflow. Each set of them costs a replay.


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Gives the dtype that PyTorch computes in, since 16-bit floats are only stored."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def relative_error(accuracy: Accuracy, dtype: torch.dtype, terms: int) -> float:
    """Bounds how far a step may be off, before its result is rounded to `dtype`, drift aside."""
    error = _working_error(accuracy, dtype, terms)
    stored_ulp = 2 * format_of(dtype).roundoff
    if accuracy.is_atomic:
        # The same random walk in the result's dtype. Its replays triple it, to nine deviations.
        error += math.sqrt(terms) * stored_ulp / 2
    if accuracy.is_nearest:
        return error
    ulps = _STORED_ULPS_OF_A_FORMULA if accuracy.is_conditioned else _STORED_ULPS_OF_A_FUNCTION
    return error + ulps * stored_ulp


def _working_error(accuracy: Accuracy, dtype: torch.dtype, terms: int) -> float:
    """A sum's errors add up as a random walk does.

    Added one by one, the k-th of n terms makes a partial sum of about k / n of the total S. Its
    rounding error is spread evenly over at most ±u S k / n, with a variance of a third of that
    squared. All n variances add up to (u S)² n / 9, so √n ulp is six standard deviations. Any
    other order has smaller partial sums.
    """
    walk = math.sqrt(terms) if accuracy.adds_up else 0
    return (accuracy.ulps + walk) * 2 * format_of(working_dtype(dtype)).roundoff


def shared_error(source: Source, dtype: torch.dtype) -> float:
    """Bounds how far all elements of a result may be off in one direction, drift aside."""
    accuracy = source.step.accuracy
    if not accuracy.adds_up or accuracy.is_atomic:
        return relative_error(accuracy, dtype, source.terms)
    shared = _SHARED_BY_A_ROW * format_of(dtype).roundoff
    return _working_error(accuracy, dtype, source.terms) + shared


def drift(source: Source, dtype: torch.dtype) -> float:
    """Bounds the error of a sum whose roundings all fall the same way, which is no random walk.

    That happens when equal terms are added one by one, or when small terms follow a large one.
    Most terms do nothing of the kind, so where an op's terms are known, they are added up to see.
    """
    step, terms = source
    if not step.accuracy.adds_up:
        return 0.0
    # A guessed count can be a whole axis, which in 16 bits would excuse any result.
    rounds_each_sum = step.accuracy.is_atomic and step.spec.terms is not None
    adds_in = dtype if rounds_each_sum else working_dtype(dtype)
    worst = _worst_drift(terms, adds_in)
    if terms <= _FEW_TERMS or adds_in != torch.float32:
        return worst
    return min(worst, _WORST_ORDER * _measured_drift(step).whole)


def cancelled_drift(step: Step) -> float:
    """Bounds the drift that is left where terms cancel, as a share of each term.

    A run of equal terms drifts by a share of its own sum. If a later run of the other sign takes
    that sum away, the drift stays, and no share of the small result allows for it.
    """
    if not step.spec.summands or step.terms <= _FEW_TERMS_THAT_CANCEL:
        return 0.0
    adds_in = working_dtype(step.dtype)
    worst = _worst_drift(step.terms, adds_in)
    if adds_in == torch.float64:  # Nothing wider is at hand to measure it with.
        return worst
    # An overflow measures as any size, and no sum drifts by more than the worst.
    return min(worst, _measured_drift(step).cancelled)


def _worst_drift(terms: int, adds_in: torch.dtype) -> float:
    """At worst the k-th addition is off by u S k / n, which makes n u / 2 of the total S."""
    return terms / 2 * format_of(adds_in).roundoff


class _MeasuredDrift(NamedTuple):
    whole: float  # Infinite if the step's terms are not known.
    cancelled: float  # 0 if they are not known.


def _measured_drift(step: Step) -> _MeasuredDrift:
    if "drift" not in step.memo:
        whole, cancelled = [], []
        for rows in _known_sums(step):
            drifts = _drift_of_each(rows)
            whole.append(float(drifts.max(initial=0)))
            cancelled.append(float((drifts * _cancelled_share(rows)).max(initial=0)))
        step.memo["drift"] = _MeasuredDrift(max(whole, default=math.inf), max(cancelled, default=0))
    measured: _MeasuredDrift = step.memo["drift"]
    return measured


def _known_sums(step: Step) -> list[Array]:
    """Makes matrices with the terms of one sum in each row, in their order and in reverse."""
    is_real = not any(operand.is_complex() for operand in step.call.operands)
    if not (step.spec.summands and is_real and step.operands_are_intact):
        return []
    with torch.no_grad():
        matrices = step.spec.summands(step.call)
    sums = [np.nan_to_num(each.numpy(force=True), posinf=0, neginf=0) for each in matrices]
    return [ordered for rows in sums for ordered in (rows, rows[:, ::-1])]


def _drift_of_each(rows: Array) -> Array:
    """Finds the largest relative error in float32. A partial sum stands for a block that long."""
    with np.errstate(all="ignore"):
        error = np.abs(np.cumsum(rows, 1, np.float32) - np.cumsum(rows, 1))
        shares: Array = np.nan_to_num(error / np.cumsum(np.abs(rows), 1))
    return np.asarray(shares.max(1, initial=0))


def _cancelled_share(rows: Array) -> Array:
    """Gives 0 for a sum whose terms have one sign, and 1 for one that comes to nothing."""
    with np.errstate(all="ignore"):
        return np.asarray(np.nan_to_num(1 - np.abs(rows.sum(1)) / np.abs(rows).sum(1)))


def cancelled(
    step: Step, given: dict[str, Any], results: list[Tensor], result: Tensor, shortened: float
) -> Any:
    """Gives the size of a cancellation's error in one of the step's results, if it has one.

    It is the error of the op's usual formula where large terms cancel, as in exp(x) - 1. Disturbing
    the operands does not show it, since the terms that cancel then move together.

    `shortened` is the share of an operand that a switch such as TF32 may cut off.
    """
    cancellation = step.spec.cancellation
    if cancellation is Cancellation.NONE:
        return None
    first, *others = (value for value in given.values() if torch.is_tensor(value))
    stored = relative_error(step.accuracy, step.dtype, step.terms)
    working = relative_error(step.accuracy, working_dtype(step.dtype), step.terms)
    if cancellation is Cancellation.PRODUCTS:
        return stored * _largest(first) * max(_largest(others[0]), 1)
    if result is not results[0]:
        return None
    match cancellation:
        case Cancellation.GRADIENT:
            return stored * first.abs()
        case Cancellation.GATE:
            return working * (first.abs() + 1)
        case Cancellation.MEAN if first.numel() <= _FEW_TO_NORMALISE * results[2].numel():
            # So few elements normalise to the same whatever they are, unless their mean is rounded.
            return stored * first.abs() * _largest(results[2]) * _largest(given["weight"])
        case Cancellation.MEAN_GRADIENT if given["output_mask"][0]:
            if step.terms_of_each[0] > _FEW_TO_NORMALISE:
                return None
            return stored * _largest(first) * _largest(given["rstd"]) * _largest(given["weight"])
        case Cancellation.SQUARES:
            squares = first.square().sum(-1, True) + others[0].square().sum(-1).unsqueeze(-2)
            return (result.square() + (stored + shortened) * squares).sqrt() - result.abs()
        case Cancellation.COORDINATES:
            # A coordinate is off by an ulp, and so is each weight that is made of it.
            longest = max(first.shape[2:] + result.shape[2:])
            ulp = 2 * format_of(working_dtype(step.dtype)).roundoff * longest
            return ulp * max(_largest(first), _largest(result))
        case Cancellation.FROM_ONE:
            # The CPU stores a sum before it takes its log.
            return stored if step.accuracy.adds_up else working
    return None


def _largest(tensor: Tensor | None) -> float:
    """Finds the largest size among its finite elements. A missing weight is 1."""
    if tensor is None:
        return 1.0
    return float(tensor.abs().nan_to_num(0, 0, 0).max()) if tensor.numel() else 0.0


class RoundingPerturbation(Edit):
    """Imitates one way in which the roundings of a correct device might fall."""

    def __init__(
        self,
        seed: int,
        operand_bits: Mapping[str, int],
        last_steps: Collection[Step],
        *,
        drifts: bool,
    ) -> None:
        """The bound already holds the own error of `last_steps`, so it is not made again."""
        self._seed, self._operand_bits = seed, operand_bits
        self._last_steps, self._drifts = last_steps, drifts
        self._generator = torch.Generator().manual_seed(seed)
        # The quotient of such an element can be anything, however far it has strayed.
        self.lost_divisors: dict[Step, torch.Tensor] = {}

    def touches(self, step: Step) -> bool:
        return step.accuracy.rounds

    def operand(self, step: Step, name: str, value: Any) -> Any:
        if isinstance(value, list) and works_on_lists(step.op):
            return [self.operand(step, name, item) for item in value]
        is_written = name in writable_names(step.op)
        if step.name == "div" and name == "other":
            self._note_lost_divisor(step, value)
        if not is_written and name not in integer_names(step.op):
            value = self._narrow(step, name, value)
        if not (step.accuracy.is_conditioned and holds_floats(value)) or value.numel() == 0:
            return value
        if name == step.spec.exact_operand:
            return value
        size = _error(step, step.terms)
        if self._drifts and not (step.spec.only_adds or step.accuracy.is_atomic):
            # It may take its sum off an operand, as a norm does, and leave only that sum's drift.
            size += drift(Source(step, step.terms), step.dtype)
        if shortened := self._cut_share(step):
            if self._seed == _CUTS_OPERANDS and not is_written:
                # Tensor cores drop the other bits, which takes half an ulp off a typical operand.
                return value * (1 - shortened / 2)
            size += shortened
        if name == "grid":  # It is shifted by 1 on its way to pixels.
            return value + 2 * size * (1 + value.abs()) * self._noise(value)
        if step.accuracy.mixes_operand and value.ndim > 1 and not is_written:
            typical = value.abs().square().mean((-2, -1), keepdim=True).sqrt()
            return value + size * value.abs().maximum(typical) * self._noise(value)
        if step.spec.subtracts_maximum:  # That step is exact.
            value = value - value.amax(step.arguments["dim"], keepdim=True)
        is_pointwise = is_elementwise(step.op)
        noise = self._noise(value, step.call.arguments[name] if is_pointwise else None)
        factor = noise.mul_(size).add_(1)
        if self._drifts and (share := cancelled_drift(step)):
            factor += share * self._noise(value, step.call.arguments[name])
        if self._seed == _ROUNDS_UPWARDS and step.accuracy.adds_up and not value.is_complex():
            # All upwards: the partial sums of sorted terms are far larger than random ones.
            factor = 1 + value.sign() * relative_error(step.accuracy, working_dtype(step.dtype), 1)
        return value.mul_(factor) if is_written else value * factor

    def results(self, step: Step, results: list[torch.Tensor], given: dict[str, Any]) -> None:
        stored = format_of(step.dtype)
        underflow = stored.smallest_normal * stored.roundoff
        for result, recorded, terms in zip(
            results, step.call.results, step.terms_of_each, strict=True
        ):
            if holds_floats(result) and result.numel() and not is_symbolic_zero(result):
                size = cancelled(step, given, results, result, self._cut_share(step))
                relative = self._error_of_result(step, terms)
                if size is None and not relative:
                    continue
                magnitude = result.abs()
                if relative:
                    rounding = (magnitude * relative).add_(underflow * result.bool())
                    size = rounding if size is None else rounding + size
                change = self._noise(result, recorded).mul_(size)
                result += torch.where(magnitude < math.inf, change, -0.0)

    def _cut_share(self, step: Step) -> float:
        """Gives the share of an operand that a switch such as TF32 may cut off."""
        bits = self._operand_bits.get(step.spec.precision_switch)
        return 2.0 ** (1 - bits) if bits and step.dtype == torch.float32 else 0.0

    def _note_lost_divisor(self, step: Step, divisor: Any) -> None:
        """Rounding may be all that a divisor is made of, as in the deviation of equal values."""
        recorded = step.call.arguments["other"]
        if not (holds_floats(divisor) and step.operands_are_intact):
            return
        if (is_lost := (divisor - recorded).abs() > recorded.abs()).any():
            self.lost_divisors[step] = is_lost

    def _error_of_result(self, step: Step, terms: int) -> float:
        accuracy = step.accuracy
        if step in self._last_steps:
            if not accuracy.is_conditioned:
                return 0.0
            if step.spec.terms and not accuracy.is_atomic:
                return _error(step, 1)  # What it rounds on the way, apart from its sum.
        return _error(step, terms) + (drift(Source(step, terms), step.dtype) if self._drifts else 0)

    def _narrow(self, step: Step, name: str, value: Any) -> Any:
        """A scalar or a wider operand may first be rounded to the op's dtype, or to float32."""
        dtypes = step.dtype, working_dtype(step.dtype), torch.float64
        dtype = dtypes[self._seed % len(dtypes)]  # The replays take these in turn.
        if type(value) in (float, complex):
            return rounded_to(value, dtype)
        casts = step.spec.casts_operand or step.arguments.get("dtype") is not None
        if not (casts or is_elementwise(step.op)):
            return value
        if type(value) is int and abs(value) > EXACT_INTEGERS:
            return torch.tensor(value).to(dtype).item()
        if torch.is_tensor(value) and value.is_complex():
            return torch.complex(value.real.to(dtype).double(), value.imag.to(dtype).double())
        if torch.is_tensor(value) and value.dtype != torch.bool:
            narrow = value.to(dtype).double()
            if getattr(step.call.arguments[name], "dtype", None) == dtype:
                # An earlier step's overflow is no rounding error, and has its own right answers.
                return narrow.where(narrow.isfinite(), value.double())
            return narrow
        return value

    def _noise(self, like: torch.Tensor, recorded: Any = None) -> torch.Tensor:
        """Draws noise from -1 to 1. Elements that were equal in `recorded` get the same.

        A kernel gives equal values equal errors, so on repeated data they do not average out.
        """
        is_by_value = torch.is_tensor(recorded) and self._seed >= _FIRST_BY_VALUE
        if not is_by_value or like.is_complex() or recorded.shape != like.shape:
            noise = torch.empty(like.shape, dtype=like.dtype)
            return noise.uniform_(-1, 1, generator=self._generator)
        salt = torch.randint(2**62, (), generator=self._generator)
        bits = recorded.detach().double().abs().contiguous().view(torch.int64) ^ salt
        for _ in range(2):  # Each round carries the high bits down, and then the low ones up.
            bits = (bits ^ (bits >> 32)) * _GOLDEN_RATIO
        hashed: torch.Tensor = (bits / 2.0**63).to(like.dtype)
        return hashed * torch.ones_like(like).copysign(like)


class OtherTerms(Edit):
    """Changes each term of each sum by up to a half, so that terms which cancelled no longer do."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def touches(self, step: Step) -> bool:
        return step.accuracy.adds_up

    def operand(self, step: Step, name: str, value: Any) -> Any:
        if not holds_floats(value) or name in written_names(step.op):
            return value
        return value * torch.empty(value.shape).uniform_(0.5, 1.5, generator=self._generator)


def _error(step: Step, terms: int) -> float:
    """Adds the rounding to its dtype, which the error of a correctly rounded step leaves out."""
    error = relative_error(step.accuracy, step.dtype, terms)
    return error + 2 * format_of(step.dtype).roundoff if step.accuracy.is_nearest else error


class Overflowing(Edit):
    """Makes some steps overflow as their own dtype would. A device may keep any of them wider."""

    def __init__(self, steps: Collection[Step]) -> None:
        self._steps = steps

    def touches(self, step: Step) -> bool:
        return step in self._steps

    def results(self, step: Step, results: list[torch.Tensor], given: dict[str, Any]) -> None:
        for result in results:
            if result.is_floating_point():
                narrow = result.to(step.dtype)
                result.copy_(torch.where(narrow.isinf(), narrow, result))


def ways_to_overflow(tape: Tape) -> Iterator[Overflowing]:
    steps = tape.overflowing_steps
    for count in range(1, _MOST_COMBINED + 1):
        yield from map(Overflowing, combinations(steps[:_MOST_COMBINED], count))
    if len(steps) > _MOST_COMBINED:
        yield Overflowing(steps)


class Finite(Edit):
    """Gives each step that rounds a number in place of NaN, and a huge one in place of infinity.

    An element that comes out the same for two such pairs has a right answer that is finite. Either
    it is a limit, as 0 is of gelu(-inf), or the NaN was only multiplied by a zero, such as that of
    a convolution's padding, which a kernel may skip.
    """

    def __init__(self, for_nan: float, for_infinity: float) -> None:
        self._numbers = for_nan, for_infinity, -for_infinity

    def touches(self, step: Step) -> bool:
        return step.accuracy.rounds

    def operand(self, step: Step, name: str, value: Any) -> Any:
        is_written = name in writable_names(step.op)

        def finite(tensor: torch.Tensor) -> torch.Tensor:
            if not is_inexact(tensor.dtype) or tensor.isfinite().all():
                return tensor
            numbers = tensor.nan_to_num(*self._numbers)
            return tensor.copy_(numbers) if is_written else numbers

        return map_leaves(finite, value)


# The squares and the cubes of these still fit float64.
FINITE_STAND_INS = Finite(0.7, 1e40), Finite(-1.3, 1e80)
