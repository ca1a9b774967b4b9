"""Deals with dead workers. Every private API of xdist and execnet that is used is here."""

import re
import signal
import subprocess
from contextlib import suppress
from typing import Any, Literal

import execnet
import pytest

from conformance.results import Failure

Ending = Literal["crash", "timeout"]
_MOST_FRAMES = 25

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
    """The worker itself if it is local, or else the ssh that leads to it."""
    process: subprocess.Popen[bytes] | None = getattr(node.gateway._io, "popen", None)
    return process


def silence_xdist(config: pytest.Config) -> None:
    """It calls every departure a crash, and most are not a case's verdict."""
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


def count_failure(config: pytest.Config, report: pytest.TestReport) -> None:
    """xdist leaves a crash out of its count for `-x`."""
    session: Any = config.pluginmanager.get_plugin("dsession")
    session._handlefailures(report)


def kill(node: Any) -> None:
    node._down = True  # Or xdist would queue a replacement.
    if process := _process(node):
        process.kill()


def examine(node: Any, black_box: str) -> tuple[Ending, Failure]:
    stack, stderr = _fetch(node, black_box)
    failure = Failure(stack=_short(stack), stderr=stderr)
    if hang := re.match(r"Timeout \((.*)\)!", stack):
        failure.detail = f"no answer after {hang[1]}"
        return "timeout", failure
    status = None
    if (process := _process(node)) and node.gateway.spec.popen:
        with suppress(subprocess.TimeoutExpired):
            status = process.wait(timeout=5)
    if status is not None and status < 0:
        failure.signal = (
            signal.Signals(-status).name if -status in set(signal.Signals) else str(-status)
        )
    elif fatal := re.match(r"Fatal Python error: (.*)", stack):
        failure.signal = fatal[1]
    if failure.signal:
        hint = ", as by the out-of-memory killer" if failure.signal == "SIGKILL" else ""
        failure.detail = f"the process was killed by {failure.signal}{hint}"
    else:
        failure.detail = "the process exited" + ("" if status is None else f" with status {status}")
    return "crash", failure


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


def _short(stack: str) -> str:
    """Without the frames of pytest, nor the threads that only serve it."""
    frames_of_pytest = re.compile(
        r"[/\\](_pytest|pluggy|xdist|execnet)[/\\]|Extension modules|<string>"
    )
    threads = (
        [line for line in thread.splitlines() if not frames_of_pytest.search(line)][:_MOST_FRAMES]
        for thread in stack.split("\n\n")
    )
    return "\n".join(line for lines in threads if len(lines) > 1 for line in lines)
