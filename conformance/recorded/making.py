"""Makes a program of a recorded call, with made-up values in its tensors."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from conformance.devices import torch_private
from conformance.dtypes import is_inexact
from conformance.errors import in_brief
from conformance.ops.table import writable_names
from conformance.oracles.expected import Unjudgeable
from conformance.program import helpers
from conformance.program.building import ProgramBuilder
from conformance.program.data import (
    RESULT,
    Method,
    Node,
    Place,
    Program,
    Ref,
    TensorSpec,
    arguments_in,
    evaluate,
)
from conformance.recorded import operands
from conformance.recorded.description import dtype_of, op_of, span_of, value_of, view_of
from conformance.workload import RecordedCall, Tensor

_SAVED = Ref("saved")


@dataclass(frozen=True)
class MadeCall:
    program: Program  # Its last node is the call. Any before it make what a forward pass saves.
    arguments: dict[str, Any]  # Of that call, by name, with a `Ref` for each tensor.
    makers: Mapping[str, Node]  # For each input, the call that makes its storage on the CPU.


def made_up(call: RecordedCall, seed: int) -> MadeCall:
    """Raises `Unjudgeable` if valid values cannot be made up for it."""
    derived = operands.saved_by_forward(call)
    inputs = _Inputs()
    arguments: dict[str, Any] = {}
    for name, argument in operands.with_valid_ranges(call).arguments.items():
        if derived and name in derived.results:
            arguments[name] = Ref(f"saved_{name}")
        else:
            arguments[name] = value_of(argument, partial(inputs.made_up, name, seed))
    nodes = []
    if derived:
        # A forward op may write to what its backward op only reads.
        written = {n: arguments[n] for n in writable_names(derived.op) if arguments.get(n)}
        named = arguments | {n: Node(Method("clone"), (ref,)) for n, ref in written.items()}
        given = tuple(named.get(a) if isinstance(a, str) else a for a in derived.arguments)
        nodes.append(Node(derived.op, given, name=_SAVED.name))
        for name, at in derived.results.items():
            nodes.append(Node(helpers.result_at, (_SAVED, at), name=f"saved_{name}"))
    return inputs.call(call, arguments, nodes)


def with_own_values(call: RecordedCall, values: list[torch.Tensor], path: str) -> MadeCall:
    """With these values, one for each of `call.tensors`, which a script will load from `path`."""
    inputs, remaining = _Inputs(), iter(values)
    arguments = {
        name: value_of(each, partial(inputs.given, name, remaining, path))
        for name, each in call.arguments.items()
    }
    return inputs.call(call, arguments, [])


class _Inputs:
    """Gathers the inputs of one program."""

    def __init__(self) -> None:
        self._builder = ProgramBuilder()
        self._makers: dict[str, Node] = {}

    def made_up(self, name: str, seed: int, tensor: Tensor) -> Ref:
        dtype = dtype_of(tensor)
        low, high = tensor.range or ((-1, 1) if is_inexact(dtype) else (0, 1))
        options: dict[str, Any] = {"seed": seed + len(self._makers)}
        if tensor.fill is not None:
            options["fill"] = value_of(tensor.fill, dtype_of)
        if not is_inexact(dtype):  # `randint` takes one more than the highest.
            high = min(high, 2**63 - 2)
        maker = Node(helpers.made_up, (span_of(tensor), dtype, low, high), options)
        try:
            storage = evaluate(maker, {})
        except (RuntimeError, OverflowError) as error:
            raise Unjudgeable(f"no values can be made up for `{name}`: {in_brief(error)}") from None
        ref = self._add(name, tensor, storage)
        self._makers[ref.name] = maker
        return ref

    def given(self, name: str, remaining: Iterator[torch.Tensor], path: str, tensor: Tensor) -> Ref:
        values = next(remaining)
        storage = torch.zeros(span_of(tensor), dtype=values.dtype)
        view = view_of(tensor)
        once = tuple(slice(None if stride else 1) for stride in view.strides)  # Of an expanded one.
        storage.as_strided(*view)[once].copy_(values[once])
        ref = self._add(name, tensor, storage)
        self._makers[ref.name] = Node(helpers.saved_input, (path, ref.name))
        return ref

    def _add(self, name: str, tensor: Tensor, storage: torch.Tensor) -> Ref:
        ref: Ref = self._builder.argument(name, torch.empty(0))  # It picks a name that is free.
        place = Place.HOST if tensor.place == "host" else Place.CARD
        values = storage.as_strided(*view_of(tensor))
        is_plain = tensor.strides is None and not tensor.offset
        if is_plain:  # It goes up in its own shape, as the script's did, and so needs no view.
            self._builder.inputs[ref.name] = TensorSpec(values, values, place=place)
        else:
            self._builder.inputs[ref.name] = TensorSpec(
                values, storage, view_of(tensor), place=place
            )
        return ref

    def call(self, call: RecordedCall, arguments: dict[str, Any], first: list[Node]) -> MadeCall:
        op, inputs = op_of(call), self._builder.inputs
        if "device" in torch_private.required_names(op) and not call.tensors:
            arguments["device"] = arguments.get("device") or Place.CARD
        args, kwargs = torch_private.by_position(op, arguments)
        program = Program(inputs, (*first, Node(op, tuple(args), kwargs, RESULT)))
        refs = arguments_in([value for n, value in arguments.items() if n in writable_names(op)])
        program = program._replace(written=tuple(ref.name for ref in refs if ref))
        makers = dict(self._makers)
        for name, spec in inputs.items():
            if spec.view is None:
                makers[name] = Node(Method("view"), (makers[name], tuple(spec.values.shape)))
        return MadeCall(program, arguments, makers)
