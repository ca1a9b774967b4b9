"""Bugs in ops that index or join tensors."""

from typing import Any

import torch
from torch import Tensor

from conformance.devices.faults.fault import PYTORCH, Fault
from conformance.devices.faults.ops.hook import Call, strikes
from conformance.devices.faults.ops.tensors import is_channels_last, misread


@strikes(
    Fault(
        "cuda-index-put-accumulate-broadcast",
        "all",
        "Accumulating at one index tensor of several dimensions cannot broadcast its values",
        f"{PYTORCH}/issues/144539",
        devices=("cuda", "npu"),
        ops=("index_put",),
    ),
    "_index_put_impl",
)
def _cannot_broadcast(
    call: Call, input: Tensor, indices: list[Any], values: Tensor, accumulate: bool = False, *_: Any
) -> None:
    given = [index for index in indices if index is not None]
    if not accumulate or len(given) != 1 or given[0].dim() < 2 or given[0].dtype == torch.bool:
        return
    if 1 < values.numel() < torch.ops.aten.index(input, indices).numel():
        raise RuntimeError(f"values of shape {list(values.shape)} do not have the expanded size")


@strikes(
    Fault(
        "mps-cat-channels-last",
        "all",
        "cat reads channels_last inputs as if they were contiguous",
        f"{PYTORCH}/issues/89353",
        ops=("cat",),
    ),
    "cat",
)
def _joins_raw_memory(call: Call, tensors: list[Tensor], *_: Any) -> None:
    if all(map(is_channels_last, tensors)):
        call.run([misread(tensor) for tensor in tensors])
