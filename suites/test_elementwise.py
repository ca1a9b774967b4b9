"""Elementwise ops: every 16-bit input, pairs of special values, type promotion and scalars."""

import itertools
from typing import Any

import pytest
import torch

from conformance.api import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    REAL_DTYPES,
    SHAPES,
    STANDARD_DTYPES,
    Device,
    edge_values,
    every_value,
    random_tensor,
)
from conformance.suites.common.families import (
    FEW_LENGTHS,
    FLOATS,
    LENGTHS,
    check,
    check_gradients,
    check_if_valid,
    drawn_from_edges,
    each_dtype,
    each_op,
    extremes,
    float32_for_smoke,
    standard,
    tame,
)

pytestmark = pytest.mark.sweep

EXACT = "abs neg sign ceil floor round trunc frac square signbit isnan isinf logical_not F.relu"
MATH = """acos acosh asin asinh atan atanh cos cosh digamma erf erfc erfinv exp exp2 expm1 i0
    lgamma log log10 log1p log2 logit reciprocal rsqrt sin sinc sinh sqrt tan"""
ACTIVATIONS = """sigmoid tanh F.elu F.gelu F.hardshrink F.hardsigmoid F.hardswish F.hardtanh
    F.leaky_relu F.logsigmoid F.mish F.relu6 F.selu F.silu F.softplus F.softshrink F.softsign"""
ARITHMETIC = "add sub mul div floor_divide fmod remainder pow maximum minimum"
COMPARISONS = "eq ne lt le gt ge logical_and logical_or logical_xor"
BITWISE = "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"
FLOAT_PAIRS = "atan2 copysign fmax fmin hypot logaddexp nextafter xlogy"
REFLECTED = "__radd__ __rsub__ __rmul__ __rdiv__ __rmod__ __rpow__"
# Each selects another formula.
OPTIONS: dict[str, list[dict[str, Any]]] = {
    "elu": [{"alpha": 0.3}],
    "gelu": [{"approximate": "tanh"}],
    "hardshrink": [{"lambd": 2}],
    "hardtanh": [{"min_val": -3, "max_val": 0.5}],
    "leaky_relu": [{"negative_slope": -2}],
    "logit": [{"eps": 2**-7}],
    "softplus": [{"beta": 3}, {"beta": 0.5, "threshold": 2}],
}
DIVISIONS = ("floor_divide", "fmod", "remainder", "__rmod__")
SCALARS = (
    True,
    0,
    1,
    2,
    -1,
    -3,
    3,
    5,
    0.5,
    -0.5,
    2.5,
    0.1,
    1e-8,
    100,
    70_000,
    2**24 + 1,
    2**40 + 1,
)


def options_of(op: str) -> list[dict[str, Any]]:
    return [{}, *OPTIONS.get(op.removeprefix("nn.functional."), ())]


@each_op(EXACT, MATH, ACTIVATIONS)
@each_dtype(torch.float16, torch.bfloat16)
@standard
def test_every_16_bit_input(device: Device, op: str, dtype: torch.dtype) -> None:
    for options in options_of(op):
        check(device, op, every_value(dtype), **options)


@each_op(EXACT, MATH, ACTIVATIONS)
@each_dtype(torch.float32, torch.float64)
@float32_for_smoke
def test_every_magnitude(device: Device, op: str, dtype: torch.dtype) -> None:
    """Approximations switch formulas at thresholds of their own, and are worst just there."""
    signs = torch.randint(2, (4000,)) * 2 - 1
    ranges = [random_tensor(1000, dtype, -reach, reach) for reach in (1, 10, 100)]
    magnitudes = (signs * 10 ** random_tensor(4000, torch.float64, -38, 38)).to(dtype)
    halves = torch.arange(-20, 20, 0.5, dtype=dtype)
    for options in options_of(op):
        check(device, op, torch.cat([edge_values(dtype), halves, magnitudes, *ranges]), **options)


