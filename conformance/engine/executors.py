"""Runs a program on the device, and reports what came back. It judges nothing."""

from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from traceback import walk_tb
from typing import Any, NamedTuple

import torch

from conformance.devices import Adapter, Watch
from conformance.devices.torch_private import python_overrides, run_pending_graph
from conformance.errors import Gap, Unjudgeable
from conformance.formats.results import Execution
from conformance.oracles.expected import Returned
from conformance.program import helpers
from conformance.program.data import (
    RESULT,
    Folding,
    Function,
    InTorch,
    Node,
    Place,
    Program,
    Ref,
    Scope,
    Subprogram,
    TensorSpec,
    bind,
    evaluate,
    forward_of,
)
from conformance.program.graphs import as_graph
from conformance.program.printing import FunctionSource
from conformance.variations.axes import graph_limits

_RUN = Ref("run")  # A repro script gets this name from the adapter's `setup_source`.


class Phase(Enum):
    """Says what an executor is doing, which says who is to blame for an error."""

    BOOKKEEPING = auto()  # Its own steps: entering modes, finding arguments, assertions.
    WATCH = auto()  # The adapter's own code, which tells where an op runs.
    UPLOAD = auto()
    VIEW = auto()
    CALL = auto()
    DOWNLOAD = auto()


class Output(NamedTuple):
    """Holds one tensor that a program gave."""

    dtype: torch.dtype  # This and the shape are as the device says.
    shape: tuple[int, ...]
    on_device: torch.Tensor
    on_host: torch.Tensor


class Violation(NamedTuple):
    """Describes an assertion that did not hold."""

    kind: str
    detail: str
    assertion: Node | None


@dataclass(slots=True)
class Observation:
    """Holds all that was seen when a program ran."""

    outputs: list[Output] = field(default_factory=list)
    violations: list[Violation] = field(default_factory=list)
    error: Exception | None = None
    phase: Phase = Phase.BOOKKEEPING  # The last that began, and so that of the error.
    is_poisoned: bool = False  # The device has not worked since the error.
    execution: Execution = "unknown"  # Where the watched op ran.
    is_idle: bool = False  # The program gave a compiler nothing to run.
    node: str = RESULT  # The last that began.
    oddest_row: int = 0  # Where the second of a stretched result's two periods was taken from.
    values: dict[str, Any] = field(default_factory=dict)  # Of each output, as it is on the device.

    @property
    def returned(self) -> Returned:
        copies = (output.on_host.resolve_conj().resolve_neg() for output in self.outputs)
        return {
            name: [
                (x, next(copies) if helpers.results_in(x) else None) for x in helpers.leaves_of(v)
            ]
            for name, v in self.values.items()
        }


class InputCache:
    """Keeps a call's inputs on the device from one variation to the next, to save transfers.

    Each goes up once, and comes back once to show that it is unchanged.
    """

    def __init__(self) -> None:
        self.held: dict[Hashable, tuple[str, TensorSpec, torch.Tensor, torch.Tensor]] = {}

    def are_intact(self) -> bool:
        """Tells whether every input is as it was uploaded. It empties the cache."""
        held, self.held = self.held, {}
        try:
            for name, spec, storage, tensor in held.values():
                helpers.assert_shape_kept(name, tensor, tuple(spec.values.shape))
                helpers.assert_untouched(name, storage, spec.storage, spec.view)
        except Exception:  # The checks are then made again, each with inputs of its own.
            return False
        return True


