"""`conformance merge`: join the shards of a run, and gate the whole."""

import argparse
from pathlib import Path

from conformance.gate import conclude
from conformance.gate.merging import merge
from conformance.reports import Journal, read_results, terminal
from conformance.reports.scripts import read_script, save_script
from conformance.reports.storage import locate
from conformance.settings import Settings, resolve


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("shards", nargs="+", type=Path, metavar="RESULTS", help="a results.json, or its folder")
    add("--report-dir", metavar="DIR", help="default: conformance-report")
    add("--baseline", metavar="FILE", help="known failures, in TOML")
    add("--update-baseline", action="store_true", help="make the baseline match these results")
    add("--require-reasons", action="store_true", help="fail on a baseline entry with no reason")
    add("--forbid-fallback", action="store_true", help="fail on a case that ran on the CPU")


def run(options: argparse.Namespace) -> int:
    given = {
        name: value for name in Settings.__struct_fields__ if (value := vars(options).get(name))
    }
    settings = resolve(given, Path.cwd())
    folder = Path(settings.report_dir)

    shards = [(str(path), read_results(path)) for path in map(locate, options.shards)]
    results = merge(shards)
    # Read before the folder is cleared, since it may be one of the shards' own.
    scripts = {
        case.id: read_script(case, Path(name).parent)
        for name, shard in shards
        for case in shard.cases
        if case.repro
    }
    results.gate = conclude(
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
