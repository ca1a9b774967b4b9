"""Says how many terms an op adds up for one element of a result, and what those terms are.

A sum's error grows with its own terms, and not with the batch that it is part of.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from conformance.ops.spec import AtenCall

_MOST_PRODUCTS = 2**24  # To list more takes over a second, and gigabytes.


def guessed(call: AtenCall) -> int:
    """Guesses for an op whose row does not say. It errs on the large side, taking a whole axis."""
    dims = call.arguments.get("dim")
    if call.operands and call.operands[0].ndim and (dims or dims == 0):
        shape = call.operands[0].shape
        listed = [dims] if isinstance(dims, int) else dims
        if all(-len(shape) <= dim < len(shape) for dim in listed):
            return max(per_result(call), math.prod(shape[dim] for dim in listed))
    # The first of three or more axes is a batch.
    axes = (size for each in call.operands for size in each.shape[1 if each.ndim > 2 else 0 :])
    return max([per_result(call), *axes])


def per_result(call: AtenCall) -> int:
    """Shares out the elements of the largest operand among those of the smallest result."""
    fewest = min((tensor.numel() for tensor in call.results if tensor.numel()), default=1)
    return max([1, *(tensor.numel() // fewest for tensor in call.operands)])


def along_dim(call: AtenCall) -> int:
    first = call.operands[0]
    return int(first.shape[call.arguments["dim"]]) if first.ndim else 1


def last_size(call: AtenCall) -> int:
    return call.operands[0].shape[-1]


def across_dim(call: AtenCall) -> int:
    return call.operands[0].numel() // max(along_dim(call), 1)


def inner_size(call: AtenCall) -> int:
    return _factors(call)[0].shape[-1]


def inner_size_of_each_batch(call: AtenCall) -> int:
    batches, _, inner = _factors(call)[0].shape
    return batches * inner


def diagonal(call: AtenCall) -> int:
    return min(call.operands[0].shape)


def window(call: AtenCall) -> int:
    """Counts the elements in a pooling window. One size stands for up to three dimensions."""
    sizes: Sequence[int] = call.arguments["kernel_size"]
    return sizes[0] ** 3 if len(sizes) == 1 else math.prod(sizes)


def adaptive_window(call: AtenCall) -> int:
    """Uneven windows overlap, and so hold up to one more element in each dimension."""
    pairs = zip(call.operands[0].shape, call.results[0].shape, strict=True)
    return math.prod(math.ceil(old / new) + 1 for old, new in pairs if new and old != new)


def convolution(call: AtenCall) -> int:
    return _taps(call, is_transposed=call.arguments["transposed"])


def convolution_gradients(call: AtenCall) -> list[int]:
    """The gradients of the weight and the bias add up every position in the batch."""
    given = call.arguments
    names = ("grad_output", "input") if given["transposed"] else ("grad_output",)
    positions = max(given[name].numel() // max(given[name].shape[1], 1) for name in names)
    return _by_result(call, _taps(call, is_transposed=not given["transposed"]), positions)


def _taps(call: AtenCall, *, is_transposed: bool) -> int:
    first, second, *kernel = call.arguments["weight"].shape
    channels = first // call.arguments["groups"] if is_transposed else second
    return int(channels * math.prod(kernel))


def layer_norm_gradients(call: AtenCall) -> list[int]:
    width = math.prod(call.arguments["normalized_shape"])
    return _by_result(call, width, call.arguments["input"].numel() // max(width, 1))


def group_norm_gradients(call: AtenCall) -> list[int]:
    given = call.arguments
    return _by_result(call, given["C"] // given["group"] * given["HxW"], given["N"] * given["HxW"])


def _by_result(call: AtenCall, of_input: int, of_parameters: int) -> list[int]:
    """Gives a count for each gradient that came back. The input's is first, if it was wanted."""
    counts = [of_parameters] * len(call.results)
    return [of_input, *counts[1:]] if call.arguments["output_mask"][0] else counts


def attention(call: AtenCall) -> int:
    return int(max(call.arguments["key"].shape[-2:]))


def attention_gradients(call: AtenCall) -> int:
    """A key's gradient adds up the queries of every head that shares it."""
    query, key = call.arguments["query"], call.arguments["key"]
    sharing = query.shape[1] // max(key.shape[1], 1)
    return max(attention(call), int(query.shape[-2] * sharing))


def targets(call: AtenCall) -> int:
    """A class loss takes one element for each target, whatever the number of classes."""
    return int(call.arguments["target"].numel())


def repeats_of_an_index(call: AtenCall) -> int:
    """Counts the most writes that one element can get, and its own earlier value."""
    index = call.arguments.get("index", call.arguments.get("indices"))
    if not index.numel():
        return 1
    # Each line along `dim` of a scatter's index writes to elements of its own.
    lines = _rows(index, call.arguments.get("dim") if index.ndim > 1 else None).long()
    lines = lines - lines.min()
    apart = lines + torch.arange(len(lines)).unsqueeze(1) * (lines.max() + 1)
    return int(apart.unique(return_counts=True)[1].max()) + 1


def repeats_of_a_place(call: AtenCall) -> int:
    """Does the same for `put` and `index_put`, whose indices may be negative, or masks."""
    given = call.arguments
    places = torch.arange(given["self"].numel()).view(given["self"].shape)
    if "indices" in given:
        chosen = torch.ops.aten.index(places, given["indices"])
    else:
        chosen = places.take(given["index"])
    return int(chosen.flatten().bincount(minlength=1).max()) + 1


def pairs_of_classes(call: AtenCall) -> int:
    """A multi-label loss has a term for each target with each class. It may add up its batch."""
    scores = torch.atleast_1d(call.arguments["self"])
    return int(scores.shape[-1] ** 2 + scores.numel())


def _rows(tensor: Tensor, dims: int | Sequence[int] | None) -> Tensor:
    """Makes a matrix with one row for each result of a reduction over `dims`."""
    listed = [dims] if isinstance(dims, int) else list(dims or ())
    if not (listed and tensor.ndim):
        return tensor.reshape(1, -1)
    moved = tensor.movedim(listed, list(range(-len(listed), 0)))
    return moved.reshape(-1, math.prod(tensor.shape[dim] for dim in listed))


def _factors(call: AtenCall) -> list[Tensor]:
    return call.operands[-3:-1] if "out" in call.arguments else call.operands[-2:]


# Each of these gives the terms of an op's sums, as matrices in float64 with one sum in each row.


def elements(call: AtenCall) -> list[Tensor]:
    return [_rows(call.operands[0].double(), call.arguments.get("dim"))]


def squares(call: AtenCall) -> list[Tensor]:
    return [elements(call)[0].square()] if call.arguments.get("ord", 2) == 2 else []


def exponentials(call: AtenCall) -> list[Tensor]:
    (rows,) = elements(call)
    return [(rows - rows.amax(1, keepdim=True)).exp()]


def moments(call: AtenCall) -> list[Tensor]:
    """Gives the terms of a mean, and those of a variance."""
    shape = call.arguments.get("normalized_shape")
    dims = range(-len(shape), 0) if shape else call.arguments.get("dim")
    rows = _rows(call.operands[0].double(), dims)
    return [rows, (rows - rows.mean(1, keepdim=True)).square()]


def products(call: AtenCall) -> list[Tensor]:
    left, right = (torch.atleast_2d(factor.double()) for factor in _factors(call))
    columns = right.mT if _factors(call)[1].ndim > 1 else right
    if left.numel() * columns.shape[-2] > _MOST_PRODUCTS:
        return []
    return [_rows(left.unsqueeze(-2) * columns.unsqueeze(-3), -1)]
