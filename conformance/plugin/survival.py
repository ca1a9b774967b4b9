"""Gives a worker a watchdog and a black box, and makes it leave when the device is poisoned."""

import ctypes
import faulthandler
import os
import shutil
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Generator, Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr
from pathlib import Path

import pytest

from conformance.plugin.messages import Born, WorkerLink
from conformance.plugin.runner import Runner

_PR_SET_PDEATHSIG = 1
_LEAST_SECONDS_TO_OPEN = 30  # Importing torch and a vendor's stack from a cold disk takes that.
_MOST_SLACK = 1.0  # Seconds by which a hang may outlast its limit.


class WorkerLife:
    """Ends the worker's process on a hang, and leaves a record of why it died."""

    def __init__(self, link: WorkerLink, runner: Runner) -> None:
        self._runner = runner
        self._timeout = link.assignment.settings.call_timeout
        self._slack = min(self._timeout / 10, _MOST_SLACK)
        self._armed_at = 0.0
        runner.on_progress = self._on_progress
        self._folder = Path(tempfile.mkdtemp(prefix="conformance-"))
        self._stack = (self._folder / "stack").open("w")
        self._stderr = (self._folder / "stderr").open("a+", buffering=1, errors="backslashreplace")
        link.send(Born(str(self._folder)))
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the controller's to handle.
        if sys.platform == "linux" and link.assignment.is_local:
            # Hung in native code, a worker would not notice that the controller has gone.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    @contextmanager
    def _watchdog(self, seconds: float) -> Iterator[None]:
        """faulthandler's timer fires even while a kernel holds the GIL."""
        faulthandler.enable(self._stack)
        self._arm(seconds)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()

    def _arm(self, seconds: float) -> None:
        self._armed_at = time.monotonic()
        faulthandler.dump_traceback_later(seconds + self._slack, exit=True, file=self._stack)

    def _on_progress(self) -> None:
        """Gives each call the whole limit. Arming starts a thread, too expensive to do for each."""
        if time.monotonic() - self._armed_at > self._slack:
            self._arm(self._timeout)

    @contextmanager
    def _keeping_stderr(self, *, shown: bool = True) -> Iterator[None]:
        """pytest's own capture dies with the process, so it gets a copy afterwards."""
        self._stderr.truncate(0)
        captured = os.dup(2)
        os.dup2(self._stderr.fileno(), 2)
        try:
            with redirect_stderr(self._stderr):
                yield
        finally:
            os.dup2(captured, 2)
            os.close(captured)
            self._stderr.seek(0)
            sys.stderr.write(self._stderr.read() if shown else "")

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        is_first = os.environ.get("PYTEST_XDIST_WORKER") == "gw0"  # The rest would say the same.
        seconds = max(self._timeout, _LEAST_SECONDS_TO_OPEN)
        with self._watchdog(seconds), self._keeping_stderr(shown=is_first):
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        with self._watchdog(self._timeout):
            result = yield
        if self._runner.current.is_poisoned:
            os._exit(0)  # The case is already sent, and the controller starts a fresh worker.
        return result

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        captures = any(
            name.startswith(("capfd", "capsys")) for name in getattr(item, "fixturenames", ())
        )
        with nullcontext() if captures else self._keeping_stderr():
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_exception_interact(self) -> Generator[None]:
        yield  # pytest cancels faulthandler's timer here, and teardown can still hang.
        self._arm(self._timeout)

    @pytest.hookimpl(tryfirst=True)
    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage) -> None:
        """The controller imports the module of each warning's class, which may load the device."""
        if warning_message.category.__module__ not in ("builtins", "pytest"):
            text = f"{warning_message.category.__name__}: {warning_message.message}"
            warning_message.message, warning_message.category = UserWarning(text), UserWarning

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        faulthandler.cancel_dump_traceback_later()
        shutil.rmtree(self._folder, ignore_errors=True)
