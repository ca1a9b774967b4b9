"""Products of float8 and float4 matrices with scales.

Few cards have every recipe, dtype and option, so each has cases of its own. What a device lacks is
then `unsupported`, and only a refusal of some sizes is a failure.
"""

from dataclasses import replace
from itertools import combinations
from typing import Any

import pytest
import torch

from conformance.api import Device, Product
from conformance.suites.lowp.serving import OPPOSED, at_serving_sizes, with_far_scales

SINGLE = ["per-tensor", "per-row", "1x128+1x128", "1x128+128x128", "128x128+1x128"]
SINGLE += ["mxfp8", "mxfp4", "nvfp4"]
RECIPES = {
    "_scaled_mm": SINGLE,
    "_scaled_mm_v2": [*SINGLE, "nvfp4+per-tensor", "mxfp8-unswizzled", "mxfp4-unswizzled"],
}
# Rows, inner size and columns: decoding steps, ragged tails, several tiles, and long sums.
SHAPES = [(1, 16, 16), (1, 4096, 48), (3, 48, 80), (17, 272, 16), (33, 160, 144), (64, 128, 64)]
SHAPES += [(129, 528, 272), (300, 64, 32), (8, 1040, 400), (2, 14336, 32)]
MODEL_SHAPES = [(1, 4096, 1024), (1024, 512, 1024), (131, 7168, 272)]
# Their names are cut short, since a device that cannot cast to a dtype gets no case that names it.
FACTORS = ["e4m3fn*e4m3fn", "e5m2*e4m3fn", "e4m3fn*e5m2", "e4m3fnuz*e4m3fnuz"]
FACTORS += ["e5m2fnuz*e4m3fnuz", "e4m3fnuz*e5m2fnuz"]
RESULTS: dict[str, torch.dtype | None] = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
    "e4m3fn": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "default": None,
}


def case(op: str, *more: str) -> Any:
    return pytest.param(op, *more, marks=pytest.mark.op(op))


def pairs() -> list[tuple[str, str]]:
    return [(op, recipe) for op in RECIPES if hasattr(torch, op) for recipe in RECIPES[op]]


def usual(op: str, recipe: str) -> Product:
    if "fp4" in recipe and not hasattr(torch, "float4_e2m1fn_x2"):
        pytest.skip(f"torch {torch.__version__} has no float4")
    return Product(op, 35, 288, 48, recipe=recipe, out_dtype=torch.bfloat16)


each_recipe = pytest.mark.parametrize(("op", "recipe"), [case(*pair) for pair in pairs()])


@each_recipe
@pytest.mark.sweep
def test_scaled_shapes(device: Device, op: str, recipe: str) -> None:
    for rows, inner, columns in SHAPES:
        device.check_product(replace(usual(op, recipe), rows=rows, inner=inner, columns=columns))


@each_recipe
@pytest.mark.level("standard")
@pytest.mark.sweep
def test_scaled_values(device: Device, op: str, recipe: str) -> None:
    for values in ("random", "positive", "extreme", "nan"):
        device.check_product(replace(usual(op, recipe), values=values))
    device.check_product(replace(usual(op, recipe), rows=4, inner=4096, values="random"))


@each_recipe
@pytest.mark.level("exhaustive")
@pytest.mark.sweep
def test_scaled_model_sizes(device: Device, op: str, recipe: str) -> None:
    for rows, inner, columns in MODEL_SHAPES:
        sized = replace(usual(op, recipe), rows=rows, inner=inner, columns=columns)
        device.check_product(sized)
        device.check_product(replace(sized, values="random"))


@each_recipe
@pytest.mark.level("standard")
@pytest.mark.sweep
def test_scaled_slices(device: Device, op: str, recipe: str) -> None:
    """Each factor is a part of a wider matrix, as one of several fused projections is."""
    device.check_product(replace(usual(op, recipe), layout="padded"))
    device.check_product(replace(usual(op, recipe), is_offset=True))


@each_recipe
@pytest.mark.level("standard")
@pytest.mark.sweep
def test_scaled_serving_sizes(device: Device, op: str, recipe: str) -> None:
    for product in at_serving_sizes(usual(op, recipe)):
        device.check_product(product)


