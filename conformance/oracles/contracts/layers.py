"""Holds the references of the kernels that treat each token alone, between a model's products."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from conformance.oracles.contracts.bounds import (
    FLOAT32,
    FUNCTION,
    around,
    between,
    roundoff,
    underflow,
)
from conformance.oracles.expected import Expected, ExpectedTensor
from conformance.torchapi.dtypes import format_of

# The fast `tanh` of GPUs, which 16-bit kernels use, puts a sigmoid off by this much.
_FAST_SIGMOID = 2.0**-12


def rotary_embedding(
    query: Tensor,
    key: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
) -> Expected:
    pairs = torch.arange(cos.shape[1])
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    cos, sin = (table[positions.long()].double()[:, None] for table in (cos, sin))

    def rotated(x: Tensor) -> ExpectedTensor:
        exact, error = x.double(), torch.zeros(x.shape, dtype=torch.float64)
        a, b = exact[..., first], exact[..., second]
        for at, terms in (first, (a * cos, -b * sin)), (second, (b * cos, a * sin)):
            exact[..., at] = terms[0] + terms[1]
            # The products may be rounded, and then their sum.
            sizes = terms[0].abs() + terms[1].abs()
            error[..., at] = roundoff(x.dtype, 2) * sizes + 3 * underflow(x.dtype)
        return around(exact, error, x.dtype)

    return Expected((rotated(query), rotated(key)), returned=2)


def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
) -> Expected:
    dtype, factor = x.dtype, weight.double() + weight_offset
    total = x.double() if residual is None else x.double() + residual.double()
    exact = total * (total.square().mean(-1, keepdim=True) + eps).rsqrt() * factor
    # The reciprocal root and both products may be rounded. So may the weight with its offset, and
    # the sum with the residual, which moves an element and also the root.
    roundings = 3 + bool(weight_offset) + 2 * (residual is not None)
    share = roundoff(dtype, roundings) + x.shape[-1] * FLOAT32 / 2 + FUNCTION
    parts = [around(exact, share * exact.abs() + underflow(dtype) * (factor.abs() + 1), dtype)]
    if residual is not None:
        parts.append(around(total, (roundoff(dtype) + FLOAT32) * total.abs(), dtype))
    return Expected(tuple(parts), returned=len(parts))


def gated_activation(x: Tensor, activation: str = "silu", limit: float | None = None) -> Expected:
    gate, up = x.double().chunk(2, -1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    active, error = activated(gate, activation, x.dtype)
    exact = active * up
    error = error * up.abs() + roundoff(x.dtype) * exact.abs() + underflow(x.dtype)
    return Expected((around(exact, error, x.dtype),))


def activated(gate: Tensor, activation: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Gives the activation and its error. Each is the gate times a factor from 0 to 1."""
    if activation == "silu":
        exact = functional.silu(gate)
    else:
        exact = functional.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none")
    # A small factor is 1 plus a function near -1, so its error is absolute.
    is_fast = activation != "gelu" and dtype.itemsize == 2
    of_the_factor = FUNCTION + _FAST_SIGMOID * is_fast
    # The factor may be rounded, and then its product with the gate.
    return exact, of_the_factor * gate.abs() + roundoff(dtype, 2) * exact.abs() + underflow(dtype)


def largest_of(target: torch.dtype) -> float:
    return torch.finfo(target).max if target.is_floating_point else torch.iinfo(target).max


def quantize(
    x: Tensor,
    target: torch.dtype,
    group_size: int | None = None,
    power_of_two: bool = False,
    scale: Tensor | None = None,
) -> Expected:
    # The scale and the quotient may each be rounded to the input's dtype, and a kernel may
    # multiply by a reciprocal.
    share = roundoff(x.dtype) + 4 * FLOAT32
    if scale is not None:
        return Expected((_quantized(x.double() / scale.double(), (1 + share) ** 2 - 1, target),))
    groups = x.double().unflatten(1, (-1, group_size or x.shape[1]))
    scales = groups.abs().amax(-1) / largest_of(target)
    is_zero, error = scales == 0, share * scales + underflow(x.dtype)
    if power_of_two:
        scales = scales.log2().ceil().exp2()
        error = FUNCTION * scales
    elif target == torch.int8:  # Some divide by 127.5, so as to use -128 too.
        half_the_range = scales * (1 - 127 / 127.5) / 2
        scales, error = scales - half_the_range, error + half_the_range
    divisors = scales.masked_fill(is_zero, 1)
    shares = (1 + share) * divisors / (divisors - error) - 1
    shares = shares[..., None].expand(groups.shape).flatten(1)
    quantized = _quantized((groups / divisors[..., None]).flatten(1), shares, target)
    low, high = (scales - error).masked_fill(is_zero, 0), (scales + error).masked_fill(is_zero, 1)
    return Expected((quantized, between(low, high, torch.float32)), returned=2)


def _quantized(exact: Tensor, share: Tensor | float, target: torch.dtype) -> ExpectedTensor:
    """Rounds both ends of each quotient's range, so that a tie may go either way."""
    largest, error = largest_of(target), share * exact.abs()
    least = -largest if target.is_floating_point else torch.iinfo(target).min
    ends = (exact - error).clamp(least, largest), (exact + error).clamp(-largest, largest)
    to_nearest = format_of(target).round if target.is_floating_point else np.rint
    low, high = (torch.from_numpy(to_nearest(end.numpy())) for end in ends)
    return between(low, high, target)
