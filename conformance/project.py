"""Finds the `[tool.conformance]` table of a project."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from conformance.errors import SetupError

if TYPE_CHECKING:
    from conformance.toml import TomlFile


def project_settings(
    start: Path, *, lenient: bool = False
) -> "tuple[TomlFile | None, dict[str, Any]]":
    """The nearest pyproject.toml, if it has that table, and the table."""
    paths = (folder / "pyproject.toml" for folder in (start, *start.parents))
    try:
        path = next(filter(Path.is_file, paths), None)
        if path is None or b"conformance" not in path.read_bytes().lower():
            return None, {}
    except OSError:
        return None, {}
    from conformance.toml import TomlFile  # Not before it is needed: any pytest run gets here.

    try:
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
