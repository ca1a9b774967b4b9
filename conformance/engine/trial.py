"""A trial: one variation of one call, run once and judged."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from conformance.engine.executors import Executor, InputCache, Observation
from conformance.engine.judge import Judgement, judge
from conformance.errors import Gap, InvalidCall, Unjudgeable, in_brief
from conformance.formats.results import Kind
from conformance.oracles.call import Call
from conformance.oracles.expected import Difference
from conformance.program.data import Place, Program
from conformance.variations.axes import NO_VALID_CALL, vary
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
        """Its first result, on the CPU, if that was judged and found right."""
        if not (self.judgement.unjudged or self.has_failed) and self.seen.outputs:
            return self.seen.outputs[0].on_host
        return None

    @property
    def error_in_brief(self) -> str:
        return self.call.without_data(in_brief(self.seen.error)) if self.seen.error else ""

    def fails_like(self, other: "Trial") -> bool:
        """Whether this shows all that is wrong with the other, and in the same way."""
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
        self._before_each = before_each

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
        """What `run` would judge by, and what it would run. It raises as `run` does."""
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
        seen = self.executor.run(
            program, is_valid=call.is_valid, cache=cache, watched_op=watched_op
        )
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
