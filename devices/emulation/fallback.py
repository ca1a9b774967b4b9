"""Runs an op that has no kernel of its own with the CPU's kernel, on the card's memory."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch

from conformance.devices import torch_private
from conformance.devices.emulation import cards, chips, memory, rng
from conformance.devices.torch_private import Op

_TAKE_CPU_SCALARS = {"fill", "masked_fill", "index_fill", "where", "lerp", "floor_divide"}
_TAKE_CPU_INDICES = {"index", "index_put", "_index_put_impl"}


def run(op: Op, *args: Any, **kwargs: Any) -> Any:
    card = find_card(op, args, kwargs)
    if any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values())):
        raise RuntimeError(f"Expected a '{chips.installed.type}' generator but found 'cpu'")
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    with rng.drawing(card, name_of(op)) if is_random else nullcontext():
        return _Call(op, card, _wrap_numbers(op, args), kwargs).run()


@cache
def name_of(op: Op) -> str:
    """The name that all forms of an op share: "add" for `add_.Tensor`."""
    return str(op).split(".")[1].removesuffix("_")


def find_card(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """The card that the call runs on. Raises if its tensors are not all there."""
    name = name_of(op)
    tensors = tensors_in([*args, *kwargs.values()])
    if all(tensor.is_cpu for tensor in tensors):
        return cards.index_of(kwargs.get("device"))
    if torch.Tag.pointwise in op.tags or name in _TAKE_CPU_SCALARS:
        tensors = [tensor for tensor in tensors if not (tensor.is_cpu and tensor.dim() == 0)]
    elif name in _TAKE_CPU_INDICES:
        tensors = [args[0], *(tensor for tensor in tensors if not tensor.is_cpu)]
    return cards.common(name, *tensors, *_written(op, args, kwargs))


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _wrap_numbers(op: Op, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The 2 of `x % 2` arrives as a number, where the CPU's kernel wants a tensor."""
    positions = torch_private.positions_that_refuse_numbers(op)

    def wrap(number: complex) -> torch.Tensor:
        dtype = torch.result_type(tensors_in(args)[0], number)
        return torch.tensor(number, dtype=dtype, device=memory.CPU)

    return tuple(
        wrap(value) if position in positions and isinstance(value, int | float | complex) else value
        for position, value in enumerate(args)
    )


def _written(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    arguments: dict[int | str, Any] = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
    return tensors_in([arguments.get(key) for key in torch_private.written_arguments(op)])


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map_tensors(function, item) for item in value)
    return function(value) if isinstance(value, torch.Tensor) else value


class _Call:
    """One call, with a CPU stand-in for each of its device tensors."""

    def __init__(self, op: Op, card: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.op, self.card, self.args, self.kwargs = op, card, args, kwargs
        self.written = _written(op, args, kwargs)
        self.stand_ins: dict[int, torch.Tensor] = {}
        # Shared as on the card, so that the CPU's overlap checks see the same aliasing.
        self.storages: dict[int, torch.UntypedStorage] = {}

    def run(self) -> Any:
        try:
            result = self.on_cpu(detached=[t for t in self.written if t.numel() == 0])
        except RuntimeError as error:
            if "not resizable" not in str(error):
                raise
            result = self.on_cpu(detached=self.written)
        for tensor in self.written:
            self.write_back(tensor)
        return map_tensors(self.to_card, result)

    def on_cpu(self, detached: list[torch.Tensor]) -> Any:
        """The CPU cannot grow a card's memory, so outputs that may grow are `detached` copies."""
        self.stand_ins = {id(tensor): memory.on_host(tensor).clone() for tensor in detached}
        kwargs = {name: map_tensors(self.to_host, value) for name, value in self.kwargs.items()}
        if "device" in kwargs:
            kwargs["device"] = memory.CPU
        return self.op(*map_tensors(self.to_host, self.args), **kwargs)

    def to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cpu:
            return tensor
        if id(tensor) not in self.stand_ins:
            storage = tensor.untyped_storage()
            alias = torch_private.host_storage(storage)
            shared = self.storages.setdefault(storage.data_ptr(), alias)
            self.stand_ins[id(tensor)] = memory.on_host(tensor, shared)
        return self.stand_ins[id(tensor)]

    def write_back(self, tensor: torch.Tensor) -> None:
        stand_in = self.stand_ins[id(tensor)]
        if stand_in.shape != tensor.shape:
            memory.resize(tensor, stand_in.shape)
            if memory.is_dense(stand_in):
                tensor.as_strided_(stand_in.shape, stand_in.stride())
        if stand_in.data_ptr() != tensor.data_ptr():
            memory.write(tensor, memory.read(stand_in))

    def to_card(self, result: torch.Tensor) -> torch.Tensor:
        for tensor in self.written:
            if self.stand_ins[id(tensor)] is result:
                return tensor
        tensor = memory.adopt(torch.empty_like(result, device=memory.CPU), self.card)
        memory.write(tensor, memory.read(result))
        return tensor
