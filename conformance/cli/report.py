"""`conformance report`: make the HTML report and the badge from one or more results files."""

import argparse
from pathlib import Path

from conformance.reports import read_results
from conformance.reports.facts import EMULATED
from conformance.reports.folder import PAGE, write_page
from conformance.reports.storage import locate
from conformance.reports.text import visible


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        nargs="+",
        type=Path,
        metavar="RESULTS",
        help="a results.json, or its folder; of two runs of one device, the older comes first",
    )
    parser.add_argument(
        "--report-dir",
        type=Path,
        default=Path("conformance-report"),
        metavar="DIR",
        help="default: conformance-report",
    )


def run(options: argparse.Namespace) -> int:
    sources = [(read_results(path), path.parent) for path in map(locate, options.runs)]
    write_page(sources, options.report_dir)
    print(f"Report: {visible(str(options.report_dir / PAGE))}")
    if any(results.device.emulated for results, _ in sources):
        print(EMULATED)
    return 0
