"""Makes invalid calls, by corrupting one argument of a valid one."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch

from conformance.suites.pairwise.draw import Arguments
from conformance.suites.pairwise.options import parameters_of

_PAST_ANY_RANK = 7
_SPOILED: dict[str, Any] = {
    "dim": _PAST_ANY_RANK,
    "dims": [_PAST_ANY_RANK],
    "k": 10**6,
    "kernel_size": 0,
    "mode": "no such mode",
    "reduce": "no such reduction",
    "stride": -1,
}
# Values that an op is documented not to take, and which argument holds them.
_INVALID_VALUES: dict[str, tuple[int | str, int]] = {
    **dict.fromkeys(("cholesky", "linalg.cholesky", "linalg.inv", "linalg.solve"), (0, 0)),
    **dict.fromkeys(("nn.functional.embedding", "nn.functional.one_hot"), (0, -1)),
    **dict.fromkeys(("gather", "index_select"), ("index", -1)),
    **dict.fromkeys(("scatter", "scatter_add"), (2, -1)),
    "nn.functional.binary_cross_entropy": (0, 2),
    "repeat_interleave": (1, -1),
}


def invalid_calls_like(op: str, function: Callable[..., Any], call: Arguments) -> list[Arguments]:
    """Those that the CPU rejects. There are none unless it accepts `call` itself."""
    if _raises(function, call):
        return []
    return [spoiled for spoiled in _spoiled(op, function, call) if _raises(function, spoiled)]


def _spoiled(op: str, function: Callable[..., Any], call: Arguments) -> Iterator[Arguments]:
    for name in filter(_SPOILED.__contains__, call.kwargs):
        yield _with_argument(call, name, _SPOILED[name])
    for at, parameter in enumerate(parameters_of(function, call)[: len(call.args)]):
        if parameter.name in _SPOILED:
            yield _with_argument(call, at, _SPOILED[parameter.name])
    tensors = [at for at, value in enumerate(call.args) if torch.is_tensor(value) and value.ndim]
    # The last no longer fits the others. With beta at 0, not every backend looks at the first.
    if len(tensors) > 1 and call.kwargs.get("beta") != 0:
        at = tensors[-1]
        larger = call.args[at].new_ones([size + 2 for size in call.args[at].shape])
        for unfitting in (larger, call.args[at].half()):
            mismatched = _with_argument(call, at, unfitting)
            # A kernel that does not check may crash, so first ask where there is no memory.
            if _raises(function, _on_meta(mismatched)) and not _raises(function, _on_meta(call)):
                yield mismatched
    if op in _INVALID_VALUES:
        place, value = _INVALID_VALUES[op]
        tensor = call.args[place] if isinstance(place, int) else call.kwargs[place]
        if torch.is_tensor(tensor):
            yield _with_argument(call, place, torch.full_like(tensor, value))


def _with_argument(call: Arguments, place: int | str, value: Any) -> Arguments:
    if isinstance(place, str):
        return Arguments(call.args, {**call.kwargs, place: value})
    return Arguments((*call.args[:place], value, *call.args[place + 1 :]), call.kwargs)


def _on_meta(call: Arguments) -> Arguments:
    def moved(value: Any) -> Any:
        return value.to("meta") if torch.is_tensor(value) else value

    return Arguments(tuple(map(moved, call.args)), {k: moved(v) for k, v in call.kwargs.items()})


def _raises(function: Callable[..., Any], call: Arguments) -> bool:
    args, kwargs = copy.deepcopy(call)
    try:
        function(*args, **kwargs)
    except (RuntimeError, ValueError, IndexError, AssertionError):
        return True
    return False
