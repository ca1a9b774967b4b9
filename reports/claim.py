"""One run's hold on a report folder, so that the report there is always the latest run's."""

from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path

from filelock import FileLock, Timeout
from msgspec.structs import replace

from conformance.errors import SetupError
from conformance.files import explaining, try_writing_in
from conformance.gate.evaluation import run_findings
from conformance.reports.facts import gate_of
from conformance.reports.folder import LINEUP_REPORTS, REPORTS, write_reports
from conformance.reports.storage import JOURNAL, RESULTS, read_results

LOCK = ".lock"


class FolderClaim:
    """Locks a report folder until `release`. The lock also ends with its process."""

    def __init__(self, folder: Path) -> None:
        """Raises `SetupError` if the folder cannot be written, or another run is writing it."""
        self._folder = folder
        self._lock = FileLock(folder / LOCK, blocking=False)
        with explaining("write to the report folder", folder):
            folder.mkdir(parents=True, exist_ok=True)
            try_writing_in(folder)
            try:
                self._lock.acquire()
            except Timeout:
                raise SetupError(
                    f"another run is writing to {folder}. Give each run its own --report-dir."
                ) from None

    def __enter__(self) -> "FolderClaim":
        return self

    def __exit__(self, *error: object) -> None:
        self.release()

    def release(self) -> None:
        self._lock.release()

    def hide_last_report(self) -> None:
        """While a run starts, so that the last report does not look current if it is killed."""
        with explaining("write to the report folder", self._folder):
            for shown, hidden in self._files():
                if shown.is_file():
                    shown.replace(hidden)

    def restore_last_report(self) -> None:
        for shown, hidden in self._files():
            if hidden.is_file():
                hidden.replace(shown)

    def supersede_last_report(self) -> None:
        """After a failed start. The last report keeps its cases, and no longer passes a gate."""
        self.restore_last_report()
        results = read_results(self._folder)
        gate = gate_of(results)
        results.run.superseded = datetime.now(timezone.utc).isoformat(timespec="seconds")
        earlier = [finding for finding in gate.findings if finding.category != "incomplete"]
        findings = [*run_findings(results), *earlier]
        results.gate = replace(gate, passed=False, findings=findings, score=None)
        write_reports(results, self._folder)

    def _files(self) -> list[tuple[Path, Path]]:
        """Each file of a report, and its name while it is hidden."""
        names = (RESULTS, JOURNAL, *REPORTS, *LINEUP_REPORTS)
        return [(self._folder / name, self._folder / f".{name}.previous") for name in names]


def note_failed_start(folder: Path) -> None:
    """Mark the folder's report as superseded, unless it has none, or another run is using it."""
    with suppress(SetupError, OSError):  # The user is being told why the start failed.
        if folder.is_dir():
            with FolderClaim(folder) as claim:
                claim.supersede_last_report()
