"""Recipes for ops that rearrange values, and for those that make a tensor from numbers."""

from functools import partial

import torch

from conformance.suites.pairwise.draw import (
    NEXT_TO_NOTHING,
    PAST_16_BITS,
    Arguments,
    Draw,
    arguments,
    recipe,
    resized,
)


@recipe("cat stack")
def joins(draw: Draw) -> Arguments:
    shape, dim = draw.shape_and_dim()
    others = draw.one_of("the other pieces", (), (None,), (None, None), (0, 3), (1, 2, 5, 1))
    sizes = [shape[dim] if size is None or draw.op == "stack" else size for size in others]
    pieces = [draw.wide(resized(shape, dim, size)) for size in sizes]
    pieces.insert(len(pieces) // 2, draw.wide(shape))
    return arguments(pieces, dim=dim)


@recipe("flip roll")
def reversals_and_rotations(draw: Draw) -> Arguments:
    shape, dim = draw.shape_and_dim()
    dims = [dim, (dim + 1) % len(shape)] if len(shape) > 1 and draw.flag("two dims") else [dim]
    if draw.op == "flip":
        return arguments(draw.wide(shape), dims=dims if draw.one_of("any dims", *range(8)) else [])
    shifts = {"none": 0, "one": 1, "back": -3, "a whole turn": shape[dim], "more": shape[dim] + 2}
    shift = shifts[draw.one_of("shift", *shifts)]
    if draw.one_of("flattened", 0, 1, 2) == 0:
        return arguments(draw.wide(shape), shift)
    return arguments(draw.wide(shape), [shift] * len(dims), dims=dims)


@recipe("repeat")
def repeat(draw: Draw) -> Arguments:
    shape, dim = draw.shape_and_dim(range(5))
    counts = resized([1] * len(shape), dim, draw.one_of("count", 0, 1, 3))
    return arguments(draw.wide(shape), (2, *counts) if draw.flag("a new axis") else counts)


@recipe("tril triu diagonal_copy fliplr flipud")
def of_matrices(draw: Draw) -> Arguments:
    return arguments(draw.wide(draw.shape(range(2, 6))))


@recipe("rot90")
def rot90(draw: Draw) -> Arguments:
    shape, dim = draw.shape_and_dim(range(2, 6))
    return arguments(draw.wide(shape), draw.one_of("k", 0, 1, 2, -1), [dim, (dim + 1) % len(shape)])


@recipe("diag")
def diag(draw: Draw) -> Arguments:
    return arguments(
        draw.wide(draw.shape([1], most=65) if draw.flag("a vector") else draw.shape([2]))
    )


@recipe("diag_embed")
def diag_embed(draw: Draw) -> Arguments:
    return arguments(
        draw.wide(draw.shape(range(1, 4), most=65)), offset=draw.one_of("offset", 0, -2, 1)
    )


@recipe("diagonal_scatter")
def diagonal_scatter(draw: Draw) -> Arguments:
    input, offset = draw.wide(draw.shape(range(2, 6))), draw.one_of("offset", 0, -2, 1)
    return arguments(input, draw.wide(input.diagonal(offset).shape), offset)


@recipe("select select_scatter")
def selections(draw: Draw) -> Arguments:
    shape, dim = draw.shape_and_dim(least=1)
    input, index = draw.wide(shape), draw.one_of("index", 0, -1)
    source = [draw.wide(input.select(dim, 0).shape)] if draw.op == "select_scatter" else []
    return arguments(input, *source, dim=dim, index=index)


@recipe("slice_scatter")
def slice_scatter(draw: Draw) -> Arguments:
    shape, dim = draw.shape_and_dim()
    start, step = draw.one_of("start", 0, 1, -3), draw.one_of("step", 1, 2, 3)
    end = draw.one_of("end", -1, 2**62)
    source = draw.wide(resized(shape, dim, len(range(shape[dim])[start:end:step])))
    return arguments(draw.wide(shape), source, dim=dim, start=start, end=end, step=step)


@recipe("__getitem__:slices")
def slices(draw: Draw) -> Arguments:
    """Either end may lie outside the tensor, and the start may lie past the end."""
    shape, dim = draw.shape_and_dim()
    start, end = draw.one_of("start", None, 1, -1, -(2**40)), draw.one_of("end", None, 0, -2, 2**40)
    part = slice(start, end, draw.one_of("step", None, 2, 70))
    return arguments(draw.wide(shape), (*[slice(None)] * (dim % len(shape)), part))


@recipe("narrow narrow_copy")
def narrow(draw: Draw) -> Arguments:
    shape, dim = draw.shape_and_dim(least=1)
    start = draw.one_of("start", 0, 1)
    return arguments(draw.wide(shape), dim=dim, start=start, length=(shape[dim] - start + 1) // 2)


@recipe("split_with_sizes_copy")
def split(draw: Draw) -> Arguments:
    shape, dim = draw.shape_and_dim()
    first = shape[dim] // draw.one_of("parts", 1, 2, 3)
    return arguments(draw.wide(shape), [first, 0, shape[dim] - first], dim=dim)


@recipe("unfold unfold_copy")
def windows(draw: Draw) -> Arguments:
    shape, dim = draw.shape_and_dim(range(1, 5), least=1)
    size = min(draw.one_of("size", 1, 2, 5), shape[dim])
    return arguments(draw.tensor(shape), dim, size, draw.one_of("step", 1, 2, 3))


@recipe("permute_copy")
def permutation(draw: Draw) -> Arguments:
    shape, dim = draw.shape_and_dim()
    others = [each for each in range(len(shape)) if each != dim % len(shape)]
    others = others[::-1] if draw.flag("reversed") else others
    return arguments(draw.wide(shape), [dim, *others] if draw.flag("first") else [*others, dim])


@recipe("clone zeros_like ones_like")
def in_a_memory_format(draw: Draw) -> Arguments:
    shape = draw.shape()
    formats = [torch.preserve_format, torch.contiguous_format]
    formats += {4: [torch.channels_last], 5: [torch.channels_last_3d]}.get(len(shape), [])
    return arguments(draw.wide(shape), memory_format=draw.one_of("format", *formats))


@recipe("zero_")
def zero(draw: Draw) -> Arguments:
    return arguments(draw.junk(draw.tensor(draw.shape()), torch.tensor(True)))


def _padding(draw: Draw, mode: str) -> Arguments:
    """Reflection allows up to one less than the size, and the others up to the size."""
    shape = draw.shape(range(2, 6), least=1, most=4160 if mode == "circular" else PAST_16_BITS)
    counts = range(1, len(shape) + 1) if mode == "constant" else (len(shape) - 1, len(shape) - 2)
    padded = draw.one_of("padded dimensions", *(each for each in counts if 1 <= each <= 3))
    sides = draw.one_of("sides", (1, 1), (0, 2), (70, 3), (2, 0) if mode == "circular" else (-1, 2))
    padding = [
        max(min(side, size - (mode == "reflect")), 1 - size)
        for size in shape[: -padded - 1 : -1]
        for side in sides
    ]
    if draw.flag("only the outermost is padded"):
        padding[:-2] = [0] * (len(padding) - 2)
    value = draw.scalar() if mode == "constant" else None
    if draw.op == "constant_pad_nd":
        return arguments(draw.tensor(shape), padding, value)
    return arguments(draw.tensor(shape), padding, mode=mode, value=value)


recipe("constant_pad_nd")(partial(_padding, mode="constant"))
for _mode in ("constant", "reflect", "replicate", "circular"):  # Each has kernels of its own.
    recipe(f"F.pad:{_mode}")(partial(_padding, mode=_mode))


@recipe("F.pixel_shuffle F.pixel_unshuffle F.channel_shuffle")
def shuffles(draw: Draw) -> Arguments:
    shape, factor = draw.shape(range(3, 6), least=1, most=4160), draw.one_of("factor", 1, 2, 3)
    if draw.op.endswith("unshuffle"):
        shape = (*shape[:-2], shape[-2] * factor, shape[-1] * factor)
    elif draw.op.endswith("pixel_shuffle"):
        shape = resized(shape, -3, shape[-3] * factor**2)
    else:
        shape = resized(shape, 1, shape[1] * factor)
    return arguments(draw.wide(shape), factor)


@recipe("arange")
def arange(draw: Draw) -> Arguments:
    """The end is at a whole number of steps, or just to one side, where the size changes."""
    is_float = draw.dtype.is_floating_point
    (count,) = draw.sizes(1, least=1, most=4160 if draw.dtype.itemsize > 2 else 33)
    step = draw.one_of("step", 1, 3, -1, *((0.1, -0.25) if is_float else ()))
    start = draw.one_of("start", 0, 5) + (count if step < 0 else 0)
    nudge = draw.one_of("end", 0, 1, -1) * (2**-30 if is_float else 1)
    end = start + count * step + nudge
    return arguments(start, end, step, dtype=draw.dtype, device="cpu")


@recipe("linspace logspace")
def even_steps(draw: Draw) -> Arguments:
    start, end = draw.one_of("ends", (0, 1), (2, 2), (2, 0), (2, 2 + NEXT_TO_NOTHING))
    base = {"base": draw.one_of("base", 10.0, 2.0, 0.5)} if draw.op == "logspace" else {}
    return arguments(start, end, *draw.sizes(1), **base, dtype=draw.dtype, device="cpu")


@recipe("eye tril_indices triu_indices")
def rectangles(draw: Draw) -> Arguments:
    return arguments(*draw.sizes(2), dtype=draw.dtype, device="cpu")


@recipe("full")
def full(draw: Draw) -> Arguments:
    return arguments(draw.shape(), draw.scalar(), dtype=draw.dtype, device="cpu")
