"""How far one step of a correct device may be off. Each constant has its derivation beside it.

Here `u` is a dtype's roundoff, the largest relative error of one rounding. An ulp is at most `2u`.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from conformance.ops.spec import Accuracy, Cancellation
from conformance.oracles.reference.tape import Source, Step
from conformance.torchapi.dtypes import Array, format_of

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


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """What PyTorch computes in: 16-bit floats are only stored."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def relative_error(accuracy: Accuracy, dtype: torch.dtype, terms: int) -> float:
    """The most that a step may be off, before its result is rounded to `dtype`, drift aside."""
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
    """The most by which all elements of a result may be off in one direction, drift aside."""
    accuracy = source.step.accuracy
    if not accuracy.adds_up or accuracy.is_atomic:
        return relative_error(accuracy, dtype, source.terms)
    shared = _SHARED_BY_A_ROW * format_of(dtype).roundoff
    return _working_error(accuracy, dtype, source.terms) + shared


def drift(source: Source, dtype: torch.dtype) -> float:
    """The error of a sum whose roundings all fall the same way, which is no random walk.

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
    """The drift that is left where terms cancel, as a share of each term.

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
    """Matrices with the terms of one sum in each row, from the first to the last and in reverse."""
    is_real = not any(operand.is_complex() for operand in step.call.operands)
    if not (step.spec.summands and is_real and step.operands_are_intact):
        return []
    with torch.no_grad():
        matrices = step.spec.summands(step.call)
    sums = [np.nan_to_num(each.numpy(force=True), posinf=0, neginf=0) for each in matrices]
    return [ordered for rows in sums for ordered in (rows, rows[:, ::-1])]


def _drift_of_each(rows: Array) -> Array:
    """The largest relative error in float32. A partial sum stands for a block of that length."""
    with np.errstate(all="ignore"):
        error = np.abs(np.cumsum(rows, 1, np.float32) - np.cumsum(rows, 1))
        shares: Array = np.nan_to_num(error / np.cumsum(np.abs(rows), 1))
    return np.asarray(shares.max(1, initial=0))


def _cancelled_share(rows: Array) -> Array:
    """0 for a sum whose terms have one sign, and 1 for one that comes to nothing."""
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
            ulp = (
                2
                * format_of(working_dtype(step.dtype)).roundoff
                * max(first.shape[2:] + result.shape[2:])
            )
            return ulp * max(_largest(first), _largest(result))
        case Cancellation.FROM_ONE:
            # The CPU stores a sum before it takes its log.
            return stored if step.accuracy.adds_up else working
    return None


def _largest(tensor: Tensor | None) -> float:
    """Among its finite elements. A missing weight is 1."""
    if tensor is None:
        return 1.0
    return float(tensor.abs().nan_to_num(0, 0, 0).max()) if tensor.numel() else 0.0
