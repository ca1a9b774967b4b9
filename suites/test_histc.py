"""torch.histc. A value within rounding of an inner edge may fall on either side of it."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from conformance.api import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    REAL_DTYPES,
    SHAPES,
    SIZES,
    Device,
    assert_same,
    edge_values,
    neighbours,
    random_tensor,
    tensors,
)

pytestmark = pytest.mark.op("histc")
each_dtype = pytest.mark.parametrize("dtype", REAL_DTYPES)
each_float = pytest.mark.parametrize("dtype", FLOAT_DTYPES)
some_for_smoke = pytest.mark.level(
    "standard", smoke={"dtype": [torch.int8, torch.int64, torch.float16, torch.float32]}
)
float32_for_smoke = pytest.mark.level("standard", smoke={"dtype": [torch.float32]})


@each_dtype
@some_for_smoke
def test_given_range(device: Device, dtype: torch.dtype) -> None:
    """Both ends count, and what lies outside does not."""
    x = torch.tensor([[2, 10, 0, 5], [7, 10, 11, 3], [1, 9, 2, 100]], dtype=dtype)
    for bins, low, high in ((4, 2, 10), (1, 2, 10), (3, 0, 10), (7, -3, 11), (5, 20, 30)):
        device.check(torch.histc, x, bins=bins, min=low, max=high)
    device.check(torch.histc, x, bins=4, max=8)
    device.check(torch.histc, random_tensor(50, dtype), bins=5, min=-90)
    device.check(torch.histc, random_tensor(50, dtype), bins=5, min=-90, max=-10)


@each_dtype
@some_for_smoke
def test_automatic_range(device: Device, dtype: torch.dtype) -> None:
    """Any equal bounds ask for the range of the data."""
    for low, high in ((-100, 100), (20, 90), (-90, 0)):
        x = random_tensor((5, 8), dtype, low, high)
        device.check(torch.histc, x, bins=7)
        device.check(torch.histc, x)
        device.check(torch.histc, x, bins=4, min=5, max=5)


@each_dtype
@some_for_smoke
def test_constant_input(device: Device, dtype: torch.dtype) -> None:
    for value in (7, 0, 100):
        for bins in (5, 4, 1):
            device.check(torch.histc, torch.full((6,), value, dtype=dtype), bins=bins)


@each_dtype
@float32_for_smoke
@pytest.mark.sweep
def test_shapes(device: Device, dtype: torch.dtype) -> None:
    for shape in SHAPES:
        x = random_tensor(shape, dtype)
        device.check(torch.histc, x, bins=64, min=-64, max=64)
        device.check(torch.histc, x, bins=63)


@each_dtype
@some_for_smoke
def test_exact_edges(device: Device, dtype: torch.dtype) -> None:
    """No formula rounds here, so an edge belongs to the bin on its right."""
    for bins, low, high in ((4, 0, 8), (8, -32, 32), (64, 0, 64)):
        edges = torch.linspace(low, high, bins + 1)
        edges = edges if dtype.is_signed else edges[edges >= 0]
        x = neighbours(edges[edges != 0].to(dtype))
        device.check(torch.histc, torch.cat([x, x[::3], x.new_zeros(1)]), bins, low, high)


@each_float
def test_inexact_edges(device: Device, dtype: torch.dtype) -> None:
    """Either bin will do, but each value is counted once, and the top one in the last bin."""
    for bins, low, high in ((10, 0, 1), (100, 0, 1), (7, -0.3, 0.9), (49, 1, 50), (3, 0.1, 0.7)):
        edges = torch.linspace(low, high, bins + 1, dtype=torch.float64).to(dtype)
        device.check(torch.histc, edges, bins=bins, min=low, max=high)
        device.check(torch.histc, neighbours(edges), bins=bins, min=low, max=high)
        device.check(torch.histc, edges, bins=bins)


@each_float
def test_ignores_nan_and_infinity(device: Device, dtype: torch.dtype) -> None:
    x = torch.tensor([math.nan, 0.5, math.inf, -0.0, 3, -math.inf, math.nan, 4], dtype=dtype)
    device.check(torch.histc, x, bins=4, min=0, max=4)
    device.check(torch.histc, x, bins=3, min=-2, max=7)
    device.check(torch.histc, torch.full((5,), math.nan, dtype=dtype), bins=3, min=-1, max=1)


@each_dtype
@some_for_smoke
def test_extreme_values_outside_the_range(device: Device, dtype: torch.dtype) -> None:
    x = edge_values(dtype)
    device.check(torch.histc, x, bins=4, min=1, max=65)
    device.check(torch.histc, x, bins=5, min=-100, max=50)


@pytest.mark.parametrize("dtype", INDEX_DTYPES)
def test_whole_range_of_an_integer(device: Device, dtype: torch.dtype) -> None:
    """The span, and the bounds that are asked for, need not fit the dtype."""
    limits = torch.iinfo(dtype)
    low, high = max(limits.min, -(2**40)), min(limits.max, 2**40)
    x = torch.tensor([low, high, 0, 1, high // 3, high, low // 3], dtype=dtype)
    device.check(torch.histc, x, bins=4)
    device.check(torch.histc, x, bins=7, min=low, max=high)
    device.check(torch.histc, x, bins=7, min=-2 * high - 9, max=2 * high + 9)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32, torch.float64])
def test_large_offset_and_small_spread(device: Device, dtype: torch.dtype) -> None:
    offset = {torch.float32: 2**20, torch.int32: 2**30}.get(dtype, 2**45)
    x = (offset + random_tensor(60, torch.int64, -2, 18)).to(dtype)
    device.check(torch.histc, x, bins=8, min=offset, max=offset + 16)
    device.check(torch.histc, x, bins=3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_scales(device: Device, dtype: torch.dtype) -> None:
    for scale in (1e-3, 1e-6, 1e-12, 1e-30, 1e6, 1e12, 1e30):
        x = random_tensor(40, dtype, -2 * scale, 2 * scale)
        device.check(torch.histc, x, bins=6, min=-scale, max=scale)
        device.check(torch.histc, x, bins=6)


@each_float
def test_bounds_that_meet_when_narrowed(device: Device, dtype: torch.dtype) -> None:
    """They differ, so they do not ask for the range of the data."""
    x = torch.tensor([1e-3, -2, 0.5, 3], dtype=dtype)
    for low, high in ((-1e-60, 0), (0, 1e-60), (1, 1 + 2**-40)):
        device.check(torch.histc, x, bins=2, min=low, max=high)


@each_float
def test_range_near_overflow(device: Device, dtype: torch.dtype) -> None:
    top = torch.finfo(dtype).max
    x = torch.tensor([-0.9 * top, 0.1 * top, 0.3 * top, 0.6 * top, 0.9 * top], dtype=dtype)
    device.check(torch.histc, x, bins=4, min=0, max=0.95 * top)
    device.check(torch.histc, x, bins=4)


@each_dtype
@float32_for_smoke
@pytest.mark.sweep
def test_lengths(device: Device, dtype: torch.dtype) -> None:
    for size in SIZES:
        device.check(torch.histc, random_tensor(size, dtype), bins=37, min=-80, max=90)


@each_dtype
@float32_for_smoke
@pytest.mark.sweep
def test_numbers_of_bins(device: Device, dtype: torch.dtype) -> None:
    for bins in filter(None, SIZES):
        device.check(torch.histc, random_tensor(200, dtype), bins=bins, min=-80, max=90)


@each_dtype
@some_for_smoke
def test_large_counts(device: Device, dtype: torch.dtype) -> None:
    """A count is rounded once. Adding ones in the result's dtype stalls."""
    for size in (100, 300, 3000, 40_000):
        device.check(torch.histc, torch.ones(size, dtype=dtype), bins=3, min=0, max=4)


