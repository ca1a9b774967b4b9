"""Runs a script under an audit, as Python alone would, and sees to it that its processes end."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from conformance.audit import environment
from conformance.audit.black_box import BlackBox
from conformance.audit.gathering import SECONDS_BETWEEN_LOOKS, Gatherer, new_shared_folder
from conformance.audit.job import Job, read_job, write_job
from conformance.audit.processes import describe_death, is_alive, stop
from conformance.audit.shared_folder import BLACK_BOX, STACK, SharedFolder
from conformance.errors import SetupError
from conformance.files import explaining
from conformance.formats.results import Results

_PR_SET_CHILD_SUBREAPER = 36
_SECONDS_IDLE = 5  # A process that the script has left running is stopped after so long at rest.
_LEAST_WORK = 0.25  # Seconds of processor time. A process that only polls takes far less.


class Supervisor:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._was_interrupted = False

    def run(self, arguments: Sequence[str]) -> Results:
        """`arguments` are Python's. Raises `SetupError` if the script was never started."""
        with new_shared_folder() as shared, ExitStack() as stack:
            self._try_the_device(shared)
            if sys.platform == "linux":  # An orphan then becomes our child, and stays in sight.
                ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
            gatherer = Gatherer(read_job(shared), shared)
            variables = environment.with_the_audit(os.environ, shared.path)
            command = [sys.executable, *arguments]
            # The script gets any further files that we were given, as by `3<FILE`.
            script = subprocess.Popen(
                command, env=variables | {environment.MAIN: "1"}, close_fds=False
            )
            self._pass_on_signals(script, stack)
            try:
                self._wait_for(script, gatherer)
                if script.returncode == 0:
                    self._wait_for_the_rest(gatherer)
            finally:
                self._stop_the_rest(gatherer, has_ended_well=script.returncode == 0)
            status = script.wait()
            ending = describe_death(status, "").detail if status else ""
            return gatherer.results(status, ending, was_interrupted=self._was_interrupted)

    def _try_the_device(self, shared: SharedFolder) -> None:
        write_job(self._job, shared)
        with explaining("write to", "the temporary folder, which TMPDIR names"):
            box = BlackBox(shared.opening / BLACK_BOX)
            (shared.opening / STACK).touch()
        command = [sys.executable, "-m", f"{__package__}.opening", str(shared.path)]
        # What a backend prints as it loads, it will print again in the script's process.
        tried = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        if problem := box.read_problem():
            raise SetupError(problem)
        if read_job(shared).device is None:
            print(tried.stderr.decode(errors="replace"), end="", file=sys.stderr)
            stack = (shared.opening / STACK).read_text(errors="replace")
            death = describe_death(tried.returncode, stack).detail.replace("script", "process")
            raise SetupError(f"while it opened the device, {death}")

    def _pass_on_signals(self, script: "subprocess.Popen[bytes]", stack: ExitStack) -> None:
        def pass_on(number: int, _: object) -> None:
            self._was_interrupted = True
            if not (number == signal.SIGINT and _is_in_the_foreground()):  # Else it has it already.
                script.send_signal(number)

        def only_pass_on(number: int, _: object) -> None:
            script.send_signal(number)

        handlers = {"SIGINT": pass_on, "SIGTERM": pass_on, "SIGHUP": pass_on}
        for name, handler in (
            handlers | {"SIGUSR1": only_pass_on, "SIGUSR2": only_pass_on}
        ).items():
            number = getattr(signal, name, None)
            if number and signal.getsignal(number) != signal.SIG_IGN:  # As it is under `nohup`.
                stack.callback(signal.signal, number, signal.signal(number, handler))

    def _wait_for(self, script: "subprocess.Popen[bytes]", gatherer: Gatherer) -> None:
        while not _ends_within(script, SECONDS_BETWEEN_LOOKS):
            gatherer.look(was_interrupted=self._was_interrupted)
            _collect_orphans(script.pid)
            audited = gatherer.audited
            if any(each.has_died_in_a_call for each in audited):
                # The script may wait for ever for the process that died.
                quiet = time.monotonic() - max(each.since for each in audited)
                if quiet > self._job.settings.call_timeout:
                    stop([psutil.Process(script.pid)])

    def _wait_for_the_rest(self, gatherer: Gatherer) -> None:
        """Waits for the processes that use torch and outlive the script, while they do work."""
        worked, since = 0.0, time.monotonic()
        while (rest := _rest(gatherer)) and not self._was_interrupted:
            if abs((seconds := sum(map(_seconds_worked, rest))) - worked) > _LEAST_WORK:
                worked, since = seconds, time.monotonic()
            if time.monotonic() - since > _SECONDS_IDLE:
                gatherer.left_running = len(rest)
                return
            time.sleep(SECONDS_BETWEEN_LOOKS)
            gatherer.look()

    def _stop_the_rest(self, gatherer: Gatherer, *, has_ended_well: bool) -> None:
        """After a good end, a program that has nothing to do with torch is left alone."""
        is_all_well = has_ended_well and not self._was_interrupted
        stop(
            _rest(gatherer) if is_all_well else [*gatherer.descendants.running(), *_rest(gatherer)]
        )


def _rest(gatherer: Gatherer) -> list[psutil.Process]:
    audited = (each.process for each in gatherer.audited if each.process)
    return list(filter(is_alive, {*audited, *gatherer.descendants.likely_users()}))


def _collect_orphans(script: int) -> None:
    """An orphan that has ended looks alive to the script, until its new parent collects it."""
    while sys.platform == "linux":
        try:
            ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:  # Passing a signal on has collected the script itself.
            return
        if ended is None or ended.si_pid == script:
            return
        os.waitpid(ended.si_pid, 0)


def _seconds_worked(process: psutil.Process) -> float:
    with suppress(psutil.Error):
        return float(sum(process.cpu_times()[:2]))
    return 0.0


def _ends_within(process: "subprocess.Popen[bytes]", seconds: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is not None


def _is_in_the_foreground() -> bool:
    """A terminal sends Ctrl-C to each process that is in its foreground."""
    if sys.platform == "win32":
        return True
    with suppress(OSError), Path("/dev/tty").open() as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
