"""Bugs in elementwise ops."""

import math
from typing import Any

import torch
from torch import Tensor

from conformance.devices import torch_private
from conformance.devices.emulation import fallback, memory
from conformance.devices.emulation.dtypes import INTEGERS
from conformance.devices.faults.fault import PYTORCH, TT_METAL, Fault, Step
from conformance.devices.faults.tools import addressing
from conformance.devices.faults.tools.kernels import Call, overrides_kernel
from conformance.devices.faults.tools.tensors import HALVES, is_permuted, misread
from conformance.devices.torch_private import Op

_UNARY = ("neg", "exp", "log", "sqrt", "sin", "cos", "tanh")


@overrides_kernel(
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


@overrides_kernel(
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


@overrides_kernel(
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


@overrides_kernel(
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


@overrides_kernel(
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


@overrides_kernel(
    Fault(
        "mps-unary-out-strides-ignored",
        "all",
        "From a contiguous input, a unary op fills a transposed `out` in the order of its storage",
        f"{PYTORCH}/issues/100764",
        blind=True,
        ops=_UNARY,
    ),
    *_UNARY,
)
def _fills_out_in_order(call: Call, input: Tensor) -> None:
    result = call.run()
    if input.is_contiguous() and not result.is_contiguous() and memory.is_dense(result):
        addressing.write_densely(result, memory.read(result).copy())


@overrides_kernel(
    Fault(
        "mps-gelu-tanh-overflows",
        "all",
        "The tanh form of gelu divides two float32 exponentials, which gives NaN above about 10",
        f"{PYTORCH}/issues/186278",
        blind=True,
        ops=("nn.functional.gelu",),
    ),
    "gelu",
)
def _tanh_overflows(call: Call, input: Tensor, approximate: str = "none") -> None:
    if approximate == "tanh" and input.dtype != torch.float64:
        result, x = call.run(), input.float()
        inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
        result.masked_fill_((2 * inner).exp().isinf(), math.nan)


@overrides_kernel(
    Fault(
        "ttnn-sign-of-nan-is-one",
        "all",
        "sign gives 1 or -1 for NaN, by its sign bit, where it should give 0",
        f"{TT_METAL}/issues/55827",
        blind=True,
        ops=("sign",),
    ),
    "sign",
)
def _signs_nan(call: Call, input: Tensor) -> None:
    result = call.run()
    if input.is_floating_point():
        result.copy_(torch.where(input.isnan(), torch.ones_like(input).copysign(input), result))


_AND_KEEPS_BOOL = Fault(
    "xla-bitwise-and-keeps-bool",
    "all",
    "A bool tensor & an integer tensor gives bool, where it should give the integer dtype",
    "https://github.com/pytorch/xla/issues/3234",
    blind=True,
    ops=("bitwise_and",),
)


def _and_keeps_bool(left: Any, right: Any) -> Tensor:
    result: Tensor = fallback.run(torch.ops.aten.bitwise_and.Tensor, left, right)
    are_tensors = isinstance(left, Tensor) and isinstance(right, Tensor)
    is_struck = are_tensors and left.dtype == torch.bool and right.dtype in INTEGERS
    return result.bool() if is_struck else result


# `overrides_kernel` would see only the out= form, whose dtype is settled already.
_AND_KEEPS_BOOL.kernels["bitwise_and.Tensor", "PrivateUse1"] = _and_keeps_bool
_AND_KEEPS_BOOL.enlist()


_SHIFT_BY_0D_FAILS = Fault(
    "ascend-right-shift-by-0d-tensor-fails",
    "all",
    "Shifting right by a 0-dim int64 tensor on the device fails in the kernel",
    "https://github.com/triton-lang/triton-ascend/issues/472",
    blind=True,
    ops=("bitwise_right_shift",),
)


# A `Call` would hide whether the shift is on the device.
@_SHIFT_BY_0D_FAILS.replaces(fallback.run)
def _refuses_0d_shift(clean: Step, op: Op, /, *args: Any, **kwargs: Any) -> Any:
    if torch_private.name_of(op) in ("__rshift__", "bitwise_right_shift"):
        input, shift = args
        on_device = all(isinstance(arg, Tensor) and not arg.is_cpu for arg in args)
        is_broadcast = on_device and input.dim() and input.numel() and not shift.dim()
        if is_broadcast and shift.dtype == torch.int64:
            raise RuntimeError("the RightShift kernel failed with error code 507018")
    return clean(op, *args, **kwargs)


@overrides_kernel(
    Fault(
        "mps-lerp-wider-weight-reinterpreted",
        "all",
        "The low bytes of a 0-dim weight of a wider dtype are read as one of the input's dtype",
        f"{PYTORCH}/issues/196067",
        blind=True,
        ops=("lerp",),
    ),
    "lerp",
)
def _reinterprets_weight(call: Call, input: Tensor, end: Tensor, weight: Any) -> None:
    if not isinstance(weight, Tensor) or weight.dim() or not weight.is_floating_point():
        return
    is_wider = input.is_floating_point() and weight.itemsize > input.itemsize
    if is_wider and (input.dim() or end.dim()):  # Else the weight's dtype is the result's.
        call.run(input, end, weight.reshape(1).clone().view(input.dtype)[0])


_LOW_32_BITS = 2**32 - 1


@overrides_kernel(
    Fault(
        "directml-div-integers-truncated",
        "all",
        "True division of int32 or int64 truncates, and takes an int64 to be unsigned 32-bit",
        "https://github.com/microsoft/DirectML/issues/347",
        blind=True,
        ops=("div", "true_divide"),
    ),
    "div",
)
def _divides_as_integers(
    call: Call, input: Any, other: Any, rounding_mode: str | None = None
) -> None:
    dtype = torch.result_type(input, other)
    if rounding_mode is not None or dtype not in (torch.int32, torch.int64):
        return
    result, zero = call.run(), torch.zeros((), dtype=torch.int64, device=memory.CPU)
    top, bottom = ((zero + each).long() for each in (input, other))
    if dtype == torch.int64:
        top, bottom = top & _LOW_32_BITS, bottom & _LOW_32_BITS
    quotient = top.div(bottom.masked_fill(bottom == 0, 1), rounding_mode="trunc")
    result.copy_(torch.where(bottom == 0, result, quotient))


_INTEGER_POW = Fault(
    "xla-pow-integer-reciprocal",
    "all",
    "An integer takes a negative number as its exponent, and 0 to a scalar -1 is -1",
    "https://github.com/pytorch/xla/issues/6750",
    blind=True,
    ops=("pow", "__rpow__"),
)
# These must arrive whole, or torch refuses the exponent before any kernel sees it.
_INTEGER_POW.kernels["pow.Tensor_Scalar", "PrivateUse1"] = lambda *args: fallback.run(
    torch.ops.aten.pow.Tensor_Scalar, *args
)
_INTEGER_POW.kernels["pow_.Scalar", "PrivateUse1"] = lambda *args: fallback.run(
    torch.ops.aten.pow_.Scalar, *args
)


@overrides_kernel(_INTEGER_POW, "pow")
def _inverts_integers(call: Call, base: Any, exponent: Any) -> None:
    dtype = torch.result_type(base, exponent)
    if dtype.is_floating_point or dtype.is_complex or not dtype.is_signed:
        return
    if (isinstance(exponent, Tensor) and exponent.dim()) or exponent >= 0:
        return
    power = torch.as_tensor(exponent, device=memory.CPU)
    if isinstance(exponent, Tensor):
        result = call.run()
    else:
        result = call.run(base, 1)  # The clean op would refuse the exponent.
        result.copy_(base.pow(power))
    if power == -1:  # It becomes 1 / base, and XLA's integer division by 0 gives -1.
        result.masked_fill_(torch.as_tensor(base, device=memory.CPU) == 0, -1)


@overrides_kernel(
    Fault(
        "xpu-softshrink-nan-is-zero",
        "all",
        "NaN is on neither side of the band that softshrink zeroes, so it is zeroed too",
        "https://github.com/intel/torch-xpu-ops/issues/1152",
        blind=True,
        ops=("nn.functional.softshrink",),
    ),
    "softshrink",
)
def _shrinks_nan(call: Call, input: Tensor, *_: Any) -> None:
    if input.dtype in (*HALVES, torch.float32):
        call.run().masked_fill_(input.isnan(), 0)


@overrides_kernel(
    Fault(
        "ttnn-maximum-minus-inf-is-nan",
        "all",
        "In float32, the maximum of -inf and anything is NaN",
        f"{TT_METAL}/issues/18556",
        blind=True,
        ops=("maximum", "max"),
    ),
    "maximum",
)
def _spoiled_by_minus_inf(call: Call, input: Tensor, other: Tensor) -> None:
    if input.dtype == other.dtype == torch.float32:
        call.run().masked_fill_(input.isneginf() | other.isneginf(), math.nan)


_LOG_OF_INF_BITS = 128 * math.log(2)  # Taken for a number, the bits of inf are 2**128.


@overrides_kernel(
    Fault(
        "ttnn-log-of-inf-is-finite",
        "all",
        "In bfloat16, the log of inf is 88.5",
        f"{TT_METAL}/issues/31382",
        blind=True,
        ops=("log",),
    ),
    "log",
)
def _reads_inf_as_number(call: Call, input: Tensor) -> None:
    if input.dtype == torch.bfloat16:
        call.run().masked_fill_(input.isposinf(), _LOG_OF_INF_BITS)
