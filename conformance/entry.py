"""Loads the plugin only for a run that asks for a device. Every other run pays for this file."""

from collections.abc import Generator
from pathlib import Path

import pytest

_RESTART = pytest.StashKey[bool]()


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None]:
    yield
    if not _asks_for_a_device(args, early_config.invocation_params.dir):
        return
    manager = early_config.pluginmanager
    if not manager.has_plugin("conformance.plugin") and hasattr(
        parser.parse_known_args([]), "device"
    ):
        return  # The option is someone else's.
    pytest.register_assert_rewrite("conformance.plugin")  # Or importing it first would warn.
    from conformance.plugin.options import other_arguments

    has_conftest = any(name.endswith("conftest.py") for name, _ in manager.list_name_plugin())
    if has_conftest and not parser.parse_known_args(other_arguments(args)).file_or_dir:
        # A project's conftest could replace the `device` fixture, and it cannot be unloaded.
        early_config.stash[_RESTART] = True
        args.clear()
    else:
        manager.import_plugin("conformance.plugin")


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    if config.stash.get(_RESTART, False):
        return pytest.main(["--noconftest", *config.invocation_params.args])
    return None


def _asks_for_a_device(args: list[str], start: Path) -> bool:
    if any(arg.partition("=")[0] == "--device" for arg in args):
        return True
    from conformance.formats.project import project_settings

    return "device" in project_settings(start, lenient=True)[1]
