"""Counts an audit's results, keeps them on disk as it goes, and tells the user how it is going."""

import dataclasses
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import structs
from msgspec.structs import replace

from conformance.audit.black_box import BlackBox
from conformance.audit.job import Job
from conformance.audit.shared_folder import BLACK_BOX
from conformance.cases.summary import shown_explanation, summarize
from conformance.engine.trial import (
    CheckResult,
    Deviated,
    Errored,
    Explanation,
    Failed,
    NotChecked,
    Passed,
    Refused,
)
from conformance.errors import Gap, SetupError, abridged
from conformance.files import write_atomically
from conformance.formats.results import (
    FAILING,
    SAMPLED_OUT,
    STILL_GOING,
    Case,
    Results,
    Where,
    location,
)
from conformance.formats.workload import MOST_MODULES
from conformance.reports.scripts import save_script, script_name
from conformance.reports.storage import RESULTS, encode
from conformance.reports.text import counted, one_line

_MOST_REFUSALS = 10  # Different ones. An error's text may hold a number that is new each time.
_SECONDS_BETWEEN_SAVES = 1  # A crash loses the counts of this long, and no case or failure.
_SECONDS_BETWEEN_LINES = 10


class Tally:
    """It keeps the first result of each sort, for `summarize`, and only counts the others."""

    def __init__(self, case: Case, inputs_file: Path | None) -> None:
        self.id, self.op, self._case, self.inputs_file = case.id, case.op, case, inputs_file
        self._distinct: dict[str, CheckResult] = {}
        self._checks = self._failures = self._free_elements = 0
        self._unchecked, self._unjudged = Counter[str](), Counter[str]()
        self._refused = Counter[str]()
        self._modules: dict[str, None] = {}
        self.calls = 0
        self._repro: str | None = None
        # These may yet turn out to be something else.
        self.pending: Sequence[Failed | Refused] = ()
        self._saved: Explanation | None = None  # The one whose script that is.

    def note_call(self, module: str) -> None:
        self.calls += 1
        if module and len(self._modules) < MOST_MODULES:
            self._modules[module] = None

    def take_one_back(self) -> None:
        """A call that was sampled out is judged after all."""
        self._unchecked -= Counter([SAMPLED_OUT])

    def add(self, result: CheckResult) -> bool:
        """Returns whether this may change the case's status, and so must outlast a crash."""
        match result:
            case NotChecked():
                self._unchecked[key := result.reason] += 1
                if result.gap is not Gap.HARMLESS:
                    self._unjudged[key] += 1
            case Refused():
                is_listed = result.reason in self._refused or len(self._refused) < _MOST_REFUSALS
                self._refused[key := result.reason if is_listed else "other errors"] += 1
            case Errored():
                key = "error"
            case Failed():
                self._checks += 1
                self._failures += 1
                key = f"failed with {sorted(result.kinds)} in {result.variation}"
                if isinstance(earlier := self._distinct.get(key), Failed):
                    self._distinct[key] = _worst_of(earlier, result)
            case Passed():
                self._checks += 1
                self._free_elements += result.free_elements
                key = repr(result.notes)
            case Deviated():
                self._checks += 1
                key = repr(result)
        is_harmless = isinstance(result, NotChecked) and result.gap is Gap.HARMLESS
        is_news = key not in self._distinct and not is_harmless
        self._distinct.setdefault(key, result)
        return is_news

    def save_script(self, folder: Path) -> None:
        if (shown := shown_explanation(self.results)) and shown is not self._saved:
            self._repro, self._saved = save_script(self.id, shown.script, folder), shown

    @property
    def has_failed(self) -> bool:
        return any(isinstance(result, Failed) for result in self._distinct.values())

    @property
    def results(self) -> list[CheckResult]:
        return [*self._distinct.values(), *self.pending]

    @property
    def case(self) -> Case:
        case = summarize(self._case, self.results)
        share = float(f"{self._failures / max(self._checks, 1):.2g}")
        # How many calls are refused follows the script's length, and would fail a gate by chance.
        severity = case.severity and structs.replace(case.severity, checks=share, refused=0)
        in_doubt = Counter(each.reason for each in self.pending if isinstance(each, Refused))
        return structs.replace(
            case,
            checks=self._checks,
            unchecked=dict(self._unchecked),
            unjudged=dict(self._unjudged),
            free_elements=self._free_elements,
            refused=dict(self._refused + in_doubt),
            severity=severity,
            calls=self.calls,
            modules=list(self._modules),
            repro=self._repro,
        )


