"""Keeps the books of one process, whatever made a call: an op, a compiled graph or a collective."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import torch

from conformance.audit import threads
from conformance.audit.black_box import Described, Stage, encoded
from conformance.audit.job import Job, case_of
from conformance.audit.live_call import on_the_cpu, unjudged
from conformance.audit.location import Locator
from conformance.audit.progress import Progress, Tally
from conformance.audit.signals import signals_held
from conformance.cases.checker import Checker
from conformance.devices import Adapter, following_private
from conformance.engine.executors import Executor
from conformance.engine.trial import CheckResult, Errored, Failed, NotChecked, TrialRunner
from conformance.errors import Unjudgeable, in_brief, without_numbers
from conformance.formats.results import Failure, Where

# An op's other calls can make up for these, as a warm-up makes the same ones.
CAPTURED = NotChecked("it was captured into a graph, and nothing may be read during a capture")
_MOST_BYTES_KEPT = 2**28  # Of the copies that wait on the host, in case theirs was the last call.


class Entry(NamedTuple):
    """Stands for one call of the script."""

    tally: Tally
    described: Described
    where: Where


class _Kept(NamedTuple):
    entry: Entry
    judge: Callable[[], None]
    size: int
    operand_bits: dict[str, int]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.is_judging = False
        self.calls: list[tuple[Entry, Stage]] = []  # Those that are running, the outermost first.


class Ledger:
    def __init__(self, job: Job, progress: Progress, open_device: Callable[[], Adapter]) -> None:
        self.job, self.progress, self._open_device = job, progress, open_device
        self.lock = threading.RLock()
        self.failures = 0
        self._locator, self._thread = Locator(), _Thread()
        self._tallies: dict[str, Tally] = {}
        self._checkers: dict[str, Checker] = {}
        self._kept: OrderedDict[Hashable, _Kept] = OrderedDict()
        self._being_judged: Entry | None = None
        self._latest: Entry | None = None
        self._calls = self._bytes_kept = 0
        self._module: Any = getattr(torch, job.type, None)
        self._is_capturing = getattr(self._module, "is_current_stream_capturing", bool)
        self._capturing_stream: Any = None

    @cached_property
    def adapter(self) -> Adapter:
        """Opens the device, which must wait until the script has used it."""
        with self.hidden(), on_the_cpu(backend_modes=True):
            return self._open_device()

    @cached_property
    def runner(self) -> TrialRunner:
        return TrialRunner(Executor(self.adapter), self._before_each_trial)

    @property
    def is_judging(self) -> bool:
        """Tells whether the calls that this thread now makes are the audit's own."""
        return self._thread.is_judging

    @property
    def is_in_a_call(self) -> bool:
        return bool(self._thread.calls) or self.is_judging

    def is_capturing(self) -> bool:
        """Tells whether any thread is capturing a graph, which one read would spoil."""
        if self._is_capturing():
            self._capturing_stream = self._module.current_stream()
        elif self._capturing_stream is not None:
            with self._module.stream(self._capturing_stream):
                if not self._is_capturing():
                    self._capturing_stream = None
        return self._capturing_stream is not None

    def open_case(self, op: str, call: Failure, **params: str) -> tuple[Tally, Described]:
        """Gives what an `Entry` needs for calls that these words describe."""
        case = case_of(self.job.run, op, **params)
        with self.lock:
            if case.id not in self._tallies:
                self._tallies[case.id] = self.progress.track(case)
        return self._tallies[case.id], encoded(case, call)

    def locate(self) -> Where:
        """Finds the place of a new call, and gives it its number."""
        self._calls += 1
        where = self._locator.locate()
        where.call, where.process = self._calls, self.progress.process
        return where

    def begin(self, entry: Entry, stage: Stage) -> None:
        """Counts a call, and has the black box name it until `end`."""
        entry.tally.note_call(entry.where.module)
        self._thread.calls.append((entry, stage))
        self._note(entry, stage)

    def end(self) -> None:
        calls = self._thread.calls
        self._latest = calls[-1][0]
        self._note(*calls[-2] if len(calls) > 1 else (self._latest, "script"))
        calls.pop()

    def record(self, entry: Entry, result: CheckResult) -> None:
        with self.lock:
            self.failures += isinstance(result, Failed)
            self.progress.note(entry.tally, result, entry.where)

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """Keeps the audit from taking this thread's calls for the script's."""
        with signals_held:
            thread, lifted = self._thread, following_private.lift_following()
            before, thread.is_judging = thread.is_judging, True
            following_private.switch_profiling(is_on=False)
            try:
                yield
            finally:
                thread.is_judging = before
                following_private.switch_profiling(is_on=not before)
                following_private.put_back(lifted)

    @contextmanager
    def auditing_again(self) -> Iterator[None]:
        """Has the ops of the block audited like the script's, though a call is being judged."""
        self._thread.is_judging = False
        try:
            with ExitStack() as stack:
                for mode in threads.modes_to_have():
                    stack.enter_context(mode)
                yield
        finally:
            self._thread.is_judging = True

    @contextmanager
    def judging(self, entry: Entry, runner: TrialRunner | None = None) -> Iterator[Checker]:
        """Gives the checker of the entry's case. No error of the block reaches the script."""
        tally = entry.tally
        with self.lock, self.hidden():
            outer, self._being_judged = self._being_judged, entry
            self._note(entry, "judging")
            if tally.id not in self._checkers:
                self._checkers[tally.id] = Checker(runner or self.runner, tally.id, self._record)
            checker = self._checkers[tally.id]
            try:
                with self._on_the_card(), on_the_cpu():
                    yield checker
            except Unjudgeable as reason:
                self.record(entry, unjudged(reason))
            except Exception as error:
                self.record(entry, harness_error(entry, error))
            finally:
                self._being_judged = outer
                self._rest()
            self.progress.note_pending(tally, checker.refusals.in_doubt)

    def keep(self, key: Hashable, entry: Entry, judge: Callable[[], None], size: int = 0) -> None:
        """Holds a call that was sampled out, to judge it if no later one takes its key."""
        with self.lock:
            self.forget(key)
            self._kept[key] = _Kept(entry, judge, size, self.adapter.operand_bits())
            self._bytes_kept += size

    def has_room_for(self, size: int) -> bool:
        return self._bytes_kept + size <= _MOST_BYTES_KEPT

    def forget(self, key: Hashable) -> None:
        with self.lock:
            if kept := self._kept.pop(key, None):
                self._bytes_kept -= kept.size

    def judge_the_last_calls(self) -> None:
        with self.lock:
            while self._kept and not (self.runner.is_poisoned or self.is_capturing()):
                kept = self._kept.popitem(last=False)[1]
                self._bytes_kept -= kept.size
                # A call that was made with TF32 on must not be held to the bounds without it.
                if kept.operand_bits == self.adapter.operand_bits():
                    kept.judge()

    def _on_the_card(self) -> AbstractContextManager[object]:
        """The script may have made another card current than the one that repeats its calls."""
        adapter = self.adapter
        if adapter.cards > 1 and "current_card" in adapter.features:
            guard: AbstractContextManager[object] = adapter.module.device(adapter.index)
            return guard
        return nullcontext()

    def _record(self, result: CheckResult) -> None:
        assert self._being_judged
        self.record(self._being_judged, result)

    def _before_each_trial(self, *_: object) -> None:
        assert self._being_judged
        self._note(self._being_judged, "repeating")

    def _rest(self) -> None:
        if self._thread.calls:
            self._note(*self._thread.calls[-1])
        elif self._latest:
            self._note(self._latest, "script")

    def _note(self, entry: Entry, stage: Stage) -> None:
        self.progress.box.write(stage, entry.described, entry.where)


def harness_error(entry: Entry, error: Exception) -> Errored:
    return Errored(f"in the audit of {entry.tally.op}: {without_numbers(in_brief(error))}")
