"""Runs the audit of a `with` block, whose own process must also watch those that it starts."""

import os
import threading
from contextlib import ExitStack
from pathlib import Path

from conformance.audit import environment
from conformance.audit.gathering import SECONDS_BETWEEN_LOOKS, Gatherer, new_shared_folder
from conformance.audit.job import Job, write_job
from conformance.audit.opening import try_the_device
from conformance.audit.session import Session, why_incomplete
from conformance.formats.results import Results
from conformance.reports.claim import FolderClaim


class Block:
    """It audits from when it is made until `finish`. `stack` must be closed after that."""

    def __init__(self, job: Job, stack: ExitStack) -> None:
        self._pid, self._is_over = os.getpid(), threading.Event()
        stack.enter_context(FolderClaim(Path(job.folder)))
        job, adapter = try_the_device(job)
        shared = stack.enter_context(new_shared_folder())
        write_job(job, shared)
        self._gatherer = Gatherer(job, shared)
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()
        stack.callback(self._is_over.set)
        stack.enter_context(environment.pass_on(shared.path))
        self._session = Session(shared, is_main=True, adapter=adapter, on_save=self._gatherer.save)
        stack.callback(self._session.stop)
        self._session.start()

    @property
    def is_in_its_own_process(self) -> bool:
        return os.getpid() == self._pid

    def _watch(self) -> None:
        while not self._is_over.wait(SECONDS_BETWEEN_LOOKS):
            self._gatherer.look()

    def leave(self, error: BaseException | None) -> None:
        self._session.stop()
        self._session.wrap_up(error)

    def finish(self, error: BaseException | None) -> Results:
        """`error` is what the block raised, if anything."""
        self.leave(error)
        self._is_over.set()
        self._watcher.join()
        return self._gatherer.results(0, why_incomplete(error))
