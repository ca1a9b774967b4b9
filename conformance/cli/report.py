"""`conformance report` makes the HTML report and the badge from one or more results files."""

import argparse
from pathlib import Path

from conformance.formats.settings import resolve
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
        help="a results.json, or its folder; of two runs of one device, the older comes first; "
        "three or more make a trend",
    )
    parser.add_argument("--report-dir", metavar="DIR", help="default: conformance-report")


def run(options: argparse.Namespace) -> int:
    given = {} if options.report_dir is None else {"report_dir": options.report_dir}
    folder = Path(resolve(given, Path.cwd()).report_dir)
    sources = [(read_results(path), path.parent) for path in map(locate, options.runs)]
    write_page(sources, folder)
    print(f"Report: {visible(str(folder / PAGE))}")
    if any(results.device.emulated for results, _ in sources):
        print(EMULATED)
    return 0
