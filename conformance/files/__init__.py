"""Reads and writes whole files, with errors that a user can act on."""

import errno
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from conformance.errors import SetupError

MEBIBYTE = 2**20
TOML_SIZE_LIMIT = 16 * MEBIBYTE  # Many times the baseline of a run of 200,000 cases.


@contextmanager
def explaining(action: str, path: Path | str) -> Iterator[None]:
    """Turns an error of the file system into a `SetupError`."""
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = ". Free some space there, or choose another disk." if is_full else ""
        raise SetupError(f"cannot {action} {path}: {error.strerror or error}{remedy}") from None


def read_bytes(path: Path, limit: int) -> bytes:
    with explaining("read", path), path.open("rb") as file:
        data = b"" if (size := path.stat().st_size) > limit else file.read(limit + 1)
    if max(size, len(data)) > limit:
        raise SetupError(f"{path} is larger than the limit of {limit // MEBIBYTE} MiB")
    return data


def read_text(path: Path, limit: int) -> str:
    """Reads the text of a file in any Unicode encoding, with Unix line ends."""
    data = read_bytes(path, limit)
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}:{line}: not UTF-8 text. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def check_writable(path: Path) -> None:
    """Raises now what `write_atomically` would raise later, and leave nothing behind."""
    with explaining("write", path):
        folder = next(parent for parent in path.resolve().parents if parent.exists())
        try_writing_in(folder)


def try_writing_in(folder: Path) -> None:
    """Raises `OSError` if no byte can be written there. A full disk still takes an empty file."""
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        file.write(b"?")


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replaces a file so that a reader sees all of the old one, or all of the new."""
    write_together({path: content})


def write_together(contents: Mapping[Path, str | bytes]) -> None:
    """Replaces several files. If the disk has no room for all of them, each stays as it was."""
    scratches = {path: path.with_name(f".{path.name}.{os.getpid()}.tmp") for path in contents}
    with ExitStack() as cleanup:
        for path, content in contents.items():
            if isinstance(content, str):
                content = content.encode(errors="backslashreplace")
            cleanup.callback(_remove, scratches[path])
            with explaining("write", path):
                path.parent.mkdir(parents=True, exist_ok=True)
                scratches[path].write_bytes(content)
                if path.exists():
                    shutil.copymode(path, scratches[path])
        for path, scratch in scratches.items():
            with explaining("write", path):
                scratch.replace(path)


def _remove(path: Path) -> None:
    with suppress(OSError):  # It has been renamed, or could never be made.
        path.unlink()
