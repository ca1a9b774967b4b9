"""Writes the script that shows a failure with no harness: exit 1 while it is there, else 0."""

import inspect
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from conformance import __version__
from conformance.devices import Adapter
from conformance.engine.check_results import Explanation
from conformance.engine.executors import Executor, Phase
from conformance.engine.judge import part_names
from conformance.engine.trial import Trial
from conformance.formats.results import Failure, in_words
from conformance.oracles.call import Call
from conformance.oracles.expected import ACTUAL, Bounds, Expected, TypicalBounds
from conformance.program import helpers
from conformance.program.data import Function, Node, Program
from conformance.program.printing import Renderer, has_literal, short_name_of
from conformance.repro.extraction import Extract, NoSource
from conformance.torchapi.dtypes import Array
from conformance.variations.variation import DETERMINISTIC, Variation

_USAGE = "Exits 1 while the bug is there, 0 once it is fixed, and 2 if it cannot run."
_LONGEST_INLINE = 60  # Characters. A longer tensor gets a name, and goes below the steps.
_FLAKY_RUNS = 200  # A bug that strikes one call in forty shows in 99 scripts of a hundred.
_SECONDS_TO_START = 20  # For a child process to import torch and open the device.
_REST = "# The rest readies the device, holds the data and the helpers, and calls `reproduce`."
_BEFORE_THE_SETUP = """\
def set_up_failed(kind, error, traceback):
    print(f"NOT RUN: the set-up failed with {error!r}")
    sys.exit(2)


sys.excepthook = set_up_failed  # Until `reproduce` is called, an error is not the bug."""
_ISOLATION = """\
if "--here" not in sys.argv:  # The bug kills or hangs its process, so that is a child.
    command = [sys.executable, "-X", "faulthandler", __file__, "--here"]
    try:
        child = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout={seconds})
    except subprocess.TimeoutExpired:
        sys.exit("FAILED: expected the call to return, but it hung for {seconds} s")
    print(child.stdout, end="")
    if child.returncode == 2 and "NOT RUN" in child.stdout:
        sys.exit(2)
    has_passed = child.returncode == 0 and child.stdout.endswith("passed\\n")
    sys.exit(0 if has_passed else f"FAILED: the process ended with status {{child.returncode}}")"""
