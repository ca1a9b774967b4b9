"""This is the pytest plugin. A controller records and judges, and its workers run the cases."""

import argparse
from collections.abc import Generator
from contextlib import suppress

import pytest

from conformance.plugin import options
from conformance.plugin.assignment import SUITES, assign, supersede_unless_started, usage_errors
from conformance.plugin.messages import WorkerLink


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    if isinstance(config := pluginmanager.get_plugin("pytestconfig"), pytest.Config):
        # This comes before the options are parsed, since a mistyped one fails the start too.
        config.add_cleanup(lambda: supersede_unless_started(config))
    group = parser.getgroup("conformance", "device conformance")
    for flag, attributes in options.flags():
        with suppress(ValueError, argparse.ArgumentError):  # A vendor's conftest keeps its own.
            group.addoption(flag, **attributes)


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    """A worker is what lets the run outlive a crash, so there is one unless the user objects."""
    option = config.option
    if options.is_active(config) and config.pluginmanager.has_plugin("xdist"):
        in_one_process = option.usepdb or option.trace or hasattr(config, "workerinput")
        option.conformance_spreads = option.numprocesses in ("auto", "logical")
        if option.conformance_spreads:
            option.maxprocesses = option.maxprocesses or 16  # Each holds a device context.
        if option.numprocesses is None and not option.tx and not in_one_process:
            option.numprocesses = 1
        if option.maxworkerrestart is None:
            option.maxworkerrestart = str(10**9)
        # The gate's own summary lists the failures, and few of them have a traceback to read.
        option.reportchars = "N" if option.reportchars == "fE" else option.reportchars
        option.tbstyle = "short" if option.tbstyle == "auto" else option.tbstyle
    return (yield)


@pytest.hookimpl(trylast=True)  # After xdist has decided whether to distribute.
def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "op(name, *aliases): the op that a case is about")
    config.addinivalue_line("markers", "level(name, smoke={}): the lowest level that runs a case")
    config.addinivalue_line("markers", "pairwise: its calls share out every pair of variations")
    config.addinivalue_line("markers", "triples: its calls share out every three variations")
    config.addinivalue_line("markers", "extremes: its calls are stretched, emptied and poisoned")
    config.addinivalue_line("markers", "modes: its calls are made in each pair of modes")
    config.addinivalue_line("markers", "sweep: only its smoke cases meet every variation")
    if not options.is_active(config) or config.option.help:
        return
    if not config.option.file_or_dir:
        config.args = [str(SUITES)]
        config.option.importmode = "importlib"
        config.addinivalue_line("python_files", "test_*.py")
        config.addinivalue_line("python_functions", "test_")

    # Each process imports only its own side.
    register = config.pluginmanager.register
    if hasattr(config, "workerinput"):
        from conformance.plugin.runner import Runner
        from conformance.plugin.survival import WorkerLife

        link = WorkerLink(config.workerinput)
        runner = Runner(link.assignment, link.send, link.suspects)
        link.listen(runner.clock.expect)
        runner.register(config)
        register(WorkerLife(link, runner))
        return

    from conformance.plugin.recorder import Recorder

    with usage_errors():
        assignment = assign(config)
    register(recorder := Recorder(config, assignment))
    if config.pluginmanager.has_plugin("dsession"):
        from conformance.plugin.supervisor import Supervisor

        register(Supervisor(config, assignment, recorder))
    else:
        from conformance.plugin.budget import OneProcess
        from conformance.plugin.runner import Runner

        runner = Runner(assignment, recorder.receive, suspects=set())
        runner.register(config)
        if recorder.agenda:
            register(OneProcess(recorder.agenda, runner.clock))
