"""Triage: decides who is to blame for a failed trial, and explains the device's failures."""

from dataclasses import replace
from typing import NamedTuple

from conformance.engine.check_results import CheckResult, Explanation, Extent, Failed, NotChecked
from conformance.engine.trial import Trial, TrialRunner
from conformance.errors import Gap
from conformance.formats.results import Kind
from conformance.oracles.call import Call
from conformance.program.helpers import is_out_of_memory
from conformance.triage import controls
from conformance.triage.explanation import Explainer
from conformance.triage.refusals import Refusals
from conformance.variations.axes import NO_VALID_CALL
from conformance.variations.variation import Choice, Variation, label, simpler_than

Trials = dict[Variation, Trial | None]  # Of one call. None stands for one that did not fail.

# With two, a fault that strikes every other call is still seen to pass once.
_REPEATS = 2
_REALLY_LARGE = 2**30  # Bytes. Only so large a call is excused if the device has no room for it.


class _Sort(NamedTuple):
    """What decides which of a case's failures it shows."""

    is_flaky: bool
    is_of_a_copy: bool
    is_plain: bool


class Triage:
    """Turns the failed trials of one case into results."""

    def __init__(self, runner: TrialRunner, refusals: Refusals, explainer: Explainer) -> None:
        self._runner, self._refusals, self._explainer = runner, refusals, explainer
        self._steady: set[tuple[str, Kind | None]] = set()  # Variations, and how each has failed.
        self._explained: set[_Sort] = set()

    def classify(self, call: Call, trial: Trial, earlier: Trials) -> CheckResult:
        """Decides who is to blame for one variation of a call. `earlier` holds its others."""
        if trial.seen.error and is_out_of_memory(trial.seen.error):
            return _out_of_memory_in(trial)
        if refused := self._refusals.if_expected(trial):
            return refused
        if controls.is_no_valid_call(trial):
            return NotChecked(NO_VALID_CALL, gap=Gap.HARMLESS)
        trial = self._simplest_like(call, trial, earlier)
        if refused := self._refusals.of_a_spelling(call, trial):
            return refused
        name = label(trial.variation)
        if (name, trial.kind) in self._steady:
            return failed(trial, name, trial.kinds)
        if control := controls.CopyControls(self._runner, trial).first_failure():
            return self._refusals.of_copy(control) or self._blame(control, control_of=trial)
        if self._runner.adapter.name != "cpu" and (bug := shared_bug_in(trial)):
            return NotChecked(
                f"PyTorch's own bug, which no device can fix: {bug}", gap=Gap.HARMLESS
            )
        return self._blame(trial)

    def _simplest_like(self, call: Call, trial: Trial, earlier: Trials) -> Trial:
        """The trial with the fewest of this one's choices that fails in the same way."""
        earlier[trial.variation] = trial
        for variation in simpler_than(trial.variation):
            if variation not in earlier:
                earlier[variation] = self._runner.try_to_run(call, variation)
            simpler = earlier[variation]
            if simpler and simpler.has_failed and simpler.fails_like(trial):
                return simpler
        return trial

    def _blame(self, trial: Trial, control_of: Trial | None = None) -> Failed:
        """Reports a failure of the device, which may have shown in the control of another trial."""
        name, kinds = label(trial.variation), trial.kinds
        if control_of:
            name = "copy=view" if controls.has_a_layout(trial.variation) else "copy=transfer"
            kinds = frozenset(["broken copy"])
        is_flaky = self._passes_when_repeated(trial)
        if is_flaky:
            kinds = frozenset(["not repeatable"])
        elif not control_of:
            self._steady.add((name, trial.kind))

        # A case shows one failure. This could be that one only if it is the first of its sort.
        explanation = None
        sort = _Sort(is_flaky, is_of_a_copy=bool(control_of), is_plain=name == "plain")
        if sort not in self._explained:
            self._explained |= {sort, sort._replace(is_plain=False)}
            explanation = self._explainer.explain(trial, control_of, is_flaky=is_flaky)
        return replace(failed(trial, name, kinds, explanation), is_flaky=is_flaky)

    def _passes_when_repeated(self, trial: Trial) -> bool:
        for _ in range(_REPEATS):
            again = self._runner.try_to_run(trial.call, trial.variation)
            if again and not again.has_failed:
                return True
        return False


def failed(
    trial: Trial, variation: str, kinds: frozenset[Kind], explanation: Explanation | None = None
) -> Failed:
    assert trial.difference
    return Failed(
        variation=variation,
        kinds=kinds,
        share_wrong=trial.difference.share_wrong,
        relative_error=trial.difference.relative_error,
        explanation=explanation,
    )


def out_of_memory(size: int = 0) -> NotChecked:
    """`size` is that of the call's tensors, in bytes, if it is known.

    Another process may hold the card's memory, so it blames no kernel even for a small call.
    """
    if size >= _REALLY_LARGE:
        return NotChecked("the device ran out of memory for a call of 1 GiB or more", Extent.CALL)
    return NotChecked("the device ran out of memory", Extent.CALL, Gap.INCONCLUSIVE)


def _out_of_memory_in(trial: Trial) -> NotChecked:
    if not trial.call.is_valid:  # It may ask for more memory than there is.
        return NotChecked("the device ran out of memory for an invalid call", Extent.CALL)
    if trial.program.swaps_cards:  # Another worker or user may have filled it.
        return NotChecked("the second card ran out of memory")
    return out_of_memory(trial.call.size)


def shared_bug_in(trial: Trial) -> str:
    """Describes a bug of PyTorch above the kernels that this failed trial has met, or gives "".

    Each is known by the call and its variation, and never by its values, which may be garbage.
    """
    call = trial.call
    if not (call.oracle.is_the_cpu and call.is_valid) or trial.seen.error:
        return ""
    name, program = getattr(call.function, "__name__", ""), trial.program
    if name in ("linear", "matmul", "linalg_matmul") and "out" in program.inputs:
        has_a_vector = any(each.ndim == 1 for each in list(call.program.values.values())[:2])
        if has_a_vector and program.inputs["out"].view:
            return "a product with a vector ignores the strides of `out`"
    is_negated = any(Choice(each, "neg") in trial.variation for each in call.expected.written)
    if is_negated and any("batch_norm" in op for op in call.expected.aten):
        return "batch norm does not update lazily negated statistics"
    return ""
