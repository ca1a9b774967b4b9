"""Puts a dispatch mode into every thread, though torch lets a thread change only its own."""

import _thread
import ctypes
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate, chain, repeat, takewhile
from typing import Any
from unittest import mock

from conformance.devices import following_private
from conformance.devices.following_private import Follow

_POINTER = ctypes.c_void_p
_modes: list[Follow] = []  # Those that each thread is to have.
_this_thread = threading.local()


@contextmanager
def in_every_thread(mode: Follow) -> Iterator[None]:
    """Covers this thread, those that are running, and those that start inside the block."""
    start, start_new = threading.Thread.start, _thread.start_new_thread

    def start_thread(thread: threading.Thread) -> None:
        vars(thread)["run"] = _after_catching_up(thread.run)
        start(thread)

    def start_function(function: Callable[..., Any], *args: Any) -> int:
        return start_new(_after_catching_up(function), *args)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(threading.Thread, "start", start_thread))
        stack.enter_context(mock.patch.object(_thread, "start_new_thread", start_function))
        _modes.append(mode)
        try:
            _update_every_thread()
            yield
        finally:
            _modes.remove(mode)
            _update_every_thread()


def modes_to_have() -> list[Follow]:
    return list(_modes)


def _after_catching_up(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        following_private.set_following(_modes, on_top=False)
        return function(*args, **kwargs)

    return run


def _update_every_thread() -> None:
    if len(sys._current_frames()) > 1:
        own = sys.gettrace()
        _this_thread.is_updating = True
        _trace_every_thread()
        sys.settrace(own)
        _this_thread.is_updating = False
    following_private.set_following(_modes, on_top=True)


def _catch_up(*_: object) -> int:
    """As a trace function, it runs in a thread before that thread's next line of Python."""
    if not getattr(_this_thread, "is_updating", False):
        sys.settrace(threading.gettrace())
        # Low down, so that a `with` block that is open there takes its own mode off.
        following_private.set_following(_modes, on_top=False)
    return 0


# A thread may wake long after the audit, so this must never be freed.
_TRACER = ctypes.PYFUNCTYPE(ctypes.c_int, _POINTER, _POINTER, ctypes.c_int, _POINTER)(_catch_up)


def _trace_every_thread() -> None:
    """Python's own `settrace` reaches only the frames that begin later, so this uses its C API."""

    def function(name: str, arguments: int) -> Any:
        return ctypes.PYFUNCTYPE(_POINTER, *[_POINTER] * arguments)((name, ctypes.pythonapi))

    tracer = ctypes.cast(_TRACER, _POINTER)
    if sys.version_info >= (3, 12):
        function("PyEval_SetTraceAllThreads", 2)(tracer, None)
        return
    interpreter = function("PyInterpreterState_Get", 0)()
    first = map(function("PyInterpreterState_ThreadHead", 1), [interpreter])
    states = takewhile(
        bool, accumulate(chain(first, repeat(None)), function("PyThreadState_Next", 2))
    )
    # No bytecode runs in this loop, so no other thread does, and none can end under it.
    deque(map(function("_PyEval_SetTrace", 3), states, repeat(tracer), repeat(None)), maxlen=0)