@pytest.mark.level("standard")
def test_counts_past_2_to_the_24(device: Device) -> None:
    device.check(torch.histc, torch.ones(2**24 + 1024), bins=2, min=0, max=4)


def histc_of_each_row(tokens: torch.Tensor, experts: int) -> torch.Tensor:
    return torch.stack([torch.histc(row, experts, 0, experts - 1) for row in tokens.split(1)])


def bincount_of_each_row(tokens: torch.Tensor, experts: int) -> torch.Tensor:
    counts = [torch.bincount(row.long(), minlength=experts) for row in tokens]
    return torch.stack(counts).to(tokens.dtype)


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64, torch.float32])
@pytest.mark.parametrize("experts", [128, 1024])
@float32_for_smoke
@pytest.mark.sweep
def test_expert_counts(device: Device, dtype: torch.dtype, experts: int) -> None:
    """How mixture-of-experts routing counts the tokens that go to each expert."""
    for length in (32, 1024, 16384):
        for rows in (1, 2, 8):
            tokens = random_tensor((rows, length), dtype, 0, experts - 1).floor()
            tokens[:, :2] = torch.tensor([0, experts - 1])
            device.check(histc_of_each_row, tokens, experts, reference=bincount_of_each_row)


@each_dtype
@some_for_smoke
def test_one_bin_for_each_integer(device: Device, dtype: torch.dtype) -> None:
    device.check(torch.histc, torch.arange(128).to(dtype), bins=128, min=0, max=127)


