"""torch.bucketize. Each value has one right bucket, unless the boundaries are out of order."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from conformance.api import (
    FLOAT_DTYPES,
    REAL_DTYPES,
    SHAPES,
    SIZES,
    Device,
    edge_values,
    random_tensor,
    tensors,
)
from conformance.suites.bucketize.boundaries import extremes, increasing, probes

pytestmark = pytest.mark.op("bucketize")
each_dtype = pytest.mark.parametrize("dtype", REAL_DTYPES)
float32_for_smoke = pytest.mark.level("standard", smoke={"dtype": [torch.float32]})


def check_both_sides(device: Device, x: torch.Tensor | float, boundaries: torch.Tensor) -> None:
    device.check(torch.bucketize, x, boundaries)
    device.check(torch.bucketize, x, boundaries, right=True)


@each_dtype
@pytest.mark.parametrize("right", [False, True])
@pytest.mark.parametrize("out_int32", [False, True])
@float32_for_smoke
def test_ties(device: Device, dtype: torch.dtype, right: bool, out_int32: bool) -> None:
    boundaries = torch.tensor([1, 3, 5, 7, 9], dtype=dtype)
    x = torch.tensor([[3, 6, 9, 1], [10, 0, 5, 2], [8, 7, 4, 120]], dtype=dtype)
    device.check(torch.bucketize, x, boundaries, out_int32=out_int32, right=right)
    if right:
        device.check(torch.bucketize, x.flatten(), boundaries, out_int32=out_int32, right=True)


@each_dtype
def test_extreme_values(device: Device, dtype: torch.dtype) -> None:
    boundaries = extremes(dtype)
    check_both_sides(device, torch.cat([edge_values(dtype), probes(boundaries)]), boundaries)
    check_both_sides(device, edge_values(dtype), boundaries[1:-1:5])


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_nan_goes_last(device: Device, dtype: torch.dtype) -> None:
    x = torch.tensor([1, math.nan, 2, math.inf, -math.inf, -math.nan, -0.0, 0], dtype=dtype)
    for boundaries in ([0, 1, 2, 3], [1], [-math.inf, -0.0, math.inf], range(100)):
        check_both_sides(device, x, torch.tensor(boundaries, dtype=dtype))


@each_dtype
@float32_for_smoke
@pytest.mark.sweep
def test_duplicate_boundaries(device: Device, dtype: torch.dtype) -> None:
    x = torch.arange(11).to(dtype)
    for boundaries in ([1, 2, 2, 3, 3, 4, 9, 9], [5] * 7, [0] * 40 + [5] * 41 + [10] * 42):
        check_both_sides(device, x, torch.tensor(boundaries, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32])
def test_unsorted_boundaries(device: Device, dtype: torch.dtype) -> None:
    """Any bucket that exists will do. The report says which the device chose."""
    for boundaries in ([3, 1, 2, 8, 4, 5, 0], [1, 2, 3, 6, 4, 5]):
        check_both_sides(device, torch.arange(10).to(dtype), torch.tensor(boundaries, dtype=dtype))


@each_dtype
@float32_for_smoke
@pytest.mark.sweep
def test_number_for_a_tensor(device: Device, dtype: torch.dtype) -> None:
    boundaries = torch.tensor([1, 3, 5, 7, 100], dtype=dtype)
    for number in (3, 0, 101, 3.0, 2.5, 3.5, 0.5, -0.5, 1e6, math.inf, math.nan):
        check_both_sides(device, number, boundaries)
    device.check(torch.bucketize, 5, boundaries, out_int32=True)


@each_dtype
@pytest.mark.parametrize("boundaries", REAL_DTYPES)
@pytest.mark.level("standard", smoke={"boundaries": [torch.float32]})
@pytest.mark.sweep
def test_mixed_dtypes(device: Device, dtype: torch.dtype, boundaries: torch.dtype) -> None:
    """Neither side may be cast to the other's dtype."""
    check_both_sides(device, edge_values(dtype), extremes(boundaries))


@each_dtype
@float32_for_smoke
@pytest.mark.sweep
def test_shapes(device: Device, dtype: torch.dtype) -> None:
    for shape in SHAPES:
        device.check(torch.bucketize, random_tensor(shape, dtype), increasing(9, dtype))


