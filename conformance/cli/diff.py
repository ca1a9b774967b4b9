"""`conformance diff` compares two runs."""

import argparse
from pathlib import Path

from conformance.gate.diff import Direction, changes
from conformance.reports import accuracy, read_results, terminal
from conformance.reports.facts import Section
from conformance.reports.text import counted

TITLES: dict[Direction, str] = {
    "regression": "Regressions",
    "failure in a new case": "Failures in new cases",
    "fix": "Fixes",
    "other": "Other changes",
}
MOST_ITEMS = 50


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", type=Path, metavar="OLD", help="a results.json, or its folder")
    parser.add_argument("new", type=Path, metavar="NEW", help="the same, of the later run")
    parser.add_argument("--all", action="store_true", help=f"list over {MOST_ITEMS} of each kind")


def run(options: argparse.Namespace) -> int:
    old, new = read_results(options.old), read_results(options.new)
    for title, results in (("Old:", old), ("New:", new)):
        print(title, *terminal.header(results.device, results.run), sep="\n  ")
    items: dict[Direction, list[str]] = {direction: [] for direction in TITLES}
    for direction, case_id, description in changes(old, new):
        items[direction].append(": ".join(filter(None, (case_id, description))))
    moved = accuracy.changes(old, new)
    for section in (
        *(Section(TITLES[direction], lines) for direction, lines in items.items()),
        Section("Less accurate", [str(change) for change in moved if change.is_worse]),
        Section("More accurate", [str(change) for change in moved if not change.is_worse]),
    ):
        if section.items:
            limit = len(section.items) if options.all else MOST_ITEMS
            print("", *terminal.section_lines(section, limit, width=300), sep="\n")
    regressions, fixes = len(items["regression"]), len(items["fix"])
    totals = [counted(regressions, "regression"), counted(fixes, "fix", "fixes")]
    if missing := {case.id for case in old.cases} - {case.id for case in new.cases}:
        totals.append(f"{counted(len(missing), 'case')} of the old run not in the new")
    print(f"\n{', '.join(totals)}")
    return 1 if regressions else 0
