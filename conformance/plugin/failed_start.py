"""Sees to it that a run which never starts leaves no report that says "Gate passed"."""

from pathlib import Path

import pytest

from conformance.formats.project import project_settings
from conformance.formats.settings import report_folder
from conformance.plugin import options

HAS_STARTED = pytest.StashKey[bool]()


def watch_for_a_failed_start(config: pytest.Config) -> None:
    """Call it before the options are parsed, since a mistyped one fails the start too."""
    config.add_cleanup(lambda: _supersede_unless_started(config))


def _supersede_unless_started(config: pytest.Config) -> None:
    if config.stash.get(HAS_STARTED, False) or hasattr(config, "workerinput"):
        return
    start = config.invocation_params.dir
    given = options.given(config) or options.parse(list(config.invocation_params.args))
    settings = project_settings(start, lenient=True)[1]
    if ("device" in given or "device" in settings) and options.writes_report(config, given):
        from conformance.reports.claim import note_failed_start

        note_failed_start(Path(start, report_folder(given, start)))
