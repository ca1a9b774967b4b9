"""Runs an audit in one process: the script's own, or one that it has started."""

import faulthandler
import os
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from importlib import import_module
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch

from conformance.audit import opening
from conformance.audit.auditor import Auditor
from conformance.audit.collectives import CollectiveAuditor
from conformance.audit.imports import after_import
from conformance.audit.interception import intercepting
from conformance.audit.job import read_job, show_unsaved
from conformance.audit.ledger import Ledger
from conformance.audit.progress import Progress
from conformance.audit.shared_folder import STACK, SharedFolder
from conformance.audit.signals import handling_signals, signals_held
from conformance.audit.triton_launches import following_triton
from conformance.devices import Adapter, following_private, probe, torch_private
from conformance.devices.torch_private import Op
from conformance.oracles.custom_ops import needs_other_ranks
from conformance.oracles.references import reference_for

if TYPE_CHECKING:
    from conformance.audit.compiled import GraphAuditor

_DYNAMO_PRIVATE = "conformance.devices.dynamo_private"


class _Auditors:
    """Holds all that a process has once it has made its first call on the device."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.ops, self.collectives = ledger, Auditor(ledger), CollectiveAuditor(ledger)

    @cached_property
    def graphs(self) -> "GraphAuditor":
        from conformance.audit.compiled import GraphAuditor  # Dynamo takes seconds to import.

        return GraphAuditor(self.ledger)


class Session:
    """Follows the process from `start` on. A fork goes on with results of its own."""

    def __init__(
        self,
        shared: SharedFolder,
        *,
        is_main: bool,
        adapter: Adapter | None = None,
        on_save: Callable[[], None] | None = None,
    ) -> None:
        """A block has opened its `adapter` already, and gathers its results `on_save`."""
        self._shared, self._job, self._is_main = shared, read_job(shared), is_main
        self._adapter, self._on_save = adapter, on_save
        if adapter is None:
            self._open_card = opening.load(self._job)
            if self._must_open_at_once():
                self._adapter = self._open_card(None)
        self._auditors: _Auditors | None = None
        self._stack, self._lock = ExitStack(), threading.RLock()
        self._is_on = False

    def _must_open_at_once(self) -> bool:
        """Opening an emulator or a plugin is what makes its device known to torch."""
        job = self._job
        is_known = probe.attempt(lambda: torch.device(job.type)) is not None
        is_emulated = bool(job.device and job.device.emulated)
        return is_emulated or not is_known or (job.names_a_card and self._is_main)

    def start(self) -> None:
        job, enter = self._job, self._stack.enter_context
        self._is_on = True
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_a_fork)
        enter(mock.patch("os._exit", partial(self._exit, os._exit)))
        enter(torch_private.wrapping_own_composites(job.type, self.on_call))
        enter(following_private.wrapping_custom_ops(job.type, self.on_call, self._needs_wrapping))
        # Either of these two may be what imports the other, and the second must be whole.
        self._stack.callback(after_import("torch._dynamo", partial(import_module, _DYNAMO_PRIVATE)))
        self._stack.callback(after_import(_DYNAMO_PRIVATE, self._follow_compilers))
        enter(handling_signals())
        enter(following_triton(self.on_call, job.type))
        enter(intercepting(self.on_call, job.type, wraps_tensors=job.wraps_tensors))

    def stop(self) -> None:
        self._is_on = False
        self._stack.close()

    def on_call(self, op: Op, arguments: dict[str, Any], make_the_call: Callable[[], Any]) -> Any:
        with signals_held:
            if (auditors := self._ready()) is None:
                return make_the_call()
            if needs_other_ranks(op):
                self._die_at_once_if_asked()  # No Python code runs while a collective waits.
                return auditors.collectives.on_call(op, arguments, make_the_call)
            return auditors.ops.on_call(op, arguments, make_the_call)

    def _follow_compilers(self) -> None:
        dynamo_private = import_module(_DYNAMO_PRIVATE)

        def graph_auditor() -> "GraphAuditor | None":
            return auditors.graphs if (auditors := self._ready()) else None

        def wrap(*graph: Any) -> Any:
            from conformance.audit.compiled import audited

            return audited(self._job.type, graph_auditor, *graph)

        if dynamo_private.has_compiled_anything():  # Before a block. That code would go unseen.
            torch.compiler.reset()
        self._stack.enter_context(dynamo_private.wrapping_compiled_graphs(wrap))

    def _needs_wrapping(self, op: Op) -> bool:
        """With no reference, the parts of a composite op are all that can be judged."""
        kind = "" if needs_other_ranks(op) else torch_private.kernel_above_modes(op, self._job.type)
        return kind == "autograd" or (kind == "composite" and reference_for(op) is not None)

    def _ready(self) -> _Auditors | None:
        """Gives None for a call that is not the script's, or that comes after the audit's end."""
        if self._auditors is None and self._is_on:
            with self._lock, suppress(FileNotFoundError):  # The shared folder is gone.
                self._auditors = self._auditors or self._new_auditors()
        auditors = self._auditors
        if not (self._is_on and auditors) or auditors.ledger.is_judging:
            return None
        return None if auditors.ledger.progress.is_abandoned else auditors

    def _new_auditors(self) -> _Auditors:
        job, folder = self._job, self._shared.new_process_folder(is_main=self._is_main)
        if not (faulthandler.is_enabled() and self._is_main) and not self._on_save:
            faulthandler.enable((folder / STACK).open("w"))
        if not self._is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            with suppress(ValueError):  # Only the main thread may do this.
                signal.signal(signal.SIGTERM, self._on_termination)
        progress = Progress(job, folder, "" if self._is_main else _name_of_a_child(), self._on_save)
        return _Auditors(Ledger(job, progress, self._open))

    def _open(self) -> Adapter:
        """Opens the card that the script has made current, and leaves that so."""
        if self._adapter is None:
            current = probe.attempt(lambda: int(getattr(torch, self._job.type).current_device()))
            self._adapter = self._open_card(current or 0)
        return self._adapter

    def wrap_up(self, error: BaseException | None) -> None:
        """Judges the last calls, and saves. `error` is what the script raised, if anything."""
        if self._auditors is None:
            return
        ledger = self._auditors.ledger
        if not isinstance(error, KeyboardInterrupt) and not ledger.progress.is_abandoned:
            ledger.judge_the_last_calls()
        with ledger.lock:
            ledger.progress.finish(why_incomplete(error))
        if ledger.progress.box.read_problem():  # They cannot reach the process that prints them.
            show_unsaved(ledger.progress.results())

    def _after_a_fork(self) -> None:
        if not self._is_on:
            return
        self._shared.note_joining()
        if self._auditors:
            # Judging has started OpenMP's threads, and a fork that used them would hang.
            torch.set_num_threads(1)
            if not self._on_save:
                faulthandler.disable()  # Its file is the parent's.
        self._auditors, self._lock = None, threading.RLock()
        self._is_main, self._on_save = False, None

    def _exit(self, exit: Callable[[int], Any], status: int) -> None:
        """A fork of `multiprocessing` ends so, and runs no exit handler."""
        try:
            if self._auditors and not self._auditors.ledger.is_in_a_call:  # Else a kernel exits.
                self.wrap_up(None)
        finally:
            exit(status)

    def _on_termination(self, *_: object) -> None:
        """A script commonly ends its workers with SIGTERM. They first judge their last calls."""
        self._die_at_once_if_asked()
        try:
            self.wrap_up(None)
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    def _die_at_once_if_asked(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self._on_termination:
            with suppress(ValueError):
                signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _name_of_a_child() -> str:
    rank = os.environ.get("RANK", "")
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        rank = str(torch.distributed.get_rank())
    return f"rank {rank}" if rank.isdecimal() else f"child process {os.getpid()}"


def why_incomplete(error: BaseException | None) -> str:
    """The text of an exception may quote the script's data, so only the terminal shows it."""
    if isinstance(error, SystemExit):
        if isinstance(error.code, int | None):
            return f"the script exited with {error.code}" if error.code else ""
        return "the script exited with a message"
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    return "" if error is None else f"the script raised {type(error).__name__}"
