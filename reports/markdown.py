"""`summary.md`, for a job summary or a comment on a pull request."""

import re
from collections.abc import Iterator
from urllib.parse import quote

from conformance.formats.results import Culprit, Known, Results
from conformance.reports import causes, coverage, culprits, facts, model_summary, unjudged
from conformance.reports.text import counted, first, one_line

SIZE_LIMIT = 60_000  # In bytes. GitHub refuses a comment of over 65,536 characters.
MOST_CULPRITS = 5


def render(results: Results) -> str:
    ranked = culprits.culprits_of(results)
    for limit in (20, 5, 1):
        text = "\n".join(_lines(results, ranked, limit)) + "\n"
        if len(text.encode()) <= SIZE_LIMIT:
            break
    return text


def _lines(results: Results, ranked: list[Culprit], limit: int) -> Iterator[str]:
    gate = facts.gate_of(results)
    yield f"## {facts.verdict(results, gate)}\n"
    if results.device.emulated:
        yield f"> **{facts.EMULATED}**\n"
    for title, items in unjudged.advice(gate):  # Of a user's text, it holds only identifiers.
        if title == unjudged.LINES_TO_ADD:
            yield from ["```python", *items, "```", ""]
        else:
            yield from [*_section(title, items, len(items)), ""]
    for title, items in model_summary.sections(results):
        yield from [*_section(title, [_code(item, 400) for item in items], limit), ""]
    if ranked and not facts.is_of_a_model(results):  # Its own summary has named the wrong ops.
        yield from _culprits(ranked, results, min(limit, MOST_CULPRITS))
    for name, text in facts.identity(results.device, results.run).items():
        yield f"- {name.capitalize()}: {_code(text)}"
    yield f"\n{facts.totals(results, gate)}\n"
    yield from (f"{_code(line, 400)}\n" for line in facts.budget(results))
    yield f"{unjudged.share(results)}\n"
    if covered := coverage.lines(results):
        yield "\n".join([*covered, ""])
    titles, *rows = facts.table(results)
    yield f"| {' | '.join(titles)} |\n|---{'|--:' * (len(titles) - 1)}|"
    for suite, *counts in rows:
        yield f"| {' | '.join([_code(suite.replace('|', '/'), 40), *counts])} |"
    leads = causes.leads(results.cases, gate, ranked, limit)
    for title, items in [*leads, *facts.findings(gate), *facts.notes(results, gate)]:
        yield from _section(title, [_code(item) for item in items], limit)
    if gate.known:
        yield from _section("Known failures", [_known(group) for group in gate.known], limit)
    if not results.run.audit and (case := facts.first_to_rerun(results, gate)):
        yield f"\nRerun a case: {_code(facts.rerun(results, case), 1000)}"


def _culprits(ranked: list[Culprit], results: Results, limit: int) -> Iterator[str]:
    cases = {case.id: case for case in results.cases}
    yield f"### {culprits.TITLE}\n"
    for place, culprit in enumerate(ranked[:limit], start=1):
        yield f"{place}. {_code(culprits.headline(culprit))}"
        for label, text in culprits.evidence(culprit, cases[culprit.cases[0]]):
            yield f"   - {label}: {_code(text, 300)}"
    if len(ranked) > limit:
        yield f"\nThe report lists {counted(len(ranked) - limit, 'more kernel')}."
    yield "\n### The run\n"


def _section(title: str, items: list[str], limit: int) -> list[str]:
    return [f"\n### {title}\n", *(f"- {item}" for item in first(items, limit))]


def _known(group: Known) -> str:
    more = f" and {counted(len(group.cases) - 1, 'other')}" if len(group.cases) > 1 else ""
    reason = _code(group.reason) if group.reason.strip() else "no reason given"
    return f"{_code(''.join(group.cases[:1]))}{more}: {reason}{_link(group.link)}"


def _link(link: str) -> str:
    address = quote(link.strip(), safe=":/?#&=%+@,;", errors="replace")
    if re.fullmatch(r"https?://.{1,500}", address, re.IGNORECASE):
        return f" ([ticket]({address}))"
    return f" ({_code(link)})" if address else ""


def _code(text: str, width: int = 200) -> str:
    """A code span: the one place where a forge acts on no markup, mention or address."""
    line = one_line(text, width)
    fence = "`" * (max(map(len, re.findall("`+", line)), default=0) + 1)
    return f"{fence} {line} {fence}" if "`" in line or not line else f"`{line}`"
