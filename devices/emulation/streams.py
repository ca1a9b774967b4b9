"""Streams and events. Every op has finished when it returns, so there is never a wait."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from conformance.devices.emulation import cards, chips

_thread = threading.local()


def drain() -> None:
    """What every `synchronize` ends in. No work is ever left to wait for."""


class Event:
    def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
        self.enable_timing = enable_timing
        self.recorded_at: float | None = None

    def record(self, stream: "Stream | None" = None) -> None:
        self.recorded_at = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        """In milliseconds."""
        if not (self.enable_timing and end_event.enable_timing):
            raise ValueError("Both events must be created with enable_timing=True")
        if self.recorded_at is None or end_event.recorded_at is None:
            raise ValueError("Both events must be recorded before calculating elapsed time")
        return (end_event.recorded_at - self.recorded_at) * 1000

    def query(self) -> bool:
        return True

    def wait(self, stream: "Stream | None" = None) -> None:
        """Return at once."""

    def synchronize(self) -> None:
        drain()


class Stream:
    def __init__(self, device: cards.DeviceLike = None, priority: int = 0) -> None:
        self.device_index = cards.index_of(device)
        self.device = torch.device(chips.installed.type, self.device_index)
        self.priority = priority

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def wait_event(self, event: Event) -> None:
        """Return at once."""

    def wait_stream(self, stream: "Stream") -> None:
        """Return at once."""

    def synchronize(self) -> None:
        drain()


_default_of = cache(Stream)


def default_stream(device: cards.DeviceLike = None) -> Stream:
    return _default_of(cards.index_of(device))


def current_stream(device: cards.DeviceLike = None) -> Stream:
    return getattr(_thread, f"card{cards.index_of(device)}", None) or default_stream(device)


def set_stream(stream: Stream) -> None:
    cards.select(stream.device_index)
    setattr(_thread, f"card{stream.device_index}", stream)


@contextmanager
def stream(stream: Stream | None) -> Iterator[None]:
    """Make a stream, and its card, current."""
    chosen = stream or current_stream()
    previous = current_stream(chosen.device)
    with cards.selected(chosen.device):
        set_stream(chosen)
        try:
            yield
        finally:
            set_stream(previous)
