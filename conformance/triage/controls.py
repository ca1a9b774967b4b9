"""A control is a trial that leaves part of a failed one out, to show if the op is at fault."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from conformance.devices import Adapter
from conformance.engine.executors import Executor, Output, Phase
from conformance.engine.trial import Trial, TrialRunner
from conformance.ops.spec import OpSpec
from conformance.ops.table import spec_of
from conformance.oracles.call import Call
from conformance.oracles.expected import Expected
from conformance.oracles.reference import ReferenceOracle
from conformance.oracles.reference.tape import safe_cpu_kernels
from conformance.program import helpers
from conformance.program.data import (
    RESULT,
    Function,
    Method,
    Node,
    Place,
    Program,
    Ref,
    TensorSpec,
    View,
)
from conformance.variations.layouts import decoys
from conformance.variations.neighbours import for_one_tensor
from conformance.variations.scale import Stretch
from conformance.variations.variation import AS_GIVEN, DIRTY_AROUND, WIDENED, Choice, Variation

_INPUT = Ref("input")
_plain = TensorSpec.contiguous
_ON_THE_SECOND_CARD = Choice("state", "other_card")
_SURROUNDINGS = {
    _ON_THE_SECOND_CARD,
    Choice("state", "other_card_current"),
    Choice("state", "side_stream"),
}


class _Host(Adapter):
    def free_memory(self) -> int:
        """A far tensor takes up only addresses there, so it is always worth a try."""
        return 2**62


def _on_the_cpu(trial: Trial, choices: Variation) -> Trial | None:
    host = _Host(name="host", type="cpu", features=frozenset({"eager"}))
    runner = TrialRunner(Executor(host, uses_backend_modes=False))
    with safe_cpu_kernels(trial.program):
        return runner.try_to_run(trial.call, choices - _SURROUNDINGS)


def is_no_valid_call(trial: Trial) -> bool:
    """Tells whether the CPU refuses this variation too, as it does a `view` of a transposed tensor.

    A form that gives another result on the CPU is another function: `x.where` and `torch.where`.
    """
    if not trial.variation or trial.call.oracle.is_exact:
        return False
    if not trial.call.oracle.is_the_cpu:
        return _reference_raises_the_same(trial)
    if forms := frozenset(choice for choice in trial.variation if choice.subject == "form"):
        on_cpu = _on_the_cpu(trial, forms)
        if on_cpu is None or on_cpu.has_failed:
            return True
    if any(spec_of(op).reads_storage for op in _ops_of(trial.call)) and fails_on_the_cpu_too(trial):
        return True  # Its result rightly depends on the layout.
    kind = "unexpected error" if trial.kind == "cannot compile" else trial.kind
    if kind not in ("unexpected error", "missing error"):
        return False
    on_cpu = _on_the_cpu(trial, trial.variation)
    return on_cpu is not None and on_cpu.kind == kind


def does_not_repeat_on_the_cpu(trial: Trial) -> bool:
    """Tells whether a dimension only seemed independent, as that of `tril` does if it is short."""
    if not trial.program.folding:
        return False
    reference = trial.call.with_program(trial.call.oracle.on_the_cpu(trial.call.program))
    if not trial.call.oracle.is_exact:
        reference = replace(reference, oracle=ReferenceOracle(canonical=_canonical_of(trial.call)))
    on_cpu = _on_the_cpu(trial._replace(call=reference), trial.variation)
    return on_cpu is not None and on_cpu.has_failed


def lacks_a_neighbour(runner: TrialRunner, trial: Trial) -> bool:
    """Tells whether the ops that a variation puts around a call raise around a mere copy too."""
    if not (trial.seen.error and any(choice.adds_neighbours for choice in trial.variation)):
        return False
    results = (part.example() for part in trial.call.expected.on_device)
    tensors = *results, *trial.call.program.values.values()
    # A tensor's dtype and shape decide which neighbours it gets.
    for values in {(each.dtype, each.shape): each for each in tensors}.values():
        program = Program(
            {_INPUT.name: _plain(values)}, (Node(torch.clone, (_INPUT,), {}, RESULT),)
        )
        copy = Call("clone", torch.clone, OpSpec(), program, ReferenceOracle())
        control = runner.try_to_run(copy, for_one_tensor(trial.variation))
        if control and type(control.seen.error) is type(trial.seen.error):
            return True
    return False


def _canonical_of(call: Call) -> Function | None:
    return call.oracle.canonical if isinstance(call.oracle, ReferenceOracle) else None


def _ops_of(call: Call) -> frozenset[str]:
    return call.expected.aten if call.is_valid else frozenset()


def _reference_raises_the_same(trial: Trial) -> bool:
    """Only the very same words count, since a reference may have limits that the op must not."""
    if trial.seen.error is None:
        return False
    reference = trial.call.with_program(trial.call.oracle.on_the_cpu(trial.call.program))
    on_cpu = _on_the_cpu(trial._replace(call=reference), trial.variation)
    return on_cpu is not None and repr(on_cpu.seen.error) == repr(trial.seen.error)


def fails_on_the_cpu_too(trial: Trial) -> bool:
    """Tells whether a layout makes the CPU's result wrong as well. That excuses nothing."""
    if not (trial.call.oracle.is_the_cpu and has_a_layout(trial.variation)):
        return False
    on_cpu = _on_the_cpu(trial, trial.variation)
    return on_cpu is not None and on_cpu.has_failed


def has_a_layout(variation: Variation) -> bool:
    return any(
        choice.is_layout or choice in (AS_GIVEN, DIRTY_AROUND) or choice.subject == "far"
        for choice in variation
    )


