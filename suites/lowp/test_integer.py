"""Products of int8 matrices, and of floats with int8 or int4 weights."""

from dataclasses import replace
from typing import Any

import pytest
import torch

from conformance.api import Device, Product
from conformance.suites.lowp.serving import at_serving_sizes

SHAPES = [(1, 32, 8), (1, 1024, 96), (3, 136, 40), (17, 264, 24), (33, 64, 136), (130, 520, 72)]
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
each_dtype = pytest.mark.parametrize("dtype", DTYPES)
each_layout = pytest.mark.parametrize("layout", ["usual", "row-major", "column-major", "padded"])
PACKINGS = [(32, 2), (32, 8), (64, 4), (128, 8), (256, 2)]


@pytest.mark.op("_int_mm")
@each_layout
@pytest.mark.sweep
def test_int8_matrices(device: Device, layout: Any) -> None:
    product = Product("_int_mm", 24, 64, 24, torch.int8, layout=layout)
    for rows, inner, columns in SHAPES:
        device.check_product(replace(product, rows=rows, inner=inner, columns=columns))
    device.check_product(replace(product, values="extreme"))
    # Sums pass 2^24 here, so an accumulator of float32 shows.
    device.check_product(replace(product, inner=8192, values="positive"))


def check_weights(device: Device, product: Product) -> None:
    for rows, inner, columns in SHAPES:
        sized = replace(product, rows=rows, inner=inner, columns=columns)
        device.check_product(sized)
        device.check_product(replace(sized, values="random"))
    device.check_product(replace(product, values="positive"))
    device.check_product(replace(product, values="nan"))


@pytest.mark.op("_weight_int8pack_mm")
@each_dtype
@pytest.mark.sweep
def test_int8_weights(device: Device, dtype: torch.dtype) -> None:
    check_weights(device, Product("_weight_int8pack_mm", 5, 256, 64, dtype))


@pytest.mark.op("_weight_int4pack_mm", "_convert_weight_to_int4pack")
@each_dtype
@pytest.mark.parametrize(("group_size", "tiles"), PACKINGS)
@pytest.mark.level("standard", smoke={"group_size": [32], "dtype": [torch.bfloat16]})
@pytest.mark.sweep
def test_int4_weights(device: Device, dtype: torch.dtype, group_size: int, tiles: int) -> None:
    """The packed layout is the backend's own, so its packer and its product are judged together."""
    product = Product("_weight_int4pack_mm", 5, 512, 64, dtype, group_size=group_size, tiles=tiles)
    check_weights(device, product)


@pytest.mark.op("_int_mm")
@each_layout
@pytest.mark.level("standard")
@pytest.mark.sweep
def test_int8_serving_matrices(device: Device, layout: Any) -> None:
    product = Product("_int_mm", 24, 64, 24, torch.int8, layout=layout)
    for each in (*at_serving_sizes(product), replace(product, is_offset=True)):
        device.check_product(each)


def check_served_weights(device: Device, product: Product) -> None:
    """No factor is padded, since some of PyTorch's kernels take only contiguous ones."""
    for sized in at_serving_sizes(product):
        device.check_product(sized)
    device.check_product(replace(product, magnitudes=("usual", "tiny")))
    device.check_product(replace(product, magnitudes=("usual", "huge")))
    device.check_product(replace(product, is_offset=True))


@pytest.mark.op("_weight_int8pack_mm")
@each_dtype
@pytest.mark.level("standard")
@pytest.mark.sweep
def test_int8_serving_weights(device: Device, dtype: torch.dtype) -> None:
    check_served_weights(device, Product("_weight_int8pack_mm", 5, 256, 64, dtype))


@pytest.mark.op("_weight_int4pack_mm", "_convert_weight_to_int4pack")
@pytest.mark.parametrize(
    ("dtype", "group_size", "tiles"),
    [*((torch.bfloat16, *each) for each in PACKINGS), *((each, 32, 2) for each in DTYPES[1:])],
)
@pytest.mark.level("standard")
@pytest.mark.sweep
def test_int4_serving_weights(
    device: Device, dtype: torch.dtype, group_size: int, tiles: int
) -> None:
    product = Product("_weight_int4pack_mm", 5, 512, 64, dtype, group_size=group_size, tiles=tiles)
    check_served_weights(device, product)
