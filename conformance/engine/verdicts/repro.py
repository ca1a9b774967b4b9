"""Writes the script that shows a failure with no harness: exit 1 while it is there, else 0."""

import textwrap
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from conformance.devices import Adapter
from conformance.engine.calls.variations import Choice
from conformance.engine.source import portable
from conformance.engine.source.extraction import Extract
from conformance.engine.source.literals import literal
from conformance.engine.trials.trial import Trial
from conformance.engine.verdicts.explanation import in_words
from conformance.oracles.expected import Bounds, Outcome, Unjudgeable
from conformance.results import Failure

_FLAKY_RUNS = 200

_ISOLATION = """\
if "--here" not in sys.argv:  # The bug kills or hangs its process, so that is a child.
    command = [sys.executable, "-X", "faulthandler", __file__, "--here"]
    try:
        child = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout={seconds})
    except subprocess.TimeoutExpired:
        sys.exit("FAILED: expected the call to return, but it hung for {seconds} s")
    print(child.stdout, end="")
    has_passed = child.returncode == 0 and child.stdout.endswith("passed\\n")
    sys.exit(0 if has_passed else f"FAILED: the process ended with status {{child.returncode}}")"""

_ENDING = """\
try:
    {run}
except AssertionError as mismatch:
    if not hasattr(mismatch, "kind"):
        raise
    raise SystemExit(f"FAILED ({{mismatch.kind}}): {{mismatch}}") from None{refusal}
print("passed")"""

_MAY_REFUSE = """
except RuntimeError as error:
    if not refuses_determinism(error):
        raise"""


def of_trial(
    case_id: str,
    failure: Failure,
    trial: Trial,
    adapter: Adapter,
    *,
    is_flaky: bool = False,
    isolated_for: float = 0,
) -> str:
    """`isolated_for` is how long to wait for a call that may never return, in seconds."""
    program = trial.program
    steps = [*program.call, program.read]
    if trial.outcome is None:
        steps += [f"torch.{adapter.type}.synchronize()"] * ("synchronize" in adapter.features)
        steps = _block("with rejected('the invalid call'):", steps)
    else:
        steps += ['print("actual:", *actual)', *_expectations(trial, _loosest(trial.outcome))]
        steps += [*program.bystander_claims, *program.result_claims]
    steps = [*program.setup, *steps]
    if program.contexts:
        steps = _block(f"with {', '.join(program.contexts)}:", steps)
    body = [*(f"{name} = {literal(tensor)}" for name, tensor in program.data.items()), *steps]

    extract = Extract()
    with suppress(OSError):  # Such a function's name is left for the reader to fill in.
        for name, function in trial.call.op.scope.items():
            extract.add_function(name, function)
    may_refuse = Choice("state", "deterministic") in trial.variation
    script = _Script(case_id, failure, adapter, is_flaky, isolated_for, may_refuse)
    return script.around(body, extract)


def of_test(
    case_id: str,
    failure: Failure,
    test: Callable[..., Any],
    arguments: Mapping[str, Any],
    adapter: Adapter,
    seed: int,
    *,
    is_flaky: bool = False,
    isolated_for: float = 0,
) -> str:
    """For a test that makes its own assertions. Returns "" if it cannot stand alone."""
    given = {name: "device" if name == "device" else literal(v) for name, v in arguments.items()}
    body = [
        _stand_in(adapter),
        f"torch.default_generator.manual_seed({seed})",
        f"{test.__name__}({', '.join(f'{name}={value}' for name, value in given.items())})",
    ]
    extract = Extract()
    extract.imports.add("from types import SimpleNamespace")
    try:
        extract.add_function(test.__name__, test)
        return _Script(case_id, failure, adapter, is_flaky, isolated_for).around(body, extract)
    except (OSError, SyntaxError):  # No source, or a fixture that has no literal.
        return ""


