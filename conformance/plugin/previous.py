"""Keeps the last run's report out of sight while this run starts.

If this run is killed, the old report must not look current. If it only had a mistyped option,
the old report must not be lost.
"""

import tempfile
from pathlib import Path

from conformance.files import explaining
from conformance.reports.folder import REPORTS
from conformance.reports.storage import JOURNAL, RESULTS


def _pairs(folder: Path) -> list[tuple[Path, Path]]:
    return [(folder / name, folder / f".{name}.previous") for name in (RESULTS, JOURNAL, *REPORTS)]


def hide(folder: Path) -> None:
    """Raises `SetupError` if the folder cannot be written."""
    with explaining("write to the report folder", folder):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        for shown, hidden in _pairs(folder):
            if shown.is_file():
                shown.replace(hidden)


def restore(folder: Path) -> None:
    for shown, hidden in _pairs(folder):
        if hidden.is_file():
            hidden.replace(shown)
