"""Gathers the source of a function and of all that it uses, for a script that stands alone."""

import ast
import importlib
import inspect
import linecache
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from importlib.metadata import packages_distributions
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from conformance.devices import standins, torch_private
from conformance.program import helpers
from conformance.program.printing import can_be_spelled_out, literal, path_of

Scope = Mapping[str, Any]  # A module's globals.

_NEED_NO_DEVICE = {*sys.stdlib_module_names, "torch", "numpy", "pytest", "hypothesis"}
_STAND_INS = str(Path(standins.__file__).parent)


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
        """Make `name` mean this function or class. A function loses its decorators."""
        if op := torch_private.custom_op_name(function):
            self._load_ops(op)
            self.definitions.append(f"{name} = torch.ops.{op}")
        elif path := path_of(function):
            self.definitions.append(f"{name} = {path}")
        elif home := _installed_home(function):
            module, attribute = home
            alias = f" as {name}" if name != attribute else ""
            self._import(f"from {module} import {attribute}{alias}", module)
        elif inspect.isclass(function):
            self._add_class(name, function)
        elif inspect.isfunction(function := inspect.unwrap(function)):
            self._bound.add(name)
            self._paste_function(name, function)
        else:
            raise NoSource
        self._bound.add(name)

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
        """Have the script load whatever registers an op such as "acme.add", or else exit 2."""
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
        elif statement not in self.definitions:  # These come once the device is ready.
            self.definitions.append(statement)

    def _add_name(self, name: str, scope: Scope) -> None:
        if name in self._bound or name not in scope or name.startswith("__"):
            return
        path = scope["__file__"]
        statement = _bindings(path).get(name)
        if isinstance(statement, ast.ImportFrom | ast.Import):
            alias = next(alias for alias in statement.names if _bound_by(alias) == name)
            if isinstance(statement, ast.Import):
                self._import(f"import {ast.unparse(alias)}", alias.name)
            elif (statement.module or "").startswith("conformance."):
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
    """Whether a script can import this loaded module from any folder. Tests are never imported."""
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


def _installed_home(function: Callable[..., Any]) -> tuple[str, str] | None:
    """The installed module that offers `function`, and its name there."""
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
    """The top-level statement that binds each name."""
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
    """Whether it has the code's parameters, and holds all of its instructions."""
    if not hasattr(code, "co_positions"):  # Python 3.10 keeps no columns.
        return False
    parameters = [each.arg for each in (*node.args.posonlyargs, *node.args.args)]
    starts = [(line, column) for line, _, column, end in code.co_positions() if end]
    first, last = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
    is_inside = all(first <= start < last for start in starts)
    return is_inside and parameters == list(code.co_varnames[: code.co_argcount])


def _used_names(node: ast.AST) -> Iterator[str]:
    """But for those in annotations, which a script never evaluates."""
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
        yield node.id
    for field, value in ast.iter_fields(node):
        if field not in ("annotation", "returns"):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST):
                    yield from _used_names(child)
