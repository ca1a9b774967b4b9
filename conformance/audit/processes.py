"""Watches the processes of an audit from outside, and says what became of each."""

import math
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from msgspec.structs import replace

from conformance.audit.black_box import BlackBox, Latest, Stage
from conformance.audit.shared_folder import BLACK_BOX, STACK, SharedFolder, is_the_main, pid_of
from conformance.errors import SetupError
from conformance.formats.results import STILL_GOING, Case, Failure, Status, describe_latest_call
from conformance.plugin.postmortem import SENT_FROM_OUTSIDE, cause_of_death, short_stack
from conformance.reports import read_results

SECONDS_TO_DIE = 5
_SECONDS_TO_NOTICE = 3  # A call that goes on for this long after Ctrl-C is not going to hear it.
# A fork has its parent's libraries for a moment, before it joins or turns into another program.
_SECONDS_TO_JOIN = 0.2
_SECONDS_TO_IMPORT = 3


def is_alive(process: psutil.Process | None) -> bool:
    with suppress(psutil.Error):
        return bool(process and process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def stop(processes: list[psutil.Process]) -> None:
    """Asks them to end, and kills those that do not."""
    for end in (psutil.Process.terminate, psutil.Process.kill):
        for process in filter(is_alive, processes):
            with suppress(psutil.Error):
                end(process)
        deadline = time.monotonic() + SECONDS_TO_DIE
        while any(map(is_alive, processes)) and time.monotonic() < deadline:
            time.sleep(0.02)


def has_loaded_torch(process: psutil.Process) -> bool:
    with suppress(psutil.Error, AttributeError):  # macOS does not tell.
        return any("torch_cpu" in each.path for each in process.memory_maps())
    return False


class Audited:
    """Stands for one process that has made a call on the device."""

    def __init__(self, folder: Path, call_timeout: float) -> None:
        self.folder, self.is_main, self._call_timeout = folder, is_the_main(folder), call_timeout
        self.box = BlackBox(folder / BLACK_BOX)
        self.process: psutil.Process | None = None
        with suppress(psutil.Error):
            self.process = psutil.Process(pid_of(folder))
        self.latest: Latest | None = None
        self.since = time.monotonic()  # When its latest call reached its stage.
        self._has_hung = False

    @property
    def name(self) -> str:
        """Names it as its failures do."""
        latest = self.box.read()
        unknown = "the script" if self.is_main else f"child process {pid_of(self.folder)}"
        return (latest and latest.where.process) or unknown

    def look(self, *, was_interrupted: bool) -> None:
        """Ends the process if one call has lasted too long."""
        if (now := self.box.read()) != self.latest:
            self.latest, self.since = now, time.monotonic()
        if not (self.latest and self.process and is_alive(self.process)):
            return
        overdue = time.monotonic() - self.since - self._limit(self.latest.stage, was_interrupted)
        with suppress(psutil.Error):
            if overdue > 0 and not self._has_hung and sys.platform != "win32":
                self.process.send_signal(signal.SIGABRT)  # So that it leaves its stack.
            elif overdue > SECONDS_TO_DIE:
                self.process.kill()
        self._has_hung |= overdue > 0

    def _limit(self, stage: Stage, was_interrupted: bool) -> float:
        """Says how many seconds the process may stay in one stage of one call."""
        if was_interrupted and stage != "script":  # A script may want to save its work.
            return _SECONDS_TO_NOTICE
        return self._call_timeout if stage in ("device", "repeating") else math.inf

    @property
    def has_died_in_a_call(self) -> bool:
        is_in_a_call = self.latest and self.latest.stage != "script"
        return bool(is_in_a_call and not is_alive(self.process) and self.saved()[1] == STILL_GOING)

    def saved(self) -> tuple[list[Case], str]:
        """Gives the cases that it has saved, and why it says that they are incomplete."""
        with suppress(SetupError):
            results = read_results(self.folder)
            return results.cases, results.run.incomplete
        return [], STILL_GOING

    def outcome(self, status: int | None, *, was_interrupted: bool) -> tuple[list[Case], str]:
        """Gives its cases at the end, and why they are incomplete. A child's status is unknown."""
        cases, ending = self.saved()
        stack = ""
        with suppress(OSError):
            stack = (self.folder / STACK).read_text(errors="replace")
        death = describe_death(status, stack)
        if was_interrupted:
            death = Failure(detail="interrupted")
        elif self._has_hung:
            detail = f"no answer within the limit of {self._call_timeout:g} s"
            death = Failure(detail=detail, stack=death.stack)
        latest = self.box.read()
        # After a good end, a daemon thread may still have been in a call.
        is_in_a_call = latest is not None and latest.stage not in ("script", "waiting")
        is_in_a_call &= ending == STILL_GOING
        if death.signal or self._has_hung or (is_in_a_call and not is_alive(self.process)):
            is_own = not was_interrupted and death.signal not in SENT_FROM_OUTSIDE
            is_known = bool(death.signal) or self._has_hung or status is not None
            ending = death.detail
            if latest and is_own and is_known and latest.stage in ("device", "compiled"):
                cases = self._blaming(latest, death, cases)
            elif latest and is_own and latest.stage in ("judging", "repeating"):
                ending += " while the audit judged a call"
        elif not self.is_main:  # What a child's own errors mean is for the script to say.
            ending = ""
        elif ending in ("", STILL_GOING):
            ending = death.detail if status else ""
        if ending and latest:
            ending += f". {describe_latest_call(latest.failure, latest.where)}"
        if problem := self.box.read_problem():
            ending = ". ".join(filter(None, [ending, f"Its latest results are lost: {problem}"]))
        return cases, ending

    def _blaming(self, latest: Latest, death: Failure, cases: list[Case]) -> list[Case]:
        call = latest.failure
        failure = replace(death, call=call.call, arguments=call.arguments, where=latest.where)
        case = next((each for each in cases if each.id == latest.case.id), latest.case)
        status: Status = "timeout" if self._has_hung else "crash"
        message = f"{call.call}: {death.detail}"
        blamed = replace(case, status=status, message=message, failure=failure, repro=None)
        return [*(each for each in cases if each is not case), blamed]


def describe_death(status: int | None, stack: str) -> Failure:
    """Says how a process ended, supposing that it did not finish."""
    if cause := cause_of_death(status, stack):
        detail = f"the process was killed by {cause}"
        return Failure(detail=detail, signal=cause, stack=short_stack(stack))
    if status is None:
        return Failure(detail="a process ended in the middle of a call")
    return Failure(detail=f"the script exited with {status}")


class Descendants:
    """Notices each process below this one that uses torch, and that has not joined the audit."""

    def __init__(self, shared: SharedFolder) -> None:
        self._shared = shared
        self._earlier = set(psutil.Process().children(recursive=True))
        self._suspects: dict[psutil.Process, float] = {}  # With when each was first seen so.
        self.unfollowed: set[psutil.Process] = set()

    def running(self) -> list[psutil.Process]:
        found = psutil.Process().children(recursive=True)
        return [each for each in found if each not in self._earlier and is_alive(each)]

    def likely_users(self) -> list[psutil.Process]:
        """Lists those that use torch, and any Python that is so young that it may be about to."""

        def is_a_young_python(process: psutil.Process) -> bool:
            with suppress(psutil.Error):
                is_young = time.time() - process.create_time() < _SECONDS_TO_IMPORT
                return is_young and "python" in Path(process.exe()).name
            return False

        return [p for p in self.running() if has_loaded_torch(p) or is_a_young_python(p)]

    def look(self) -> None:
        now = time.monotonic()
        strangers = (each for each in self.running() if not self._shared.has_joined(each.pid))
        self._suspects = {
            each: self._suspects.get(each, now)
            for each in strangers
            if each not in self.unfollowed and has_loaded_torch(each)
        }
        self.unfollowed |= {p for p, at in self._suspects.items() if now - at > _SECONDS_TO_JOIN}
