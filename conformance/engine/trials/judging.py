"""Judges a trial that has run: by PyTorch's rules, and then by the device's declarations."""

from conformance.declarations import Declarations
from conformance.engine.calls import expectations
from conformance.engine.calls.variations import Choice
from conformance.engine.source import portable
from conformance.engine.trials.comparison import Difference, compare_all
from conformance.engine.trials.trial import Trial
from conformance.errors import in_brief
from conformance.oracles.expected import Outcome


def judge(trial: Trial, declarations: Declarations) -> None:
    trial.difference = _held_against(trial, trial.outcome)
    while trial.kind == "value" and trial.outcome and trial.outcome.looser:
        trial.outcome = trial.outcome.looser()
        trial.difference = _held_against(trial, trial.outcome)
    if trial.outcome is None:
        names = expectations.letting_through(trial.call, declarations)
        trial.declared = dict.fromkeys(names, trial.kind == "missing error")
        trial.difference = None if any(trial.declared.values()) else trial.difference
        return
    if trial.call.op.function and not trial.difference:
        return  # Its loosest bound is too dear to work out only to call a declaration stale.
    declared = expectations.by_declaration(trial.call, trial.variation, declarations)
    if declared is None:
        return
    from_declared = _held_against(trial, declared.outcome)
    if trial.difference is None:
        trial.declared = dict.fromkeys(declared.names, False) if from_declared else {}
    elif from_declared is None:
        trial.declared, trial.difference = dict.fromkeys(declared.names, True), None
        trial.outcome = declared.outcome
    elif from_declared.kind == "value" or trial.kind != "value":  # The nearer of the two.
        trial.outcome, trial.difference = declared.outcome, from_declared


def _held_against(trial: Trial, outcome: Outcome | None) -> Difference | None:
    if trial.error is None:
        if outcome is None or trial.results is None:
            return Difference("missing error", "the call was accepted, expected an error")
        return compare_all(trial.results, outcome, trial.result_names)
    may_refuse = Choice("state", "deterministic") in trial.variation
    is_due = outcome is None or (may_refuse and portable.refuses_determinism(trial.error))
    if is_due and trial.was_set_up:
        return None
    return Difference("unexpected error", in_brief(trial.error))
