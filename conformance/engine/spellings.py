"""Tells a spelling that a device lacks, such as `torch._cast_Half`, from a call that fails."""

from conformance.call import Call
from conformance.engine.check_results import Refused
from conformance.engine.refusals import Refusals, refusal
from conformance.engine.trial import Trial, TrialRunner
from conformance.errors import in_brief
from conformance.program import helpers
from conformance.program.data import Method
from conformance.program.naming import spelling_of
from conformance.results import MISSING_SPELLING
from conformance.variations.variation import Variation


class MissingSpellings:
    """An eager device gets the same kernel from each spelling. A compiler must know them all."""

    def __init__(self, runner: TrialRunner, refusals: Refusals) -> None:
        self._runner, self._refusals = runner, refusals
        self._known: dict[tuple[str, frozenset[str]], bool] = {}  # Whether each is missing.

    def refusal_in(self, call: Call, trial: Trial) -> Refused | None:
        """`trial` is the simplest variation of `call` that fails in its way."""
        error, adapter = trial.seen.error, self._runner.adapter
        is_only_respelled = [choice.subject for choice in trial.variation] == ["form"]
        if "eager" in adapter.features or not is_only_respelled or trial.program.written:
            return None
        if error is None or not helpers.is_rejection(error) or not call.is_valid:
            return None
        function = trial.program.call.function
        name = f"Tensor.{function.name}" if isinstance(function, Method) else spelling_of(function)
        if (name, call.dtypes) not in self._known:
            self._known[name, call.dtypes] = self._simplest_raises_too(call, trial.variation)
        if not self._known[name, call.dtypes]:
            return None
        reason = f"{MISSING_SPELLING}{name} ({in_brief(error)})"
        refused = refusal(adapter, name.rpartition(".")[2], call.dtypes, reason)
        return refused.explained_by(lambda: self._refusals.explain(trial))

    def _simplest_raises_too(self, call: Call, variation: Variation) -> bool:
        simplest = self._runner.try_to_run(call.simplest(), variation)
        return simplest is not None and simplest.seen.error is not None
