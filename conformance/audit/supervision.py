"""Runs an audit in a process of its own, and says what happened if that crashes or hangs."""

import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from conformance.audit.black_box import BlackBox, Latest, Stage
from conformance.audit.job import Job
from conformance.errors import SetupError
from conformance.files import explaining
from conformance.formats.results import STILL_GOING, Failure, Results, Status, describe_latest_call
from conformance.plugin.postmortem import SENT_FROM_OUTSIDE, cause_of_death, short_stack
from conformance.reports import read_results

# The files that the two processes share.
JOB, BLACK_BOX, STACK, STAGE = "job", "black-box", "stack", "stage"
# The worker renames the last as it goes, since a full disk may have no room for a new file.
STARTED, FINISHED = "started", "finished"

_SECONDS_BETWEEN_LOOKS = 0.1
_SECONDS_TO_NOTICE = 3  # A call that goes on for this long after Ctrl-C is not going to hear it.
_SECONDS_TO_DIE = 5


class Unsaved(SetupError):
    """The script has ended and its summary is printed, but the results could not be written."""


class Supervisor:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._has_hung = False
        self._was_interrupted = False

    def run(self, script: str, args: Sequence[str]) -> Results:
        """Raises `SetupError` if the script was never started."""
        with ExitStack() as stack:
            with explaining("write to", "the temporary folder, which TMPDIR names"):
                name = stack.enter_context(tempfile.TemporaryDirectory(prefix="conformance-"))
                folder = Path(name)
                (folder / JOB).write_bytes(msgspec.json.encode(self._job))
                (folder / STACK).touch()
                (folder / STAGE).touch()
                box = BlackBox(folder / BLACK_BOX)
            command = [sys.executable, "-m", f"{__package__}.worker", name, script, *args]
            with subprocess.Popen(command) as process:
                self._wait(process, box)
            death = self._death(process.returncode, (folder / STACK).read_text(errors="replace"))
            problem = box.read_problem()
            if (folder / STAGE).exists():
                raise SetupError(problem or f"while it opened the device, {death.detail}")
            if problem and (folder / FINISHED).exists():
                raise Unsaved(problem)
            results = read_results(Path(self._job.folder))
            if results.run.incomplete != STILL_GOING:
                return results
            results = self._after_a_death(results, box.read(), death)
            if problem:
                results.run.incomplete += (
                    ". Its latest results are lost, as they could not be saved"
                )
            return results

    def _wait(self, process: "subprocess.Popen[bytes]", box: BlackBox) -> None:
        def pass_on(number: int, _: object) -> None:
            self._was_interrupted = True
            if not (number == signal.SIGINT and _is_in_the_foreground()):  # Else it has it already.
                process.send_signal(number)

        with ExitStack() as stack:
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, pass_on))
            latest, since = None, time.monotonic()
            while not _ends_within(process, _SECONDS_BETWEEN_LOOKS):
                if (now := box.read()) != latest:
                    latest, since = now, time.monotonic()
                if latest and time.monotonic() - since > self._limit(latest.stage):
                    self._has_hung = True
                    if sys.platform != "win32":
                        process.send_signal(signal.SIGABRT)  # So that it leaves its stack.
                    if not _ends_within(process, _SECONDS_TO_DIE):
                        process.kill()

    def _limit(self, stage: Stage) -> float:
        """Says how many seconds the process may stay in one stage of one call."""
        if self._was_interrupted and stage != "script":  # A script may want to save its work.
            return _SECONDS_TO_NOTICE
        return self._job.settings.call_timeout if stage in ("device", "repeating") else math.inf

    def _death(self, status: int, stack: str) -> Failure:
        """Says how the process ended, supposing that it did not finish."""
        cause = cause_of_death(status, stack)
        if self._was_interrupted:
            return Failure(detail="interrupted")
        if self._has_hung:
            detail = f"no answer within the limit of {self._job.settings.call_timeout:g} s"
            return Failure(detail=detail, stack=short_stack(stack))
        ending = f"was killed by {cause}" if cause else f"exited with status {status}"
        return Failure(detail=f"the process {ending}", signal=cause, stack=short_stack(stack))

    def _after_a_death(self, results: Results, latest: Latest | None, death: Failure) -> Results:
        cases, incomplete = results.cases, death.detail
        is_from_outside = self._was_interrupted or death.signal in SENT_FROM_OUTSIDE
        if latest:
            if latest.stage in ("judging", "repeating") and not is_from_outside:
                incomplete += " while the audit judged a call"
            incomplete += f". {describe_latest_call(latest.failure, latest.where)}"
        if latest and latest.stage == "device" and not is_from_outside:
            call = latest.failure
            failure = replace(death, call=call.call, arguments=call.arguments, where=latest.where)
            case = next((each for each in cases if each.id == latest.case.id), latest.case)
            status: Status = "timeout" if self._has_hung else "crash"
            message = f"{call.call}: {death.detail}"
            blamed = replace(case, status=status, message=message, failure=failure, repro=None)
            cases = [*(each for each in cases if each is not case), blamed]
        run = replace(results.run, incomplete=incomplete, selected=len(cases))
        return Results(device=results.device, run=run, cases=cases)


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