@each_dtype
@float32_for_smoke
@given(
    x=tensors(torch.float64, min_value=-120, max_value=120),
    bins=st.integers(1, 40),
    low=st.integers(-100, 100),
    width=st.integers(1, 100),
)
def test_any_input(
    device: Device, dtype: torch.dtype, x: torch.Tensor, bins: int, low: int, width: int
) -> None:
    x = x if dtype.is_signed else x.abs()
    device.check(torch.histc, x.to(dtype), bins=bins, min=low, max=low + width)


@given(x=tensors(torch.int32, min_value=-(10**6), max_value=10**6), bins=st.integers(1, 200))
def test_counts_sum_to_the_length(device: Device, x: torch.Tensor, bins: int) -> None:
    assert float(device.run(torch.histc, x / 7, bins=bins).sum()) == x.numel()


@given(x=tensors(torch.int32, ndim=1, min_value=0, max_value=15))
def test_agrees_with_bincount(device: Device, x: torch.Tensor) -> None:
    counts = device.run(torch.histc, x.float(), bins=16, min=0, max=16)
    assert_same(counts.long(), torch.bincount(x, minlength=16))


@each_dtype
@some_for_smoke
def test_rejects_a_reversed_range(device: Device, dtype: torch.dtype) -> None:
    """Narrowing the bounds to an integer dtype would put some of these in order."""
    for low, high in ((5, 1), (1, -1), (200, 100), (258, 3), (2**15 + 1, 1), (-1, -200)):
        device.check_raises(torch.histc, torch.ones(3, dtype=dtype), bins=4, min=low, max=high)


@pytest.mark.parametrize("bins", [0, -1])
def test_rejects_too_few_bins(device: Device, bins: int) -> None:
    device.check_raises(torch.histc, torch.ones(3), bins=bins, min=0, max=2)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_rejects_a_bound_that_is_not_finite(device: Device, value: float) -> None:
    bounds = {"min": value, "max": 2} if value < 0 else {"min": 0, "max": value}
    device.check_raises(torch.histc, torch.ones(3), bins=4, **bounds)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_rejects_an_automatic_range_that_is_not_finite(device: Device, value: float) -> None:
    for values in ([1, value, 2], [value], [1, 2] * 1000 + [value]):
        device.check_raises(torch.histc, torch.tensor(values), bins=4)


def test_rejects_out_of_another_dtype(device: Device) -> None:
    device.require("eager")
    device.check_raises(torch.histc, torch.ones(3), bins=4, out=torch.zeros(4, dtype=torch.int32))


def test_rejects_out_on_the_host(device: Device) -> None:
    device.check_raises(torch.histc, torch.ones(3), bins=4, out=device.on_host(torch.zeros(4)))


@pytest.mark.level("exhaustive")
def test_more_than_2_to_the_31_elements(device: Device) -> None:
    device.require("eager", gigabytes=48)
    x = torch.zeros(2**31 + 2, device=device.card)
    x[-2:] = 3
    assert_same(torch.histc(x, bins=2, min=1, max=4), torch.tensor([0.0, 2.0]))
