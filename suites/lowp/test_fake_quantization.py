"""Fake quantization, as training for int8 and int4 uses it: each form, with its gradients."""

import math
from collections.abc import Iterator
from itertools import product

import pytest
import torch

from conformance.api import FLOAT_DTYPES, Device, random_tensor

# The least level, the greatest, and a zero point.
GRIDS = [(-128, 127, 0), (0, 255, 127), (0, 15, 8), (-8, 7, -3), (0, 65535, 1000)]
SHAPES = [(1,), (7,), (33, 65), (2, 3, 4, 5), (1025,), (0, 3)]
CHANNELS = [((5, 7), 0), ((5, 7), 1), ((2, 3, 4, 5), 1), ((2, 3, 33), 2), ((1, 130), 0), ((9,), 0)]
each_dtype = pytest.mark.parametrize("dtype", FLOAT_DTYPES)
float32_for_smoke = pytest.mark.level("standard", smoke={"dtype": [torch.float32]})


def around(
    shape: tuple[int, ...], scale: float, grid: tuple[int, int, int], dtype: torch.dtype
) -> torch.Tensor:
    """Draws values of which about a third lie beyond the grid's ends."""
    first, last, zero = grid
    beyond = (last - first) / 4
    levels = random_tensor(shape, torch.float64, first - beyond, last + beyond)
    return ((levels - zero) * scale).to(dtype)


def per_tensor_calls(dtype: torch.dtype) -> Iterator[tuple[torch.Tensor, float, int, int, int]]:
    for shape, grid in zip(SHAPES, GRIDS * 2, strict=False):
        yield around(shape, 0.037, grid, dtype), 0.037, grid[2], *grid[:2]
    ties = (torch.arange(-80, 80) / 16).to(dtype)
    yield ties, 0.25, 0, -8, 7
    yield ties, 0.25, 3, 0, 15
    yield torch.tensor([0, -0.0, 1e-7, 6e4, -6e4]).to(dtype), 0.1, 2, 0, 255


@pytest.mark.op("fake_quantize_per_tensor_affine")
@each_dtype
@pytest.mark.parametrize("given_as", ["numbers", "tensors"])
@float32_for_smoke
def test_fake_per_tensor(device: Device, dtype: torch.dtype, given_as: str) -> None:
    for x, scale, zero, first, last in per_tensor_calls(dtype):
        tensors = torch.tensor([scale]), torch.tensor([zero], dtype=torch.int32)
        rest = *(tensors if given_as == "tensors" else (scale, zero)), first, last
        device.check(torch.fake_quantize_per_tensor_affine, x, *rest)
        device.check_gradients(torch.fake_quantize_per_tensor_affine, x.requires_grad_(), *rest)


@pytest.mark.op("fake_quantize_per_tensor_affine", "fake_quantize_per_channel_affine")
@pytest.mark.parametrize("per", ["tensor", "channel"])
@pytest.mark.level("standard")
def test_fake_clamps_huge_values(device: Device, per: str) -> None:
    """A kernel that casts to an integer before it clamps takes these to the wrong end."""
    x = torch.tensor([[1e10, -1e10, 1e30, -1e30, math.inf, -math.inf]])
    if per == "tensor":
        device.check(torch.fake_quantize_per_tensor_affine, x, 0.1, 2, 0, 255)
    else:
        grid = torch.tensor([0.1]), torch.tensor([2], dtype=torch.int32)
        device.check(torch.fake_quantize_per_channel_affine, x, *grid, 0, 0, 255)


def per_channel_calls(
    dtype: torch.dtype,
) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor, int, int, int]]:
    for (shape, axis), grid in zip(CHANNELS, GRIDS * 2, strict=False):
        scales = random_tensor(shape[axis], torch.float32, 0.02, 0.06)
        zeros = grid[2] + random_tensor(shape[axis], torch.float32, 0, 4)
        yield around(shape, 0.04, grid, dtype), scales, zeros, axis, *grid[:2]


@pytest.mark.op("fake_quantize_per_channel_affine")
@each_dtype
@pytest.mark.parametrize("zero_point", [torch.int32, torch.float32, torch.float16])
@float32_for_smoke
@pytest.mark.sweep
def test_fake_per_channel(device: Device, dtype: torch.dtype, zero_point: torch.dtype) -> None:
    for x, scales, zeros, *sizes in per_channel_calls(dtype):
        rest = scales, zeros.to(zero_point), *sizes
        device.check(torch.fake_quantize_per_channel_affine, x, *rest)
        device.check_gradients(torch.fake_quantize_per_channel_affine, x.requires_grad_(), *rest)


@pytest.mark.op("_fake_quantize_learnable_per_tensor_affine")
@pytest.mark.parametrize("grad_factor", [1.0, 0.125])
def test_learnable_per_tensor(device: Device, grad_factor: float) -> None:
    function = torch._fake_quantize_learnable_per_tensor_affine
    for x, scale, zero, *ends in list(per_tensor_calls(torch.float32))[:-1]:
        # A zero point that is being learnt is rounded, and may have left the grid.
        for learnt in (zero + 0.3, ends[1] + 2.0) if x.numel() else ():
            tensors = x, torch.tensor([scale]), torch.tensor([learnt])
            device.check(function, *tensors, *ends, grad_factor)
            leaves = (each.clone().requires_grad_() for each in tensors)
            device.check_gradients(function, *leaves, *ends, grad_factor)


