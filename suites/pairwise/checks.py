"""Checks a call that a recipe has drawn: its values, or its gradients."""

from collections.abc import Callable, Iterator

import torch

from conformance.api import Device, InvalidCall, function_named
from conformance.inputs.covering import CoveringArray
from conformance.suites.common.families import check
from conformance.suites.pairwise.draw import RECIPES, Arguments, Draw
from conformance.suites.pairwise.options import with_options

Check = Callable[[Draw, Arguments], None]


def check_row(array: CoveringArray, key: str, draw: Draw, check: Check) -> None:
    """Draws the rest of a row that has been started, and checks its call."""
    try:
        check(draw, with_options(draw, function_named(draw.op), RECIPES[key](draw)))
    except InvalidCall:  # Not all options go together, nor with every dtype.
        array.end_row(is_valid=False)
    else:
        array.end_row()


def check_values(device: Device, draw: Draw, call: Arguments) -> None:
    check(device, draw.op, *call.args, **call.kwargs)


def check_gradients(device: Device, draw: Draw, call: Arguments, *, of_all: bool = False) -> None:
    """Checks those of each subset of the arguments in turn, or `of_all`."""
    tensors = list(_differentiable(draw, call))
    wanted = [t for at, t in enumerate(tensors) if of_all or draw.flag(f"gradient {at}")]
    for tensor in wanted or tensors:
        tensor.requires_grad_()
    call.kwargs.pop("inplace", None)  # Autograd lets nothing write to a leaf.
    device.check_gradients(function_named(draw.op), *call.args, **call.kwargs)


def _differentiable(draw: Draw, call: Arguments) -> Iterator[torch.Tensor]:
    for value in (*call.args, *call.kwargs.values()):
        for each in value if isinstance(value, list) else [value]:
            is_inexact = torch.is_tensor(each) and (each.is_floating_point() or each.is_complex())
            if is_inexact and not any(each is constant for constant in draw.constants):
                yield each
