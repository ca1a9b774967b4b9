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
from typing import Any

import torch

from conformance.devices import standins
from conformance.engine.source.literals import literal

Scope = Mapping[str, Any]  # A module's globals.

_NEED_NO_DEVICE = {*sys.stdlib_module_names, "torch", "numpy", "pytest", "hypothesis"}
_STAND_INS = str(Path(standins.__file__).parent)


class Extract:
    """Imports and definitions, each after those that it needs. The harness's own are pasted."""

    def __init__(self) -> None:
        self.imports = {"import torch"}
        self.definitions: list[str] = []
        self._bound: set[str] = set()

    def add_names_in(self, source: str | ast.AST, scope: Scope) -> None:
        for name in _used_names(ast.parse(source) if isinstance(source, str) else source):
            self._add_name(name, scope)

    def add_function(self, name: str, function: Callable[..., Any]) -> None:
        """Make `name` mean this function, without its decorators."""
        self._bound.add(name)
        if type(function).__module__ == "torch._ops":
            namespace = str(function).partition(".")[0]
            if _is_installed(namespace):  # A package commonly registers ops under its own name.
                self._import(f"import {namespace}", namespace)
            self.definitions.append(f"{name} = torch.ops.{function}")
        elif torch_name := torch.overrides.resolve_name(function):
            self.definitions.append(f"{name} = {torch_name}")
        elif home := _installed_home(function):
            module, attribute = home
            alias = f" as {name}" * (name != attribute)
            self._import(f"from {module} import {attribute}{alias}", module)
        elif inspect.isfunction(function := inspect.unwrap(function)):
            path = function.__code__.co_filename
            node = _node_of(function, path)
            for free, value in inspect.getclosurevars(function).nonlocals.items():
                self._bound.add(free)
                self.definitions.append(f"{free} = {literal(value)}")
            for part in [node.args, *(node.body if isinstance(node.body, list) else [node.body])]:
                self.add_names_in(part, function.__globals__)
            if isinstance(node, ast.Lambda):
                self.definitions.append(f"{name} = {ast.unparse(node)}")
            else:
                self.definitions.append(_text(path, node.lineno, node))
                self.definitions += [f"{name} = {node.name}"] * (name != node.name)
        elif inspect.isbuiltin(function):
            self.imports.add(f"from {function.__module__} import {function.__name__} as {name}")
        else:
            raise OSError(f"{name} has no source, and no installed module holds it")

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
            self.add_names_in(statement, scope)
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
    return package in _installed_packages() or path.startswith(_STAND_INS)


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
    for node in ast.walk(_tree(path)):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = [*getattr(node, "decorator_list", []), node][0]
            is_named = getattr(node, "name", "<lambda>") == function.__code__.co_name
            if is_named and first.lineno == function.__code__.co_firstlineno:
                return node
    raise OSError(f"the source of {function.__name__} is not available")


def _used_names(node: ast.AST) -> Iterator[str]:
    """But for those in annotations, which a script never evaluates."""
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
        yield node.id
    for field, value in ast.iter_fields(node):
        if field not in ("annotation", "returns"):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST):
                    yield from _used_names(child)
