"""Writes the script that shows a failure with no harness: it exits 1 while that is there, else 0.

A script holds its steps, its data, and the source of every function that the steps use.
"""

import ast
import importlib
import inspect
import linecache
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import packages_distributions
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np
import torch

from conformance import __version__
from conformance.devices import Adapter, standins, torch_private
from conformance.engine.executors import Executor, Phase
from conformance.engine.judge import part_names
from conformance.engine.trial import Explanation, Trial
from conformance.formats.results import Failure, in_words
from conformance.oracles.call import Call
from conformance.oracles.expected import ACTUAL, Bounds, Expected, TypicalBounds
from conformance.program import helpers
from conformance.program.data import Function, Node, Program
from conformance.program.printing import (
    Renderer,
    can_be_spelled_out,
    has_literal,
    literal,
    path_of,
    short_name_of,
)
from conformance.torchapi.dtypes import Array
from conformance.variations.variation import DETERMINISTIC, Variation

Scope = Mapping[str, Any]  # A module's globals.

_NEED_NO_DEVICE = {*sys.stdlib_module_names, "torch", "numpy", "pytest", "hypothesis"}
_STAND_INS = str(Path(standins.__file__).parent)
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


class NoSource(Exception):
    """A script can neither hold this function nor import it."""


class Extract:
    """Imports and definitions, each after those that it needs. The harness's own are pasted."""

    def __init__(self) -> None:
        self.imports = {"import torch"}
        self.definitions: list[str] = []
        self.problems: list[str] = []  # What the script cannot do, as "load the op acme.add".
        self._bound: set[str] = set()
        self._texts: dict[str, str] = {}  # Of the functions that were pasted, by name.

    def add_helper(self, name: str) -> str:
        self._add_name(name, vars(helpers))
        return name

    def literal(self, value: Any) -> str:
        if isinstance(value, torch.Tensor) and not can_be_spelled_out(value):
            self.add_helper("unpack")
        return literal(value, self.literal)

    def take_definition(self, name: str) -> str:
        """Removes a pasted function, for the script to put elsewhere. "" if it is imported."""
        if text := self._texts.get(name, ""):
            self.definitions.remove(text)
        return text

    def add_or_warn(self, name: str, function: Callable[..., Any]) -> None:
        try:
            self.add_function(name, function)
        except NoSource:
            self.problems.append(f"run, since no source of `{name}` can be found")
            self.definitions.append(f"{name} = {self.add_helper('cannot_run')}('define `{name}`')")

    def add_function(self, name: str, function: Callable[..., Any]) -> None:
        """Makes `name` mean this function or class. A function loses its decorators."""
        if op := torch_private.custom_op_name(function):
            self._load_ops(op)
            self.definitions.append(f"{name} = torch.ops.{op}")
        elif path := path_of(function):
            self.definitions.append(f"{name} = {path}")
        elif home := _installed_home(function):
            module, attribute = home
            alias = f" as {name}" if name != attribute else ""
            self._import(f"from {module} import {attribute}{alias}", module)
        elif isinstance(function, partial):
            self._add_partial(name, function)
        elif inspect.isclass(function):
            self._add_class(name, function)
        elif inspect.isfunction(function := inspect.unwrap(function)):
            self._bound.add(name)
            self._paste_function(name, function)
        else:
            raise NoSource
        self._bound.add(name)

    def _add_partial(self, name: str, function: "partial[Any]") -> None:
        if not all(map(has_literal, (*function.args, *function.keywords.values()))):
            raise NoSource
        self.add_function(inner := f"unbound_{name}", function.func)
        given = f"*{self.literal(function.args)}, **{self.literal(function.keywords)}"
        self.imports.add("import functools")
        self.definitions.append(f"{name} = functools.partial({inner}, {given})")

    def _paste_function(self, name: str, function: Any) -> None:
        path = function.__code__.co_filename
        node = _node_of(function, path)
        for free, value in inspect.getclosurevars(function).nonlocals.items():
            if free not in self._bound:
                self._bound.add(free)
                if callable(value):
                    self.add_function(free, value)
                else:
                    self.definitions.append(f"{free} = {self.literal(value)}")
        for part in [node.args, *(node.body if isinstance(node.body, list) else [node.body])]:
            self._add_names_in(part, function.__globals__)
        if isinstance(node, ast.Lambda):
            self.definitions.append(f"{name} = {ast.unparse(node)}")
        else:
            self.definitions.append(self._texts.setdefault(name, _text(path, node.lineno, node)))
            if name != node.name:
                self.definitions.append(f"{name} = {node.name}")

    def _add_class(self, name: str, kind: type) -> None:
        scope = vars(sys.modules[kind.__module__]) if kind.__module__ in sys.modules else {}
        if scope.get(kind.__name__) is kind and "__file__" in scope:
            self._add_name(kind.__name__, scope)
        else:  # It was made inside a function.
            try:
                source = textwrap.dedent(inspect.getsource(kind))
            except (OSError, TypeError):
                raise NoSource from None
            self._add_names_in(ast.parse(source), scope)
            self.definitions.append(source.rstrip())
        if name != kind.__name__:
            self.definitions.append(f"{name} = {kind.__name__}")

    def _load_ops(self, op: str) -> None:
        """Has the script load whatever registers an op such as "acme.add", or else exit 2."""
        namespace, name = op.split(".")[:2]
        require = f"{self.add_helper('require_op')}({namespace!r}, {name!r}"
        if any(definition.startswith(require) for definition in self.definitions):
            return
        files = torch_private.files_that_register(namespace)
        modules = {getattr(m, "__dict__", {}).get("__file__"): n for n, m in [*sys.modules.items()]}
        found = {file: modules.get(file, "") for file in files if file.endswith(".py")}
        found = {file: module for file, module in found.items() if not module.startswith("torch.")}
        # A package commonly registers ops under its own name, and those in C++ name no module.
        imported = [module for module in (namespace, *found.values()) if _is_installed(module)]
        for module in imported:
            self._import(f"import {module}", module)
        loose = [file for file, module in found.items() if module and module not in imported]
        loose += sorted(torch.ops.loaded_libraries) if not imported else []
        if not (imported or loose):
            self.problems.append(f"load the op {op}. Name what registers it in --device-import")
        self.definitions.append(f"{require}{''.join(f', {file!r}' for file in loose)})")

    def _add_names_in(self, node: ast.AST, scope: Scope) -> None:
        for name in _used_names(node):
            self._add_name(name, scope)
        for each in ast.walk(node):
            match each:
                case ast.Attribute(
                    ast.Attribute(ast.Attribute(ast.Name("torch"), "ops"), space), op
                ):
                    if space != "aten":
                        self._load_ops(f"{space}.{op}")

    def _import(self, statement: str, module: str) -> None:
        if module.partition(".")[0] in _NEED_NO_DEVICE:
            self.imports.add(statement)
            return
        # These come once the device is ready.
        folder = _folder_if_loose(module)
        for line in *([f"sys.path.append({folder!r})"] if folder else []), statement:
            if line not in self.definitions:
                self.definitions.append(line)

    def _add_name(self, name: str, scope: Scope) -> None:
        if name in self._bound or name not in scope or name.startswith("__"):
            return
        path = scope["__file__"]
        statement = _bindings(path).get(name)
        if isinstance(statement, ast.ImportFrom | ast.Import):
            alias = next(alias for alias in statement.names if _bound_by(alias) == name)
            is_a_module = inspect.ismodule(scope[name])
            if isinstance(statement, ast.Import):
                self._import(f"import {ast.unparse(alias)}", alias.name)
            elif (statement.module or "").startswith("conformance.") and not is_a_module:
                self._add_name(name, vars(importlib.import_module(statement.module or "")))
            else:
                module = statement.module or ""
                self._import(f"from {module} import {ast.unparse(alias)}", module)
        elif statement is not None:
            self._bound.add(name)
            self._add_names_in(statement, scope)
            decorators = getattr(statement, "decorator_list", [])
            self.definitions.append(_text(path, [*decorators, statement][0].lineno, statement))


