"""Second derivatives and forward mode, of each op for which OpInfo says that PyTorch has them."""

import re
from contextlib import suppress
from functools import partial
from typing import Any

import pytest
import torch
from torch.autograd import forward_ad

from conformance.api import Device, InvalidCall, is_asked_for
from conformance.suites.opinfo.database import Entry, Sample, entries
from conformance.suites.opinfo.exceptions import LEFT_OUT, NO_UNIQUE_GRADIENT, for_any_device
from conformance.suites.training.common import (
    Function,
    away_from_zero,
    floats_in,
    map_floats,
    some_of,
)

pytestmark = pytest.mark.sweep

SAMPLES = 2
SAMPLES_OF_A_LAYER = 5  # Layers are where a backend has autograd formulas of its own.
# A backend may pick a fused kernel for these, of which PyTorch has only first gradients.
_MAY_BE_FUSED = {
    "nn.functional.scaled_dot_product_attention",
    "nn.functional.multi_head_attention_forward",
}
# Autograd has another formula for a product's gradient while the reference records it. That one
# does not cancel, so its bound is too tight for the second derivatives of the usual formula.
_PRODUCTS = {"cumprod", "linalg.vander", "masked.cumprod", "masked.prod", "prod"}
# PyTorch's own words when it lacks a formula for an ATen op. Those of a vendor's op hold "::".
_NO_FORMULA = re.compile(
    r"forward AD with (\w+) that does not|derivative for (?:aten::|')(\w+)'? is not implemented"
)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    is_forward, cases = metafunc.function is test_forward_mode, []
    for entry in entries().values():
        is_left_out = entry.variant in LEFT_OUT or entry.name in NO_UNIQUE_GRADIENT | _MAY_BE_FUSED
        has_it = entry.has_forward_mode if is_forward else entry.has_second_derivatives
        is_left_out |= not is_forward and entry.name in _PRODUCTS
        if is_left_out or not has_it or torch.float32 not in entry.gradient_dtypes:
            continue
        aliases = entry.name, *entry.aliases
        level: Any = "smoke" if entry.name == "nn.functional.linear" else "standard"
        if is_asked_for(metafunc.config, *aliases, level=level):
            marks = [pytest.mark.op(*aliases), pytest.mark.level(level)]
            cases.append(pytest.param(entry.variant, marks=marks))
    metafunc.parametrize("op", cases)


def samples_of(entry: Entry) -> list[Sample]:
    """Small ones, in which the tensors to differentiate by are all given by position."""

    def is_usable(sample: Sample) -> bool:
        sizes = [each.numel() for each in floats_in(sample.args) if each.requires_grad]
        return bool(sizes) and min(sizes) > 0 and 1 < max(sizes) <= 2**10

    drawn = entry.samples(torch.float32, requires_grad=True)
    usable = filter(is_usable, filter(None, (for_any_device(entry.name, s) for s in drawn)))
    samples = [Sample(args, map_floats(torch.detach, kwargs)) for args, kwargs in usable]
    if not samples:
        pytest.skip("OpInfo has no small sample of it with a gradient")
    return some_of(samples, SAMPLES_OF_A_LAYER if entry.name.startswith("nn.") else SAMPLES)


def first_gradients(
    function: Function, upstream: list[torch.Tensor], /, *args: Any, **kwargs: Any
) -> list[torch.Tensor]:
    """Of the arguments that require one, given that of each result that does."""
    results = [each for each in floats_in(list_of(function(*args, **kwargs))) if each.requires_grad]
    leaves = [each for each in floats_in(args) if each.requires_grad]
    found = torch.autograd.grad(results, leaves, upstream, create_graph=True, allow_unused=True)
    # Zeros that depend on `upstream` stand for a gradient that is constant. A backend that has
    # lost the graph then gives a wrong second derivative, and not an error in the harness.
    zero = 0 * upstream[0].sum()
    return [
        zero + (torch.zeros_like(leaf) if g is None else g)
        for leaf, g in zip(leaves, found, strict=True)
    ]


def list_of(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [result]


def check_where_pytorch_can(device: Device, check: Function, calls: list[Sample]) -> None:
    """Checks each call, unless it needs a formula that PyTorch does not have.

    A device may run a whole op that the CPU takes apart, as MPS does `linear`. It then depends on
    PyTorch's formulas for that op, which no backend can supply.
    """
    lacking = [op_without_a_formula(device, call) for call in calls]
    if all(lacking):
        pytest.skip(f"PyTorch has no such derivative of `{lacking[0]}`, which this device runs")
    for (args, kwargs), op in zip(calls, lacking, strict=True):
        if not op:
            with suppress(InvalidCall):
                check(*args, **kwargs)


def op_without_a_formula(device: Device, call: Sample) -> str:
    def moved(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(moved, value))
        if not isinstance(value, torch.Tensor):
            return value
        copy = value.detach().to(device.card, copy=True)
        return copy.requires_grad_().clone() if value.requires_grad else copy

    if not device.has("eager", "own_memory"):
        return ""
    try:
        function, *args = moved(call.args)
        results = function(*args, **{name: moved(value) for name, value in call.kwargs.items()})
        if function is first_gradients:
            torch.autograd.backward(results, [*map(torch.ones_like, results)])
    except Exception as error:  # Any other is for the check to find, and to explain.
        if found := _NO_FORMULA.search(str(error)):
            return found[1] or found[2]
    return ""


def test_second_derivatives(device: Device, op: str) -> None:
    entry, calls = entries()[op], []
    for args, kwargs in samples_of(entry):
        results = floats_in(list_of(entry.function(*args, **kwargs)))
        upstream = [
            away_from_zero(tuple(each.shape), each.dtype).requires_grad_()
            for each in results
            if each.requires_grad
        ]
        calls.append(Sample((first_gradients, entry.function, upstream, *args), kwargs))
    check_where_pytorch_can(device, device.check_gradients, calls)


def tangents_of(
    function: Function, tangents: list[torch.Tensor | None], /, *args: Any, **kwargs: Any
) -> list[torch.Tensor]:
    """Of the results, given one or None for each float tensor among the arguments."""
    remaining = iter(tangents)

    def with_tangent(tensor: torch.Tensor) -> torch.Tensor:
        tangent = next(remaining)
        return tensor if tangent is None else forward_ad.make_dual(tensor.clone(), tangent.clone())

    with forward_ad.dual_level():
        results = floats_in(list_of(function(*map_floats(with_tangent, args), **kwargs)))
        duals = map(forward_ad.unpack_dual, results)
        return [torch.zeros_like(each) if found is None else found for each, found in duals]


def test_forward_mode(device: Device, op: str) -> None:
    if not device.has("eager"):
        pytest.skip("needs the feature `eager`")
    entry, calls = entries()[op], []
    for args, kwargs in samples_of(entry):
        tangents = [
            away_from_zero(tuple(each.shape), each.dtype) if each.requires_grad else None
            for each in floats_in(args)
        ]
        given = [at for at, each in enumerate(tangents) if each is not None]
        for kept in [given, *([some_of(given, 1)] if len(given) > 1 else [])]:
            chosen = [each if at in kept else None for at, each in enumerate(tangents)]
            calls.append(Sample((tangents_of, entry.function, chosen, *args), kwargs))
    check_where_pytorch_can(device, partial(device.check, reference=tangents_of), calls)