class Executor:
    """Runs programs eagerly: one op after another, on tensors that live on the device."""

    def __init__(self, adapter: Adapter, *, uses_backend_modes: bool = True) -> None:
        self.adapter = adapter
        self._uses_backend_modes = uses_backend_modes
        first, second = adapter.card(adapter.index), adapter.card(adapter.other_index)
        self._cards = {
            False: {Place.CARD: first, Place.OTHER_CARD: second, Place.HOST: "cpu"},
            True: {Place.CARD: second, Place.OTHER_CARD: first, Place.HOST: "cpu"},
        }
        self._placement_assertions: dict[Hashable, tuple[Node, ...]] = {}

    @contextmanager
    def ready_for(self, program: Program) -> Iterator[Scope]:
        """Enters the program's modes and uploads its inputs, for a caller that runs it unjudged."""
        scope = self.new_scope(program)
        with self.on_device(), _entered(program.modes, scope):
            self._upload(program, scope, Observation())
            yield scope

    def prepare(self, program: Program) -> Program:
        """Gives the program as this executor runs it, and as a script must."""
        return program

    def _runnable(self, program: Program, *, may_reuse: bool) -> Program:
        """Prepares the program. With `may_reuse`, it may get what an earlier one has compiled."""
        return self.prepare(program)

    def call(self, function: Function, args: Any, kwargs: Any) -> Any:
        """Makes one call, whose tensors are on the device already."""
        return function(*args, **kwargs)

    def watch(self, aten_op: str) -> AbstractContextManager[Watch] | None:
        """Gives what tells where a call runs, or None if there is nothing to watch."""
        return self.adapter.watch(aten_op) if aten_op else None

    def cards(self, program: Program) -> dict[Place, str]:
        return self._cards[program.swaps_cards]

    def new_scope(self, program: Program) -> Scope:
        return dict(self.cards(program))

    def on_device(self) -> python_overrides:
        """A backend's global modes are on for its own tensors only."""
        return python_overrides(enabled=self._uses_backend_modes)

    def run(
        self,
        program: Program,
        *,
        is_valid: bool = True,
        cache: InputCache | None = None,
        watched_op: str = "",
    ) -> Observation:
        """An error of the device is observed. One of the harness or the adapter is raised."""
        program, seen = self._runnable(program, may_reuse=cache is not None), Observation()
        cache = None if program.needs_fresh_inputs or program.large_bytes else cache
        with self.on_device():
            try:
                self._observe(program, seen, is_valid, cache, watched_op)
            except Exception as error:
                is_bookkeeping = seen.phase is Phase.BOOKKEEPING
                if seen.phase is Phase.WATCH or (is_bookkeeping and not _is_the_devices(error)):
                    raise
                seen.error, seen.is_poisoned = error, not self.adapter.is_healthy()
            if seen.violations and "current_card" in self.adapter.features:
                self.adapter.module.set_device(self.adapter.index)
        return seen

    def _observe(
        self,
        program: Program,
        seen: Observation,
        is_valid: bool,
        cache: InputCache | None,
        watched_op: str,
    ) -> None:
        scope = self.new_scope(program)
        with _entered(program.modes, scope) if program.modes else nullcontext():
            self._upload(program, scope, seen, cache)
            seen.phase = Phase.WATCH
            if watcher := self.watch(watched_op):
                with watcher as watch:
                    self._call_and_download(program, scope, seen)
                    seen.phase = Phase.WATCH
                seen.phase, seen.execution = Phase.BOOKKEEPING, watch.execution
                seen.is_idle = watch.is_idle
            else:
                self._call_and_download(program, scope, seen)
            if is_valid:
                seen.violations = _violations(
                    self.assertions(program, of_cached_inputs=cache is None), scope
                )
            else:
                seen.phase = Phase.DOWNLOAD
                self.adapter.synchronize()  # An asynchronous device may raise only now.
                seen.phase = Phase.BOOKKEEPING

    def _upload(
        self, program: Program, scope: Scope, seen: Observation, cache: InputCache | None = None
    ) -> None:
        uploaded: dict[int, torch.Tensor] = {}
        for name, spec in program.inputs.items():
            card = scope[spec.place]
            key = name, id(spec.storage), card
            is_cached = cache is not None and name not in program.written
            if cache and is_cached and key in cache.held:
                storage, tensor = cache.held[key][2:]
            else:
                seen.phase = Phase.UPLOAD
                if id(spec.storage) not in uploaded:
                    uploaded[id(spec.storage)] = _copy_to(spec, card)
                storage = uploaded[id(spec.storage)]
                seen.phase = Phase.VIEW
                tensor = spec.view_of(storage, is_uploaded=True)
                if cache and is_cached:
                    cache.held[key] = name, spec, storage, tensor
            scope[program.storage_name(name)], scope[name] = storage, tensor
        seen.phase = Phase.BOOKKEEPING

    def _call_and_download(self, program: Program, scope: Scope, seen: Observation) -> None:
        seen.phase = Phase.BOOKKEEPING
        for node in program.nodes:
            function, args, kwargs = bind(node, scope)
            # The harness adds calls such as `synchronize`, so their errors are not the op's.
            seen.phase = Phase.BOOKKEEPING if type(node.function) is InTorch else Phase.CALL
            seen.node = node.name
            scope[node.name] = function(*args, **kwargs)
            seen.phase = Phase.BOOKKEEPING
        if program.synchronizes:
            seen.phase = Phase.DOWNLOAD
            finish_pending_work(self.adapter)
        seen.values = {output.name: scope[output.name] for output in program.outputs}
        for tensor in helpers.results_in(*[scope[output.name] for output in program.outputs]):
            seen.phase = Phase.DOWNLOAD
            on_host = _download(tensor, program.read_as)
            seen.outputs.append(Output(tensor.dtype, tuple(tensor.shape), tensor, on_host))
        seen.phase = Phase.BOOKKEEPING
        if program.folding:
            _fold(seen, program.folding)

    def assertions(self, program: Program, *, of_cached_inputs: bool = True) -> list[Node]:
        """Lists the program's own, and those that hold for every program."""
        guards = []
        for name in program.inputs:
            if of_cached_inputs or name in program.written:
                guards += _guards(program, name)
        return [*guards, *self._placement(program), *program.assertions]

    def _placement(self, program: Program) -> tuple[Node, ...]:
        """The result is on the right card, and the current card is still current."""
        key = program.result_place, self.cards(program)[program.current_card]
        if key not in self._placement_assertions:
            place = program.result_place
            nodes = [Node(helpers.assert_on, (Ref(RESULT), place))] if place else []
            if "current_card" in self.adapter.features:
                current = Node(InTorch(f"{self.adapter.type}.current_device"))
                arguments = "state changed", "the current card", current, torch.device(key[1]).index
                nodes.insert(0, Node(helpers.assert_equal, arguments))
            self._placement_assertions[key] = tuple(nodes)
        return self._placement_assertions[key]