@each_recipe
@pytest.mark.level("standard")
@pytest.mark.sweep
def test_scaled_far_scales(device: Device, op: str, recipe: str) -> None:
    for product in with_far_scales(usual(op, recipe)):
        device.check_product(product)


@pytest.mark.parametrize(
    ("op", "recipe"), [case(op, recipe) for op, recipe in pairs() if recipe.startswith("per-")]
)
@pytest.mark.level("standard")
@pytest.mark.sweep
def test_scaled_empty(device: Device, op: str, recipe: str) -> None:
    device.check_product(replace(usual(op, recipe), rows=0))
    device.check_product(replace(usual(op, recipe), inner=0))
    device.check_product(replace(usual(op, recipe), columns=0))


def dtype_choices(recipe: str) -> list[tuple[str, str]]:
    results = list(RESULTS)[: 6 if recipe == "per-tensor" else 3]
    if "fp4" in recipe:
        return [("e2m1*e2m1", result) for result in results[1:]]
    others = FACTORS[1 : 6 if recipe.startswith("per-") else 2]
    return [(FACTORS[0], result) for result in results[1:]] + [(f, "bfloat16") for f in others]


@pytest.mark.parametrize(
    ("op", "recipe", "factors", "result"),
    [case(*pair, *choice) for pair in pairs() for choice in dtype_choices(pair[1])],
)
@pytest.mark.level("standard")
@pytest.mark.sweep
def test_scaled_dtypes(device: Device, op: str, recipe: str, factors: str, result: str) -> None:
    product = replace(usual(op, recipe), out_dtype=RESULTS[result])
    if "fp4" not in recipe:
        left, right = (getattr(torch, f"float8_{name}") for name in factors.split("*"))
        product = replace(product, dtype=left, right_dtype=right)
    for values in ("exact", "random", "extreme"):
        device.check_product(replace(product, values=values))


def option_choices(op: str, recipe: str) -> list[tuple[str, str]]:
    """Lists each set of options that PyTorch allows, with each result that it changes."""
    names = ["bias", *([] if "fp4" in recipe else ["use_fast_accum"])]
    if recipe == "per-tensor":
        names.append("contraction_dim" if op.endswith("v2") else "scale_result")
    found = []
    for chosen in (each for count in (1, 2, 3) for each in combinations(names, count)):
        results = ["bfloat16"]
        results += ["float16"] if chosen == ("bias",) else []
        results += ["e4m3fn"] if recipe == "per-tensor" else []
        found += [("+".join(chosen), result) for result in results]
    return found


each_option = pytest.mark.parametrize(
    ("op", "recipe", "options", "result"),
    [case(*pair, *choice) for pair in pairs() for choice in option_choices(*pair)],
)


@each_option
@pytest.mark.level("standard", smoke={"recipe": ["per-tensor"]})
@pytest.mark.sweep
def test_scaled_options(device: Device, op: str, recipe: str, options: str, result: str) -> None:
    product = replace(usual(op, recipe), options=(*options.split("+"),), out_dtype=RESULTS[result])
    device.check_product(product)
    device.check_product(replace(product, rows=1, inner=1024, columns=144, values="random"))


@each_option
@pytest.mark.level("standard")
@pytest.mark.sweep
def test_scaled_serving_options(
    device: Device, op: str, recipe: str, options: str, result: str
) -> None:
    """An option often selects another kernel, which has tiles and pointers of its own."""
    product = replace(usual(op, recipe), options=(*options.split("+"),), out_dtype=RESULTS[result])
    # Large calls are costly, so the options meet them all together, which is the last choice.
    if (options, result) == option_choices(op, recipe)[-1] or (
        recipe.startswith("per-") and (options, result) == ("bias", "bfloat16")
    ):
        for sized in at_serving_sizes(product):
            device.check_product(sized)
    for magnitudes in OPPOSED:  # These cancel, so the bias and the sums both show.
        device.check_product(
            replace(product, magnitudes=magnitudes, is_offset=True, is_varied=False)
        )
