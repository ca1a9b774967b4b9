"""Gathers the results of an audit's processes into its report folder, while it runs and after."""

import os
import shutil
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from conformance.audit.combining import combined
from conformance.audit.job import Job, case_of
from conformance.audit.processes import Audited, Descendants
from conformance.audit.shared_folder import BLACK_BOX, SharedFolder, pid_of
from conformance.errors import SetupError
from conformance.files import explaining, write_atomically
from conformance.formats.results import STILL_GOING, Case, Results
from conformance.reports import Journal
from conformance.reports.scripts import read_script, save_script
from conformance.reports.storage import RESULTS, encode
from conformance.reports.text import one_line

SECONDS_BETWEEN_LOOKS = 0.1
_SECONDS_BETWEEN_SAVES = 1
_SECONDS_BETWEEN_SEARCHES = 0.25  # Of all processes. To import torch takes several times as long.
_UNFOLLOWED = (
    "a child process loaded torch, and could not join the audit. It needs a Python that has the "
    "harness, with no -I, -E or -S, and with PYTHONPATH kept"
)
_LEFT_RUNNING = "the script left a child process running, which the audit stopped. Wait for it"


@contextmanager
def new_shared_folder() -> Iterator[SharedFolder]:
    with explaining("write to", "the temporary folder, which TMPDIR names"):
        shared, owner = SharedFolder(Path(tempfile.mkdtemp(prefix="conformance-"))), os.getpid()
        shared.make()
    try:
        yield shared
    finally:
        if os.getpid() == owner:  # A fork of a block comes here too, as it ends.
            shutil.rmtree(shared.path, ignore_errors=True)


class Gatherer:
    """It clears the last report when it is made."""

    def __init__(self, job: Job, shared: SharedFolder) -> None:
        assert job.device
        self._job, self._device, self._shared = job, job.device, shared
        self._folder, self._lock = Path(job.folder), threading.RLock()
        self._audited: dict[Path, Audited] = {}
        self._scripts: dict[str, str] = {}  # Those that the report folder has, by case.
        self._started = self._saved = self._searched = time.monotonic()
        self._has_told_of_a_full_disk = False
        self.descendants = Descendants(shared)
        self.left_running = 0  # How many processes had to be stopped after the script's end.
        Journal(self._folder, job.device, job.run)

    @property
    def audited(self) -> list[Audited]:
        with self._lock:
            for folder in self._shared.process_folders():
                if folder not in self._audited and (folder / BLACK_BOX).exists():
                    self._audited[folder] = Audited(folder, self._job.settings.call_timeout)
            return list(self._audited.values())

    def look(self, *, was_interrupted: bool = False) -> None:
        """Does what is due each moment: it looks for hangs and for strangers, and saves."""
        for each in self.audited:
            if pid_of(each.folder) != os.getpid():
                each.look(was_interrupted=was_interrupted)
        if time.monotonic() - self._searched > _SECONDS_BETWEEN_SEARCHES:
            self.descendants.look()
            self._searched = time.monotonic()
        if time.monotonic() - self._saved > _SECONDS_BETWEEN_SAVES:
            self.save()

    def save(self) -> None:
        """A full disk stops neither the script nor the audit."""
        with self._lock:
            try:
                parts = [(each, each.saved()[0]) for each in self.audited]
                results = self._results(parts, STILL_GOING)
                write_atomically(self._folder / RESULTS, encode(results))
            except SetupError as error:
                if not self._has_told_of_a_full_disk:
                    text = f"audit: the results are kept elsewhere for now: {error}"
                    with suppress(OSError):  # The output may go to a file on that disk.
                        print(one_line(text, 400), file=sys.stderr, flush=True)
                self._has_told_of_a_full_disk = True
            self._saved = time.monotonic()

    def results(
        self, status: int | None, ending: str = "", *, was_interrupted: bool = False
    ) -> Results:
        """Gives the whole, given the script's exit status, and `ending` if its folder has none."""
        with self._lock:
            # A script that replaces its program has several folders, of which the last counts.
            main = next((each for each in reversed(self.audited) if each.is_main), None)
            parts, endings = [], [] if main else [ending]
            for each in self.audited:
                cases, why = each.outcome(
                    status if each is main else None, was_interrupted=was_interrupted
                )
                parts.append((each, cases))
                endings.insert(0 if each is main else len(endings), why)
            if was_interrupted and not endings[0].startswith("interrupted"):
                endings.insert(0, "interrupted")
            return self._results(parts, "; ".join(filter(None, dict.fromkeys(endings))))

    def _results(self, parts: list[tuple[Audited, list[Case]]], incomplete: str) -> Results:
        by_id: dict[str, list[Case]] = defaultdict(list)
        folders = {}  # Of the process that has described each failure.
        for audited, own in parts:
            for case in own:
                by_id[case.id].append(case)
                folders[id(case.failure)] = audited.folder
        whole = map(combined, by_id.values())
        cases = [self._with_its_script(case, folders[id(case.failure)]) for case in whole]
        cases += self._unseen()
        seconds = round(time.monotonic() - self._started, 1)
        run = replace(self._job.run, selected=len(cases), seconds=seconds, incomplete=incomplete)
        run.processes = {}
        for audited, own in parts:
            name = audited.name
            run.processes[name] = run.processes.get(name, 0) + sum(case.calls for case in own)
        return Results(device=self._device, run=run, cases=cases)

    def _with_its_script(self, case: Case, folder: Path) -> Case:
        try:
            script = read_script(case, folder)
            if self._scripts.get(case.id, "") != script:
                save_script(case.id, script, self._folder)
                self._scripts[case.id] = script
        except SetupError:  # A full disk must not cost the failure too.
            return replace(case, repro=None)
        return case

    def _unseen(self) -> list[Case]:
        counts = {_UNFOLLOWED: len(self.descendants.unfollowed), _LEFT_RUNNING: self.left_running}
        if not (reasons := {reason: count for reason, count in counts.items() if count}):
            return []
        case = replace(case_of(self._job.run, "child_process"), status="unjudged")
        calls, message = sum(reasons.values()), next(iter(reasons))
        return [replace(case, message=message, calls=calls, unchecked=reasons, unjudged=reasons)]
