"""Passes an audit on to each process that a script starts, through two environment variables.

The script's own `os.environ` does not show them, and whatever it sets there, a child gets them.
"""

import os
import subprocess
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import wraps
from pathlib import Path
from typing import Any

FOLDER = "CONFORMANCE_AUDIT_FOLDER"
MAIN = "CONFORMANCE_AUDIT_MAIN"  # Only the script's own process gets this one.
_PATH = "PYTHONPATH"
_BOOT = str(Path(__file__).with_name("boot"))
# Each of these takes a whole environment, by this position or as `env`.
_STARTERS: list[tuple[Any, str, int]] = [
    (subprocess.Popen, "__init__", 11),
    (os, "execve", 2),
    (os, "posix_spawn", 2),
    (os, "posix_spawnp", 2),
]


def with_the_audit(environment: Mapping[Any, Any], folder: Path) -> dict[str, str]:
    variables = {os.fsdecode(name): os.fsdecode(value) for name, value in environment.items()}
    if variables.get(_PATH, "").split(os.pathsep)[0] == _BOOT and FOLDER in variables:
        return variables  # The script runs an audit of its own.
    path = os.pathsep.join(filter(None, [_BOOT, variables.get(_PATH)]))
    return variables | {_PATH: path, FOLDER: str(folder)}


def hide_the_audit() -> None:
    """Leaves `os.environ` as it would have been."""
    for name in (FOLDER, MAIN):
        os.environ.pop(name, None)
    entries = [each for each in os.environ.pop(_PATH, _BOOT).split(os.pathsep) if each != _BOOT]
    if entries:
        os.environ[_PATH] = os.pathsep.join(entries)


def pass_on(folder: Path) -> ExitStack:
    """Has each new process join the audit, until the returned stack is closed."""
    stack, putenv, unsetenv = ExitStack(), os.putenv, os.unsetenv

    def export(own_path: str) -> None:
        for name, value in with_the_audit({_PATH: own_path}, folder).items():
            putenv(name, value)

    def put(name: Any, value: Any) -> None:
        export(os.fsdecode(value)) if os.fsdecode(name) == _PATH else putenv(name, value)

    def unset(name: Any) -> None:
        export("") if os.fsdecode(name) == _PATH else unsetenv(name)

    @stack.callback
    def restore() -> None:
        unsetenv(FOLDER)
        os.putenv(_PATH, os.environ[_PATH]) if _PATH in os.environ else os.unsetenv(_PATH)

    def patch(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        stack.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, replacement)

    export(os.environ.get(_PATH, ""))
    patch(os, "putenv", put)
    patch(os, "unsetenv", unset)
    for owner, name, position in _STARTERS:
        if hasattr(owner, name):
            patch(owner, name, _passing_on(getattr(owner, name), position, folder))
    return stack


def _passing_on(start: Callable[..., Any], position: int, folder: Path) -> Callable[..., Any]:
    @wraps(start)
    def passing_on(*args: Any, **kwargs: Any) -> Any:
        given = list(args)
        if len(given) > position and given[position] is not None:
            given[position] = with_the_audit(given[position], folder)
        elif kwargs.get("env") is not None:
            kwargs["env"] = with_the_audit(kwargs["env"], folder)
        return start(*given, **kwargs)

    return passing_on
