"""Casts among the float8 dtypes, and of `float8_e8m0fnu`, which holds the scales of MX formats."""

import pytest
import torch

from conformance.api import FLOAT8_DTYPES, FLOAT_DTYPES, Device, every_value, neighbours

pytestmark = pytest.mark.op("to", "_to_copy", "copy_", "copy", "cast")
cast = torch.Tensor.to
E8M0 = [torch.float8_e8m0fnu] if hasattr(torch, "float8_e8m0fnu") else []


@pytest.mark.parametrize("target", [*FLOAT8_DTYPES, *E8M0])
@pytest.mark.parametrize("source", [*FLOAT8_DTYPES, *E8M0])
def test_among_float8(device: Device, source: torch.dtype, target: torch.dtype) -> None:
    device.check(cast, every_value(source).reshape(16, 16), target)


@pytest.mark.parametrize("target", FLOAT_DTYPES)
@pytest.mark.parametrize("source", E8M0)
def test_from_scales(device: Device, source: torch.dtype, target: torch.dtype) -> None:
    device.check(cast, every_value(source).reshape(16, 16), target)


@pytest.mark.parametrize("target", E8M0)
@pytest.mark.parametrize("source", FLOAT_DTYPES)
def test_to_scales(device: Device, source: torch.dtype, target: torch.dtype) -> None:
    powers = 2.0 ** torch.arange(-130, 128, dtype=torch.float64)
    near = neighbours(torch.cat([powers, 1.25 * powers, 1.5 * powers]).to(source))
    device.check(cast, near, target)
    device.check(cast, torch.tensor([0, torch.inf, torch.nan, 3, 0.3]).to(source), target)
    if source.itemsize == 2:
        device.check(cast, every_value(source)[: 2**15].reshape(16, -1), target)