@each_dtype
@float32_for_smoke
@pytest.mark.sweep
def test_lengths(device: Device, dtype: torch.dtype) -> None:
    for size in SIZES:
        x, boundaries = random_tensor(size, dtype), increasing(12, dtype)
        device.check(torch.bucketize, x, boundaries, right=size % 2 == 0)


@each_dtype
@float32_for_smoke
@pytest.mark.sweep
def test_numbers_of_boundaries(device: Device, dtype: torch.dtype) -> None:
    most = 256**dtype.itemsize // 8 if dtype.itemsize == 2 else 256**dtype.itemsize
    for count in (size for size in SIZES if size <= most):
        boundaries = increasing(count, dtype)
        some = torch.cat([boundaries[:2], boundaries[:: count // 30 + 1], boundaries[-2:]])
        device.check(torch.bucketize, probes(some), boundaries, right=count % 4 in (0, 1))


@each_dtype
@float32_for_smoke
@given(x=tensors(torch.int8), edges=tensors(torch.int8, ndim=1), right=st.booleans())
def test_any_input(
    device: Device, dtype: torch.dtype, x: torch.Tensor, edges: torch.Tensor, right: bool
) -> None:
    device.check(torch.bucketize, x.to(dtype), edges.to(dtype).sort().values, right=right)


@given(x=tensors(torch.float32), edges=tensors(torch.float32, ndim=1), right=st.booleans())
def test_any_float(device: Device, x: torch.Tensor, edges: torch.Tensor, right: bool) -> None:
    device.check(torch.bucketize, x, edges[~edges.isnan()].unique(), right=right)


@given(x=tensors(torch.int32, ndim=1), edges=tensors(torch.int32, ndim=1))
def test_order_is_kept(device: Device, x: torch.Tensor, edges: torch.Tensor) -> None:
    buckets = device.run(torch.bucketize, x.sort().values, edges.unique()).tolist()
    assert buckets == sorted(buckets)


@pytest.mark.parametrize("shape", [(), (1, 3), (2, 2)])
def test_rejects_boundaries_that_are_not_1d(device: Device, shape: tuple[int, ...]) -> None:
    device.check_raises(torch.bucketize, torch.ones(2, 2), torch.ones(shape))


def test_rejects_complex_values(device: Device) -> None:
    device.require("eager")
    x = torch.ones(2, dtype=torch.complex64)
    device.check_raises(torch.bucketize, x, x)


@pytest.mark.parametrize(
    ("out", "out_int32"), [(torch.int32, False), (torch.int64, True), (torch.float32, False)]
)
def test_rejects_out_of_another_dtype(device: Device, out: torch.dtype, out_int32: bool) -> None:
    device.require("eager")
    x, wrong = torch.ones(2), torch.zeros(2, dtype=out)
    device.check_raises(torch.bucketize, x, torch.arange(3.0), out_int32=out_int32, out=wrong)


def test_rejects_boundaries_on_the_host(device: Device) -> None:
    device.check_raises(torch.bucketize, torch.ones(2), device.on_host(torch.arange(3.0)))


def test_rejects_boundaries_on_another_card(device: Device) -> None:
    device.check_raises(torch.bucketize, torch.ones(2), device.on_other_card(torch.arange(3.0)))


@pytest.mark.level("exhaustive")
def test_buckets_past_2_to_the_24(device: Device) -> None:
    x = torch.tensor([2**24 + 1, 5, 2**24 + 3], dtype=torch.int32)
    device.check(torch.bucketize, x, torch.arange(2**24 + 5, dtype=torch.int32))


@pytest.mark.level("exhaustive")
def test_more_than_2_to_the_31_elements(device: Device) -> None:
    device.require("eager", gigabytes=40)
    x = torch.zeros(2**31 + 2, dtype=torch.uint8, device=device.card)
    x[-1] = 9
    boundaries = torch.tensor([1, 5], dtype=torch.uint8, device=device.card)
    assert torch.bucketize(x, boundaries, out_int32=True)[-2:].tolist() == [0, 2]
