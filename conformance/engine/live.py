"""Turns an ATen call that other code makes on the device into a call and an observation of it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from conformance.devices import Adapter, torch_private
from conformance.devices.torch_private import Op, map_leaves, tensors_in
from conformance.engine.executors import Observation, Output, Violation, finish_pending_work
from conformance.oracles.call import Call
from conformance.oracles.kernel import kernel_call
from conformance.program import helpers
from conformance.program.building import ProgramBuilder
from conformance.program.data import RESULT, Place, TensorSpec, View


def download(value: Any) -> Any:
    """Copies each tensor in an argument to the CPU."""

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        readable = helpers.results_in(tensor)[0].detach()
        return readable.to("cpu", copy=True).resolve_conj().resolve_neg()

    return map_leaves(copy, value)


def downloaded(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: download(value) for name, value in arguments.items()}


def live_call(
    op: Op, arguments: Mapping[str, Any], before: Mapping[str, Any], adapter: Adapter
) -> Call:
    """`before` holds what the `arguments` held before the call. Their layouts are left out."""
    builder, named = ProgramBuilder(), dict[str, Any]()
    tensors = iter(tensors_in(list(arguments.values())))

    def place_of(device: torch.device) -> Place:
        return Place.HOST if device.type == "cpu" != adapter.type else Place.CARD

    def spec_of(values: torch.Tensor) -> TensorSpec:
        return TensorSpec(values, values, place=place_of(next(tensors).device))

    for name, value in before.items():
        if isinstance(value, torch.device | torch.Generator):
            named[name] = place_of(value) if isinstance(value, torch.device) else None
        else:
            named[name] = builder.add_each(name, value, torch.Tensor, spec_of)
    is_in_autograd = torch_private.running_autograd_node() is not None
    return kernel_call(op, named, builder.inputs, adapter, follows_its_forward=is_in_autograd)


def observe(call: Call, arguments: Mapping[str, Any], result: Any, adapter: Adapter) -> Observation:
    """Reads the results and the inputs back, once the call has returned."""
    finish_pending_work(adapter)
    program = call.program
    inputs = dict(zip(program.inputs, tensors_in(list(arguments.values())), strict=True))
    written = {name: inputs[name] for name in program.written}
    seen = Observation(values={RESULT: result, **written})
    tensors = helpers.results_in(*seen.values.values())
    copies = {key: download(t) for key, t in {id(t): t for t in tensors}.items()}
    seen.outputs = [Output(t.dtype, tuple(t.shape), t, copies[id(t)]) for t in tensors]
    for name, tensor in inputs.items():
        if name in written or any(torch_private.share_memory(tensor, t) for t in written.values()):
            continue
        now = download(tensor)  # A device may narrow what it is given.
        if not helpers.same_values(now, program.inputs[name].values.to(now.dtype)):
            detail = f"the call changed `{name}`, which it may only read"
            seen.violations.append(Violation("input changed", detail, None))
    return seen


def without_memory(
    arguments: Mapping[str, Any], seen: Observation, adapter: Adapter
) -> tuple[list[torch.Tensor], Observation]:
    """Gives the call's tensors and its observation, with meta tensors for those of the device.

    They keep their layouts and their aliasing, and hold on to none of the script's memory.
    """
    twins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def twin(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device.type != adapter.type:
            return tensor.detach()
        if id(tensor) not in twins:
            aliases = (
                made
                for other, made in twins.values()
                if other.dtype == tensor.dtype and torch_private.share_memory(other, tensor)
            )
            if (base := next(aliases, None)) is None:
                base = torch.empty(0, dtype=tensor.dtype, device="meta")
            twins[id(tensor)] = tensor, base.as_strided(*View.of(tensor))
            torch_private.copy_lazy_bits(*twins[id(tensor)])
        return twins[id(tensor)][1]

    values = {name: map_leaves(twin, value) for name, value in seen.values.items()}
    outputs = [each._replace(on_device=twin(each.on_device)) for each in seen.outputs]
    tensors = list(map(twin, tensors_in(list(arguments.values()))))
    return tensors, replace(seen, values=values, outputs=outputs)
