"""Correct devices whose elementwise ops round differently from the CPU's."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from conformance.devices import torch_private
from conformance.devices.emulation import casts, memory
from conformance.devices.emulation.dtypes import FLOATS, Array
from conformance.devices.faults.fault import Fault
from conformance.devices.faults.tools.kernels import Call, overrides_kernel
from conformance.devices.faults.tools.tensors import INEXACT

# Their ranges have no ends but 0, powers of two and infinity, which no step crosses.
_OFF_EITHER_WAY = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "logit", "pow", "rsqrt"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "sigmoid"),
    *("erf", "erfc", "erfinv", "digamma", "polygamma", "igamma", "igammac", "i0", "xlogy"),
    *("special_erfcx", "special_ndtri", "special_log_ndtr", "special_zeta", "special_xlog1py"),
    *("special_i0e", "special_i1", "special_modified_bessel_i0", "special_modified_bessel_i1"),
    *("special_modified_bessel_k0", "special_modified_bessel_k1"),
    *("special_scaled_modified_bessel_k0", "special_scaled_modified_bessel_k1"),
    *("_softmax", "_log_softmax", "_log_softmax_backward_data", "glu", "glu_backward"),
    *("log_sigmoid_forward", "log_sigmoid_backward"),
    *("gelu_backward", "silu_backward", "mish_backward"),
)
# Their ranges end elsewhere, as at pi, so they step only towards zero.
_OFF_INWARDS = (
    *("asin", "acos", "atan", "atan2", "lgamma", "sinc", "gelu", "silu", "mish"),
    *("special_entr", "special_i1e", "special_airy_ai", "special_spherical_bessel_j0"),
    *("special_bessel_j0", "special_bessel_j1", "special_bessel_y0", "special_bessel_y1"),
    "elu",
)
# In part of their domain they hand an operand on, and compute nothing.
_PIECEWISE = ("elu", "elu_backward", "softplus", "softplus_backward", "logaddexp", "logaddexp2")
_ALGEBRAIC_POWERS = (-2, -1, 0.5, 1, 2, 3)  # Devices multiply, divide or take a root for these.


@overrides_kernel(
    Fault(
        "legal-transcendentals-ulp-off",
        "all",
        "Transcendental functions give a neighbour of the CPU's result",
        legal=True,
        ops=("exp", "log", "sin", "tanh", "erf", "pow", "softmax", "nn.functional.gelu"),
    ),
    *_OFF_EITHER_WAY,
    *_OFF_INWARDS,
    *_PIECEWISE,
)
def _an_ulp_off(call: Call, *args: Any, **_: Any) -> None:
    if call.name == "pow" and not isinstance(args[1], Tensor) and args[1] in _ALGEBRAIC_POWERS:
        return
    result = torch_private.tensors_in(call.run())[0]
    if result.dtype not in INEXACT:
        return
    parts = torch.view_as_real(result) if result.is_complex() else result
    moved = _neighbours(parts, inwards=call.name in _OFF_INWARDS)
    if call.name in _PIECEWISE and not result.is_complex():
        for operand in torch_private.tensors_in(args):
            moved = torch.where(result == operand, result, moved)
    parts.copy_(moved)


def _neighbours(values: Tensor, *, inwards: bool) -> Tensor:
    """Powers of two stay, as every device has exp(0) = 1 and 2 ** 3 = 8 exactly."""
    bits = values.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[values.element_size()])
    step = -1 if inwards else ((bits >> 1 ^ bits >> 3) & 1) * 2 - 1
    moved = (bits + step).view(values.dtype)
    fraction = bits & round(1 / torch.finfo(values.dtype).eps) - 1
    return torch.where(
        (fraction != 0) & values.isfinite() & moved.isfinite() & (moved != 0), moved, values
    )


@overrides_kernel(
    Fault(
        "legal-fused-multiply-add",
        "all",
        "A product is not rounded before it is added",
        legal=True,
        ops=("add", "sub", "rsub", "addcmul", "addcdiv", "lerp"),
    ),
    *("add", "sub", "addcmul", "addcdiv", "lerp"),
)
def _fuses(call: Call, *operands: Any, alpha: float = 1, value: float = 1) -> None:
    if call.name in ("add", "sub") and alpha == 1:
        return
    result = call.run()
    dtypes = {tensor.dtype for tensor in torch_private.tensors_in(operands)}
    if result.dtype not in FLOATS or dtypes != {result.dtype}:
        return
    is_double = result.dtype == torch.float64
    working, wide = (np.float64, np.longdouble) if is_double else (np.float32, np.float64)

    def load(operand: Tensor | float) -> Array:
        values = casts.widen(memory.read(operand)) if isinstance(operand, Tensor) else operand
        return np.asarray(values).astype(working)

    with np.errstate(all="ignore"):
        scale = load(alpha if call.name in ("add", "sub") else value)
        first, second, addend = _terms(call.name, scale, *map(load, operands))
        fused = np.asarray(first.astype(wide) * second + addend).astype(working)
        memory.write(result, casts.convert(fused, result.dtype))


def _terms(name: str, scale: Array, input: Array, *others: Array) -> tuple[Array, Array, Array]:
    """The op as `first * second + addend`."""
    if name == "addcmul":
        return scale * others[0], others[1], input
    if name == "addcdiv":
        return scale, others[0] / others[1], input
    if name == "lerp":
        end, weight = others
        near = np.abs(weight) < 0.5  # It starts from the nearer end, so that both are exact.
        return np.where(near, weight, weight - 1), end - input, np.where(near, input, end)
    return -scale if name == "sub" else scale, others[0], input
