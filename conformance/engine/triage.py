"""Triage: decides who is to blame for a failed trial, and explains the device's failures."""

import math
from collections.abc import Callable
from typing import NamedTuple

from packaging.version import Version

from conformance.call import Call
from conformance.engine import controls
from conformance.engine.check_results import (
    CheckResult,
    Explanation,
    Extent,
    Failed,
    NotChecked,
)
from conformance.engine.explanation import failure_of
from conformance.engine.localization import kernels_of_trial
from conformance.engine.refusals import Refusals
from conformance.engine.shared_bugs import shared_bug_in
from conformance.engine.shrink import shrunk
from conformance.engine.spellings import MissingSpellings
from conformance.engine.trial import Trial, TrialRunner
from conformance.oracles.expected import Gap
from conformance.program.helpers import is_out_of_memory
from conformance.repro.scripts import ScriptWriter
from conformance.results import FIRST_RELEASE, Kind
from conformance.variations.axes import NO_VALID_CALL, axis_of
from conformance.variations.variation import Variation, label, simpler_than

Trials = dict[Variation, Trial | None]  # Of one call. None stands for one that did not fail.

# With two, a fault that strikes every other call is still seen to pass once.
_REPEATS = 2
_REALLY_LARGE = 2**30  # Bytes. Only so large a call is excused if the device has no room for it.
_COPIES_BLAMED_SINCE = "0.2.0"
_PACKS_SINCE = "0.2.0"


class _Sort(NamedTuple):
    """What decides which of a case's failures it shows."""

    is_flaky: bool
    is_of_a_copy: bool
    is_plain: bool


class Smallest(NamedTuple):
    """What shrinking has made of a failure."""

    trial: Trial
    diagnosis: str = ""  # In place of the one that its variation gives.
    is_between_ops: bool = False


Shrinker = Callable[[Trial], Smallest]


class Triage:
    """Turns the failed trials of one case into results."""

    def __init__(
        self, runner: TrialRunner, refusals: Refusals, scripts: ScriptWriter, *, shrinks: bool
    ) -> None:
        self._runner, self._refusals, self._scripts = runner, refusals, scripts
        self._shrinks = shrinks
        self._spellings = MissingSpellings(runner, refusals)
        self._steady: set[tuple[str, Kind | None]] = set()  # Variations, and how each has failed.
        self._explained: set[_Sort] = set()

    def classify(
        self, call: Call, trial: Trial, earlier: Trials, shrinker: Shrinker | None = None
    ) -> CheckResult:
        """`trial` is a variation of `call`, and `earlier` holds its others.

        A `shrinker` takes the place of the one that shrinks a single call.
        """
        if trial.seen.error and is_out_of_memory(trial.seen.error):
            return _out_of_memory_in(trial)
        if refused := self._refusals.if_expected(trial):
            return refused
        if controls.is_no_valid_call(trial):
            return NotChecked(NO_VALID_CALL, gap=Gap.HARMLESS)
        trial = self._simplest_like(call, trial, earlier)
        if refused := self._spellings.refusal_in(call, trial):
            return refused
        name = label(trial.variation)
        if (name, trial.kind) in self._steady:
            return _failed(trial, name, _since(trial.variation), trial.kinds)
        if control := controls.CopyControls(self._runner, trial).first_failure():
            return self._refusals.of_copy(control) or self.report_failure(control, spoilt=trial)
        if self._runner.adapter.name != "cpu" and (bug := shared_bug_in(trial)):
            return NotChecked(
                f"PyTorch's own bug, which no device can fix: {bug}", gap=Gap.HARMLESS
            )
        return self.report_failure(trial, shrinker=shrinker)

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

    def report_packed_failure(self, trial: Trial) -> Failed:
        """The trial failed in a graph that it shared, all of whose calls pass alone."""
        failure = failure_of(trial, self._runner.executor, trial, None, is_flaky=False)
        failure.diagnosis = "passes alone; fails in one graph with the other calls of its script"
        failure.is_between_ops = True
        explanation = self._scripts.of_trial(failure, trial)
        return _failed(trial, "graph=shared", _PACKS_SINCE, trial.kinds, explanation=explanation)

    def report_failure(
        self, trial: Trial, spoilt: Trial | None = None, shrinker: Shrinker | None = None
    ) -> Failed:
        """The failure is the device's. If `trial` is a control, `spoilt` is the op's trial."""
        if spoilt:
            name = "copy=view" if controls.has_a_layout(trial.variation) else "copy=transfer"
            since, kinds = _COPIES_BLAMED_SINCE, frozenset[Kind](["broken copy"])
        else:
            name, since, kinds = label(trial.variation), _since(trial.variation), trial.kinds
        is_flaky = self._passes_when_repeated(trial)
        if is_flaky:
            kinds = frozenset(["not repeatable"])
        elif not spoilt:
            self._steady.add((name, trial.kind))

        # A case shows one failure. This could be that one only if it is the first of its sort.
        explanation = None
        sort = _Sort(is_flaky, is_of_a_copy=bool(spoilt), is_plain=name == "plain")
        if sort not in self._explained:
            self._explained |= {sort, sort._replace(is_plain=False)}
            explanation = self._explain(trial, spoilt, shrinker, is_flaky=is_flaky)
        return _failed(trial, name, since, kinds, is_flaky=is_flaky, explanation=explanation)

    def _passes_when_repeated(self, trial: Trial) -> bool:
        for _ in range(_REPEATS):
            again = self._runner.try_to_run(trial.call, trial.variation)
            if again and not again.has_failed:
                return True
        return False

    def _explain(
        self, trial: Trial, spoilt: Trial | None, shrinker: Shrinker | None, *, is_flaky: bool
    ) -> Explanation:
        smallest = Smallest(trial)
        if self._shrinks and not is_flaky and trial.kind != "missing error" and trial.call.is_valid:
            smallest = shrinker(trial) if shrinker else Smallest(shrunk(trial, self._runner))
        failure = failure_of(
            smallest.trial, self._runner.executor, trial, spoilt, is_flaky=is_flaky
        )
        failure.diagnosis = smallest.diagnosis or failure.diagnosis
        if self._runner.adapter.name != "cpu" and controls.fails_on_the_cpu_too(trial):
            failure.diagnosis += (
                ". This is PyTorch's own bug: its CPU gets this variation wrong too"
            )
        failure.is_between_ops = smallest.is_between_ops
        failure.kernels = [] if spoilt else kernels_of_trial(smallest.trial, self._runner)
        return self._scripts.of_trial(failure, smallest.trial, is_flaky=is_flaky)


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
    results = (
        math.prod(part.shape) * part.dtype.itemsize for part in trial.call.expected.on_device
    )
    inputs = (spec.storage.nbytes for spec in trial.program.inputs.values())
    return out_of_memory(sum(results) + sum(inputs))


def _since(variation: Variation) -> str:
    return max((axis_of(choice).since for choice in variation), key=Version, default=FIRST_RELEASE)


def _failed(
    trial: Trial,
    variation: str,
    since: str,
    kinds: frozenset[Kind],
    *,
    is_flaky: bool = False,
    explanation: Explanation | None = None,
) -> Failed:
    assert trial.difference
    return Failed(
        variation=variation,
        since=since,
        kinds=kinds,
        is_flaky=is_flaky,
        share_wrong=trial.difference.share_wrong,
        relative_error=trial.difference.relative_error,
        explanation=explanation,
    )
