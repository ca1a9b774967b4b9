"""Judges the calls of each graph that a script compiles, forward and backward, against its ops."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, cast

import torch
from msgspec import structs

from conformance.audit.backward import BackwardWatch, Gradients
from conformance.audit.compiler import ScriptsCompiler, compilers_runner, with_history
from conformance.audit.ledger import CAPTURED, Entry, Ledger
from conformance.audit.live_call import LEFT_OUT, has_new_non_finite, on_the_cpu, reading, unjudged
from conformance.audit.sampling import LARGEST_KEPT, Schedule, rough_sizes
from conformance.audit.signals import signals_held
from conformance.devices import probe, torch_private
from conformance.devices.dynamo_private import Choice, example_of
from conformance.devices.precision import without_onednn
from conformance.devices.torch_private import tensors_in
from conformance.engine.executors import Observation, Output, Violation
from conformance.engine.live import download
from conformance.engine.trial import NotChecked, Trial, TrialRunner
from conformance.errors import Gap, InvalidCall, Unjudgeable
from conformance.formats.results import Failure
from conformance.formats.workload import RecordedCall
from conformance.program import helpers
from conformance.program.data import (
    Function,
    Place,
    Ref,
    Subprogram,
    TensorSpec,
    forward_call,
    with_forward_call,
)
from conformance.sources.compiled import (
    OP,
    OwnGraphCall,
    Whole,
    own_call,
    some_gradient,
    with_copies_returned,
)
from conformance.sources.compiled.conversion import as_subprogram, with_no_tensors
from conformance.sources.recorded import laid_out_as
from conformance.sources.recorded.description import call_in_words, describe_tensor, is_dense
from conformance.variations.variation import PLAIN

# Bounding a graph takes so many times its inputs' elements in bytes: it has several copies of
# them, and two in float64.
_BYTES_FOR_AN_ELEMENT = 40
_RAISED = unjudged(Unjudgeable("a compiled graph raised"))
_CUT_SHORT = NotChecked("a checkpoint stopped it early", gap=Gap.HARMLESS)
_BLAMED_ALREADY = NotChecked("an op in it is wrong, and is reported itself", gap=Gap.HARMLESS)


@dataclass(eq=False)
class Graph:
    """Holds one graph that Dynamo has handed to the script's backend."""

    module: torch.fx.GraphModule  # As it was before the backend had it.
    held: list[torch.Tensor]  # The compiled code holds these itself. `module` takes them last.
    compiled: Function
    choice: Choice
    device_type: str
    autocast: torch.dtype | None  # What was switched on around it.
    schedules: dict[Hashable, Schedule] = field(default_factory=lambda: defaultdict(Schedule))
    made_a_nan: bool = False  # In a call whose inputs were not kept, so the next is judged.

    @cached_property
    def subprogram(self) -> Subprogram:

        return as_subprogram(self.module, self.device_type, is_autocast=bool(self.autocast))

    @cached_property
    def differentiable(self) -> list[bool]:
        """Says of each result whether it would require a gradient in eager mode."""

        (output,) = self.module.graph.find_nodes(op="output")
        nodes = (each for each in helpers.leaves_of(output.args[0]) if each is not None)
        examples = (example_of(n) if isinstance(n, torch.fx.Node) else n for n in nodes)
        return [getattr(each, "requires_grad", False) for each in examples]

    @cached_property
    def has_an_lstm(self) -> bool:
        return any(node.target is torch.lstm for node in self.module.graph.nodes)

    def as_in_the_script(self, function: Function, *arguments: Any) -> Any:
        if self.autocast is None:
            return function(*arguments)
        with torch.autocast(self.device_type, self.autocast, cache_enabled=False):
            return function(*arguments)


