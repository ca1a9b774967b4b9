"""`conformance merge` joins the shards of a run, and gates the whole."""

import argparse
import gc
from pathlib import Path

from conformance.errors import SetupError
from conformance.formats.settings import Settings, report_folder, resolve
from conformance.gate import finalize
from conformance.gate.merge import merge
from conformance.reports import Journal, read_results, terminal
from conformance.reports.claim import FolderClaim, note_failed_start
from conformance.reports.scripts import read_script, save_script
from conformance.reports.storage import RESULTS, locate


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("shards", nargs="+", type=Path, metavar="RESULTS", help="a results.json, or its folder")
    add("--report-dir", metavar="DIR", help="default: conformance-report")
    add("--build-id", metavar="TEXT", help="refuse any shard that was not run with this id")
    add("--baseline", metavar="FILE", help="known failures, in TOML")
    add("--update-baseline", action="store_true", help="make the baseline match these results")
    add("--require-reasons", action="store_true", help="fail on a baseline entry with no reason")
    add("--forbid-fallback", action="store_true", help="fail on a case that ran on the CPU")


def run(options: argparse.Namespace) -> int:
    given = {
        name: value for name in Settings.__struct_fields__ if (value := vars(options).get(name))
    }
    folder = report_folder(given, Path.cwd())
    # The cases hold millions of lists and dicts, and no cycle. Scanning them doubles the time.
    gc.disable()
    try:
        return _merge(options.shards, resolve(given, Path.cwd()))
    except SetupError:
        # A shard's own folder is left as it is, or the merge could not be tried again.
        inputs = {path.resolve() for path in options.shards}
        if inputs.isdisjoint([folder.resolve(), folder.resolve() / RESULTS]):
            note_failed_start(folder)
        raise
    finally:
        gc.enable()


def _merge(paths: list[Path], settings: Settings) -> int:
    folder = Path(settings.report_dir)
    shards = [(str(path), read_results(path)) for path in map(locate, paths)]
    results = merge(shards, settings.build_id)
    # Read before the folder is cleared, since it may be one of the shards' own.
    scripts = {
        case.id: read_script(case, Path(name).parent)
        for name, shard in shards
        for case in shard.cases
        if case.repro
    }
    with FolderClaim(folder):
        results.gate = finalize(
            results, settings.baseline_path, settings.policy, update=settings.update_baseline
        )
        journal = Journal(folder, results.device, results.run)
        for case in results.cases:
            if case.repro:
                case.repro = save_script(case.id, scripts[case.id], folder)
        journal.finish(results)
    print(*terminal.header(results.device, results.run), "", sep="\n")
    print(*terminal.footer(results, folder), sep="\n")
    return 0 if results.gate.passed else 1
