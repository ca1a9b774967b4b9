"""Defines the command-line options. `formats/settings.py` gives their meaning and defaults."""

import argparse
from collections.abc import Iterator
from typing import Any

import pytest

from conformance.formats.project import project_settings

_PREFIX = "conformance_"
_REPEATABLE = {"--device-import", "--suite", "--op", "--case", "--fault", "--workload"}
_SAME_AS = {"--case-timeout": "--call-timeout"}
_RUN_NO_CASE = (  # pytest's own options, by their names in `config.option`.
    *("help", "version", "markers", "showfixtures", "show_fixtures_per_test", "cacheshow"),
    *("collectonly", "setuponly", "setupplan"),
)
_OPTIONS = {
    "--device=NAME[:INDEX]": "the device to test: npu, cuda, ipu, cpu, or any that torch knows",
    "--device-import=MODULE[:FUNC]": "import, and call, this before the device is opened",
    "--compile=BACKEND": "put every check through torch.compile with this backend",
    "--emulate=auto|never|always": "auto emulates only where the vendor's stack is not installed",
    "--suite=NAME,...": "core (the default suites), all, or suites by name",
    "--workload=FILE": "run what `conformance record` wrote, in place of the default suites",
    "--op=NAME,...": "only these ops, by OpInfo or ATen name",
    "--case=ID": "only this case. Writes no report unless --report-dir is given",
    "--level=smoke|standard|exhaustive": "how deep to go. Default: standard",
    "--budget=TIME": "run the most telling cases of all suites first, and end near 90s, 10m or 2h",
    "--seed=N": "the same seed gives the same inputs. Default: 0",
    "--shard=I/N": "run part I of N. Join the parts with `conformance merge`",
    "--build-id=TEXT": "names what is tested. `conformance merge` refuses shards that differ",
    "--call-timeout=SECONDS": "a call that takes longer is a timeout. Default: 120",
    "--case-timeout=SECONDS": "another name for --call-timeout",
    "--report-dir=DIR": "default: conformance-report",
    "--declarations=FILE": "what the device lacks and how it deviates, in TOML",
    "--baseline=FILE": "known failures, in TOML",
    "--update-baseline": "make the baseline match this run",
    "--require-reasons": "fail on a baseline entry that gives no reason",
    "--forbid-fallback": "fail on a judged call in which any op ran on the CPU",
    "--skip-unsafe-calls": "leave out the invalid calls that abort or hang some stacks",
    "--fault=NAME,...": "switch on a known bug in an emulator",
}


def flags() -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each flag, with the keywords that argparse takes for it."""
    for usage, purpose in _OPTIONS.items():
        flag, _, metavar = usage.partition("=")
        action = "append" if flag in _REPEATABLE else "store" if metavar else "store_true"
        dest = _PREFIX + _SAME_AS.get(flag, flag)[2:].replace("-", "_")
        attributes = {"action": action, "dest": dest, "default": None, "help": purpose}
        yield flag, attributes | ({"metavar": metavar} if metavar else {})


def given(config: pytest.Config) -> dict[str, Any]:
    """Returns the options that the command line has, by the name of their setting."""
    return by_setting(config.option)


def parse(args: list[str]) -> dict[str, Any]:
    """Does as `given` does, for a command line that pytest has refused."""
    return by_setting(_split(args)[0])


def by_setting(parsed: argparse.Namespace) -> dict[str, Any]:
    names = (attributes["dest"] for _, attributes in flags())
    values = {name.removeprefix(_PREFIX): getattr(parsed, name, None) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def is_active(config: pytest.Config) -> bool:
    start = config.invocation_params.dir
    return "device" in given(config) or "device" in project_settings(start, lenient=True)[1]


def writes_report(config: pytest.Config, given: dict[str, Any]) -> bool:
    """A run writes none if pytest is only to show something, or for `--case` alone."""
    return runs_cases(config) and ("case" not in given or "report_dir" in given)


def runs_cases(config: pytest.Config) -> bool:
    return not any(getattr(config.option, name, None) for name in _RUN_NO_CASE)


def other_arguments(args: list[str]) -> list[str]:
    """Takes out these options, whose values pytest would take for paths until it knows them."""
    return _split(args)[1]


def _split(args: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for flag, attributes in flags():
        parser.add_argument(flag, **attributes)
    try:
        return parser.parse_known_args(args)
    except argparse.ArgumentError:  # pytest will say so.
        return argparse.Namespace(), args
