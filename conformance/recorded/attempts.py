"""An attempt: one run of a recorded call on the device, with its verdict."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from conformance.devices import CannotCompile, Watch, torch_private
from conformance.engine.check_results import Extent, NotChecked, Refused
from conformance.engine.executors import Executor, Observation
from conformance.engine.refusals import refusal, says_an_op_is_missing
from conformance.engine.triage import out_of_memory
from conformance.engine.trial import NOTHING_COMPILED, POISONED
from conformance.errors import in_brief, in_full
from conformance.oracles.expected import Gap, Unjudgeable
from conformance.program import helpers
from conformance.program.data import Node, Place, Scope, evaluate, run_nodes
from conformance.recorded.conventions import unchecked, why_not_judged
from conformance.recorded.description import op_of
from conformance.recorded.judging import Verdict, judge_snapshot
from conformance.recorded.making import MadeCall, made_up
from conformance.recorded.screening import on_the_cpu
from conformance.recorded.snapshot import Snapshot, download, take_snapshot
from conformance.recorded.validation import bytes_of, why_invalid
from conformance.recorded.wrong import Located, Wrong
from conformance.results import Execution
from conformance.workload import CARD, HOST, RecordedCall


@dataclass(frozen=True)
class Attempt:
    snapshot: Snapshot
    verdict: Verdict | Refused
    execution: Execution = "unknown"
    made: MadeCall | None = None  # None for the call that an audited script made itself.

    def fails_like(self, other: "Attempt") -> bool:
        ours, theirs = self.verdict, other.verdict
        if not (isinstance(ours, Wrong) and isinstance(theirs, Wrong)):
            return False
        return ours.kind == theirs.kind and type(self.snapshot.error) is type(other.snapshot.error)


class AttemptRunner:
    """Makes attempts on one device, for as long as that works."""

    def __init__(
        self, executor: Executor, before_each: Callable[[RecordedCall, MadeCall], None]
    ) -> None:
        self.executor, self._adapter = executor, executor.adapter
        self._before_each = before_each
        self.is_poisoned = False

    def try_to_run(self, call: RecordedCall, seed: int) -> Attempt | None:
        """With made-up values. None if the call is not valid, or cannot be judged."""
        try:
            return None if why_invalid(call) else self.run(call, made_up(call, seed))
        except Unjudgeable:
            return None

    def run(self, call: RecordedCall, made: MadeCall) -> Attempt:
        """Raises `Unjudgeable` if the call works, and nothing more can be said of it."""
        if self.is_poisoned:
            raise Unjudgeable(POISONED)
        self._before_each(call, made)
        op, program, adapter = op_of(call), made.program, self._adapter
        on_device = self.executor.new_scope(program)
        on_host: Scope = {**program.values, **dict.fromkeys(Place, "cpu")}
        saved = [node.name for node in program.nodes[1:-1]]  # By the forward op, if there is one.
        with self.executor.on_device():
            try:
                self.executor.upload(program, on_device, Observation())
                run_nodes(program.nodes[:-1], on_device)
                on_host |= {name: download(on_device[name]) for name in saved}
                before, arguments = (evaluate(made.arguments, s) for s in (on_host, on_device))
                with self.executor.watch(call.op) or nullcontext(Watch()) as watch:
                    result = self.executor.call(op, *torch_private.by_position(op, arguments))
                snapshot = take_snapshot(op, before, arguments, result, adapter)
                stray = self.executor.stray_writes(program, on_device)
            except Unjudgeable:
                raise
            except Exception as error:
                self.is_poisoned = not adapter.is_healthy()
                if not on_host.keys() >= set(saved):
                    raise Unjudgeable(f"its forward op raised {type(error).__name__}") from None
                before = evaluate(made.arguments, on_host)
                snapshot = Snapshot(op, before, before, [], error=error)
        if snapshot.error:
            return Attempt(snapshot, self.judge(call, snapshot), made=made)
        if reason := why_not_judged(op):
            raise reason
        if watch.is_idle:
            raise Unjudgeable(NOTHING_COMPILED, Gap.HARMLESS)
        if stray:
            wrong = Wrong("write out of bounds", stray[0].detail, stray[0].assertion)
            return Attempt(snapshot, wrong, watch.execution, made)
        return Attempt(snapshot, self.judge(call, snapshot), watch.execution, made)

    def judge(self, call: RecordedCall, snapshot: Snapshot) -> Verdict | Refused:
        if snapshot.error:
            return self._of_an_error(call, snapshot, snapshot.error)
        has_an_operand_on_the_card = any(tensor.place == "card" for tensor in call.tensors)
        device = call.arguments.get("device") or (CARD if has_an_operand_on_the_card else HOST)
        if device == CARD and [each.place for each in snapshot.result_layouts[:1]] == ["host"]:
            assertion = Node(helpers.assert_on, (Located(0), Place.CARD))
            return Wrong("placement", "the result is on the CPU", assertion)
        return judge_snapshot(snapshot, self._adapter)

    def _of_an_error(
        self, call: RecordedCall, snapshot: Snapshot, error: Exception
    ) -> Verdict | Refused:
        if helpers.is_out_of_memory(error):
            return out_of_memory(bytes_of(call))
        try:
            with torch.random.fork_rng([]):
                on_the_cpu(snapshot, in_float64=False)
        except Exception as on_cpu:
            if not (says_an_op_is_missing(on_cpu) or "not implemented for" in str(on_cpu)):
                reason = "the call raised, and PyTorch's CPU rejects it too"
                return NotChecked(reason, Extent.CALL, Gap.HARMLESS)
            return unchecked(Unjudgeable("the call raised, and PyTorch's CPU has no such kernel"))
        dtypes = {tensor.dtype for tensor in call.tensors} or {call.dtype}
        reason = f"{call.name} is refused for {call.dtype} ({snapshot.error_text(in_brief)})"
        refused = refusal(self._adapter, call.name, dtypes, reason)
        if refused.excuse or says_an_op_is_missing(error) or "not implemented for" in str(error):
            return refused
        if isinstance(error, CannotCompile):
            return Wrong("cannot compile", str(error))
        return Wrong("unexpected error", snapshot.error_text(in_full))