_installed_packages = cache(packages_distributions)


def _is_installed(module: str) -> bool:
    """Tells whether a script can import this module from any folder. It never imports a test."""
    package, leaf = module.partition(".")[0], module.rpartition(".")[2]
    if (
        not {module, package} <= sys.modules.keys()
        or package in ("conformance", "__main__")
        or "test" in leaf.split("_")
    ):
        return False
    path = getattr(sys.modules[package], "__dict__", {}).get("__file__") or ""
    is_standard = package in sys.stdlib_module_names
    return is_standard or package in _installed_packages() or path.startswith(_STAND_INS)


def _folder_if_loose(module: str) -> str:
    """Finds where a module that is not installed comes from, such as the folder of a test."""
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(package), "__dict__", {}).get("__file__")
    if not file or package == "conformance" or _is_installed(package):
        return ""
    path = Path(file).resolve()
    return str(path.parents[path.stem == "__init__"])


def _installed_home(function: Callable[..., Any]) -> tuple[str, str] | None:
    """Finds the installed module that offers `function`, and its name there."""
    own = getattr(function, "__module__", None) or ""
    if inspect.isfunction(function) and not _is_installed(own):
        return None
    # An autograd function's `apply`, or a `custom_op`, does not know which module holds it.
    for module in filter(_is_installed, [own, *sorted(sys.modules, key=len)]):
        for name, value in list(getattr(sys.modules[module], "__dict__", {}).items()):
            if value is function:
                return module, name
    return None


