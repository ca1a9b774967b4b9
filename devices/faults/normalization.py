"""Bugs in norms and softmax."""

import math
from typing import Any

import torch
from torch import Tensor

from conformance.devices.faults.fault import FLAGGEMS, PYTORCH, Fault
from conformance.devices.faults.tools.kernels import Call, overrides_kernel
from conformance.devices.faults.tools.tensors import is_permuted, misread, positions, widened

_LEAST_VARIANCE = 1e-6
_STALE_MEMORY = 0.75


@overrides_kernel(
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


@overrides_kernel(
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


@overrides_kernel(
    Fault(
        "cuda-log-softmax-large-offset",
        "all",
        "log_softmax adds the maximum to the log of the sum first, and a large one swamps it",
        f"{PYTORCH}/issues/38839",
        devices=("cuda", "npu"),
        blind=True,
        ops=("log_softmax",),
    ),
    "_log_softmax",
)
def _adds_maximum_first(call: Call, input: Tensor, dim: int, _: bool) -> None:
    result, x = call.run(), widened(input)
    if x.numel():
        top = x.amax(dim, keepdim=True)
        result.copy_(x - (top + (x - top).exp().sum(dim, keepdim=True).log()))


@overrides_kernel(
    Fault(
        "flaggems-group-norm-padding-unmasked",
        "all",
        "A group is padded to a power of two with the next one's channels, which enter its sums",
        f"{FLAGGEMS}/issues/4984",
        blind=True,
        ops=("nn.functional.group_norm",),
    ),
    "native_group_norm",
)
def _sums_next_group_too(
    call: Call, input: Tensor, weight: Tensor | None, bias: Tensor | None, *sizes: Any
) -> None:
    batch, channels, area, groups, eps = sizes
    result, means, inverse_stds = call.run(input.contiguous())
    size = channels // groups
    if size.bit_count() == 1 or not input.numel():
        return
    x = widened(input).reshape(batch, channels, area)
    wrong = torch.empty_like(x)
    for group, start in enumerate(range(0, channels, size)):
        block, own = x[:, start : start + 2 ** size.bit_length()], slice(start, start + size)
        mean = block.sum((1, 2), keepdim=True) / (size * area)
        scale = ((block - mean).square().sum((1, 2), keepdim=True) / (size * area) + eps).rsqrt()
        wrong[:, own] = (x[:, own] - mean) * scale
        means[:, group], inverse_stds[:, group] = mean.flatten(), scale.flatten()
    wrong = wrong if weight is None else wrong * weight[:, None]
    result.copy_((wrong if bias is None else wrong + bias[:, None]).view(result.shape))


@overrides_kernel(
    Fault(
        "mps-layernorm-param-grads-frozen-input",
        "all",
        "If the input needs no gradient, those of the weight and the bias are never written",
        f"{PYTORCH}/issues/183825",
        ops=("nn.functional.layer_norm",),
    ),
    "native_layer_norm_backward",
)
def _needs_the_inputs_gradient(call: Call, *args: Any) -> None:
    if not args[-1][0]:
        for gradient in call.run()[1:]:
            if gradient is not None:
                gradient.fill_(_STALE_MEMORY)


@overrides_kernel(
    Fault(
        "cuda-softmax-f64-odd-width",
        "all",
        "A misaligned float64 row of 513 to 1023 elements leaves its first one out of its sum",
        f"{PYTORCH}/issues/147284",
        devices=("cuda", "npu"),
        ops=("softmax",),
    ),
    "_softmax",
)
def _loses_a_misaligned_element(call: Call, input: Tensor, dim: int, _: bool) -> None:
    result, width = call.run(), input.shape[-1] if input.dim() else 0
    is_hit = (
        input.dtype == torch.float64 and 513 <= width <= 1023 and width % 2 and width % 32 != 31
    )
    if is_hit and dim in (-1, input.dim() - 1):
        rows = result.reshape(-1, width).clone()
        rows[1::2] /= 1 - rows[1::2, :1]
        result.copy_(rows.view(result.shape))


@overrides_kernel(
    Fault(
        "flaggems-softmax-ignores-strides",
        "all",
        "softmax, log_softmax and their backward passes read tensors as if they were contiguous",
        "https://github.com/flagos-ai/Torch-FL/issues/171",
        blind=True,
        ops=("softmax", "log_softmax", "nn.functional.softmin", "nn.functional.cross_entropy"),
    ),
    "_softmax",
    "_log_softmax",
    "_softmax_backward_data",
    "_log_softmax_backward_data",
)
def _normalizes_raw_memory(call: Call, *args: Any) -> None:
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    if not all(tensor.is_contiguous() for tensor in tensors):
        call.run(*map(misread, tensors))


_TILED_ROWS = range(128, 65537)  # Fewer rows and more rows have kernels of their own.


@overrides_kernel(
    Fault(
        "rocm-layernorm-param-grads-half-unwritten",
        "all",
        "From 128 rows on, half of the features get no gradient for their weight and bias",
        f"{PYTORCH}/issues/183861",
        blind=True,
        ops=("nn.functional.layer_norm", "native_layer_norm"),
    ),
    "native_layer_norm_backward",
)
def _every_other_warp_is_mute(
    call: Call, gradient: Tensor, input: Tensor, shape: list[int], *_: Any
) -> None:
    if math.prod(input.shape[: -len(shape)]) in _TILED_ROWS:
        is_lost = (positions(math.prod(shape)) % 2 == 1).view(shape)
        for each in call.run()[1:]:
            if each is not None:
                each.masked_fill_(is_lost, _STALE_MEMORY)
