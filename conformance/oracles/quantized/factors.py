"""Decodes the factors of a quantized product: their elements, their scales and their swizzles."""

import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch

from conformance.inputs import every_value
from conformance.torchapi.dtypes import FLOAT4, FLOAT8_DTYPES, Array, format_of, numbers

Rows = slice | Array
TILE_ROWS, TILE_BLOCKS = 128, 4  # Swizzled scales are stored in tiles of this size.
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@cache
def _value_of_each_byte(dtype: torch.dtype) -> Array:
    if dtype != FLOAT4:
        return numbers(every_value(dtype))
    nibbles, byte = np.concatenate([_E2M1, -_E2M1]), np.arange(256)
    return np.stack([nibbles[byte % 16], nibbles[byte // 16]], axis=1)  # The low one comes first.


def decoded(matrix: torch.Tensor, rows: Rows = slice(None)) -> Array:
    """Gives some rows of a matrix in float64. Each byte of float4 becomes two elements."""
    index = rows if isinstance(rows, slice) else torch.from_numpy(rows)
    if matrix.itemsize > 1 or not matrix.is_floating_point():
        return matrix[index].double().numpy(force=True)
    codes = matrix.view(torch.uint8)[index].numpy(force=True)
    width = codes.shape[1] * elements_per_item(matrix.dtype)
    values: Array = _value_of_each_byte(matrix.dtype)[codes].reshape(len(codes), width)
    return values


def elements_per_item(dtype: torch.dtype) -> int:
    return 2 if dtype == FLOAT4 else 1


def round_up(size: int, step: int) -> int:
    return math.ceil(size / step) * step


def swizzled_size(rows: int, blocks: int) -> int:
    return round_up(rows, TILE_ROWS) * round_up(blocks, TILE_BLOCKS)


def swizzled_places(rows: int, blocks: int) -> torch.Tensor:
    """Says where `SWIZZLE_32_4_4` keeps the scale of each block of each row."""
    row, block = torch.arange(rows)[:, None], torch.arange(blocks)
    tile = row // TILE_ROWS * math.ceil(blocks / TILE_BLOCKS) + block // TILE_BLOCKS
    return tile * 512 + row % 32 * 16 + row % TILE_ROWS // 32 * 4 + block % TILE_BLOCKS


@dataclass(frozen=True)
class Factor:
    """Holds a factor with its inner dimension last, so the right one is transposed."""

    codes: torch.Tensor
    scales: torch.Tensor | None = None  # One for each block of each row.
    block: int = 0  # How many elements share a scale. With 0, a whole row does.
    overall: torch.Tensor | None = None  # NVFP4 has one more scale, for the whole matrix.
    zeros: torch.Tensor | None = None  # Shaped as the scales, and added after them.
    middle: int = 0  # The code that stands for zero.

    @property
    def rows(self) -> int:
        return len(self.codes)

    @property
    def inner(self) -> int:
        return self.codes.shape[1] * elements_per_item(self.codes.dtype)

    def transposed(self) -> "Factor":
        """It serves only a factor that has no scales."""
        return replace(self, codes=self.codes.mT)

    def values(self, rows: Rows) -> Array:
        values: Array = (decoded(self.codes, rows) - self.middle) * self._scale(rows)
        return values if self.zeros is None else values + self._spread(self.zeros, rows)

    def sizes(self, rows: Rows) -> Array:
        """Gives the magnitudes that rounding errors are relative to."""
        sizes: Array = np.abs(decoded(self.codes, rows) - self.middle)
        if self.codes.dtype in FLOAT8_DTYPES:  # An adder aligns a subnormal as the least normal.
            least = format_of(self.codes.dtype).smallest_normal
            sizes = np.where(sizes > 0, np.maximum(sizes, least), sizes)
        sizes *= np.abs(self._scale(rows))
        return sizes if self.zeros is None else sizes + np.abs(self._spread(self.zeros, rows))

    def _scale(self, rows: Rows) -> Array:
        overall = np.array(1.0 if self.overall is None else float(self.overall))
        return overall if self.scales is None else overall * self._spread(self.scales, rows)

    def _spread(self, per_block: torch.Tensor, rows: Rows) -> Array:
        values = decoded(per_block, rows)
        return values.repeat(self.block, axis=1)[:, : self.inner] if self.block else values