@cache
def _tree(path: str) -> ast.Module:
    return ast.parse("".join(linecache.getlines(path)))


def _text(path: str, first_line: int, node: ast.stmt | ast.expr) -> str:
    lines = linecache.getlines(path)[first_line - 1 : node.end_lineno]
    return textwrap.dedent("".join(x for x in lines if "__tracebackhide__" not in x)).rstrip()


def _bound_by(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


@cache
def _bindings(path: str) -> dict[str, ast.stmt]:
    """Finds the top-level statement that binds each name."""
    found: dict[str, ast.stmt] = {}
    for statement in _tree(path).body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            found[statement.name] = statement
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            found |= dict.fromkeys(map(_bound_by, statement.names), statement)
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
            found |= {n.id: statement for n in names if isinstance(n.ctx, ast.Store)}
    return found


def _node_of(function: Callable[..., Any], path: str) -> ast.FunctionDef | ast.Lambda:
    code, found = function.__code__, []
    for node in ast.walk(_tree(path)):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = [*getattr(node, "decorator_list", []), node][0]
            is_named = getattr(node, "name", "<lambda>") == code.co_name
            if is_named and first.lineno == code.co_firstlineno:
                found.append(node)
    if len(found) > 1:  # Several lambdas start on its line.
        found = [node for node in found if _is_source_of(node, code)]
    if len(found) != 1:
        raise NoSource
    return found[0]


def _is_source_of(node: ast.FunctionDef | ast.Lambda, code: CodeType) -> bool:
    """Tells whether it has the code's parameters, and holds all of its instructions."""
    if not hasattr(code, "co_positions"):  # Python 3.10 keeps no columns.
        return False
    parameters = [each.arg for each in (*node.args.posonlyargs, *node.args.args)]
    starts = [(line, column) for line, _, column, end in code.co_positions() if end]
    first, last = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
    is_inside = all(first <= start < last for start in starts)
    return is_inside and parameters == list(code.co_varnames[: code.co_argcount])


def _used_names(node: ast.AST) -> Iterator[str]:
    """Leaves out those in annotations, which a script never evaluates."""
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
        yield node.id
    for field, value in ast.iter_fields(node):
        if field not in ("annotation", "returns"):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST):
                    yield from _used_names(child)


