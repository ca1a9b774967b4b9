"""Imports torch once, and then forks for each Python command that `launcher.py` sends it.

Run it as `server.py SOCKET torch|harness`. It prints a line when it is ready, and ends when its
standard input is closed.
"""

import atexit
import faulthandler
import gc
import importlib.util
import marshal
import multiprocessing.spawn  # noqa: F401 - It notes the real Python, to which it can pass files.
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
import threading
import types
from contextlib import redirect_stdout, suppress
from pathlib import Path

import numpy as np
import torch

SAMPLE = Path(__file__).parents[1] / "samples" / "results-1.json"
STREAMS = (0, 1, 2)


def import_the_harness():
    """xdist is left out, since it notes `sys.path` when it is imported."""
    import pytest  # noqa: F401
    import torch._dynamo  # noqa: F401

    from conformance.cli import main

    # Each run ends with a report, and the first one has to compile the templates.
    with redirect_stdout(None):
        assert main(["report", str(SAMPLE)]) == 0


def serve(address):
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address)
    listener.listen()
    gc.freeze()  # Or each fork's garbage collector would touch, and so copy, all the memory.
    print("ready", flush=True)
    children = []
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        child = os.fork()
        if child == 0:
            listener.close()
            try:
                attend_to(connection)
            finally:
                os._exit(0)
        connection.close()
        children = [each for each in (*children, child) if not os.waitpid(each, os.WNOHANG)[0]]
    for child in children:
        os.kill(child, signal.SIGTERM)
        os.waitpid(child, 0)


def attend_to(connection):
    """Runs one command in a further fork, since only a parent can learn how a process died."""
    _, streams, _, _ = socket.recv_fds(connection, 1, len(STREAMS))
    messages = connection.makefile("rb")
    command = marshal.load(messages)
    child = os.fork()
    if child == 0:
        messages.close()
        connection.close()
        take_over(streams, command)
        os._exit(run_to_the_end(command["arguments"]))
    for stream in streams:
        os.close(stream)

    def pass_on_signals():
        with suppress(OSError):
            while number := messages.read(1):
                os.kill(child, number[0])
            os.kill(child, signal.SIGKILL)  # The launcher was killed.

    signal.signal(signal.SIGTERM, lambda *_: os.kill(child, signal.SIGKILL))  # The server ends.
    threading.Thread(target=pass_on_signals, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    connection.sendall(str(status).encode())


def take_over(streams, command):
    """Makes this process look as if it had been started in the launcher's place."""
    for number, stream in zip(STREAMS, streams, strict=True):
        os.dup2(stream, number)
        os.close(stream)
    sys.stdin = sys.__stdin__ = os.fdopen(0, closefd=False)
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", 1, closefd=False)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", 1, errors="backslashreplace", closefd=False)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(command["folder"])
    os.environ.clear()
    os.environ.update(command["environment"])
    tempfile.tempdir = None
    sys.dont_write_bytecode = bool(os.environ.get("PYTHONDONTWRITEBYTECODE"))
    sys.path[:1] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    importlib.invalidate_caches()
    sys.executable = command["executable"]  # So the workers that it starts are forks too.
    # Two forks must not agree on a random number unless the harness has seeded them.
    torch.default_generator.seed()
    np.random.seed()
    sys.modules.pop("sitecustomize", None)  # A test's own takes the place of the system's.
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")


def run_to_the_end(arguments):
    """Ends as Python does, but does not free torch's objects, which takes half a second."""
    status = 0
    try:
        run(arguments)
    except SystemExit as ending:
        status = ending.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        status, sys.last_value = 1, sys.exc_info()[1]
        try:
            sys.excepthook(*sys.exc_info())
        except SystemExit as ending:  # A repro script's hook chooses the status.
            status = ending.code
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    return status


def run(arguments):
    """Understands as much of Python's command line as the tests and the harness use."""
    match arguments:
        case ["-u", *rest]:
            run(rest)
        case ["-X", "faulthandler", *rest]:
            faulthandler.enable()
            run(rest)
        case ["-c", code, *rest]:
            sys.argv = ["-c", *rest]
            sys.path.insert(0, "")
            sys.modules["__main__"] = main = types.ModuleType("__main__")
            exec(code, vars(main))
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            sys.path.insert(0, str(Path.cwd()))
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_] if Path(script).is_file():
            sys.argv = arguments
            sys.path.insert(0, str(Path(script).resolve().parent))
            runpy.run_path(script, run_name="__main__")
        case _:
            # It is not Python's own status, 1, which a test could take for a bug that was found.
            print(f"A warm Python cannot run {arguments}.", file=sys.stderr)
            sys.exit(99)


if __name__ == "__main__":
    address, imports = sys.argv[1:]
    if imports == "harness":
        import_the_harness()
    serve(address)
    os._exit(0)
