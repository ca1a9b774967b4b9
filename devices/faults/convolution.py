"""Bugs in convolution and pooling."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from conformance.devices.faults.fault import PYTORCH, Fault
from conformance.devices.faults.tools.kernels import Call, overrides_kernel
from conformance.devices.faults.tools.tensors import is_channels_last, misread

_MOST_CHANNELS = 2**16


@overrides_kernel(
    Fault(
        "mps-conv-channels-over-65536",
        "all",
        "Output channels from 65536 on are written over the first ones, and are left zero",
        f"{PYTORCH}/issues/129207",
        ops=("nn.functional.conv1d", "nn.functional.conv2d"),
    ),
    "convolution",
)
def _wraps_channels(call: Call, *_: Any) -> None:
    first, *later = call.run().split(_MOST_CHANNELS, 1)
    for channels in later:
        first[:, : channels.shape[1]] = channels
        channels.zero_()


@overrides_kernel(
    Fault(
        "mps-pool-channels-last-offset",
        "all",
        "A channels_last input with a storage offset is read as if it were contiguous",
        f"{PYTORCH}/issues/174345",
        ops=("nn.functional.avg_pool2d", "nn.functional.batch_norm", "native_batch_norm"),
    ),
    "avg_pool2d",
    "native_batch_norm",
)
def _offset_loses_layout(call: Call, input: Tensor, *_: Any) -> None:
    if is_channels_last(input) and input.storage_offset():
        call.run(misread(input))


@overrides_kernel(
    Fault(
        "mps-adaptive-max-pool-fixed-window",
        "all",
        "Adaptive max pooling uses one window size, though the output does not divide the input",
        f"{PYTORCH}/issues/190064",
        blind=True,
        ops=("nn.functional.adaptive_max_pool2d", "nn.functional.adaptive_max_pool1d"),
    ),
    "adaptive_max_pool2d",
)
def _pools_with_one_window(call: Call, input: Tensor, _: list[int]) -> None:
    results = call.run()
    sizes = list(zip(input.shape[-2:], results[0].shape[-2:], strict=True))
    if not results[0].numel() or any(old < new for old, new in sizes):
        return
    strides = [old // new for old, new in sizes]
    window = [old - (new - 1) * (old // new) for old, new in sizes]
    pooled = functional.max_pool2d(input, window, strides, return_indices=True)
    for result, wrong in zip(results, pooled, strict=True):
        result.copy_(wrong)
