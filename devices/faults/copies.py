"""Bugs in where a copy reads and writes."""

import weakref
from typing import Any

import numpy as np
import torch

from conformance.devices.emulation import casts, copies, memory, streams
from conformance.devices.faults.fault import PYTORCH, Fault, Step
from conformance.devices.faults.tools import addressing

_MISADDRESSED_CASTS = {
    (torch.float16, torch.float32),
    (torch.bfloat16, torch.float32),
    (torch.float32, torch.float16),
    (torch.int16, torch.int32),
}


@Fault(
    "mps-d2h-cast-source-offset",
    "cast",
    "A download that also casts applies the source's storage offset twice",
    f"{PYTORCH}/issues/194344",
).replaces(copies.transfer)
def _offset_twice(clean: Step, source: torch.Tensor, target: torch.Tensor, *rest: bool) -> None:
    offset = int(source.storage_offset())
    if target.is_cpu and offset and (source.dtype, target.dtype) in _MISADDRESSED_CASTS:
        source = addressing.beside(source, addressing.read(source, offset=2 * offset))
    clean(source, target, *rest)


@Fault(
    "flagos-copy-ignores-conj-bit",
    "cast",
    "A copy on the device takes a lazily conjugated tensor's bytes as they are",
    "https://github.com/flagos-ai/Torch-FL/issues/209",
).replaces(copies.transfer)
def _ignores_conj(clean: Step, source: torch.Tensor, target: torch.Tensor, *rest: bool) -> None:
    if source.is_conj() and source.device == target.device and source.dtype == target.dtype:
        source = source.conj()
    clean(source, target, *rest)


@Fault(
    "mps-h2d-strided-dest",
    "cast",
    "An upload into a view with gaps fills consecutive elements of its storage",
    f"{PYTORCH}/issues/86975",
).replaces(copies.transfer)
def _uploads_densely(clean: Step, source: torch.Tensor, target: torch.Tensor, *rest: bool) -> None:
    if source.is_cpu and not memory.is_dense(target):
        addressing.write_densely(target, casts.convert(memory.read(source), target.dtype))
    else:
        clean(source, target, *rest)


_SOURCE_FREED = Fault(
    "mps-nonblocking-h2d-source-freed",
    "device",
    "A non-blocking upload gets junk if its source is freed before the next wait",
    f"{PYTORCH}/issues/189690",
)
_in_flight: list[Any] = []


@_SOURCE_FREED.replaces(copies.transfer)
def _holds_no_reference(
    clean: Step, source: torch.Tensor, target: torch.Tensor, non_blocking: bool
) -> None:
    clean(source, target, non_blocking)
    if not non_blocking:
        streams.drain()
    elif source.is_cpu:
        _in_flight.append(weakref.finalize(source.untyped_storage(), _fill_with_junk, target))


@_SOURCE_FREED.replaces(streams.drain)
def _lands_uploads(clean: Step) -> None:
    clean()
    while _in_flight:
        _in_flight.pop().detach()


def _fill_with_junk(target: torch.Tensor) -> None:
    elements = memory.elements(target)
    elements[...] = np.full(elements.itemsize, memory.JUNK, np.uint8).view(elements.dtype)[0]


@Fault(
    "mps-d2h-cast-overwrites-source",
    "cast",
    "A download into an offset view uses its source as scratch space, unless the cast widens",
    f"{PYTORCH}/pull/189572",
    blind=True,
).replaces(copies.transfer)
def _casts_in_source(clean: Step, source: torch.Tensor, target: torch.Tensor, *rest: bool) -> None:
    clean(source, target, *rest)
    fits = source.dtype != target.dtype and target.element_size() <= source.element_size()
    if target.is_cpu and target.storage_offset() and fits and source.is_contiguous():
        scratch = memory.elements(source).reshape(-1).view(np.uint8)
        scratch[: target.nbytes] = np.frombuffer(memory.elements(target).tobytes(), np.uint8)


@Fault(
    "mps-d2h-equal-strides-taken-as-dense",
    "cast",
    "A download between views with the same gaps copies one block of bytes",
    f"{PYTORCH}/issues/189961",
    blind=True,
).replaces(copies.transfer)
def _copies_one_block(clean: Step, source: torch.Tensor, target: torch.Tensor, *rest: bool) -> None:
    alike = source.dtype == target.dtype and source.stride() == target.stride()
    if target.is_cpu and alike and not memory.is_dense(target):
        addressing.write_densely(target, addressing.read_densely(source))
    else:
        clean(source, target, *rest)


@Fault(
    "mps-d2h-unaligned-dest-asserts",
    "cast",
    "A plain download fails when its destination's offset is no multiple of 4 bytes",
    f"{PYTORCH}/pull/189967",
    blind=True,
).replaces(copies.transfer)
def _needs_alignment(clean: Step, source: torch.Tensor, target: torch.Tensor, *rest: bool) -> None:
    is_plain = source.dtype == target.dtype and target.is_contiguous() and target.numel() > 0
    if target.is_cpu and is_plain and target.storage_offset() * target.element_size() % 4:
        raise RuntimeError("INTERNAL ASSERT FAILED: the destination is not aligned")
    clean(source, target, *rest)


@Fault(
    "mps-h2d-permuted-source-packed-first",
    "cast",
    "An upload packs a permuted source, but the copy keeps the permuted strides",
    f"{PYTORCH}/pull/80859",
    blind=True,
).replaces(copies.transfer)
def _packs_first(clean: Step, source: torch.Tensor, target: torch.Tensor, *rest: bool) -> None:
    is_permuted = memory.is_dense(source) and not source.is_contiguous()
    if source.is_cpu and is_permuted and source.stride() == target.stride():
        source = source.contiguous().as_strided(source.shape, source.stride(), 0)
    clean(source, target, *rest)


@Fault(
    "mps-copy-broadcasts-by-rank-only",
    "cast",
    "copy_ broadcasts only a source of lower rank, and otherwise fills just the first elements",
    f"{PYTORCH}/pull/105617",
    blind=True,
).replaces(copies.copy_from)
def _compares_ranks(clean: Step, source: torch.Tensor, target: torch.Tensor, *rest: bool) -> object:
    if source.dim() != target.dim() or source.numel() >= target.numel():
        return clean(source, target, *rest)
    before = memory.read(target).copy()
    clean(source, target, *rest)  # For its checks.
    before.reshape(-1)[: source.numel()] = casts.convert(memory.read(source), target.dtype).ravel()
    memory.write(target, before)
    return target


@Fault(
    "meta-copy-into-expanded-unchecked",
    "cast",
    "copy_ into an expanded tensor does not raise, though its elements share memory",
    f"{PYTORCH}/issues/89301",
    blind=True,
).replaces(copies.copy_from)
def _allows_overlap(clean: Step, source: torch.Tensor, target: torch.Tensor, *rest: bool) -> object:
    if 0 not in target.stride() or target.numel() == 0:
        return clean(source, target, *rest)
    copies.transfer(source.expand(target.shape), target, False)
    return target