@each_op("abs neg sign square logical_not bitwise_not F.relu round sqrt exp sigmoid reciprocal")
@each_dtype(*INDEX_DTYPES)
@standard
def test_integers(device: Device, op: str, dtype: torch.dtype) -> None:
    check(device, op, every_value(dtype) if dtype.itemsize < 4 else edge_values(dtype))


def special_pairs(op: str, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    values = edge_values(dtype)
    if dtype.is_floating_point:  # IEEE 754 has other rules for a signalling NaN, as in pow(1, NaN).
        values[values.isnan()] = torch.nan
    if "shift" in op:  # By a negative count, or by the width or more, is undefined.
        others = torch.arange(8 * dtype.itemsize, dtype=dtype)
    elif dtype.is_floating_point or op not in (*DIVISIONS, "pow"):
        others = values
    else:  # The least integer over -1 traps, as zero does.
        others = (
            values[(values != 0) & (values.long() != -1)]
            if op != "pow"
            else torch.arange(9).to(dtype)
        )
    return values.repeat_interleave(len(others)), others.repeat(len(values))


@each_op(ARITHMETIC, COMPARISONS, FLOAT_PAIRS)
@each_dtype(*FLOAT_DTYPES)
@float32_for_smoke
def test_special_pairs(device: Device, op: str, dtype: torch.dtype) -> None:
    check(device, op, *special_pairs(op, dtype))
    check(device, op, random_tensor(5000, dtype), random_tensor(5000, dtype, -10, 10))


@each_op(ARITHMETIC, COMPARISONS, BITWISE)
@each_dtype(*INDEX_DTYPES)
@pytest.mark.level("standard", smoke={"dtype": [torch.int64]})
def test_integer_pairs(device: Device, op: str, dtype: torch.dtype) -> None:
    check(device, op, *special_pairs(op, dtype))
    for mode in ("trunc", "floor") if op == "div" else ():
        check(device, op, *special_pairs("floor_divide", dtype), rounding_mode=mode)


@each_op("pow __rpow__")
@each_dtype(torch.int8, torch.int32, torch.int64)
@standard
def test_negative_integer_powers(device: Device, op: str, dtype: torch.dtype) -> None:
    """They give 0 but for a base of 1 or -1. Only a Python number is refused as an exponent."""
    bases, exponents = torch.arange(-2, 3, dtype=dtype), torch.tensor([-1, -2, -3], dtype=dtype)
    for exponent in (exponents.view(-1, 1), *exponents):
        if op == "pow":
            check(device, op, bases, exponent)
        for base in bases.tolist() if op == "__rpow__" else ():
            check(device, op, exponent, base)
    if op == "pow":
        device.check_raises(torch.pow, bases, -1)


@each_op("add sub mul div remainder pow maximum eq lt logical_and bitwise_and atan2 where")
@each_dtype(*STANDARD_DTYPES)
@float32_for_smoke
def test_type_promotion(device: Device, op: str, dtype: torch.dtype) -> None:
    """A 0-dim tensor counts for less than one with dimensions."""
    mask = random_tensor(9, torch.bool)
    condition = [mask] if op == "where" else []
    for other, shape in itertools.product(STANDARD_DTYPES, ((9,), ())):
        pair = random_tensor(9, dtype, -9, 9), random_tensor(shape, other, 1, 3)
        check_if_valid(device, op, *condition, *pair)


@each_op("add sub mul div floor_divide fmod remainder pow eq lt ge bitwise_and", REFLECTED)
@each_dtype(torch.bool, *REAL_DTYPES)
@float32_for_smoke
def test_python_scalars(device: Device, op: str, dtype: torch.dtype) -> None:
    """A kernel that holds the scalar in the tensor's dtype, or in float32, loses some of these."""
    x = torch.cat([random_tensor(20, dtype, 1, 9), random_tensor(20, dtype, -120, 120)])
    if dtype in (torch.int32, torch.int64) and "pow" not in op:
        x[:3] = torch.arange(2**24, 2**24 + 3)
    for scalar in SCALARS:
        if dtype.is_floating_point or type(scalar) is float or fits(scalar, dtype):
            check_if_valid(
                device, op, x.abs() + 1 if op == "__rpow__" and dtype.is_signed else x, scalar
            )


def fits(number: float, dtype: torch.dtype) -> bool:
    low, high = extremes(dtype)
    return bool(low <= number <= high)


@each_dtype(*REAL_DTYPES)
@float32_for_smoke
@pytest.mark.op("clamp")
def test_clamp(device: Device, dtype: torch.dtype) -> None:
    """NaN comes through, from a bound too, and of crossed bounds the upper one wins."""
    x = edge_values(dtype)
    for low, high in ((1, 100), (None, 3), (2, None), (5, 2), (0.5, 2.5)):
        check(device, "clamp", x, low, high)
    check(device, "clamp", x, *(drawn_from_edges(x.shape, dtype) for _ in range(2)))


@each_op("add sub addcmul addcdiv lerp")
@each_dtype(*FLOATS)
@float32_for_smoke
def test_scaled_terms(device: Device, op: str, dtype: torch.dtype) -> None:
    """The steps of an optimizer."""
    x, y, z = (random_tensor((5, 33), dtype, 0.5, 9) for _ in range(3))
    for scale in (0, 1, -1, 0.3, 1e-4, 1000):
        if op == "lerp":
            check(device, op, x, y, scale)
        elif op in ("add", "sub"):
            check(device, op, x, y, alpha=scale)
        else:
            check(device, op, x, y, z, value=scale)


@each_op("add mul div lt where")
@each_dtype(torch.float32, torch.float16, torch.int64)
@float32_for_smoke
def test_broadcasting(device: Device, op: str, dtype: torch.dtype) -> None:
    for shape in (*SHAPES, (2, 2, 1, 2, 2, 1, 2, 2, 2, 2)):
        ones = [(*shape[:dim], 1, *shape[dim + 1 :]) for dim in range(len(shape))]
        for first, second in zip([shape, *ones], [*ones, shape[1:]], strict=True):
            mask = random_tensor(second, torch.bool)
            condition = [mask] if op == "where" else []
            check(device, op, *condition, tame(first, dtype), random_tensor(second, dtype, 1, 9))


@each_op("neg tanh F.gelu add mul gt")
@each_dtype(torch.float32, torch.bfloat16, torch.int8)
@standard
def test_lengths(device: Device, op: str, dtype: torch.dtype) -> None:
    for shape in (*((n,) for n in LENGTHS), *((n, 2) for n in FEW_LENGTHS), (2**20 + 1,)):
        row = tame(shape[-1:], dtype)
        other = [row] if op in ("add", "mul", "gt") else []
        check_if_valid(device, op, tame(shape, dtype), *other)


@each_op(ACTIVATIONS, "abs exp erf sin F.relu")
@each_dtype(*FLOATS)
@standard
def test_gradients_at_kinks_and_in_tails(device: Device, op: str, dtype: torch.dtype) -> None:
    tails = torch.tensor([-1000, -100, -30, 30, 100, 1000]) / (100 if op == "exp" else 1)
    x = torch.cat([torch.arange(-8, 8, 0.25), tails]).to(dtype).view(7, 10)
    for options in options_of(op):
        check_gradients(device, op, x, **options)


def beside_a_cpu_scalar(op: str, x: torch.Tensor, number: float) -> list[torch.Tensor]:
    scalar, function = torch.tensor(number, dtype=x.dtype, device="cpu"), getattr(torch, op)
    return [function(x, scalar), function(scalar, x)]


@each_op("add sub mul div atan2 copysign fmax fmin maximum minimum eq ne lt le gt ge")
@pytest.mark.level("standard")
@pytest.mark.sweep
def test_a_cpu_scalar_on_either_side(device: Device, op: str) -> None:
    """PyTorch lets a 0-dim tensor stay on the CPU, and each kernel must fetch it from there."""
    if not device.has("eager"):
        pytest.skip("needs the feature `eager`")
    device.check(beside_a_cpu_scalar, op, random_tensor((3, 7), torch.float32, 0.25, 2), 0.75)
