"""Writing the report folder, during a run and at its end."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from conformance.errors import SetupError
from conformance.files import explaining, write_atomically, write_together
from conformance.formats.results import STILL_GOING, Case, DeviceInfo, Results, Run
from conformance.reports import badge, culprits, junit, markdown, page, scripts
from conformance.reports.facts import gate_of
from conformance.reports.lineup import Lineup, Source
from conformance.reports.storage import JOURNAL, RESULTS, encode, read_script_names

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
    reports = {folder / name: render(results) for name, render in REPORTS.items()}
    page_files = _page_files([(results, folder)], folder)
    write_together({folder / RESULTS: encode(results), **reports, **page_files})


def write_page(sources: Sequence[Source], folder: Path) -> None:
    """Write the HTML report and its badge, and nothing else."""
    write_together(_page_files(sources, folder))


def _page_files(sources: Sequence[Source], folder: Path) -> dict[Path, str]:
    lineup = Lineup(sources)
    return {folder / name: render(lineup) for name, render in LINEUP_REPORTS.items()}


class Journal:
    """A report folder while cases arrive. If the process dies, it reads as an incomplete run."""

    def __init__(self, folder: Path, device: DeviceInfo, run: Run) -> None:
        """Open the folder, and remove the report of the run before."""
        self.folder = folder
        self._is_cut_short = False
        self._unsaved_scripts: dict[str, str] = {}
        run = replace(run, incomplete=STILL_GOING)
        with explaining("write to", folder):
            folder.mkdir(parents=True, exist_ok=True)
            stale = [folder / name for name in (*REPORTS, *LINEUP_REPORTS)]
            stale += _earlier_scripts(folder)
            write_atomically(folder / RESULTS, encode(Results(device=device, run=run, cases=[])))
            for path in (folder / JOURNAL, *stale):
                path.unlink(missing_ok=True)

    def append(self, case: Case, script: str = "") -> Case:
        """Record a finished case. Returns it with `repro` set to where its script goes.

        A full disk loses no case. The run goes on, and `finish` raises if there is still no room.
        """
        case = replace(case, repro=scripts.script_name(case.id) if script else None)
        if not self._is_cut_short:  # Only the journal's last line may be incomplete.
            with suppress(SetupError, OSError):
                scripts.save_script(case.id, script, self.folder)
                with (self.folder / JOURNAL).open("ab") as file:
                    file.write(encode(case))
                return case
        self._is_cut_short = True
        self._unsaved_scripts[case.id] = script
        return case

    def finish(self, results: Results) -> None:
        for case_id, script in self._unsaved_scripts.items():
            scripts.save_script(case_id, script, self.folder)
        write_reports(results, self.folder)
        with explaining("write to", self.folder):
            (self.folder / JOURNAL).unlink(missing_ok=True)


def _earlier_scripts(folder: Path) -> list[Path]:
    """Only those that the earlier results list, under the name that the harness gives them."""
    with suppress(SetupError):
        return [
            folder / name
            for case_id, name in read_script_names(folder).items()
            if name == scripts.script_name(case_id)
        ]
    return []
