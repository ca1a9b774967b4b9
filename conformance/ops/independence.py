"""Finds the dimensions along which an op's results do not depend on each other.

Row 7 of a matrix product needs only row 7 of its left factor. So a few rows of a large call make a
small call, which must give those rows of the large one's result.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

Arguments = Mapping[str, Any]

# Which dimension of each argument, and of each result, runs along it. A result is named by its
# position. An argument may also be a list of sizes, or one size.
Dimension = dict[str | int, int]
EVERY_RESULT = "every result"


class Split(NamedTuple):
    """Names some results of a call, and the dimensions along which they are independent."""

    dimensions: list[Dimension]
    results: tuple[int, ...] | None = None  # None stands for all of them.


def _tensors(arguments: Arguments) -> dict[str, torch.Tensor]:
    """Finds the tensor arguments by name. The first tensor of a list stands for the list."""
    firsts = {n: v[0] if isinstance(v, list) and v else v for n, v in arguments.items()}
    return {name: value for name, value in firsts.items() if isinstance(value, torch.Tensor)}


def _shared(arguments: Arguments, dim: int) -> Dimension:
    return dict.fromkeys([*_tensors(arguments), EVERY_RESULT], dim)


def elementwise(arguments: Arguments) -> list[Split]:
    rank = max((tensor.ndim for tensor in _tensors(arguments).values()), default=0)
    return [Split([_shared(arguments, dim) for dim in range(-rank, 0)])]


def rows_and_columns(arguments: Arguments) -> list[Split]:
    *added, left, right = (name for name in _tensors(arguments) if name != "out")
    if arguments[right].ndim < 2:
        return [Split([])]
    factors = {-3: [left, right], -2: [left], -1: [right]}
    dims = range(-arguments[right].ndim, 0)
    return [Split([dict.fromkeys([*added, *factors[dim], EVERY_RESULT], dim) for dim in dims])]


def beside_dim(arguments: Arguments) -> list[Split]:
    """Splits an op such as softmax, whose result has the shape of its operands."""
    rank = next(iter(_tensors(arguments).values())).ndim
    others = (dim for dim in range(rank) if dim != arguments["dim"] % rank)
    return [Split([_shared(arguments, dim) for dim in others])]


def unreduced(arguments: Arguments) -> list[Split]:
    rank, dims = arguments["self"].ndim, arguments.get("dim")
    reduced = [dims] if isinstance(dims, int) else dims or range(rank)
    kept = [dim for dim in range(rank) if dim not in reduced and dim - rank not in reduced]
    in_result = kept if arguments.get("keepdim") else range(len(kept))
    pairs = zip(kept, in_result, strict=True)
    return [Split([{"self": dim, EVERY_RESULT: at} for dim, at in pairs])]


def _normalised_rows(arguments: Arguments) -> list[Dimension]:
    leading = arguments["input"].ndim - len(arguments["normalized_shape"])
    names = "grad_out", "input", "mean", "rstd", EVERY_RESULT
    return [dict.fromkeys(names, dim) for dim in range(leading)]


def layer_norm(arguments: Arguments) -> list[Split]:
    return [Split(_normalised_rows(arguments))]


def layer_norm_gradients(arguments: Arguments) -> list[Split]:
    names = "grad_out", "input", "normalized_shape", "weight", "bias", 1, 2
    columns: Dimension = dict.fromkeys(names, -1)
    return [Split(_normalised_rows(arguments), (0,)), Split([columns], (1, 2))]


def batch_norm(arguments: Arguments) -> list[Split]:
    """Splits batch norm and its gradient, in which each channel is on its own."""
    return [Split([_shared(arguments, 0) | {"input": 1, "grad_out": 1, 0: 1}])]


def channels(arguments: Arguments) -> list[Split]:
    """Splits a step of a synchronized batch norm that gives a result for each element."""
    statistics = "mean", "invstd", "weight", "bias", "sum_dy", "sum_dy_xmu"
    return [Split([{"input": 1, "grad_out": 1, EVERY_RESULT: 1, **dict.fromkeys(statistics, 0)}])]


def channel_sums(arguments: Arguments) -> list[Split]:
    return [Split([channels(arguments)[0].dimensions[0] | {EVERY_RESULT: 0}])]


def linear_gradients(arguments: Arguments) -> list[Split]:
    if arguments["weight"].ndim != 2:
        return [Split([])]
    leading = range(arguments["self"].ndim - 1)
    rows: list[Dimension] = [{"self": dim, "grad_output": dim, 0: dim} for dim in leading]
    inputs: Dimension = {"self": -1, "weight": 1, 0: -1, 1: 1}
    outputs: Dimension = {"grad_output": -1, "weight": 0, 1: 0, 2: 0}
    return [Split([*rows, inputs], (0,)), Split([outputs, inputs], (1,)), Split([outputs], (2,))]


def group_norm(arguments: Arguments) -> list[Split]:
    return [Split([dict.fromkeys(("input", "N", EVERY_RESULT), 0)])]


def _channels(arguments: Arguments) -> tuple[int, int]:
    """Gives the dimensions of a convolution's weight that hold its output and input channels."""
    return (1, 0) if arguments["transposed"] else (0, 1)


def convolution(arguments: Arguments) -> list[Split]:
    batch: Dimension = {"input": 0, EVERY_RESULT: 0}
    outputs: Dimension = {"weight": _channels(arguments)[0], "bias": 0, EVERY_RESULT: 1}
    return [Split([batch, outputs] if arguments["groups"] == 1 else [batch])]


def convolution_gradients(arguments: Arguments) -> list[Split]:
    batch: Dimension = {"grad_output": 0, "input": 0, 0: 0}
    if arguments["groups"] != 1:
        return [Split([batch], (0,)), Split([], (1, 2))]
    out_dim, in_dim = _channels(arguments)
    inputs: Dimension = {"input": 1, "weight": in_dim, 0: 1, 1: in_dim}
    outputs: Dimension = {"grad_output": 1, "weight": out_dim, "bias_sizes": 0, 1: out_dim, 2: 0}
    return [Split([batch, inputs], (0,)), Split([outputs, inputs], (1,)), Split([outputs], (2,))]


def attention(arguments: Arguments) -> list[Split]:
    """Splits along the batch, and along the heads unless several of them share a key."""
    query, key = arguments["query"], arguments["key"]
    dims = (dim for dim in range(query.ndim - 2) if query.shape[dim] == key.shape[dim])
    is_alike = query.ndim == key.ndim == arguments["value"].ndim
    masks = "attn_mask", "attn_bias"
    dimensions = [_shared(arguments, dim) | dict.fromkeys(masks, dim - query.ndim) for dim in dims]
    return [Split(dimensions if is_alike else [])]


def planes(arguments: Arguments) -> list[Split]:
    """Splits pooling and upsampling along the first dimension, and the channels of images."""
    window = arguments.get("kernel_size") or arguments.get("output_size") or ()
    has_channels = len(window) == 2 and next(iter(_tensors(arguments).values())).ndim == 4
    dims = range(2 if has_channels else 1)
    return [Split([_shared(arguments, dim) | {"input_size": dim} for dim in dims])]


def embedding_gradient(arguments: Arguments) -> list[Split]:
    return [Split([{"grad_output": -1, EVERY_RESULT: -1}])]


def class_loss_gradient(arguments: Arguments) -> list[Split]:
    rows: Dimension = dict.fromkeys(("grad_output", "self", "target", EVERY_RESULT), 0)
    return [Split([rows] if arguments["self"].ndim > 1 else [])]
