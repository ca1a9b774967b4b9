"""Writes a revised baseline over the old text, so that comments stay with their entries.

tomlkit is slow, and gives the comment above a table to the table before. So the text is cut
into one block per table, and only the blocks that change go through tomlkit.
"""

import bisect
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import tomli
import tomlkit
from tomlkit.items import Array

from conformance.errors import SetupError
from conformance.files import MEBIBYTE, TOML_SIZE_LIMIT, write_atomically
from conformance.files.toml import TomlFile
from conformance.gate.baseline import Baseline, Entry, parse_baseline
from conformance.gate.skips import Skip

PREAMBLE = "# Known failures. Give each a reason: --update-baseline keeps reasons and comments.\n"
INVENTORY_NOTE = "# The cases that were judged. --update-baseline rewrites everything below.\n"
LINE_WIDTH = 100

_HEADER = re.compile(r"""\s*\[\[?\s*["']?((known|skips)["']?\s*\]\]|inventory\b)""", re.IGNORECASE)
_BLANK = msgspec.to_builtins(Entry(cases=("",)))
_ID_KEYS = {"severity": "case", "unchecked": "cases"}  # In the lists that hold figures of cases.


def save(path: Path, old: Baseline | None, new: Baseline, origins: list[int | None]) -> Baseline:
    """Writes `new` over `old`, and returns it as read back. `origins` is as `revise` gives it."""
    file = TomlFile.read(path) if path.exists() else TomlFile(path, "")
    text = _rewrite(file, old, new, origins)
    if len(text.encode()) > TOML_SIZE_LIMIT:
        raise SetupError(f"{path} would outgrow the limit of {TOML_SIZE_LIMIT // MEBIBYTE} MiB")
    written = parse_baseline(TomlFile(path, text))  # Never write what could not be read back.
    if text != file.text:
        write_atomically(path.resolve(), text)  # Resolved, so that a link stays a link.
    return written


def _rewrite(file: TomlFile, old: Baseline | None, new: Baseline, origins: list[int | None]) -> str:
    head, *blocks = _blocks(file.text)
    tables_in = [(block, set(map(str.lower, tomli.loads(block)))) for block in blocks]
    entries = [block for block, keys in tables_in if "known" in keys]
    skip_blocks = [block for block, keys in tables_in if "skips" in keys]
    known, skips = (old.known, old.skips) if old else ((), ())
    if len(entries) != len(known) or "inventory" in tomli.loads(head):
        raise SetupError(f"{file.path}: to update it, write each entry as a [[known]] table")
    if len(skip_blocks) != len(skips):
        raise SetupError(f"{file.path}: to update it, write each skip as a [[skips]] table")
    parts = [_edit(head or PREAMBLE, _head(old) if old else {}, _head(new))]
    for entry, origin in zip(new.known, origins, strict=True):
        if origin is None:
            parts.append("[[known]]\n" + _edit("", {}, _fields(entry)))
        else:
            before = _fields(known[origin])
            if before.get("harness", "") not in entries[origin]:  # The migration has added it.
                del before["harness"]
            parts.append(_edit(entries[origin], before, _fields(entry)))
    parts += _skip_blocks(new.skips, dict(zip(skips, skip_blocks, strict=True)))
    tables = [
        f"[inventory.{tomlkit.key(suite).as_string()}]\n"
        + _edit("", {}, msgspec.to_builtins(cases))
        for suite, cases in new.inventory.items()
    ]
    parts.append(INVENTORY_NOTE + "\n".join(tables))
    return "\n\n".join(part.strip("\n") for part in parts) + "\n"


def _skip_blocks(skips: Sequence[Skip], old_blocks: Mapping[Skip, str]) -> Iterator[str]:
    by_scope = {skip.scope: skip for skip in reversed(list(old_blocks))}
    for skip in skips:
        if old := (skip if skip in old_blocks else by_scope.get(skip.scope)):
            yield _edit(old_blocks[old], _skip_fields(old), _skip_fields(skip))
        else:  # There may be thousands, so they do not go through tomlkit's parser.
            pairs = (f"{key} = {_source(value)}" for key, value in _skip_fields(skip).items())
            yield "\n".join(["[[skips]]", *pairs])


def _skip_fields(skip: Skip) -> dict[str, Any]:
    fields = msgspec.to_builtins(skip).items()
    return {key: value for key, value in fields if value or key == "reason"}


