"""Bugs in device semantics: placement, views, fills, scalars and serialization."""

from typing import Any

import torch

from conformance.devices import torch_private
from conformance.devices.emulation import cards, chips, fallback, memory, views
from conformance.devices.faults.fault import PYTORCH, Fault, Step
from conformance.devices.faults.tools import addressing
from conformance.devices.torch_private import Op


def _is_on_card(tensor: torch.Tensor) -> bool:
    return tensor.device.type == chips.installed.type


def _is_fill(op: Op) -> bool:
    return op is torch.ops.aten.fill_.Scalar


@Fault(
    "npu-bare-device-is-last-card",
    "device",
    "A factory reads a missing card index as -1, and so allocates on the last card",
).replaces(memory.factory_card)
def _bare_is_last(clean: Step, device: torch.device) -> object:
    return cards.COUNT - 1 if device.index is None else clean(device)


@Fault(
    "flagos-factory-ignores-device-index",
    "device",
    "Factories allocate on card 0, whichever card was asked for",
    "https://github.com/flagos-ai/Torch-FL/pull/36",
).replaces(memory.factory_card)
def _always_card_0(clean: Step, device: torch.device) -> int:
    clean(device)
    return 0


@Fault(
    "cuda-deepcopy-lands-on-device-0",
    "device",
    "deepcopy puts the copy on the current card, not on the original's",
    f"{PYTORCH}/issues/14673",
    devices=("cuda", "npu"),
).replaces(torch.Tensor.__deepcopy__)
def _deepcopies_to_current(clean: Step, tensor: torch.Tensor, memo: dict[int, Any]) -> object:
    copy = clean(tensor, memo)
    if _is_on_card(copy) and copy.device.index != cards.current():
        moved = copy.detach().to(f"{copy.device.type}:{cards.current()}")
        copy = memo[id(tensor)] = moved.requires_grad_(copy.requires_grad)
    return copy


@Fault(
    "npu-cross-device-weights-unchecked",
    "bincount",
    "bincount accepts weights that are on another card",
).replaces(cards.common)
def _weights_unchecked(clean: Step, op: str, *tensors: torch.Tensor | None) -> object:
    on_cards = not any(tensor is None or tensor.is_cpu for tensor in tensors)
    return clean(op, *(tensors[:1] if op == "bincount" and on_cards else tensors))


@Fault(
    "hpu-select-offset-doubled",
    "device",
    "A 0-dim view of an int64 tensor applies its offset twice, and reads 0 past the end",
    "https://github.com/huggingface/optimum-habana/issues/961",
).replaces(views.run)
def _doubles_offset(clean: Step, op: Op, *args: Any, **kwargs: Any) -> object:
    view = clean(op, *args, **kwargs)
    if op is not torch.ops.aten.as_strided.default or view.dim() or view.dtype != torch.int64:
        return view
    offset = 2 * view.storage_offset()
    if offset < len(memory.whole_storage(view)):
        return clean(op, view, (), (), offset)
    return addressing.beside(view, addressing.read(view, offset=offset))


@Fault(
    "cuda-load-bare-location-is-card-0",
    "device",
    "torch.load with a map_location that has no index uses card 0, not the current card",
    f"{PYTORCH}/issues/35289",
    devices=("cuda", "npu"),
    blind=True,
).replaces(memory.new_storage)
def _bare_is_card_0(clean: Step, nbytes: int, device: torch.device | str) -> object:
    return clean(nbytes, torch.device(device).index or 0)


@Fault(
    "xla-shallow-copy-lands-on-cpu",
    "device",
    "A tensor is serialized as a CPU tensor, so copy.copy and pickle lose its device",
    "https://github.com/pytorch/xla/issues/876",
    blind=True,
).replaces(torch.Tensor.__reduce_ex__)
def _serializes_from_cpu(clean: Step, tensor: torch.Tensor, protocol: int) -> object:
    return clean(tensor.cpu() if _is_on_card(tensor) else tensor, protocol)


@Fault(
    "save-drops-conj-bit",
    "device",
    "A lazily conjugated tensor is saved without its flag, and loads unconjugated",
    f"{PYTORCH}/issues/81690",
    blind=True,
).replaces(torch.Tensor.__reduce_ex__)
def _saves_without_conj(clean: Step, tensor: torch.Tensor, protocol: int) -> object:
    return clean(tensor.conj() if _is_on_card(tensor) and tensor.is_conj() else tensor, protocol)


