"""Turns the recorded calls of one case into results, and decides who is to blame."""

import math
from collections.abc import Hashable
from dataclasses import replace

import torch
from msgspec import structs

from conformance.devices import torch_private
from conformance.engine.check_results import (
    CheckResult,
    Errored,
    Failed,
    NotChecked,
    Notes,
    Refused,
)
from conformance.ops.table import writable_names
from conformance.oracles.expected import Unjudgeable
from conformance.recorded.attempts import Attempt, AttemptRunner
from conformance.recorded.conventions import is_random, unchecked
from conformance.recorded.description import op_of, span_of
from conformance.recorded.explanation import Explainer
from conformance.recorded.making import made_up
from conformance.recorded.validation import why_invalid
from conformance.recorded.wording import brief
from conformance.recorded.wrong import Wrong
from conformance.results import Kind, Where
from conformance.workload import HOST, RecordedCall, Tensor

_MOST_COPIES_TRIED = 8  # An op on lists has hundreds of tensors.
_MOST_LAYOUTS_GUARDED = 8  # For each op and dtype. A cache that grows has new strides at each step.


class RecordedChecker:
    def __init__(self, runner: AttemptRunner, explainer: Explainer) -> None:
        self._runner, self._explainer = runner, explainer
        self._explained: set[Kind] = set()
        self._has_explained_a_refusal = False
        self._guarded: set[Hashable] = set()

    def check(self, call: RecordedCall, where: Where | None = None) -> CheckResult:
        """Makes the call on the device, with made-up values."""
        if torch_private.overload_named(call.op) is None:
            return unchecked(Unjudgeable(f"torch {torch.__version__} has no such op"))
        if reason := why_invalid(call):
            return Errored(f"PyTorch rejects the recorded call {brief(call)}: {reason}")
        try:
            attempt = self._runner.run(call, made_up(call, self._explainer.seed))
        except Unjudgeable as error:
            return unchecked(error)
        return self.result_of(call, attempt, where)

    def stray_write(self, call: RecordedCall, where: Where | None) -> CheckResult | None:
        """Makes a call that writes to a view again, in memory that no other thread can write to."""
        op = op_of(call)
        written = [call.arguments.get(name) for name in writable_names(op)]
        views = [each for each in written if isinstance(each, Tensor) and _has_neighbours(each)]
        key = call.op, *(view.strides for view in views)
        if not views or key in self._guarded or len(self._guarded) >= _MOST_LAYOUTS_GUARDED:
            return None
        if is_random(op, call.arguments):  # The script's next numbers would change.
            return None
        self._guarded.add(key)
        attempt = self._runner.try_to_run(call, self._explainer.seed)
        if attempt and getattr(attempt.verdict, "kind", "") == "write out of bounds":
            return self.result_of(call, attempt, where)
        return None

    def result_of(self, call: RecordedCall, attempt: Attempt, where: Where | None) -> CheckResult:
        verdict = attempt.verdict
        if isinstance(verdict, NotChecked):
            return verdict
        if isinstance(verdict, Refused):
            if verdict.excuse or self._has_explained_a_refusal:
                return verdict
            self._has_explained_a_refusal = True
            return replace(verdict, explanation=self._explainer.of_refusal(call, attempt, where))
        notes = Notes(aten_ops={call.name: attempt.execution})
        if not isinstance(verdict, Wrong):
            self._explainer.has_seen_a_pass = True
            return replace(verdict, notes=replace(verdict.notes or notes, aten_ops=notes.aten_ops))
        variation, kind = "plain", verdict.kind
        if copy := self._broken_copy([*attempt.snapshot.result_layouts, *call.tensors]):
            (call, attempt), variation, kind, notes = copy, "copy=transfer", "broken copy", Notes()
        explanation = None
        if kind not in self._explained:
            self._explained.add(kind)
            explanation = self._explainer.explain(call, attempt, kind, where)
        kinds = frozenset([kind])
        return Failed(variation=variation, kinds=kinds, explanation=explanation, notes=notes)

    def _broken_copy(self, tensors: list[Tensor]) -> tuple[RecordedCall, Attempt] | None:
        """A tensor like one of these that does not go to the device and come back intact."""
        on_the_card = (each for each in tensors if each.place == "card")
        layouts = dict.fromkeys(structs.replace(t, range=None, fill=None) for t in on_the_card)
        for tensor in list(layouts)[:_MOST_COPIES_TRIED]:
            call = RecordedCall("_to_copy.default", {"self": tensor, "device": HOST})
            attempt = self._runner.try_to_run(call, self._explainer.seed)
            if attempt and isinstance(attempt.verdict, Wrong):
                return call, attempt
        return None


def _has_neighbours(view: Tensor) -> bool:
    return view.place == "card" and span_of(view) > math.prod(view.shape) > 0
