"""Reads TOML that people write into a typed model, with the line and cause of each error."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import tomli
from msgspec import inspect

from conformance.errors import SetupError, unknown
from conformance.files import TOML_SIZE_LIMIT, read_text

Model = TypeVar("Model")
Location = tuple[str | int, ...]  # Keys and indices from the top of the document.


@dataclass(frozen=True)
class TomlFile:
    path: Path
    text: str

    @classmethod
    def read(cls, path: Path) -> "TomlFile":
        return cls(path, read_text(path, TOML_SIZE_LIMIT))

    def parse(self) -> dict[str, Any]:
        try:
            return tomli.loads(self.text)
        except tomli.TOMLDecodeError as error:
            # Quoted, since the culprit may be invisible, like a pasted no-break space.
            found = self.text[error.pos :].partition("\n")[0][:30]
            cause = f"{error.msg} at {found!r}" if found else error.msg
            raise SetupError(f"{self.path}:{error.lineno}: not valid TOML: {cause}") from None
        except (RecursionError, ValueError) as error:
            raise SetupError(f"{self.path}: not valid TOML: {error}") from None

    def convert(self, data: dict[str, Any], model: type[Model]) -> Model:
        try:
            tidied = self._tidy(data, inspect.type_info(model), ())
            return msgspec.convert(tidied, model, strict=False)  # A number may be in quotes.
        except msgspec.ValidationError as error:
            cause, _, path = str(error).partition(" - at `$")
            steps = re.findall(r"\.([\w-]+)|\[(\d+)\]", path)
            location = tuple(key or int(index) for key, index in steps)
            key = next((f"`{key}`: " for key, _ in reversed(steps) if key), "")
            if own := re.match(r"`(\w+)`: ", cause):  # A model's own check names its key.
                location, key = (*location, own[1]), ""
            cause = cause.replace("Object missing required field", "missing the key")
            cause = cause.replace(r"Expected `str` matching regex '\\S'", "must not be empty")
            raise self.error(location, key + cause) from None

    def error(self, location: Location, cause: object) -> SetupError:
        return SetupError(f"{self.path}:{self._line(location)}: {cause}")

    def _line(self, location: Location) -> int:
        """Finds the line of a value, or of what encloses it. The parser keeps no positions."""
        start, headers = 0, list[int]()
        for step in location:
            if isinstance(step, int):
                start = headers[step] if step < len(headers) else start
                continue
            key = re.compile(
                rf"^(?:[^#\n]*?[ \t\[{{,.])??[\"']?{re.escape(step)}[\"']?\s*[=\].]", re.M
            )
            table = re.compile(rf"^[ \t]*\[\[\s*{re.escape(step)}\s*\]\]", re.M)
            headers = [match.start() for match in table.finditer(self.text, start)]
            start = found.start() if (found := key.search(self.text, start)) else start
        return self.text.count("\n", 0, start) + 1

    def _tidy(self, value: Any, kind: inspect.Type, at: Location) -> Any:
        """Forgives letter case and a lone item for a list. Suggests a match for a wrong name."""
        match kind, value:
            case inspect.UnionType(types=(first, *_)), _:
                return self._tidy(value, first, at)
            case inspect.LiteralType(values=names), str():
                return self._choose("value", value, [str(name) for name in names], at)
            case inspect.VarTupleType(item_type=item), _:
                items = value if isinstance(value, list) else [value]
                return [self._tidy(each, item, (*at, index)) for index, each in enumerate(items)]
            case inspect.DictType(value_type=item), dict():
                return {key: self._tidy(each, item, (*at, key)) for key, each in value.items()}
            case inspect.StructType(fields=fields), dict():
                kinds = {field.encode_name: field.type for field in fields}
                tidied = {}
                for key, each in value.items():
                    name = self._choose("key", key, list(kinds), (*at, key))
                    if name in tidied:
                        raise self.error((*at, key), f"`{name}` is given twice")
                    tidied[name] = self._tidy(each, kinds[name], (*at, key))
                return tidied
        return value

    def _choose(self, what: str, name: str, names: list[str], at: Location) -> str:
        if (tidied := name.strip().lower()) in names:
            return tidied
        raise self.error(at, unknown(what, name, names))
