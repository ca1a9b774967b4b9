"""Judges the calls that a script makes on the device, each on the inputs that it really had."""

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any, NamedTuple

from conformance.audit import sampling
from conformance.audit.black_box import BlackBox, Described, Stage, encoded
from conformance.audit.live_call import LiveCall, on_the_cpu
from conformance.audit.location import Locator
from conformance.audit.progress import Progress
from conformance.audit.sampling import Schedule
from conformance.audit.tally import Tally
from conformance.devices import Adapter
from conformance.devices.torch_private import Op, python_overrides
from conformance.engine.check_results import (
    CheckResult,
    Errored,
    Explanation,
    Failed,
    NotChecked,
)
from conformance.engine.executors import Executor
from conformance.errors import in_brief, without_numbers
from conformance.oracles.expected import Gap, Unjudgeable
from conformance.recorded.attempts import Attempt, AttemptRunner
from conformance.recorded.checker import RecordedChecker
from conformance.recorded.conventions import is_a_collective, unchecked, why_not_judged
from conformance.recorded.description import describe, signature_of, with_ranges
from conformance.recorded.explanation import Explainer
from conformance.recorded.snapshot import Snapshot
from conformance.recorded.wording import failure_of
from conformance.recorded.wrong import Wrong
from conformance.results import Case, Where
from conformance.workload import HOST, RecordedCall, Tensor

_MOST_SIGNATURES = 20_000  # The one that was used longest ago is forgotten, and starts afresh.


@dataclass
class _Signature:
    """What is kept for the calls of one op, from one line, with one set of shapes and options."""

    tally: Tally
    checker: RecordedChecker
    described: Described  # For the black box.
    why_not_judged: Unjudgeable | None
    schedule: Schedule = field(default_factory=Schedule)


class _Current(NamedTuple):
    """A call, with its place in the script."""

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
        rank: int | None,
    ) -> None:
        self._adapter, self._progress, self._box = adapter, progress, box
        self._every_call, self._seed, self._rank = every_call, seed, rank
        self._runner = AttemptRunner(Executor(adapter), self._before_each_attempt)
        self._being_judged: _Current | None = None
        self.locator = Locator()
        self._signatures: OrderedDict[Hashable, _Signature] = OrderedDict()
        self._cases: dict[str, tuple[Tally, RecordedChecker]] = {}
        self._schedules: dict[Op, Schedule] = defaultdict(Schedule)
        self._lock = threading.RLock()
        self._calls = 0

    def on_call(self, op: Op, arguments: dict[str, Any], make_the_call: Callable[[], Any]) -> Any:
        """Whatever happens to the audit, the script gets what the call returns or raises."""
        with self._lock:
            call = self._begin(op, arguments)
        try:
            result = call.live.run(make_the_call)
        except Exception as error:
            self._end(call, partial(call.live.after_an_error, error))
            raise
        self._end(call, partial(call.live.after_a_result, result))
        return result

    def noting(self, compile: Callable[..., Any]) -> Callable[..., Any]:
        """`torch.compile`, such that the results say if the script has used it."""
        tally = Tally(self._case_of("torch.compile"))

        @wraps(compile)
        def noted(*args: Any, **kwargs: Any) -> Any:
            if not tally.calls:
                self._progress.track(tally)
            tally.note_call("")
            tally.add(
                NotChecked(
                    "compiled code runs eagerly in an audit, so no compiler is judged",
                    gap=Gap.INCONCLUSIVE,
                )
            )
            return compile(*args, **kwargs)

        return noted

    def _begin(self, op: Op, arguments: dict[str, Any]) -> _Current:
        self._calls += 1
        where = self.locator.locate()
        where.call = self._calls
        with python_overrides(enabled=False):
            signature = self._signature(op, arguments, where.source)
        signature.tally.note_call(where.module)
        is_due = self._every_call or sampling.is_due(signature.schedule, self._schedules[op])
        live = LiveCall(op, arguments, self._adapter, is_due, signature.why_not_judged)
        call = _Current(live, signature, where)
        self._note(call, "waiting" if is_a_collective(op) else "device")
        live.keep_inputs()
        return call

    def _end(self, call: _Current, look: Callable[[], Snapshot | CheckResult]) -> None:
        with self._lock:
            try:
                seen = look()
                result = self._judged(call, seen) if isinstance(seen, Snapshot) else seen
            except Unjudgeable as reason:
                result = unchecked(reason)
            except Exception as error:
                result = Errored(
                    f"in the audit of {call.live.op}: {without_numbers(in_brief(error))}"
                )
            tally = call.signature.tally
            tally.unexplained = self._being_judged = None
            tally.add(result)
            self._note(call, "script")
            self._progress.note(tally, result, call.where)

    def _judged(self, call: _Current, snapshot: Snapshot) -> CheckResult:
        self._being_judged = call
        self._note(call, "judging")
        checker, tally = call.signature.checker, call.signature.tally
        with on_the_cpu():
            recorded = self._describe(call.live.op, call.live.arguments)
            if _is_a_download(recorded) and not snapshot.error:
                # Its input was read by the very same copy, so only made-up values can judge it.
                return checker.check(recorded, call.where)
            attempt = Attempt(snapshot, self._runner.judge(recorded, snapshot), call.live.execution)
            if isinstance(attempt.verdict, Wrong):
                recorded = with_ranges(recorded, snapshot.operands)
                if not tally.has_failed:
                    tally.unexplained = _unexplained(recorded, attempt.verdict, call.where)
                    self._progress.save()
            elif not snapshot.error and (failed := checker.stray_write(recorded, call.where)):
                return failed
            return checker.result_of(recorded, attempt, call.where)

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
        name = recorded.name if op.namespace == "aten" else ".".join(str(op).split(".")[:2])
        case = self._case_of(name, dtype=recorded.dtype)
        if case.id not in self._cases:
            inputs_file = self._progress.inputs_file(case.id)
            explainer = Explainer(self._runner, case.id, self._seed, inputs_file=inputs_file)
            checker = RecordedChecker(self._runner, explainer)
            self._cases[case.id] = self._progress.track(Tally(case)), checker
        return _Signature(*self._cases[case.id], encoded(case, failure_of(recorded)), reason)

    def _case_of(self, name: str, **params: str) -> Case:
        if self._rank is not None:
            params["rank"] = str(self._rank)
        listed = ",".join(f"{key}={value}" for key, value in params.items())
        case_id = f"audit/{name}[{listed}]".removesuffix("[]")
        return Case(id=case_id, suite="audit", op=name, status="skipped", params=params)

    def _describe(self, op: Op, arguments: dict[str, Any]) -> RecordedCall:
        return describe(op, arguments, has_a_host=self._adapter.type != "cpu")

    def _note(self, call: _Current, stage: Stage) -> None:
        self._box.write(stage, call.signature.described, call.where)

    def _before_each_attempt(self, *_: object) -> None:
        assert self._being_judged
        self._note(self._being_judged, "repeating")


def _is_a_download(call: RecordedCall) -> bool:
    target = call.arguments.get("self")
    writes_to_host = call.name == "copy" and isinstance(target, Tensor) and target.place == "host"
    return writes_to_host or (call.name == "_to_copy" and call.arguments.get("device") == HOST)


def _unexplained(call: RecordedCall, wrong: Wrong, where: Where) -> Failed:
    failure = failure_of(call, where)
    failure.kind, failure.detail = wrong.kind, wrong.detail or "values are out of bounds"
    return Failed(
        kinds=frozenset([wrong.kind]), explanation=Explanation(failure=failure, script="")
    )
