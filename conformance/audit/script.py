"""Reads which script a command is to run, and runs one in this process as Python would."""

import argparse
import builtins
import importlib.machinery
import importlib.util
import runpy
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from conformance.errors import SetupError


class Target(NamedTuple):
    """Names a script or a module, with its own arguments."""

    name: str
    args: list[str]
    is_a_module: bool

    @property
    def arguments(self) -> list[str]:
        """Gives those that Python would take."""
        return ["-m"] * self.is_a_module + [self.name, *self.args]

    @property
    def short_name(self) -> str:
        return f"-m {self.name}" if self.is_a_module else Path(self.name).name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-m", action="store_true", help="SCRIPT is a module, as for `python -m`")
    # As one argument they keep a `--` of the script's, which argparse would drop.
    add("script", nargs=argparse.PARSER, metavar="SCRIPT", help="a Python file, and its arguments")


def target_of(options: argparse.Namespace) -> Target:
    """Raises `SetupError` if there is no such script. It imports nothing."""
    name, *args = options.script[options.script[0] == "--" :] or [""]
    if options.m:
        package = name.partition(".")[0]
        is_here = importlib.machinery.PathFinder.find_spec(package, [str(Path.cwd())])
        if not (package and (is_here or importlib.util.find_spec(package))):
            raise SetupError(f"there is no module {name}. Give one that `python -m` would find.")
    elif not Path(name).is_file():
        raise SetupError(f"there is no script {name}. Give a Python file, and then its arguments.")
    return Target(name, args, options.m)


def run_script(target: Target) -> BaseException | None:
    """Returns what it raised, after printing that as Python would."""
    sys.argv = [target.name, *target.args]
    # It stays the main module, so that its classes can be pickled until the process ends.
    sys.modules["__main__"] = main = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    try:
        if target.is_a_module:
            sys.path.insert(0, str(Path.cwd()))
            runpy._run_module_as_main(target.name)  # type: ignore[attr-defined]
        else:
            path = Path(target.name).absolute()
            sys.path.insert(0, str(path.resolve().parent))
            main.__file__ = str(path)
            exec(compile(path.read_bytes(), path, "exec"), vars(main))
    except SystemExit as ending:
        if not isinstance(ending.code, int | None):
            print(ending.code, file=sys.stderr)
        return ending
    except BaseException as ending:
        frames = ending.__traceback__
        traceback.print_exception(type(ending), ending, frames and frames.tb_next)
        return ending
    return None
