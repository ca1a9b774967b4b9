"""Each form of each optimizer must take the steps that its plain loop takes on the CPU."""

import math
from typing import Any

import pytest
import torch

from conformance.api import Device
from conformance.suites.common.families import FLOATS, standard
from conformance.suites.training.common import away_from_zero
from conformance.suites.training.optimizers import (
    SHAPES,
    OptimizerClass,
    Options,
    after_single_steps,
    after_steps,
    in_single_form,
    optimizers,
    parameters_and_gradients,
    parameters_and_state,
    parametrize,
    set_gradients,
)

pytestmark = pytest.mark.sweep
pytest_generate_tests = parametrize

STEPS = 3  # The first makes the state, the second uses it, and the third uses an updated one.
RADAM_STEPS = 7  # It takes plain momentum steps until its sixth.


@pytest.mark.level(
    "standard", smoke={"optimizer": ["AdamW"], "form": ["foreach"], "dtype": [torch.float32]}
)
@pytest.mark.parametrize("dtype", FLOATS)
def test_optimizer(device: Device, optimizer: str, form: str, dtype: torch.dtype) -> None:
    chosen = optimizers()[optimizer, form]
    chosen.require(device)
    every = chosen.every_options()
    for options in every if dtype == torch.float32 else every[-1:]:
        steps = RADAM_STEPS if optimizer == "RAdam" and options is every[-1] else STEPS
        tensors = parameters_and_gradients(chosen.shapes, dtype, steps)
        device.check(after_steps, chosen.kind, options, *tensors, reference=after_single_steps)


@standard
def test_optimizer_on_odd_parameters(device: Device, optimizer: str, form: str) -> None:
    """Transposed and channels-last ones, an empty one, and one past a kernel's first chunk."""
    chosen = optimizers()[optimizer, form]
    chosen.require(device)
    shapes = ((6, 4), (3, 5), (4, 3, 2, 2), (2**16 + 3,) if form == "fused" else (5,), (0,))
    if optimizer in ("Muon", "Adafactor"):  # The second divides by a parameter's size.
        shapes = shapes[:2]  # type: ignore[assignment]
    parameters, gradients = parameters_and_gradients(shapes, torch.float32, steps=2)
    parameters[0] = parameters[0].t().contiguous().t()
    if len(parameters) > 2:
        parameters[2] = parameters[2].contiguous(memory_format=torch.channels_last)
    call = chosen.kind, chosen.every_options()[-1], parameters, gradients
    device.check(after_steps, *call, reference=after_single_steps)


@standard
@pytest.mark.modes
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.op(f"_fused_{name.lower()}", name))
        for name in ("Adagrad", "Adam", "AdamW", "SGD")
    ],
)
def test_fused_optimizer_on_many_parameters(device: Device, name: str) -> None:
    """They take several launches, and an empty one comes first."""
    chosen = optimizers()[name, "fused"]
    chosen.require(device)
    shapes = ((0,), *((1 + at % 5,) for at in range(113)))
    tensors = parameters_and_gradients(shapes, torch.float32, steps=2)
    call = chosen.kind, chosen.every_options()[-1], *tensors
    device.check(after_steps, *call, reference=after_single_steps)


@standard
def test_optimizer_on_mixed_parameters(device: Device, optimizer: str, form: str) -> None:
    chosen = optimizers()[optimizer, form]
    chosen.require(device)
    mixes = [(torch.float32, torch.bfloat16, torch.float16)]
    if chosen.info.supports_complex and form != "fused":
        mixes.append((torch.complex64, torch.float32, torch.float32))
    for dtypes in mixes:
        tensors = [
            [
                each.to(dtype) * (1 + 1j if dtype.is_complex else 1)
                for each, dtype in zip(listed, dtypes, strict=False)
            ]
            for listed in parameters_and_gradients(chosen.shapes, torch.float32, steps=2)
        ]
        call = chosen.kind, chosen.every_options()[-1], *tensors
        device.check(after_steps, *call, reference=after_single_steps)


def after_scheduled_steps(
    kind: OptimizerClass,
    options: Options,
    parameters: list[torch.Tensor],
    gradients: list[torch.Tensor],
) -> dict[str, torch.Tensor]:
    """The rate halves at each step, and the first parameter has no gradient in the first."""
    parameters = [parameter.clone() for parameter in parameters]
    optimizer = kind(parameters, **options)
    if options.get("fused") and kind is not torch.optim.Adagrad:  # These read it on the device.
        optimizer.param_groups[0]["lr"] = torch.tensor(options["lr"], device=parameters[0].device)
    for step in range(len(gradients[0])):
        set_gradients(parameters, [stacked[step] for stacked in gradients])
        if step == 0 and kind is not torch.optim.SGD:  # Fused SGD needs all its buffers or none.
            parameters[0].grad = None
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.5
    return parameters_and_state(optimizer)


