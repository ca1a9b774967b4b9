"""Casts and copies. `check` spells each as `.to`, a named method, `copy_` and so on, and sends
it to the device, from it and across cards."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from conformance.api import (
    ALL_DTYPES,
    FLOAT8_DTYPES,
    FLOAT_DTYPES,
    INDEX_DTYPES,
    SHAPES,
    SIZES,
    STANDARD_DTYPES,
    Device,
    assert_same,
    edge_values,
    every_value,
    random_tensor,
    rounding_ties,
    tensors,
)

pytestmark = pytest.mark.op("to", "_to_copy", "copy_", "copy", "cast")
cast = torch.Tensor.to
COMMON = [torch.bool, torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float32]

SMOKE_TARGETS = [torch.bool, torch.int64, torch.float16, torch.float32]

# Each width of element, narrowing and widening, and a plain copy of each width.
TYPICAL_PAIRS = [
    (torch.float32, torch.float16),
    (torch.float32, torch.bfloat16),
    (torch.float16, torch.float32),
    (torch.float32, torch.int32),
    (torch.int64, torch.float32),
    (torch.int32, torch.int8),
    (torch.uint8, torch.int64),
    (torch.float32, torch.bool),
    (torch.bool, torch.float32),
    *((dtype, dtype) for dtype in (*COMMON, torch.complex128)),
]
typical_pairs = pytest.mark.parametrize(("source", "target"), TYPICAL_PAIRS)
float32_for_smoke = pytest.mark.level("standard", smoke={"source": [torch.float32]})


def ordinary(
    shape: int | tuple[int, ...], source: torch.dtype, target: torch.dtype
) -> torch.Tensor:
    """Values that both dtypes hold, and so have a defined cast. Some are zero."""
    if target == torch.bool:
        return random_tensor(shape, torch.int8, 0, 2).to(source)
    return random_tensor(shape, source, -100 if target.is_signed else 0, 100)


def as_matrix(values: torch.Tensor) -> torch.Tensor:
    """So that every value meets every layout."""
    return torch.cat([values, values[: -len(values) % 3]]).reshape(3, -1)


@pytest.mark.parametrize("target", ALL_DTYPES)
@pytest.mark.parametrize("source", ALL_DTYPES)
@pytest.mark.level(
    "standard", smoke={"source": [*COMMON, torch.complex64], "target": SMOKE_TARGETS}
)
def test_values(device: Device, source: torch.dtype, target: torch.dtype) -> None:
    device.check(cast, as_matrix(edge_values(source)), target)
    device.check(cast, ordinary((5, 7), source, target), target)
    if source.itemsize <= 2 and source != torch.bool:
        device.check(cast, every_value(source).reshape(16, -1), target)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_copies_of_complex_views(device: Device, dtype: torch.dtype) -> None:
    device.check(cast, random_tensor((3, 4), dtype), dtype)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.float16, torch.float32])
def test_any_nonzero_byte_is_true(device: Device, dtype: torch.dtype) -> None:
    """Such bools come from `view` and from other libraries' masks."""
    device.check(cast, every_value(torch.uint8).view(torch.bool), dtype)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16])
@pytest.mark.parametrize("op", ["add", "mul"])
def test_widening_a_result_that_wrapped(device: Device, dtype: torch.dtype, op: str) -> None:
    """Reading it straight back would hide that it is held in more bits."""
    device.require("eager")
    x, compute = edge_values(dtype), getattr(torch, op)
    moved = x.to(device.card)
    for wide in (torch.int32, torch.float32):
        assert_same(compute(moved, moved).to(wide), compute(x, x).to(wide))


@pytest.mark.parametrize("source", [torch.float32, torch.float64])
@pytest.mark.parametrize("target", [torch.float16, torch.bfloat16, *FLOAT8_DTYPES])
@float32_for_smoke
def test_rounding_ties(device: Device, source: torch.dtype, target: torch.dtype) -> None:
    ties = rounding_ties(source, target)
    device.check(cast, ties[::97], target)
    device.check(cast, ties, target)


