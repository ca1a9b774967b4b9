"""Has a script's signal handlers wait until an op has returned, as they do when it runs alone.

An audit runs Python in the middle of an op. An error that a handler raised there would be taken
for the device's or the audit's, and would never reach the script.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock


class _Hold(threading.local):
    """Handlers wait inside a `with` block of this, and run when the outermost block ends."""

    def __init__(self) -> None:
        self.depth = 0
        self.waiting: list[Callable[[], object]] = []

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1
        self.run_what_waits()

    def run_what_waits(self) -> None:
        while self.waiting and not self.depth:
            self.waiting.pop(0)()


signals_held = _Hold()


@dataclass
class _Waiting:
    handler: Callable[..., object]

    def __call__(self, *given: object) -> None:
        signals_held.waiting.append(partial(self.handler, *given))
        signals_held.run_what_waits()


@contextmanager
def handling_signals() -> Iterator[None]:
    """Makes each handler that is set, now or in the block, obey `signals_held`."""
    install, installed = signal.signal, signal.getsignal

    def own(handler: Any) -> Any:
        return handler.handler if isinstance(handler, _Waiting) else handler

    def waiting(handler: Any) -> Any:
        # Ctrl-C must not wait, and nothing here catches its error.
        must_wait = callable(handler) and handler is not signal.default_int_handler
        return _Waiting(handler) if must_wait else handler

    def change_all(change: Callable[[Any], Any]) -> None:
        for number in signal.valid_signals():
            if (changed := change(handler := installed(number))) is not handler:
                with suppress(ValueError):  # Only the main thread may.
                    install(number, changed)

    change_all(waiting)
    try:
        with (
            mock.patch("signal.signal", lambda n, handler: own(install(n, waiting(handler)))),
            mock.patch("signal.getsignal", lambda number: own(installed(number))),
        ):
            yield
    finally:
        change_all(own)
