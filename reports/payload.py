"""What the page embeds, compressed: its data, and as many repro scripts as fit."""

import base64
import gzip
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from conformance.errors import SetupError
from conformance.files import read_text
from conformance.reports import accuracy, facts
from conformance.reports.lineup import Lineup
from conformance.reports.page_data import page_data
from conformance.reports.scripts import find_script
from conformance.reports.storage import encode

SCRIPT_LIMIT = 2**20  # A larger repro script is named, but not embedded.
BUDGET = 9_500_000  # In bytes, with the results. Scripts that do not fit are only named, too.
_PACK_SIZE = 2**18  # Scripts share their helpers, so they are compressed many at a time.
_USUAL_SIZE = 2**14

Slot = tuple[int, int]  # Which pack holds a script, and where in it.


class Payload(NamedTuple):
    data: str
    accuracy_csv: str  # It is unpacked only if the reader asks for it.
    packs: list[str]
    slots: list[dict[str, Slot]]  # For each run, by the path of the script.

    @property
    def packed_slots(self) -> str:
        return _compress(self.slots)


def payload(lineup: Lineup) -> Payload:
    data = _compress(page_data(lineup))
    packs: list[str] = []
    slots: list[dict[str, Slot]] = [{} for _ in lineup.columns]
    table = _compress(accuracy.as_csv([column.results for column in lineup.columns]))
    room = BUDGET - len(data) - len(table)
    for batch in _batches(lineup):
        pack = _compress([script for _, _, script in batch])
        if len(pack) <= room:
            room -= len(pack)
            for at, (run, repro, _) in enumerate(batch):
                slots[run][repro] = len(packs), at
            packs.append(pack)
    return Payload(data, table, packs, slots)


def _compress(value: object) -> str:
    return base64.b64encode(gzip.compress(encode(value), compresslevel=6, mtime=0)).decode()


def _batches(lineup: Lineup) -> Iterator[list[tuple[int, str, str]]]:
    batch: list[tuple[int, str, str]] = []
    size = 0
    for run, repro, script in _scripts(lineup):
        batch.append((run, repro, script))
        if (size := size + len(script)) >= _PACK_SIZE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _scripts(lineup: Lineup) -> Iterator[tuple[int, str, str]]:
    """Most wanted first: those of a usual size, new failures ahead, and then the smallest."""
    found = []
    for run, column in enumerate(lineup.columns):
        known = facts.known_by_case(column.gate)
        for case in column.results.cases:
            if case.repro and (path := find_script(case, column.folder)):
                size = max(path.stat().st_size, _USUAL_SIZE)
                can_wait = case.id in known or column not in lineup.summarized
                found.append((size, can_wait, run, case.repro, path))
    for _, _, run, repro, path in sorted(found):
        with suppress(SetupError):  # Too large, or not text.
            yield run, repro, read_text(path, SCRIPT_LIMIT)