def audited(
    device_type: str,
    auditor: Callable[[], "GraphAuditor | None"],
    module: torch.fx.GraphModule,
    choice: Choice,
    compile: Callable[[], Function],
) -> Function:
    """Compiles a graph, and has `auditor` get its calls. That gives None for the audit's own."""
    examples = tensors_in(list(map(example_of, module.graph.nodes)))
    if choice.name == "eager" or all(each.device.type != device_type for each in examples):
        return compile()  # Whatever it calls on the device is audited as an op.
    is_autocast = probe.attempt(lambda: torch.is_autocast_enabled(device_type))
    autocast = torch.get_autocast_dtype(device_type) if is_autocast else None
    graph = Graph(*with_no_tensors(module), compile(), choice, device_type, autocast)

    def call(*arguments: Any) -> Any:
        with signals_held:
            found = None if torch_private.is_tracing(tensors_in(arguments)) else auditor()
            return found.on_call(graph, arguments) if found else graph.compiled(*arguments)

    return call


class GraphAuditor:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    @cached_property
    def _runner(self) -> TrialRunner:

        return compilers_runner(self._ledger.adapter)

    def on_call(self, graph: Graph, arguments: tuple[Any, ...]) -> Any:
        ledger, given = self._ledger, [*arguments, *graph.held]
        tensors = {f"x{at}": each for at, each in enumerate(given, 1) if torch.is_tensor(each)}
        with ledger.hidden(), on_the_cpu():
            entry, words = self._entry(graph, tensors)
            key, size = (graph, rough_sizes(given)), sum(map(_size, tensors.values()))
        ledger.forget(key)
        is_needed, graph.made_a_nan = ledger.job.every_call or graph.made_a_nan, False
        is_due = graph.schedules[key[1]].is_due_now(is_needed=is_needed)
        ledger.begin(entry, "compiled")
        try:
            if ledger.is_capturing():
                ledger.record(entry, CAPTURED)
                return graph.compiled(*arguments)
            if not (is_due or size <= LARGEST_KEPT):
                ledger.record(entry, LEFT_OUT)
                result = graph.compiled(*arguments)
                graph.made_a_nan = _has_a_new_nan(
                    ledger, list(tensors.values()), tensors_in(result)
                )
                return result
            try:
                with ledger.hidden():
                    whole = self._read(graph, given, tensors, words)
            except Unjudgeable as reason:
                ledger.record(entry, unjudged(reason))
                return graph.compiled(*arguments)
            call = _GraphCall(
                self._ledger, self._runner, graph, whole, entry, None if is_due else key
            )
            return call.run(arguments, tensors)
        finally:
            ledger.end()

    def _entry(self, graph: Graph, tensors: Mapping[str, torch.Tensor]) -> tuple[Entry, Failure]:
        dense = filter(is_dense, tensors.values())
        described = tuple(describe_tensor(each, has_a_host=False) for each in dense)
        recorded, where = RecordedCall(OP, {"inputs": described}), self._ledger.locate()
        backend = re.sub(r"[^\w.-]+", "_", graph.choice.name.partition(" ")[0]).strip("_")
        words = structs.replace(
            call_in_words(recorded, where), call=f"{OP}(graph, backend={backend!r})"
        )
        case = self._ledger.open_case(OP, words, backend=backend, dtype=recorded.dtype)
        return Entry(*case, where), words

    def _read(
        self, graph: Graph, given: list[Any], tensors: Mapping[str, torch.Tensor], words: Failure
    ) -> Whole:
        """Copies the inputs to the CPU, before the call may write to them."""

        adapter = self._ledger.adapter
        if any(torch_private.takes_ops_itself(t) or not is_dense(t) for t in tensors.values()):
            raise Unjudgeable("a compiled graph is judged only on dense tensors of no subclass")
        needed = _BYTES_FOR_AN_ELEMENT * sum(each.numel() for each in tensors.values())
        if needed > (probe.free_host_memory() or needed):
            raise Unjudgeable("the host has too little memory to bound so large a compiled graph")
        try:
            with reading():
                subprogram, inputs = graph.subprogram, {}
                for name, tensor in tensors.items():
                    place = Place.CARD if tensor.device.type == adapter.type else Place.HOST
                    inputs[name] = TensorSpec(copy := download(tensor), copy, place=place)
            with on_the_cpu():
                inputs = laid_out_as(inputs, list(tensors.values()))
        except Unjudgeable:
            raise
        except Exception:  # No error of the audit's may reach the script.
            raise Unjudgeable("a compiled graph or its inputs could not be read") from None
        names = subprogram.parameters
        arguments = {n: Ref(n) if n in inputs else v for n, v in zip(names, given, strict=True)}
        return Whole(subprogram, arguments, inputs, (), words, adapter.operand_bits())


