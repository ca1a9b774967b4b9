"""Lays a tensor out in a larger buffer, whose other elements are decoys and guards."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch

from conformance.program.data import Shape, TensorSpec, View
from conformance.torchapi.dtypes import COMPLEX_DTYPES, FLOAT_DTYPES, Array, from_bytes, raw_bytes

_GUARD = 32  # Elements after the last one: a whole vector of them, on the widest units.
_HIGHEST_RANK = 5  # That of a batch of volumes.
_SMALL = 2**12  # Elements. An `out` of this size is cheap to keep, and many calls share its shape.


def _strides(shape: Shape, order: Sequence[int], step: int = 1, padding: int = 0) -> Shape:
    """`order` lists the dimensions from outermost to innermost."""
    strides = [0] * len(shape)
    for dim in reversed(order):
        strides[dim] = step
        step = step * max(shape[dim], 1) + padding
    return tuple(strides)


def _viewed(shape: Shape, order: Sequence[int], kind: str, dim: int) -> Shape:
    """Gives the strides of a view of one dimension of a tensor that is dense in this order."""
    if kind == "innermost":
        return _strides(shape, [*(each for each in order if each != dim), dim])
    sizes = {"sliced": shape[dim] + 3, "stepped": shape[dim] * 2, "expanded": 1}
    strides = list(_strides((*shape[:dim], sizes[kind], *shape[dim + 1 :]), order))
    strides[dim] *= {"sliced": 1, "stepped": 2, "expanded": 0}[kind]
    return tuple(strides)


def _expanded(shape: Shape) -> Shape:
    dim = _first_long_dim(shape)
    strides = _strides((*shape[:dim], 1, *shape[dim + 1 :]), range(len(shape)))
    return (*strides[:dim], 0, *strides[dim + 1 :])


def _first_long_dim(shape: Shape) -> int:
    return next(dim for dim, size in enumerate(shape) if size > 1)


@dataclass(frozen=True)
class Trait:
    """Describes one way in which a layout departs from a fresh contiguous tensor."""

    aspect: str  # A layout has at most one trait of each aspect.
    phrase: str
    fits: Callable[[Shape, torch.dtype], bool] = lambda shape, dtype: True
    strides: Callable[[Shape], Shape] | None = None
    offset: int = 0
    kind: str = ""  # For a view of one dimension: what is done to it.
    dim: int | None = None


# The dense memory formats, each with its dimensions from outermost to innermost.
FORMATS: dict[str, Callable[[int], Sequence[int]]] = {
    "transposed": lambda rank: range(rank)[::-1],
    "channels_last": lambda rank: [0, *range(2, rank), 1],
}

TRAITS = {
    "strided": Trait(
        "strides",
        "is strided",
        lambda shape, _: len(shape) >= 1,
        lambda shape: _strides(shape, range(len(shape)), step=2),
    ),
    "transposed": Trait(
        "strides",
        "is transposed",
        lambda shape, _: len(shape) >= 2,
        lambda shape: _strides(shape, FORMATS["transposed"](len(shape))),
    ),
    "padded": Trait(
        "strides",
        "has gaps between its rows",
        lambda shape, _: len(shape) >= 2,
        lambda shape: _strides(shape, range(len(shape)), padding=3),
    ),
    "channels_last": Trait(
        "strides",
        "is channels-last",
        lambda shape, _: len(shape) >= 3,
        lambda shape: _strides(shape, FORMATS["channels_last"](len(shape))),
    ),
    "expanded": Trait(
        "strides", "is expanded", lambda shape, _: math.prod(shape) > 1, _expanded, kind="expanded"
    ),
    # 64 elements keep any alignment that a kernel may ask for, and 3 break each.
    "offset": Trait("offset", "has a storage offset", offset=64),
    "unaligned": Trait("offset", "has an unaligned storage offset", offset=3),
    "conj": Trait("lazy", "is lazily conjugated", lambda _, dtype: dtype in COMPLEX_DTYPES),
    # As `z.conj().imag` is. Not for complex tensors, whose zeros the CPU negates in two ways.
    "neg": Trait("lazy", "is lazily negated", lambda _, dtype: dtype in FLOAT_DTYPES),
}


def _view_trait(kind: str, dim: int, phrase: str) -> Trait:
    def fits(shape: Shape, dtype: torch.dtype) -> bool:
        if kind == "expanded":
            return dim < len(shape) and shape[dim] > 1 and 0 not in shape
        # To slice the first dimension, or to move the last inwards, changes no stride.
        return (kind != "sliced" or dim > 0) and dim < len(shape) - (kind == "innermost")

    return Trait("view", phrase.format(dim), fits, kind=kind, dim=dim)


# These go on top of a memory format. There are many, so only the pairwise planner offers them.
VIEWS = {
    f"{kind}_{dim}": _view_trait(kind, dim, phrase)
    for kind, phrase in {
        "sliced": "is a slice along dimension {}",
        "stepped": "takes every other element along dimension {}",
        "expanded": "is expanded along dimension {}",
        "innermost": "has dimension {} innermost in memory",
    }.items()
    for dim in range(_HIGHEST_RANK)
}
TRAITS |= VIEWS


class FarLayout(NamedTuple):
    """Names a choice of `FarAxis`, as in `input_offset_past_2^31_bytes`."""

    tensor: str
    by: str  # "offset" or "stride".
    unit: str  # "elements" or "bytes".

    def __str__(self) -> str:
        return f"{self.tensor}_{self.by}_past_2^31_{self.unit}"

    @classmethod
    def named(cls, text: str) -> "FarLayout":
        tensor, by, _, _, unit = text.rsplit("_", 4)
        return cls(tensor, by, unit)


def broadcastable(tensor: torch.Tensor, dim: int | None = None) -> torch.Tensor:
    """Finds the nearest values that an expanded tensor can hold: one slice, repeated."""
    dim = _first_long_dim(tuple(tensor.shape)) if dim is None else dim
    return tensor.narrow(dim, tensor.shape[dim] // 2, 1).expand(tensor.shape).contiguous()


@cache
def _decoy_pattern(dtype: torch.dtype) -> bytes:
    """The decoys are valid indices, so that a stray read gives a wrong value and no crash."""
    values = [1, 0, 1] if dtype == torch.bool else [101, 1, 77]
    return raw_bytes(torch.tensor(values).to(dtype)).tobytes()


def _decoy_elements(count: int, dtype: torch.dtype) -> Array:
    """Makes opaque elements, so that bits are moved as they are, whatever they mean."""
    pattern = bytearray(_decoy_pattern(dtype) * (count // 3 + 1))
    return np.frombuffer(pattern, f"V{dtype.itemsize}", count)


def decoys(count: int, dtype: torch.dtype) -> torch.Tensor:
    return from_bytes(_decoy_elements(count, dtype), dtype, (count,))


def destination(name: str, shape: Shape, dtype: torch.dtype, traits: frozenset[str]) -> TensorSpec:
    """Makes an `out`, which holds decoys before the call. Two of other names share no storage."""
    make = _destination if math.prod(shape) <= _SMALL else _destination.__wrapped__
    return make(name, shape, dtype, traits)


@lru_cache(maxsize=512)
def _destination(name: str, shape: Shape, dtype: torch.dtype, traits: frozenset[str]) -> TensorSpec:
    return lay_out(decoys(math.prod(shape), dtype).view(shape), traits)


def elements_in(buffer: Array, view: View) -> Array:
    steps = [stride * buffer.itemsize for stride in view.strides]
    return np.ndarray(view.sizes, buffer.dtype, buffer, view.offset * buffer.itemsize, steps)


def lay_out(tensor: torch.Tensor, traits: Collection[str]) -> TensorSpec:
    """Makes an input with these values and these traits."""
    if not traits:
        return TensorSpec.contiguous(tensor)
    shape, dtype = tuple(tensor.shape), tensor.dtype
    strides, offset = _strides(shape, range(len(shape))), 0
    for trait in (TRAITS[name] for name in traits):
        strides = trait.strides(shape) if trait.strides else strides
        offset += trait.offset
    for trait in (VIEWS[name] for name in traits if name in VIEWS):
        assert trait.dim is not None
        orders = (FORMATS[name](len(shape)) for name in traits if name in FORMATS)
        strides = _viewed(shape, next(orders, range(len(shape))), trait.kind, trait.dim)
    stored = tensor.conj() if "conj" in traits else tensor.neg() if "neg" in traits else tensor
    span = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True) if size)
    buffer = _decoy_elements(offset + span + 1 + _GUARD, dtype)
    view = View(shape, strides, offset)
    elements_in(buffer, view)[...] = raw_bytes(stored).view(buffer.dtype).reshape(shape)
    spec = TensorSpec(tensor, from_bytes(buffer, dtype, buffer.shape), view)
    if "conj" in traits:
        return spec._replace(lazy="conj")
    return spec._replace(lazy="_neg_view") if "neg" in traits else spec
