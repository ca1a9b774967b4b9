"""Defines what a worker tells the controller, and the xdist channel that carries it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from conformance.formats.results import AtenOps, Case, DeviceInfo, Failure
from conformance.plugin.assignment import Assignment


class _Message(msgspec.Struct, tag=True):
    pass


class Born(_Message):
    black_box: str  # The folder, on the worker's host, that will hold its last words.


class Probing(_Message):
    feature: str


class Ready(_Message):
    device: DeviceInfo
    selected: int
    all_aten_ops: AtenOps | None
    warning: str  # About the versions, or empty.
    order: list[tuple[str, str]] = []  # With a budget: the id and the op of each case.


class Started(_Message):
    node_id: str
    case: Case


class Calling(_Message):
    """A worker sends this only for a suspect, before each of its calls."""

    failure: Failure
    script: str


class Finished(_Message):
    case: Case
    script: str


class LeftOut(_Message):
    """The budget ran out before a case that had started could finish."""

    case: Case


Message = Born | Probing | Ready | Started | Calling | Finished | LeftOut


class Turn(NamedTuple):
    """Tells a worker with a budget which case to run next."""

    position: int  # Among the collected cases.
    seed: int | None = None  # A new one, if the case has run with the run's own.
    seconds_left: float = math.inf


def pack(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # A device's message may hold a lone surrogate.
        return msgspec.json.encode(_escaped(msgspec.to_builtins(value)))


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {_escaped(key): _escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(item) for item in value]
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def unpack(data: bytes) -> Message:
    message: Message = msgspec.json.decode(data, type=Message)
    return message


class WorkerLink:
    """Holds a worker's end of the channel. Only turns and new suspects come the other way."""

    def __init__(self, workerinput: dict[str, Any]) -> None:
        self._channel = workerinput["conformance_channel"]
        self.assignment = msgspec.json.decode(workerinput["conformance"], type=Assignment)
        self.suspects = set(self.assignment.suspects)

    def listen(self, on_turn: Callable[[Turn], None]) -> None:
        def receive(word: str | tuple[Any, ...]) -> None:
            if isinstance(word, str):
                self.suspects.add(word)
            else:
                on_turn(Turn(*word))

        self._channel.setcallback(receive)

    def send(self, message: Message) -> None:
        self._channel.send(pack(message))
