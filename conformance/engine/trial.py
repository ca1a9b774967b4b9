"""A trial is one variation of one call, run once and judged. A check is made of trials.

Each check ends as exactly one `CheckResult`, which never changes afterwards.
"""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

import torch

from conformance.engine.executors import Executor, InputCache, Observation
from conformance.engine.judge import Judgement, judge
from conformance.errors import Gap, InvalidCall, Unjudgeable, in_brief
from conformance.formats.results import Execution, Failure, Kind
from conformance.oracles.call import Call
from conformance.oracles.expected import Difference
from conformance.program.data import Place, Program
from conformance.variations.axes import vary
from conformance.variations.axis import NO_VALID_CALL
from conformance.variations.scale import StretchPace, require_memory
from conformance.variations.variation import PLAIN, Variation

POISONED = "an earlier call left the device unusable"
NOTHING_COMPILED = "the call leaves the compiler nothing to do"


class Trial(NamedTuple):
    """A check is one trial. Triage makes more of them, to find out why it failed."""

    call: Call  # With the values that the variation gives it.
    variation: Variation
    program: Program
    seen: Observation
    judgement: Judgement

    @property
    def difference(self) -> Difference | None:
        return self.judgement.difference

    @property
    def has_failed(self) -> bool:
        return self.judgement.difference is not None

    @property
    def kind(self) -> Kind | None:
        return self.difference.kind if self.difference else None

    @property
    def kinds(self) -> frozenset[Kind]:
        kinds: set[Kind] = {"placement"} if self.judgement.is_misplaced else set()
        return frozenset(kinds | {self.difference.kind} if self.difference else kinds)

    @property
    def right_result(self) -> torch.Tensor | None:
        """Gives its first result, on the CPU, if that was judged and found right."""
        if not (self.judgement.unjudged or self.has_failed) and self.seen.outputs:
            return self.seen.outputs[0].on_host
        return None

    @property
    def error_in_brief(self) -> str:
        return self.call.without_data(in_brief(self.seen.error)) if self.seen.error else ""

    def fails_like(self, other: "Trial") -> bool:
        """Tells whether this shows all that is wrong with the other, and in the same way."""
        ours, theirs = self.seen, other.seen
        is_same_error = type(ours.error) is type(theirs.error) and ours.phase is theirs.phase
        return other.kinds <= self.kinds and is_same_error


class TrialRunner:
    """Makes trials on one device, for as long as that works."""

    def __init__(
        self,
        executor: Executor,
        before_each: Callable[[Call, Variation, Program], None] | None = None,
    ) -> None:
        self.executor, self.adapter = executor, executor.adapter
        self.is_poisoned = False
        self.traces_kernels = True  # Whether a failing call is made again, to find its kernel.
        self.seconds_to_shrink = math.inf  # For one failure. A run's budget lowers it.
        self._before_each = before_each
        self.pace = StretchPace()

    def run(self, call: Call, variation: Variation, cache: InputCache | None = None) -> Trial:
        """Raises `Unjudgeable` or `InvalidCall`, and leaves the device alone, if it cannot."""
        call, program = self.varied(call, variation)
        watched_op = "" if variation else call.oracle.kernel(call.program)
        seen = self.observe(call, variation, program, cache, watched_op)
        return self.judged(call, variation, program, seen)

    def judged(
        self, call: Call, variation: Variation, program: Program, seen: Observation
    ) -> Trial:
        """Makes a trial of a run that is over, whoever made it."""
        judgement = judge(call, variation, seen, self.adapter.declarations)
        if seen.is_idle and call.is_valid and not judgement.difference:
            raise Unjudgeable(NOTHING_COMPILED, Gap.HARMLESS)
        return Trial(call, variation, program, seen, judgement)

    def varied(self, call: Call, variation: Variation) -> tuple[Call, Program]:
        """Gives what `run` would judge by, and what it would run. It raises as `run` does."""
        if self.is_poisoned:
            raise Unjudgeable(POISONED)
        try:
            call, program = vary(call, variation, self.adapter)
        except InvalidCall:
            if variation:  # Its values have made it invalid.
                raise Unjudgeable(NO_VALID_CALL, Gap.HARMLESS) from None
            raise
        if self.adapter.other_card_problem and _uses_the_other_card(program):
            raise Unjudgeable(self.adapter.other_card_problem)
        if any(spec.far for spec in program.inputs.values()):
            require_memory(self.adapter, program.large_bytes)
        self.pace.require_time(call, variation, program)
        return call, program

    def observe(
        self,
        call: Call,
        variation: Variation,
        program: Program,
        cache: InputCache | None = None,
        watched_op: str = "",
    ) -> Observation:
        """Runs the program, and judges nothing."""
        if self._before_each:
            self._before_each(call, variation, program)
        start = time.perf_counter()
        seen = self.executor.run(
            program, is_valid=call.is_valid, cache=cache, watched_op=watched_op
        )
        if not seen.error:
            self.pace.note(call, variation, program, time.perf_counter() - start)
        self.is_poisoned = seen.is_poisoned
        return seen

    def try_to_run(self, call: Call | None, variation: Variation = PLAIN) -> Trial | None:
        """Makes a trial that triage would like, and can do without."""
        try:
            return self.run(call, variation) if call else None
        except (Unjudgeable, InvalidCall):
            return None


