"""Splits a program into a graph, which a compiler gets, and the steps around it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from conformance.program import helpers
from conformance.program.data import (
    RESULT,
    Node,
    Operator,
    Program,
    Ref,
    Subprogram,
    define,
    forward_call,
    forward_of,
    map_arguments,
    names_in,
    substituted,
    with_forward_call,
)

GRAPH = Ref("_graph")


class GraphLimits(NamedTuple):
    """Says what a device lets a graph do."""

    writes_inputs: bool  # If not, the graph returns the inputs that it has written to.
    takes_modules: bool  # If so, a module is made outside, since no compiler can trace that.


def as_graph(
    program: Program, limits: GraphLimits, arguments: Mapping[str, Any] | None = None
) -> Program:
    """The call under test becomes a function of the tensors that it uses, and of `arguments`."""
    if program.definitions:
        return program
    call, outside = forward_call(program), dict(arguments or {})
    if limits.takes_modules:
        call = _without_modules(call, outside)
    returns: Any = Ref(RESULT)
    if program.written and not limits.writes_inputs:
        returns, program = program.outputs, program._replace(outputs=(Ref(RESULT),))
    parameters = names_in((call, [Ref(name) for name in program.written]))
    graph = Subprogram(tuple(parameters), (call,), returns)
    given = tuple(outside.get(name, Ref(name)) for name in parameters)
    program = with_forward_call(program, Node(GRAPH, given, name=RESULT))
    return program._replace(nodes=(Node(define, (graph,), name=GRAPH.name), *program.nodes))


def _without_modules(value: Any, modules: dict[str, Any]) -> Any:
    """Moves each node that makes a module to `modules`, and leaves its name there behind."""

    def is_a_module(each: Any) -> bool:
        return isinstance(each, Node) and each.function is helpers.rebuild_module

    def move(each: Any) -> Any:
        if not is_a_module(each):
            return each
        modules[name := f"_module{len(modules)}"] = each
        return Ref(name)

    return map_arguments(move, value, stops_at=is_a_module)


class Pack(NamedTuple):
    """Holds independent programs in one graph."""

    program: Program
    outputs: list[tuple[Ref, ...]]  # Those of each member.


def packed(programs: Sequence[Program], limits: GraphLimits) -> Pack:
    """Each is one call. Either all of them take a gradient, or none does."""
    members = [_numbered(program, number) for number, program in enumerate(programs)]
    names = [f"{RESULT}_{number}" for number in range(len(members))]
    modules: dict[str, Any] = {}
    calls = tuple(replace(forward_call(m), name=n) for m, n in zip(members, names, strict=True))
    if limits.takes_modules:
        calls = _without_modules(calls, modules)
    parameters = names_in(calls)
    graph = Subprogram(tuple(parameters), calls, tuple(map(Ref, names)))
    call = Node(GRAPH, tuple(modules.get(name, Ref(name)) for name in parameters), name=RESULT)
    places: Sequence[int | slice] = range(len(members))
    if forward_of(members[0]):
        call, places = _differentiating(call, members)
    picks = (
        Node(Operator("[]"), (Ref(RESULT), place), name=name)
        for place, name in zip(places, names, strict=True)
    )
    program = Program(
        inputs={name: spec for member in members for name, spec in member.inputs.items()},
        nodes=(Node(define, (graph,), name=GRAPH.name), call, *picks),
        outputs=tuple(output for member in members for output in member.outputs),
        written=tuple(name for member in members for name in member.written),
        assertions=tuple(node for member in members for node in member.assertions),
    )
    return Pack(program, [member.outputs for member in members])


def _differentiating(call: Node, members: list[Program]) -> tuple[Node, list[slice]]:
    """Makes one backward pass for all members, and says where each one's gradients lie."""
    leaves = [member.call.args[1] for member in members]
    every_leaf = [leaf for each in leaves for leaf in each]
    upstream = [gradient for member in members for gradient in member.call.args[2]]
    forward = Subprogram(tuple(leaf.name for leaf in every_leaf), (call,))
    ends = accumulate(map(len, leaves), initial=0)
    gradients = Node(helpers.gradients, (forward, every_leaf, upstream), name=RESULT)
    return gradients, [slice(start, stop) for start, stop in pairwise(ends)]


def _numbered(program: Program, number: int) -> Program:
    """Gives it names and storages that no other member has. Its call is still named `RESULT`."""
    new = {name: Ref(f"{name}_{number}") for name in (*program.inputs, RESULT)}
    # Detaching makes a new object, which goes to the device on its own.
    storages = {id(spec.storage): spec.storage.detach() for spec in program.inputs.values()}
    inputs = {
        new[name].name: spec._replace(storage=storages[id(spec.storage)])
        for name, spec in program.inputs.items()
    }
    renamed = program._replace(
        inputs=inputs,
        nodes=substituted(program.nodes, new),
        outputs=substituted(program.outputs, new),
        written=tuple(new[name].name for name in program.written),
        assertions=substituted(program.assertions, new),
    )
    return with_forward_call(renamed, substituted(forward_call(program), new))
