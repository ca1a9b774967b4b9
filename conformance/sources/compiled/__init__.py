"""Makes the calls of a script's compiled graphs, and of the parts that such a graph is cut into."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from msgspec import structs

from conformance.devices.torch_private import map_leaves, tensors_in
from conformance.formats.results import Failure
from conformance.formats.workload import Tensor
from conformance.ops.spec import OpSpec
from conformance.oracles.call import Attempt, Budget, Call, Diagnosis, Stage
from conformance.oracles.reference import ReferenceOracle
from conformance.program import helpers
from conformance.program.building import ProgramBuilder
from conformance.program.data import (
    RESULT,
    Function,
    Method,
    Node,
    Place,
    Program,
    Ref,
    Scope,
    Subprogram,
    TensorSpec,
    define,
    differentiated,
    evaluate,
    given_layouts,
    host_scope,
    names_in,
    substituted,
)
from conformance.program.printing import Renderer
from conformance.sources.compiled.conversion import can_be_cut, spells_out_a_tensor
from conformance.sources.recorded.description import describe_tensor, with_range
from conformance.sources.recorded.making import made_up_input
from conformance.torchapi.dtypes import is_inexact

OP = "torch.compile"
_GRAPH = Ref("graph")
_MOST_STEPS_SHOWN = 8
_ON_THE_CPU: Scope = dict.fromkeys(Place, "cpu")


class Whole(NamedTuple):
    """Holds one call of a graph, as the script made it."""

    graph: Subprogram
    arguments: Mapping[str, Any]  # By parameter, with a `Ref` of that name for each tensor.
    inputs: Mapping[str, TensorSpec]
    leaves: tuple[str, ...]  # The inputs whose gradients are judged. None for a forward call.
    words: Failure
    operand_bits: Mapping[str, int]


@dataclass(frozen=True, eq=False, kw_only=True)
class GraphCall(Call):
    """Runs some steps of a graph through the script's compiler, with made-up values."""

    is_varied = False
    is_of_a_model = True
    budget = Budget(attempts=100, seconds=300, rounds=2)  # Each attempt costs a compilation.

    whole: Whole
    steps: tuple[Node, ...]

    def describe(self) -> Failure:
        return structs.replace(self.whole.words)

    def simplest(self) -> None:
        """Compiled code trusts its sizes, so it must get no others."""


@dataclass(frozen=True, eq=False, kw_only=True)
class OwnGraphCall(GraphCall):
    """Has the script's own values, or those that its graph makes of them."""

    is_private = True

    def stages(self) -> list[Stage]:
        if not can_be_cut(self.whole.graph):
            return [_with_made_up_values]
        return [_shorter_runs, _without_one_step, _with_made_up_values]

    def diagnose(self, smallest: GraphCall, attempt: Attempt) -> Diagnosis:
        if smallest is self:
            text = "no part of it fails when that is compiled afresh, so there is no script"
            return Diagnosis(text, is_between_ops=True)
        cards = dict.fromkeys(Place, "device")
        lines = Renderer(cards).statements(smallest.steps[:_MOST_STEPS_SHOWN])
        more = ["..."] if len(smallest.steps) > _MOST_STEPS_SHOWN else []
        text = (
            f"the smallest part that fails has {len(smallest.steps):,} of its {len(self.steps):,} "
            f"steps: {'; '.join([*lines, *more])}"
        )
        if smallest.is_private:
            text += ". It was seen to fail only with the script's own values"
        return Diagnosis(text, is_between_ops=True)


def own_call(whole: Whole, compiled: Function | None, upstream: Sequence[Any]) -> OwnGraphCall:
    """Makes the call of the very code that the script runs, or with None, of fresh code."""
    builder = ProgramBuilder()
    builder.inputs = dict(whole.inputs)
    call = Node(compiled or _GRAPH, tuple(whole.arguments.values()), name=RESULT)
    program = Program(builder.inputs, (call,), result_place=None)
    if whole.leaves:
        program = differentiated(program, whole.leaves, builder.argument("grad", list(upstream)))
    if compiled:
        oracle = _oracle(whole, reference=evaluate(whole.graph, _ON_THE_CPU))
    else:
        program, oracle = _defining(whole.graph, program), _oracle(whole)
    return OwnGraphCall(OP, define, OpSpec(), program, oracle, whole=whole, steps=whole.graph.nodes)


def with_copies_returned(graph: Subprogram, written: Sequence[str]) -> Subprogram:
    """Has the graph write to copies of these inputs and return those too, as autograd needs."""
    copies = {name: Ref(f"{name}_copy") for name in written}
    clones = (Node(Method("clone"), (Ref(name),), name=copy.name) for name, copy in copies.items())
    steps, returns = substituted((graph.nodes, graph.returns), copies)
    return Subprogram(graph.parameters, (*clones, *steps), (*returns, *copies.values()))


