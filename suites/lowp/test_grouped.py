"""Grouped products, as the experts of a model make them: forward, and for both gradients."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pytest
import torch

from conformance.api import Device, Product
from conformance.suites.lowp.serving import at_serving_sizes, with_far_scales

CUTS = ["rows", "inner", "columns", "batch"]
# Even groups, uneven ones, empty ones at each end and between, one alone, and many small ones.
GROUPS = [(32, 32), (1, 130, 47, 7), (0, 40, 0, 0, 129, 0), (50,), (3, 0, 1, 2) * 17]
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
MX = [("mxfp8", "rows"), ("mxfp8", "inner")]
SCALED = {
    "_scaled_grouped_mm": [*(("per-row", cut) for cut in CUTS), *MX],
    "_scaled_grouped_mm_v2": [
        *(("per-row", cut) for cut in CUTS),
        *MX,
        *((recipe, "rows") for recipe in ("mxfp4", "nvfp4+per-tensor")),
    ],
}
SCALED_CASES = [
    pytest.param(op, recipe, cut, marks=pytest.mark.op(op))
    for op in SCALED
    if hasattr(torch, op)
    for recipe, cut in SCALED[op]
]
plain_op = pytest.mark.op("_grouped_mm")
each_cut = pytest.mark.parametrize("cut", CUTS if hasattr(torch, "_grouped_mm") else [])


def with_each_grouping(product: Product) -> Iterator[Product]:
    for groups in GROUPS:
        yield replace(product, groups=groups)
    uneven = replace(product, groups=GROUPS[1])
    yield replace(uneven, rows=1, inner=1040, columns=16)
    yield replace(uneven, values="random")
    yield replace(uneven, values="nan")  # It must stay in its own group.
    if product.cut != "batch":
        yield replace(uneven, spare=20)


@plain_op
@each_cut
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.level("standard", smoke={"dtype": [torch.bfloat16]})
@pytest.mark.sweep
def test_groups(device: Device, cut: Any, dtype: torch.dtype) -> None:
    for product in with_each_grouping(Product("_grouped_mm", 19, 72, 40, dtype, cut=cut)):
        device.check_product(product)


@plain_op
@each_cut
@pytest.mark.parametrize("layout", ["row-major", "column-major", "padded"])
@pytest.mark.level("standard")
@pytest.mark.sweep
def test_group_layouts(device: Device, cut: Any, layout: Any) -> None:
    product = Product("_grouped_mm", 19, 72, 40, torch.bfloat16, cut=cut, layout=layout)
    device.check_product(replace(product, groups=GROUPS[1]))
    device.check_product(replace(product, groups=GROUPS[2], out_dtype=torch.bfloat16))
    device.check_product(replace(product, groups=GROUPS[1], is_offset=True))


@plain_op
@each_cut
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.level("standard")
@pytest.mark.sweep
def test_group_gradients(device: Device, cut: Any, dtype: torch.dtype) -> None:
    product = Product("_grouped_mm", 24, 72, 40, dtype, cut=cut, gradients=True)
    for groups in GROUPS[:4]:
        device.check_product(replace(product, groups=groups))
    device.check_product(replace(product, groups=GROUPS[1], values="random", layout="row-major"))
    device.check_product(replace(product, groups=GROUPS[1], is_offset=True))


@plain_op
@each_cut
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.level("standard")
@pytest.mark.sweep
def test_group_serving_sizes(device: Device, cut: Any, dtype: torch.dtype) -> None:
    for product in at_serving_sizes(Product("_grouped_mm", 1, 1, 1, dtype, cut=cut, groups=(3, 5))):
        device.check_product(product)


@plain_op
@each_cut
@pytest.mark.level("standard")
@pytest.mark.sweep
def test_group_serving_gradients(device: Device, cut: Any) -> None:
    """Exact values would be so sparse at these sizes that a gradient would be nearly all zeros."""
    product = Product("_grouped_mm", 1, 1, 1, torch.bfloat16, cut=cut, groups=(3, 5))
    for sized in at_serving_sizes(replace(product, gradients=True, values="random")):
        device.check_product(sized)


@pytest.mark.parametrize(("op", "recipe", "cut"), SCALED_CASES)
@pytest.mark.sweep
def test_scaled_groups(device: Device, op: str, recipe: str, cut: Any) -> None:
    for product in with_each_grouping(Product(op, 19, 160, 48, recipe=recipe, cut=cut)):
        device.check_product(product)


@pytest.mark.parametrize(("op", "recipe", "cut"), SCALED_CASES)
@pytest.mark.level("standard")
@pytest.mark.sweep
def test_scaled_group_options(device: Device, op: str, recipe: str, cut: Any) -> None:
    """PyTorch takes no `bias` and no `scale_result` here, and no result but bfloat16."""
    product = Product(op, 130, 256, 144, recipe=recipe, cut=cut, groups=GROUPS[1])
    device.check_product(replace(product, out_dtype=torch.bfloat16))
    if recipe == "per-row":
        fast = replace(product, options=("use_fast_accum",))
        device.check_product(fast)
        device.check_product(replace(fast, out_dtype=torch.bfloat16, values="random"))


@pytest.mark.parametrize(("op", "recipe", "cut"), SCALED_CASES)
@pytest.mark.level("standard")
@pytest.mark.sweep
def test_scaled_group_serving_sizes(device: Device, op: str, recipe: str, cut: Any) -> None:
    for product in at_serving_sizes(Product(op, 1, 1, 1, recipe=recipe, cut=cut, groups=(3, 5))):
        device.check_product(product)
        if recipe == "per-row":
            device.check_product(replace(product, options=("use_fast_accum",)))


@pytest.mark.parametrize(("op", "recipe", "cut"), SCALED_CASES)
@pytest.mark.level("standard")
@pytest.mark.sweep
def test_scaled_group_far_scales(device: Device, op: str, recipe: str, cut: Any) -> None:
    for product in with_far_scales(
        Product(op, 19, 160, 48, recipe=recipe, cut=cut, groups=(7, 40))
    ):
        device.check_product(product)


@pytest.mark.parametrize(("op", "recipe", "cut"), SCALED_CASES)
@pytest.mark.level("standard")
@pytest.mark.sweep
def test_scaled_group_slices(device: Device, op: str, recipe: str, cut: Any) -> None:
    product = Product(op, 19, 160, 48, recipe=recipe, cut=cut, groups=GROUPS[1])
    device.check_product(replace(product, is_offset=True))
    if recipe == "per-row":  # CUDA's kernels for block scales are given no strides.
        padded = replace(product, layout="padded")
        device.check_product(padded)
        device.check_product(replace(padded, is_offset=True, options=("use_fast_accum",)))
