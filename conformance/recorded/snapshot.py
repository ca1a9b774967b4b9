"""A snapshot: the arguments and the results of one ATen call on the device, copied to the CPU."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from conformance.devices import Adapter, torch_private
from conformance.devices.torch_private import Op, map_leaves, tensors_in
from conformance.errors import without_numbers
from conformance.ops.spec import OpSpec
from conformance.ops.table import spec_of, writable_names
from conformance.program.helpers import leaves_of, results_in
from conformance.recorded.description import describe_tensor
from conformance.workload import Tensor

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Snapshot:
    op: Op
    before: Mapping[str, Any]  # Its arguments, by name.
    after: Mapping[str, Any]  # The same afterwards. A tensor that is unchanged is the same object.
    results: list[torch.Tensor | None]  # None for one that is absent, or is among the arguments.
    result_layouts: list[Tensor] = field(default_factory=list)  # As they were on the device.
    error: Exception | None = None
    follows_its_forward: bool = True  # False if a script has called a backward op itself.
    is_private: bool = False  # It holds a script's own data, which its error may quote.

    def error_text(self, wording: Callable[[BaseException], str]) -> str:
        assert self.error
        return without_numbers(wording(self.error)) if self.is_private else wording(self.error)

    @property
    def spec(self) -> OpSpec:
        return spec_of(torch_private.name_of(self.op))

    @property
    def written(self) -> list[str]:
        return [name for name in self.before if name in writable_names(self.op)]

    @property
    def operands(self) -> list[torch.Tensor]:
        return tensors_in(list(self.before.values()))

    @property
    def outputs(self) -> dict[str | int, list[torch.Tensor]]:
        """All that it gave: each result by its position, and each written argument by its name."""
        found: dict[str | int, list[torch.Tensor]] = {
            at: [result] for at, result in enumerate(self.results) if result is not None
        }
        found.update({name: tensors_in(self.after[name]) for name in self.written})
        return found


def download(value: Any) -> Any:
    """An argument, as the same call on the CPU would have it."""

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        return results_in(tensor)[0].detach().to("cpu", copy=True).resolve_conj().resolve_neg()

    return torch.device("cpu") if isinstance(value, torch.device) else map_leaves(copy, value)


def take_snapshot(
    op: Op, before: Mapping[str, Any], arguments: Mapping[str, Any], result: Any, adapter: Adapter
) -> Snapshot:
    """After the call. `before` holds what its `arguments` held before it, on the CPU."""
    torch_private.run_pending_graph(adapter.type)  # Or each result would get its own draw.
    adapter.synchronize()  # A non-blocking copy may still be on its way.
    may_change = writable_names(op)
    written = tensors_in([value for name, value in arguments.items() if name in may_change])
    after = {}
    for name, value in arguments.items():
        after[name] = (
            download(value) if name in may_change else _reread(value, before[name], written)
        )
    # What `out` held is never read, and it may have had another size.
    blank = {n: map_leaves(torch.zeros_like, after[n]) for n in torch_private.out_names(op)}
    results, layouts = [], []
    for leaf in leaves_of(result):
        is_new = leaf is not None and not any(leaf is tensor for tensor in written)
        if is_new and isinstance(leaf, torch.Tensor):
            layouts.append(describe_tensor(leaf, has_a_host=adapter.type != "cpu"))
        results.append(download(results_in(leaf)[0]) if is_new else None)
    return Snapshot(op, {**before, **blank}, after, results, layouts)


def _reread(value: Any, before: Any, written: list[torch.Tensor]) -> Any:
    """`before` itself, unless a tensor in it has changed that the call had to leave alone."""
    earlier = iter(tensors_in(before))

    def now(tensor: torch.Tensor) -> torch.Tensor:
        old = next(earlier)
        if any(torch_private.share_memory(tensor, other) for other in written):
            return old
        new: torch.Tensor = download(tensor)
        # A device may narrow what it is given.
        return old if same_bits(new, old.to(new.dtype)) else new

    return map_leaves(now, value) if tensors_in(value) else before


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Of two CPU tensors. It copies neither, whatever their strides."""
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    tensors = [each.resolve_conj().resolve_neg() for each in (first, second)]
    if first.is_complex():
        tensors = list(map(torch.view_as_real, tensors))
    return torch.equal(*(each.view(_INTEGER_OF_SIZE[each.itemsize]) for each in tensors))


def with_arguments(snapshot: Snapshot, change: Callable[[str, Any], Any]) -> Snapshot:
    """With `change` applied to each argument, given its name, both before and after the call."""
    before = {name: change(name, value) for name, value in snapshot.before.items()}
    after = before | {name: change(name, snapshot.after[name]) for name in snapshot.written}
    return replace(snapshot, before=before, after=after)
