"""Makes a failing call smaller and plainer, for as long as it fails in the same way."""

import math
import re
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from conformance.engine.trial import Trial, TrialRunner
from conformance.errors import Unjudgeable, in_brief
from conformance.oracles.call import Call, Outcome
from conformance.program.data import Place, forward_call, with_forward_call, without_unused_inputs
from conformance.triage.controls import is_no_valid_call
from conformance.variations.axes import choices_for, with_views

_FEW_ELEMENTS = 8  # Up to this many, each is made plainer on its own.


class Shrinker:
    """Looks into one failed trial, within the budget of its call."""

    def __init__(self, trial: Trial, runner: TrialRunner) -> None:
        self._failed, self._runner = trial, runner
        self._deadline = time.monotonic() + trial.call.budget.seconds
        self._latest: Trial | None = None

    def smallest(self) -> Trial:
        """Finds the trial of the smallest call that fails in the same way."""
        smallest, attempts = self._failed, 0
        budget, stages = smallest.call.budget, smallest.call.stages() or _STAGES_OF_ONE_CALL
        for _ in range(budget.rounds):
            before = smallest
            for stage in stages:
                candidates = filter(None, stage(smallest.call))
                while candidate := next(candidates, None):
                    attempts += 1
                    if attempts > budget.attempts or time.monotonic() > self._deadline:
                        return smallest
                    if self.attempt(candidate) is Outcome.FAILS and self._latest:
                        smallest, candidates = self._latest, filter(None, stage(candidate))
            if smallest is before:
                break
        return smallest

    def attempt(self, call: Call | None) -> Outcome:
        """Runs another call in the failed trial's variation."""
        if call is None or time.monotonic() > self._deadline:
            return Outcome.UNKNOWN
        failed = self._failed
        try:
            choices = choices_for(call, self._runner.adapter) if failed.variation else ()
            if failed.variation and not failed.variation <= {*choices, *with_views(call, choices)}:
                return Outcome.UNKNOWN
            self._latest = again = self._runner.run(call, failed.variation)
        # The CPU, or a suite's `canonical`, need not take so small a call or so few arguments.
        except (Unjudgeable, ValueError, RuntimeError, IndexError, TypeError):
            return Outcome.UNKNOWN
        if not again.has_failed:
            return Outcome.UNKNOWN if again.judgement.unjudged else Outcome.PASSES
        is_alike = again.fails_like(failed) and _gist(again) == _gist(failed)
        return (
            Outcome.FAILS if is_alike and not is_no_valid_call(again) else Outcome.FAILS_OTHERWISE
        )


def _gist(trial: Trial) -> str:
    """Gives the words of its error, without the numbers and the names that shrinking changes."""
    return re.sub(r"[\W_]|\w*\d\w*", "", in_brief(trial.seen.error)) if trial.seen.error else ""


def _without_an_option(call: Call) -> Iterator[Call]:
    """Without one keyword, or without a last positional argument that is no tensor."""
    node = forward_call(call.program)
    smaller = [
        replace(node, kwargs={key: value for key, value in node.kwargs.items() if key != name})
        for name in node.kwargs
        if node.kwargs[name] is not Place.CARD
    ]
    if (
        len(node.args) > 1
        and not call.oracle.is_exact
        and isinstance(node.args[-1], int | float | str | None)
    ):
        smaller.append(replace(node, args=node.args[:-1]))
    for each in smaller:
        yield call.with_program(without_unused_inputs(with_forward_call(call.program, each)))


def _halvings(number: int) -> Iterator[int]:
    while number := number // 2:
        yield number


def _sliced(call: Call) -> Iterator[Call]:
    """Axes of one length are first cut together, as an input and its weights must be."""
    tensors = call.program.values
    axes: dict[int, list[tuple[str, int]]] = {}
    for name, tensor in tensors.items():
        for dim, size in enumerate(tensor.shape):
            axes.setdefault(size, []).append((name, dim))
    for size, together in sorted(axes.items(), reverse=True):
        # Some of PyTorch's kernels trust the length of a per-channel vector, and read past its end.
        is_tied = not call.oracle.is_exact and any(tensors[name].ndim == 1 for name, _ in together)
        groups = [together]
        if len(together) > 1 and not is_tied:
            groups += [[axis] for axis in together]
        for cut in _halvings(size):
            for group in groups:
                for start in (0, cut):
                    sliced = dict(tensors)
                    for name, dim in group:
                        sliced[name] = sliced[name].narrow(dim, start, size - cut)
                    yield call.with_program(call.program.with_values(sliced))
    for name, tensor in tensors.items():
        if tensor.ndim > 1:
            yield call.with_program(call.program.with_values({name: tensor.flatten()}))


def _with_a_plainer_scalar(call: Call) -> Iterator[Call]:
    node = forward_call(call.program)
    for args, kwargs in _plainer((node.args, dict(node.kwargs))):
        yield call.with_program(
            with_forward_call(call.program, replace(node, args=args, kwargs=kwargs))
        )


def _plainer(value: Any) -> Iterator[Any]:
    """Values like this one, with one number in it changed. No size becomes 0: kernels divide."""
    if value is True:
        yield False
    elif type(value) is int and value > 1:
        yield from (value - cut for cut in _halvings(value))
    elif type(value) is float and value not in (0, 1):
        yield 1.0
        if math.isfinite(value) and round(value) not in (0, 1, value):
            yield float(round(value))
    elif type(value) in (list, tuple):
        for at, item in enumerate(value):
            yield from (type(value)([*value[:at], new, *value[at + 1 :]]) for new in _plainer(item))
    elif type(value) is dict:
        for key, item in value.items():
            yield from ({**value, key: new} for new in _plainer(item))


def _with_plainer_values(call: Call) -> Iterator[Call]:
    for name, tensor in call.program.values.items():
        for plainer in _plainer_tensors(tensor):
            yield call.with_program(call.program.with_values({name: plainer}))


def _plainer_tensors(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    flat = tensor.reshape(-1)
    if tensor.numel() > _FEW_ELEMENTS:
        if any(value not in (0, 1) for value in flat[: _FEW_ELEMENTS**2].tolist()):
            yield from (torch.full(tensor.shape, plain).to(tensor.dtype) for plain in (0, 1))
        return
    for at, value in enumerate(flat.tolist()):
        for plain in () if value == 0 else (0,) if value == 1 else (0, 1):
            plainer = tensor.clone(memory_format=torch.contiguous_format)
            plainer.view(-1)[at] = torch.tensor(plain).to(tensor.dtype)
            yield plainer


_STAGES_OF_ONE_CALL = _without_an_option, _sliced, _with_a_plainer_scalar, _with_plainer_values
