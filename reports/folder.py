"""Writing the report folder, during a run and at its end."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from conformance.errors import SetupError
from conformance.files import explaining, write_atomically
from conformance.reports import badge, culprits, junit, markdown, page, scripts
from conformance.reports.facts import gate_of
from conformance.reports.lineup import Lineup, Source
from conformance.reports.storage import JOURNAL, RESULTS, encode, read_results
from conformance.results import STILL_GOING, Case, DeviceInfo, Results, Run

PAGE = "report.html"

# Every file that is made from the results. A new kind of report needs only a line here.
REPORTS: dict[str, Callable[[Results], str | bytes]] = {
    "junit.xml": junit.render,
    "summary.md": markdown.render,
}
# The same, for those that can show several runs.
LINEUP_REPORTS: dict[str, Callable[[Lineup], str]] = {PAGE: page.render, "badge.svg": badge.render}


def write_reports(results: Results, folder: Path) -> None:
    """Write the results and each report. Results with no gate are judged with no baseline."""
    cases = sorted(results.cases, key=lambda case: case.id)
    results = replace(results, cases=cases, gate=gate_of(results))
    results.culprits = culprits.rank(results)
    write_atomically(folder / RESULTS, encode(results))
    for name, render in REPORTS.items():
        write_atomically(folder / name, render(results))
    write_page([(results, folder)], folder)


def write_page(sources: Sequence[Source], folder: Path) -> None:
    """Write the HTML report and its badge, and nothing else."""
    lineup = Lineup(sources)
    for name, render in LINEUP_REPORTS.items():
        write_atomically(folder / name, render(lineup))


class Journal:
    """A report folder while cases arrive. If the process dies, it reads as an incomplete run."""

    def __init__(self, folder: Path, device: DeviceInfo, run: Run) -> None:
        """Open the folder, and remove the report of the run before."""
        self.folder = folder
        run = replace(run, incomplete=STILL_GOING)
        with explaining("write to", folder):
            folder.mkdir(parents=True, exist_ok=True)
            stale = [folder / name for name in (*REPORTS, *LINEUP_REPORTS)]
            stale += _earlier_scripts(folder)
            (folder / JOURNAL).unlink(missing_ok=True)
            write_atomically(folder / RESULTS, encode(Results(device=device, run=run, cases=[])))
            for path in stale:
                path.unlink(missing_ok=True)

    def append(self, case: Case, script: str = "") -> Case:
        """Record a finished case. Returns it with `repro` set to where its script went."""
        case = replace(case, repro=scripts.save_script(case.id, script, self.folder))
        with explaining("write to", self.folder), (self.folder / JOURNAL).open("ab") as file:
            file.write(encode(case))
        return case

    def finish(self, results: Results) -> None:
        write_reports(results, self.folder)
        with explaining("write to", self.folder):
            (self.folder / JOURNAL).unlink(missing_ok=True)


def _earlier_scripts(folder: Path) -> list[Path]:
    """Only those that the earlier results list, under the name that the harness gives them."""
    with suppress(SetupError):
        return [
            folder / case.repro
            for case in read_results(folder).cases
            if case.repro and case.repro == scripts.script_name(case.id)
        ]
    return []
