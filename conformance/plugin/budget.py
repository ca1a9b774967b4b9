"""Spends a run's budget. The controller hands out turns, and each worker watches the clock."""

import itertools
import math
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

import pytest

from conformance.formats.results import FAILING, Budget, Case
from conformance.gate.inventory import standing_of
from conformance.plugin.messages import Finished, Turn

OUT_OF_TIME = "the budget has run out"
_SHARE_FOR_FAILURES = 0.2  # Of a worker's time. Once failing cases have used it, none is shrunk.
_SHARE_FOR_ONE_FAILURE = 1 / 8  # Of what is left of that.


def shows_a_bug(case: Case) -> bool:
    """Tells whether a case that ran with a new seed counts. What is refused follows the inputs."""
    return case.status in (*FAILING, "error")


class Agenda:
    """Hands out each case once, and then those that passed with one new seed after another."""

    def __init__(self, seconds: float, seed: int) -> None:
        self._seconds, self._seed = seconds, seed
        to_finish = min(0.1 * seconds, 2 + 0.01 * seconds)  # To stop workers and write reports.
        self._deadline = time.monotonic() + seconds - to_finish
        self._cases: Sequence[tuple[str, str]] = ()  # The id and the op of each, in order.
        self._turns = self._every_turn()
        self._owed: deque[Turn] = deque()
        self._left_out: set[str] = set()
        self._has_passed: dict[str, bool] = {}  # At the run's own seed.
        self._later_passes: set[tuple[str, int]] = set()
        self._later_failures: dict[str, Finished] = {}
        self._repeats = 0
        self._has_ended = False

    def begin(self, cases: Sequence[tuple[str, str]]) -> None:
        self._cases = cases

    @property
    def is_over(self) -> bool:
        return self._has_ended and not self._owed

    def next_turn(self) -> Turn | None:
        turn = self._owed.popleft() if self._owed else next(self._turns, None)
        if turn is None:
            self._has_ended = True
            return None
        return Turn(turn.position, turn.seed, self._deadline - time.monotonic())

    def take_back(self, turns: Sequence[Turn]) -> None:
        """Hands these out again before any other, since their worker has died."""
        self._owed.extendleft(reversed(turns))

    def _every_turn(self) -> Iterator[Turn]:
        for position in range(len(self._cases)):
            if time.monotonic() >= self._deadline:
                self._left_out.update(case_id for case_id, _ in self._cases[position:])
                return
            yield Turn(position)
        for seed in itertools.count(self._seed + 1):
            has_any = False
            for position, (case_id, _) in enumerate(self._cases):
                if time.monotonic() >= self._deadline:
                    return
                # A case that is still running may yet pass, and a worker must know its next.
                if self._has_passed.get(case_id, True) and case_id not in self._later_failures:
                    has_any = True
                    yield Turn(position, seed)
            if not has_any:
                return

    def leave_out(self, case: Case) -> None:
        if case.seed is None:
            self._left_out.add(case.id)

    def record(self, finished: Finished) -> None:
        case = finished.case
        has_passed = standing_of(case) is not None
        if case.seed is None:
            self._has_passed[case.id] = has_passed
            return
        self._repeats += 1
        if has_passed:
            self._later_passes.add((case.id, case.seed))
        earlier = self._later_failures.get(case.id)
        if shows_a_bug(case) and not (earlier and (earlier.case.seed or 0) < case.seed):
            self._later_failures[case.id] = finished

    @property
    def later_failures(self) -> list[Finished]:
        """Lists the cases that passed at the run's seed, as they failed at the first that did."""
        return [each for key, each in self._later_failures.items() if self._has_passed.get(key)]

    def further_seeds(self, case: Case) -> int:
        """Counts the seeds in a row after the run's at which a case has passed."""
        seeds = itertools.count(self._seed + 1)
        return next(at for at, s in enumerate(seeds) if (case.id, s) not in self._later_passes)

    @property
    def spent(self) -> Budget:
        left_out = defaultdict(list)
        for case_id, op in sorted(self._cases):
            if case_id in self._left_out and case_id not in self._has_passed:
                left_out[op].append(case_id)
        return Budget(seconds=self._seconds, left_out=dict(left_out), repeats=self._repeats)


class Clock:
    """Tells the process that runs the cases whose turn it is, and how much time it has."""

    def __init__(self, seconds: float | None) -> None:
        self._seeds: deque[int | None] = deque()  # Of the running case, and of those after it.
        self._deadline = math.inf
        self._for_failures = _SHARE_FOR_FAILURES * (seconds or math.inf)

    def expect(self, turn: Turn) -> None:
        """A turn says how long is left, since another host's clock may show another time."""
        self._deadline = min(self._deadline, time.monotonic() + turn.seconds_left)
        self._seeds.append(turn.seed)

    @property
    def new_seed(self) -> int | None:
        return self._seeds[0] if self._seeds else None

    @property
    def has_run_out(self) -> bool:
        return time.monotonic() >= self._deadline

    @property
    def seconds_to_shrink(self) -> float:
        share = _SHARE_FOR_ONE_FAILURE * self._for_failures
        return max(min(share, self._deadline - time.monotonic()), 0)

    def end_turn(self, seconds_on_a_failure: float) -> None:
        self._for_failures -= seconds_on_a_failure
        if self._seeds:
            self._seeds.popleft()


class OneProcess:
    """Takes the agenda's turns in a run that has no workers. It is a plugin."""

    def __init__(self, agenda: Agenda, clock: Clock) -> None:
        self._agenda, self._clock = agenda, clock

    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        if session.testsfailed:  # Collection has failed, and pytest's own loop knows what to do.
            return None
        turn = self._agenda.next_turn()
        while turn:
            self._clock.expect(turn)
            item, turn = session.items[turn.position], self._agenda.next_turn()
            following = session.items[turn.position] if turn else None
            item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
            if session.shouldfail:
                raise session.Failed(session.shouldfail)
            if session.shouldstop:
                raise session.Interrupted(session.shouldstop)
        return True
