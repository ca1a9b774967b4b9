"""The modules of `torch.nn`, in training and in evaluation, with their buffers."""

import copy
from contextlib import suppress
from functools import cache
from typing import Any

import pytest
import torch

from conformance.api import Device, InvalidCall, is_asked_for
from conformance.suites.common.families import FLOATS, standard
from conformance.suites.opinfo.database import Sample
from conformance.suites.training.common import (
    LOW_DTYPES,
    away_from_zero,
    floats_in,
    map_floats,
    some_of,
    with_random_state,
)
from conformance.torchapi.opinfo import module_database

pytestmark = pytest.mark.sweep

SAMPLES = 10
SAMPLES_OF_A_STACK = 2  # A transformer is slow to bound, and its layers have cases of their own.
SAMPLES_WITH_NO_STATE = 1  # Such a module only calls a function, which other suites cover.


@cache
def modules() -> dict[str, Any]:
    """By name, as "nn.Linear". A lazy module becomes one of the others at its first call."""
    return {info.name: info for info in module_database() if "Lazy" not in info.name}


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if metafunc.function is test_module:
        metafunc.parametrize("op", [op for op in modules() if is_asked_for(metafunc.config, op)])


def samples_of(op: str, *, is_training: bool) -> list[tuple[torch.nn.Module, Sample]]:
    info, found = modules()[op], []
    listed = info.module_inputs_func(
        info, device="cpu", dtype=torch.float32, requires_grad=True, training=is_training
    )
    for each in listed:
        sample = Sample(each.forward_input.args, each.forward_input.kwargs)
        if all(0 < tensor.numel() <= 2**12 for tensor in floats_in(tuple(sample))):
            found.append((each.constructor_input, sample))
    made = []
    for constructor, sample in some_of(found, SAMPLES):
        module = info.module_cls(*constructor.args, **constructor.kwargs)
        made.append((with_random_state(module.float().train(is_training)), sample))
    if not any(module.state_dict() for module, _ in made):
        return made[:SAMPLES_WITH_NO_STATE]
    return made[:SAMPLES_OF_A_STACK] if "Transformer" in op else made


def in_dtype(
    sample: tuple[torch.nn.Module, Sample], dtype: torch.dtype
) -> tuple[torch.nn.Module, Sample]:
    module, call = sample
    args, kwargs = map_floats(
        lambda t: t.detach().to(dtype).requires_grad_(t.requires_grad), tuple(call)
    )
    return copy.deepcopy(module).to(dtype), Sample(args, kwargs)


@pytest.mark.level("standard", smoke={"op": ["nn.BatchNorm2d"], "mode": ["train"]})
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_module(device: Device, op: str, mode: str) -> None:
    samples = samples_of(op, is_training=mode == "train")
    if samples[0][0].state_dict() and "Transformer" not in op:
        samples += map(in_dtype, some_of(samples, 2), LOW_DTYPES)
    for module, (args, kwargs) in samples:
        device.check(module, *args, **kwargs)
        # cuDNN has no backward pass for a recurrent layer in evaluation.
        if mode == "train" or not isinstance(module, torch.nn.RNNBase):
            with suppress(InvalidCall):  # Nothing in it may require a gradient.
                device.check_gradients(module, *args, **kwargs)


def trained_then_evaluated(module: torch.nn.Module, batches: torch.Tensor) -> list[torch.Tensor]:
    """Its buffers are inputs, so what it writes to them is judged too."""
    outputs = [module.train()(batch) for batch in batches[:-1]]
    return [*outputs, module.eval()(batches[-1])]


@standard
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "op", [f"nn.{kind}Norm{rank}d" for kind in ("Batch", "Instance") for rank in (1, 2, 3)]
)
def test_running_statistics(device: Device, op: str, dtype: torch.dtype) -> None:
    kind, rank = getattr(torch.nn, op.removeprefix("nn.")), int(op[-2])
    batches = (away_from_zero((3, 2, 3, *[4] * rank)) + 0.5).to(dtype)
    # With None it keeps a plain average, for which it reads a count. A graph cannot do that.
    momenta = (0.25, None) if "Batch" in op and device.has("eager") else (0.25,)
    for momentum in momenta:
        module = with_random_state(
            kind(3, momentum=momentum, affine=True, track_running_stats=True)
        )
        # Under autocast, a batch norm has float32 state beside 16-bit inputs.
        for state_dtype in dict.fromkeys((dtype, torch.float32) if "Batch" in op else (dtype,)):
            call = copy.deepcopy(module).to(state_dtype), batches
            device.check(trained_then_evaluated, *call, reference=trained_then_evaluated)
