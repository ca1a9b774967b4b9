"""Runs a program on a graph device, by handing its graph to the adapter's `run`."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from conformance.devices import Adapter, Watch
from conformance.engine.executors import Executor
from conformance.oracles.expected import Gap, Unjudgeable
from conformance.program.data import Function, Node, Program, Ref, Scope, Subprogram
from conformance.program.graphs import as_graph
from conformance.program.python_functions import FunctionSource
from conformance.program.transforms import forward_of
from conformance.variations.axes import graph_limits

_RUN = Ref("run")  # A repro script gets this name from the adapter's `setup_source`.


class GraphExecutor(Executor):
    """Each call of a function that the program defines goes through `run`."""

    def __init__(self, adapter: Adapter) -> None:
        super().__init__(adapter)
        self._functions: dict[Hashable, Function] = {}  # Those that `run` has compiled already.

    def prepare(self, program: Program) -> Program:
        limits = graph_limits(self.adapter)
        if program.written and not limits.writes_inputs and forward_of(program):
            raise Unjudgeable(
                "the gradient of a call that writes needs the feature `graph_in_place`",
                Gap.HARMLESS,
            )
        program = as_graph(program, limits)
        graphs = {Ref(node.name) for node in program.definitions}
        return program._replace(nodes=tuple(_through_run(node, graphs) for node in program.nodes))

    def new_scope(self, program: Program) -> Scope:
        return {**super().new_scope(program), _RUN.name: self.adapter.run}

    def call(self, function: Function, args: Any, kwargs: Any) -> Any:
        """It needs the feature `graph_arguments`."""
        return self.adapter.run(lambda args, kwargs: function(*args, **kwargs), args, kwargs)

    @contextmanager
    def watch(self, aten_op: str) -> Iterator[Watch]:
        with self.adapter.watch_graph() as graph, super().watch(aten_op) or nullcontext() as op:
            yield graph
        if op and graph.execution == "unknown":
            graph.execution = op.execution

    def has_compiled(self, program: Program) -> bool:
        """Whether running it costs no compilation."""
        program = self.prepare(program)
        return all(
            self._source(node, program)[1] in self._functions for node in program.definitions
        )

    def _runnable(self, program: Program, *, may_reuse: bool) -> Program:
        # A function that meets several shapes gets a history, which no later program could repeat.
        is_called_once = not program.definitions
        keeps = may_reuse and is_called_once and "graph_reuse" in self.adapter.features
        program, nodes = self.prepare(program), []
        for node in program.nodes:
            if node in program.definitions:
                source, key = self._source(node, program)
                if keeps and key not in self._functions:
                    self._functions[key] = source.function()
                node = replace(node, args=(self._functions[key] if keeps else source.function(),))
            nodes.append(node)
        return program._replace(nodes=tuple(nodes))

    def _source(self, definition: Node, program: Program) -> tuple[FunctionSource, Hashable]:
        """With a key that is the same only if all but the inputs' values are."""
        source = FunctionSource(definition.name, definition.args[0], self.cards(program))
        around = FunctionSource("around", Subprogram((), (program.call,)), self.cards(program))
        storages = [id(spec.storage) for spec in program.inputs.values()]
        layouts = tuple(
            (spec.storage.dtype, spec.storage.shape, spec.view, spec.lazy, storages.index(storage))
            for spec, storage in zip(program.inputs.values(), storages, strict=True)
        )
        return source, (source.key, around.key, layouts)


def _through_run(value: Any, graphs: set[Ref]) -> Any:
    """The call of a graph is a node of the program, or of the function that it differentiates."""
    if isinstance(value, Subprogram):
        return replace(value, nodes=tuple(_through_run(node, graphs) for node in value.nodes))
    if not isinstance(value, Node):
        return value
    if isinstance(value.function, Ref) and value.function in graphs:
        return replace(value, function=_RUN, args=(value.function, *value.args))
    return replace(value, args=tuple(_through_run(each, graphs) for each in value.args))


def executor_for(adapter: Adapter) -> Executor:
    return Executor(adapter) if "eager" in adapter.features else GraphExecutor(adapter)
