"""The lines that a run, or a merge, prints."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from conformance.formats.results import Culprit, DeviceInfo, Results, Run
from conformance.reports import causes, coverage, culprits, facts, model_summary, unjudged
from conformance.reports.folder import PAGE
from conformance.reports.text import counted, first, one_line, visible

MOST_ITEMS = 5  # In one section.
MOST_ITEMS_IN_ALL = 50  # So that a run with every kind of finding still fits a few screens.


def header(device: DeviceInfo, run: Run) -> list[str]:
    lines = [f"{name}: {text}" for name, text in facts.identity(device, run).items()]
    if device.emulated:
        lines.append(f"{facts.EMULATED} {f'({device.why})' if device.why else ''}")
    return [one_line(line, 300) for line in lines]


def footer(results: Results, folder: Path | None = None) -> list[str]:
    """Ends with the verdict. Give no folder where no report was written."""
    gate = facts.gate_of(results)
    lines = []
    for at, section in enumerate(model_summary.sections(results)):
        lines += section_lines(section, MOST_ITEMS if at else len(section.items), width=400)
    ranked = culprits.culprits_of(results)
    if not facts.is_of_a_model(results):  # Its own summary has named the wrong ops.
        lines += _culprits([each for each in ranked if each.new], results)
    lines += [""] if lines else []
    lines += [*_table(facts.table(results)), "", facts.totals(results, gate)]
    lines += [one_line(line, 400) for line in facts.budget(results)]
    lines.append(unjudged.share(results))
    lines += coverage.lines(results)
    leads = causes.leads(results.cases, gate, ranked, MOST_ITEMS)
    sections = [*facts.notes(results, gate), *facts.findings(gate), *leads]
    for section in sections:
        lines += section_lines(section, min(MOST_ITEMS, MOST_ITEMS_IN_ALL // len(sections)))
    for section in unjudged.advice(gate):
        lines += section_lines(section, len(section.items), width=1000)
    lines.append("")
    if case := facts.first_to_rerun(results, gate):
        if not results.run.audit:
            lines.append(f"Rerun a case: {one_line(facts.rerun(results, case), 1000)}")
        if folder and case.repro:
            script = shlex.quote(str(folder / case.repro))
            label = "Repro script" if results.run.audit else "Or its script"
            lines.append(f"{label}: python {one_line(script, 1000)}")
    if folder:
        lines.append(f"Report: {visible(str(folder / PAGE))}")
    if results.device.emulated:
        lines.append(facts.EMULATED)
    return [*lines, facts.verdict(results, gate)]


def section_lines(section: facts.Section, limit: int, width: int = 200) -> list[str]:
    items = (f"  {one_line(item, width)}" for item in first(section.items, limit))
    return [f"{one_line(section.title)}:", *items]


def _culprits(ranked: list[Culprit], results: Results) -> Iterator[str]:
    if ranked:
        yield f"{culprits.TITLE}:"
    cases = {case.id: case for case in results.cases}
    for place, culprit in enumerate(ranked[:MOST_ITEMS], start=1):
        yield f"  {place}. {one_line(culprits.headline(culprit))}"
        for label, text in culprits.evidence(culprit, cases[culprit.cases[0]]):
            yield f"     {label}: {one_line(text, 300)}"
    if len(ranked) > MOST_ITEMS:
        yield f"  and {counted(len(ranked) - MOST_ITEMS, 'more kernel')}"


def _table(rows: list[list[str]]) -> Iterator[str]:
    rows = [[one_line(cell, 40) for cell in row] for row in rows]
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *counts in rows:
        yield "  ".join([name.ljust(name_width), *map(str.rjust, counts, widths)])
