"""A vendor's declarations: reading them from TOML, and finding those that proved untrue."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, get_args

import msgspec

from conformance.declarations import Declarations, Float8Name
from conformance.errors import unknown
from conformance.results import Case
from conformance.toml import Location, TomlFile

DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex32", "complex64", "complex128"),
    *get_args(Float8Name),
)
ALIASES = {  # Torch's own.
    "short": "int16",
    "int": "int32",
    "long": "int64",
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "chalf": "complex32",
    "cfloat": "complex64",
    "cdouble": "complex128",
}


def load_declarations(path: Path) -> Declarations:
    file = TomlFile.read(path)
    declared: dict[str, Any] = msgspec.to_builtins(file.convert(file.parse(), Declarations))
    for table in ("unsupported", "tolerances"):
        for index, scope in enumerate(declared[table]):
            at = (table, index, "dtypes")
            scope["dtypes"] = [_dtype(name, file, at) for name in scope["dtypes"]]
            scope["ops"] = [_op(name) for name in scope["ops"]]
    return msgspec.convert(declared, Declarations)


def _dtype(spelling: str, file: TomlFile, at: Location) -> str:
    name = spelling.strip().lower().removeprefix("torch.")
    if name not in DTYPES and name not in ALIASES:
        raise file.error(at, unknown("dtype", spelling, DTYPES))
    return ALIASES.get(name, name)


def _op(spelling: str) -> str:
    return spelling.strip().removeprefix("torch.").removeprefix("aten::")


def untrue_declarations(cases: Iterable[Case]) -> Iterator[str]:
    """A deviation need only show somewhere. What is unsupported must be refused everywhere."""
    held: set[str] = set()
    broken: dict[str, list[str]] = defaultdict(list)
    for case in cases:
        for name, holds in case.declared.items():
            if holds:
                held.add(name)
            else:
                broken[name].append(case.id)
    for name, ids in sorted(broken.items()):
        if name not in held or name.startswith("unsupported: "):
            yield f"the declaration '{name}' proved untrue, as in {min(ids)}"
