"""The black box is a file that names an audited script's latest call, even after a crash."""

import mmap
import struct
import time
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import msgspec

from conformance.formats.results import Case, Failure, Where

_SIZE = 2**16
# It starts with the stage and the time, and then has the length of the call's description.
_HEAD, _LENGTH = struct.Struct("<Bd"), struct.Struct("<I")
_START = _HEAD.size + _LENGTH.size
_PROBLEM_SIZE = 2**13  # Bytes, after all the rest.

Stage = Literal[
    "device",  # The call is running, or its tensors are being read.
    "compiled",  # It is a compiled graph, which may first compile and tune itself for long.
    "waiting",  # It is a collective, which may rightly wait for ever.
    "judging",
    "repeating",  # It was wrong, and the device is making calls like it.
    "script",  # It has returned.
]
_STAGES: tuple[Stage, ...] = get_args(Stage)
_Call = tuple[Case, Failure, Where]


class Latest(NamedTuple):
    """Describes the latest call that the script has begun."""

    stage: Stage
    case: Case
    failure: Failure  # It describes the call.
    where: Where
    time: float  # It tells one write from the next.


Described = tuple[msgspec.Raw, msgspec.Raw]


def encoded(case: Case, failure: Failure) -> Described:
    """Encodes them once, for the many calls that share them."""
    return msgspec.Raw(msgspec.json.encode(case)), msgspec.Raw(msgspec.json.encode(failure))


class BlackBox:
    """Writing to it costs no system call."""

    def __init__(self, path: Path) -> None:
        self._where: Where | None = None
        with path.open("a+b") as file:
            # On a full disk, the first write to a hole in a mapped file would kill the process.
            file.write(bytes(max(_SIZE + _PROBLEM_SIZE - file.tell(), 0)))
            file.flush()
            self._memory = mmap.mmap(file.fileno(), _SIZE + _PROBLEM_SIZE)

    def write_problem(self, text: str) -> None:
        """Says why the audit cannot start or cannot save, which needs no room on any disk."""
        data = text.encode(errors="backslashreplace")[:_PROBLEM_SIZE]
        self._memory[_SIZE:] = data.ljust(_PROBLEM_SIZE, b"\0")

    def read_problem(self) -> str:
        return self._memory[_SIZE:].rstrip(b"\0").decode(errors="replace")

    def write(self, stage: Stage, described: Described, where: Where) -> None:
        if where is not self._where:  # Else only the stage of the same call has changed.
            data, self._where = msgspec.json.encode((*described, where))[: _SIZE - _START], where
            self._memory[_HEAD.size : _START + len(data)] = _LENGTH.pack(len(data)) + data
        _HEAD.pack_into(self._memory, 0, _STAGES.index(stage), time.monotonic())

    def read(self) -> Latest | None:
        """Gives None before the first call, or in the middle of a write."""
        stage, when = _HEAD.unpack_from(self._memory)
        (length,) = _LENGTH.unpack_from(self._memory, _HEAD.size)
        try:
            call = msgspec.json.decode(self._memory[_START : _START + length], type=_Call)
        except (msgspec.DecodeError, UnicodeError):
            return None
        return Latest(_STAGES[stage], *call, when)
