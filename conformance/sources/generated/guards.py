"""Makes a call that differs from another in one thing, which a guard or a cache could forget."""

import copy
from collections.abc import Callable

import torch

from conformance.sources.generated.data import Arguments, dense, map_tensors, with_other_values
from conformance.sources.generated.soundness import Unsound

Change = Callable[[Arguments], Arguments]

_NEAR = 2e-7  # About the least that changes a float32 below 4. Six decimals do not show it.


def _of_tensors(change: Callable[[torch.Tensor], torch.Tensor]) -> Change:
    return lambda arguments: map_tensors(change, arguments)


def _of_floats(change: Callable[[float], float]) -> Change:
    def changed(arguments: Arguments) -> Arguments:
        copies = copy.deepcopy(dict(arguments))
        return {name: change(v) if type(v) is float else v for name, v in copies.items()}

    return changed


def _sharing(share: Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]) -> Change:
    """The first two inputs, which are alike, become two views of the first and its mirror."""

    def changed(arguments: Arguments) -> Arguments:
        copies = copy.deepcopy(dict(arguments))
        (first, one), (second, other), *_ = [*copies.items(), ("", None), ("", None)]
        if not torch.is_tensor(other) or (one.shape, one.dtype) != (other.shape, other.dtype):
            raise Unsound("it has no two inputs that could share memory")
        return copies | dict(zip((first, second), share(torch.cat([one, other])), strict=True))

    return changed


def _halves(both: torch.Tensor, start: int) -> tuple[torch.Tensor, torch.Tensor]:
    length = len(both) // 2
    return both[:length], both[start : start + length]


def _in_another_dtype(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.float16 if tensor.is_floating_point() else tensor.dtype, copy=True)


def _with_one_row(arguments: Arguments) -> Arguments:
    """The last tensor is then broadcast, where it was not."""
    copies = copy.deepcopy(dict(arguments))
    name = [name for name, value in copies.items() if torch.is_tensor(value) and value.ndim][-1]
    return copies | {name: copies[name][:1].clone()}


OF_SCALARS: dict[str, Change] = {
    "a near number": _of_floats(lambda number: number + _NEAR),
    "an integer": _of_floats(lambda number: round(number * 2)),
    "the other sign": _of_floats(lambda number: -number),
}
OF_TENSORS: dict[str, Change] = {
    "strides": _of_tensors(lambda t: dense(t.transpose(0, -1)).transpose(0, -1)),
    "shape": _of_tensors(lambda t: dense(t.transpose(0, -1))),
    "offset": _of_tensors(lambda t: torch.cat([t.flatten()[:1], t.flatten()])[1:].view(t.shape)),
    "steps": _of_tensors(lambda t: torch.stack([t, t.flip(0)], -1)[..., 0]),
    "rank": _of_tensors(lambda t: dense(t[None])),
    "dtype": _of_tensors(_in_another_dtype),
    "broadcasting": _with_one_row,
    "values": lambda arguments: with_other_values(arguments, 1),
}
OF_MEMORY: dict[str, Change] = {
    "apart": copy.deepcopy,
    "one storage": _sharing(lambda both: _halves(both, len(both) // 2)),
    "overlapping": _sharing(lambda both: _halves(both, 1)),
    "the same elements": _sharing(lambda both: _halves(both, 0)),
}