@pytest.mark.parametrize("source", [torch.int32, torch.int64, torch.float64])
@pytest.mark.parametrize("target", [*FLOAT_DTYPES, torch.int32, torch.int64])
@pytest.mark.level("standard")
@pytest.mark.sweep
def test_every_magnitude(device: Device, source: torch.dtype, target: torch.dtype) -> None:
    """Random digits at each power of two, for the dtypes that are too wide to enumerate."""
    bits = 31 if source == torch.int32 else 63
    digits = torch.randint(-(2**bits), 2**bits - 1, (64, bits))
    scales = torch.arange(bits)
    values = digits * 0.5 ** (2 * scales.double()) if source.is_floating_point else digits >> scales
    device.check(cast, values.to(source), target)


@typical_pairs
@pytest.mark.level(
    "standard", smoke={"source": [torch.float16], "target": [torch.float16, torch.float32]}
)
@pytest.mark.sweep
def test_shapes(device: Device, source: torch.dtype, target: torch.dtype) -> None:
    for shape in SHAPES:
        device.check(cast, ordinary(shape, source, target), target)


@typical_pairs
@pytest.mark.level("standard", smoke={"source": [torch.float32], "target": [torch.float16]})
@pytest.mark.sweep
def test_lengths(device: Device, source: torch.dtype, target: torch.dtype) -> None:
    for size in (*SIZES, 2**20 + 1):
        device.check(cast, ordinary(size, source, target), target)


@pytest.mark.parametrize("dtype", COMMON)
@pytest.mark.level("standard", smoke={"dtype": [torch.float32]})
def test_large_tensors_arrive(device: Device, dtype: torch.dtype) -> None:
    """A device may store these in tiles, and so copy them in another way than small ones."""
    device.require("eager")
    for shape in ((64, 64), (65, 129), (1025, 257), (3, 128, 96), (2, 64, 17, 33)):
        x = ordinary(shape, dtype, dtype)
        assert_same(x.to(device.card, copy=True), x)


@pytest.mark.parametrize("dtype", STANDARD_DTYPES)
@pytest.mark.level("standard", smoke={"dtype": [torch.float32]})
def test_copy_broadcasts(device: Device, dtype: torch.dtype) -> None:
    device.require("eager")
    for shape in ((), (1,), (4,), (3, 1), (1, 3, 4)):
        source = random_tensor(shape, torch.int32, 0, 100)
        for home in (device.card, "cpu"):
            out = torch.zeros(2, 3, 4, dtype=dtype).to(device.card)
            out.copy_(source.to(home))
            assert_same(out, source.expand(2, 3, 4).to(dtype), on=device.card)


@pytest.mark.parametrize("dtype", STANDARD_DTYPES)
@pytest.mark.level("standard", smoke={"dtype": [torch.float32]})
@given(x=tensors(INDEX_DTYPES + FLOAT_DTYPES))
def test_any_input(device: Device, dtype: torch.dtype, x: torch.Tensor) -> None:
    device.check(cast, x, dtype)


@given(x=tensors([torch.uint8, torch.int8]), wide=st.sampled_from([torch.int32, torch.float32]))
def test_widening_loses_nothing(device: Device, x: torch.Tensor, wide: torch.dtype) -> None:
    assert_same(device.run(cast, device.run(cast, x, wide), x.dtype), x)


def copy_into(out_like: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    return out_like.clone().copy_(source)


@pytest.mark.parametrize("shape", [(2,), (3, 2), (2, 2, 3), (0,)])
def test_rejects_a_copy_of_another_shape(device: Device, shape: tuple[int, ...]) -> None:
    device.require("eager")
    device.check(copy_into, torch.zeros(2, 3), torch.ones(2, 3))
    device.check_raises(copy_into, torch.zeros(2, 3), torch.ones(shape))


def copy_into_repeated(source: torch.Tensor, length: int) -> torch.Tensor:
    return source.new_zeros(1).expand(length).copy_(source[:length])


def test_rejects_a_destination_that_overlaps_itself(device: Device) -> None:
    device.require("eager")
    device.check(copy_into_repeated, torch.tensor([1.0, 2.0, 3.0]), 1)
    device.check_raises(copy_into_repeated, torch.tensor([1.0, 2.0, 3.0]), 3)


@pytest.mark.level("exhaustive")
def test_more_than_2_to_the_31_elements(device: Device) -> None:
    device.require("eager", gigabytes=12)
    x = torch.ones(2**31 + 2, dtype=torch.uint8, device=device.card)
    x[-2:] = 200
    assert_same(x.to(torch.int8)[-3:], torch.tensor([1, -56, -56], dtype=torch.int8))
    assert_same(x.cpu()[-3:], torch.tensor([1, 200, 200], dtype=torch.uint8))