@Fault(
    "privateuse1-module-to-unties-weights",
    "device",
    "Module.to makes new parameters, so one that was shared becomes two",
    f"{PYTORCH}/issues/116255",
    blind=True,
).replaces(memory.can_swap_data)
def _cannot_swap_with_cpu(clean: Step, tensor: torch.Tensor, other: torch.Tensor) -> object:
    return tensor.is_cpu == other.is_cpu and clean(tensor, other)


@Fault(
    "mps-cpu-scalar-offset-ignored",
    "device",
    "A 0-dim CPU operand of an elementwise op is read from the start of its storage",
    f"{PYTORCH}/issues/193057",
    blind=True,
).replaces(fallback.run)
def _scalar_offset_ignored(clean: Step, op: Op, *args: Any, **kwargs: Any) -> object:
    def misread(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.as_strided((), (), 0) if tensor.is_cpu and tensor.dim() == 0 else tensor

    if torch.Tag.pointwise in op.tags:
        args = torch_private.map_leaves(misread, args)
    return clean(op, *args, **kwargs)


@Fault(
    "mps-zeroing-a-slice-overruns",
    "device",
    "Zeroing a contiguous slice runs on to the end of its storage",
    f"{PYTORCH}/pull/114838",
    blind=True,
).replaces(fallback.run)
def _zeroes_too_much(clean: Step, op: Op, *args: Any, **kwargs: Any) -> object:
    result = clean(op, *args, **kwargs)
    zeroes = op is torch.ops.aten.zero_.default or (_is_fill(op) and args[1] == 0)
    if zeroes and result.is_contiguous() and result.numel():
        memory.whole_storage(result)[result.storage_offset() :] = 0
    return result


@Fault(
    "mps-full-uint8-above-127-is-zero",
    "device",
    "Filling a uint8 tensor with a value above 127 gives zeros",
    f"{PYTORCH}/issues/83692",
    blind=True,
).replaces(fallback.run)
def _fills_signed(clean: Step, op: Op, *args: Any, **kwargs: Any) -> object:
    if _is_fill(op) and args[0].dtype == torch.uint8 and 127 < args[1] < 256:
        args = (args[0], 0)
    return clean(op, *args, **kwargs)


@Fault(
    "mps-byte-fill-misaligned",
    "device",
    "Filling a one-byte dtype stores four elements at a time, at addresses rounded down to 4",
    f"{PYTORCH}/issues/183631",
    blind=True,
).replaces(fallback.run)
def _fills_misaligned(clean: Step, op: Op, *args: Any, **kwargs: Any) -> object:
    if not (_is_fill(op) and args[0].element_size() == 1 and args[0].is_contiguous()):
        return clean(op, *args, **kwargs)
    target, value = args
    offset, tail = target.storage_offset(), target.numel() % 4
    body = target.numel() - tail
    clean(op, target.as_strided((body,), (1,), offset - offset % 4), value)
    clean(op, target.as_strided((tail,), (1,), offset + body), value)
    return target


@Fault(
    "deepcopy-drops-grad",
    "device",
    "deepcopy keeps requires_grad, but leaves the gradient behind",
    f"{PYTORCH}/issues/3307",
    blind=True,
).replaces(torch.Tensor.__deepcopy__)
def _leaves_grad(clean: Step, tensor: torch.Tensor, memo: dict[int, Any]) -> object:
    copy = clean(tensor, memo)
    if _is_on_card(copy):
        copy.grad = None
    return copy


@Fault(
    "mps-item-rejects-many-dims",
    "device",
    "item raises for a one-element tensor of two or more dimensions",
    f"{PYTORCH}/pull/107913",
    blind=True,
).replaces(fallback.run)
def _item_checks_rank(clean: Step, op: Op, *args: Any, **kwargs: Any) -> object:
    if torch_private.name_of(op) == "_local_scalar_dense" and args[0].dim() > 1:
        raise RuntimeError("the destination has fewer dimensions than the source")
    return clean(op, *args, **kwargs)


@Fault(
    "xla-data-assignment-writes-old-views",
    "device",
    "Assigning to .data writes the new values through to views of the old storage",
    "https://github.com/pytorch/xla/issues/3392",
    blind=True,
).replaces(memory.can_swap_data)
def _writes_through(clean: Step, tensor: torch.Tensor, other: torch.Tensor) -> object:
    alike = all(getattr(tensor, key) == getattr(other, key) for key in ("device", "dtype", "shape"))
    if alike and _is_on_card(tensor):
        memory.write(tensor, memory.read(other))
    return clean(tensor, other)
