"""Device memory: host memory under a card's label, read and written through numpy."""

import ctypes
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from conformance.devices import torch_private
from conformance.devices.emulation import cards, casts, chips
from conformance.devices.emulation.dtypes import NUMPY, TORCH, Array

CPU = torch.device("cpu")
JUNK = 0x6B  # Fills fresh memory, so that an output which nothing wrote to shows.
# Bytes. A larger buffer is fresh from the system and holds zeros, so only its start gets junk.
# The rest takes up no memory until it is used.
_MOST_JUNK, _JUNK_IF_LARGER = 2**25, 2**16


class _Bytes:
    """Shows a storage to numpy, and keeps it alive for as long as an array needs it."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage = storage
        self.__array_interface__ = {
            "data": (storage.data_ptr(), False),
            "shape": (storage.nbytes(),),
            "typestr": "|u1",
            "version": 3,
        }


def adopt(buffer: torch.Tensor, card: int) -> torch.Tensor:
    """Turn a fresh CPU tensor into fresh memory on a card."""
    chips.installed.require_storage(buffer.dtype)
    if not torch.are_deterministic_algorithms_enabled():  # That mode has its own filling.
        size = buffer.untyped_storage().nbytes()
        ctypes.memset(buffer.data_ptr(), JUNK, size if size <= _MOST_JUNK else _JUNK_IF_LARGER)
    return torch_private.relabel(buffer, card)


def allocate(shape: Sequence[int], dtype: torch.dtype, card: int) -> torch.Tensor:
    return adopt(torch.empty(shape, dtype=dtype, device=CPU), card)


def empty(size: Sequence[int], *, device: torch.device, **options: Any) -> torch.Tensor:
    return adopt(torch.empty(size, device=CPU, **_unpinned(options)), factory_card(device))


def empty_strided(
    size: Sequence[int], stride: Sequence[int], *, device: torch.device, **options: Any
) -> torch.Tensor:
    buffer = torch.empty_strided(size, stride, device=CPU, **_unpinned(options))
    return adopt(buffer, factory_card(device))


def factory_card(device: torch.device) -> int:
    return cards.index_of(device)


def _unpinned(options: dict[str, Any]) -> dict[str, Any]:
    if options.get("pin_memory"):
        raise RuntimeError("Only dense CPU tensors can be pinned")
    return options


def new_storage(nbytes: int, device: cards.DeviceLike) -> torch.UntypedStorage:
    return allocate([nbytes], torch.uint8, cards.index_of(device)).untyped_storage()


def whole_storage(tensor: torch.Tensor) -> Array:
    """All the storage under a CPU or device tensor, as a flat array."""
    storage, dtype = tensor.untyped_storage(), NUMPY[tensor.dtype]
    count = storage.nbytes() // dtype.itemsize
    return np.ndarray(count, dtype, np.asarray(_Bytes(storage)) if count else None)


def elements(tensor: torch.Tensor) -> Array:
    """An array over a CPU or device tensor's elements, as they are stored."""
    dtype = NUMPY[tensor.dtype]
    if tensor.numel() == 0:
        return np.empty(tensor.shape, dtype)
    raw, width = np.asarray(_Bytes(tensor.untyped_storage())), dtype.itemsize
    strides = [step * width for step in tensor.stride()]
    return np.ndarray(tensor.shape, dtype, raw, int(tensor.storage_offset()) * width, strides)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its values are just the bytes at its address."""
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def read(tensor: torch.Tensor) -> Array:
    return apply_lazy_bits(tensor, elements(tensor))


def write(tensor: torch.Tensor, values: Array) -> None:
    elements(tensor)[...] = apply_lazy_bits(tensor, values)


def apply_lazy_bits(tensor: torch.Tensor, values: Array) -> Array:
    """Conjugate and negate as the tensor's flags say. Each is its own inverse."""
    if not (tensor.is_conj() or tensor.is_neg()):
        return values
    wide = casts.widen(values)
    wide = np.conj(wide) if tensor.is_conj() else wide
    return casts.convert(np.asarray(-wide if tensor.is_neg() else wide), tensor.dtype)


def store(values: Array, card: int) -> torch.Tensor:
    """A new contiguous tensor that holds these values."""
    tensor = allocate(values.shape, TORCH[values.dtype], card)
    elements(tensor)[...] = values
    return tensor


def deliver(values: Array, card: int, out: torch.Tensor | None) -> torch.Tensor:
    """Return a kernel's result, in `out` if there is one."""
    if out is None:
        return store(values, card)
    if out.shape != values.shape:
        if out.numel():
            warnings.warn(
                f"An output with one or more elements was resized since it had shape "
                f"{list(out.shape)}, which does not match {list(values.shape)}.",
                stacklevel=2,
            )
        resize(out, values.shape)
    refuse_self_overlap(out)
    write(out, casts.convert(values, out.dtype))
    return out


def resize(tensor: torch.Tensor, size: Sequence[int], **options: Any) -> torch.Tensor:
    count = torch.Size(size).numel()
    storage = tensor.untyped_storage()
    needed = (int(tensor.storage_offset()) + count) * tensor.element_size()
    if count > 0 and needed > storage.nbytes() and tuple(size) != tensor.shape:
        larger = new_storage(needed, tensor.device)
        ctypes.memmove(larger.data_ptr(), storage.data_ptr(), storage.nbytes())
        torch_private.replace_memory(storage, larger)
    torch_private.run_cpu_kernel(torch.ops.aten.resize_.default, tensor, size, **options)
    return tensor


def release(tensor: torch.Tensor) -> torch.Tensor:
    """`set_()`: leave the tensor empty, with a storage of its own."""
    return tensor.set_(new_storage(0, tensor.device), 0, (0,), (1,))


def can_swap_data(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether `tensor.data = other` works. Without it `Module.to` would untie shared weights."""
    return all(t.layout == torch.strided and not t.is_meta for t in (tensor, other))


def on_host(tensor: torch.Tensor, storage: torch.UntypedStorage | None = None) -> torch.Tensor:
    """A CPU tensor over the same memory, which must not outlive the device tensor."""
    if storage is None:
        storage = torch_private.host_storage(tensor.untyped_storage())
    alias = torch.empty(0, dtype=tensor.dtype, device=CPU)
    alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch_private.copy_lazy_bits(tensor, alias)
    return alias


def refuse_self_overlap(target: torch.Tensor) -> None:
    strides = target.stride()
    if 0 not in strides or target.numel() == 0:
        return
    if any(step == 0 and size > 1 for step, size in zip(strides, target.shape, strict=True)):
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a "
            "single memory location. Please clone() the tensor before performing the operation."
        )


def refuse_partial_overlap(target: torch.Tensor, source: torch.Tensor) -> None:
    """Like torch, this judges only tensors with no gaps."""
    if target.untyped_storage() is not source.untyped_storage():
        return
    if not (is_dense(target) and is_dense(source)):
        return
    first, second = ((t.data_ptr(), t.data_ptr() + t.nbytes) for t in (target, source))
    if first == second and target.stride() == source.stride():
        return
    if max(first[0], second[0]) < min(first[1], second[1]):
        raise RuntimeError(
            "unsupported operation: some elements of the input tensor and the written-to tensor "
            "refer to a single memory location. Please clone() the tensor first."
        )


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill a block of memory, in any order."""
    expected = 1
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and step != expected:
            return False
        expected *= size
    return True
