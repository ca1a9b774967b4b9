"""Indexing and scatter: long axes, repeated and negative indices, and exact values."""

import copy
from typing import Any

import pytest
import torch

from conformance.api import STANDARD_DTYPES, Device, function_named, random_tensor
from conformance.suites.common.families import (
    FEW_LENGTHS,
    along_each_axis,
    check,
    check_gradients,
    check_if_valid,
    drawn_from_edges,
    each_dtype,
    each_op,
    float32_for_smoke,
    standard,
    tame,
)

pytestmark = pytest.mark.sweep

MOVES = "index_select gather take index_copy index_fill scatter index_put"
MASKS = "masked_select masked_fill masked_scatter nonzero"
ADDS = "index_add scatter_add"


def arguments_of(op: str, x: torch.Tensor, dim: int, *, repeats: bool = False) -> tuple[Any, ...]:
    """They reach the last element along `dim`."""
    length, source = x.shape[dim], x.flip(0)
    order = torch.randint(length, (length,)) if repeats else torch.randperm(length)
    spread = torch.rand(x.shape).argsort(dim) // (2 if repeats else 1)
    mask = (torch.rand(x.shape) < 0.5).index_fill(dim, torch.tensor(length - 1), True)
    some = order[order % 3 == (length - 1) % 3]
    arguments: dict[str, tuple[Any, ...]] = {
        "index_select": (x, dim, order),
        "gather": (x, dim, spread),
        "take": (x, torch.randperm(x.numel()) - x.numel() // 2),
        "index_copy": (x, dim, order, source),
        "index_add": (x, dim, order, source),
        "index_fill": (x, dim, some, 1),
        "scatter": (x, dim, spread, source),
        "scatter_add": (x, dim, spread, source),
        "index_put": (x, (torch.randperm(len(x)) - len(x) // 2,), source),
        "masked_select": (x, mask),
        "masked_fill": (x, mask, 1),
        "masked_scatter": (x, mask, source),
        "nonzero": (x.masked_fill(~mask, 0),),
    }
    return arguments[op]


@each_op(MOVES, MASKS, ADDS)
@each_dtype(torch.float32, torch.int8)
@standard
def test_lengths(device: Device, op: str, dtype: torch.dtype) -> None:
    for shape, dim in along_each_axis(FEW_LENGTHS):
        check(
            device,
            op,
            *arguments_of(op, random_tensor(shape, dtype), dim, repeats=op in ADDS.split()),
        )


@each_op(MOVES, MASKS)
@each_dtype(*STANDARD_DTYPES)
@float32_for_smoke
def test_values_come_through(device: Device, op: str, dtype: torch.dtype) -> None:
    """Not so where the op goes through float32, or multiplies by a mask."""
    for shape, dim in (((7, 40), 0), ((3, 4, 5, 6), 1), ((2, 3, 2, 2, 3, 2), -2)):
        check(device, op, *arguments_of(op, drawn_from_edges(shape, dtype), dim))


@each_op(ADDS, "index_put scatter_reduce index_reduce")
@each_dtype(torch.float32, torch.float16, torch.int32, torch.int64, torch.bool)
@float32_for_smoke
def test_many_writes_to_one_element(device: Device, op: str, dtype: torch.dtype) -> None:
    for count in (9, 40) if dtype == torch.float16 else (9, 300, 5000):
        reach = 2**40 if dtype == torch.int64 else 4
        x, source = (random_tensor((rows, 3), dtype, -reach, reach) for rows in (5, count))
        rows = torch.randint(4, (count,))  # The last row is left alone.
        index = rows if op.startswith("index") else torch.randint(4, (count, 3))
        if op == "index_put":
            check(device, op, x, (rows,), source, accumulate=True)
        elif op in ADDS.split():
            check(device, op, x, 0, index, source)
        if "reduce" not in op:
            continue
        for how in ("sum", "mean", "amax", "amin", *(["prod"] if count == 9 else [])):
            for includes in (True, False):
                check_if_valid(device, op, x, 0, index, source, how, include_self=includes)


def keys() -> list[tuple[Any, ...]]:
    """For a tensor of shape (5, 4, 3, 6)."""
    rows, grid, every = torch.tensor([4, -5, 2]), torch.tensor([[0, 2], [-1, 1]]), slice(None)
    mask = torch.arange(20).view(5, 4) % 3 == 0
    # The indexing of torch 2.7 counts a mask as one dimension, and rejects an integer after it.
    after_a_mask = every if torch.__version__ < "2.8" else 1
    return [
        (rows,),
        (rows.int(),),
        (grid,),
        (rows[:0],),
        (mask,),
        (mask & False,),
        (every, grid),
        (..., rows),
        (rows, every, torch.tensor([0, -1, 1])),
        (rows[:, None], torch.tensor([3, 0])),
        (mask, after_a_mask, slice(1, None, 2)),
        (None, slice(1, 4), torch.tensor(2), every, rows),
    ]


@each_op("__getitem__")
@each_dtype(torch.float32, torch.float16, torch.int64, torch.bool)
@float32_for_smoke
def test_advanced_indices(device: Device, op: str, dtype: torch.dtype) -> None:
    for key in keys():
        check(device, op, random_tensor((5, 4, 3, 6), dtype), key)


@each_op("index_put")
@each_dtype(torch.float32, torch.float16, torch.int64, torch.bool)
@float32_for_smoke
def test_values_are_broadcast(device: Device, op: str, dtype: torch.dtype) -> None:
    x = tame((5, 4, 3, 6), dtype)
    for key in keys():
        shape = tuple(x[key].shape)
        for kept in range(len(shape) + 1):
            values = tame(shape[kept:], dtype)
            device.check(torch.Tensor.__setitem__, x, key, values)
            if all(map(torch.is_tensor, key)):
                check(device, op, x, key, values, accumulate=True)


@each_op("index_select gather take index_copy index_add scatter scatter_add index_put")
@standard
def test_rejects_an_index_past_the_end(device: Device, op: str) -> None:
    x, *rest = arguments_of(op, tame((4, 3), torch.float32), 0)
    check(device, op, x, *rest)
    rest = copy.deepcopy(rest)
    index = rest[0][0] if op == "index_put" else rest[op != "take"]
    index.view(-1)[-1] = x.numel() if op == "take" else len(x)
    device.check_raises(function_named(op), x, *rest)


@each_op("index_select gather index_add scatter_add masked_select masked_fill F.embedding")
@standard
def test_gradients(device: Device, op: str) -> None:
    for shape, dim in (((3, 4, 5, 6), 1), ((2, 1025), 1), ((4097, 3), 0)):
        x = tame(shape, torch.float32)
        if op.endswith("embedding"):
            table, words = x.flatten(1), torch.randint(len(x), (5, 700))
            check_gradients(device, op, words, table, padding_idx=1)
        else:
            check_gradients(device, op, *arguments_of(op, x, dim, repeats=True))
