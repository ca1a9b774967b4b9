"""Turns a reference's exact values and their largest errors into what a tensor may hold."""

import math
from dataclasses import replace

import numpy as np
import torch

from conformance.oracles.expected import Bounds, Exact, ExpectedTensor
from conformance.torchapi.dtypes import format_of, is_inexact, numbers, numpy_dtype

FLOAT32 = 2.0**-24  # The relative error of one rounding. Kernels add up in float32.
FUNCTION = 32 * FLOAT32  # That of `exp`, `tanh` or `rsqrt`: 16 ulp, as for PyTorch's own ops.


def roundoff(dtype: torch.dtype, times: float = 1) -> float:
    """Gives the relative error of this many roundings in a row."""
    return math.expm1(times * math.log1p(format_of(dtype).roundoff))


def underflow(dtype: torch.dtype) -> float:
    """Gives the absolute error of one rounding near zero.

    Fast float32 arithmetic flushes subnormal numbers, and a cast to float16 keeps them.
    """
    return 2.0**-25 if dtype == torch.float16 else format_of(dtype).smallest_normal


def between(low: torch.Tensor, high: torch.Tensor, dtype: torch.dtype) -> ExpectedTensor:
    """Bounds each element. Where a bound is NaN, as for a padded token, the element is free."""
    least, most = (numbers(end.double().nan_to_num(0, math.inf, -math.inf)) for end in (low, high))
    if is_inexact(dtype):  # A zero may have either sign.
        bounds = Bounds(np.where(least == 0, -0.0, least), most + 0.0)
    else:
        bounds = Bounds(least.astype(numpy_dtype(dtype)), most.astype(numpy_dtype(dtype)))
    is_free = (low.isnan() | high.isnan()).reshape(-1).numpy()
    return ExpectedTensor(dtype, tuple(low.shape), bounds).with_free(is_free)


def around(exact: torch.Tensor, error: torch.Tensor, dtype: torch.dtype) -> ExpectedTensor:
    expected = between(exact - error, exact + error, dtype)
    measured_from = Exact(numbers(exact.double()), may_cancel=True) if is_inexact(dtype) else None
    return replace(expected, exact=measured_from)


def exactly(tensor: torch.Tensor) -> ExpectedTensor:
    """Demands these very values, NaN and the sign of zero included."""
    values = numbers(tensor)
    return ExpectedTensor(tensor.dtype, tuple(tensor.shape), Bounds(values, values))
