"""Cuts a low-precision call of an audit or a workload down to its worst elements."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from conformance.devices import Adapter, torch_private
from conformance.devices.torch_private import Op
from conformance.errors import InvalidCall
from conformance.oracles import quantized
from conformance.oracles.custom_ops import with_defaults
from conformance.oracles.expected import (
    USUAL,
    Arithmetic,
    Bounds,
    Difference,
    Expected,
    ExpectedTensor,
    Oracle,
    Piece,
    Pieces,
)
from conformance.oracles.kernel.differences import in_the_whole
from conformance.oracles.kernel.parts import Part
from conformance.oracles.kernel.pattern import pattern_between
from conformance.oracles.kernel.snapshot import Snapshot
from conformance.oracles.quantized import packing, products
from conformance.oracles.quantized.answers import Answer
from conformance.program.data import RESULT, Node, Program, TensorSpec
from conformance.torchapi.dtypes import numbers


@dataclass(frozen=True)
class _Known(Oracle):
    """Gives bounds that have been worked out already."""

    part: ExpectedTensor

    def expect(self, program: Program, arithmetic: Arithmetic = USUAL) -> Expected:
        return Expected((self.part,))


def _answers(op: Op, arguments: Mapping[str, Any], adapter: Adapter) -> list[Answer]:
    name, backend = torch_private.name_of(op), quantized.backend_of(adapter)
    card = adapter.card(adapter.index)
    if name in packing.PACKERS.values():
        return packing.packed(arguments, name, card, backend.name)
    if packer := packing.PACKERS.get(name):
        arguments = {**arguments, "mat2": packing.unpacked(arguments, packer, card, backend.name)}
    return quantized.answers_of(op, arguments, backend)


def must_be_taken(op: Op, arguments: Mapping[str, Any], adapter: Adapter) -> bool:
    """Tells whether this is a product that any backend with its op and its recipe accepts."""
    name = torch_private.name_of(op)
    if name in packing.PACKERS.values():
        return bool(arguments["innerKTiles"] in (2, 4, 8) and len(arguments["self"]) % 16 == 0)
    if name not in quantized.PRODUCTS:
        return False
    try:
        with suppress(packing.PackerFailed):  # Then the device lacks both ops.
            _answers(op, arguments, adapter)
    except InvalidCall:
        return False
    return products.is_portable(name, with_defaults(op, arguments))


def quantized_pieces(call: Snapshot, adapter: Adapter) -> Pieces:
    keys = [*torch_private.out_names(call.op)] or range(len(call.results))
    for at, answer in enumerate(_answers(call.op, call.before, adapter)):
        key = answer.written or keys[at]
        if outputs := call.outputs.get(key):
            yield _piece(call, key, outputs[0], answer)


def _piece(call: Snapshot, key: str | int, actual: torch.Tensor, answer: Answer) -> Piece:
    results = [actual if at == key else None for at in range(len(call.results))]
    written = {key: actual} if isinstance(key, str) else {}
    part = Part(Snapshot(call.op, written, written, results))
    if (actual.dtype, actual.shape) == (answer.dtype, answer.shape):
        readings = [answer, *filter(None, [answer.other_reading()])]
        found = [(reading, *reading.focus(actual)) for reading in readings]
        flat = actual.reshape(-1)
        answer, positions, expected = min(
            found, key=lambda each: each[2].values.misses(numbers(flat[each[1]])).sum()
        )
        part = replace(part, picked={key: torch.from_numpy(positions)})
    else:
        nothing = numbers(torch.zeros(0))
        expected = ExpectedTensor(answer.dtype, answer.shape, Bounds(nothing, nothing))

    def restate(difference: Difference, bounded: Expected) -> Difference:
        found = in_the_whole(call, part, 0, difference, bounded)
        if found.pattern is None:
            return found
        return replace(found, pattern=lambda: pattern_between(actual, answer.estimate(actual)))

    # A declared tolerance looks for its dtypes among the inputs.
    tensors = (each for each in call.operands if each.is_floating_point())
    blanks = (torch.empty(0, dtype=each.dtype) for each in (*tensors, actual))
    inputs = {f"input_{at}": TensorSpec(blank, blank) for at, blank in enumerate(blanks)}
    program = Program(inputs, (Node(call.op, name=RESULT),))
    name = torch_private.full_name_of(call.op)
    return Piece(name, program, _Known(expected), part.outputs[key], {}, restate)
