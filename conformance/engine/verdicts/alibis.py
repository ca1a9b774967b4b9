"""Reasons why a failed trial cannot be laid on the op."""

from collections.abc import Callable, Iterable
from contextlib import suppress

import torch

from conformance.engine.calls.variations import WIDENED, Choice
from conformance.engine.source import portable
from conformance.engine.source.interpreter import execute
from conformance.engine.trials.bench import HOST, Bench
from conformance.engine.trials.trial import Trial

_NOT_ON_THE_CPU = {"other_card", "other_card_current", "side_stream"}


def _on_cpu(trial: Trial, choices: Iterable[Choice]) -> Trial:
    # Its special values are already in the trial's call.
    kept = (c for c in choices if c.value not in _NOT_ON_THE_CPU and c.subject != "special")
    return Bench(HOST).attempt(trial.call, frozenset(kept), is_valid=trial.is_valid)


def is_invalid_variation(trial: Trial) -> bool:
    """Whether the CPU refuses it too, as it does a `view` of a transposed tensor.

    A form that gives another result on the CPU is another function: `x.where` and `torch.where`.
    """
    if not (trial.call.op.runs_on_cpu and trial.variation):
        return False
    forms = [choice for choice in trial.variation if choice.subject == "form"]
    if forms and _on_cpu(trial, forms).kind:
        return True
    is_error = trial.kind in ("unexpected error", "missing error")
    return is_error and _on_cpu(trial, trial.variation).kind == trial.kind


def is_pytorchs_own_bug(trial: Trial) -> bool:
    """Whether a layout spoils the CPU's result in the same way. All devices share some code."""
    if not (trial.call.op.runs_on_cpu and any(choice.is_layout for choice in trial.variation)):
        return False
    on_cpu = _on_cpu(trial, trial.variation)
    return on_cpu.kind == trial.kind and _places(on_cpu) == _places(trial)


def _places(trial: Trial) -> object:
    assert trial.difference
    wrong = [element.position for element in trial.difference.elements if element.wrong]
    return wrong or trial.difference.detail


def broken_copy(trial: Trial, bench: Bench) -> str:
    """What goes wrong when the same copies are made with no call between them, or ""."""
    if cause := _broken_view(trial, bench):
        return cause
    is_widened, is_transfer = WIDENED in trial.variation, trial.call.op.is_transfer
    if is_transfer and not is_widened:
        return ""
    try:
        with bench.scope(trial) as scope:
            execute(trial.program.setup, scope)
            if not is_transfer:
                for name, tensor in trial.call.tensors.items():
                    if not _arrived(scope[name], tensor):
                        return f"a {tensor.dtype} argument does not reach the device intact"
                execute(trial.program.bystander_claims, scope)
            for part in trial.outcome.on_device if trial.outcome else ():
                example = part.example()
                scope["results"] = [example.to(trial.program.card)]
                execute([trial.program.read], scope)
                (actual,) = scope["actual"]
                due = example.to(actual.dtype) if is_widened else example
                if not portable.same_values(actual, due):
                    return f"a {example.dtype} result does not come back intact"
    except Exception as error:
        return f"its copies fail without the call ({type(error).__name__})"
    return ""


def _broken_view(trial: Trial, bench: Bench) -> str:
    """No op is to blame for the `as_strided` that lays out its arguments, not even a cast."""
    if not any(choice.is_layout for choice in trial.variation):
        return ""
    with suppress(Exception), bench.scope(trial) as scope:
        execute(trial.program.setup, scope)
        if any(scope[name].shape != tensor.shape for name, tensor in trial.call.tensors.items()):
            return "as_strided gives a view of the wrong shape"
    # Written in two ways, since a bug in one of those is that op's own.
    views = {choice.subject for choice in trial.variation} & set(trial.program.written)
    if views and all(_strays(trial, bench, views, write) for write in (_fill, _copy_into)):
        return "any write to an as_strided view lands outside it"
    return ""


def _fill(out: torch.Tensor) -> None:
    out.fill_(0)


def _copy_into(out: torch.Tensor) -> None:
    out.copy_(torch.zeros(out.shape, dtype=out.dtype).to(out.device))


def _strays(
    trial: Trial, bench: Bench, views: set[str], write: Callable[[torch.Tensor], None]
) -> bool:
    try:
        with bench.scope(trial) as scope:
            execute(trial.program.setup, scope)
            for out in portable.results_in([scope[name] for name in views]):
                write(out)
            execute(trial.program.bystander_claims, scope)
    except Exception as error:
        return isinstance(error, portable.Mismatch) and error.kind == "write out of bounds"
    return False


def _arrived(placed: torch.Tensor, tensor: torch.Tensor) -> bool:
    """Read in two ways, since one of those may be what is broken."""
    readings = (read(placed).cpu() for read in (torch.Tensor.detach, torch.Tensor.clone))
    return any(portable.same_values(reading.to(tensor.dtype), tensor) for reading in readings)
