"""The processes of one audit meet in a temporary folder. This says what lies where in it."""

import os
import time
from contextlib import suppress
from pathlib import Path

BLACK_BOX, STACK = "black-box", "stack"  # The folder of a process has these, and its results.


class SharedFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.job = path / "job"
        self.opening = path / "opening"  # The folder of the process that first tries the device.
        self._joined, self._processes = path / "joined", path / "processes"

    def make(self) -> None:
        for folder in (self.opening, self._joined, self._processes):
            folder.mkdir()

    def note_joining(self) -> None:
        """Says that the calls of this process are followed."""
        with suppress(OSError):  # The audit is over, or the process then counts as unfollowed.
            (self._joined / str(os.getpid())).touch()

    def note_leaving(self) -> None:
        (self._joined / str(os.getpid())).unlink(missing_ok=True)

    def has_joined(self, pid: int) -> bool:
        return (self._joined / str(pid)).exists()

    def new_process_folder(self, *, is_main: bool) -> Path:
        """Makes one for this process. Their names sort by when they were made."""
        role = "main" if is_main else "child"
        folder = self._processes / f"{time.time_ns()}-{role}-{os.getpid()}"
        folder.mkdir()
        return folder

    def process_folders(self) -> list[Path]:
        return sorted(self._processes.iterdir())


def pid_of(process_folder: Path) -> int:
    return int(process_folder.name.rpartition("-")[2])


def is_the_main(process_folder: Path) -> bool:
    return "-main-" in process_folder.name
