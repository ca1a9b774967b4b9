"""Judges the ops that a script calls on the device, each on the inputs that it really had."""

import math
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch

from conformance.audit.black_box import Described
from conformance.audit.ledger import CAPTURED, Entry, Ledger, harness_error
from conformance.audit.live_call import (
    LEFT_OUT,
    LiveCall,
    Seen,
    has_no_values,
    makes_nan_or_infinity,
    on_the_cpu,
    unjudged,
)
from conformance.audit.progress import Tally
from conformance.audit.sampling import LARGEST_KEPT, Line, Schedule, is_a_product, rough_sizes
from conformance.devices.following_private import without_torch_functions
from conformance.devices.torch_private import Op, full_name_of, share_memory, tensors_in
from conformance.engine.executors import Observation
from conformance.engine.live import without_memory
from conformance.engine.trial import CheckResult, Explanation, Failed, Trial
from conformance.errors import Unjudgeable
from conformance.formats.results import Where
from conformance.formats.workload import HOST, RecordedCall, Tensor
from conformance.ops.table import writable_names
from conformance.oracles.call import Call
from conformance.oracles.expected import Difference
from conformance.oracles.kernel.conventions import why_not_judged
from conformance.program.helpers import is_out_of_memory
from conformance.sources.recorded import Origin, OwnCall, made_up_call, try_to_make_up
from conformance.sources.recorded.description import call_in_words, describe, signature_of, view_of
from conformance.sources.recorded.quantized import can_be_exact
from conformance.variations.variation import PLAIN

_MOST_SIGNATURES = 20_000  # The one that was used longest ago is forgotten, and starts afresh.
_MOST_LAYOUTS_GUARDED = 8  # For each op and dtype. A cache that grows has new strides at each step.

_Value = TypeVar("_Value")


@dataclass
class _Signature:
    """Stands for the calls of one op, from one line, with one set of shapes and options."""

    tally: Tally
    described: Described
    recorded: RecordedCall
    line: Line
    why_not_judged: Unjudgeable | None
    size: int | None  # The bytes of its operands. None if it computes nothing that is judged.
    schedule: Schedule = field(default_factory=Schedule)
    has_raised: bool = False


@dataclass(eq=False)
class _Current:
    """Holds a call that is under way."""

    live: LiveCall
    signature: _Signature
    entry: Entry
    is_kept: bool  # It is read now, and judged only if it turns out to be the last.
    may_have_raced: bool = False


