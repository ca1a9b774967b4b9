"""Judges the calls that a script makes on the device, each on the inputs that it really had."""

import math
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from conformance.audit.black_box import BlackBox, Described, Stage, encoded
from conformance.audit.live_call import LiveCall, Schedule, Seen, is_due_now, on_the_cpu, unjudged
from conformance.audit.location import Locator
from conformance.audit.progress import Progress, Tally
from conformance.cases.checker import Checker
from conformance.devices import Adapter
from conformance.devices.torch_private import Op, name_of, python_overrides, tensors_in
from conformance.engine.executors import Executor, Observation
from conformance.engine.trial import CheckResult, Errored, Explanation, Failed, Trial, TrialRunner
from conformance.errors import Unjudgeable, in_brief, without_numbers
from conformance.formats.results import Where
from conformance.formats.workload import HOST, RecordedCall, Tensor
from conformance.ops.table import writable_names
from conformance.oracles.call import Call
from conformance.oracles.expected import Difference
from conformance.oracles.kernel.conventions import is_a_collective, why_not_judged
from conformance.sources.recorded import Origin, OwnCall, made_up_call, try_to_make_up
from conformance.sources.recorded.description import call_in_words, describe, signature_of, view_of
from conformance.variations.variation import PLAIN

_MOST_SIGNATURES = 20_000  # The one that was used longest ago is forgotten, and starts afresh.
_MOST_LAYOUTS_GUARDED = 8  # For each op and dtype. A cache that grows has new strides at each step.


@dataclass
class _Signature:
    """Stands for the calls of one op, from one line, with one set of shapes and options."""

    tally: Tally
    checker: Checker
    described: Described  # For the black box.
    why_not_judged: Unjudgeable | None
    schedule: Schedule = field(default_factory=Schedule)
    has_raised: bool = False


class _Current(NamedTuple):
    """Holds a call, with its place in the script."""

    live: LiveCall
    signature: _Signature
    where: Where


