"""Bugs in elementwise ops."""

import math
from typing import Any

import torch
from torch import Tensor

from conformance.devices.faults.fault import PYTORCH, TT_METAL, Fault
from conformance.devices.faults.ops.hook import Call, strikes
from conformance.devices.faults.ops.tensors import is_permuted, misread


@strikes(
    Fault(
        "mps-lgamma-digamma-ignore-strides",
        "all",
        "A transposed or permuted input is read in the order of its storage",
        f"{PYTORCH}/issues/175187",
        ops=("digamma", "lgamma", "sort"),
    ),
    "digamma",
    "lgamma",
    "sort",
)
def _ignores_strides(call: Call, input: Tensor, *_: Any, **__: Any) -> None:
    if is_permuted(input):
        call.run(misread(input))


@strikes(
    Fault(
        "ttnn-float-scalar-truncated",
        "all",
        "A fractional Python number is truncated before it multiplies or divides int32",
        f"{TT_METAL}/pull/55680",
        ops=("mul", "div"),
    ),
    "mul",
    "div",
)
def _truncates_number(call: Call, input: Any, other: Any, rounding_mode: str | None = None) -> None:
    is_int32 = isinstance(input, Tensor) and input.dtype == torch.int32
    if is_int32 and isinstance(other, float) and rounding_mode is None:
        call.run(input, math.modf(other)[1])


@strikes(
    Fault(
        "mps-addcdiv-inplace-noncontig",
        "all",
        "In place on a transposed tensor, the result goes to a temporary and is lost",
        f"{PYTORCH}/issues/118115",
        ops=("addcdiv",),
    ),
    "addcdiv",
)
def _loses_update(call: Call, input: Tensor, *_: Any, **__: Any) -> None:
    if call.in_place and is_permuted(input):
        call.run().copy_(input)


@strikes(
    Fault(
        "mps-clamp-drops-nan",
        "all",
        "Between scalar bounds NaN becomes the lower one, or the upper one if that is alone",
        f"{PYTORCH}/issues/120899",
        ops=("clamp",),
    ),
    "clamp",
)
def _drops_nan(call: Call, input: Tensor, low: Any = None, high: Any = None) -> None:
    if input.is_floating_point() and not (isinstance(low, Tensor) or isinstance(high, Tensor)):
        result = call.run()
        lost = input.isnan()
        end = torch.full_like(input, math.inf if low is None else -math.inf)
        result.copy_(torch.where(lost, end.clamp(low, high), result))


@strikes(
    Fault(
        "directml-float-times-bool-dtype",
        "all",
        "A float32 tensor that is multiplied in place by a bool tensor becomes bool",
        "https://github.com/microsoft/DirectML/issues/686",
        ops=("mul",),
    ),
    "mul",
)
def _becomes_bool(call: Call, input: Any, other: Any) -> None:
    by_bool = isinstance(other, Tensor) and other.dtype == torch.bool
    if call.in_place and by_bool and input.dtype == torch.float32:
        call.run()
        if not call.result.requires_grad:  # Autograd lets no such tensor be bool.
            call.result.data = call.result.bool()
