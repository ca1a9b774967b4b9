"""Poisons the memory that a kernel must not read, so that even a read times zero shows."""

import math
from collections.abc import Iterable
from typing import ClassVar

import torch

from conformance.devices import Adapter
from conformance.oracles.call import Call
from conformance.program import helpers
from conformance.program.data import Node, Place, Program, TensorSpec, View
from conformance.torchapi.dtypes import STANDARD_DTYPES, Array, from_bytes, is_inexact, raw_bytes
from conformance.variations.axis import Axis, Context, out_names
from conformance.variations.layouts import elements_in
from conformance.variations.variation import DIRTY_AROUND, DIRTY_FREED, DIRTY_OUT, Choice

_GUARD = 128  # Elements after the last one: a whole tile of them.
_MOST_TENSORS = 6
_WORKSPACES = (128, 2**14)  # Elements. An allocator keeps blocks of like sizes together.


def poison_of(dtype: torch.dtype) -> complex:
    """An integer's is near its largest, and has bits of both kinds in each byte."""
    if is_inexact(dtype):
        return complex(math.nan, math.nan) if dtype.is_complex else math.nan
    return True if dtype == torch.bool else int("7a" * dtype.itemsize, 16)


class DirtAxis(Axis):
    """Memory holds NaN, or an integer's poison. A variation may have several of its choices."""

    subject = "dirty"
    phrases: ClassVar = {
        "around": "the memory around the inputs holds NaN or other poison",
        "out": "`out` holds NaN or other poison before the call",
        "freed": "the memory that was just freed holds NaN or other poison",
    }

    def choices(self, call: Call, adapter: Adapter) -> Iterable[Choice]:
        expected, inputs = call.expected, call.program.inputs
        dtypes = [
            *(each.values.dtype for each in inputs.values()),
            *(p.dtype for p in expected.parts),
        ]
        if not set(dtypes) <= set(STANDARD_DTYPES):
            return
        if inputs and not call.spec.reads_storage and not any(s.view for s in inputs.values()):
            yield DIRTY_AROUND
        if "out" in call.forms and not expected.written:
            yield DIRTY_OUT
        yield DIRTY_FREED

    def apply(self, program: Program, choice: Choice, context: Context) -> Program:
        call = context.call
        outs = [n for n in out_names(call.expected.returned) if n not in call.program.inputs]
        if choice == DIRTY_FREED:
            return program._replace(nodes=(_freeing(call), *program.nodes))
        if choice == DIRTY_OUT:
            changed = {name: _poisoned(program.inputs[name]) for name in outs}
        else:
            names = list(call.program.inputs)[:_MOST_TENSORS]
            changed = {name: _amid_poison(program.inputs[name]) for name in names}
        return program.with_inputs(changed)._replace(needs_fresh_inputs=True)


def _freeing(call: Call) -> Node:
    """Makes the step that frees a block like each tensor, and some like a kernel's workspace."""
    parts = [(math.prod(part.shape), part.dtype) for part in call.expected.on_device]
    inputs = [(each.numel(), each.dtype) for each in call.program.values.values()]
    workspaces = [(length, torch.float32) for length in _WORKSPACES]
    blocks = [*parts[:_MOST_TENSORS], *inputs[:_MOST_TENSORS], *workspaces]
    poisoned = [(length, dtype, poison_of(dtype)) for length, dtype in blocks]
    return Node(helpers.dirty_freed_memory, (Place.CARD, poisoned))


def _poison_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.full_like(tensor, poison_of(tensor.dtype))


def _poisoned(spec: TensorSpec) -> TensorSpec:
    return spec._replace(values=_poison_like(spec.values), storage=_poison_like(spec.storage))


def _amid_poison(spec: TensorSpec) -> TensorSpec:
    """Keeps the layout that the input has, and poisons the rest of its buffer."""
    old, view = spec.storage, spec.view or View.of(spec.storage)._replace(offset=0)
    poison = torch.full((view.span + _GUARD,), poison_of(old.dtype), dtype=old.dtype)
    buffer = _elements_of(poison).copy()
    if old.numel():
        elements_in(buffer, view)[...] = elements_in(_elements_of(old), view)
    storage = from_bytes(buffer, old.dtype, buffer.shape)
    return spec._replace(storage=storage, view=view, maker=None)


def _elements_of(tensor: torch.Tensor) -> Array:
    return raw_bytes(tensor).reshape(-1).view(f"V{tensor.itemsize}")
