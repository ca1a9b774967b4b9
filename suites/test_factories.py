"""Ops that make a tensor from numbers: values that a narrower type would lose, and long ranges."""

import pytest
import torch

from conformance.api import REAL_DTYPES, SHAPES, STANDARD_DTYPES, Device, edge_values
from conformance.suites.common.families import (
    FEW_LENGTHS,
    FLOATS,
    check,
    check_if_valid,
    each_dtype,
    each_op,
    float32_for_smoke,
    standard,
    tame,
)

pytestmark = pytest.mark.sweep


@each_op("full full_like fill scalar_tensor")
@each_dtype(*STANDARD_DTYPES)
@float32_for_smoke
def test_every_special_value(device: Device, op: str, dtype: torch.dtype) -> None:
    values = edge_values(dtype).tolist()
    for value in (
        *values[:: len(values) // 12 + 1],
        *values[-8:],
        *values[len(values) // 2 - 3 :][:4],
    ):
        if op in ("full", "scalar_tensor"):
            shape = [(3, 5)] if op == "full" else []
            check(device, op, *shape, value, dtype=dtype, device=device.card)
        else:
            check(device, op, tame((3, 5), dtype), value)


@each_op("zeros ones zeros_like ones_like zero_")
@each_dtype(torch.float32, torch.float16, torch.int64, torch.uint8, torch.bool, torch.complex64)
@float32_for_smoke
def test_shapes(device: Device, op: str, dtype: torch.dtype) -> None:
    for shape in (*SHAPES, *((length,) for length in FEW_LENGTHS)):
        if op in ("zeros", "ones"):
            check(device, op, shape, dtype=dtype, device=device.card)
        else:  # NaN, since zeroing by multiplication would keep it.
            check(
                device, op, torch.full(shape, torch.nan if dtype.is_floating_point else 1).to(dtype)
            )


@each_op("arange")
@each_dtype(*REAL_DTYPES)
@float32_for_smoke
def test_ranges(device: Device, op: str, dtype: torch.dtype) -> None:
    ranges: list[tuple[float, ...]] = [(5,), (3, 3), (2, 100, 7), (100, 1, -9)]
    if dtype.is_floating_point:
        ranges += [(0, 1, 0.125), (-1, 1.05, 0.1), (0, 4097), (5, -5.2, -0.25)]
    if dtype.itemsize >= 4:
        ranges += [(length,) for length in FEW_LENGTHS] + [(2**24 - 2, 2**24 + 5)]
    if dtype == torch.int64:
        ranges += [(2**31 - 2, 2**31 + 3), (2**53 - 2, 2**53 + 5), (0, 2**40, 2**36 + 1)]
    for bounds in ranges:
        check(device, op, *bounds, dtype=dtype, device=device.card)


@each_op("linspace logspace")
@each_dtype(*FLOATS, torch.float64, torch.complex64)
@float32_for_smoke
def test_even_steps(device: Device, op: str, dtype: torch.dtype) -> None:
    for steps in (0, *FEW_LENGTHS):
        for start, end in ((0, 1), (2.5, -1)):
            check(device, op, start, end, steps, dtype=dtype, device=device.card)


@each_op("linspace")
@each_dtype(torch.int8, torch.int32, torch.int64)
@standard
def test_whole_steps(device: Device, op: str, dtype: torch.dtype) -> None:
    """The ends become integers first."""
    for start, end, steps in (
        (0, 100, 5),
        (9, -9, 4),
        (0.9, 8.9, 5),
        (-4.7, 4.2, 3),
        (4.3, -4.9, 9),
    ):
        check(device, op, start, end, steps, dtype=dtype, device=device.card)


@each_op("eye tril_indices triu_indices")
@each_dtype(torch.float32, torch.bool, torch.int32, torch.int64)
@float32_for_smoke
def test_rectangles(device: Device, op: str, dtype: torch.dtype) -> None:
    for rows, columns in ((0, 3), (1, 1), (3, 7), (7, 3), (257, 257), (2, 65537), (65537, 2)):
        for offset in [()] if op == "eye" else [(0,), (2,), (-1,)]:
            check_if_valid(device, op, rows, columns, *offset, dtype=dtype, device=device.card)
