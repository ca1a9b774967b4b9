"""Lets the controller survive the device, so that a worker's death costs one case."""

import os
import shutil
import time
from collections import deque
from collections.abc import Generator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import pytest
from msgspec.structs import replace

from conformance.formats.results import Case, Severity
from conformance.gate import BaselineIndex
from conformance.plugin import options, postmortem
from conformance.plugin.assignment import Assignment
from conformance.plugin.messages import (
    Born,
    Calling,
    Finished,
    LeftOut,
    Probing,
    Started,
    Turn,
    pack,
    unpack,
)
from conformance.plugin.recorder import Recorder
from conformance.plugin.scheduler import BudgetScheduling
from conformance.reports.text import one_line


@dataclass
class _Worker:
    """Holds what the controller knows of one worker."""

    channel: Any
    spared: frozenset[str]  # The probes that it was told to leave out.
    inbox: deque[bytes] = field(default_factory=deque)  # Filled by execnet's thread.
    black_box: str = ""
    probing: str = ""  # The feature that it is trying.
    started: Started | None = None  # The case that it is in.
    since: float = 0.0
    calling: Calling | None = None
    finished: set[str] = field(default_factory=set)  # Node ids.
    victim: Finished | None = None  # The case that it died in.


def _key(finished: Finished) -> tuple[str, int | None]:
    return finished.case.id, finished.case.seed


