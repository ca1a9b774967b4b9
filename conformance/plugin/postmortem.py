"""Deals with dead workers. Every private API of xdist and execnet that is used is here."""

import re
import signal
import subprocess
import threading
import time
from contextlib import suppress
from typing import Any, Literal

import execnet
import pytest
from xdist.workermanage import Marker  # type: ignore[import-untyped]

from conformance.formats.results import Failure

Ending = Literal["crash", "timeout"]
# No kernel raises these. One that does not come again says nothing about the device.
SENT_FROM_OUTSIDE = ("SIGKILL", "SIGTERM", "SIGHUP")
_MOST_FRAMES = 25  # Of one thread's stack: enough to get from a kernel back to the test.
_SECONDS_TO_DRAIN = 2  # For a dead worker's last messages to be read.
# Windows has no signals. It ends a process with the status of its exception.
_WINDOWS_STATUSES = {
    0xC0000005: "an access violation",
    0xC000001D: "an illegal instruction",
    0xC0000094: "a division by zero",
    0xC00000FD: "a stack overflow",
    0xC0000374: "a corrupted heap",
    0xC0000409: "an abort",
}

# Runs on the worker's host, which need share no folder with the controller.
_FETCH = """
import os, shutil
folder = channel.receive()
for name, start, whence in ("stack", 0, 0), ("stderr", -4000, 2):
    with open(os.path.join(folder, name), "rb") as file:
        file.seek(max(start, -os.fstat(file.fileno()).st_size), whence)
        channel.send(file.read(100000).decode(errors="replace"))
shutil.rmtree(folder, ignore_errors=True)
"""


def _process(node: Any) -> "subprocess.Popen[bytes] | None":
    """Finds the worker itself if it is local, or else the ssh that leads to it."""
    process: subprocess.Popen[bytes] | None = getattr(node.gateway._io, "popen", None)
    return process


def silence_xdist(config: pytest.Config) -> None:
    """xdist calls every departure a crash, and most are not a case's verdict."""
    session: Any = config.pluginmanager.get_plugin("dsession")
    session.report_line = lambda line: None
    if session.terminal:
        config.pluginmanager.unregister(session.trdist)
        session.trdist.write_line = session.trdist.rewrite = lambda *line, **options: None


def tolerate_absence(node: Any) -> None:
    """xdist may hand work to a worker before it hears of its end, and would give up the run.

    Once it has heard, it takes that work back.
    """
    send = node.sendcommand

    def send_if_there(name: str, **arguments: object) -> None:
        with suppress(OSError):
            send(name, **arguments)

    node.sendcommand = send_if_there


def watch_for_exit(node: Any) -> None:
    """xdist learns of a death when the pipe closes, and a forked helper may keep that open."""

    def watch(process: "subprocess.Popen[bytes]") -> None:
        process.wait()
        time.sleep(_SECONDS_TO_DRAIN)
        if not node._down:
            node.process_from_remote(Marker.END)

    if process := _process(node):
        threading.Thread(target=watch, args=(process,), daemon=True).start()


def count_failure(config: pytest.Config, report: pytest.TestReport) -> None:
    """xdist leaves a crash out of its count for `-x`."""
    session: Any = config.pluginmanager.get_plugin("dsession")
    session._handlefailures(report)


def kill(node: Any) -> None:
    node._down = True  # Or xdist would queue a replacement.
    if process := _process(node):
        process.kill()


def examine(node: Any, black_box: str, limit: float) -> tuple[Ending, Failure]:
    stack, stderr = _fetch(node, black_box)
    failure = Failure(stack=short_stack(stack), stderr=stderr)
    if stack.startswith("Timeout ("):
        failure.detail = f"no answer within the limit of {limit:g} s"
        return "timeout", failure
    status = None
    if (process := _process(node)) and node.gateway.spec.popen:
        with suppress(subprocess.TimeoutExpired):
            status = process.wait(timeout=5)
    failure.signal = cause_of_death(status, stack)
    if failure.signal:
        hint = ", as by the out-of-memory killer" if failure.signal == "SIGKILL" else ""
        failure.detail = f"the process was killed by {failure.signal}{hint}"
    else:
        failure.detail = "the process exited" + ("" if status is None else f" with status {status}")
    return "crash", failure


def is_in_an_oracle(stack: str) -> bool:
    """Tells whether the worker died in an oracle, where the CPU works and no device runs."""
    return bool(re.search(r"[/\\]conformance[/\\]oracles[/\\]", stack))


def cause_of_death(status: int | None, stack: str) -> str:
    """Names the signal or its like, given the exit status, if known, and faulthandler's dump."""
    if status is not None and status < 0:
        return signal.Signals(-status).name if -status in set(signal.Signals) else str(-status)
    if status in _WINDOWS_STATUSES:
        return _WINDOWS_STATUSES[status]
    fatal = re.match(r"(?:Fatal Python error|Windows fatal exception): (.*)", stack)
    return fatal[1] if fatal else ""


def _fetch(node: Any, black_box: str) -> tuple[str, str]:
    group = execnet.Group()
    try:
        channel = group.makegateway(node.gateway.spec._spec).remote_exec(_FETCH)
        channel.send(black_box)
        texts = channel.receive(30), channel.receive(30)
        channel.waitclose(30)
    except Exception:  # The host went down with the worker.
        return "", ""
    finally:
        group.terminate(1)
    return texts


def short_stack(stack: str) -> str:
    """Drops the frames of pytest, and the threads that only serve it."""
    frames_of_pytest = re.compile(
        r"[/\\](_pytest|pluggy|xdist|execnet)[/\\]|Extension modules|<string>"
    )
    threads = (
        [line for line in thread.splitlines() if not frames_of_pytest.search(line)][:_MOST_FRAMES]
        for thread in stack.split("\n\n")
    )
    return "\n".join(line for lines in threads if len(lines) > 1 for line in lines)
