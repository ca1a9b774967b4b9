"""Joins a Python process to an audit as it starts. Little happens until it imports torch."""

import atexit
import ctypes
import json
import os
import signal
import sys
import time
import traceback
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from conformance.audit import environment
from conformance.audit.imports import after_import
from conformance.audit.shared_folder import SharedFolder

if TYPE_CHECKING:
    from conformance.audit.session import Session

_PR_SET_PDEATHSIG = 1
_SECONDS_TO_BE_SEEN = 1  # The audit looks for processes that have not joined more often than this.


def join(variables: Mapping[str, str]) -> None:
    if environment.FOLDER not in variables:
        return
    shared = SharedFolder(Path(variables[environment.FOLDER]))
    environment.hide_the_audit()
    with suppress(FileNotFoundError):  # The audit is over.
        imports = json.loads(shared.job.read_bytes())["settings"].get("device_import", [])
        _Member(shared, imports, is_main=environment.MAIN in variables)


class _Member:
    """Starts a session in this process once torch is imported, and ends it with the process."""

    def __init__(self, shared: SharedFolder, imports: list[str], *, is_main: bool) -> None:
        self._shared, self._main_pid = shared, os.getpid() if is_main else None
        self._backends = [target.partition(":")[0] for target in imports]
        self._session: Session | None = None
        self._is_starting = False
        if is_main and sys.platform == "linux":  # It must not outlive the process that watches it.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        shared.note_joining()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=shared.note_joining)
        environment.pass_on(shared.path)
        atexit.register(self._wrap_up)  # It runs after all of the script's exit handlers.
        for name in ("torch", *self._backends):
            after_import(name, self._start)

    def _start(self) -> None:
        """It waits for a backend that is importing torch, since that cannot be used half made."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        importing = {f.f_globals.get("__name__") for f in frames if f.f_code.co_name == "<module>"}
        if "torch" not in sys.modules or importing & {"torch", *self._backends}:
            return
        if self._is_starting or not self._shared.job.exists():
            return
        self._is_starting = True  # The session imports the backends, which leads here again.
        try:
            from conformance.audit.session import Session

            self._session = Session(self._shared, is_main=self._main_pid == os.getpid())
            self._session.start()
        except Exception as error:  # The script goes on, and the audit is inconclusive.
            print(f"audit: process {os.getpid()} cannot join: {error}", file=sys.stderr)
            self._shared.note_leaving()
            time.sleep(_SECONDS_TO_BE_SEEN)
        atexit.register(self._wrap_up)  # This one runs before torch takes its kernels down.

    def _wrap_up(self) -> None:
        if self._session:
            # Python keeps an exception that nothing has caught there.
            self._session.wrap_up(getattr(sys, "last_value", None))
