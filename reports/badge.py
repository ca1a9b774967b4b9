"""`badge.svg`: the device, the gate's verdict and the score, with a row for each run."""

from collections.abc import Iterator
from typing import NamedTuple
from unicodedata import east_asian_width

from conformance.reports import facts
from conformance.reports.lineup import Column, Lineup
from conformance.reports.page import template
from conformance.reports.text import one_line

_GREY, _GREEN, _RED, _AMBER = "#3b424d", "#17753f", "#bb2532", "#8a5a00"


class Segment(NamedTuple):
    text: str
    colour: str

    @property
    def width(self) -> int:
        """An estimate, to which the viewer fits the text whatever its font."""
        return round(sum(map(_advance, self.text))) + 14


def render(lineup: Lineup) -> str:
    rows = [list(_segments(column)) for column in lineup.summarized]
    return template("badge.svg").render(
        rows=rows,
        width=max(sum(segment.width for segment in row) for row in rows),
        title="; ".join(", ".join(segment.text for segment in row) for row in rows),
    )


def _segments(column: Column) -> Iterator[Segment]:
    results, gate = column.results, column.gate
    yield Segment(f"{one_line(column.label, 40)} conformance", _GREY)
    if results.device.emulated:
        yield Segment("EMULATED", _AMBER)
    if not gate.is_inconclusive:
        yield Segment("gate passed", _GREEN) if gate.passed else Segment("gate failed", _RED)
    if gate.unjudged:
        yield Segment("INCONCLUSIVE" if gate.is_inconclusive else "partly INCONCLUSIVE", _AMBER)
    if gate.score is not None:
        yield Segment(f"{facts.percent(gate.score)} at {results.run.level}", _GREY)
    else:
        yield Segment(facts.why_no_score(results)[0], _GREY)


def _advance(character: str) -> float:
    if character in "%mwMW" or east_asian_width(character) in "WF":
        return 10.5
    if character in " .()fijlrt":
        return 3.8
    return 7.6 if character.isupper() else 6.6
