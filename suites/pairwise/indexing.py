"""Recipes for ops that take indices or masks. What an op must not read holds junk."""

import math
from typing import Any

import torch
from torch import Tensor

from conformance.suites.pairwise.draw import (
    PAST_16_BITS,
    Arguments,
    Draw,
    Shape,
    arguments,
    recipe,
    resized,
)


def _indices(draw: Draw, length: int, *, distinct: bool = False) -> Tensor:
    """A vector of them, which reaches the last element if it is not empty."""
    counts = {"as many": length, "fewer": (length + 1) // 2, "one": 1, "none": 0}
    counts |= {} if distinct else {"more": length + 70}
    count = counts[draw.one_of("indices", *counts)]
    if distinct:
        return (torch.randperm(count) - count + length)[:count]
    return torch.cat([torch.randint(length, (count,)), torch.tensor([length - 1])])[1:]


def _either_width(draw: Draw, indices: Tensor) -> Tensor:
    return indices.to(draw.one_of("index dtype", torch.int64, torch.int32))


def _either_sign(draw: Draw, indices: Tensor, length: int) -> Tensor:
    return indices - length * (indices % 2) if draw.flag("negative indices") else indices


def _with_junk_elsewhere(draw: Draw, input: Tensor, dim: int, indices: Tensor) -> Tensor:
    return draw.junk(
        input, torch.ones_like(input, dtype=torch.bool).index_fill(dim, indices, False)
    )


@recipe("index_select")
def index_select(draw: Draw) -> Arguments:
    shape, dim = draw.shape_and_dim(least=1, least_other=0)
    indices = _indices(draw, shape[dim])
    input = _with_junk_elsewhere(draw, draw.wide(shape), dim, indices)
    return arguments(input, dim=dim, index=_either_width(draw, indices))


@recipe("index_add index_copy index_reduce")
def index_writes(draw: Draw) -> Arguments:
    shape, dim = draw.shape_and_dim(least=1, least_other=0)
    is_copy = draw.op == "index_copy"
    # Many products, or 16-bit sums, on one element would leave little to judge.
    indices = _indices(draw, shape[dim], distinct=is_copy or shape[dim] < 16)
    source = draw.summable(resized(shape, dim, len(indices)))
    call = arguments(
        draw.summable(shape), dim, indices if is_copy else _either_width(draw, indices), source
    )
    if draw.op == "index_reduce":
        call.kwargs["reduce"] = draw.one_of("reduce", "prod", "mean", "amax", "amin")
    return call


@recipe("index_fill")
def index_fill(draw: Draw) -> Arguments:
    shape, dim = draw.shape_and_dim(least=1, least_other=0)
    indices = _either_sign(draw, _indices(draw, shape[dim]), shape[dim])
    return arguments(draw.wide(shape), dim, indices, draw.fill_value())


def _index_grid(draw: Draw, shape: Shape, dim: int, *, distinct: bool) -> Tensor:
    """It may be smaller than the input in any dimension, and longer along `dim`."""
    kinds = "same", "smaller", "one of each row", *(() if distinct else ("longer",))
    kind = draw.one_of("index shape", *kinds)
    if distinct:
        grid = torch.rand(shape).argsort(dim)
    else:
        longer = resized(shape, dim, shape[dim] + 3) if kind == "longer" else shape
        grid = torch.randint(shape[dim], longer)
    if kind == "one of each row":
        return grid.narrow(dim, 0, 1).clone()
    smaller = tuple(slice((size + 1) // 2) for size in shape)
    return grid[smaller].clone() if kind == "smaller" else grid


@recipe("gather")
def gather(draw: Draw) -> Arguments:
    shape, dim = draw.shape_and_dim(least=1, least_other=0)
    return arguments(draw.wide(shape), dim=dim, index=_index_grid(draw, shape, dim, distinct=False))


@recipe("scatter scatter_add scatter_reduce")
def scatters(draw: Draw) -> Arguments:
    shape, dim = draw.shape_and_dim(least=1, least_other=0)
    index = _index_grid(draw, shape, dim, distinct=draw.op == "scatter")
    source: Any = draw.summable(index.shape)
    kinds = ["fitting", *(["a scalar"] if draw.op == "scatter" else [])]
    kinds += [] if draw.for_gradients else ["larger"]  # Autograd takes no larger one.
    kind = draw.one_of("source", *kinds)
    if kind == "larger":
        larger = draw.junk(
            draw.tensor(resized(index.shape, -1, index.shape[-1] + 2)), torch.tensor(True)
        )
        source = larger.slice_scatter(source, -1, 0, index.shape[-1])
    call = arguments(
        draw.summable(shape), dim, index, draw.scalar() if kind == "a scalar" else source
    )
    if draw.op == "scatter_reduce":
        call.kwargs["reduce"] = draw.one_of("reduce", "sum", "prod", "mean", "amax", "amin")
    return call


@recipe("take put")
def flat_indices(draw: Draw) -> Arguments:
    shape = draw.shape(least=1)
    size = math.prod(shape)
    indices = _either_sign(draw, _indices(draw, size, distinct=draw.op == "put"), size)
    if len(indices) % 2 == 0 and draw.flag("a matrix of indices"):
        indices = indices.view(2, len(indices) // 2)
    source = [draw.tensor(indices.shape)] if draw.op == "put" else []
    return arguments(draw.tensor(shape), indices, *source)


@recipe("__getitem__ index_put")
def advanced_indices(draw: Draw) -> Arguments:
    shape, dim = draw.shape_and_dim(least=1)
    dim, is_read = dim % len(shape), draw.op == "__getitem__"
    along = _either_sign(draw, _indices(draw, shape[dim], distinct=not is_read), shape[dim])
    # `index_put` cannot skip a dimension, so it gets an index for each earlier one.
    key: list[Any] = [torch.randint(size, along.shape) for size in shape[:dim]]
    kind = draw.one_of("key", "integers", "a mask", *(["after slices"] if is_read else []))
    if kind == "a mask":
        key = [draw.mask("mask", shape[: dim + 1])]
    else:
        key = [
            *([slice(None)] * dim if kind == "after slices" else key),
            _either_width(draw, along),
        ]
    input = draw.tensor(shape)
    if is_read:
        return arguments(input, tuple(key))
    picked = tuple(input[tuple(key)].shape)
    return arguments(input, tuple(key), draw.tensor(draw.broadcastable("values", picked)))


@recipe("masked_fill masked_select masked_scatter")
def masks(draw: Draw) -> Arguments:
    shape = draw.shape()
    input, mask = draw.wide(shape), draw.mask("mask", draw.broadcastable("mask", shape))
    if draw.op == "masked_select":
        return arguments(draw.junk(input, ~mask), mask)
    if draw.op == "masked_scatter":
        return arguments(draw.junk(input, mask), mask, draw.wide(shape))
    return arguments(draw.junk(input, mask), mask, draw.fill_value())


@recipe("repeat_interleave")
def repeat_interleave(draw: Draw) -> Arguments:
    shape, dim = draw.shape_and_dim()
    repeats = draw.one_of("repeats", 0, 1, 3, "each its own", "each its own again")
    if isinstance(repeats, str):
        repeats = _either_width(draw, torch.randint(3, (shape[dim],)))
    return arguments(draw.wide(shape), repeats, dim=dim)


@recipe("F.one_hot")
def one_hot(draw: Draw) -> Arguments:
    classes = draw.one_of("classes", 1, 5, 17)
    labels = torch.randint(classes, draw.shape(most=4160))
    return arguments(labels, num_classes=draw.one_of("num_classes", -1, 17))


def _table_and_words(draw: Draw) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """The padding index is among the words."""
    width, rows, count = draw.sizes(3, most=4160, least_other=1, most_other=PAST_16_BITS)
    words = torch.randint(rows, (count, 2))
    padding = draw.one_of("padding_idx", None, 0, -1)
    if padding is not None:
        words[-1, 0] = padding % rows
    table = _with_junk_elsewhere(draw, draw.tensor((rows, width)), 0, words.flatten())
    return table, _either_width(draw, words), {"padding_idx": padding}


@recipe("F.embedding")
def embedding(draw: Draw) -> Arguments:
    table, words, options = _table_and_words(draw)
    shapes = {"a vector": (-1,), "a matrix": (-1, 2), "three axes": (-1, 1, 2)}
    if not draw.for_gradients and draw.one_of("max_norm", *range(4)) == 0:
        options["max_norm"] = 1.5  # It scales the rows of the table in place.
    return arguments(words.view(shapes[draw.one_of("words", *shapes)]), table, **options)


@recipe("F.embedding_bag")
def embedding_bag(draw: Draw) -> Arguments:
    table, words, options = _table_and_words(draw)
    mode = draw.one_of("mode", "sum", "mean", "max")
    # `max` has no such option. The CPU divides by the wrong word's count, so all are as frequent.
    options["scale_grad_by_freq"] = mode != "max" and draw.flag("scale_grad_by_freq")
    if options["scale_grad_by_freq"]:
        distinct = words.unique()
        words = torch.stack([distinct, distinct.roll(1)], 1)
    if draw.flag("offsets"):  # Two bags are empty.
        words = words.flatten()
        starts = [0, 0, len(words) // 2, len(words)]
        options["offsets"] = torch.tensor(starts, dtype=words.dtype)
    if mode == "sum":
        options["per_sample_weights"] = draw.maybe("weights", draw.tensor(words.shape))
    return arguments(words, table, mode=mode, **options)
