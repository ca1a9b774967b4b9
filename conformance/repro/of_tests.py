"""Writes the script of a test that makes its own assertions. It holds the test's source."""

import inspect
from collections.abc import Mapping
from typing import Any

from conformance.devices import Adapter
from conformance.engine.trial import Explanation
from conformance.formats.results import Failure
from conformance.program.data import Function
from conformance.repro.scripts import Extract, Frame, NoSource, ScriptWriter, compiles


def script_of_test(
    writer: ScriptWriter,
    failure: Failure,
    test: Function,
    arguments: Mapping[str, Any],
    seed: int,
    frame: Frame,
) -> Explanation | None:
    """Gives None if the test cannot stand alone."""
    extract = Extract()
    extract.imports.add("from types import SimpleNamespace")
    try:
        extract.add_function(test.__name__, test)
    except NoSource:
        return None
    # The test is the bug, so it goes first, unless its defaults need what is defined below.
    first = [] if inspect.unwrap(test).__defaults__ else [extract.take_definition(test.__name__)]
    extract.definitions.append(_stand_in(writer.adapter))
    given = (f"{n}={n if n == 'device' else extract.literal(v)}" for n, v in arguments.items())
    steps = [
        f"torch.default_generator.manual_seed({seed})",
        f"{test.__name__}({', '.join(given)})",
    ]
    explanation = writer.explanation(failure, steps, frame, extract, first)
    return explanation if compiles(explanation.script) else None  # A fixture has no literal.


def _stand_in(adapter: Adapter) -> str:
    """Writes as much of the `device` fixture as a test with its own assertions can use."""
    card, other_index = adapter.card(adapter.index), adapter.other_index
    moved = f"(a.to({card!r}) if torch.is_tensor(a) else a for a in args)"
    if "eager" in adapter.features:
        run, execute = f"f(*{moved}, **kw).cpu()", "lambda f, *args: f(*args)"
    elif "graph_arguments" in adapter.features:
        run, execute = f"run(lambda *args: f(*args, **kw), *{moved}).cpu()", "run"
    else:
        execute = "run"
        run = "run(lambda first: f(first, *args[1:], **kw), args[0])"
    fields = [
        f"type={adapter.type!r}, module=getattr(torch, {adapter.type!r}, None)",
        f"cards={adapter.cards}, index={adapter.index}, card={card!r}",
        f"other_index={other_index}, other_card={adapter.card(other_index)!r}",
        f"has=lambda *features: set(features).issubset({sorted(adapter.features)})",
        "require=lambda *features, **memory: None",
        "cast_policy=lambda op, usual: usual",
        "check=lambda *args, **kw: None",
        f"run=lambda f, *args, **kw: {run}",
        f"execute={execute}",
        f"draw=lambda f, *args, **kw: {run}",
    ]
    return "\n".join(["device = SimpleNamespace(", *(f"    {field}," for field in fields), ")"])
