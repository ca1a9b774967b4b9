"""Bugs in convolution and pooling."""

import math
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from conformance.devices.faults.fault import FLAGGEMS, PYTORCH, Fault
from conformance.devices.faults.tools.kernels import Call, overrides_kernel
from conformance.devices.faults.tools.tensors import is_channels_last, misread, positions, widened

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


@overrides_kernel(
    Fault(
        "cuda-avg-pool-backward-channels-last-padding",
        "all",
        "For a channels_last input, the backward pass finds a pixel's windows as if unpadded",
        f"{PYTORCH}/issues/188344",
        blind=True,
        ops=("nn.functional.avg_pool2d",),
    ),
    "avg_pool2d_backward",
)
def _forgets_padding_offset(
    call: Call,
    gradient: Tensor,
    input: Tensor,
    window: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    *divisor: Any,
) -> None:
    result = call.run()
    # `empty_like` keeps the order of the strides and closes any gaps.
    if not (any(padding) and input.numel() and is_channels_last(torch.empty_like(input))):
        return
    height, width = input.shape[2:]
    shares = widened(gradient).reshape(-1, 1, *gradient.shape[2:])
    ones, geometry = shares.new_ones(1, 1, height, width), (window, stride, padding, ceil_mode)
    pixels = functional.avg_pool2d(ones, *geometry, divisor_override=1)
    shares = shares * functional.avg_pool2d(ones, *geometry, *divisor) / pixels
    box = shares.new_ones(1, 1, window[0], window[-1])
    padded = functional.conv_transpose2d(shares, box, stride=stride or window)
    corner = functional.pad(padded, (0, width, 0, height))[..., :height, :width]
    result.copy_(corner.reshape(result.shape))


_POOL_BLOCK_ROWS, _POOL_BLOCK_COLUMNS = 8, 32


@overrides_kernel(
    Fault(
        "cuda-max-pool3d-backward-grid-swapped",
        "all",
        "The backward grid has height and width swapped, and misses the end of an oblong output",
        f"{PYTORCH}/pull/36820",
        blind=True,
        ops=("nn.functional.max_pool3d",),
    ),
    "max_pool3d_with_indices_backward",
)
def _swaps_grid_sides(call: Call, gradient: Tensor, *_: Any) -> None:
    height, width = gradient.shape[-2:]
    rows = math.ceil(width / _POOL_BLOCK_ROWS) * _POOL_BLOCK_ROWS
    columns = math.ceil(height / _POOL_BLOCK_COLUMNS) * _POOL_BLOCK_COLUMNS
    if rows < height or columns < width:
        reached = torch.zeros_like(gradient)
        reached[..., :rows, :columns] = gradient[..., :rows, :columns]
        call.run(reached)


@overrides_kernel(
    Fault(
        "flaggems-bicubic-scale-factor-ignored",
        "all",
        "Bicubic resizing samples by the ratio of the sizes, even when given a scale factor",
        f"{FLAGGEMS}/pull/5217",
        blind=True,
        ops=("nn.functional.interpolate",),
    ),
    "upsample_bicubic2d",
)
def _samples_by_size_ratio(
    call: Call, input: Tensor, size: list[int], align_corners: bool, *scales: float | None
) -> None:
    if any(scales) and not align_corners:
        call.run(input, size, align_corners, None, None)


@overrides_kernel(
    Fault(
        "mps-grid-sample-3d-grid-strides-ignored",
        "all",
        "Sampling a volume reads the grid as if it were contiguous",
        f"{PYTORCH}/issues/171602",
        blind=True,
        ops=("nn.functional.grid_sample", "grid_sampler_3d"),
    ),
    "grid_sampler_3d",
)
def _grid_taken_as_dense(call: Call, input: Tensor, grid: Tensor, *_: Any) -> None:
    if not grid.is_contiguous():
        call.run(input, misread(grid))


def _as_pair(sizes: list[int]) -> tuple[int, int]:
    return sizes[0], sizes[-1]


def _undilated_taps(
    length: int, count: int, kernel: int, stride: int, padding: int, dilation: int
) -> list[Tensor]:
    """For each step through a window, where every window is. One that is cut short waits."""
    start, span = positions(count) * stride - padding, (kernel - 1) * dilation + 1
    first = torch.where(start < 0, start % dilation, start)
    last = (start + span).clamp(max=length) - 1
    return [torch.minimum(first + step, last) for step in range(span)]


@overrides_kernel(
    Fault(
        "cuda-max-pool-channels-last-dilation-ignored",
        "all",
        "On a channels_last input, a dilated window takes in the elements it should step over",
        f"{PYTORCH}/issues/76432",
        devices=("cuda", "npu"),
        blind=True,
        ops=("nn.functional.max_pool2d",),
    ),
    "max_pool2d_with_indices",
)
def _fills_dilated_window(call: Call, input: Tensor, kernel: list[int], *options: Any) -> None:
    stride, padding, dilation = (*options, *([], [0], [1])[len(options) :])[:3]
    values, indices = call.run()
    if not is_channels_last(input) or max(dilation) == 1 or not values.numel():
        return
    settings = map(_as_pair, (kernel, stride or kernel, padding, dilation))
    axes = zip(input.shape[2:], values.shape[2:], *settings, strict=True)
    for rows, columns in product(*(_undilated_taps(*axis) for axis in axes)):
        seen = input[:, :, rows[:, None], columns]
        wins = (seen > values) | (seen.isnan() & ~values.isnan())
        indices.copy_(torch.where(wins, rows[:, None] * input.shape[3] + columns, indices))
        values.copy_(torch.where(wins, seen, values))
