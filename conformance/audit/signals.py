"""Has a script's signal handlers wait until an op has returned, as they do when it runs alone.

An audit runs Python in the middle of an op. An error that a handler raised there would be taken
for the device's or the audit's, and would never reach the script.
"""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

# It runs the action at once, or else when the call that is under way has ended.
BetweenCalls = Callable[[Callable[[], object]], None]


@dataclass
class _Waiting:
    handler: Callable[..., object]
    between_calls: BetweenCalls

    def __call__(self, *given: object) -> None:
        self.between_calls(partial(self.handler, *given))


@contextmanager
def handling_signals(between_calls: BetweenCalls) -> Iterator[None]:
    install, installed = signal.signal, signal.getsignal

    def own(handler: Any) -> Any:
        return handler.handler if isinstance(handler, _Waiting) else handler

    def waiting(handler: Any) -> Any:
        # Ctrl-C must not wait, and nothing here catches its error.
        must_wait = callable(handler) and handler is not signal.default_int_handler
        return _Waiting(handler, between_calls) if must_wait else handler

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
