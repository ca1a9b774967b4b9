"""Bugs in reductions, scans and sorting."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from conformance.devices.emulation import memory
from conformance.devices.faults.fault import PYTORCH, TT_METAL, Fault
from conformance.devices.faults.ops.hook import Call, strikes

_LONG_SCAN = 256  # The report names no shortest length. From here on bfloat16 cannot count.


@strikes(
    Fault(
        "ttnn-cumsum-bf16-accumulator",
        "all",
        "A long bfloat16 scan keeps its running total in bfloat16",
        f"{TT_METAL}/pull/41371",
        ops=("cumsum",),
    ),
    "cumsum",
)
def _accumulates_narrowly(call: Call, input: Tensor, dim: int, **_: Any) -> None:
    result = call.run()
    is_bfloat16 = input.dtype == result.dtype == torch.bfloat16
    if is_bfloat16 and input.dim() and input.shape[dim] > _LONG_SCAN:
        with np.errstate(all="ignore"):
            memory.write(result, np.add.accumulate(memory.read(input), dim))


@strikes(
    Fault(
        "mps-std-ignores-correction",
        "all",
        "std divides by the number of elements, whatever correction was asked for",
        f"{PYTORCH}/issues/80499",
        ops=("std",),
    ),
    "std",
)
def _ignores_correction(call: Call, *_: Any, **__: Any) -> None:
    call.run(correction=0)


@strikes(
    Fault(
        "mps-sort-padding-index-leak",
        "all",
        "Rows are padded to a power of two with the dtype's extreme, which can win a tie",
        f"{PYTORCH}/pull/184620",
        ops=("sort", "argsort"),
    ),
    "sort",
)
def _leaks_padding(
    call: Call, input: Tensor, dim: int = -1, descending: bool = False, **_: Any
) -> None:
    values, indices = call.run()
    if descending or input.numel() < 2 or input.shape[dim].bit_count() == 1:
        return
    last = values.select(dim, -1)
    if input.is_floating_point():
        ties = last.isnan()
    else:
        ties = last if input.dtype == torch.bool else last == torch.iinfo(input.dtype).max
    indices.select(dim, -1).masked_fill_(ties, input.shape[dim])