def _defining(graph: Subprogram, program: Program) -> Program:
    return program._replace(nodes=(Node(define, (graph,), name=_GRAPH.name), *program.nodes))


def _oracle(whole: Whole, reference: Function | None = None) -> ReferenceOracle:
    bits = whole.operand_bits
    return ReferenceOracle(reference=reference, operand_bits=bits, allows_rewriting=True)


def _shorter_runs(call: GraphCall) -> Iterator[Call | None]:
    """Tries each half and the middle, and then takes ever fewer steps off either end."""
    steps, cut = call.steps, len(call.steps) // 2
    while cut and call.is_private:
        yield _part(call.whole, steps[:-cut])
        yield _part(call.whole, steps[cut:])
        if cut == len(steps) // 2 > 1:
            yield _part(call.whole, steps[cut // 2 : cut // 2 - cut])
        cut //= 2


def _without_one_step(call: GraphCall) -> Iterator[Call | None]:
    for step in call.steps[1:-1] if call.is_private else ():
        yield _part(call.whole, tuple(each for each in call.steps if each is not step))


def _with_made_up_values(call: GraphCall) -> Iterator[Call | None]:
    for seed in range(2) if call.is_private else ():
        part = _part(call.whole, call.steps)
        if part is None:
            return
        inputs = dict(part.program.inputs)
        for at, (name, spec) in enumerate(inputs.items()):
            inputs[name] = made_up_input(
                name, _described(spec.values), seed * len(inputs) + at, guard=0
            )
        program = part.program.with_inputs(inputs)
        yield GraphCall(
            OP, define, OpSpec(), program, part.oracle, whole=call.whole, steps=part.steps
        )


def _described(values: torch.Tensor) -> Tensor:
    described = with_range(describe_tensor(values, has_a_host=False), values)
    if is_inexact(values.dtype) or values.dtype == torch.bool or not values.numel():
        return described
    # They may be indices, which must stay in bounds. Rounding inwards gives no element away.
    least, most = int(values.min()), int(values.max())
    highest = 1 << most.bit_length() >> 1 if most > 0 else 0
    return structs.replace(described, range=(-1 if least < 0 else min(least, 1), highest))


def _part(whole: Whole, steps: tuple[Node, ...]) -> OwnGraphCall | None:
    """Makes a program of these steps. Its inputs hold what they read in the whole graph."""
    steps = tuple(step for step in steps if not spells_out_a_tensor(step))  # It becomes an input.
    try:
        given, values = _values_around(whole, steps)
    except Exception:
        return None
    kept = set(steps)
    others = [each for each in whole.graph.nodes if each not in kept]
    read_outside, read_inside = set(names_in((others, whole.graph.returns))), set(names_in(steps))
    returned = [
        step.name
        for step in steps
        if (step.name in read_outside or step.name not in read_inside)
        and tensors_in(values[step.name])
    ]
    builder = ProgramBuilder()
    arguments = {name: builder.argument(name, value) for name, value in given.items()}
    graph = Subprogram(
        tuple(builder.inputs), substituted(steps, arguments), tuple(map(Ref, returned))
    )
    program = Program(
        builder.inputs,
        (Node(_GRAPH, tuple(map(Ref, builder.inputs)), name=RESULT),),
        result_place=None,
        needs_fresh_inputs=True,
    )
    if whole.leaves:
        results = helpers.results_in([values[name] for name in returned])
        if not (builder.requiring_grad and any(each.requires_grad for each in results)):
            return None
        upstream = [some_gradient(each) if each.requires_grad else None for each in results]
        program = differentiated(
            program, list(builder.requiring_grad), builder.argument("grad", upstream)
        )
    program = _defining(graph, program.with_inputs(given_layouts(program)))
    return OwnGraphCall(OP, define, OpSpec(), program, _oracle(whole), whole=whole, steps=steps)


def _values_around(whole: Whole, steps: tuple[Node, ...]) -> tuple[dict[str, Any], Scope]:
    """Runs the graph on the CPU. It gives what the steps read from others, and all values."""
    scope = host_scope(Program(whole.inputs, ()))
    scope |= {name: scope[name].requires_grad_() for name in whole.leaves}
    scope |= {name: evaluate(value, scope) for name, value in whole.arguments.items()}
    kept, given = {step.name for step in steps}, {}
    for step in whole.graph.nodes:
        for name in names_in(step) if step.name in kept else ():
            if name not in kept and name not in given:  # A later step may write to it.
                given[name] = map_leaves(_as_it_is_now, scope[name])
        scope[step.name] = evaluate(step, scope)
        if step is steps[-1]:
            break
    return given, scope


def _as_it_is_now(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def some_gradient(result: torch.Tensor) -> torch.Tensor:
    return helpers.made_up(result.numel(), result.dtype, -2, 2, seed=0).view(result.shape)
