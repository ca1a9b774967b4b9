"""Reading a vendor's declarations file."""

from pathlib import Path

from conformance.declarations import Declarations
from conformance.toml import TomlFile


def load_declarations(path: Path) -> Declarations:
    file = TomlFile.read(path)
    return file.convert(file.parse(), Declarations)
