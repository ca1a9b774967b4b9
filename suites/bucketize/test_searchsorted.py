"""torch.searchsorted: bucketize, with a row of boundaries for each row, `side` and `sorter`."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from conformance.api import (
    FLOAT_DTYPES,
    REAL_DTYPES,
    SIZES,
    Device,
    assert_same,
    edge_values,
    random_tensor,
    tensors,
)
from conformance.suites.bucketize.boundaries import extremes, increasing, probes

pytestmark = pytest.mark.op("searchsorted")
each_dtype = pytest.mark.parametrize("dtype", REAL_DTYPES)
float32_for_smoke = pytest.mark.level("standard", smoke={"dtype": [torch.float32]})

# Of the sequence, and of the values.
SHAPE_PAIRS = [
    ((3, 6), (3, 4)),
    ((6,), (5,)),
    ((6,), (2, 3, 4)),
    ((6,), ()),
    ((2, 3, 5), (2, 3, 7)),
    ((2, 3, 2, 5), (2, 3, 2, 1)),
    ((1, 1), (1, 3)),
    ((4, 1), (4, 4)),
    ((0,), (3,)),
    ((2, 0), (2, 3)),
    ((2, 3), (2, 0)),
    ((0, 3), (0, 2)),
    ((300, 33), (300, 5)),
]


def with_ties(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return random_tensor(shape, torch.int32, 0, 9).to(dtype)


@each_dtype
@float32_for_smoke
def test_sides(device: Device, dtype: torch.dtype) -> None:
    sequence = torch.tensor([1, 2, 2, 2, 5, 7, 7, 9], dtype=dtype)
    x = torch.tensor([7, 2, 0, 9, 10, 1, 3], dtype=dtype)
    for side in ({}, {"right": True}, {"side": "left"}, {"side": "right"}):
        device.check(torch.searchsorted, sequence, x, **side)
        device.check(torch.searchsorted, sequence, x, out_int32=True, **side)
        for number in (2, 2.5, 7.0):
            device.check(torch.searchsorted, sequence, number, **side)
    device.check(torch.searchsorted, sequence, x, side="right", right=True)


@each_dtype
@float32_for_smoke
@pytest.mark.sweep
def test_rows(device: Device, dtype: torch.dtype) -> None:
    for rows, shape in SHAPE_PAIRS:
        sequence, x = with_ties(rows, dtype).sort().values, with_ties(shape, dtype)
        device.check(torch.searchsorted, sequence, x)
        device.check(torch.searchsorted, sequence, x, right=True)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float16, torch.float32])
@float32_for_smoke
@pytest.mark.sweep
def test_sorter(device: Device, dtype: torch.dtype) -> None:
    for rows, shape in SHAPE_PAIRS:
        sequence, x = with_ties(rows, dtype), with_ties(shape, dtype)
        for side in ("left", "right"):
            device.check(torch.searchsorted, sequence, x, side=side, sorter=sequence.argsort())
    sequence = with_ties((9,), dtype)
    device.check(torch.searchsorted, sequence, 4, sorter=sequence.argsort())


@each_dtype
@float32_for_smoke
@pytest.mark.sweep
def test_extreme_sequences(device: Device, dtype: torch.dtype) -> None:
    for right in (False, True):
        device.check(torch.searchsorted, extremes(dtype), edge_values(dtype), right=right)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@float32_for_smoke
def test_nan_in_the_sequence(device: Device, dtype: torch.dtype) -> None:
    """It leaves its own row undefined, and no other."""
    sequence = torch.tensor([[1, 3, math.nan], [1, 3, 5]], dtype=dtype)
    x = torch.tensor([0, 2, 4, math.inf, math.nan], dtype=dtype)
    device.check(torch.searchsorted, sequence, x.repeat(2, 1))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64, torch.float32])
@pytest.mark.parametrize("sequence", [torch.int8, torch.int64, torch.float16, torch.float32])
@float32_for_smoke
@pytest.mark.sweep
def test_sequence_of_another_dtype(
    device: Device, dtype: torch.dtype, sequence: torch.dtype
) -> None:
    device.check(torch.searchsorted, extremes(sequence), edge_values(dtype))


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32])
@pytest.mark.level("standard")
def test_sequence_lengths(device: Device, dtype: torch.dtype) -> None:
    for size in SIZES:
        sequence = increasing(size, dtype)
        x = probes(torch.cat([sequence[:: size // 20 + 1], sequence[-1:]]))
        shuffled = sequence[torch.randperm(len(sequence))]
        device.check(torch.searchsorted, shuffled, x, sorter=shuffled.argsort())
        rows = with_ties((size, 3), dtype).sort().values if size <= 2049 else increasing(9, dtype)
        device.check(torch.searchsorted, rows, with_ties((size, 2), dtype), right=True)


@given(x=tensors(torch.int32, min_size=1), side=st.sampled_from(["left", "right"]))
def test_any_sequence(device: Device, x: torch.Tensor, side: str) -> None:
    sequence = torch.atleast_1d(x)
    device.check(torch.searchsorted, sequence.sort().values, x, side=side)
    device.check(torch.searchsorted, sequence, x, side=side, sorter=sequence.argsort())


@given(x=tensors(torch.int32, ndim=1, min_value=-5, max_value=5))
def test_the_sides_span_the_equal_elements(device: Device, x: torch.Tensor) -> None:
    left = device.run(torch.searchsorted, x.sort().values, x, side="left")
    right = device.run(torch.searchsorted, x.sort().values, x, side="right")
    assert_same((right - left).long(), (x[:, None] == x).sum(1))


@pytest.mark.parametrize("index", [3, -1, 2**22])
def test_rejects_a_sorter_out_of_range(device: Device, index: int) -> None:
    sorter = torch.tensor([0, 1, index])
    device.check_raises(torch.searchsorted, torch.arange(3.0), torch.tensor([2.5]), sorter=sorter)
    device.check_raises(torch.searchsorted, torch.arange(3.0), 2.5, sorter=sorter)


@pytest.mark.parametrize("shape", [(2,), (4,), (1, 3)])
def test_rejects_a_sorter_of_another_shape(device: Device, shape: tuple[int, ...]) -> None:
    sorter = torch.zeros(shape, dtype=torch.int64)
    device.check_raises(torch.searchsorted, torch.arange(3.0), torch.ones(2), sorter=sorter)


@pytest.mark.parametrize("sorter", [torch.int32, torch.float32])
def test_rejects_a_sorter_of_another_dtype(device: Device, sorter: torch.dtype) -> None:
    order = torch.arange(3).to(sorter)
    device.check_raises(torch.searchsorted, torch.arange(3.0), torch.ones(2), sorter=order)


def test_rejects_a_sorter_on_the_host(device: Device) -> None:
    sorter = device.on_host(torch.arange(3))
    device.check_raises(torch.searchsorted, torch.arange(3.0), torch.ones(2), sorter=sorter)


@pytest.mark.parametrize("shape", [(), (2,), (3, 2), (1, 2), (2, 1, 2)])
def test_rejects_rows_that_do_not_match(device: Device, shape: tuple[int, ...]) -> None:
    device.check_raises(torch.searchsorted, torch.arange(6.0).reshape(2, 3), torch.ones(shape))


def test_rejects_a_0_dim_sequence(device: Device) -> None:
    device.check_raises(torch.searchsorted, torch.tensor(1.0), torch.ones(2))


def test_rejects_an_unknown_side(device: Device) -> None:
    device.check_raises(torch.searchsorted, torch.arange(3.0), torch.ones(2), side="middle")


def test_rejects_sides_that_disagree(device: Device) -> None:
    sequence, x = torch.arange(3.0), torch.ones(2)
    device.check_raises(torch.searchsorted, sequence, x, side="left", right=True)


def test_rejects_values_on_another_card(device: Device) -> None:
    device.check_raises(torch.searchsorted, torch.arange(3.0), device.on_other_card(torch.ones(2)))
