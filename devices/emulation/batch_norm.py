"""Imitates cuDNN's batch norm, and the rule by which PyTorch chooses it.

The CPU's kernel does the arithmetic, so that a fault in `native_batch_norm` strikes here too.
"""

from typing import Any

import torch
from torch import Tensor

from conformance.devices import torch_private
from conformance.devices.emulation import fallback, memory

aten = torch.ops.aten

_CUDNN = 1  # PyTorch's number for this implementation.
_LARGEST_BATCH = {True: 880_801, False: 65_535}  # In training, and outside it.
_WEIGHTS = {
    torch.float16: torch.float32,
    torch.float32: torch.float32,
    torch.float64: torch.float64,
}


def route(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Any:
    """Stands for `_batch_norm_impl_index`, which batch norm and instance norm both call."""
    given = torch_private.tensors_in([weight, bias, mean, variance])
    has_all = len(given) == 4 or (
        training and mean is None and variance is None and len(given) == 2
    )
    if not (cudnn_enabled and has_all and eps >= 0 and _suits_cudnn(input, given, training)):
        arguments = input, weight, bias, mean, variance, training, momentum, eps, cudnn_enabled
        return torch_private.run_composite_kernel(aten._batch_norm_impl_index.default, *arguments)
    # PyTorch copies strided running statistics too, and so loses their update on a real card.
    parameters = *torch_private.map_leaves(Tensor.contiguous, [weight, bias]), mean, variance
    input = input.contiguous(memory_format=_format_of(input))
    return *aten.cudnn_batch_norm(input, *parameters, training, momentum, eps), _CUDNN


def _suits_cudnn(input: Tensor, parameters: list[Tensor], training: bool) -> bool:
    if input.dim() < 3 or not input.numel() or input.shape[0] > _LARGEST_BATCH[training]:
        return False
    wanted = input.device, _WEIGHTS.get(input.dtype), input.shape[1:2]
    return all((each.device, each.dtype, each.shape) == wanted for each in parameters)


def _format_of(input: Tensor) -> torch.memory_format:
    channels_last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(input.dim())
    if (
        channels_last
        and not input.is_contiguous()
        and input.is_contiguous(memory_format=channels_last)
    ):
        return channels_last
    return torch.contiguous_format


def forward(input: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """Saves the mean and the inverse deviation, which are empty outside training.

    It updates the running statistics, though its schema does not say so.
    """
    results = fallback.run(aten.native_batch_norm.default, input, *arguments)
    return *results, memory.allocate([0], torch.uint8, input.device.index)


def backward(
    input: Tensor, gradient: Tensor, weight: Tensor, *statistics_eps_and_reserve: Any
) -> Any:
    *statistics, eps, _ = statistics_eps_and_reserve
    op = aten.native_batch_norm_backward.default
    return fallback.run(op, gradient, input, weight, *statistics, True, eps, [True] * 3)
