"""Checks a call: plan its variations, run and judge each, and send failures to triage."""

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from conformance.cases.accuracy import AccuracyMeter
from conformance.engine.executors import InputCache
from conformance.engine.trial import (
    PASSED,
    CheckResult,
    Deviated,
    Extent,
    Failed,
    NotChecked,
    Notes,
    Passed,
    Trial,
    TrialRunner,
    not_checked,
)
from conformance.errors import Gap, Unjudgeable
from conformance.formats.results import PARTLY_JUDGED
from conformance.oracles.call import Call
from conformance.oracles.expected import Difference, Expected
from conformance.program.data import Place, arguments_in
from conformance.repro.scripts import ScriptWriter
from conformance.torchapi.dtypes import numbers
from conformance.triage.explanation import Explainer
from conformance.triage.tracing import ops_reached
from conformance.triage.triage import Refusals, Triage, Trials
from conformance.variations.axes import choices_for
from conformance.variations.variation import PLAIN, TO_OUT, Planner, Variation, combined

_MOST_BYTES_CACHED = 2**22  # Every layout of a call's inputs may be on the device at once.
_MIXED_DEVICES = re.compile("same device|expected device", re.IGNORECASE)  # As PyTorch words it.


class Checker:
    """Checks the calls of one case, and gives `record` one result for each check."""

    def __init__(
        self,
        runner: TrialRunner,
        case_id: str,
        record: Callable[[CheckResult], None],
        new_planner: Callable[[], Planner] | None = None,
        *,
        shrinks: bool = True,
        caches_inputs: bool = True,
    ) -> None:
        self.runner, self.record, self._caches_inputs = runner, record, caches_inputs
        self.scripts = ScriptWriter(case_id, runner.executor)
        self._explainer = Explainer(runner, self.scripts, shrinks=shrinks)
        self.refusals = Refusals(runner, self._explainer)
        self._triage = Triage(runner, self.refusals, self._explainer)
        # Calls take turns at the variations. Those that cannot be judged must not use any up.
        self._planners = (new_planner(), new_planner()) if new_planner else None
        self.meter: AccuracyMeter | None = None  # It is given each trial that shows the op's error.
        self.has_met_a_failure = False  # It is set before triage, which takes time.
        self._observed_topics: set[str] = set()
        self._watched: set[Hashable] = set()

    def check(self, call: Call) -> Trial | None:
        """Returns the plain trial, if there was one. Raises `InvalidCall` if the CPU refuses."""
        __tracebackhide__ = True
        cache = self._new_cache(call)
        plain, variations = self._check_plain(call, cache)
        if plain and variations is not None:
            self._check_variations(call, plain, variations, cache)
        return plain

    def conclude(self, plain: Trial) -> None:
        """Records the result of a trial that is made already, and that has no variations."""
        __tracebackhide__ = True
        if self._goes_on_after(plain):
            self._check_variations(plain.call, plain, [], cache=None)

    def check_together(self, calls: Sequence[Call], pack: Call | None) -> None:
        """`pack` does what all of the calls do, for one compilation. They run alone if it fails."""
        __tracebackhide__ = True
        packed = self.runner.try_to_run(pack)
        if packed and packed.right_result is not None and packed.seen.execution != "fallback":
            for _ in calls:
                self.record(self._result_of_pass(packed))
            return
        alone = [self.check(call) for call in calls]
        if packed and packed.has_failed and not any(each and each.has_failed for each in alone):
            self.conclude(packed)

    def check_soon(self, call: Call) -> None:
        """Checks a call for a caller that needs no result. It may wait until `finish`."""
        __tracebackhide__ = True
        self.check(call)

    def finish(self) -> None:
        """Makes any check that is still waiting."""

    def _new_cache(self, call: Call) -> InputCache | None:
        is_small = call.program.nbytes <= _MOST_BYTES_CACHED
        return InputCache() if self._caches_inputs and call.is_varied and is_small else None

    def _run(self, call: Call, variation: Variation, cache: InputCache | None) -> Trial:
        return self.runner.run(call, variation, cache)

    def _check_plain(
        self, call: Call, cache: InputCache | None
    ) -> tuple[Trial | None, list[Variation] | None]:
        """Makes the plain trial, and plans the variations. Each is None if there can be none."""
        __tracebackhide__ = True
        if call.oracle.is_the_cpu and not _reaches_the_device(call):
            self.record(
                NotChecked("no argument puts the call on the device", Extent.CALL, Gap.HARMLESS)
            )
            return None, None
        try:
            plain = self._run(call, PLAIN, cache)
        except Unjudgeable as reason:
            self.record(not_checked(reason, is_of_a_model=call.is_of_a_model))
            return None, None
        if call.expected.captures_tensors and _MIXED_DEVICES.search(str(plain.seen.error)):
            raise ValueError(
                "the function uses CPU tensors that are not among its arguments, and only "
                "arguments are moved to the device. Pass those tensors, or their module, to check"
            )
        return plain, self._plan(plain) if self._goes_on_after(plain) else None

    def _goes_on_after(self, plain: Trial) -> bool:
        """Records what a plain trial shows besides its own result. After a refusal, that is all."""
        __tracebackhide__ = True
        call = plain.call
        if self._record_if_refused(plain):
            return False
        if plain.seen.error is None:
            for earlier in self.refusals.note_working(call):
                self.record(self._triage.classify(earlier.call, earlier, {}))
        for what in call.expected.uncompared:
            self.record(NotChecked(what))
        return True

    def check_raises(self, call: Call, control: Call) -> None:
        """An error counts only if `control`, a valid call of the same function, gives none."""
        __tracebackhide__ = True
        try:
            if not self._works(control, with_out="out" in call.program.inputs):
                return
            plain = self.runner.run(call, PLAIN)
        except Unjudgeable as reason:
            self.record(NotChecked.of(reason, Extent.CALL))
            return
        variations = [combined(choice) for choice in choices_for(call, self.runner.adapter)]
        self._check_variations(call, plain, variations, cache=None)

    def _plan(self, plain: Trial) -> list[Variation]:
        call = plain.call
        if not (call.is_varied and self._planners):
            return []
        planner, planner_if_unjudged = self._planners
        choices = choices_for(call, self.runner.adapter)
        if not call.oracle.is_exact and any(plain.judgement.declared.values()):
            # A declared deviation may change the result's dtype, so that of `out` is unknown.
            choices = tuple(
                each for each in choices if each.subject != "form" and not each.needs_out
            )
        if _why_unjudged(plain):  # What is left to check is that it writes only where it may.
            choices = tuple(c for c in choices if c.is_layout or c.subject == "form")
            return planner_if_unjudged.plan(call, choices)
        return planner.plan(call, choices)

    def _check_variations(
        self, call: Call, plain: Trial, variations: list[Variation], cache: InputCache | None
    ) -> None:
        """Runs each variation, and records a result for it.

        Trials share their cached inputs, and a result is valid only if no earlier trial has
        changed those. Reading them back is slow, so trials wait unrecorded until one fails or
        the last has run.
        """
        __tracebackhide__ = True
        earlier: Trials = {}  # Triage reuses these, and adds those that it makes itself.
        unrecorded = [plain]

        def record_results() -> None:
            __tracebackhide__ = True
            for trial in self._with_intact_inputs(call, unrecorded, cache):
                self.record(self._result_of(call, trial, earlier))
            unrecorded.clear()

        for variation in variations:
            if unrecorded and (cache is None or _must_not_wait(unrecorded[-1])):
                record_results()
            try:
                unrecorded.append(earlier.get(variation) or self._run(call, variation, cache))
            except Unjudgeable as reason:
                self.record(NotChecked.of(reason))
        record_results()
        if any(choice.subject in ("far", "stretch") for each in variations for choice in each):
            earlier.clear()
            self.runner.adapter.release_memory()

    def _with_intact_inputs(
        self, call: Call, trials: list[Trial], cache: InputCache | None
    ) -> list[Trial]:
        """Gives these trials, but makes each afresh if one has changed a shared input."""
        with self.runner.executor.on_device():
            if not trials or cache is None or self.runner.is_poisoned or cache.are_intact():
                return trials
        fresh = [self.runner.try_to_run(call, trial.variation) or trial for trial in trials]
        if not any(trial.has_failed for trial in fresh):  # It happened once, and not again.
            changed = Difference("input changed", "a variation changed an input")
            fresh[0] = fresh[0]._replace(judgement=fresh[0].judgement._replace(difference=changed))
        return fresh

    def _result_of(self, call: Call, trial: Trial, earlier: Trials) -> CheckResult:
        if trial.has_failed:
            self.has_met_a_failure = True
            result = self._triage.classify(call, trial, earlier)
            if self.meter and isinstance(result, Failed) and "broken copy" not in result.kinds:
                self.meter.add(trial)
            if isinstance(result, Failed) and not trial.variation:
                return replace(result, notes=self._notes_of_plain(trial))
            return result
        earlier[trial.variation] = None
        return self._result_of_pass(trial)

    def _result_of_pass(self, trial: Trial) -> CheckResult:
        """Makes the result of a trial in which no difference was seen."""
        if reason := trial.judgement.unjudged:
            return NotChecked.of(reason, Extent.VARIATION if trial.variation else Extent.CALL)
        self._explainer.has_seen_a_pass = True
        if self.meter:
            self.meter.add(trial)
        declared, free_elements = trial.judgement.declared, trial.judgement.free_elements
        if not trial.variation:
            notes = self._notes_of_plain(trial)
        elif trial.seen.execution == "fallback":  # A compiler may take only some variations.
            notes = Notes(
                aten_ops=ops_reached(trial, self.runner, self._watched), declared=declared
            )
        elif declared:
            notes = Notes(declared=declared)
        else:
            return Passed(free_elements=free_elements) if free_elements else PASSED
        if needed := trial.judgement.needed:
            return Deviated(names=needed, notes=notes)
        return Passed(notes=notes, free_elements=free_elements)

    def _record_if_refused(self, plain: Trial) -> bool:
        __tracebackhide__ = True
        if refused := self.refusals.refusal_in(plain):
            if plain.call.oracle.is_exact or plain.seen.is_poisoned:
                self.record(refused)
            else:
                self.refusals.hold_in_doubt(plain, refused)
        return refused is not None

    def _works(self, control: Call, *, with_out: bool) -> bool:
        """If the control raises, that is the result of this check."""
        __tracebackhide__ = True
        trial = self.runner.run(control, PLAIN)
        if self._record_if_refused(trial):
            return False
        can_write = "out" in control.forms and "eager" in self.runner.adapter.features
        if trial.seen.error is None and with_out and can_write:
            trial = self.runner.run(control, combined(TO_OUT))
        if trial.seen.error is not None:
            if not trial.has_failed:
                raise Unjudgeable(
                    "the valid call beside an invalid one raises too, as declared", Gap.HARMLESS
                )
            self.record(self._triage.classify(control, trial, {}))
        return trial.seen.error is None

    def _notes_of_plain(self, plain: Trial) -> Notes:
        declared, expected = dict(plain.judgement.declared), plain.judgement.expected
        if plain.seen.error or not plain.call.is_valid:
            return Notes(declared=declared)
        declared |= dict.fromkeys(self.refusals.declared_but_working(plain), False)
        observed = dict(plain.call.remarks)
        if plain.judgement.note:
            observed[PARTLY_JUDGED] = plain.judgement.note
        if isinstance(expected, Expected) and expected.parts and not plain.has_failed:
            for freedom in expected.parts[0].freedoms:
                if freedom.topic not in self._observed_topics and freedom.where.any():
                    self._observed_topics.add(freedom.topic)
                    observed[freedom.topic] = freedom.choice(numbers(plain.seen.outputs[0].on_host))
        return Notes(
            aten_ops=ops_reached(plain, self.runner, self._watched),
            declared=declared,
            observed=observed,
        )


def _must_not_wait(trial: Trial) -> bool:
    """A failure is looked into at once, and a large trial would hold on to its memory."""
    return trial.has_failed or trial.program.large_bytes > 0


def _reaches_the_device(call: Call) -> bool:
    program = call.program
    return bool(program.inputs) or any(each is Place.CARD for each in arguments_in(program.nodes))


def _why_unjudged(trial: Trial) -> str:
    expected = trial.judgement.expected
    return expected.why_unjudged if isinstance(expected, Expected) else ""