def _uses_the_other_card(program: Program) -> bool:
    places = {program.result_place, *(spec.place for spec in program.inputs.values())}
    return program.swaps_cards or Place.OTHER_CARD in places


@dataclass(frozen=True, kw_only=True)
class Notes:
    """Holds what else a check showed of the device, however it ended."""

    aten_ops: Mapping[str, Execution] = field(default_factory=dict)  # And where each ran.
    declared: Mapping[str, bool] = field(default_factory=dict)  # And whether each held.
    observed: Mapping[str, str] = field(default_factory=dict)  # Its choices, where it is free.


@dataclass(frozen=True, kw_only=True)
class Passed:
    """The device did what PyTorch demands."""

    notes: Notes | None = None
    is_by_the_test: bool = False  # The test's own assertions judged it, so it counts as no check.
    free_elements: int = 0  # PyTorch lets these hold any value.


@dataclass(frozen=True, kw_only=True)
class Deviated:
    """The device differs from PyTorch exactly as it declares."""

    names: tuple[str, ...]
    notes: Notes | None = None


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """Holds a failure as the report shows it."""

    failure: Failure
    script: str
    warnings: tuple[str, ...] = ()  # About the script.


@dataclass(frozen=True, kw_only=True)
class Failed:
    """The device did something else."""

    variation: str = "plain"  # The smallest that fails in this way.
    kinds: frozenset[Kind]
    is_flaky: bool = False  # The same call passed when it was repeated.
    share_wrong: float = 0.0
    relative_error: float | None = None
    explanation: Explanation | None = None  # Only those that the case might show have one.
    notes: Notes | None = None
    is_by_the_test: bool = False


@dataclass(frozen=True, kw_only=True)
class Refused:
    """The device raised for a valid call, and does so for the simplest one like it."""

    reason: str  # With the device's own error.
    excuse: str  # Why that passes the gate, or "" if nothing excuses it.
    ends_the_test: bool = False
    explanation: Explanation | None = None
    notes: Notes | None = None

    def explained_by(self, explain: Callable[[], Explanation]) -> "Refused":
        """With no excuse it fails the gate, so the report must show the call."""
        return self if self.excuse else replace(self, explanation=explain())


class Extent(Enum):
    """Says how much was left unchecked."""

    VARIATION = auto()
    CALL = auto()
    REST_OF_THE_TEST = auto()


@dataclass(frozen=True)
class NotChecked:
    """The check was not made, or showed nothing. That is no verdict on the device."""

    reason: str
    extent: Extent = Extent.VARIATION
    gap: Gap = Gap.COUNTED

    @classmethod
    def of(cls, error: Unjudgeable, extent: Extent = Extent.VARIATION) -> "NotChecked":
        return cls(str(error), extent, error.gap)


def not_checked(reason: Unjudgeable, *, is_of_a_model: bool) -> NotChecked:
    """Records a whole call that could not be judged. In a model, no other can make up for it."""
    is_needed = is_of_a_model and reason.gap is not Gap.HARMLESS
    return NotChecked(str(reason), Extent.CALL, Gap.INCONCLUSIVE if is_needed else reason.gap)


@dataclass(frozen=True)
class Errored:
    """The test or the harness went wrong on the way to a result."""

    message: str


CheckResult = Passed | Deviated | Failed | Refused | NotChecked | Errored


PASSED = Passed()
