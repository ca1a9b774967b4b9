"""Finds the `[tool.conformance]` table of a project."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from conformance.errors import SetupError
from conformance.files import TOML_SIZE_LIMIT, read_text

if TYPE_CHECKING:
    from conformance.files.toml import TomlFile


def project_settings(
    start: Path, *, lenient: bool = False
) -> "tuple[TomlFile | None, dict[str, Any]]":
    """Returns the nearest pyproject.toml, if it has that table, and the table.

    `lenient` takes a file that cannot be read for one with no table. It is for asking whether a
    pytest run is ours at all.
    """
    paths = (folder / "pyproject.toml" for folder in (start, *start.parents))
    if (path := next(filter(os.path.lexists, paths), None)) is None:
        return None, {}
    try:
        if "conformance" not in read_text(path, TOML_SIZE_LIMIT).lower():
            return None, {}
        from conformance.files.toml import TomlFile

        file = TomlFile.read(path)
        tools = file.parse().get("tool")
        for name, table in tools.items() if isinstance(tools, dict) else ():
            if name.lower() == "conformance" and isinstance(table, dict):
                return file, table
            if name.lower() == "conformance":
                raise file.error(("tool", name), "write the settings under [tool.conformance]")
        return None, {}
    except SetupError:
        if lenient:
            return None, {}
        raise