def _blocks(text: str) -> Iterator[str]:
    """Yields the text before the first table, then each table with the comments above it."""
    lines: list[str] = []
    for line in text.split("\n"):
        if _HEADER.match(line) and _is_whole("".join(lines)):
            cut = _start_of_comments(lines)
            yield "".join(lines[:cut])
            lines = lines[cut:]
        if line + "\n" != INVENTORY_NOTE:
            lines.append(line + "\n")
    yield "".join(lines) if text else ""


def _is_whole(text: str) -> bool:
    """Tells whether the text parses. If it ends inside a string, what follows is no header."""
    try:
        tomli.loads(text)
    except tomli.TOMLDecodeError:
        return False
    return True


def _start_of_comments(lines: Sequence[str]) -> int:
    """Closing comments belong to the next table, but for those above a blank line."""
    start = len(lines)
    while start and lines[start - 1].lstrip()[:1] in ("", "#"):
        start -= 1
    while start < len(lines) and not _is_whole("".join(lines[:start])):
        start += 1
    return next((at for at in range(start, len(lines)) if lines[at].isspace()), start)


def _head(baseline: Baseline) -> dict[str, Any]:
    keys = ("format", "device", "emulated", "level", "seed")
    return {key: value for key in keys if (value := getattr(baseline, key)) is not None}


def _fields(entry: Entry) -> dict[str, Any]:
    """Picks what to write: whatever is not a default, and what a reader looks for even if it is."""
    fields = msgspec.to_builtins(entry).items()
    return {k: value for k, value in fields if k in ("outcome", "reason") or value != _BLANK[k]}


def _edit(text: str, before: Mapping[str, Any], after: Mapping[str, Any]) -> str:
    """Changes only the keys whose values differ."""
    if before == after:
        return text
    document = tomlkit.parse(text.rstrip() + "\n" if text else "")
    tables = [v[0] for key, v in document.items() if key.lower() in ("known", "skips") and v]
    table: Any = tables[0] if tables else document
    spelling = {key.lower(): key for key in table}
    for name in before.keys() - after.keys():
        table.pop(spelling.get(name, name), None)
    for name, value in after.items():
        key = spelling.get(name, name)
        if before.get(name) == value:
            continue
        if name in _ID_KEYS:
            table[key] = _figures_item(value, _ID_KEYS[name])
        elif isinstance(array := table.get(key), Array) and "#" in array.as_string():
            _edit_array(array, value)
        else:
            table[key] = _item(value)
    return tomlkit.dumps(document)


def _edit_array(array: Array, values: Sequence[str]) -> None:
    for index in reversed(range(len(array))):
        if array[index] not in values:
            del array[index]
    for value in values:
        if value not in array:
            array.insert(bisect.bisect(list(array), value), value)


def _figures_item(rows: Sequence[Mapping[str, Any]], id_key: str) -> Any:
    """Writes one row to a line, with its id first."""
    lines = []
    for row in rows:
        pairs = [f"{id_key} = {_string(row[id_key]).as_string()}"]
        # A share of zero is the default. An error of 0, which is an integer, is a power of ten.
        texts = {key: str(value).lower() for key, value in row.items() if key != id_key}
        pairs += [f"{key} = {text}" for key, text in texts.items() if text != "0.0"]
        lines.append(f"    {{ {', '.join(pairs)} }},\n")
    return tomlkit.value(f"[\n{''.join(lines)}]")


def _item(value: Any) -> Any:
    if isinstance(value, str):
        return _string(value)
    if isinstance(value, dict):
        pairs = (f"{_string(k).as_string()} = {_string(v).as_string()}" for k, v in value.items())
        return tomlkit.value("{ " + ", ".join(pairs) + " }")
    return tomlkit.value(_source(value)) if isinstance(value, tuple | list) else value


def _source(value: str | Sequence[str]) -> str:
    if isinstance(value, str):
        return str(_string(value).as_string())
    items = list(map(_source, value))
    # Ids go one to a line, so that a diff shows which came and went.
    if any("/" in item for item in items) or sum(map(len, items)) > LINE_WIDTH:
        return "[\n" + "".join(f"    {item},\n" for item in items) + "]"
    return f"[{', '.join(items)}]"


def _string(text: str) -> Any:
    return tomlkit.string(text.encode(errors="backslashreplace").decode())
