"""Makes a failing call smaller and plainer, while it still fails in the same way."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from conformance.engine.calls.call import Call

_SECONDS = 2.0
_ATTEMPTS = 400  # Reached first on a usual device, so that a shrunk call is the same each run.


def shrink(call: Call, still_fails: Callable[[Call], bool]) -> None:
    """Offers ever smaller calls to `still_fails`. The last that it accepts is the smallest."""
    deadline, attempts = time.monotonic() + _SECONDS, 0
    stages = (_without_an_option, _sliced, _with_a_smaller_number, _with_plainer_values)
    has_shrunk = True
    while has_shrunk:
        has_shrunk = False
        for stage in stages:
            candidates = stage(call)
            while candidate := next(candidates, None):
                attempts += 1
                if attempts > _ATTEMPTS or time.monotonic() > deadline:
                    return
                if still_fails(candidate):
                    call, candidates, has_shrunk = candidate, stage(candidate), True


def _without_an_option(call: Call) -> Iterator[Call]:
    for name, parameter in call.op.signature.parameters.items():
        if name in call.arguments and not parameter.default:
            yield replace(call, arguments={n: v for n, v in call.arguments.items() if n != name})


def _halvings(number: int) -> Iterator[int]:
    while number := number // 2:
        yield number


def _sliced(call: Call) -> Iterator[Call]:
    """Axes of one length are first cut together, as an input and its weights must be."""
    axes: dict[int, list[tuple[str, int]]] = {}
    for name, tensor in call.tensors.items():
        for dim, size in enumerate(tensor.shape):
            axes.setdefault(size, []).append((name, dim))
    for size, together in sorted(axes.items(), reverse=True):
        # Some of PyTorch's kernels trust the length of a per-channel vector, and read past its end.
        is_tied = call.op.function and any(call.tensors[name].ndim == 1 for name, _ in together)
        groups = [together]
        if len(together) > 1 and not is_tied:
            groups += [[axis] for axis in together]
        for cut in _halvings(size):
            for group in groups:
                for start in (0, cut):
                    tensors = dict(call.tensors)
                    for name, dim in group:
                        tensors[name] = tensors[name].narrow(dim, start, size - cut).contiguous()
                    yield call.changing(**tensors)
    for name, tensor in call.tensors.items():
        if tensor.ndim > 1:
            yield call.changing(**{name: tensor.flatten()})


def _with_a_smaller_number(call: Call) -> Iterator[Call]:
    for name, value in call.arguments.items():
        if type(value) is int and value > 1:
            yield from (call.changing(**{name: value - cut}) for cut in _halvings(value))


def _with_plainer_values(call: Call) -> Iterator[Call]:
    for name, tensor in call.tensors.items():
        if tensor.numel() > 8:
            if any(value not in (0, 1) for value in tensor.reshape(-1)[:64].tolist()):
                for plain in (0, 1):
                    yield call.changing(**{name: torch.full(tensor.shape, plain).to(tensor.dtype)})
            continue
        for at, value in enumerate(tensor.reshape(-1).tolist()):
            for plain in () if value == 0 else (0,) if value == 1 else (0, 1):
                plainer = tensor.clone(memory_format=torch.contiguous_format)
                plainer.view(-1)[at] = torch.tensor(plain).to(tensor.dtype)
                yield call.changing(**{name: plainer})
