"""Reads int4 weights that a backend has packed in a layout of its own.

The layout is learnt from the backend's packer, which is given weights that spell out their own
positions. So a product is right if it agrees with the packer, whatever the layout is.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from conformance.devices.torch_private import python_overrides
from conformance.errors import Unjudgeable
from conformance.oracles.expected import Bounds
from conformance.oracles.quantized.answers import Answer, Elementwise, require
from conformance.torchapi.dtypes import Array, from_bytes, numbers, raw_bytes

PACKER = "_convert_weight_to_int4pack"
PACKERS = {"_weight_int4pack_mm": PACKER, "_weight_int4pack_mm_for_cpu": f"{PACKER}_for_cpu"}
_USUAL_TILES = 8


class PackerFailed(Unjudgeable):
    """The device cannot pack weights of this size."""


def packer_input(codes: torch.Tensor, packer: str, backend: str) -> torch.Tensor:
    """The CPU's packer takes an int32 for each code, and any other takes two codes in a byte."""
    if packer != PACKER:
        return codes.int()
    even, odd = codes[:, ::2], codes[:, 1::2]
    return odd << 4 | even if backend == "xpu" else even << 4 | odd


def codes_in(weights: torch.Tensor, packer: str, backend: str) -> torch.Tensor:
    """Undoes `packer_input`."""
    dtype = torch.uint8 if packer == PACKER else torch.int32
    require(weights.ndim == 2 and weights.dtype == dtype, f"the packer takes a matrix of {dtype}")
    if packer != PACKER:
        return weights.byte()
    pair = [weights >> 4, weights & 15]
    return torch.stack(pair[::-1] if backend == "xpu" else pair, dim=2).flatten(1)


def shape_of_weights(given: Mapping[str, Any]) -> tuple[int, int]:
    """Finds that of a product's weights, as they were before they were packed."""
    input, pairs = given["self"], given["qScaleAndZeros"]
    require(input.ndim == 2 and pairs.ndim == 3, "the input or the scales have the wrong rank")
    rows, inner = pairs.shape[1], input.shape[1]
    require(given["mat2"].nbytes * 2 == rows * inner, "the packed weights have another size")
    return rows, inner


def unpacked(given: Mapping[str, Any], packer: str, card: str, backend: str) -> torch.Tensor:
    """Gives the codes of a product's weights."""
    packed, shape = given["mat2"], shape_of_weights(given)
    tiles = packed.shape[3] * 2 if packed.ndim == 4 else _USUAL_TILES
    order, flips, like = _layout(packer, shape, tiles, card, backend)
    if (packed.dtype, packed.shape) != (like.dtype, like.shape):
        raise Unjudgeable("its weights were not packed by this device's packer")
    codes = np.empty(order.size, np.uint8)
    codes[order] = _nibbles(packed) ^ flips
    return torch.from_numpy(codes).reshape(shape)


def packed(given: Mapping[str, Any], packer: str, card: str, backend: str) -> list[Answer]:
    """A packer must put these weights where it puts any others of their shape."""
    codes = codes_in(given["self"], packer, backend)
    order, flips, like = _layout(packer, tuple(codes.shape), given["innerKTiles"], card, backend)
    nibbles = raw_bytes(codes)[order] ^ flips
    right = numbers(from_bytes(nibbles[::2] | nibbles[1::2] << 4, like.dtype, tuple(like.shape)))
    return [Elementwise(like.dtype, tuple(like.shape), lambda at: Bounds(right[at], right[at]))]


def _nibbles(tensor: torch.Tensor) -> Array:
    data = raw_bytes(tensor)
    return np.stack([data & 15, data >> 4], axis=1).ravel()


class _Layout(NamedTuple):
    order: Array  # Which weight each packed nibble holds.
    flips: Array  # Which of its bits are flipped, as the top one is to store it with a sign.
    like: torch.Tensor  # A meta tensor of the packed dtype and shape.


@lru_cache(maxsize=4)  # A model's layers have few shapes.
def _layout(packer: str, shape: tuple[int, int], tiles: int, card: str, backend: str) -> _Layout:
    count = shape[0] * shape[1]

    def pack(codes: Array) -> torch.Tensor:
        weights = packer_input(
            torch.from_numpy(codes.astype(np.uint8)).reshape(shape), packer, backend
        )
        try:
            with python_overrides(enabled=True):
                result: torch.Tensor = getattr(torch.ops.aten, packer)(
                    weights.to(card), tiles
                ).cpu()
        except RuntimeError:
            raise PackerFailed("its packer raises, so the layout cannot be learnt") from None
        if result.nbytes * 2 != count:
            raise Unjudgeable("its packer pads the weights, so the layout cannot be learnt")
        return result

    positions, order = np.arange(count, dtype=np.uint32), np.zeros(count, np.uint32)
    flips = _nibbles(zeros := pack(order))
    for shift in range(0, max(count - 1, 1).bit_length(), 4):
        order |= (_nibbles(pack(positions >> shift & 15)) ^ flips).astype(np.uint32) << shift
    is_held = np.zeros(count + 1, bool)
    is_held[np.minimum(order, count)] = True
    # A packer that recodes each weight would seem only to move them, but for other weights.
    others = np.random.default_rng(0).integers(16, size=count, dtype=np.uint8)
    if not (
        is_held[:count].all() and np.array_equal(_nibbles(pack(others)) ^ flips, others[order])
    ):
        raise Unjudgeable("its packer does more than move weights, so the layout cannot be learnt")
    return _Layout(order, flips, zeros.to("meta"))
