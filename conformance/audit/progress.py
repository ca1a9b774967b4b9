"""Keeps an audit's results on disk as it goes, and tells the user how it is going."""

import sys
import time
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from conformance.audit.black_box import BlackBox
from conformance.audit.tally import Tally
from conformance.engine.check_results import CheckResult, Failed, NotChecked, Refused
from conformance.errors import SetupError, abridged
from conformance.files import write_atomically
from conformance.reports import Journal
from conformance.reports.scripts import save_script, script_name
from conformance.reports.storage import RESULTS, encode
from conformance.reports.text import counted, one_line
from conformance.results import FAILING, STILL_GOING, DeviceInfo, Results, Run, Where
from conformance.wording import location

_SECONDS_BETWEEN_SAVES = 1  # A crash loses the counts of this long, and no case or failure.
_SECONDS_BETWEEN_LINES = 10


class Progress:
    def __init__(
        self, folder: Path, device: DeviceInfo, run: Run, box: BlackBox, *, saves_inputs: bool
    ) -> None:
        self._folder, self._device, self._run, self._box = folder, device, run, box
        self._unsaved_scripts: dict[Tally, str] = {}
        self._saves_inputs = saves_inputs
        self._tallies: list[Tally] = []
        self._judged: set[str] = set()  # The ids of the cases that have a check.
        self._started = self._saved = self._shown = time.monotonic()
        Journal(folder, device, run)  # It clears the last report.

    def track(self, tally: Tally) -> Tally:
        self._tallies.append(tally)
        return tally

    def inputs_file(self, case_id: str) -> Path | None:
        """Where the script's own inputs may be saved."""
        name = Path(script_name(case_id)).with_suffix(".pt").name
        return self._folder / "inputs" / name if self._saves_inputs else None

    def note(self, tally: Tally, result: CheckResult, where: Where) -> None:
        is_news = tally.id not in self._judged and not isinstance(result, NotChecked)
        if is_news:
            self._judged.add(tally.id)
        if isinstance(result, Failed | Refused) and result.explanation:
            is_news, failure = True, result.explanation.failure
            if tally.case.failure is failure:
                self._unsaved_scripts[tally] = result.explanation.script
            if isinstance(result, Failed):
                name = failure.call.partition("(")[0]
                self._say(f"WRONG: {name} {location(where)}: {abridged(failure.detail)}")
        now = time.monotonic()
        if is_news or now - self._saved > _SECONDS_BETWEEN_SAVES:
            self.save()
        if now - self._shown > _SECONDS_BETWEEN_LINES:
            self._shown, cases = now, self.results().cases
            calls, checks = sum(c.calls for c in cases), sum(c.checks for c in cases)
            wrong = counted(len({case.op for case in cases if case.status in FAILING}), "wrong op")
            self._say(f"step {where.step:,}, {counted(calls, 'call')}, {checks:,} judged, {wrong}")

    def results(self, incomplete: str = STILL_GOING) -> Results:
        cases = [tally.case for tally in self._tallies]
        seconds = round(time.monotonic() - self._started, 1)
        run = replace(self._run, selected=len(cases), seconds=seconds, incomplete=incomplete)
        return Results(device=self._device, run=run, cases=cases)

    def save(self, incomplete: str = STILL_GOING) -> None:
        """A full disk stops neither the script nor the audit. The black box tells of it."""
        try:
            for tally, script in list(self._unsaved_scripts.items()):
                tally.repro = save_script(tally.id, script, self._folder)
                del self._unsaved_scripts[tally]
            write_atomically(self._folder / RESULTS, encode(self.results(incomplete)))
            self._box.write_problem("")
        except SetupError as error:
            if not self._box.read_problem():
                self._say(f"the results are kept in memory for now: {error}")
            self._box.write_problem(str(error))
        self._saved = time.monotonic()

    def _say(self, text: str) -> None:
        rank = f" of rank {self._run.shard[0] - 1}" if self._run.shard else ""
        with suppress(OSError):  # The output may go to a file on the disk that is full.
            print(f"audit{rank}: {one_line(text, 400)}", file=sys.stderr, flush=True)
