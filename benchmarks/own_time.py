"""Times the part of a run that is the device's own: uploads, views, calls and downloads."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

from conformance.devices.emulation import copies
from conformance.engine import executors
from conformance.program.data import TensorSpec


class Stopwatch:
    """Adds up the time inside the functions that it wraps, and counts no moment twice."""

    def __init__(self) -> None:
        self.seconds, self._is_running = 0.0, False

    def timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if self._is_running:
                return function(*args, **kwargs)
            self._is_running, start = True, time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                self.seconds += time.perf_counter() - start
                self._is_running = False

        return call


@contextmanager
def own_time(*, with_guards: bool) -> Iterator[Stopwatch]:
    """Times the emulated device. `with_guards` adds the assertions that a repro script makes too.

    Without them, only the transfers that read the inputs back count.
    """
    watch, real_bind, real_view_of = Stopwatch(), executors.bind, TensorSpec.view_of
    timed_view_of = watch.timed(real_view_of)

    def bind(*arguments: Any) -> Any:
        function, args, kwargs = real_bind(*arguments)
        return watch.timed(function), args, kwargs

    def view_of(spec: TensorSpec, storage: torch.Tensor, **options: Any) -> torch.Tensor:
        return (real_view_of if storage.is_cpu else timed_view_of)(spec, storage, **options)

    steps = [(executors, "_copy_to"), (executors, "_download")]
    guards = [(executors, "_violations"), (executors.InputCache, "are_intact")]
    steps += guards if with_guards else [(copies, "to_copy")]
    with ExitStack() as patches:
        for owner, name in steps:
            patches.enter_context(mock.patch.object(owner, name, watch.timed(getattr(owner, name))))
        patches.enter_context(mock.patch.object(executors, "bind", bind))
        patches.enter_context(mock.patch.object(TensorSpec, "view_of", view_of))
        yield watch
