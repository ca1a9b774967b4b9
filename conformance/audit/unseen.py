"""Notices work that an audit cannot see, so that a wrong device does not pass on the rest."""

import multiprocessing.process
import os
import re
import shutil
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from conformance.audit.progress import Progress, Tally
from conformance.devices import torch_private
from conformance.engine.trial import NotChecked
from conformance.errors import Gap

_REASONS = {
    "child_process": "the script started a Python process, whose calls the audit cannot see. "
    "Audit that program itself",
    "torch.compile": "compiled code runs eagerly in an audit, so no compiler is judged",
    "data_loader": "a data loader's worker used the device, and the audit cannot see its calls. "
    "Give the loader num_workers=0",
    "earlier_thread": "a thread that began before the block ran during it, and the audit cannot "
    "see its calls. Start that thread inside the block",
}
# The processes and threads that run these packages' code do chores, and no model.
_HELPERS = (
    *("torch.utils.data", "torchdata", "multiprocessing.managers", "multiprocessing.queues"),
    *("tqdm", "IPython", "ipykernel", "zmq", "debugpy", "pydevd", "_pydevd_bundle", "logging"),
)
_PYTHON = re.compile(r"(python|pypy)[\d.]*w?(\.exe)?|.*\.(py|sh)")
# These run the command that follows them.
_LAUNCHERS = {"sh", "bash", "env", "nohup", "nice", "timeout", "time", "taskset", "numactl"}
_LAUNCHERS |= {"mpirun", "mpiexec", "srun", "uv", "conda"}
# These are written in Python, and only report on the machine.
_TOOLS = ("pip", "pip3", "lsb_release", "-smi")
# A thread that has just gone idle may take this long to fall asleep. No call is as quick.
_NANOSECONDS_TO_SETTLE = 20_000


class Unseen:
    """Adds an unjudged case to the results for each kind of work that it notices."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._tallies: dict[str, Tally] = {}
        self._this_thread = threading.local()

    @contextmanager
    def child_processes(self) -> Iterator[None]:
        """Watches each way in which Python starts a process."""
        ways: list[tuple[object, str, Callable[..., bool]]] = [
            (multiprocessing.process.BaseProcess, "start", lambda child: not _is_a_helper(child)),
            (subprocess.Popen, "__init__", _popen_runs_python),
            (os, "system", lambda command: _runs_python(["sh", command])),
            (os, "posix_spawn", lambda path, argv, *_, **__: _runs_python([path, *argv[1:]])),
            (os, "posix_spawnp", lambda path, argv, *_, **__: _runs_python([path, *argv[1:]])),
            (os, "fork", lambda: True),
            (os, "forkpty", lambda: True),
        ]
        with ExitStack() as stack:
            for owner, name, may_use_the_device in ways:
                if start := getattr(owner, name, None):
                    watched = self._watched(start, may_use_the_device)
                    stack.enter_context(mock.patch.object(owner, name, watched))
            yield

    def compiled_code(self) -> AbstractContextManager[object]:
        compile = torch.compile

        @wraps(compile)
        def noted(*args: Any, **kwargs: Any) -> Any:
            self._note("torch.compile")
            return compile(*args, **kwargs)

        return mock.patch("torch.compile", noted)

    @contextmanager
    def data_loaders(self, device_type: str) -> Iterator[None]:
        """A loader's workers usually stay on the CPU, so each only tells if it has not."""
        has_called = multiprocessing.RawValue("b")
        loop = partial(_watched_loop, has_called, device_type)
        with torch_private.replacing_the_loaders_loop(loop):
            yield
        if has_called.value:
            self._note("data_loader")

    @contextmanager
    def earlier_threads(self) -> Iterator[None]:
        """A dispatch mode cannot be put into a running thread, so this sees if any has run."""
        others = [each for each in threading.enumerate() if each is not threading.current_thread()]
        watches = [_watch(thread) for thread in others if not _is_a_helper(thread)]
        yield
        for has_run in watches:
            if has_run():
                self._note("earlier_thread")

    def _watched(
        self, start: Callable[..., Any], may_use_the_device: Callable[..., bool]
    ) -> Callable[..., Any]:
        @wraps(start)
        def watched(*args: Any, **kwargs: Any) -> Any:
            # One way may be made of another, as `multiprocessing` is of `fork`.
            if getattr(self._this_thread, "is_starting", False):
                return start(*args, **kwargs)
            # This is asked first, since a process forgets its target once it has started.
            is_unseen = False
            with suppress(TypeError, ValueError):  # The call itself says what is wrong with it.
                is_unseen = may_use_the_device(*args, **kwargs)
            self._this_thread.is_starting = True
            try:
                started = start(*args, **kwargs)
            finally:
                self._this_thread.is_starting = False
            if is_unseen:
                self._note("child_process")
            return started

        return watched

    def _note(self, name: str) -> None:
        if name not in self._tallies:
            self._tallies[name] = self._progress.track(self._progress.case_of(name))
        self._tallies[name].note_call("")
        self._tallies[name].add(NotChecked(_REASONS[name], gap=Gap.INCONCLUSIVE))


def _watched_loop(has_called: Any, device_type: str, *args: Any) -> None:
    def note(op: torch_private.Op, /, *args: Any, **kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        if any(each.device.type == device_type for each in torch_private.tensors_in(result)):
            has_called.value = True
        return result

    with torch_private.Intercept(note):
        torch_private.LOADERS_LOOP(*args)


def _is_a_helper(worker: object) -> bool:
    """Tells it by the class of a process or a thread, and by the function that it runs."""
    if type(worker).__name__ == "_DummyThread":  # Native code began it, as autograd does.
        return True
    target = getattr(worker, "_target", None)
    if getattr(target, "func", None) is _watched_loop:
        return True
    modules = type(worker).__module__, getattr(target, "__module__", "")
    return any(f"{module}.".startswith(f"{name}.") for module in modules for name in _HELPERS)


def _watch(thread: threading.Thread) -> Callable[[], bool]:
    """Returns a function that says whether the thread has had the processor since."""
    try:
        assert thread.ident
        clock = time.pthread_getcpuclockid(thread.ident)
        before = time.clock_gettime_ns(clock)
    except (AttributeError, OSError):  # This system does not tell, so it may have.
        return lambda: True

    def has_run() -> bool:
        with suppress(OSError):  # It has ended, and its clock with it.
            return time.clock_gettime_ns(clock) - before > _NANOSECONDS_TO_SETTLE
        return True

    return has_run


def _popen_runs_python(_: object, args: Any, *__: Any, **options: Any) -> bool:
    if isinstance(args, Iterator):  # Reading it would leave nothing for the call.
        return True
    words = [args] if isinstance(args, str | bytes | os.PathLike) else list(args)
    return _runs_python(["sh", *words] if options.get("shell") else words)


def _runs_python(command: list[Any]) -> bool:
    program, *words = map(os.fsdecode, command)
    if words[:2] == ["-m", "pip"]:  # Libraries ask it which versions are installed.
        return False
    is_a_launcher = Path(program).name in _LAUNCHERS
    launched = re.findall(r"[^\s;&|()'\"]+", " ".join(words)) if is_a_launcher else []
    return any(map(_is_python, [program, *launched]))


def _is_python(program: str) -> bool:
    """A command such as `torchrun` names Python in its first line."""
    if _PYTHON.fullmatch(Path(program).name):
        return True
    with suppress(OSError), Path(shutil.which(program) or "").open("rb") as file:
        line = file.readline(1000)
        return line.startswith(b"#!") and b"python" in line and not program.endswith(_TOOLS)
    return False
