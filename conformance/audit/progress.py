"""Counts an audit's results, keeps them on disk as it goes, and tells the user how it is going."""

import dataclasses
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import structs
from msgspec.structs import replace

from conformance.audit.black_box import BlackBox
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
    STILL_GOING,
    Case,
    DeviceInfo,
    Results,
    Run,
    Where,
    location,
)
from conformance.formats.workload import MOST_MODULES
from conformance.reports import Journal
from conformance.reports.scripts import save_script, script_name
from conformance.reports.storage import RESULTS, encode
from conformance.reports.text import counted, one_line

_MOST_REFUSALS = 10  # Different ones. An error's text may hold a number that is new each time.
_SECONDS_BETWEEN_SAVES = 1  # A crash loses the counts of this long, and no case or failure.
_SECONDS_BETWEEN_LINES = 10


class Tally:
    """It keeps the first result of each sort, for `summarize`, and only counts the others."""

    def __init__(self, case: Case, inputs_file: Path | None) -> None:
        self.id, self._case, self.inputs_file = case.id, case, inputs_file
        self._distinct: dict[str, CheckResult] = {}
        self._checks = self._failures = self._free_elements = 0
        self._unchecked, self._unjudged = Counter[str](), Counter[str]()
        self._refused = Counter[str]()
        self._modules: dict[str, None] = {}
        self.calls = 0
        self.repro: str | None = None
        self.pending: Sequence[
            Failed | Refused
        ] = ()  # These may yet turn out to be something else.
        self.saved: Explanation | None = None  # The one whose script `repro` names.

    def note_call(self, module: str) -> None:
        self.calls += 1
        if module and len(self._modules) < MOST_MODULES:
            self._modules[module] = None

    def add(self, result: CheckResult) -> None:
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
        self._distinct.setdefault(key, result)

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
            repro=self.repro,
        )


def _worst_of(first: Failed, second: Failed) -> Failed:
    return dataclasses.replace(
        first,
        share_wrong=max(first.share_wrong, second.share_wrong),
        relative_error=max(first.relative_error or 0, second.relative_error or 0) or None,
    )


class Progress:
    def __init__(
        self, folder: Path, device: DeviceInfo, run: Run, box: BlackBox, *, saves_inputs: bool
    ) -> None:
        self._folder, self._device, self._run, self._box = folder, device, run, box
        self._saves_inputs = saves_inputs
        self._tallies: list[Tally] = []
        self._judged: set[str] = set()  # The ids of the cases that have a check.
        self._started = self._saved = self._shown = time.monotonic()
        Journal(folder, device, run)  # It clears the last report.

    def case_of(self, name: str, **params: str) -> Case:
        if self._run.shard:
            params["rank"] = str(self._run.shard[0] - 1)
        listed = ",".join(f"{key}={value}" for key, value in params.items())
        case_id = f"audit/{name}[{listed}]".removesuffix("[]")
        return Case(id=case_id, suite="audit", op=name, status="skipped", params=params)

    def track(self, case: Case) -> Tally:
        inputs_file = self._folder / "inputs" / Path(script_name(case.id)).with_suffix(".pt").name
        self._tallies.append(Tally(case, inputs_file if self._saves_inputs else None))
        return self._tallies[-1]

    def note_pending(self, tally: Tally, pending: Sequence[Failed | Refused]) -> None:
        is_news = len(pending) > len(tally.pending)
        tally.pending = pending
        if is_news:
            self.save()

    def note(self, tally: Tally, result: CheckResult, where: Where) -> None:
        tally.add(result)
        if isinstance(result, Failed):
            tally.pending = ()
        is_news = tally.id not in self._judged and not isinstance(result, NotChecked)
        if is_news:
            self._judged.add(tally.id)
        if isinstance(result, Failed | Refused) and result.explanation:
            is_news, failure = True, result.explanation.failure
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
            for tally in self._tallies:
                if (shown := shown_explanation(tally.results)) and shown is not tally.saved:
                    tally.repro, tally.saved = (
                        save_script(tally.id, shown.script, self._folder),
                        shown,
                    )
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
