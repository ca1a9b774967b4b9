"""Finds out which ATen ops a call reaches on the device, and where each of them runs."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from conformance.call import Call
from conformance.devices import Adapter, torch_private
from conformance.engine.executors import Executor, Observation
from conformance.program.data import run_nodes
from conformance.results import AtenOps, Execution, least_native

# Core ATen ops that no suite can judge.
_NO_KERNEL = "it reads a tensor's sizes, and no device has a kernel for it"
_LEFT_OUT = dict.fromkeys(
    ("sym_is_contiguous", "sym_numel", "sym_size", "sym_storage_offset", "sym_stride"), _NO_KERNEL
)
# The modules whose Python functions call the ATen op of their own name.
_WRAPPERS_OF_ATEN_OPS = ("torch", "torch._tensor", "torch.functional", "torch.nn.functional")


def ops_reached(call: Call, executor: Executor) -> dict[str, Execution]:
    """Of a call that has worked."""
    if "eager" not in executor.adapter.features:
        return dict.fromkeys(call.expected.aten, "unknown")
    program, scope = call.program, executor.new_scope(call.program)
    with executor.on_device():
        try:
            executor.upload(program, scope, Observation())
        except Exception:  # The call's own checks show what is wrong with its copies.
            return dict.fromkeys(call.expected.aten, "unknown")
        # A gradient's kernels are not those that the function is made of.
        function = None if call.is_gradient else call.function
        return observe(lambda: run_nodes(program.nodes, scope), function, executor.adapter)


def observe(call: Callable[[], object], function: object, adapter: Adapter) -> dict[str, Execution]:
    """Makes the call once more, to watch it. Watching may change it, so that run is not judged."""
    seen: dict[str, Execution] = {}

    def watched(op: torch_private.Op, *args: Any, **kwargs: Any) -> Any:
        with adapter.watch(str(op).removeprefix("aten.")) as watch:
            result = op(*args, **kwargs)
        name = torch_private.name_of(op)
        seen[name] = least_native([watch.execution, seen.get(name, "native")])
        return result

    with suppress(Exception), torch_private.Intercept(watched):
        call()
    # A composite op is taken apart before it can be watched.
    if seen and (name := _aten_name(function)):
        seen.setdefault(name, least_native(seen.values()))
    return seen


def _aten_name(function: object) -> str:
    """Of a function that is an ATen op. `torch.masked.softmax` only shares the name of one."""
    name = torch_private.shared_name(getattr(function, "__name__", ""))
    is_python = inspect.isfunction(function) and function.__module__ not in _WRAPPERS_OF_ATEN_OPS
    if is_python or torch_private.custom_op_name(function):
        return ""
    return name if name.isidentifier() and hasattr(torch.ops.aten, name) else ""


def aten_ops() -> AtenOps:
    """Every op of the installed torch. All overloads of one name, in place too, are one op."""
    is_core: dict[str, bool] = {}
    for op in torch_private.aten_overloads():
        name = torch_private.name_of(op)
        is_core[name] = is_core.get(name, False) or torch.Tag.core in op.tags
    return AtenOps(
        core=sorted(name for name in is_core if is_core[name]),
        other=sorted(name for name in is_core if not is_core[name]),
        left_out={name: reason for name, reason in _LEFT_OUT.items() if name in is_core},
    )
