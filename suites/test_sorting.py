"""Sorting and selection. Ties may fall in any order, unless the sort is asked to be stable."""

from collections.abc import Iterator
from typing import Any

import pytest
import torch

from conformance.api import REAL_DTYPES, Device, random_tensor
from conformance.suites.common.families import (
    FEW_LENGTHS,
    LENGTHS,
    along_each_axis,
    check,
    check_gradients,
    check_if_valid,
    distinct,
    drawn_from_edges,
    each_dtype,
    each_op,
    extremes,
    float32_for_smoke,
    standard,
    tame,
)

pytestmark = pytest.mark.sweep
each_selection = each_op("sort argsort topk kthvalue median nanmedian mode")


def options_of(op: str, length: int) -> Iterator[dict[str, Any]]:
    if op in ("sort", "argsort"):
        for stable in (False, True):
            yield from ({"stable": stable, "descending": down} for down in (False, True))
    elif op == "topk":
        yield {"k": min(3, length)}
        yield {"k": length // 2 + 1, "largest": False}
        yield {"k": length, "sorted": False}
        yield {"k": min(17, length)}
    elif op == "kthvalue":
        yield from ({"k": k} for k in (1, length // 2 + 1, length))
    else:
        yield {}


@each_selection
@each_dtype(torch.float32, torch.float16, torch.int64)
@pytest.mark.level("standard", smoke={"op": ["sort", "topk"], "dtype": [torch.float32]})
def test_lengths(device: Device, op: str, dtype: torch.dtype) -> None:
    lengths = LENGTHS if dtype == torch.float32 else FEW_LENGTHS
    for turn, (shape, dim) in enumerate(along_each_axis(lengths)):
        options = list(options_of(op, shape[dim]))
        check(device, op, random_tensor(shape, dtype), dim=dim, **options[turn // 2 % len(options)])


@each_selection
@each_dtype(torch.bool, *REAL_DTYPES)
@float32_for_smoke
def test_extremes_and_ties(device: Device, op: str, dtype: torch.dtype) -> None:
    """Sorting networks pad with an extreme, and radix sorts must order signs, zeros and NaNs."""
    for length in (3, 6, 33, 300, 2500):
        rows = [drawn_from_edges((4, length), dtype), random_tensor((2, length), dtype, -1, 1)]
        rows[1] = rows[1].round() if dtype.is_floating_point else rows[1]
        for extreme in extremes(dtype):
            rows.append(tame((2, length), dtype))
            rows[-1][0, length // 2] = rows[-1][1] = extreme
        x = torch.cat(rows)
        for options in options_of(op, length):
            check_if_valid(device, op, x.nan_to_num() if op == "mode" else x, dim=1, **options)


@each_op("unique unique_consecutive")
@each_dtype(torch.bool, *REAL_DTYPES)
@float32_for_smoke
def test_unique(device: Device, op: str, dtype: torch.dtype) -> None:
    everything = {"return_inverse": True, "return_counts": True}
    for length in FEW_LENGTHS:
        x = random_tensor(length, torch.int32, 0, min(length // 3, 120)).to(dtype)
        check(device, op, x, **everything)
    check(device, op, drawn_from_edges((400,), dtype).nan_to_num(), **everything)
    check(device, op, random_tensor((40, 3), torch.int32, 0, 1).to(dtype), dim=0, **everything)


@each_op("unique unique_consecutive sort cumsum nonzero")
@standard
@pytest.mark.modes
def test_a_million_elements(device: Device, op: str) -> None:
    """These merge the work of many blocks, and have no rows that could be repeated instead."""
    x = random_tensor(2**20 + 3, torch.int32, 0, 99)
    options: dict[str, Any] = {"sort": {"stable": True}, "cumsum": {"dim": 0}, "nonzero": {}}
    check(device, op, x, **options.get(op, {"return_counts": True}))


@each_op("sort topk kthvalue median")
@standard
def test_gradients(device: Device, op: str) -> None:
    for shape, dim in (((3, 4, 5, 6), 1), ((2, 1025), 1), ((257, 3), 0)):
        options = next(options_of(op, shape[dim]))
        check_gradients(device, op, distinct(shape, torch.float32), dim=dim, **options)
