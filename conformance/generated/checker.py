"""Checks generated programs: draws them, runs them, and shrinks those that fail."""

import random
import re
from functools import partial

import torch

from conformance.devices import CannotCompile
from conformance.dtypes import name_of
from conformance.engine.check import Checker
from conformance.engine.check_results import CheckResult, Extent, NotChecked, Refused
from conformance.engine.executors import Phase
from conformance.engine.refusals import Refusals, refusal, says_an_op_is_missing
from conformance.engine.triage import Smallest, Triage
from conformance.engine.trial import Trial
from conformance.errors import in_brief, unknown
from conformance.generated import shrinking
from conformance.generated.building import CallBuilder
from conformance.generated.data import Generated, Step, side_by_side
from conformance.generated.generator import Generator
from conformance.generated.soundness import Unsound, traces_of
from conformance.generated.themes import THEMES, Calls
from conformance.oracles.expected import Gap, InvalidCall, Unjudgeable
from conformance.variations.variation import PLAIN

_MOST_IN_A_PACK = 4  # A pack that fails costs each of its programs a compilation of its own.


class GeneratedChecker:
    """Checks the generated programs of one case, and records one result for each."""

    def __init__(
        self, checker: Checker, refusals: Refusals, triage: Triage, op: str, *, packs: bool
    ) -> None:
        self._checker, self._refusals, self._triage, self._op = checker, refusals, triage, op
        self._runner, self._adapter = checker.runner, checker.runner.adapter
        self._pack_size = _MOST_IN_A_PACK if packs else 1

    def check(self, theme_name: str, dtype: torch.dtype, count: int) -> None:
        __tracebackhide__ = True
        if theme_name not in THEMES:
            raise unknown("theme", theme_name, THEMES)
        theme, adapter = THEMES[theme_name], self._adapter
        for feature in theme.needs:
            if not adapter.is_eager_or_has(feature):
                raise Unjudgeable(f"needs the feature `eager` or `{feature}`", Gap.HARMLESS)
        generator = Generator(
            random=random.Random(int(torch.randint(2**31, ()))),
            theme=theme,
            dtype=dtype,
            takes_views=adapter.is_eager_or_has("graph_layouts"),
            writes_inputs=adapter.is_eager_or_has("graph_in_place"),
        )
        programs = [generator.program() for _ in range(count)]
        # One program that needs a number to be constant would have its whole pack compiled again.
        size = 1 if theme.calls is Calls.WITH_OTHER_SCALARS else self._pack_size
        for start in range(0, count, size):
            self._check_together(programs[start : start + size])

    def _check_together(self, programs: list[Generated]) -> None:
        """They run side by side in one function, and are split unless that passes."""
        __tracebackhide__ = True
        pack = side_by_side(programs)
        packed = self._try_to_run(pack) if len(programs) > 1 else None
        if packed and packed.right_result is not None and packed.seen.execution != "fallback":
            for _ in programs:
                self._checker.record(self._checker.result_of_pass(packed))
            return
        went_wrong = [self._check_alone(program) for program in programs]
        if packed and packed.has_failed and not any(went_wrong):
            self._checker.record(self._result_of_failure(pack, packed))

    def _check_alone(self, program: Generated) -> bool:
        """Returns whether it went wrong."""
        __tracebackhide__ = True
        try:
            trial = self._run(program)
        except Unjudgeable as reason:
            self._checker.record(NotChecked.of(reason, Extent.CALL))
            return False
        if trial.has_failed:
            self._checker.record(self._result_of_failure(program, trial))
        else:
            self._checker.record(self._checker.result_of_pass(trial))
        return trial.has_failed

    def _run(self, program: Generated) -> Trial:
        adapter = self._adapter
        builder = CallBuilder(
            self._op, adapter.operand_bits(), adapter.is_eager_or_has("graph_in_place")
        )
        return self._runner.run(builder.call_of(program), PLAIN)

    def _try_to_run(self, program: Generated) -> Trial | None:
        try:
            return self._run(program)
        except (Unsound, Unjudgeable, InvalidCall):
            return None

    def _result_of_failure(self, program: Generated, trial: Trial) -> CheckResult:
        if refused := self._refusal(program, trial):
            return refused
        return self._triage.classify(trial.call, trial, {}, partial(self._smallest, program))

    def _refusal(self, program: Generated, trial: Trial) -> Refused | None:
        """If the device raises for one of the program's ops alone, and may be lacking it."""
        error, adapter = trial.seen.error, self._adapter
        if error is None or trial.seen.is_poisoned:
            return None
        is_missing = says_an_op_is_missing(error) or isinstance(error, CannotCompile)
        tensors = traces_of(program)[0].tensors
        if trial.seen.phase is Phase.VIEW:
            reason = f"a view is refused ({in_brief(error)})"
            refused = refusal(adapter, "as_strided", trial.call.dtypes, reason)
            if not (refused.excuse or is_missing):
                return None
            return refused.explained_by(partial(self._refusals.explain, trial))
        for step in program.steps:
            names = [name for name in (*step.operands, step.node.name) if name in tensors]
            dtypes = {name_of(tensors[name].dtype) for name in names}
            reason = f"{step.op} is refused for {', '.join(sorted(dtypes))} ({in_brief(error)})"
            refused = refusal(adapter, step.op, dtypes, reason)
            if refused.excuse or is_missing:
                alone = self._try_to_run(self._alone(program, step))
                if alone and type(alone.seen.error) is type(error):
                    return refused.explained_by(partial(self._refusals.explain, alone))
        return None

    def _smallest(self, program: Generated, trial: Trial) -> Smallest:
        smallest = trial

        def still_fails(candidate: Generated) -> bool:
            nonlocal smallest
            again = self._try_to_run(candidate)
            if (
                again
                and again.has_failed
                and again.fails_like(trial)
                and _gist(again) == _gist(trial)
            ):
                smallest = again
            return smallest is again

        program = shrinking.shrunk(program, still_fails)
        return self._diagnosed(program, smallest)

    def _alone(self, program: Generated, step: Step) -> Generated:
        writes_inputs = self._adapter.is_eager_or_has("graph_in_place")
        return shrinking.alone(program, step, writes_inputs=writes_inputs)

    def _diagnosed(self, program: Generated, trial: Trial) -> Smallest:
        """Says whether the fault lies in one op, or in how the ops or the calls meet."""
        failing, unknown_ops = [], []
        for step in program.steps:
            alone = self._try_to_run(self._alone(program, step))
            if alone is None:
                unknown_ops.append(step.op)
            elif alone.has_failed:
                failing.append(step.op)
        if failing:
            return Smallest(trial, f"fails with {_listed(failing)} alone")
        passing = [step.op for step in program.steps if step.op not in unknown_ops]
        parts = [f"passes with {_listed(passing, 'or')} alone"] if passing else []
        parts += [f"{_listed(unknown_ops)} cannot be judged alone"] if unknown_ops else []
        calls = len(program.calls)
        parts.append(
            f"fails when it is called {calls} times" if calls > 1 else "fails as one program"
        )
        return Smallest(trial, "; ".join(parts), is_between_ops=True)


def _gist(trial: Trial) -> str:
    """The words of its error, without the numbers and the names that shrinking changes."""
    return re.sub(r"[\W_]|\w*\d\w*", "", in_brief(trial.seen.error)) if trial.seen.error else ""


def _listed(ops: list[str], conjunction: str = "and") -> str:
    *others, last = (f"`{op}`" for op in dict.fromkeys(ops))
    return f"{', '.join(others)} {conjunction} {last}" if others else last
