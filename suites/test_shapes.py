"""Ops that rearrange and copy. They compute nothing, so every bit must arrive."""

import itertools
from collections.abc import Iterator
from typing import Any

import pytest
import torch

from conformance.api import STANDARD_DTYPES, Device, random_tensor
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

OPS = "cat stack flip roll repeat repeat_interleave tril triu F.pad transpose_copy narrow_copy"


def calls_of(op: str, x: torch.Tensor, dim: int) -> Iterator[tuple[Any, ...]]:
    length = x.shape[dim]
    arguments: dict[str, list[tuple[Any, ...]]] = {
        "cat": [([x, x.flip(dim).narrow(dim, 0, length // 2), x.flip(0)], dim)],
        "stack": [([x, x.flip(0)], dim)],
        "flip": [(x, [dim]), (x, list(range(x.ndim)))],
        "roll": [(x, length // 2 + 1, dim), (x, -length - 1)],
        "repeat": [(x, [2 if each == dim else 1 for each in range(x.ndim)])],
        "repeat_interleave": [(x, torch.randint(3, (length,)), dim), (x, 2, dim)],
        "tril": [(x, 1), (x, -length // 2)] if x.ndim > 1 else [],
        "triu": [(x, -1), (x, length // 2)] if x.ndim > 1 else [],
        "nn.functional.pad": [(x, [1, 2] * x.ndim, "constant", 1), (x, [2, -1])],
        "transpose_copy": [(x, dim, dim - 1)],
        "narrow_copy": [(x, dim, length // 3, length - length // 3)],
    }
    yield from arguments[op]


@each_op(OPS)
@each_dtype(torch.float32, torch.int8)
@standard
def test_lengths(device: Device, op: str, dtype: torch.dtype) -> None:
    for shape, dim in along_each_axis(FEW_LENGTHS):
        for arguments in itertools.islice(calls_of(op, random_tensor(shape, dtype), dim), 1):
            check(device, op, *arguments)


@each_op(OPS)
@each_dtype(*STANDARD_DTYPES)
@float32_for_smoke
def test_values_come_through(device: Device, op: str, dtype: torch.dtype) -> None:
    for shape, dim in (((3, 4, 5, 6), 1), ((7, 40), 0), ((2, 3, 2, 1, 3, 2, 2), 4), ((4, 0, 3), 0)):
        for arguments in calls_of(op, drawn_from_edges(shape, dtype), dim):
            check(device, op, *arguments)


@each_op("cat stack")
@each_dtype(*STANDARD_DTYPES)
@float32_for_smoke
def test_mixed_dtypes(device: Device, op: str, dtype: torch.dtype) -> None:
    for other in STANDARD_DTYPES:
        check(device, op, [tame((2, 3), dtype), tame((2, 3), other)], 1)


@each_op("cat")
@each_dtype(torch.float32, torch.uint8)
@float32_for_smoke
def test_many_pieces(device: Device, op: str, dtype: torch.dtype) -> None:
    """Kernels take their inputs in batches, and a 1-D empty tensor goes with any shape."""
    for count in (1, 33, 65, 129):
        pieces = [random_tensor((2, at % 4), dtype) for at in range(1, count + 1)]
        check(device, op, pieces, 1)
    check(device, op, [torch.empty(0, dtype=dtype), tame((2, 3), dtype)], 1)


@each_op("permute_copy")
@each_dtype(torch.float32, torch.float16, torch.int64, torch.bool)
@float32_for_smoke
def test_every_permutation(device: Device, op: str, dtype: torch.dtype) -> None:
    for order in itertools.permutations(range(4)):
        check(device, op, random_tensor((2, 33, 3, 17), dtype), order)
    for rank in range(5, 11):
        check(device, op, random_tensor((2,) * rank, dtype), torch.randperm(rank).tolist())


@each_op("F.pad")
@each_dtype(torch.float32, torch.float16, torch.int64)
@float32_for_smoke
def test_padding_modes(device: Device, op: str, dtype: torch.dtype) -> None:
    shapes = (2, 3, 5), (1, 2, 65537), (65537, 1, 4), (2, 3, 5, 4), (2, 2, 4, 5, 4)
    for shape, mode in itertools.product(shapes, ("reflect", "replicate", "circular")):
        for padding in ([3, 0, 1, 2, 0, 3], [-1, 2, 2, -1, 1, 1]):
            check_if_valid(device, op, tame(shape, dtype), padding[: 2 * len(shape) - 4], mode)
        if dtype == torch.float32:
            check_gradients(device, op, tame(shape, dtype), [2, 3] * (len(shape) - 2), mode)


@each_dtype(*STANDARD_DTYPES)
@float32_for_smoke
@pytest.mark.op("copy")
def test_copy_broadcasts(device: Device, dtype: torch.dtype) -> None:
    for shape in ((), (5,), (4, 1), (3, 1, 5)):
        device.check(torch.Tensor.copy_, tame((3, 4, 5), dtype), drawn_from_edges(shape, dtype))
        device.check(torch.ops.aten.copy.default, tame((3, 4, 5), dtype), tame(shape, dtype))
