"""A short way to write a fault in an ATen op."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from conformance.devices import torch_private
from conformance.devices.emulation import fallback, memory, runtime
from conformance.devices.faults.fault import Fault, Step
from conformance.devices.torch_private import Op

Kernel = Callable[..., None]

_HUGE = 2**30  # Bytes.


class Call:
    """One call of an op, shown as CPU tensors with the device's strides and offsets."""

    def __init__(self, clean: Step, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.name = torch_private.name_of(op)
        self.has_run = False
        self.result: Any = None  # On the device.
        self._clean, self._op, self._args, self._kwargs = clean, op, args, kwargs
        self._card = fallback.find_card(op, args, kwargs)
        self._originals: dict[int, torch.Tensor] = {}
        keys = torch_private.written_names(op)
        self._written = fallback.written(op, args, kwargs)
        self.in_place = any(tensor is args[0] for tensor in self._written)
        self.args = torch_private.map_leaves(self._show, args)
        self.kwargs = {
            key: torch_private.map_leaves(self._show, value)
            for key, value in kwargs.items()
            if key not in keys
        }

    def run(self, *leading: Any, **options: Any) -> Any:
        """Run the clean op, with any leading arguments and keywords replaced.

        It raises what the op raises. Writing to what it returns changes the device's result.
        """
        args = (*torch_private.map_leaves(self._to_card, leading), *self._args[len(leading) :])
        self.has_run = True
        self.result = self._clean(self._op, *args, **{**self._kwargs, **options})
        return torch_private.map_leaves(memory.on_host, self.result)

    def _show(self, tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        overwritten = any(other.untyped_storage() is storage for other in self._written)
        # A copy, so that the input of an in-place call can still be read after `run`.
        kept = _copy_of_storage(tensor) if overwritten else None
        view = memory.on_host(tensor, kept)
        self._originals[id(view)] = tensor
        return view

    def _to_card(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in self._originals:
            return self._originals[id(tensor)]
        return memory.store(memory.read(tensor), self._card)


def _copy_of_storage(tensor: torch.Tensor) -> torch.UntypedStorage:
    """Of a huge one, which is mostly untouched, it copies only the tensor's own elements."""
    storage = tensor.untyped_storage()
    copy = torch.UntypedStorage(storage.nbytes())
    if storage.nbytes() < _HUGE:
        copy.copy_(torch_private.host_storage(storage))
    else:
        memory.elements(memory.on_host(tensor, copy))[...] = memory.elements(tensor)
    return copy


def overrides_kernel(fault: Fault, *names: str, whole: bool = False) -> Callable[[Kernel], Kernel]:
    """Make a function the kernel of these ATen ops ("add"), in every overload and call form.

    It is given a `Call`, then the op's arguments without its `out` tensors. Arguments left at
    their defaults do not arrive. If it does not run the call, the clean op runs after it.
    `whole` is for ops with a backward of their own that would otherwise arrive as their parts.
    """

    def register(kernel: Kernel) -> Kernel:
        wanted, earlier = frozenset(names), fault.replacements.get(fallback.run)
        fault.aten_ops.update(names)

        @fault.replaces(fallback.run)
        def run(clean: Step, op: Op, /, *args: Any, **kwargs: Any) -> Any:
            if earlier:  # One fault may have several kernels.
                clean = partial(earlier, clean)
            if torch_private.name_of(op) not in wanted:
                return clean(op, *args, **kwargs)
            call = Call(clean, op, args, kwargs)
            kernel(call, *call.args, **call.kwargs)
            return call.result if call.has_run else clean(op, *args, **kwargs)

        for name in names if whole else ():
            fault.kernels[name, "PrivateUse1"] = partial(_fall_back, _default_overload(name))
        return kernel

    return register


def rewrites(fault: Fault, name: str) -> Callable[[Step], Step]:
    """Wrap an op that autograd sees only as its parts.

    The function is given the clean op, then the arguments, which stay on the device.
    """

    def register(replacement: Step) -> Step:
        fault.enlist()
        if module := runtime.CUDA_ROUTERS.get(name):  # The emulated cuda has a step for this op.
            fault.replaces(module.route)(replacement)
        for key in ("AutogradPrivateUse1", "PrivateUse1"):
            fault.kernels[name, key] = partial(replacement, _default_overload(name).decompose)
        return replacement

    return register


def _default_overload(name: str) -> Op:
    return getattr(torch.ops.aten, name).default


def _fall_back(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    return fallback.run(op, *args, **kwargs)
