"""Defines what a worker tells the controller, and the xdist channel that carries it."""

from typing import Any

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


Message = Born | Probing | Ready | Started | Calling | Finished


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
    """Holds a worker's end of the channel. Only the ids of new suspects come the other way."""

    def __init__(self, workerinput: dict[str, Any]) -> None:
        self._channel = workerinput["conformance_channel"]
        self.assignment = msgspec.json.decode(workerinput["conformance"], type=Assignment)
        self.suspects = set(self.assignment.suspects)
        self._channel.setcallback(self.suspects.add)

    def send(self, message: Message) -> None:
        self._channel.send(pack(message))