@dataclass
class _GraphCall:
    """Follows one call of a graph that is to be judged: now, or at the end if it has a `key`."""

    ledger: Ledger
    runner: TrialRunner
    graph: Graph
    whole: Whole
    entry: Entry
    key: Hashable | None
    changed: dict[str, torch.Tensor] = field(default_factory=dict)  # The inputs that it wrote to.
    rewired: list[str] = field(default_factory=list)  # Those of them that autograd follows.

    def run(self, arguments: tuple[Any, ...], tensors: Mapping[str, torch.Tensor]) -> Any:
        ledger, failures = self.ledger, self.ledger.failures
        with ledger.hidden():
            watch = BackwardWatch(tensors if torch.is_grad_enabled() else {}, ledger.hidden)
        try:
            result = self.graph.compiled(*arguments)
        except Exception:
            # A checkpoint stops its second forward pass with an error, once it has all it needs.
            is_recomputing = torch_private.running_autograd_node() is not None
            ledger.record(self.entry, _CUT_SHORT if is_recomputing else _RAISED)
            raise
        if ledger.failures > failures:
            ledger.record(self.entry, _BLAMED_ALREADY)
            return result
        try:
            with ledger.hidden(), reading():
                results = helpers.results_in(result)
                copies = download(results)
                for name, tensor in tensors.items():
                    now = download(tensor)
                    if not helpers.same_values(now, self.whole.inputs[name].values):
                        self.changed[name] = now
        except RuntimeError:
            ledger.record(self.entry, unjudged(Unjudgeable("its results could not be read")))
            return result
        self.rewired = [name for name in self.changed if tensors[name].grad_fn is not None]
        watch.attach([*results, *map(tensors.__getitem__, self.rewired)], self._after_its_backward)
        if self.key is not None and _has_a_new_nan(ledger, list(tensors.values()), copies):
            self.key = None
        self._judge_or_keep(self.entry, self.whole, copies, ())
        self._judge_any_lost_history(results, copies, tensors)
        return result

    def _judge_any_lost_history(
        self,
        results: list[torch.Tensor],
        copies: list[torch.Tensor],
        tensors: Mapping[str, torch.Tensor],
    ) -> None:
        """No backward pass reaches a result that autograd does not know, so it gives only zeros."""

        triples = zip(results, copies, self.graph.differentiable, strict=False)
        with self.ledger.hidden(), on_the_cpu():
            upstream = [
                some_gradient(copy) if is_differentiable and not result.requires_grad else None
                for result, copy, is_differentiable in triples
            ]
        leaves = [name for name, each in tensors.items() if each.requires_grad]
        if leaves and torch.is_grad_enabled() and any(each is not None for each in upstream):
            self._after_its_backward(
                [*upstream, *[None] * len(self.rewired)], dict.fromkeys(leaves)
            )

    def _after_its_backward(
        self, upstream: Gradients, gradients: Mapping[str, torch.Tensor | None]
    ) -> None:

        where = structs.replace(self.entry.where, phase="backward", call=self.ledger.locate().call)
        entry = self.entry._replace(where=where)
        words = structs.replace(self.whole.words, where=where)
        entry.tally.note_call(where.module)
        with self.ledger.hidden(), on_the_cpu():
            found = [
                torch.zeros_like(self.whole.inputs[name].values) if each is None else each
                for name, each in gradients.items()
            ]
        graph = with_copies_returned(self.whole.graph, self.rewired)
        whole = self.whole._replace(graph=graph, leaves=tuple(gradients), words=words)
        self._judge_or_keep(entry, whole, found, upstream)

    def _judge_or_keep(
        self, entry: Entry, whole: Whole, results: list[torch.Tensor], upstream: Gradients
    ) -> None:
        judge = partial(self._judge, entry, whole, results, upstream)
        if self.key is None:
            judge()
            return
        self.ledger.record(entry, LEFT_OUT)
        size = 2 * sum(spec.values.nbytes for spec in whole.inputs.values())
        if self.ledger.has_room_for(size):
            self.ledger.keep(
                (self.key, "backward") if whole.leaves else self.key, entry, judge, size
            )

    def _judge(
        self, entry: Entry, whole: Whole, results: list[torch.Tensor], upstream: Gradients
    ) -> None:

        graph, adapter = self.graph, self.runner.adapter
        with (
            self.ledger.judging(entry, self.runner) as checker,
            torch.enable_grad(),
            # Autograd's own threads would wait for the lock that this one holds.
            torch.autograd.set_multithreading_enabled(False),
            torch.random.fork_rng([]),
            without_onednn() if graph.has_an_lstm else nullcontext(),  # Its LSTM has no float64.
        ):
            if self.key is not None:
                entry.tally.take_one_back()
            is_dynamic = any(isinstance(each, int) for each in whole.arguments.values())
            cast(ScriptsCompiler, adapter).choose(graph.choice, is_dynamic=is_dynamic)
            # Code that holds the script's tensors must not run again, so a fresh copy stands in.
            code = partial(with_history, graph.as_in_the_script, graph.compiled)
            is_fresh = graph.held or (whole.leaves and self.rewired)
            call = own_call(whole, None if is_fresh else code, upstream)
            trial = self._trial(call, results)
            if trial.has_failed and whole.leaves:  # A gradient may take a way that no hook is on.
                trial = self.runner.run(call, PLAIN)
            if trial.has_failed and self._fails_eagerly_too(call, trial):
                checker.record(_BLAMED_ALREADY)
            elif reason := trial.judgement.unjudged:  # No other graph can make up for this one.
                raise Unjudgeable(str(reason))
            else:
                checker.conclude(trial)

    def _trial(self, call: OwnGraphCall, results: list[torch.Tensor]) -> Trial:
        try:
            call, program = self.runner.varied(call, PLAIN)  # type: ignore[assignment]
        except (InvalidCall, ValueError):
            raise Unjudgeable("the CPU cannot run the ops of a compiled graph") from None
        if call.expected.draws:
            raise Unjudgeable("a compiled graph draws random numbers, as for dropout")
        written = (self.changed.get(name, program.inputs[name].values) for name in program.written)
        seen = Observation([Output(t.dtype, tuple(t.shape), t, t) for t in (*results, *written)])
        copied = self.rewired if call.whole.leaves else ()
        for name in self.changed.keys() - {*program.written, *copied}:
            detail = f"the graph changed its input `{name}`, which it may only read"
            seen.violations.append(Violation("input changed", detail, None))
        return self.runner.judged(call, PLAIN, program, seen)

    def _fails_eagerly_too(self, call: OwnGraphCall, trial: Trial) -> bool:
        """Runs the graph's ops on the device, each audited. If they fail, the compiler did not."""
        ledger = self.ledger
        eagerly = partial(self.graph.as_in_the_script, self.graph.module.forward)
        program = with_forward_call(
            trial.program, replace(forward_call(trial.program), function=eagerly)
        )
        failures = ledger.failures
        with ledger.auditing_again():
            seen = ledger.runner.executor.run(program)
        if seen.error or not self.runner.judged(call, PLAIN, program, seen).has_failed:
            return False
        if ledger.failures == failures:
            raise Unjudgeable("a compiled graph's eager ops miss its bounds too, yet none is wrong")
        return True


def _has_a_new_nan(ledger: Ledger, inputs: list[torch.Tensor], results: list[torch.Tensor]) -> bool:
    with ledger.hidden(), reading(), suppress(Exception):  # It may be a subclass, or unreadable.
        return has_new_non_finite(inputs, results)
    return False


def _size(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.itemsize