@contextmanager
def _entered(modes: tuple[Node, ...], scope: Scope) -> Iterator[None]:
    with ExitStack() as stack:
        for mode in modes:
            stack.enter_context(evaluate(mode, scope))
        yield


def finish_pending_work(adapter: Adapter) -> None:
    run_pending_graph(adapter.type)  # Or each result of a random op would get its own draw.
    adapter.synchronize()  # A non-blocking copy may still be on its way.


def _copy_to(spec: TensorSpec, card: str) -> torch.Tensor:
    if spec.far:
        return helpers.place_far(spec.storage, card, *spec.far.arguments)
    return spec.storage.to(card, copy=True)


def _fold(seen: Observation, folding: Folding) -> None:
    """Keeps two periods of each output, and lets go of the rest."""
    try:
        with python_overrides(enabled=False):
            results = [each.on_host for each in seen.outputs]
            folded, seen.oddest_row = helpers.first_and_oddest(results, *folding)
    except (helpers.Mismatch, ValueError, IndexError):
        return  # The judge then finds that a shape is wrong.
    pairs = zip(seen.outputs, folded, strict=True)
    seen.outputs = [Output(whole.dtype, tuple(part.shape), part, part) for whole, part in pairs]
    seen.values = {}


def _download(tensor: torch.Tensor, read_as: torch.dtype | None) -> torch.Tensor:
    on_host = (tensor.to(read_as) if read_as else tensor).cpu()
    # On the CPU it is the result itself, which autograd may refuse after a check of aliasing.
    return on_host.detach() if on_host.requires_grad else on_host


def _guards(program: Program, name: str) -> list[Node]:
    """An input must be unchanged. If it may be written to, the rest of its buffer must be."""
    spec = program.inputs[name]
    buffer: Ref | Node = Ref(program.storage_name(name))
    if spec.far:
        buffer = Node(helpers.fetch_far, (buffer, len(spec.storage), *spec.far.arguments))
    arguments = name, buffer, spec.storage
    if name not in program.written:
        view = (tuple(spec.view),) if spec.view else ()
        return [
            Node(helpers.assert_shape_kept, (name, Ref(name), tuple(spec.values.shape))),
            Node(helpers.assert_untouched, (*arguments, *view)),
        ]
    if not spec.view or sum(each.storage is spec.storage for each in program.inputs.values()) > 1:
        return []
    return [Node(helpers.assert_untouched, (*arguments, tuple(spec.view)), {"written": True})]


def _violations(assertions: list[Node], scope: Scope) -> list[Violation]:
    """After the first, the tensors may be anything, so only a stray write is still looked for."""
    violations: list[Violation] = []
    for assertion in assertions:
        if not violations or assertion.function is helpers.assert_untouched:
            try:
                evaluate(assertion, scope)
            except helpers.Mismatch as mismatch:
                violations.append(Violation(mismatch.kind, str(mismatch), assertion))
    return violations


def _is_the_devices(error: Exception) -> bool:
    """Tells a device's error in bookkeeping from ours. Torch raises its own as `RuntimeError`."""
    *_, (frame, _) = walk_tb(error.__traceback__)
    module = str(frame.f_globals.get("__name__"))
    is_raised_here = module.startswith(("conformance.engine", "conformance.program"))
    return isinstance(error, RuntimeError) or not is_raised_here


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
        """Tells whether running it costs no compilation."""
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
        """Writes a graph, with a key that is the same only if all but the inputs' values are."""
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