@dataclass(frozen=True, kw_only=True)
class Frame:
    """Says how a script runs its `reproduce` function."""

    is_flaky: bool = False  # It makes many attempts.
    runs: int = 1  # How many it makes otherwise.
    hang_limit: float = 0  # If the call may never return: how many seconds a child process gets.
    may_refuse_determinism: bool = False

    def around(self, heading: str, first: list[str], adapter: Adapter, extract: Extract) -> str:
        """`first` holds the definitions that show the bug, of which one is `reproduce`."""
        run = "reproduce()"
        if (runs := _FLAKY_RUNS if self.is_flaky else self.runs) > 1:
            run = f"for _ in range({runs}):\n        reproduce()"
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
        self._case_id, self._executor, self.adapter = case_id, executor, executor.adapter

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
        frame = Frame(
            is_flaky=is_flaky,
            runs=trial.call.runs_in_a_script,
            may_refuse_determinism=DETERMINISTIC in trial.variation,
        )
        return self.explanation(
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
        """Writes the script of a call that may kill or hang its process."""
        program = self._executor.prepare(program)
        renderer = _ScriptRenderer(program, self._executor)
        steps = self._steps(call, program, renderer, must_raise=not call.is_valid)
        if call.is_valid:
            steps += map(renderer.expression, self._executor.assertions(program))
        frame = Frame(hang_limit=hang_limit, may_refuse_determinism=DETERMINISTIC in variation)
        steps = _in_modes(steps, program, renderer)
        return self.explanation(failure, steps, frame, renderer.extract).script

    def _steps(
        self, call: Call, program: Program, renderer: _ScriptRenderer, *, must_raise: bool
    ) -> list[str]:
        """Writes the steps up to the download of the results."""
        uploads, calls = renderer.uploads(program), renderer.statements(program.nodes)
        read = f"tensor.to({program.read_as}).cpu()" if program.read_as else "tensor.cpu()"
        results = renderer.expression(Node(helpers.results_in, program.outputs))
        calls.append(f"{ACTUAL.name} = [{read} for tensor in {results}]")
        if program.folding:
            folding = Node(helpers.first_and_oddest, (ACTUAL, *program.folding))
            calls.append(f"{ACTUAL.name}, _row = {renderer.expression(folding)}")
        if not must_raise:
            return [*uploads, *calls]
        if "synchronize" in self.adapter.features:
            calls.append(f"torch.{self.adapter.type}.synchronize()")
        options = {"is_too_large": True} if call.is_too_large else {}
        rejected = renderer.expression(Node(helpers.rejected, ("the invalid call",), options))
        return [*uploads, *block(f"with {rejected}:", calls)]

    def explanation(
        self,
        failure: Failure,
        steps: list[str],
        frame: Frame,
        extract: Extract,
        first: Sequence[str] = (),
    ) -> Explanation:
        heading = comment(self._case_id, failure, self.adapter, _USAGE)
        reproduce = "\n".join(block("def reproduce():", steps))
        script = frame.around(heading, [*filter(None, first), reproduce], self.adapter, extract)
        warnings = [
            f"its repro script cannot {problem}" for problem in dict.fromkeys(extract.problems)
        ]
        if not compiles(script):
            warnings.append("its repro script cannot run, since an argument has no Python literal")
        return Explanation(failure=failure, script=script, warnings=tuple(warnings))


def compiles(script: str) -> bool:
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
    returned = ACTUAL if program.folding else returned
    types = [(part.dtype, part.shape) for part in expected.on_device]
    lines = [renderer.expression(Node(helpers.assert_types, (returned, *types)))]
    if expected.why_unjudged:
        return lines
    names = part_names(call, expected) or ["result"]
    for at, part in enumerate(expected.parts):
        if expected.canonical and at == len(expected.on_device):
            lines.append(f"{ACTUAL.name} += {renderer.expression(expected.canonical)}")
        if expected.canonical and at < len(expected.on_device) and part.free.all():
            continue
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


def comment(case_id: str, failure: Failure, adapter: Adapter, usage: str) -> str:
    """Says what the bug is, and where it was seen. `usage` explains the exit status."""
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
