"""Other arguments for a generated program, made from those of its first call."""

import copy
import random
from collections.abc import Callable

import torch

from conformance.generated.data import Arguments

_SHORTEST = 2  # Compilers treat the lengths 0 and 1 as constants.
_NEAR = 2e-7  # About the least that changes a float32 below 4. Six decimals do not show it.


def with_other_values(arguments: Arguments, shift: int) -> Arguments:
    """The same elements in other places, so that indices stay valid. Strides stay too."""
    other = copy.deepcopy(dict(arguments))
    for tensor in filter(torch.is_tensor, other.values()):
        tensor.copy_(tensor.flatten().roll(shift).view(tensor.shape))
    return other


def with_other_scalars(arguments: Arguments, shift: int) -> Arguments:
    steps = {float: 0.375 * shift, int: shift}
    other = with_other_values(arguments, shift)
    return {name: v + steps[type(v)] if type(v) in steps else v for name, v in other.items()}


def lengths_in(arguments: Arguments) -> list[int]:
    """Those that could be shorter, the longest first."""
    tensors = filter(torch.is_tensor, arguments.values())
    return sorted({size for t in tensors for size in t.shape if size > _SHORTEST}, reverse=True)


def with_length(arguments: Arguments, old: int, new: int) -> Arguments:
    """Each axis of the old length is cut to the new one. The tensors become contiguous."""

    def cut(tensor: torch.Tensor) -> torch.Tensor:
        return _dense(tensor[tuple(slice(new if size == old else size) for size in tensor.shape)])

    return _map_tensors(cut, arguments)


def contiguous(arguments: Arguments) -> Arguments:
    return _map_tensors(_dense, arguments)


def nearly_alike(arguments: Arguments, generator: random.Random) -> list[Arguments]:
    """Each differs from the first call in one thing, which the key of a cache could leave out."""
    near = {n: v + _NEAR if type(v) is float else v for n, v in copy.deepcopy(arguments).items()}
    changes: list[Callable[[torch.Tensor], torch.Tensor]] = [
        lambda t: _dense(t.transpose(0, -1)).transpose(0, -1),  # Other strides.
        lambda t: _dense(t.transpose(0, -1)),  # As many elements, in another shape.
        lambda t: torch.cat([t.flatten()[:1], t.flatten()])[1:].view(t.shape),  # An offset.
    ]
    changed = _map_tensors(generator.choice(changes), arguments)
    return [near, changed, with_other_values(arguments, 1)]


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _map_tensors(change: Callable[[torch.Tensor], torch.Tensor], arguments: Arguments) -> Arguments:
    return {name: change(v) if torch.is_tensor(v) else v for name, v in arguments.items()}
