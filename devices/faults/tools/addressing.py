"""Wrong addressing for faults to use. It stops at the storage's end, so the heap stays sound."""

import signal
from collections.abc import Sequence

import numpy as np
import torch

from conformance.devices.emulation import memory
from conformance.devices.emulation.dtypes import Array


def read(
    tensor: torch.Tensor, *, offset: int | None = None, strides: Sequence[int] | None = None
) -> Array:
    """A tensor's elements, if it had this offset or these strides. Past the end lie zeros."""
    address = np.asarray(tensor.storage_offset() if offset is None else offset)
    for size, step in zip(tensor.shape, strides or tensor.stride(), strict=True):
        address = address[..., None] + np.arange(size) * step
    storage = memory.whole_storage(tensor)
    values, is_inside = np.zeros(address.shape, storage.dtype), address < len(storage)
    values[is_inside] = storage[address[is_inside]]
    return values


def read_densely(tensor: torch.Tensor) -> Array:
    """What a kernel reads that takes the tensor to be contiguous."""
    return read(tensor, strides=torch.empty(tensor.shape, device="meta").stride())


def write_densely(tensor: torch.Tensor, values: Array) -> None:
    """Write as a kernel does that takes the tensor to be contiguous."""
    room = memory.whole_storage(tensor)[tensor.storage_offset() :][: values.size]
    room[...] = values.reshape(-1)[: len(room)]


def beside(tensor: torch.Tensor, values: Array) -> torch.Tensor:
    """These values in a new tensor, on the same card or on the CPU as `tensor` is."""
    stored = memory.store(values, tensor.device.index or 0)
    return memory.on_host(stored).clone() if tensor.is_cpu else stored


def segfault() -> None:
    """Die as a stray write would, without making one."""
    signal.raise_signal(signal.SIGSEGV)