@standard
def test_optimizer_with_a_schedule(device: Device, optimizer: str, form: str) -> None:
    def by_the_loop(kind: OptimizerClass, options: Options, *tensors: Any) -> Any:
        return after_scheduled_steps(kind, in_single_form(options), *tensors)

    chosen = optimizers()[optimizer, form]
    chosen.require(device)
    tensors = parameters_and_gradients(chosen.shapes, torch.float32, STEPS)
    call = chosen.kind, chosen.every_options()[-1], *tensors
    device.check(after_scheduled_steps, *call, reference=by_the_loop)


@standard
@pytest.mark.parametrize("step", [1_000, 100_000])
def test_optimizer_late_in_training(device: Device, optimizer: str, form: str, step: int) -> None:
    chosen = optimizers()[optimizer, form]
    chosen.require(device)
    # With the second of these betas, the correction of the bias still counts at that step.
    slow = {"betas": (0.875, 1 - 2.0 ** -step.bit_length())}
    every = chosen.every_options()
    for listed in every[0], every[-1]:
        tensors = parameters_and_gradients(chosen.shapes, torch.float32, STEPS)
        options = listed | slow if "betas" in listed else listed
        call = chosen.kind, options, *tensors, step - 1
        device.check(after_steps, *call, reference=after_single_steps)


def after_lbfgs(start: torch.Tensor, curvature: torch.Tensor, iterations: int) -> torch.Tensor:
    point = start.clone(memory_format=torch.contiguous_format).requires_grad_()
    optimizer = torch.optim.LBFGS([point], lr=0.5, max_iter=iterations, max_eval=2 * iterations)

    def closure() -> torch.Tensor:
        optimizer.zero_grad()
        loss = (curvature * point * point).sum()
        loss.backward()
        return loss.detach()

    optimizer.step(closure)
    return point.detach()


@standard
@pytest.mark.op("LBFGS")
def test_lbfgs(device: Device) -> None:
    device.require("eager")
    for iterations in (1, 3):
        call = away_from_zero((4, 6)), away_from_zero((4, 6)).abs(), iterations
        device.check(after_lbfgs, *call, reference=after_lbfgs)


def clipped_by_norm(
    gradients: list[torch.Tensor], most: float, order: float, foreach: bool | None
) -> list[torch.Tensor]:
    """The total norm, and then the gradients."""
    parameters = [torch.zeros_like(gradient) for gradient in gradients]
    set_gradients(parameters, gradients)
    norm = torch.nn.utils.clip_grad_norm_(parameters, most, order, foreach=foreach)
    return [norm, *(each.grad for each in parameters if each.grad is not None)]


def clipped_by_value(
    gradients: list[torch.Tensor], most: float, foreach: bool | None
) -> list[torch.Tensor | None]:
    parameters = [torch.zeros_like(gradient) for gradient in gradients]
    set_gradients(parameters, gradients)
    torch.nn.utils.clip_grad_value_(parameters, most, foreach=foreach)
    return [parameter.grad for parameter in parameters]


@standard
@pytest.mark.op("clip_grad_norm_", "clip_grad_value_")
@pytest.mark.parametrize("dtype", FLOATS)
def test_clipping(device: Device, dtype: torch.dtype) -> None:
    device.require("eager")
    gradients = [away_from_zero(shape, dtype) for shape in SHAPES]
    mixed = [*gradients, away_from_zero((7,))]
    for foreach in (None, False):  # With None, PyTorch takes the foreach form where it can.
        for order in (1, 2, 3, math.inf):
            for most in (0.5, 1000):
                device.check(clipped_by_norm, gradients, most, order, foreach)
        device.check(clipped_by_norm, mixed, 0.5, 2, foreach)
        device.check(clipped_by_norm, [*gradients, away_from_zero((0,), dtype)], 0.5, 2, foreach)
        device.check(clipped_by_norm, [away_from_zero((2**16 + 3,), dtype) / 8], 0.5, 2, foreach)
        for odd in (math.inf, math.nan):  # A trainer skips the step if the norm is not finite.
            spoilt = [*gradients, torch.tensor([1, odd], dtype=dtype)]
            device.check(clipped_by_norm, spoilt, 0.5, 2, foreach)
            device.check(clipped_by_norm, spoilt, 0.5, math.inf, foreach)
        device.check(clipped_by_value, mixed, 0.75, foreach)
