"""A pytest plugin that writes the collected ids to `case-ids.txt`, packed as an inventory is."""

from pathlib import Path

from conformance.gate.inventory import pack


def pytest_collection_finish(session):
    from conformance.plugin.selection import CASE

    lines = pack(item.stash[CASE].id for item in session.items)
    Path("case-ids.txt").write_text("".join(f"{line}\n" for line in lines))
