"""Copies to, from and between cards, with the cast that each may include."""

import ctypes
from typing import Any

import torch

from conformance.devices.emulation import cards, casts, chips, memory


def copy_from(
    source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False
) -> torch.Tensor:
    """What `copy_` ends in. Every copy is done at once, so it needs no waiting for."""
    chips.installed.require_copy(source, target.dtype, to_host=target.is_cpu)
    memory.refuse_self_overlap(target)
    memory.refuse_partial_overlap(target, source)
    if source.shape != target.shape:
        source = source.expand(target.shape)
    transfer(source, target, non_blocking)
    return target


def to_copy(
    source: torch.Tensor,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format | None = None,
    **options: Any,
) -> torch.Tensor:
    """What `Tensor.to` and its other spellings end in."""
    if options.get("layout") not in (None, torch.strided):
        raise NotImplementedError(f"{chips.installed.type} has only strided tensors")
    device = device or source.device
    dtype = result_dtype(source, dtype or source.dtype, device)
    chips.installed.require_copy(source, dtype, to_host=device.type == "cpu")
    target = buffer_like(source, dtype, memory_format or torch.preserve_format)
    if device.type != "cpu":
        target = memory.adopt(target, cards.index_of(device))
    transfer(source, target, non_blocking)
    return target


def result_dtype(source: torch.Tensor, asked: torch.dtype, device: torch.device) -> torch.dtype:
    converts_in_place = asked != source.dtype and device == source.device
    if asked == torch.float64 and converts_in_place:
        return torch.float32 if chips.installed.deviates("float64-cast-gives-float32") else asked
    return asked


def buffer_like(
    source: torch.Tensor, dtype: torch.dtype, memory_format: torch.memory_format
) -> torch.Tensor:
    """A CPU buffer with the strides that a copy of `source` must have."""
    if memory_format == torch.preserve_format and source.is_contiguous():
        return torch.empty_strided(source.shape, source.stride(), dtype=dtype, device=memory.CPU)
    model = source if source.is_cpu else memory.on_host(source)
    return torch.empty_like(model, dtype=dtype, device=memory.CPU, memory_format=memory_format)


def transfer(source: torch.Tensor, target: torch.Tensor, non_blocking: bool) -> None:
    is_alike = source.dtype == target.dtype and source.numel() == target.numel()
    if is_alike and memory.is_plain(source) and memory.is_plain(target):
        ctypes.memmove(target.data_ptr(), source.data_ptr(), target.nbytes)  # Most copies.
        return
    saturate = chips.installed.saturates_casts
    memory.write(target, casts.convert(memory.read(source), target.dtype, saturate=saturate))