def _stand_in(adapter: Adapter) -> str:
    """As much of the `device` fixture as a test with its own assertions can use."""
    card, other_index = adapter.card(adapter.index), adapter.other_index
    if "eager" in adapter.features:
        run = f"f(*(a.to({card!r}) if torch.is_tensor(a) else a for a in args), **kw).cpu()"
    else:
        run = "run(lambda first: f(first, *args[1:], **kw), args[0])"
    fields = [
        f"type={adapter.type!r}, module=getattr(torch, {adapter.type!r}, None)",
        f"cards={adapter.cards}, index={adapter.index}, card={card!r}",
        f"other_index={other_index}, other_card={adapter.card(other_index)!r}",
        f"has=lambda *features: set(features).issubset({sorted(adapter.features)})",
        "require=lambda *features, **memory: None",
        "check=lambda *args, **kw: None",
        f"run=lambda f, *args, **kw: {run}",
        f"draw=lambda f, *args, **kw: {run}",
    ]
    return "\n".join(["device = SimpleNamespace(", *(f"    {field}," for field in fields), ")"])


def _block(opening: str, lines: list[str]) -> list[str]:
    return [opening, *(textwrap.indent(line, "    ") for line in lines)]


def _loosest(outcome: Outcome) -> Outcome:
    try:
        return outcome.loosest()
    except Unjudgeable:  # Its values cannot be, but something else is wrong with it.
        return outcome


def _expectations(trial: Trial, outcome: Outcome) -> list[str]:
    count = len(outcome.on_device)
    lines = [f"assert_equal('shape', 'the number of results', len(results), {count})"] * (
        count != 1
    )
    for at, part in enumerate(outcome.on_device):
        lines.append(f"assert_equal('dtype', 'the dtype', results[{at}].dtype, {part.dtype})")
        lines.append(
            f"assert_equal('shape', 'the shape', tuple(results[{at}].shape), {part.shape})"
        )
    if canonical := trial.call.op.canonical:
        lines.append(f"actual += {canonical}")
    names = trial.result_names or ["result"]
    for at, part in list(enumerate(outcome.parts))[count if canonical else 0 :]:
        lines += _within(f"{names[at]!r}, actual[{at}]", part.values)
        if part.running_totals:
            lines += _within(f"'running total', actual[{at}].long().cumsum(0)", part.running_totals)
    return lines


def _within(subject: str, bounds: Bounds) -> list[str]:
    low, high = (literal(torch.from_numpy(np.array(end))) for end in (bounds.low, bounds.high))
    or_nan = ""
    if bounds.or_nan is not None and bounds.or_nan.any():
        or_nan = f", or_nan={literal(torch.from_numpy(bounds.or_nan))}"
    if low == high:
        lines = [f"low = high = {low}", 'print("expected:", low)']
    else:
        lines = [f"low = {low}", f"high = {high}", 'print("expected:", low, "to", high)']
    return [*lines, f"assert_within({subject}, low, high{or_nan})"]


class _Script:
    """All that surrounds the steps."""

    def __init__(
        self,
        case_id: str,
        failure: Failure,
        adapter: Adapter,
        is_flaky: bool,
        isolated_for: float,
        may_refuse: bool = False,
    ) -> None:
        where = f"an EMULATED {adapter.name}, not hardware" if adapter.emulated else adapter.name
        # Python reads an encoding from the first two lines, so they hold no one else's text.
        heading = "Exits 1 while the bug is there, and 0 once it is fixed.\n\n"
        heading += f"{case_id}, on {where}\n{in_words(failure)}"
        # Escaped, so that a device's message cannot end the comment.
        lines = (line.encode("unicode_escape").decode() for line in heading.split("\n"))
        self._heading = "\n".join(f"# {line}".rstrip() for line in lines)
        self._opening = [adapter.setup_source]
        self._imports: set[str] = set()
        if isolated_for:
            self._opening.insert(0, _ISOLATION.format(seconds=round(isolated_for + 20)))
            self._imports = {"import subprocess", "import sys"}
        run = f"for _ in range({_FLAKY_RUNS}):\n        reproduce()" if is_flaky else "reproduce()"
        self._ending = _ENDING.format(run=run, refusal=_MAY_REFUSE * may_refuse)

    def around(self, body: list[str], extract: Extract) -> str:
        reproduce = "\n".join(_block("def reproduce():", body))
        extract.add_names_in(f"{reproduce}\n{self._ending}", vars(portable))
        imports = sorted(extract.imports | self._imports, key=lambda line: (line[0] == "f", line))
        head = [self._heading, "from __future__ import annotations", "\n".join(imports)]
        top = "\n\n".join(filter(None, [*head, *self._opening]))
        return "\n\n\n".join([top, reproduce, *extract.definitions, self._ending]) + "\n"
