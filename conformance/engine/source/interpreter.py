"""Runs a program's lines."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from types import CodeType
from typing import Any

from conformance.engine.source import portable

_HELPERS = {name: value for name, value in vars(portable).items() if not name.startswith("_")}
_HELPERS["__name__"] = "trial"  # A graph compiler may ask for the module of a trial's lambda.


def new_scope(*names: Mapping[str, Any]) -> dict[str, Any]:
    """These names, with the helpers that a repro script would hold."""
    scope = _HELPERS.copy()
    for each in names:
        scope.update(each)
    return scope


@lru_cache(maxsize=2**14)
def _compiled(source: str, mode: str) -> CodeType:
    return compile(source, "<trial>", mode)


def execute(lines: Iterable[str], scope: dict[str, Any]) -> None:
    for line in lines:
        exec(_compiled(line, "exec"), scope)


def evaluate(expression: str, scope: dict[str, Any]) -> Any:
    return eval(_compiled(expression, "eval"), scope)
