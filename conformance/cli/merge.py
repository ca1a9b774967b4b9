"""`conformance merge`: join the shards of a run, and gate the whole."""

import argparse
from pathlib import Path

import msgspec

from conformance.gate import Policy, conclude
from conformance.gate.merging import merge
from conformance.reports import Journal, read_results, terminal
from conformance.reports.scripts import read_script, save_script
from conformance.reports.storage import locate
from conformance.toml import TomlFile


class _Settings(msgspec.Struct, rename="kebab"):
    """The keys of `[tool.conformance]` that a merge shares with a run."""

    report_dir: str = ""
    baseline: str = ""
    require_reasons: bool = False
    forbid_fallback: bool = False


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("shards", nargs="+", type=Path, metavar="RESULTS", help="a results.json, or its folder")
    add("--report-dir", type=Path, metavar="DIR", help="default: conformance-report")
    add("--baseline", type=Path, metavar="FILE", help="known failures, in TOML")
    add("--update-baseline", action="store_true", help="make the baseline match these results")
    add("--require-reasons", action="store_true", help="fail on a baseline entry with no reason")
    add("--forbid-fallback", action="store_true", help="fail on a case that ran on the CPU")


def run(options: argparse.Namespace) -> int:
    root, settings = _settings()
    baseline = options.baseline or (root / settings.baseline if settings.baseline else None)
    folder = options.report_dir or (
        root / settings.report_dir if settings.report_dir else Path("conformance-report")
    )
    policy = Policy(
        require_reasons=options.require_reasons or settings.require_reasons,
        forbid_fallback=options.forbid_fallback or settings.forbid_fallback,
    )

    shards = [(str(path), read_results(path)) for path in map(locate, options.shards)]
    results = merge(shards)
    # Read before the folder is cleared, since it may be one of the shards' own.
    scripts = {
        case.id: read_script(case, Path(name).parent)
        for name, shard in shards
        for case in shard.cases
        if case.repro
    }
    results.gate = conclude(results, baseline, policy, update=options.update_baseline)

    journal = Journal(folder, results.device, results.run)
    for case in results.cases:
        if case.repro:
            case.repro = save_script(case.id, scripts[case.id], folder)
    journal.finish(results)
    print(*terminal.header(results.device, results.run), "", sep="\n")
    print(*terminal.footer(results, folder), sep="\n")
    return 0 if results.gate.passed else 1


def _settings() -> tuple[Path, _Settings]:
    """The settings of the nearest pyproject.toml, and the folder that their paths start from."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        if (path := folder / "pyproject.toml").is_file():
            file = TomlFile.read(path)
            table = file.parse().get("tool", {}).get("conformance", {})
            shared = {key: table[key] for key in _Settings.__struct_encode_fields__ if key in table}
            return folder, file.convert(shared, _Settings)
    return Path(), _Settings()
