"""The error that an op's usual formula leaves where large terms cancel, as in exp(x) - 1.

Disturbing the operands does not show it, since the terms that cancel then move together.
"""

from typing import Any

import torch
from torch import Tensor

from conformance.ops.accuracy import Cancellation
from conformance.oracles.reference.error_model import relative_error, working_dtype
from conformance.oracles.reference.tape import Step
from conformance.oracles.rounding import format_of

_FEW_TO_NORMALISE = 4  # Elements to a mean, up to which its rounding outweighs their conditioning.


def cancelled(
    step: Step, given: dict[str, Any], results: list[Tensor], result: Tensor, shortened: float
) -> Any:
    """Gives the size of that error in one of the step's results, or None if it has none.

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
