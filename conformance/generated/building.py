"""Turns a generated program into the `Call` that the engine runs and judges."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from conformance.call import Call
from conformance.devices.torch_private import storage_id
from conformance.generated.data import Arguments, Generated
from conformance.generated.soundness import Trace, Unsound, traces_of
from conformance.ops.spec import OpSpec
from conformance.oracles.reference import ReferenceOracle
from conformance.program import helpers
from conformance.program.data import (
    RESULT,
    Method,
    Node,
    Operator,
    Program,
    Ref,
    Subprogram,
    TensorSpec,
    define,
)
from conformance.program.transforms import given_layouts

_FUNCTION = Ref("program")


@dataclass(frozen=True)
class CallBuilder:
    """Builds the calls of one case."""

    op: str
    operand_bits: Mapping[str, int]
    writes_inputs: bool  # Whether the device shows writes and aliasing to the caller.

    def call_of(self, generated: Generated) -> Call:
        """Raises `Unsound`."""
        parts = _Parts(generated)
        for number, trace in enumerate(traces_of(generated), start=1):
            if trace.writes_an_input and not self.writes_inputs:
                raise Unsound("the device cannot show a write to an input")
            if not (generated.steps and (generated.returned or trace.writes_an_input)):
                raise Unsound("nothing comes of it")
            parts.add_call(number, generated.calls[number - 1], trace)
        program = Program(
            parts.inputs,
            tuple(parts.nodes),
            tuple(parts.outputs),
            assertions=(parts.aliasing_assertion(),) if self.writes_inputs else (),
            result_names=tuple(parts.result_names),
            needs_fresh_inputs=True,
        )
        program = program.with_inputs(given_layouts(program))
        oracle = ReferenceOracle(operand_bits=self.operand_bits, allows_rewriting=True)
        return Call(self.op, define, OpSpec(), program, oracle)


@dataclass
class _Parts:
    """Those of a `Program`, while they are gathered."""

    generated: Generated
    inputs: dict[str, TensorSpec] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Ref] = field(default_factory=list)
    result_names: list[str] = field(default_factory=list)
    # Each tensor that the caller holds at the end, by name: in the program, and on the CPU.
    held: dict[str, tuple[Any, torch.Tensor]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        body = tuple(step.node for step in self.generated.steps)
        returns = tuple(map(Ref, self.generated.returned))
        function = Subprogram(tuple(self.generated.parameters), body, returns)
        self.nodes.append(Node(define, (function,), name=_FUNCTION.name))

    def add_call(self, number: int, arguments: Arguments, trace: Trace) -> None:
        generated, count = self.generated, len(self.generated.calls)
        suffix, where = (f"_call{number}", f" of call {number}") if count > 1 else ("", "")
        given = dict(arguments)
        for name, value in arguments.items():
            if torch.is_tensor(value):
                given[name] = Ref(name + suffix)
                self.inputs[name + suffix] = TensorSpec.contiguous(value)
                self.held[name + suffix] = given[name], trace.values[name]
        leaves = [given[name] for name in generated.leaves]
        self.nodes += (Node(Method("requires_grad_"), (leaf,)) for leaf in leaves)

        result = Ref(RESULT if number == count else RESULT + suffix)
        self._add_output(result, Node(_FUNCTION, tuple(given.values()), name=result.name))
        for at, name in enumerate(generated.returned):
            self.result_names.append(f"`{name}`{where}")
            label = f"the returned {name}" if name in arguments else name
            self.held[label + where] = Node(Operator("[]"), (result, at)), trace.values[name]
        if leaves:
            upstream = [self._upstream(trace, name, suffix) for name in generated.returned]
            gradients = Ref(f"grads{suffix}")
            call = Node(
                helpers.gradients_of_results, (result, leaves, upstream), {}, gradients.name
            )
            self._add_output(gradients, call)
            self.result_names += (f"the gradient of `{name}`{where}" for name in generated.leaves)

    def aliasing_assertion(self) -> Node:
        """Each result is written to, unless it is expanded. The CPU shows what else must change."""
        sharing: dict[int, list[str]] = {}
        for name, (_, tensor) in self.held.items():
            sharing.setdefault(storage_id(tensor), []).append(name)
        expected = {}
        for names in sharing.values():
            tensors = {name: self.held[name][1] for name in names}
            for target in names:
                if target not in self.inputs and 0 not in tensors[target].stride():
                    expected[target] = helpers.changed_by_a_write(target, tensors)
        in_program = {name: value for name, (value, _) in self.held.items()}
        return Node(helpers.assert_aliasing, (in_program, expected))

    def _add_output(self, output: Ref, node: Node) -> None:
        self.nodes.append(node)
        self.outputs.append(output)

    def _upstream(self, trace: Trace, name: str, suffix: str) -> Ref | None:
        """It follows from the result's shape alone, so that shrinking leaves it as it is."""
        result = trace.values[name]
        if not result.requires_grad:
            return None
        eighths = torch.arange(result.numel()).view(result.shape) * 7 % 23 - 9
        self.inputs[f"grad_{name}{suffix}"] = TensorSpec.contiguous((eighths / 8).to(result.dtype))
        return Ref(f"grad_{name}{suffix}")
