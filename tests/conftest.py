"""Warm Pythons, which save each test that needs a process the seconds that imports take.

An emulator registers itself in torch for good, and some faults kill their process, so many tests
need a process of their own. A warm Python is a program that takes the arguments of `python`, and
runs them in a fork of a server that has done the imports already. The code is in `warm/`.

A fork differs from a fresh process in a few ways. It has imported modules that nobody asked for,
and has not read the environment for them. It shares its hash seed with the other forks, gives
torch one thread, and is not the child of the process that started it. A test that is about one of
these, or about the real command line, is marked `fresh_processes`. To see whether a failure comes
from forking, run `pytest --fresh-processes`, which treats every test so.
"""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import pytest

WARM = Path(__file__).with_name("warm")


def pytest_addoption(parser):
    parser.addoption("--fresh-processes", action="store_true", help="use no warm Python")


def pytest_configure(config):
    config.addinivalue_line("markers", "fresh_processes: the test uses no warm Python")


@pytest.fixture(scope="session", autouse=True)
def _keep_bytecode():
    """Or each process would compile the harness, the suites and pytest's plugins again."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def _let_children_be_interrupted():
    """A shell has a job in the background ignore Ctrl-C, and that job's children would too."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: None)


@contextmanager
def warm_python(imports):
    """Starts a server, and gives the path of the program that stands in for `python`."""
    # The path of a socket has to be shorter than those of pytest's temporary folders.
    with tempfile.TemporaryDirectory(prefix="warm-") as folder:
        address, python = f"{folder}/socket", Path(folder, "python")
        launch = [sys.executable, "-IS", str(WARM / "launcher.py"), address, str(python)]
        python.write_text(f'#!/bin/sh\nexec {shlex.join(launch)} "$@"\n')
        python.chmod(0o755)
        # A fork cannot use its parent's pool of threads.
        env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": ""}
        command = [sys.executable, WARM / "server.py", address, imports]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        # In a session of its own it misses Ctrl-C, and so lives to end its forks.
        server = subprocess.Popen(command, cwd=folder, env=env, start_new_session=True, **pipes)
        with server:
            assert server.stdout.readline() == b"ready\n"
            yield str(python)


@pytest.fixture(scope="session")
def _warm_pythons():
    """Each server starts when a test first needs it, and serves until the tests end."""
    with ExitStack() as servers:
        yield cache(lambda imports: servers.enter_context(warm_python(imports)))


@pytest.fixture
def python_with(request, _warm_pythons):
    """Gives the path of a Python that has imported "torch", or the "harness" as well.

    The second also has OpInfo and Dynamo. Scripts get the first, so that they fail if they leave
    out an import.
    """
    is_marked = request.node.get_closest_marker("fresh_processes")
    if is_marked or request.config.getoption("--fresh-processes"):
        return lambda imports: sys.executable
    return _warm_pythons
