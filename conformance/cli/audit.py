"""`conformance audit` runs a script unchanged, and judges its calls on the device."""

import argparse
from contextlib import ExitStack
from pathlib import Path

from conformance.audit import script
from conformance.audit.job import conclude, plan
from conformance.audit.supervision import Supervisor
from conformance.cli import INTERRUPTED
from conformance.errors import SetupError
from conformance.formats.settings import report_folder
from conformance.plugin import options as run_options
from conformance.reports.claim import FolderClaim, note_failed_start

_AS_IN_A_RUN = {
    *("--device", "--device-import", "--emulate", "--fault", "--declarations", "--seed"),
    *("--call-timeout", "--report-dir", "--build-id", "--baseline", "--update-baseline"),
    *("--require-reasons", "--forbid-fallback"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    for flag, attributes in run_options.flags():
        if flag in _AS_IN_A_RUN:
            add(flag, **attributes)
    add("--every-call", action="store_true", help="judge every call, and not a thinning sample")
    add(
        "--save-inputs",
        action="store_true",
        help="save the script's own tensors, if a failure needs them",
    )
    script.add_arguments(parser)


def run(options: argparse.Namespace) -> int:
    given = run_options.by_setting(options)
    folder = report_folder(given, Path.cwd())
    with ExitStack() as stack:
        try:
            target = script.target_of(options)
            # The script's arguments are left out of the report, since they may hold secrets.
            name = target.short_name
            job = plan(given, name, every_call=options.every_call, save_inputs=options.save_inputs)
            folder = Path(job.folder)
            stack.enter_context(FolderClaim(folder))
            results = Supervisor(job).run(target.arguments)
        except SetupError:
            stack.close()
            note_failed_start(folder)
            raise
        has_passed = conclude(job, results)
    return INTERRUPTED if results.run.incomplete.startswith("interrupted") else int(not has_passed)