class Supervisor:
    """Listens to the workers, and replaces those that die. It is a plugin of the controller."""

    def __init__(self, config: pytest.Config, assignment: Assignment, recorder: Recorder) -> None:
        self._config, self._assignment, self._recorder = config, assignment, recorder
        self._workers: dict[Any, _Worker] = {}
        self._slots: dict[int, int] = {}  # By spec, which a replacement inherits.
        self._deadly_probes: set[str] = set()
        # Each one's first death, until its retry ends. They go by the id and any new seed.
        self._suspects: dict[tuple[str, int | None], Finished] = {}

    def pytest_xdist_make_scheduler(self, log: Any) -> BudgetScheduling | None:
        def tell(node: Any, turn: Turn) -> None:
            with suppress(OSError):  # It is dead, and xdist will take its work back.
                self._workers[node].channel.send(tuple(turn))

        agenda = self._recorder.agenda
        return BudgetScheduling(self._config, log, agenda, tell) if agenda else None

    def pytest_xdist_setupnodes(self, specs: list[Any]) -> None:
        postmortem.silence_xdist(self._config)
        for slot, spec in enumerate(specs):
            self._slots[id(spec)] = slot if self._config.option.conformance_spreads else 0
            if "device" not in options.given(self._config):  # It may not see the pyproject.toml.
                device = f"--device={self._assignment.settings.device}"
                spec.env["PYTEST_ADDOPTS"] = f"{os.environ.get('PYTEST_ADDOPTS', '')} {device}"

    def pytest_configure_node(self, node: Any) -> None:
        postmortem.tolerate_absence(node)
        postmortem.watch_for_exit(node)
        spec = node.gateway.spec
        worker = self._workers[node] = _Worker(
            node.gateway.newchannel(), frozenset(self._deadly_probes)
        )
        worker.channel.setcallback(worker.inbox.append)
        node.workerinput["conformance_channel"] = worker.channel
        node.workerinput["conformance"] = pack(
            replace(
                self._assignment,
                slot=self._slots.get(id(spec), 0),
                is_local=bool(spec.popen),
                deadly_probes=sorted(self._deadly_probes),
                suspects=[case_id for case_id, _ in self._suspects],
            )
        )

    def _read_messages(self) -> None:
        for worker in self._workers.values():
            while worker.inbox:
                match message := unpack(worker.inbox.popleft()):
                    case Born():
                        worker.black_box = message.black_box
                    case Probing():
                        worker.probing = message.feature
                    case Started():
                        worker.started, worker.calling = message, None
                        worker.since = time.monotonic()
                        worker.finished.discard(message.node_id)  # It has a new seed.
                    case Calling():
                        worker.calling = message
                    case Finished() if worker.started:
                        worker.finished.add(worker.started.node_id)
                        worker.started = None
                        self._recorder.receive(self._after_retry(message))
                    case LeftOut() if worker.started:
                        worker.finished.add(worker.started.node_id)
                        worker.started = None
                        self._recorder.receive(message)
                    case _:
                        self._recorder.receive(message)

    def pytest_xdist_node_collection_finished(self) -> None:
        self._read_messages()

    def pytest_runtest_logstart(self) -> None:
        self._read_messages()

    def _after_retry(self, retry: Finished) -> Finished:
        """Settles the result of a case that killed one worker, and not the next."""
        if (first := self._suspects.pop(_key(retry), None)) is None:
            return retry
        if retry.case.is_failure:  # A retry is not shrunk or traced, and either can meet a crash.
            death = {f"shrinking or repeating a failure ended in a {first.case.status}": 1}
            return Finished(
                replace(retry.case, unchecked=retry.case.unchecked | death), retry.script
            )
        assert first.case.failure
        if retry.case.status == "error":
            return retry
        if first.case.failure.signal in postmortem.SENT_FROM_OUTSIDE:
            warning = f"its first worker ended, as {first.case.failure.detail}, so it was run again"
            return Finished(replace(retry.case, warnings=[*retry.case.warnings, warning]), "")
        message = f"{first.case.status} at first ({first.case.message}), then {retry.case.status}"
        flaky = replace(retry.case, status="flaky", message=message, failure=first.case.failure)
        return Finished(replace(flaky, kinds=["not repeatable"], severity=Severity()), first.script)

    @pytest.hookimpl(tryfirst=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        self._read_messages()
        if error is None or node not in self._workers:
            return
        worker = self._workers[node]
        ending, failure = postmortem.examine(
            node, worker.black_box, self._assignment.settings.call_timeout
        )
        if worker.started:
            if calling := worker.calling:
                failure = replace(
                    calling.failure,
                    detail=failure.detail,
                    signal=failure.signal,
                    stack=failure.stack,
                    stderr=failure.stderr,
                )
            case = replace(
                worker.started.case,
                status=ending,
                message=f"{failure.call}: {failure.detail}".removeprefix(": "),
                failure=failure,
                seconds=round(time.monotonic() - worker.since, 4),
            )
            worker.victim = Finished(case, calling.script if calling else "")
            if postmortem.is_in_an_oracle(failure.stack):
                message = f"in the reference on the CPU, and not on the device: {failure.detail}"
                failure = replace(failure, call="", arguments={}, diagnosis="")
                case = replace(case, status="error", message=message, failure=failure)
                worker.victim = Finished(case, "")
        elif worker.probing not in ("", *worker.spared):
            self._deadly_probes.add(worker.probing)
            self._recorder.say(f"Taken as absent: `{worker.probing}`. Probing it: {failure.detail}")
        elif not worker.finished:  # Its replacement would do the same, for ever.
            last_words = failure.stderr.strip().splitlines()[-3:] or failure.stack.splitlines()[:3]
            if not worker.black_box:
                last_words = str(error).splitlines()[-1:]
            cause = f"a worker died while it opened the device: {failure.detail}"
            raise pytest.UsageError(one_line(". ".join([cause, *last_words]), 1000))

    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport, sched: Any) -> None:
        worker = self._workers[vars(report)["node"]]
        victim = worker.victim
        if victim and (_key(victim) in self._suspects or worker.calling):
            self._suspects.pop(_key(victim), None)
            self._recorder.receive(victim)
            self._show(victim.case, report)
            return
        # To pytest this death is nothing: it came between cases, or the case gets another try.
        report.outcome, report.when, report.longrepr = "passed", "teardown", None
        if victim:
            self._suspects[_key(victim)] = victim
            for other in self._workers.values():
                with suppress(OSError):  # It is dead too.
                    other.channel.send(victim.case.id)
        if crashitem not in worker.finished:
            sched.mark_test_pending(crashitem)

    def _show(self, case: Case, report: pytest.TestReport) -> None:
        assert case.failure and self._recorder.device
        failure, baseline = case.failure, self._assignment.baseline
        arguments = [f"  {name}: {value}" for name, value in failure.arguments.items()]
        last_words = failure.diagnosis, failure.stack, failure.stderr
        parts = [case.id, case.message, *arguments, *last_words]
        report.when, report.longrepr = "call", "\n".join(filter(None, parts))
        if baseline:
            index = BaselineIndex(baseline, self._recorder.device, self._assignment.run)
            entry = index.entry_for(case)
            is_listed = entry and entry.outcome == case.status
            if listing := (entry if is_listed else index.skip_for(case, entry)):
                report.outcome, report.wasxfail = "skipped", listing.reason
                return
        postmortem.count_failure(self._config, report)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        try:
            return (yield)
        except BaseException:
            for node, worker in self._workers.items():
                postmortem.kill(node)
                if node.gateway.spec.popen and worker.black_box:
                    shutil.rmtree(worker.black_box, ignore_errors=True)
            raise
        finally:
            self._read_messages()
            for first_death in self._suspects.values():  # The run ended before their retry.
                self._recorder.receive(first_death)
