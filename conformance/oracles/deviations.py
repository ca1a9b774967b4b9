"""What each declared deviation means. A device that declares one is held to exactly that."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from conformance.declarations import DeviationName
from conformance.dtypes import Array, from_numbers, is_inexact, numbers, numpy_dtype
from conformance.oracles.cast import cast
from conformance.oracles.expected import Bounds, Expected, InvalidCall, Oracle
from conformance.oracles.rounding import format_of

Arguments = Mapping[str, Any]
_NARROWER = {torch.int64: torch.int32, torch.float64: torch.float32}


@dataclass(frozen=True)
class Meaning:
    ops: tuple[str, ...] = ()  # Empty means every op.
    # The declared result, given the oracle that it overrides. InvalidCall declares an error.
    result: Callable[[Oracle, Arguments], Expected] = lambda oracle, arguments: oracle(**arguments)
    accepts: Callable[[Arguments], bool] = lambda arguments: False  # Invalid calls let through.
    # The same for a function that has no oracle of its own, and may call the op among others.
    within_functions: Callable[[Oracle, Arguments], Expected] | None = None
    spares_copies: bool = False  # `copy_` and transfers behave as in PyTorch.


def _float32_for_float64(oracle: Oracle, arguments: Arguments) -> Expected:
    if arguments["dtype"] == torch.float64 != arguments["input"].dtype:
        return oracle(input=arguments["input"], dtype=torch.float32)
    return oracle(**arguments)


def _narrowed(oracle: Oracle, arguments: Arguments) -> Expected:
    def narrow(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.dtype in _NARROWER:
            return cast(value, _NARROWER[value.dtype]).example()
        return _NARROWER.get(value, value) if isinstance(value, torch.dtype) else value

    expected = oracle(**{name: narrow(value) for name, value in arguments.items()})
    dtype = narrow(expected.dtype)
    if dtype == expected.dtype:
        return expected
    ends = [expected.values.low, expected.values.high]
    if not is_inexact(dtype):  # One value wraps, but a range would turn inside out.
        limits, is_range = torch.iinfo(dtype), ends[0] != ends[1]
        ends = [np.where(is_range, end.clip(limits.min, limits.max), end) for end in ends]
    with np.errstate(over="ignore"):
        low, high = (end.astype(numpy_dtype(dtype)).astype(end.dtype) for end in ends)
    return replace(expected, dtype=dtype, values=replace(expected.values, low=low, high=high))


def _map_floats(expected: Expected, change: Callable[[Array], Array]) -> Expected:
    if not is_inexact(expected.dtype):
        return expected
    values = Bounds(change(expected.values.low), change(expected.values.high))
    return replace(expected, values=replace(values, or_nan=expected.values.or_nan))


def _saturated(oracle: Oracle, arguments: Arguments) -> Expected:
    expected = oracle(**arguments)

    def saturate(values: Array) -> Array:
        largest = format_of(expected.dtype).largest
        return np.nan_to_num(values, posinf=largest, neginf=-largest)

    return _either(expected, _map_floats(expected, saturate))


def _flushed(oracle: Oracle, arguments: Arguments) -> Expected:
    def flush(values: Array, dtype: torch.dtype) -> Array:
        subnormal = np.abs(values) < format_of(dtype).smallest_normal
        return np.where(subnormal, np.copysign(0.0, values), values)

    def flush_argument(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and is_inexact(value.dtype):
            return from_numbers(flush(numbers(value), value.dtype), value.dtype, tuple(value.shape))
        return value

    flushed = oracle(**{name: flush_argument(value) for name, value in arguments.items()})
    return _either(oracle(**arguments), _map_floats(flushed, lambda v: flush(v, flushed.dtype)))


def _either(first: Expected, second: Expected) -> Expected:
    """For a mode of the arithmetic units, which a plain copy does not pass through."""
    a, b = first.values, second.values
    values = Bounds(np.fmin(a.low, b.low), np.fmax(a.high, b.high), a.nan_mask() | b.nan_mask())
    return replace(first, values=values, running_totals=None)


def _exactly_minlength(oracle: Oracle, arguments: Arguments) -> Expected:
    length = arguments.get("minlength", 0)
    if length <= 0:
        raise InvalidCall("the device is declared to need a positive minlength")
    expected = oracle(**arguments)
    if expected.shape == (length,):
        return expected
    inexact = is_inexact(expected.dtype)
    most = np.inf if inexact else 2**31 - 1  # Survives narrowing.
    anything = Bounds(np.full(length, -most - 1), np.full(length, most), np.full(length, inexact))
    return Expected(expected.dtype, (length,), anything)


def _has_a_value_with_no_bin(arguments: Arguments) -> bool:
    values, length = numbers(arguments["input"]), arguments.get("minlength", 0)
    return length > 0 and bool(((values < 0) | (values >= length)).any())


def _in_weights_dtype(oracle: Oracle, arguments: Arguments) -> Expected:
    weights = arguments.get("weights")
    return oracle(**arguments, sum_dtype=None if weights is None else weights.dtype)


# Innermost first: each overrides the oracle that those before it make.
MEANINGS: dict[DeviationName, Meaning] = {
    "bincount-keeps-weights-dtype": Meaning(("bincount",), _in_weights_dtype),
    "bincount-length-is-minlength": Meaning(
        ("bincount",),
        _exactly_minlength,
        accepts=_has_a_value_with_no_bin,
    ),
    "histc-out-takes-any-dtype": Meaning(
        ("histc",),
        accepts=lambda given: "out" in given and given["out"].dtype != given["input"].dtype,
    ),
    "float64-cast-gives-float32": Meaning(
        ("to",),
        _float32_for_float64,
        within_functions=lambda oracle, given: oracle(
            **given, recast={torch.float64: torch.float32}
        ),
        spares_copies=True,
    ),
    "saturates-float-overflow": Meaning(result=_saturated),
    "flushes-subnormals": Meaning(result=_flushed),
    "narrows-64-bit-types": Meaning(
        result=_narrowed,
        within_functions=lambda oracle, given: _narrowed(
            partial(oracle, recast={torch.float64: torch.float32}), given
        ),
    ),
}


def overridden(oracle: Oracle, name: DeviationName, *, is_function: bool = False) -> Oracle:
    meaning = MEANINGS[name]
    result = (
        meaning.within_functions if is_function and meaning.within_functions else meaning.result
    )
    return lambda **arguments: result(oracle, arguments)


def widened(expected: Expected, ulp: int) -> Expected:
    """With a declared tolerance around each finite float."""
    if not is_inexact(expected.dtype):
        return expected
    spacing, bounds = format_of(expected.dtype).spacing, expected.values
    with np.errstate(over="ignore"):
        low, high = bounds.low - ulp * spacing(bounds.low), bounds.high + ulp * spacing(bounds.high)
    return replace(expected, values=replace(bounds, low=low, high=high), running_totals=None)