_ENDING = """\
sys.excepthook = sys.__excepthook__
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


@dataclass(frozen=True, kw_only=True)
class Frame:
    """How a script runs its `reproduce` function."""

    is_flaky: bool = False  # It makes many attempts.
    hang_limit: float = 0  # If the call may never return: how many seconds a child process gets.
    may_refuse_determinism: bool = False

    def around(self, heading: str, first: list[str], adapter: Adapter, extract: Extract) -> str:
        """`first` holds the definitions that show the bug, of which one is `reproduce`."""
        run = "reproduce()"
        if self.is_flaky:
            run = f"for _ in range({_FLAKY_RUNS}):\n        reproduce()"
        if self.may_refuse_determinism:
            extract.add_helper("refuses_determinism")
        ending = _ENDING.format(run=run, refusal=_MAY_REFUSE if self.may_refuse_determinism else "")
        isolation = ""
        if self.hang_limit:
            isolation = _ISOLATION.format(seconds=round(self.hang_limit + _SECONDS_TO_START))
            extract.imports.add("import subprocess")
        imports = {"import sys", *extract.imports} - {"import torch"}
        in_order = sorted(imports, key=lambda line: (line.startswith("from"), line))
        top = f"{heading}\nfrom __future__ import annotations\n\nimport torch"
        rest = "\n".join(filter(None, [_REST, *in_order, isolation]))
        setup = f"{_BEFORE_THE_SETUP}\n{adapter.script_setup()}".strip()
        return "\n\n\n".join([top, *first, rest, setup, *extract.definitions, ending]) + "\n"


class _ScriptRenderer(Renderer):
    """Writes steps, and gathers the data and the functions that they use."""

    def __init__(self, program: Program, executor: Executor) -> None:
        super().__init__(executor.cards(program))
        self.extract = Extract()
        self._taken = {*program.inputs, "reproduce", ACTUAL.name}
        self._names: dict[int, tuple[str, object]] = {}  # By id, and held so that no id recurs.
        for spec in program.inputs.values():
            if spec.maker:
                self._names[id(spec.storage)] = self.expression(spec.maker), spec.storage

    def shorten(self, node: Node) -> str:
        return ""

    def name_function(self, function: Function) -> str:
        name = short_name_of(function)
        if getattr(helpers, name, None) is function:
            return self.extract.add_helper(name)
        if id(function) not in self._names:
            self.extract.add_or_warn(self._new_name(name, function), function)
        return self._names[id(function)][0]

    def name_tensor(self, tensor: torch.Tensor, hint: str = "data") -> str:
        if id(tensor) not in self._names:
            source = self.extract.literal(tensor)
            if len(source) <= _LONGEST_INLINE:
                return source
            name = self._new_name(hint.upper(), tensor)
            self.extract.definitions.append(f"{name} = {source}")
        return self._names[id(tensor)][0]

    def constant(self, value: Any) -> str:
        if has_literal(value):
            return super().constant(value)
        what = f"a value of type {type(value).__name__}"
        self.extract.problems.append(f"run, since {what} has no Python literal")
        return f"{self.extract.add_helper('cannot_run')}({f'put {what} here'!r})"

    def _new_name(self, stem: str, value: object) -> str:
        name, number = stem, 1
        while name in self._taken or hasattr(helpers, name):
            number += 1
            name = f"{stem}_{number}"
        self._taken.add(name)
        self._names[id(value)] = name, value
        return name


class ScriptWriter:
    """Writes the scripts of one case."""

    def __init__(self, case_id: str, executor: Executor) -> None:
        self._case_id, self._executor, self._adapter = case_id, executor, executor.adapter

    def of_trial(self, failure: Failure, trial: Trial, *, is_flaky: bool = False) -> Explanation:
        """It asserts what failed, and no more, so that the steps stay few."""
        assert trial.difference
        program = self._executor.prepare(trial.program)
        renderer = _ScriptRenderer(program, self._executor)
        expected = trial.judgement.expected
        steps = self._steps(
            trial.call, program, renderer, must_raise=not isinstance(expected, Expected)
        )
        if trial.difference.assertion:
            steps.append(renderer.expression(trial.difference.assertion))
        elif isinstance(expected, Expected):
            if not trial.call.oracle.judges_in_pieces:
                steps += _expectations(trial, program, expected.loosest(), renderer)
            may_be_in_an_assertion = trial.seen.error and trial.seen.phase is Phase.BOOKKEEPING
            if trial.kind == "input changed" or may_be_in_an_assertion:
                steps += map(renderer.expression, self._executor.assertions(program))
        frame = Frame(is_flaky=is_flaky, may_refuse_determinism=DETERMINISTIC in trial.variation)
        return self._explanation(
            failure, _in_modes(steps, program, renderer), frame, renderer.extract
        )

    def of_call_about_to_run(
        self,
        failure: Failure,
        call: Call,
        variation: Variation,
        program: Program,
        hang_limit: float,
    ) -> str:
        """For a call that may kill or hang its process."""
        program = self._executor.prepare(program)
        renderer = _ScriptRenderer(program, self._executor)
        steps = self._steps(call, program, renderer, must_raise=not call.is_valid)
        if call.is_valid:
            steps += map(renderer.expression, self._executor.assertions(program))
        frame = Frame(hang_limit=hang_limit, may_refuse_determinism=DETERMINISTIC in variation)
        steps = _in_modes(steps, program, renderer)
        return self._explanation(failure, steps, frame, renderer.extract).script

    def of_test(
        self,
        failure: Failure,
        test: Function,
        arguments: Mapping[str, Any],
        seed: int,
        frame: Frame,
    ) -> Explanation | None:
        """For a test that makes its own assertions. None if it cannot stand alone."""
        extract = Extract()
        extract.imports.add("from types import SimpleNamespace")
        try:
            extract.add_function(test.__name__, test)
        except NoSource:
            return None
        # The test is the bug, so it goes first, unless its defaults need what is defined below.
        first = (
            [] if inspect.unwrap(test).__defaults__ else [extract.take_definition(test.__name__)]
        )
        extract.definitions.append(_stand_in(self._adapter))
        given = (f"{n}={n if n == 'device' else extract.literal(v)}" for n, v in arguments.items())
        steps = [
            f"torch.default_generator.manual_seed({seed})",
            f"{test.__name__}({', '.join(given)})",
        ]
        explanation = self._explanation(failure, steps, frame, extract, first)
        return explanation if _compiles(explanation.script) else None  # A fixture has no literal.

    def _steps(
        self, call: Call, program: Program, renderer: _ScriptRenderer, *, must_raise: bool
    ) -> list[str]:
        """Up to the download of the results."""
        uploads, calls = renderer.uploads(program), renderer.statements(program.nodes)
        read = f"tensor.to({program.read_as}).cpu()" if program.read_as else "tensor.cpu()"
        results = renderer.expression(Node(helpers.results_in, program.outputs))
        calls.append(f"{ACTUAL.name} = [{read} for tensor in {results}]")
        if not must_raise:
            return [*uploads, *calls]
        if "synchronize" in self._adapter.features:
            calls.append(f"torch.{self._adapter.type}.synchronize()")
        options = {"is_too_large": True} if call.is_too_large else {}
        rejected = renderer.expression(Node(helpers.rejected, ("the invalid call",), options))
        return [*uploads, *block(f"with {rejected}:", calls)]

    def _explanation(
        self,
        failure: Failure,
        steps: list[str],
        frame: Frame,
        extract: Extract,
        first: Sequence[str] = (),
    ) -> Explanation:
        heading = comment(self._case_id, failure, self._adapter, _USAGE)
        reproduce = "\n".join(block("def reproduce():", steps))
        script = frame.around(heading, [*filter(None, first), reproduce], self._adapter, extract)
        warnings = [
            f"its repro script cannot {problem}" for problem in dict.fromkeys(extract.problems)
        ]
        if not _compiles(script):
            warnings.append("its repro script cannot run, since an argument has no Python literal")
        return Explanation(failure=failure, script=script, warnings=tuple(warnings))


def _compiles(script: str) -> bool:
    try:
        compile(script, "repro", "exec")
    except SyntaxError:
        return False
    return True


def _in_modes(steps: list[str], program: Program, renderer: Renderer) -> list[str]:
    if not program.modes:
        return steps
    return block(f"with {', '.join(map(renderer.expression, program.modes))}:", steps)


def _expectations(
    trial: Trial, program: Program, expected: Expected, renderer: _ScriptRenderer
) -> list[str]:
    assert trial.difference
    call, counts_errors = trial.call, trial.difference.is_of_all_elements
    returned = program.outputs if len(program.outputs) > 1 else program.outputs[0]
    types = [(part.dtype, part.shape) for part in expected.on_device]
    lines = [renderer.expression(Node(helpers.assert_types, (returned, *types)))]
    if expected.why_unjudged:
        return lines
    first_judged = 0
    if expected.canonical:
        lines.append(f"{ACTUAL.name} += {renderer.expression(expected.canonical)}")
        first_judged = len(expected.on_device)
    names = part_names(call, expected) or ["result"]
    for at, part in list(enumerate(expected.parts))[first_judged:]:
        actual = f"{ACTUAL.name}[{at}]"
        lines.append(_within(names[at], actual, part.values, renderer))
        if counts_errors:
            lines += (_mostly_within(actual, typical, renderer) for typical in part.typical)
        if part.distinct_along is not None:
            function = renderer.expression(helpers.assert_distinct)
            lines.append(f"{function}({actual}, {part.distinct_along})")
        if part.running_totals:
            totals = f"{actual}.long().cumsum(0)"
            lines.append(_within("running total", totals, part.running_totals, renderer))
    return lines


def _within(what: str, actual: str, bounds: Bounds, renderer: _ScriptRenderer) -> str:
    def name(values: Array, hint: str) -> str:
        return renderer.name_tensor(torch.from_numpy(np.array(values)), hint)

    if bounds.low.tobytes() == bounds.high.tobytes():
        arguments = [name(bounds.low, "expected")]
    else:
        arguments = [name(bounds.low, "lowest"), name(bounds.high, "highest")]
    if bounds.or_nan is not None and bounds.or_nan.any():
        arguments.append(f"or_nan={name(bounds.or_nan, 'may_be_nan')}")
    if bounds.others:
        others = (name(each, f"other_{hint}") for hint, each in bounds.others._asdict().items())
        arguments.append(f"others=({', '.join(others)})")
    if bounds.beside_non_finite is not None:
        arguments.append(f"beside_non_finite={name(bounds.beside_non_finite, 'may_be_free')}")
    function = renderer.expression(helpers.assert_within)
    return f"{function}({what!r}, {actual}, {', '.join(arguments)})"


def _mostly_within(actual: str, typical: TypicalBounds, renderer: _ScriptRenderer) -> str:
    arrays = {
        "sample": typical.positions,
        "usual_low": typical.values.low,
        "usual_high": typical.values.high,
    }
    names = [renderer.name_tensor(torch.from_numpy(array), hint) for hint, array in arrays.items()]
    function = renderer.expression(helpers.assert_mostly_within)
    arguments = [repr(typical.complaint), actual, *names, f"most_outside={typical.most_outside}"]
    return f"{function}({', '.join(arguments)})"


def _stand_in(adapter: Adapter) -> str:
    """As much of the `device` fixture as a test with its own assertions can use."""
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


def comment(case_id: str, failure: Failure, adapter: Adapter, usage: str) -> str:
    """What the bug is, and where it was seen. `usage` says what the script's exit status means."""
    where = f"an EMULATED {adapter.name}, not hardware" if adapter.emulated else adapter.name
    versions = {**adapter.versions, "harness": __version__}
    seen_with = [] if adapter.emulated or not adapter.chip else [adapter.chip]
    seen_with += [f"{name} {version}" for name, version in versions.items()]
    # Python reads an encoding from the first two lines, so they hold no one else's text.
    text = f"{usage}\n\n{in_words(failure, wrong_shown=1)}\n"
    text += f"Seen in {case_id}, on {where}, with {', '.join(seen_with)}."
    # Escaped, so that a device's message cannot end the comment.
    lines = (line.encode("unicode_escape").decode() for line in text.split("\n"))
    return "\n".join(f"# {line}".rstrip() for line in lines)


def block(opening: str, lines: list[str]) -> list[str]:
    return [opening, *(textwrap.indent(line, "    ") for line in lines)]