class Auditor:
    """Decides which calls to judge, and hands them to the engine."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._signatures: OrderedDict[Hashable, _Signature] = OrderedDict()
        self._lines: OrderedDict[Hashable, Line] = OrderedDict()
        self._schedules: dict[Op, Schedule] = defaultdict(Schedule)
        self._made_exact: OrderedDict[Hashable, bool] = OrderedDict()
        self._guarded: dict[str, set[Hashable]] = defaultdict(set)  # Layouts, by case.
        self._running: dict[_Current, int] = {}  # With the thread of each.

    def on_call(self, op: Op, arguments: dict[str, Any], make_the_call: Callable[[], Any]) -> Any:
        """Whatever happens to the audit, the script gets what the call returns or raises."""
        ledger = self._ledger
        call: _Current | CheckResult
        with ledger.lock, without_torch_functions():
            where = ledger.locate()
            signature = self._signature(op, arguments, where)
            entry = Entry(signature.tally, signature.described, where)
            try:
                call = (
                    CAPTURED
                    if ledger.is_capturing()
                    else self._begin(op, arguments, signature, entry)
                )
            except Exception as error:  # As when the script has hidden every card from itself.
                call = harness_error(entry, error)
        ledger.begin(entry, "device")
        try:
            if isinstance(call, _Current):
                return self._run(call, make_the_call)
            result = make_the_call()
            ledger.record(entry, call)
            return result
        finally:
            if isinstance(call, _Current):
                del self._running[call]
            ledger.end()

    def _begin(
        self, op: Op, arguments: dict[str, Any], signature: _Signature, entry: Entry
    ) -> _Current:
        ledger, line, size = self._ledger, signature.line, signature.size
        is_needed = line.is_a_new_layer(op, arguments, entry.where) or ledger.job.every_call
        is_due = signature.schedule.is_due_now(self._schedules[op], is_needed=is_needed)
        is_kept = False
        # One layer stands for all at the end, or each call of each step would have to be copied.
        is_of_the_first_layer = entry.where.module == line.first_module
        if size is not None and is_of_the_first_layer and not _is_a_download(signature.recorded):
            # Only a product has kernels for its sizes, so one large call of another op will do.
            key = line if size <= LARGEST_KEPT or is_a_product(op) else (op, entry.tally.id)
            ledger.forget(key)
            is_kept = not is_due and size <= LARGEST_KEPT and ledger.has_room_for(size)
            if not (is_due or is_kept):
                ledger.keep(key, entry, partial(self._judge_one_like, entry, signature.recorded))
        live = LiveCall(op, arguments, ledger.adapter, is_due or is_kept, signature.why_not_judged)
        call, thread = _Current(live, signature, entry, is_kept), threading.get_ident()
        for other, its_thread in list(self._running.items()):
            if its_thread != thread and (
                _writes_to(live, other.live) or _writes_to(other.live, live)
            ):
                call.may_have_raced = other.may_have_raced = True
        self._running[call] = thread
        return call

    def _run(self, call: _Current, make_the_call: Callable[[], Any]) -> Any:
        if call.live.needs_its_inputs_read:
            with self._ledger.hidden():
                call.live.keep_inputs()
        try:
            result = call.live.run(make_the_call)
        except Exception as error:
            is_left_out = call.signature.has_raised and not call.live.is_due
            call.signature.has_raised = True
            self._end(call, partial(call.live.after_an_error, error, is_left_out=is_left_out))
            raise
        if call.live.is_due or call.signature.size is not None or call.live.why_not_judged:
            self._end(call, partial(call.live.after_a_result, result))
        else:  # Half of all calls are such views, which compute nothing that could be a NaN.
            self._ledger.record(call.entry, LEFT_OUT)
        return result

    def _end(self, current: _Current, look: Callable[[], Seen | CheckResult]) -> None:
        ledger, entry, live = self._ledger, current.entry, current.live
        with ledger.hidden():
            try:
                found = look()
                if not isinstance(found, tuple):
                    ledger.record(entry, found)
                    return
                call, seen = found
                with on_the_cpu():
                    tensors = tensors_in(list(live.arguments.values()))
                    may_have_raced = current.may_have_raced or any(map(_is_shared, tensors))
                    recorded = self._describe(live.op, live.arguments)
                    is_kept = current.is_kept and _can_wait(live, seen)
                    if is_kept:
                        tensors, seen = without_memory(live.arguments, seen, ledger.adapter)
            except Unjudgeable as reason:
                ledger.record(entry, unjudged(reason))
                return
            except Exception as error:
                ledger.record(entry, harness_error(entry, error))
                return
        judge = partial(self._judge, entry, call, seen, recorded, tensors, may_have_raced)
        if is_kept:
            ledger.record(entry, LEFT_OUT)
            size = call.program.nbytes + sum(output.on_host.nbytes for output in seen.outputs)
            ledger.keep(current.signature.line, entry, partial(judge, is_the_last=True), size)
        else:
            judge()

    def _judge(
        self,
        entry: Entry,
        live: Call,
        seen: Observation,
        recorded: RecordedCall,
        tensors: list[torch.Tensor],
        may_have_raced: bool,
        *,
        is_the_last: bool = False,
    ) -> None:
        runner, tally = self._ledger.runner, entry.tally
        with self._ledger.judging(entry) as checker:
            if is_the_last:
                tally.take_one_back()
            if _is_a_download(recorded) and not seen.error:
                # Its input was read by the very same copy, so only made-up values can judge it.
                checker.check(made_up_call(recorded, self._origin(entry)))
                return
            call = OwnCall.of(live, recorded, self._origin(entry))
            if seen.error:  # The CPU may reject the call for its strides or its aliasing alone.
                call = call.as_on_the_device(tensors)
            trial = runner.judged(call, PLAIN, call.program, seen)
            if trial.has_failed and not seen.error:
                call = call.as_on_the_device(tensors)
                trial = trial._replace(call=call, program=call.program)
                if may_have_raced:  # What was read need not be what the kernel had.
                    trial = runner.run(call, PLAIN)
                if trial.difference and not tally.has_failed:  # Looking into it may crash.
                    self._ledger.progress.note_pending(
                        tally, [_unexplained(call, trial.difference)]
                    )
            elif not seen.error:
                trial = (
                    self._stray_write(call, self._guarded[tally.id])
                    or self._wrong_sums(call)
                    or trial
                )
            checker.conclude(trial)

    def _judge_one_like(self, entry: Entry, recorded: RecordedCall) -> None:
        """Makes a last call that was too large to keep again, with made-up values."""
        with self._ledger.judging(entry) as checker:
            call = try_to_make_up(recorded, self._origin(entry))
            # A draw would change the random numbers of whatever comes after a block.
            trial = self._ledger.runner.try_to_run(None if call and call.expected.draws else call)
            if trial and not (trial.seen.error and is_out_of_memory(trial.seen.error)):
                entry.tally.take_one_back()
                checker.conclude(trial)

    def _stray_write(self, call: OwnCall, guarded: set[Hashable]) -> Trial | None:
        """Makes a call that writes to a view again, in memory that no other thread can write to."""
        written = [call.recorded.arguments.get(name) for name in writable_names(call.function)]
        views = [each for each in written if isinstance(each, Tensor) and _has_neighbours(each)]
        key = call.recorded.op, *(view.strides for view in views)
        if not views or key in guarded or len(guarded) >= _MOST_LAYOUTS_GUARDED:
            return None
        adapter = self._ledger.adapter
        if call.expected.draws and not (adapter.type == "cpu" or "rng_state" in adapter.features):
            return None  # The script's next random numbers would change.
        guarded.add(key)
        cards = [adapter.index] if call.expected.draws and adapter.type != "cpu" else []
        with torch.random.fork_rng(cards, enabled=call.expected.draws, device_type=adapter.type):
            trial = self._ledger.runner.try_to_run(try_to_make_up(call.recorded, call.origin))
        return trial if trial and trial.kind == "write out of bounds" else None

    def _wrong_sums(self, call: OwnCall) -> Trial | None:
        """Makes a low-precision product again with exact values, once for each set of shapes."""
        if not can_be_exact(call.recorded):
            return None
        key = call.recorded.op, *((each.dtype, each.shape) for each in call.recorded.tensors)
        if key in self._made_exact:
            return None
        _remembered(self._made_exact, key, lambda: True)
        trial = self._ledger.runner.try_to_run(call.with_exact_values())
        return trial if trial and trial.kind == "value" else None

    def _signature(self, op: Op, arguments: dict[str, Any], where: Where) -> _Signature:
        key = op, where.source, tuple(arguments), signature_of(list(arguments.values()))
        return _remembered(self._signatures, key, lambda: self._new_signature(op, arguments, where))

    def _new_signature(self, op: Op, arguments: dict[str, Any], where: Where) -> _Signature:
        reason = why_not_judged(op, self._ledger.job.type)
        try:
            recorded = self._describe(op, arguments)
        except Unjudgeable as error:
            recorded, reason = self._describe(op, {}), reason or error
        words = call_in_words(recorded)
        case = self._ledger.open_case(full_name_of(op), words, dtype=recorded.dtype)
        values = list(arguments.values())
        key = op, where.source, rough_sizes(values)
        line = _remembered(self._lines, key, lambda: Line(where.module))
        computes = not (reason or op.is_view or has_no_values(op))
        size = sum(each.nbytes for each in tensors_in(values)) if computes else None
        return _Signature(*case, recorded, line, reason, size)

    def _describe(self, op: Op, arguments: dict[str, Any]) -> RecordedCall:
        return describe(op, arguments, has_a_host=self._ledger.job.type != "cpu")

    def _origin(self, entry: Entry) -> Origin:
        ledger = self._ledger
        return Origin(ledger.adapter, ledger.job.run.seed, entry.where, entry.tally.inputs_file)


def _remembered(
    memory: "OrderedDict[Hashable, _Value]", key: Hashable, make: Callable[[], _Value]
) -> _Value:
    if (value := memory.get(key)) is None:
        value = memory[key] = make()
        if len(memory) > _MOST_SIGNATURES:
            memory.popitem(last=False)
    memory.move_to_end(key)
    return value


def _can_wait(live: LiveCall, seen: Observation) -> bool:
    """A call that shows a sign of trouble is judged at once."""
    if seen.error or seen.violations or live.before is None:
        return False
    return not makes_nan_or_infinity(live.op, live.before, [each.on_host for each in seen.outputs])


def _writes_to(writer: LiveCall, other: LiveCall) -> bool:
    written = tensors_in([writer.arguments.get(name) for name in writable_names(writer.op)])
    operands = tensors_in(list(other.arguments.values()))
    return any(share_memory(one, each) for one in written for each in operands)


def _is_shared(tensor: torch.Tensor) -> bool:
    """Tells whether another process may write to it."""
    return tensor.is_cpu and tensor.is_shared()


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
