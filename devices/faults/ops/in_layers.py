"""Bugs in matmul, convolution, pooling and normalisation."""

import math
from typing import Any

import torch
from torch import Tensor

from conformance.devices.faults.fault import PYTORCH, Fault
from conformance.devices.faults.ops.hook import Call, strikes
from conformance.devices.faults.ops.tensors import is_channels_last, is_permuted, misread, widened

_MOST_CHANNELS = 2**16
_LEAST_VARIANCE = 1e-6


@strikes(
    Fault(
        "musa-baddbmm-beta0-nan",
        "all",
        "In float16 the added input is multiplied by a beta of 0, so that its NaNs survive",
        "https://github.com/MooreThreads/torch_musa/issues/52",
        ops=("baddbmm",),
    ),
    "baddbmm",
)
def _multiplies_by_zero(call: Call, input: Tensor, *_: Any, beta: complex = 1, **__: Any) -> None:
    if beta == 0 and input.dtype == torch.float16:
        call.run().masked_fill_(input.isnan(), math.nan)


@strikes(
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


@strikes(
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


@strikes(
    Fault(
        "mps-batchnorm-backward-channels-last",
        "all",
        "The backward pass reads a permuted 4-D input as if it were contiguous",
        f"{PYTORCH}/issues/175189",
        ops=("nn.functional.batch_norm", "native_batch_norm"),
    ),
    "native_batch_norm_backward",
)
def _backward_loses_layout(call: Call, gradient: Tensor, input: Tensor, *_: Any) -> None:
    if input.dim() == 4 and is_permuted(input):
        call.run(gradient, misread(input))


@strikes(
    Fault(
        "mps-layernorm-small-variance-clamped",
        "all",
        "A variance below 1e-6 is taken to be 0, which a smaller eps does not hide",
        f"{PYTORCH}/issues/190491",
        ops=("nn.functional.layer_norm", "native_layer_norm"),
    ),
    "native_layer_norm",
    whole=True,
)
def _clamps_variance(
    call: Call,
    input: Tensor,
    shape: list[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> None:
    result, _, inverse_std = call.run()
    if eps >= _LEAST_VARIANCE or not input.numel():
        return
    dims = list(range(-len(shape), 0))
    variance, mean = torch.var_mean(widened(input), dims, correction=0, keepdim=True)
    clamped, scale = variance < _LEAST_VARIANCE, torch.full_like(variance, eps).rsqrt()
    wrong = (input - mean) * scale * (1 if weight is None else weight)
    result.copy_(torch.where(clamped, wrong if bias is None else wrong + bias, result))
    inverse_std.copy_(torch.where(clamped, scale, inverse_std))
