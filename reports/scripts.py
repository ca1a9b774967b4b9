"""Repro scripts in a report folder."""

import hashlib
import re
from pathlib import Path

from conformance.files import MEBIBYTE, read_text, write_atomically
from conformance.formats.results import Case

FOLDER = "repro"
SIZE_LIMIT = 64 * MEBIBYTE


def script_name(case_id: str) -> str:
    """Relative to the report folder. The digest parts ids that differ in case or punctuation."""
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", case_id)[:100].strip("-") or "case"
    digest = hashlib.sha256(case_id.encode(errors="replace")).hexdigest()[:8]
    return f"{FOLDER}/{readable}-{digest}.py"


def find_script(case: Case, folder: Path) -> Path | None:
    """A case's script, if it is there. A path or a link that leaves the folder is not followed."""
    if not case.repro:
        return None
    try:
        path = (folder / case.repro).resolve()
        return path if path.is_relative_to(folder.resolve()) and path.is_file() else None
    except (OSError, ValueError, RuntimeError):  # Too long, a null byte, or a loop of links.
        return None


def read_script(case: Case, folder: Path) -> str:
    path = find_script(case, folder)
    return read_text(path, SIZE_LIMIT) if path else ""


def save_script(case_id: str, script: str, folder: Path) -> str | None:
    """Write a script, unless it is empty. Returns the case's `repro`."""
    if not script:
        return None
    write_atomically(folder / script_name(case_id), script)
    return script_name(case_id)