class CopyControls:
    """Makes the copies and views of a failed trial again, with no op between them."""

    def __init__(self, runner: TrialRunner, trial: Trial) -> None:
        self._runner, self._trial = runner, trial
        self._surroundings = trial.variation & _SURROUNDINGS

    def first_failure(self) -> Trial | None:
        if "eager" not in self._runner.adapter.features:
            return None  # A graph's copies cannot be told from the graph.
        results = [output.on_device for output in self._trial.seen.outputs]
        if (own := self._trial.call.round_trips(results)) is not None:
            trials = map(self._runner.try_to_run, own)
            return next((trial for trial in trials if trial and trial.has_failed), None)
        # Moving a tensor is what a cast is checked for, so only its views are controlled.
        is_transfer = self._trial.call.spec.is_transfer
        controls = [self._views]
        if self._trial.program.folding:
            controls = [self._long_round_trip]
        elif not is_transfer:
            controls = [self._uploads, self._views, self._downloads]
        elif WIDENED in self._trial.variation:
            controls.append(self._downloads)
        failures = (trial for control in controls for trial in control() if trial)
        return next(failures, None)

    def _long_round_trip(self) -> Iterator[Trial | None]:
        (choice,) = (each for each in self._trial.variation if each.subject == "stretch")
        stretch = Stretch.named(choice.value)
        values = self._trial.call.program.values[stretch.tensor]
        of_the_input = Choice("stretch", str(stretch._replace(tensor=_INPUT.name)))
        yield self._failure(_plain(values), frozenset([of_the_input]))

    def _uploads(self) -> Iterator[Trial | None]:
        for spec in self._trial.program.inputs.values():
            if spec.place is not Place.HOST:
                yield self._failure(_plain(spec.storage), self._where_it_lay(spec))

    def _views(self) -> Iterator[Trial | None]:
        program, variation = self._trial.program, self._trial.variation
        for name, spec in program.inputs.items():
            if spec.view is None or spec.place is Place.HOST:
                continue
            subjects = {name} if name in self._trial.call.program.inputs else {name, "out"}
            traits = {Choice(_INPUT.name, c.value) for c in variation if c.subject in subjects}
            layout = self._where_it_lay(spec) | (traits or {AS_GIVEN})
            start = _plain(spec.values) if traits else spec._replace(place=Place.CARD)
            yield self._wrong_view(start, layout)
            if name in program.written:
                yield self._stray_write(start, layout)

    def _wrong_view(self, spec: TensorSpec, layout: Variation) -> Trial | None:
        read = self._failure(spec, layout)
        if read is None or read.kind == "shape" or read.seen.phase is Phase.VIEW:
            return read
        if self._trial.call.spec.is_transfer:
            return None
        # Read in a second way, since the first may be all that is broken.
        return read if self._failure(spec, layout, Node(Method("clone"), (_INPUT,))) else None

    def _stray_write(self, spec: TensorSpec, layout: Variation) -> Trial | None:
        """Writes in two ways, since a bug in one of those is that op's own."""
        zeros = Node(
            Method("to"), (torch.zeros(spec.values.shape, dtype=spec.values.dtype), Place.CARD)
        )
        for write in Node(Method("copy_"), (_INPUT, zeros)), Node(Method("fill_"), (_INPUT, 0)):
            failed = self._failure(spec, layout, write)
            if failed is None or failed.kind != "write out of bounds":
                return None
        return failed

    def _downloads(self) -> Iterator[Trial | None]:
        expected = self._trial.judgement.expected
        if not isinstance(expected, Expected):
            return
        reading = self._surroundings | (self._trial.variation & {WIDENED})
        for part in expected.on_device:
            yield self._failure(_plain(part.example()), reading)
        for output in self._trial.seen.outputs:
            if (view := self._decoys_laid_out_as(output)) is not None:
                failed = self._failure(_plain(view), self._surroundings | {AS_GIVEN})
                yield failed if failed and failed.seen.phase is not Phase.VIEW else None

    def _decoys_laid_out_as(self, output: Output) -> torch.Tensor | None:
        """Gives None for a contiguous result, whose download has been controlled already."""
        with self._runner.executor.on_device():
            tensor = output.on_device
            view = View.of(tensor)
            if self._trial.program.large_bytes:  # The controls of its views have been as far.
                return None
            if not tensor.numel() or (tensor.is_contiguous() and not view.offset):
                return None
        return decoys(view.span, output.dtype).as_strided(*view)

    def _where_it_lay(self, spec: TensorSpec) -> Variation:
        return (
            frozenset([_ON_THE_SECOND_CARD])
            if spec.place is Place.OTHER_CARD
            else self._surroundings
        )

    def _failure(
        self, spec: TensorSpec, variation: Variation, node: Node | None = None
    ) -> Trial | None:
        """Gives the trial of `node`, or of a plain round trip, on this input, if it fails."""
        card = self._runner.adapter.card(self._runner.adapter.index)
        widening = f".to({self._trial.program.read_as})" if WIDENED in variation else ""
        summary = f"input.to({card!r}){widening}.cpu()"
        node = node or Node(helpers.unchanged, (_INPUT,), summary=summary)
        program = Program({_INPUT.name: spec}, (replace(node, name=RESULT),))
        call = Call("to", node.function, OpSpec(), program, ReferenceOracle())
        trial = self._runner.try_to_run(call, variation)
        if trial is None or not trial.has_failed or is_no_valid_call(trial):
            return None
        return trial
