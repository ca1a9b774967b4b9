"""torch.bincount. Counts are exact, and weights may be summed in any order."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from conformance.api import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    REAL_DTYPES,
    SIZES,
    Device,
    assert_same,
    edge_values,
    random_tensor,
    tensors,
)

pytestmark = pytest.mark.op("bincount")
each_dtype = pytest.mark.parametrize("dtype", INDEX_DTYPES)
int64_for_smoke = pytest.mark.level("standard", smoke={"dtype": [torch.int64]})
two_for_smoke = pytest.mark.level("standard", smoke={"weights": [torch.uint8, torch.float32]})
WEIGHT_DTYPES = (torch.bool, *REAL_DTYPES)
MAX_BINS = 2**16


def check_counts(device: Device, x: torch.Tensor, weights: torch.Tensor | None = None) -> None:
    """Also with the length given, which is the only form that a static-shape device can run."""
    weighted = () if weights is None else (weights,)
    device.check(torch.bincount, x, *weighted)
    device.check(torch.bincount, x, *weighted, minlength=int(x.max()) + 1 if len(x) else 3)


@each_dtype
def test_counts_the_largest_value(device: Device, dtype: torch.dtype) -> None:
    top = min(torch.iinfo(dtype).max, MAX_BINS)
    check_counts(device, torch.tensor([0, top, 3, top, top - 1], dtype=dtype))


@each_dtype
def test_empty_input(device: Device, dtype: torch.dtype) -> None:
    check_counts(device, torch.empty(0, dtype=dtype))


@pytest.mark.parametrize("weights", WEIGHT_DTYPES)
@two_for_smoke
@pytest.mark.sweep
def test_empty_weights(device: Device, weights: torch.dtype) -> None:
    for dtype in (torch.int8, torch.int16, torch.int64):
        check_counts(device, torch.empty(0, dtype=dtype), torch.empty(0, dtype=weights))


@each_dtype
@int64_for_smoke
def test_minlength(device: Device, dtype: torch.dtype) -> None:
    x = torch.tensor([4, 0, 4, 2, 1, 4], dtype=dtype)
    for minlength in (9, 0, 1, 4, 5, 6, 127, 128, 129, 256, 257, 2**15 + 1, MAX_BINS + 1):
        device.check(torch.bincount, x, minlength=minlength)
        device.check(torch.bincount, x, random_tensor(6, torch.float32), minlength=minlength)


@each_dtype
@pytest.mark.parametrize("weights", WEIGHT_DTYPES)
@int64_for_smoke
@pytest.mark.sweep
def test_weights(device: Device, dtype: torch.dtype, weights: torch.dtype) -> None:
    for size in (23, 5000):
        check_counts(device, random_tensor(size, dtype, 0, 100), random_tensor(size, weights))


@pytest.mark.parametrize("weights", REAL_DTYPES)
@two_for_smoke
def test_extreme_weights(device: Device, weights: torch.dtype) -> None:
    """Alone in its bin a weight comes through exactly, and a NaN corrupts no other bin."""
    values = edge_values(weights)
    if weights.is_floating_point:  # Atomic adders flush subnormals.
        values = values[~((values != 0) & (values.abs() < torch.finfo(weights).smallest_normal))]
    bins = torch.arange(len(values), dtype=torch.int32)
    check_counts(device, bins, values)
    check_counts(device, bins.repeat(3), values.repeat(3))
    check_counts(device, bins % 7, values)


@pytest.mark.parametrize("weights", WEIGHT_DTYPES)
@two_for_smoke
def test_long_sums(device: Device, weights: torch.dtype) -> None:
    """Small whole weights add up exactly in any order, unless the accumulator is too narrow."""
    x = random_tensor(2**16 + 3, torch.int32, 0, 1)
    check_counts(device, x[:9], random_tensor(9, torch.int32, 1, 100).to(weights))
    check_counts(device, x, random_tensor(len(x), torch.int32, 1, 100).to(weights))


@each_dtype
@int64_for_smoke
@pytest.mark.sweep
def test_lengths(device: Device, dtype: torch.dtype) -> None:
    for size in SIZES:
        x = random_tensor(size, dtype, 0, 100)
        device.check(torch.bincount, x)
        device.check(torch.bincount, x, random_tensor(size, torch.float32), minlength=101)


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64])
@pytest.mark.level("standard")
def test_numbers_of_bins(device: Device, dtype: torch.dtype) -> None:
    for bins in (size for size in SIZES if 0 < size <= torch.iinfo(dtype).max + 1):
        x = random_tensor(300, dtype, 0, bins - 1)
        x[[7, -1]] = bins - 1
        check_counts(device, x)
        device.check(torch.bincount, x, random_tensor(300, torch.float32), minlength=bins)


@each_dtype
@int64_for_smoke
def test_everything_in_one_bin(device: Device, dtype: torch.dtype) -> None:
    """The most contention, and counts that no narrow counter holds."""
    for size, value in ((5, 0), (257, 1), (2**16 + 1, 0), (2**17 + 1, 77)):
        check_counts(device, torch.full((size,), value, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_many_elements_in_many_bins(device: Device, dtype: torch.dtype) -> None:
    check_counts(device, torch.tensor([1, 0, 1], dtype=dtype))
    check_counts(device, torch.randperm(MAX_BINS).to(dtype))
    check_counts(device, random_tensor(2**16, dtype, 0, MAX_BINS - 1).sort().values)
    check_counts(device, torch.tensor([2**20 + 1, 0, 2**20 + 1], dtype=dtype))


@each_dtype
@int64_for_smoke
@given(x=tensors(torch.int64, ndim=1, min_value=0, max_value=127), minlength=st.integers(0, 140))
def test_any_input(device: Device, dtype: torch.dtype, x: torch.Tensor, minlength: int) -> None:
    device.check(torch.bincount, x.to(dtype), minlength=minlength)


@pytest.mark.parametrize("weights", FLOAT_DTYPES)
@two_for_smoke
@given(values=tensors(torch.float32, ndim=1, min_value=-1e4, max_value=1e4), bins=st.integers(1, 9))
def test_any_weights(device: Device, weights: torch.dtype, values: torch.Tensor, bins: int) -> None:
    values = torch.where(values.abs() < 1e-30, 0, values)  # Atomic adders flush subnormals.
    x = torch.arange(len(values), dtype=torch.int32) ** 2 % bins
    device.check(torch.bincount, x, values.to(weights), minlength=bins)


@given(x=tensors(INDEX_DTYPES, ndim=1, min_value=0, max_value=99))
def test_counts_sum_to_the_length(device: Device, x: torch.Tensor) -> None:
    assert int(device.run(torch.bincount, x, minlength=100).sum()) == len(x)


@given(x=tensors(torch.int32, ndim=1, min_value=0, max_value=20), cut=st.integers(0, 40))
def test_counts_of_parts_add_up(device: Device, x: torch.Tensor, cut: int) -> None:
    whole, head, tail = (device.run(torch.bincount, t, minlength=21) for t in (x, x[:cut], x[cut:]))
    assert_same(head + tail, whole)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32, torch.int64])
def test_rejects_a_negative_value(device: Device, dtype: torch.dtype) -> None:
    for values in ([1, -1], [torch.iinfo(dtype).min], [1] * 2000 + [-1]):
        device.check_raises(torch.bincount, torch.tensor(values, dtype=dtype), minlength=4)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_rejects_an_input_that_is_no_integer(device: Device, dtype: torch.dtype) -> None:
    device.check_raises(torch.bincount, torch.tensor([0, 1]).to(dtype), minlength=4)


@pytest.mark.parametrize("shape", [(), (2, 2), (1, 3)])
def test_rejects_an_input_that_is_not_1d(device: Device, shape: tuple[int, ...]) -> None:
    device.check_raises(torch.bincount, torch.ones(shape, dtype=torch.int32), minlength=4)


@pytest.mark.parametrize("value", [2**63 - 1, 2**62])
def test_rejects_more_bins_than_can_exist(device: Device, value: int) -> None:
    """The length, or the length in bytes, overflows 64 bits."""
    device.check_raises(torch.bincount, torch.tensor([0, value]), minlength=4)


def test_rejects_a_negative_minlength(device: Device) -> None:
    device.check_raises(torch.bincount, torch.tensor([0, 1]), minlength=-1)


@pytest.mark.parametrize("shape", [(), (0,), (1,), (3,), (2, 1), (2, 2), (2, 0)])
def test_rejects_weights_of_another_shape(device: Device, shape: tuple[int, ...]) -> None:
    device.check_raises(torch.bincount, torch.tensor([0, 1]), torch.ones(shape), minlength=4)


def test_rejects_weights_on_another_card(device: Device) -> None:
    device.check_raises(torch.bincount, torch.tensor([0, 1]), device.on_other_card(torch.ones(2)))


def test_rejects_weights_on_the_host(device: Device) -> None:
    device.check_raises(torch.bincount, torch.tensor([0, 1]), device.on_host(torch.ones(2)))


@pytest.mark.level("exhaustive")
def test_counts_past_2_to_the_24(device: Device) -> None:
    check_counts(device, torch.ones(2**24 + 3, dtype=torch.uint8))


@pytest.mark.level("exhaustive")
def test_values_past_2_to_the_24(device: Device) -> None:
    check_counts(device, torch.tensor([2**24 + 1, 3, 2**24 + 1]))


@pytest.mark.level("exhaustive")
def test_more_than_2_to_the_31_elements(device: Device) -> None:
    device.require("eager", gigabytes=24)
    x = torch.ones(2**31 + 2, dtype=torch.uint8, device=device.card)
    x[-1] = 2
    assert_same(torch.bincount(x), torch.tensor([0, 2**31 + 1, 1]))


@pytest.mark.level("exhaustive")
def test_a_value_past_2_to_the_31(device: Device) -> None:
    device.require("eager", gigabytes=40)
    counts = torch.bincount(torch.tensor([2**31 + 999] * 2, device=device.card))
    assert len(counts) == 2**31 + 1000
    assert_same(counts[-2:], torch.tensor([0, 2]))
