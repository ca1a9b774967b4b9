"""`report.html`. The summary and the notes are rendered here, and the rest in the browser."""

import base64
import hashlib
from collections import Counter
from functools import cache
from pathlib import Path

import jinja2
from markupsafe import Markup

from conformance.errors import abridged
from conformance.formats.results import FAILING, Category, location
from conformance.reports import contracts, facts, features, model_summary, portability, unjudged
from conformance.reports.lineup import Lineup
from conformance.reports.payload import payload
from conformance.reports.text import counted, first_lines, one_line, visible

TEMPLATES = Path(__file__).with_name("templates")
STYLES = ("theme.css", "summary.css", "views.css", "tables.css", "case.css", "print.css")
SCRIPTS = (  # Joined into one module, in this order.
    *("dom.js", "data.js", "search.js", "filters.js", "position.js", "lists.js"),
    *("charts.js", "actions.js", "case.js", "matrix.js", "failures.js", "listing.js"),
    *("coverage.js", "trend.js", "accuracy.js", "portability.js", "controls.js", "main.js"),
)
# From left to right, in a bar.
STATUS_ORDER = (
    *("pass", "deviation", "unsupported", "skipped", "unjudged", "error", "refused"),
    *reversed(FAILING),
)

# What to call one finding of each category, what to call several, and what they mean.
WORDING: dict[Category, tuple[str, str, str]] = {
    "incomplete": ("incomplete run", "", "it stopped early, or is not the latest"),
    "nothing judged": ("run with nothing judged", "", "no case gave a verdict"),
    "error": ("error", "", "in a test or in the harness, and no verdict on the device"),
    "broken copy": (
        "case with a broken copy",
        "cases with a broken copy",
        "their own ops could not be judged",
    ),
    "new failure": ("new failure", "", "not in the baseline"),
    "changed outcome": ("changed outcome", "", "known, but now wrong in another way"),
    "changed kind": ("changed kind", "", "known, but with a new kind of mismatch"),
    "new variation": ("new variation", "", "known, but now in more variations"),
    "worse failure": ("worse failure", "", "known, but now clearly more wrong"),
    "failure in a new case": ("failing new case", "", "never seen by the baseline"),
    "undeclared unsupported": ("undeclared refusal", "", "unsupported, and nothing declares it"),
    "unjudged": (
        "case with unjudged work",
        "cases with unjudged work",
        "a wrong device could hide there",
    ),
    "stopped working": ("case that stopped working", "cases that stopped working", "it did before"),
    "unexpected pass": ("unexpected pass", "unexpected passes", "the baseline is out of date"),
    "vanished": ("vanished case", "", "in the baseline, but not in this run"),
    "became skipped": ("newly skipped case", "", "the baseline saw it run"),
    "fallback": ("fallback", "", "which this gate forbids"),
    "no reason": ("baseline entry", "baseline entries", "with no reason, which this gate requires"),
}


def render(lineup: Lineup) -> str:
    script = _joined(SCRIPTS)
    return template("report.html").render(
        lineup=lineup,
        tables=portability.tables([(column.results, column.notes) for column in lineup.columns]),
        directions=Counter(change.direction for change in lineup.changes if change.case),
        payload=payload(lineup),
        style=_joined(STYLES),
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def template(name: str) -> jinja2.Template:
    return _environment().get_template(name)


def _joined(names: tuple[str, ...]) -> Markup:
    return Markup("\n".join((TEMPLATES / name).read_text("utf-8") for name in names))


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: visible(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "abridged": abridged,
        "counted": counted,
        "first_lines": first_lines,
        "one_line": one_line,
        "number": "{:,}".format,
    }
    environment.globals |= {
        "contracts": contracts,
        "facts": facts,
        "features": features,
        "location": location,
        "model_summary": model_summary,
        "unjudged": unjudged,
        "STATUS_ORDER": STATUS_ORDER,
        "WORDING": WORDING,
    }
    return environment
