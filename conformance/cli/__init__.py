"""Runs the `conformance` command. Each subcommand is a module with `configure` and `run`."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from conformance import __version__
from conformance.errors import SetupError, unknown

CANNOT_START = 4
INTERRUPTED = 2

COMMANDS = {
    "audit": "run a script, and name the first op that the device gets wrong",
    "record": "write the distinct calls of a script to a workload file",
    "devices": "list the devices that can be tested here",
    "init": "write settings, declarations and a CI workflow for a device",
    "import-skips": "add a list of switched-off PyTorch tests to a baseline",
    "selfcheck": "show that the suites catch the faults of the emulators",
    "merge": "join the shards of a run, and gate the whole",
    "report": "make the HTML report of a run, or of several side by side",
    "diff": "compare two runs, and exit 1 on a regression",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SetupError(f"{message} (see `{self.prog} --help`)")


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal may not be Unicode.
    try:
        return _dispatch(sys.argv[1:] if argv is None else argv)
    except SetupError as error:
        from conformance.reports.text import one_line

        print(f"conformance: {one_line(str(error), 1000)}", file=sys.stderr)
        return CANNOT_START
    except BrokenPipeError:  # As after `| head`. Python flushes again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return INTERRUPTED
    except KeyboardInterrupt:
        return INTERRUPTED


def _dispatch(argv: Sequence[str]) -> int:
    parser = _Parser(prog="conformance", epilog="To run the suites: pytest --device=NAME")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    parsers = {
        name: commands.add_parser(name, help=purpose, description=purpose)
        for name, purpose in COMMANDS.items()
    }
    if argv and not argv[0].startswith("-"):
        if argv[0] not in COMMANDS:
            raise unknown("command", argv[0], COMMANDS)
        # Only the chosen command is imported, since some need torch.
        module = importlib.import_module(f"{__name__}.{argv[0].replace('-', '_')}")
        module.configure(parsers[argv[0]])
        parsers[argv[0]].set_defaults(run=module.run)
    options = parser.parse_args(argv)
    status: int = options.run(options)
    print(end="", flush=True)  # So that a closed pipe shows here, and not at exit.
    return status
