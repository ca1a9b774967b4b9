"""torch.ops.acme.histogram, against a reference in plain torch."""

import pytest
import torch
from acme_device import histogram
from hypothesis import given

from conformance.api import SHAPES, Device, edge_values, random_tensor, tensors

pytestmark = pytest.mark.op("acme::histogram")
DTYPES = (torch.int16, torch.int32, torch.int64)
each_dtype = pytest.mark.parametrize("dtype", DTYPES)


def reference(x: torch.Tensor, bins: int) -> torch.Tensor:
    return (x.reshape(-1, 1) == torch.arange(bins)).sum(0, dtype=torch.int32)


@each_dtype
def test_shapes(device: Device, dtype: torch.dtype) -> None:
    for shape in SHAPES:
        device.check(histogram, random_tensor(shape, dtype, -2, 9), 8, reference=reference)


@each_dtype
def test_drops_values_outside_the_bins(device: Device, dtype: torch.dtype) -> None:
    device.check(histogram, edge_values(dtype), 128, reference=reference)


@each_dtype
def test_large_counts(device: Device, dtype: torch.dtype) -> None:
    ones = torch.ones(2**16 + 1, dtype=dtype)
    device.check(torch.ops.acme.histogram, ones, 2, reference=reference)


@given(x=tensors(DTYPES, min_value=-5, max_value=40))
def test_any_input(device: Device, x: torch.Tensor) -> None:
    device.check(histogram, x, 32, reference=reference)


def test_rejects_floats_and_too_few_bins(device: Device) -> None:
    x = torch.tensor([0, 1])
    device.check(histogram, x, 2, reference=reference)
    device.check_raises(histogram, x.float(), 2)
    device.check_raises(histogram, x, 0)