def _worst_of(first: Failed, second: Failed) -> Failed:
    return dataclasses.replace(
        first,
        share_wrong=max(first.share_wrong, second.share_wrong),
        relative_error=max(first.relative_error or 0, second.relative_error or 0) or None,
    )


class Progress:
    """Keeps the results of one process in its own folder. `process` is "" for the script's own."""

    def __init__(
        self, job: Job, folder: Path, process: str, on_save: Callable[[], None] | None
    ) -> None:
        self._job, self._folder, self.process, self._on_save = job, folder, process, on_save
        self.box = BlackBox(folder / BLACK_BOX)
        self.is_abandoned = False  # The audit has ended, and this process has not.
        self._tallies: list[Tally] = []
        self._incomplete = STILL_GOING
        self._saved = self._shown = time.monotonic()

    def track(self, case: Case) -> Tally:
        name = Path(script_name(case.id + self.process)).with_suffix(".pt").name
        inputs_file = Path(self._job.folder, "inputs", name) if self._job.save_inputs else None
        self._tallies.append(Tally(case, inputs_file))
        return self._tallies[-1]

    def note_pending(self, tally: Tally, pending: Sequence[Failed | Refused]) -> None:
        is_news = len(pending) > len(tally.pending)
        tally.pending = pending
        if is_news:
            self.save()

    def note(self, tally: Tally, result: CheckResult, where: Where) -> None:
        is_news = tally.add(result)
        if isinstance(result, Failed):
            tally.pending = ()
        if isinstance(result, Failed | Refused) and result.explanation:
            is_news, failure = True, result.explanation.failure
            if isinstance(result, Failed):
                name = failure.call.partition("(")[0]
                place = f"{name} {location(where)}".strip()
                self._say(f"WRONG: {place}: {abridged(failure.detail)}")
        now = time.monotonic()
        if is_news or now - self._saved > _SECONDS_BETWEEN_SAVES:
            self.save()
        if now - self._shown > _SECONDS_BETWEEN_LINES:
            self._shown, cases = now, self.results().cases
            calls, checks = sum(c.calls for c in cases), sum(c.checks for c in cases)
            wrong = counted(len({case.op for case in cases if case.status in FAILING}), "wrong op")
            self._say(f"step {where.step:,}, {counted(calls, 'call')}, {checks:,} judged, {wrong}")

    def finish(self, incomplete: str) -> None:
        """An exit handler or a daemon thread may still make calls, and those count too."""
        if incomplete or self._incomplete == STILL_GOING:
            self._incomplete = incomplete
        self.save()

    def results(self) -> Results:
        assert self._job.device
        cases = [tally.case for tally in self._tallies]
        run = replace(self._job.run, selected=len(cases), incomplete=self._incomplete)
        return Results(device=self._job.device, run=run, cases=cases)

    def save(self) -> None:
        """A full disk stops neither the script nor the audit. The black box tells of it."""
        self._saved, self.is_abandoned = time.monotonic(), not self._folder.exists()
        if self.is_abandoned:
            return
        try:
            for tally in self._tallies:
                tally.save_script(self._folder)
            write_atomically(self._folder / RESULTS, encode(self.results()))
            self.box.write_problem("")
        except SetupError as error:
            if not self.box.read_problem():
                self._say(f"the results are kept in memory for now: {error}")
            self.box.write_problem(str(error))
        if self._on_save:
            self._on_save()

    def _say(self, text: str) -> None:
        process = self.process or ("" if self._job.rank is None else f"rank {self._job.rank}")
        with suppress(OSError):  # The output may go to a file on the disk that is full.
            heading = f"audit of {process}" if process else "audit"
            print(f"{heading}: {one_line(text, 400)}", file=sys.stderr, flush=True)
