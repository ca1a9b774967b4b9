"""`results.json` and its journal, to and from bytes."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from conformance.errors import SetupError
from conformance.files import MEBIBYTE, explaining, read_bytes
from conformance.formats.migration import migrate_results
from conformance.formats.results import FORMAT, Case, Results

RESULTS = "results.json"
JOURNAL = "cases.jsonl"
SIZE_LIMIT = 512 * MEBIBYTE


class _Versioned(msgspec.Struct):
    format: int


class _Script(msgspec.Struct, gc=False):
    id: str
    repro: str | None = None


class _Scripts(msgspec.Struct):
    cases: list[_Script]


def encode(value: object) -> bytes:
    """One line of JSON."""
    try:
        return msgspec.json.encode(value) + b"\n"
    except UnicodeEncodeError:  # A lone surrogate, as from a driver's undecodable message.
        text = json.dumps(msgspec.to_builtins(value), ensure_ascii=False)
        return text.encode(errors="replace") + b"\n"


def locate(path: Path) -> Path:
    """The results file, given it or its report folder."""
    with explaining("read", path):
        return path / RESULTS if path.is_dir() else path


def read_results(path: Path) -> Results:
    """Read a results file, with the cases that a killed run left in its journal."""
    path = locate(path)
    results = _decode(path)
    journal = path.with_name(JOURNAL)
    if path.name == RESULTS and results.run.incomplete and not results.cases and journal.exists():
        results = replace(results, cases=_read_journal(journal))
    return migrate_results(results)


def read_script_names(folder: Path) -> dict[str, str]:
    """Gives each case's `repro` by its id, in a fraction of the time that all results take."""
    cases: Sequence[_Script | Case] = []
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        cases = msgspec.json.decode(read_bytes(locate(folder), SIZE_LIMIT), type=_Scripts).cases
    # With none, it may be a journal that has them, or a file in another encoding.
    return {case.id: case.repro for case in cases or read_results(folder).cases if case.repro}


def _decode(path: Path) -> Results:
    data = read_bytes(path, SIZE_LIMIT)
    try:
        encoding = json.detect_encoding(data)
        source = data if encoding == "utf-8" else data.decode(encoding)
        if (version := msgspec.json.decode(source, type=_Versioned).format) > FORMAT:
            raise SetupError(
                f"{path} has results format {version}, and this version reads up to {FORMAT}. "
                "Upgrade device-conformance."
            )
        return msgspec.json.decode(source, type=Results)
    except msgspec.ValidationError as error:
        raise SetupError(f"{path} is not a conformance results file: {error}") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise SetupError(f"{path} is cut short, or is not JSON: {error}") from None


def _read_journal(path: Path) -> list[Case]:
    *lines, last = read_bytes(path, SIZE_LIMIT).split(b"\n")
    decoder = msgspec.json.Decoder(Case)
    cases = []
    for number, line in enumerate(lines, start=1):
        try:
            cases.append(decoder.decode(line))
        except (msgspec.DecodeError, UnicodeError) as error:
            raise SetupError(f"{path}:{number}: not a case: {error}") from None
    with suppress(msgspec.DecodeError, UnicodeError):  # The run may have died in mid-line.
        cases.append(decoder.decode(last))
    return list({case.id: case for case in cases}.values())
