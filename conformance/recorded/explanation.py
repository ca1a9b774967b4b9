"""Explains a wrong call, with no data but what it has made up, unless the user asks otherwise."""

import io
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from conformance.engine.check_results import Deviated, Explanation, Passed
from conformance.errors import SetupError, in_full
from conformance.files import write_atomically
from conformance.ops.table import works_on_lists
from conformance.oracles.expected import Unjudgeable
from conformance.program import helpers
from conformance.program.data import RESULT, Node, Ref, map_arguments
from conformance.recorded.attempts import Attempt, AttemptRunner
from conformance.recorded.conventions import is_random
from conformance.recorded.description import op_of
from conformance.recorded.making import MadeCall, made_up, with_own_values
from conformance.recorded.pattern import pattern_of
from conformance.recorded.sizes import Outcome, Shrinker
from conformance.recorded.wording import brief, failure_of
from conformance.recorded.wrong import Located, Wrong
from conformance.repro.frame import Frame
from conformance.repro.scripts import ScriptWriter
from conformance.results import Failure, Kind, Where
from conformance.workload import RecordedCall

_SEEDS = 3  # Sets of made-up values that are tried, before a script's own are said to be needed.
_NOT_AGAIN = "the same call on the same values failed and then passed"
_OWN_VALUES = "only the script's own values bring it on, and made-up ones pass"


class Explainer:
    """Explains the failures of one case."""

    def __init__(
        self,
        runner: AttemptRunner,
        case_id: str,
        seed: int,
        *,
        shrinks: bool = True,
        inputs_file: Path | None = None,
    ) -> None:
        """A script's own inputs go to `inputs_file`, if a failure needs them."""
        self._runner, self._scripts = runner, ScriptWriter(case_id, runner.executor)
        self.seed, self._shrinks, self._inputs_file = seed, shrinks, inputs_file
        # Then a fresh process too may have to make the call many times before it goes wrong.
        self.has_seen_a_pass = False

    def explain(
        self, call: RecordedCall, attempt: Attempt, kind: Kind, where: Where | None
    ) -> Explanation:
        wrong = attempt.verdict
        assert isinstance(wrong, Wrong)
        failure = failure_of(call, where)
        failure.kind, failure.detail = kind, wrong.detail or pattern_of(wrong)
        candidates = [call]
        if works_on_lists(op_of(call)) and wrong.call:
            candidates.insert(0, _at_one_position(call, wrong.output.item))
            failure.arguments = failure_of(candidates[0]).arguments
            failure.detail += f", at position {wrong.output.item} of the lists"
        for seed, candidate in product(range(self.seed, self.seed + _SEEDS), candidates):
            again = self._runner.try_to_run(candidate, seed)
            if again and again.fails_like(attempt):
                if kind == "unexpected error":  # This one quotes no data, so it keeps its numbers.
                    failure.detail = again.snapshot.error_text(in_full)
                return self._shrunk(failure, candidate, again, seed)
        if attempt.made is None:
            return self._with_own_values(failure, call, attempt)
        failure.diagnosis = _NOT_AGAIN
        return self._with_script(failure, attempt, repeats=True)

    def of_refusal(self, call: RecordedCall, attempt: Attempt, where: Where | None) -> Explanation:
        failure = failure_of(call, where)
        failure.kind, failure.detail = "unexpected error", attempt.snapshot.error_text(in_full)
        try:
            made = attempt.made or made_up(call, self.seed)
        except Unjudgeable:
            return Explanation(failure=failure, script="")
        return self._scripts.of_made_up_call(failure, made.program, made.makers, (), Frame())

    def _shrunk(
        self, failure: Failure, call: RecordedCall, attempt: Attempt, seed: int
    ) -> Explanation:
        shrinker = Shrinker(call, partial(self._outcome, like=attempt, seed=seed))
        # A smaller call of a random op would pass or fail by chance.
        draws = is_random(op_of(call), call.arguments)
        if self._shrinks and not draws:
            shrinker.shrink()
        smallest = self._runner.try_to_run(shrinker.smallest, seed)
        if smallest and smallest.fails_like(attempt):
            call, attempt = shrinker.smallest, smallest
        failure.diagnosis = f"it fails as {brief(call)}, with made-up values"
        if shrinker.conditions:
            failure.diagnosis = (
                f"only when {' and '.join(shrinker.conditions)}; {failure.diagnosis}"
            )
        return self._with_script(failure, attempt, repeats=self.has_seen_a_pass or draws)

    def _outcome(self, call: RecordedCall, like: Attempt, seed: int) -> Outcome:
        attempt = self._runner.try_to_run(call, seed)
        if attempt and attempt.fails_like(like):
            return Outcome.FAILS
        has_passed = attempt and isinstance(attempt.verdict, Passed | Deviated)
        return Outcome.PASSES if has_passed else Outcome.UNKNOWN

    def _with_own_values(self, failure: Failure, call: RecordedCall, first: Attempt) -> Explanation:
        path = self._inputs_file
        made = with_own_values(call, first.snapshot.operands, str(path))
        try:
            again = self._runner.run(call, made)
        except Unjudgeable as reason:
            failure.diagnosis = f"it could not be repeated: {reason}"
            return Explanation(failure=failure, script="")
        if not again.fails_like(first):
            failure.diagnosis = _NOT_AGAIN
        elif path is None:
            failure.diagnosis = f"{_OWN_VALUES}. To save them with a script, give --save-inputs"
        else:
            failure.diagnosis = f"{_OWN_VALUES}. They are saved in {path.parent.name}/{path.name}"
            data = io.BytesIO()
            torch.save({name: spec.storage for name, spec in made.program.inputs.items()}, data)
            try:
                write_atomically(path, data.getvalue())
                return self._with_script(failure, again, repeats=False)
            except SetupError as error:  # A full disk must not cost the failure too.
                failure.diagnosis = f"{_OWN_VALUES}. They are not saved: {error}"
        return Explanation(failure=failure, script="")

    def _with_script(self, failure: Failure, attempt: Attempt, *, repeats: bool) -> Explanation:
        made, wrong = attempt.made, attempt.verdict
        assert made and isinstance(wrong, Wrong)
        assertions = [map_arguments(partial(_locate, made), wrong.assertion)]
        if wrong.kind == "input changed":
            assertions = self._runner.executor.assertions(made.program)
        return self._scripts.of_made_up_call(
            failure, made.program, made.makers, [*filter(None, assertions)], Frame(is_flaky=repeats)
        )


def _locate(made: MadeCall, value: Any) -> Any:
    """What a program calls a `Located`. Any other value is left as it is."""
    if not isinstance(value, Located):
        return value
    if isinstance(value.key, int):
        return Node(helpers.result_at, (Ref(RESULT), value.key + value.item))
    argument = made.arguments[value.key]
    return argument[value.item] if isinstance(argument, list) else argument


def _at_one_position(call: RecordedCall, at: int) -> RecordedCall:
    lists = {n: each[at : at + 1] for n, each in call.arguments.items() if isinstance(each, tuple)}
    return replace(call, arguments=call.arguments | lists)
