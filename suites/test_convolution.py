"""Convolution, pooling and resampling: each size in turn, and the options in combination."""

import itertools
import random
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pytest
import torch

from conformance.api import Device, InvalidCall, random_tensor
from conformance.suites.common.families import (
    FEW_LENGTHS,
    FLOATS,
    check,
    check_gradients,
    check_if_valid,
    distinct,
    each_dtype,
    each_op,
    float32_for_smoke,
    standard,
    tame,
)

pytestmark = pytest.mark.sweep

CONVOLUTIONS = "F.conv1d F.conv2d F.conv3d F.conv_transpose1d F.conv_transpose2d F.conv_transpose3d"
POOLS = "F.avg_pool1d F.avg_pool2d F.avg_pool3d F.max_pool1d F.max_pool2d F.max_pool3d"
ADAPTIVE_POOLS = POOLS.replace("F.", "F.adaptive_")
EXTENTS = (7, 6, 9)


def dims_of(op: str) -> int:
    return int(op[-2])


def some_of(count: int, **choices: tuple[Any, ...]) -> Iterator[dict[str, Any]]:
    """Combinations of options, the same whatever the seed."""
    combinations = list(itertools.product(*choices.values()))
    for values in random.Random(0).sample(combinations, min(count, len(combinations))):
        yield dict(zip(choices, values, strict=True))


def operands(op: str, dtype: torch.dtype, groups: int = 1, **sizes: int) -> list[torch.Tensor]:
    """The input, the weight and the bias. `length` is the last spatial size."""
    size = {"batch": 2, "inputs": 3, "outputs": 2, "length": 9, "kernel": 3} | sizes
    others = (3 if sizes else 6,) * (dims_of(op) - 1)
    inputs, outputs = size["inputs"] * groups, size["outputs"] * groups
    channels = (inputs, size["outputs"]) if "transpose" in op else (outputs, size["inputs"])
    x = tame((size["batch"], inputs, *others, max(size["length"], size["kernel"])), dtype)
    weight = tame((*channels, *(2,) * len(others), size["kernel"]), dtype)
    return [x, weight, tame(outputs, dtype)]


@each_op(CONVOLUTIONS)
@pytest.mark.parametrize("axis", ["batch", "inputs", "outputs", "length", "kernel"])
@pytest.mark.level("standard", smoke={"op": ["nn.functional.conv1d"]})
def test_each_size(device: Device, op: str, axis: str) -> None:
    most = 300 if axis == "kernel" else {1: 65537, 2: 4097, 3: 257}[dims_of(op)]
    sizes = [size for size in FEW_LENGTHS if size <= most]
    if most == 4097:
        sizes.append(65537)
    for size in sizes:
        small = {"batch": 1, "length": 3} if size > 5000 else {}
        check(device, op, *operands(op, torch.float32, **{**small, axis: size}))


@each_op(CONVOLUTIONS)
@each_dtype(*FLOATS)
@float32_for_smoke
def test_options(device: Device, op: str, dtype: torch.dtype) -> None:
    is_transposed = "transpose" in op
    for options in some_of(
        24,
        stride=(1, 2, 3, (1, 2, 3)[: dims_of(op)]),
        padding=(0, 1, 3) if is_transposed else (0, 1, 3, "same"),
        dilation=(1, 2),
        groups=(1, 2, 4),
        **({"output_padding": (0, 1)} if is_transposed else {}),
    ):
        tensors = operands(op, dtype, options["groups"])
        with suppress(InvalidCall):
            check(device, op, *tensors[: 2 + options["dilation"] % 2], **options)
            check_gradients(device, op, *tensors, **options)


@each_op("F.conv1d F.conv2d")
@each_dtype(*FLOATS)
@standard
def test_kernels_of_their_own(device: Device, op: str, dtype: torch.dtype) -> None:
    """Depthwise, pointwise and 3 by 3 convolutions, as networks use them."""
    for channels, groups, kernel in ((32, 32, 3), (17, 17, 5), (64, 1, 1), (32, 1, 3), (3, 1, 7)):
        x = tame((2, channels, *(14,) * dims_of(op)), dtype)
        weight = tame((channels * 2, channels // groups, *(kernel,) * dims_of(op)), dtype)
        for stride in (1, 2):
            options = {"stride": stride, "padding": kernel // 2, "groups": groups}
            check(device, op, x, weight, **options)
            check_gradients(device, op, x, weight, **options)


@each_op(POOLS)
@each_dtype(*FLOATS)
@float32_for_smoke
def test_pooling_options(device: Device, op: str, dtype: torch.dtype) -> None:
    """All values are negative, so that padding with zeros shows."""
    own: dict[str, tuple[Any, ...]] = {"dilation": (1, 2), "return_indices": (False, True)}
    if "avg" in op:
        own = {"count_include_pad": (False, True)}
        own |= {"divisor_override": (None, None, 5)} if dims_of(op) > 1 else {}
    shape = (2, 3, *EXTENTS[: dims_of(op)])
    for options in some_of(
        24,
        kernel_size=(1, 2, 3, 5),
        stride=(1, 2, 3),
        padding=(0, 1),
        ceil_mode=(False, True),
        **own,
    ):
        with suppress(InvalidCall):
            check(device, op, random_tensor(shape, dtype, -9, -1), **options)
            if dtype == torch.float32:
                check_gradients(device, op, distinct(shape, dtype), **options)


@each_op(POOLS, ADAPTIVE_POOLS)
@standard
def test_pooling_sizes(device: Device, op: str) -> None:
    others = (2,) * (dims_of(op) - 1)
    for size in FEW_LENGTHS[1:]:
        for shape in ((size, 1, *others, 3), (1, size, *others, 3), (1, 2, *others, size)):
            indices = {"return_indices": True} if "max" in op else {}
            check(device, op, tame(shape, torch.float32), 2, **indices)


@each_op(ADAPTIVE_POOLS)
@each_dtype(*FLOATS)
@float32_for_smoke
def test_uneven_windows(device: Device, op: str, dtype: torch.dtype) -> None:
    shape = (2, 3, *EXTENTS[: dims_of(op)])
    for size in (1, 2, 4, 5, 7, 11):
        check(device, op, tame(shape, dtype), size)
        if dtype == torch.float32:
            check_gradients(device, op, distinct(shape, dtype), size)


@each_op("F.interpolate")
@pytest.mark.parametrize(
    "mode", ["nearest", "nearest-exact", "linear", "bilinear", "bicubic", "trilinear"]
)
@each_dtype(*FLOATS)
@float32_for_smoke
def test_resampling(device: Device, op: str, mode: str, dtype: torch.dtype) -> None:
    """The ratios put no sample on the border of two pixels, where rounding would choose."""
    dims = {"linear": 1, "trilinear": 3}.get(mode, 2)
    x = tame((2, 3, *(7, 11, 5)[:dims]), dtype)
    targets = [{"size": size} for size in (2, 4, 16)] + [
        {"scale_factor": s} for s in (2, 0.5, 1.625)
    ]
    for target, corners in itertools.product(targets, [None] if "near" in mode else [False, True]):
        check(device, op, x, mode=mode, align_corners=corners, **target)
        check_gradients(device, op, x, mode=mode, align_corners=corners, **target)
        if dims == 2 and "near" not in mode:
            check_if_valid(
                device, op, x, mode=mode, align_corners=corners, antialias=True, **target
            )