@pytest.mark.op("_fake_quantize_learnable_per_channel_affine")
@pytest.mark.parametrize("grad_factor", [1.0, 0.125])
def test_learnable_per_channel(device: Device, grad_factor: float) -> None:
    function = torch._fake_quantize_learnable_per_channel_affine
    for x, scales, zeros, *sizes in per_channel_calls(torch.float32):
        device.check(function, x, scales, zeros, *sizes, grad_factor)
        if x.ndim > 1:  # For a vector, PyTorch's own backward pass raises (docs/findings.md).
            leaves = (each.clone().requires_grad_() for each in (x, scales, zeros))
            device.check_gradients(function, *leaves, *sizes, grad_factor)


@pytest.mark.op("fused_moving_avg_obs_fake_quant")
@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.sweep
def test_observer(device: Device, per_row: bool, symmetric: bool) -> None:
    """It moves a running range, chooses a grid for it, and quantizes."""
    function, count = torch.fused_moving_avg_obs_fake_quant, 6 if per_row else 1
    for observes, quantizes, is_first, low in product((1, 0), (1, 0), (False, True), (-3, 0.5)):
        if is_first and not observes:
            continue
        x = random_tensor((6, 5, 9), torch.float32, low, 5)
        least = random_tensor(count, torch.float32, low, low + 1)
        most = random_tensor(count, torch.float32, 3, 4)
        if is_first:
            least, most = torch.full((count,), math.inf), torch.full((count,), -math.inf)
        state = least, most, torch.ones(count), torch.zeros(count, dtype=torch.int32)
        ends = (-128, 127) if symmetric else (0, 255)
        switches = torch.tensor([observes]), torch.tensor([quantizes])
        rest = *switches, *state, 0.1, *ends, 0, per_row, symmetric
        device.check(function, x, *rest)
        if not observes and not quantizes:
            continue
        device.check_gradients(function, x.requires_grad_(), *rest)


def offset(tensor: torch.Tensor) -> torch.Tensor:
    """Gives the same values, which start 64 elements into their storage."""
    return torch.cat([tensor.new_full((64,), 3), tensor.flatten()])[64:].view(tensor.shape)


# Each has a shape, whose rows are the channels, and a scale.
SERVED = [((4099, 5), 0.04), ((3, 14336), 0.04), ((5, 33), 2.0**-30), ((5, 33), 2.0**30)]
FORMS = {
    "numbers": "fake_quantize_per_tensor_affine",
    "tensors": "fake_quantize_per_tensor_affine",
    "channels": "fake_quantize_per_channel_affine",
    "learnt-tensor": "_fake_quantize_learnable_per_tensor_affine",
    "learnt-channels": "_fake_quantize_learnable_per_channel_affine",
}


@pytest.mark.parametrize(
    "form", [pytest.param(form, marks=pytest.mark.op(op)) for form, op in FORMS.items()]
)
@pytest.mark.level("standard")
@pytest.mark.sweep
def test_fake_serving(device: Device, form: str) -> None:
    """These have a layer's sizes or far scales, and each tensor is a part of a larger one."""
    function, is_learnt = getattr(torch, FORMS[form]), form.startswith("learnt")
    for shape, scale in SERVED:
        count, axis = (shape[0], [0]) if form.endswith("channels") else (1, [])
        x = offset(around(shape, scale, GRIDS[0], torch.float32))
        scales = offset(scale * random_tensor(count, torch.float32, 0.5, 1.5))
        zeros = random_tensor(count, torch.int32, -2, 2)
        zeros = offset(zeros.float() if is_learnt else zeros)
        grid = (scale, 2) if form == "numbers" else (scales, zeros)
        device.check(function, x, *grid, *axis, *GRIDS[0][:2])
        for leaf in (x, scales, zeros) if is_learnt else (x,):
            leaf.requires_grad_()
        device.check_gradients(function, x, *grid, *axis, *GRIDS[0][:2])


@pytest.mark.op("fused_moving_avg_obs_fake_quant")
@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.level("standard")
@pytest.mark.sweep
def test_observer_serving(device: Device, per_row: bool) -> None:
    for shape, scale in SERVED:
        # PyTorch's backends differ on a scale below 6.1e-5.
        count, reach = shape[0] if per_row else 1, 128 * max(scale, 2.0**-12)
        x = random_tensor(shape, torch.float32, -reach, reach)
        least, most = (reach * random_tensor(count, torch.float32, n, n + 0.5) for n in (-1, 0.5))
        state = least, most, torch.ones(count), torch.zeros(count, dtype=torch.int32)
        tensors = map(offset, (x, torch.tensor([1]), torch.tensor([1]), *state))
        device.check(torch.fused_moving_avg_obs_fake_quant, *tensors, 0.1, 0, 255, 0, per_row)