class Auditor:
    """Decides which calls to judge, and keeps the results of each op and dtype as one case."""

    def __init__(
        self,
        adapter: Adapter,
        progress: Progress,
        box: BlackBox,
        *,
        every_call: bool,
        seed: int,
    ) -> None:
        self._adapter, self._progress, self._box = adapter, progress, box
        self._every_call, self._seed = every_call, seed
        self._runner = TrialRunner(Executor(adapter), self._before_each_trial)
        self._being_judged: _Current | None = None
        self.locator = Locator()
        self._signatures: OrderedDict[Hashable, _Signature] = OrderedDict()
        self._cases: dict[str, tuple[Tally, Checker]] = {}
        self._schedules: dict[Op, Schedule] = defaultdict(Schedule)
        self._guarded: dict[str, set[Hashable]] = defaultdict(set)  # Layouts, by case.
        self._lock = threading.RLock()
        self._calls = 0

    def on_call(self, op: Op, arguments: dict[str, Any], make_the_call: Callable[[], Any]) -> Any:
        """Whatever happens to the audit, the script gets what the call returns or raises."""
        with self._lock:
            call = self._begin(op, arguments)
        try:
            result = call.live.run(make_the_call)
        except Exception as error:
            is_left_out = call.signature.has_raised and not call.live.is_due
            call.signature.has_raised = True
            self._end(call, partial(call.live.after_an_error, error, is_left_out=is_left_out))
            raise
        self._end(call, partial(call.live.after_a_result, result))
        return result

    def _begin(self, op: Op, arguments: dict[str, Any]) -> _Current:
        self._calls += 1
        where = self.locator.locate()
        where.call = self._calls
        with python_overrides(enabled=False):
            signature = self._signature(op, arguments, where.source)
        signature.tally.note_call(where.module)
        is_due = self._every_call or is_due_now(signature.schedule, self._schedules[op])
        live = LiveCall(op, arguments, self._adapter, is_due, signature.why_not_judged)
        call = _Current(live, signature, where)
        self._note(call, "waiting" if is_a_collective(op) else "device")
        live.keep_inputs()
        return call

    def _end(self, call: _Current, look: Callable[[], Seen | CheckResult]) -> None:
        tally, checker = call.signature.tally, call.signature.checker
        with self._lock:
            outer, self._being_judged = self._being_judged, call
            try:
                seen = look()
                if isinstance(seen, tuple):
                    self._judge(call, *seen)
                else:
                    checker.record(seen)
            except Unjudgeable as reason:
                checker.record(unjudged(reason))
            except Exception as error:
                words = without_numbers(in_brief(error))
                checker.record(Errored(f"in the audit of {call.live.op}: {words}"))
            self._being_judged = outer
            self._note(call, "script")
            self._progress.note_pending(tally, checker.refusals.in_doubt)

    def _judge(self, current: _Current, live: Call, seen: Observation) -> None:
        self._note(current, "judging")
        checker, tally = current.signature.checker, current.signature.tally
        tensors = tensors_in(list(current.live.arguments.values()))
        origin = Origin(self._adapter, self._seed, current.where, tally.inputs_file)
        with on_the_cpu():
            recorded = self._describe(current.live.op, current.live.arguments)
            if _is_a_download(recorded) and not seen.error:
                # Its input was read by the very same copy, so only made-up values can judge it.
                checker.check(made_up_call(recorded, origin))
                return
            call = OwnCall.of(live, recorded, origin)
            if seen.error:  # The CPU may reject the call for its strides or its aliasing alone.
                call = call.as_on_the_device(tensors)
            trial = self._runner.judged(call, PLAIN, call.program, seen)
            if (difference := trial.difference) and not seen.error:
                call = call.as_on_the_device(tensors)
                trial = trial._replace(call=call, program=call.program)
                if not tally.has_failed:  # Looking into it may crash the process.
                    self._progress.note_pending(tally, [_unexplained(call, difference)])
            elif not seen.error:
                trial = self._stray_write(call, self._guarded[tally.id]) or trial
            checker.conclude(trial)

    def _stray_write(self, call: OwnCall, guarded: set[Hashable]) -> Trial | None:
        """Makes a call that writes to a view again, in memory that no other thread can write to."""
        written = [call.recorded.arguments.get(name) for name in writable_names(call.function)]
        views = [each for each in written if isinstance(each, Tensor) and _has_neighbours(each)]
        key = call.recorded.op, *(view.strides for view in views)
        if not views or key in guarded or len(guarded) >= _MOST_LAYOUTS_GUARDED:
            return None
        adapter = self._adapter
        if call.expected.draws and not (adapter.type == "cpu" or "rng_state" in adapter.features):
            return None  # The script's next random numbers would change.
        guarded.add(key)
        cards = [adapter.index] if call.expected.draws and adapter.type != "cpu" else []
        with torch.random.fork_rng(cards, enabled=call.expected.draws, device_type=adapter.type):
            trial = self._runner.try_to_run(try_to_make_up(call.recorded, call.origin))
        return trial if trial and trial.kind == "write out of bounds" else None

    def _record(self, tally: Tally, result: CheckResult) -> None:
        assert self._being_judged
        self._progress.note(tally, result, self._being_judged.where)

    def _signature(self, op: Op, arguments: dict[str, Any], source: str) -> _Signature:
        key = op, source, tuple(arguments), signature_of(list(arguments.values()))
        if key not in self._signatures:
            self._signatures[key] = self._new_signature(op, arguments)
            if len(self._signatures) > _MOST_SIGNATURES:
                self._signatures.popitem(last=False)
        self._signatures.move_to_end(key)
        return self._signatures[key]

    def _new_signature(self, op: Op, arguments: dict[str, Any]) -> _Signature:
        reason = why_not_judged(op)
        try:
            recorded = self._describe(op, arguments)
        except Unjudgeable as error:
            recorded, reason = self._describe(op, {}), reason or error
        name = recorded.name if op.namespace == "aten" else f"{op.namespace}::{name_of(op)}"
        case = self._progress.case_of(name, dtype=recorded.dtype)
        if case.id not in self._cases:
            tally = self._progress.track(case)
            self._cases[case.id] = (
                tally,
                Checker(self._runner, case.id, partial(self._record, tally)),
            )
        return _Signature(*self._cases[case.id], encoded(case, call_in_words(recorded)), reason)

    def _describe(self, op: Op, arguments: dict[str, Any]) -> RecordedCall:
        return describe(op, arguments, has_a_host=self._adapter.type != "cpu")

    def _note(self, call: _Current, stage: Stage) -> None:
        self._box.write(stage, call.signature.described, call.where)

    def _before_each_trial(self, *_: object) -> None:
        assert self._being_judged
        self._note(self._being_judged, "repeating")


def _is_a_download(call: RecordedCall) -> bool:
    target = call.arguments.get("self")
    writes_to_host = call.name == "copy" and isinstance(target, Tensor) and target.place == "host"
    return writes_to_host or (call.name == "_to_copy" and call.arguments.get("device") == HOST)


def _has_neighbours(view: Tensor) -> bool:
    return view.place == "card" and view_of(view).span > math.prod(view.shape) > 0


def _unexplained(call: OwnCall, difference: Difference) -> Failed:
    failure = call.describe()
    failure.kind, failure.detail = difference.kind, difference.detail
    explanation = Explanation(failure=failure, script="")
    return Failed(kinds=frozenset([difference.kind]), explanation=explanation)
