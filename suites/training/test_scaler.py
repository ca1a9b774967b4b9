"""`GradScaler`, against references that scale, unscale and skip in plain arithmetic."""

import math
from typing import Any

import pytest
import torch

from conformance.api import FLOAT_DTYPES, Device
from conformance.suites.common.families import standard
from conformance.suites.training.common import away_from_zero
from conformance.suites.training.optimizers import (
    SHAPES,
    OptimizerClass,
    Options,
    after_single_steps,
    optimizers,
    parameters_and_gradients,
    parameters_and_state,
    parametrize,
    set_gradients,
)

pytestmark = pytest.mark.sweep
pytest_generate_tests = parametrize

NOT_FINITE = (math.inf, -math.inf, math.nan)
SCALE = 1024.0
UNSCALE = "_amp_foreach_non_finite_check_and_unscale"


def unscale(gradients: list[torch.Tensor], inverse_scale: float, found: float) -> torch.Tensor:
    """In place. Returns 1 if a gradient was not finite, and else `found`."""
    inverse, found_inf = (
        torch.full((), each, dtype=torch.float32, device=gradients[0].device)
        for each in (inverse_scale, found)
    )
    torch._amp_foreach_non_finite_check_and_unscale_(gradients, found_inf, inverse)
    return found_inf


def unscale_by_hand(gradients: list[torch.Tensor], inverse: float, found: float) -> torch.Tensor:
    is_finite = all(math.isfinite(v) for each in gradients for v in each.flatten().tolist())
    inverse = torch.tensor(inverse, dtype=torch.float32).item()
    for gradient in gradients:
        gradient.copy_(gradient.to(torch.promote_types(gradient.dtype, torch.float32)) * inverse)
    return torch.tensor(float(found) if is_finite else 1.0)


def with_value(tensors: list[torch.Tensor], which: int, at: int, value: float) -> list[Any]:
    changed = [tensor.clone() for tensor in tensors]
    changed[which].view(-1)[at] = value
    return changed


@pytest.mark.op(UNSCALE, "GradScaler")
@pytest.mark.level("standard", smoke={"dtype": [torch.float16]})
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_unscale(device: Device, dtype: torch.dtype) -> None:
    device.require("eager")

    def check(gradients: list[torch.Tensor], inverse: float = 1 / SCALE, found: float = 0) -> None:
        device.check(unscale, gradients, inverse, found, reference=unscale_by_hand)

    gradients = [away_from_zero(shape, dtype) * SCALE for shape in (*SHAPES, (0,))]
    for inverse in (1 / SCALE, 1, 1 / 3, 2**-16, 2):
        check(gradients, inverse)
    check(gradients, found=1)  # An earlier list's finding must stand.
    largest = torch.finfo(dtype).max  # Finite, though their sum is not.
    check([torch.full((4,), largest, dtype=dtype)])
    for which in range(len(SHAPES)):
        for at, value in zip((0, -1, -1), NOT_FINITE, strict=True):
            check(with_value(gradients, which, at, value))
    check(with_value(gradients, 0, 3, math.inf), inverse=1)  # Nothing is to be multiplied.
    check(with_value([away_from_zero((2**16 + 3,), dtype)], 0, -1, math.inf))
    check(with_value([away_from_zero((2,), dtype) for _ in range(120)], -1, -1, math.nan))


def scales_after_each_step(
    gradients: torch.Tensor, start: float, growth: float, backoff: float, interval: int
) -> torch.Tensor:
    scaler = torch.amp.GradScaler(gradients.device.type, start, growth, backoff, interval)
    parameter, one = torch.zeros_like(gradients[0]), torch.ones_like(gradients[0])
    optimizer, scales = torch.optim.SGD([parameter]), [scaler.scale(one)]
    for gradient in gradients:
        parameter.grad = gradient.clone()
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.scale(one))
    return torch.stack(scales)


def scales_by_hand(
    gradients: torch.Tensor, start: float, growth: float, backoff: float, interval: int
) -> torch.Tensor:
    scales, good_steps = [torch.tensor(start)], 0
    for gradient in gradients.tolist():
        good_steps = good_steps + 1 if math.isfinite(gradient) else 0
        scale = scales[-1] if good_steps else scales[-1] * backoff
        if good_steps == interval:
            good_steps, grown = 0, scale * growth
            scale = grown if grown.isfinite() else scale
        scales.append(scale)
    return torch.stack(scales)


@standard
@pytest.mark.op("_amp_update_scale", "GradScaler")
def test_growth_and_backoff(device: Device) -> None:
    device.require("eager")
    gradients = torch.tensor([1, 1, 1, math.inf, 1, math.nan, -math.inf, 1, 1, 1, 1])
    for factors in ((2.0, 0.5, 2), (2.0, 0.5, 1), (1.5, 0.75, 3), (4.0, 0.125, 2000)):
        for start in (2.0**16, 0.5, 2.0**126):  # The last must not grow to infinity.
            call = gradients, start, *factors
            device.check(scales_after_each_step, *call, reference=scales_by_hand)


def after_scaled_steps(
    kind: OptimizerClass,
    options: Options,
    parameters: list[torch.Tensor],
    gradients: list[torch.Tensor],
    unscales_first: bool,
) -> dict[str, torch.Tensor]:
    """The first parameter is in one group, and the others are in a second."""
    parameters = [parameter.clone() for parameter in parameters]
    optimizer = kind([{"params": parameters[:1]}, {"params": parameters[1:]}], **options)
    scaler = torch.amp.GradScaler(parameters[0].device.type, SCALE, growth_interval=1)
    for step in range(len(gradients[0])):
        set_gradients(parameters, [scaler.scale(stacked[step]) for stacked in gradients])
        if unscales_first:  # As a trainer that clips must. A fused kernel else does it itself.
            scaler.unscale_(optimizer)
            # This hides an infinity, so the scaler must remember that it has seen one.
            torch.nn.utils.clip_grad_value_(parameters, SCALE, foreach=False)
        scaler.step(optimizer)
        scaler.update()
    return parameters_and_state(optimizer)


def after_finite_steps(
    kind: OptimizerClass,
    options: Options,
    parameters: list[torch.Tensor],
    gradients: list[torch.Tensor],
    unscales_first: bool,
) -> Any:
    """The scale is a power of two, so that scaling and unscaling change no bit."""
    steps = range(len(gradients[0]))
    finite = [step for step in steps if all(each[step].isfinite().all() for each in gradients)]
    return after_single_steps(kind, options, parameters, [each[finite] for each in gradients])


@standard
def test_optimizer_with_scaler(device: Device, optimizer: str, form: str) -> None:
    """The second of three steps has one gradient that is not finite, and must be skipped."""
    chosen = optimizers()[optimizer, form]
    chosen.require(device)
    every = chosen.every_options()
    is_thorough = form == "fused" or optimizer == "SGD"  # Other forms are skipped from Python.
    for which in range(len(chosen.shapes)) if is_thorough else [-1]:
        for unscales_first in (False, True) if is_thorough else [False]:
            parameters, gradients = parameters_and_gradients(chosen.shapes, torch.float32, 3)
            gradients[which][1].view(-1)[-1] = NOT_FINITE[which]
            call = chosen.kind, every[-1 - max(which, 0)], parameters, gradients, unscales_first
            device.check(after_scaled_steps, *call, reference=after_finite_steps)
