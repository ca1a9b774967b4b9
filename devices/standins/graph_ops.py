"""The ops of a PopART graph. Each takes its input tensors, and then its attributes."""

from collections.abc import Callable

import torch

from conformance.devices.emulation import memory


def bucketize(input: torch.Tensor, boundaries: torch.Tensor, right: int = 0) -> torch.Tensor:
    if right not in (0, 1):
        raise ValueError(f"right must be 0 or 1, not {right}")
    allowed = (torch.uint32, torch.int32, torch.float16, torch.float32)
    if input.dtype != boundaries.dtype or input.dtype not in allowed:
        raise TypeError(f"bucketize cannot search {boundaries.dtype} for {input.dtype}")
    return torch.bucketize(input, boundaries, out_int32=True, right=bool(right))


def cumsum(
    input: torch.Tensor, axis: torch.Tensor, exclusive: int = 0, reverse: int = 0
) -> torch.Tensor:
    dim = int(memory.read(axis).item())  # A constant, which the compiler reads.
    if reverse:
        return cumsum(input.flip(dim), axis, exclusive).flip(dim)
    if exclusive:
        first = torch.zeros_like(input.narrow(dim, 0, 1))
        input = torch.cat([first, input.narrow(dim, 0, input.shape[dim] - 1)], dim)
    return input.cumsum(dim, dtype=input.dtype)


def cast(input: torch.Tensor, to: str) -> torch.Tensor:
    return input.to(getattr(torch, to.lower()))  # "FLOAT16", "INT32" and so on.


_AS_IN_TORCH = (
    *("abs", "sign", "neg", "ceil", "floor", "sqrt", "exp", "log", "erf", "reciprocal"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "sigmoid", "relu"),
    *("add", "sub", "mul", "pow", "matmul", "where", "greater", "less"),
    *("logical_and", "logical_or", "logical_xor", "logical_not"),
)

Kernels = dict[str, Callable[..., torch.Tensor]]
GRAPHCORE: Kernels = {"bucketize": bucketize}
ONNX: Kernels = {name: getattr(torch, name) for name in _AS_IN_TORCH}
ONNX |= {"equal": torch.eq, "identity": torch.clone, "cumsum": cumsum, "cast": cast}
