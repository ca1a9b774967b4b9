"""Low-precision matrix products, which insist on the sizes and the layouts that CUDA does."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from conformance.devices.emulation import cards, casts, chips, memory
from conformance.devices.emulation.dtypes import NAMES, Array
from conformance.devices.torch_private import tensors_in

KERNELS = {
    **dict.fromkeys(("_scaled_mm", "_scaled_mm.out"), "scaled_mm"),
    **dict.fromkeys(("_scaled_mm_v2", "_scaled_mm_v2.out"), "scaled_mm_v2"),
    **dict.fromkeys(("_int_mm", "_int_mm.out"), "int_mm"),
    "_scaled_grouped_mm": "scaled_grouped_mm",
    "_scaled_grouped_mm_v2": "scaled_grouped_mm_v2",
    "_grouped_mm": "grouped_mm",
    "_weight_int8pack_mm": "int8_weights_mm",
    "_convert_weight_to_int4pack": "pack_int4",
    "_weight_int4pack_mm": "int4_weights_mm",
}
_TENSOR, _ROW, _NVFP4, _MX, _STRIP, _SQUARE = range(6)  # PyTorch's `ScalingType`.
_BLOCKS = {_NVFP4: 16, _MX: 32, _STRIP: 128, _SQUARE: 128}


class Scales(NamedTuple):
    """Holds the scales of one factor, as `_scaled_mm_v2` takes them."""

    tensors: Sequence[Tensor]
    kinds: Sequence[int]
    swizzles: Sequence[int] = ()


class Operand(NamedTuple):
    """Holds a factor whose inner dimension is last, and a scale for each block of each row."""

    codes: Array
    scales: Array
    block: int


def check(holds: object, message: str) -> None:
    if not holds:
        raise RuntimeError(message)


def card_of(op: str, *arguments: Any) -> int:
    tensors = tensors_in(arguments)
    chips.installed.require(op, *(tensor.dtype for tensor in tensors))
    return cards.common(op, *tensors)


def floats(tensor: Tensor) -> Array:
    """Reads a tensor as float32. Each byte of float4 gives two elements of the last dimension."""
    if NAMES[tensor.dtype] == "float4_e2m1fn_x2":
        return unpack_float4(memory.read(tensor).view(np.uint8))
    return memory.read(tensor).astype(np.float32)


def unpack_float4(pairs: Array) -> Array:
    codes = np.stack([pairs & 15, pairs >> 4], axis=-1)
    exponent, fraction = codes >> 1 & 3, (codes & 1) / 2
    sizes = np.where(exponent > 0, (1 + fraction) * 2.0**exponent / 2, fraction)
    values = np.where(codes & 8, -sizes, sizes).astype(np.float32)
    return values.reshape(*pairs.shape[:-1], pairs.shape[-1] * 2)


def unswizzle(flat: Array, rows: int, blocks: int) -> Array:
    """Gives the scales with their padding, from the start of these tiles."""
    down, across = -(-rows // 128), -(-blocks // 4)
    check(flat.size >= down * across * 512, "there are too few block scales")
    tiles = flat[: down * across * 512].reshape(down, across, 32, 4, 4)
    return tiles.transpose(0, 3, 2, 1, 4).reshape(down * 128, across * 4)


def accumulate(left: Array, right: Array, dtypes: tuple[torch.dtype, torch.dtype]) -> Array:
    """Multiplies each row of one matrix with each of the other. `dtypes` are the factors'."""
    sums: Array = left @ right.T
    return sums


def scaled_product(left: Operand, right: Operand, dtypes: tuple[torch.dtype, torch.dtype]) -> Array:
    total = np.zeros((len(left.codes), len(right.codes)), np.float32)
    for at, start in enumerate(range(0, left.codes.shape[1], left.block)):
        part = slice(start, start + left.block)
        sums = accumulate(left.codes[:, part], right.codes[:, part], dtypes)
        total += sums * left.scales[:, at, None] * right.scales[:, at]
    return total


def finish(sums: Array, bias: Tensor | None, scale: Tensor | None, dtype: torch.dtype) -> Array:
    if bias is not None:
        sums = sums + floats(bias).ravel()
    if scale is not None and dtype.itemsize == 1:
        sums = sums * floats(scale).item()
    return casts.convert(sums, dtype)


def operands(matrices: Sequence[Tensor], scales: Scales) -> Iterator[Operand]:
    """The scales of each group follow those of the one before."""
    kind, first = scales.kinds[0], floats(scales.tensors[0])
    rest = first.ravel()
    for group, matrix in enumerate(matrices):
        codes = floats(matrix)
        rows, block = len(codes), _BLOCKS.get(kind, max(codes.shape[1], 1))
        blocks = -(-codes.shape[1] // block) if kind in _BLOCKS else 1
        if kind == _TENSOR:
            found = np.broadcast_to(rest, (rows, 1))
        elif kind == _SQUARE:
            check(scales.tensors[0].stride(0) == 1, "the scales of squares must be inner-major")
            found = first.T.repeat(128, axis=0)
        elif any(scales.swizzles):
            found = unswizzle(rest, rows, blocks)
        else:
            is_row_major = kind == _STRIP and blocks > 1 and scales.tensors[0].stride(0) != 1
            check(not is_row_major, "1x128 scales must be outer-dim-major")
            check(rest.size >= rows * blocks, "there are too few scales")
            found = rest[: rows * blocks].reshape(rows, blocks)
        rest = rest[found.size :]
        overall = floats(scales.tensors[1]).ravel()[group] if scales.tensors[1:] else np.float32(1)
        yield Operand(codes, found[:rows, :blocks] * overall, block)


def check_scaled(left: Tensor, right: Tensor) -> None:
    for matrix in left, right:
        check(matrix.itemsize == 1 and matrix.is_floating_point(), "Expected Float8 or Float4_x2")
    check(left.shape[-1] == right.shape[-2], "mat1 and mat2 shapes cannot be multiplied")
    check(not any(size % 16 for size in right.shape[-2:]), "mat2 shape must be divisible by 16")
    is_laid_out = left.stride(-1) == 1 and right.stride(-2) == 1
    is_empty = not (left.numel() and right.numel())
    check(is_laid_out or is_empty, "mat1 must be row-major, and mat2 column-major")


@np.errstate(all="ignore")
def scaled(
    op: str,
    factors: tuple[Tensor, Tensor],
    scales: tuple[Scales, Scales],
    bias: Tensor | None,
    scale_result: Tensor | None,
    dtype: torch.dtype | None,
    out: Tensor | None,
) -> Tensor:
    left, right = factors
    card = card_of(op, factors, scales[0].tensors, scales[1].tensors, bias, scale_result, out)
    check(left.ndim == right.ndim == 2, "mat1 and mat2 must be matrices")
    check_scaled(left, right)
    dtype = dtype or (left if out is None else out).dtype
    check(bias is None or dtype != torch.float32, "Bias is not supported with a Float32 result")
    (first,), (second,) = operands([left], scales[0]), operands([right.mT], scales[1])
    sums = scaled_product(first, second, (left.dtype, right.dtype))
    return memory.deliver(finish(sums, bias, scale_result, dtype), card, out)


def scaled_mm(
    left: Tensor,
    right: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    is_single = scale_a.numel() == scale_b.numel() == 1
    scales = (
        _guessed(left, scale_a, is_single),
        _guessed(right.mT, scale_b.t() if scale_b.itemsize > 1 else scale_b, is_single),
    )
    return scaled("_scaled_mm", (left, right), scales, bias, scale_result, out_dtype, out)


def _guessed(matrix: Tensor, scale: Tensor, is_single: bool) -> Scales:
    if scale.itemsize == 1:
        return Scales([scale], [_NVFP4 if scale.dtype == torch.float8_e4m3fn else _MX], [1])
    if is_single:
        return Scales([scale], [_TENSOR])
    check(scale.ndim == 2, "Invalid scaling configuration")
    if len(scale) != len(matrix):
        return Scales([scale.mT], [_SQUARE])
    return Scales([scale], [_ROW if scale.shape[1] == 1 else _STRIP])


def scaled_mm_v2(left: Tensor, right: Tensor, *rest: Any, out: Tensor | None = None) -> Tensor:
    scales, (bias, dtype) = (Scales(*rest[:3]), Scales(*rest[3:6])), rest[6:8]
    return scaled("_scaled_mm_v2", (left, right), scales, bias, None, dtype, out)


def group_slices(offs: Tensor) -> list[slice]:
    check(offs.ndim == 1 and offs.dtype == torch.int32, "Offsets have to be a vector of int32")
    return [slice(*ends) for ends in pairwise([0, *memory.read(offs).tolist()])]


def groups_of(
    left: Tensor, right: Tensor, offs: Tensor | None, dtype: torch.dtype, card: int
) -> tuple[Tensor, list[Tensor], list[Tensor], list[Tensor]]:
    """Gives an unwritten result, and each group's part of it, of `left` and of `right.mT`."""
    check((offs is None) == (left.ndim == right.ndim == 3), "Offsets go with a 2d matrix")
    check(left.shape[-1] == right.shape[-2], "contraction dimension of mat_a and mat_b must match")
    for matrix in left, right:
        inner, outer = sorted(matrix.stride()[-2:])
        check(inner == 1 and outer * matrix.itemsize % 16 == 0, "strides should be 16 bytes")
    slices = [slice(None)] * len(left) if offs is None else group_slices(offs)
    check(all(len(m) == len(slices) for m in (left, right) if m.ndim == 3), "batches must match")
    batch = [len(slices)] if left.ndim == right.ndim else []
    result = memory.allocate([*batch, left.shape[-2], right.shape[-1]], dtype, card)
    out, left, right = map(memory.on_host, (result, left, right.mT))
    if offs is None:
        return result, list(out), list(left), list(right)
    if batch:
        return result, list(out), [left[:, s] for s in slices], [right[:, s] for s in slices]
    if left.ndim == 2:
        return result, [out[s] for s in slices], [left[s] for s in slices], list(right)
    return result, [out[:, s] for s in slices], list(left), [right[s] for s in slices]


def write_group(out: Tensor, sums: Array, inner: int) -> None:
    """`inner` counts the terms of each sum."""
    memory.write(out, finish(sums, None, None, out.dtype))


@np.errstate(all="ignore")
def grouped_mm(
    left: Tensor,
    right: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    card = card_of("_grouped_mm", left, right, offs)
    check(bias is None, "Bias not supported yet")
    check({right.dtype, out_dtype or left.dtype} == {left.dtype}, "the dtypes must match")
    result, *parts = groups_of(left, right, offs, left.dtype, card)
    for out, first, second in zip(*parts, strict=True):
        sums = accumulate(floats(first), floats(second), (left.dtype, right.dtype))
        write_group(out, sums, first.shape[1])
    return result


@np.errstate(all="ignore")
def scaled_grouped(
    op: str,
    factors: tuple[Tensor, Tensor],
    scales: tuple[Scales, Scales],
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    dtype: torch.dtype | None = None,
    *ignored: Any,
) -> Tensor:
    left, right = factors
    card = card_of(op, factors, scales[0].tensors, scales[1].tensors, offs)
    check_scaled(left, right)
    check(bias is None, "Bias not supported yet")
    check(dtype in (None, torch.bfloat16), "Only bf16 results are supported for grouped gemm")
    result, outs, lefts, rights = groups_of(left, right, offs, torch.bfloat16, card)
    pairs = zip(operands(lefts, scales[0]), operands(rights, scales[1]), strict=True)
    for out, (first, second) in zip(outs, pairs, strict=True):
        sums = scaled_product(first, second, (left.dtype, right.dtype))
        write_group(out, sums, first.codes.shape[1])
    return result


def scaled_grouped_mm(left: Tensor, right: Tensor, *rest: Any) -> Tensor:
    a, b = (Scales([s], [_MX], [1]) if s.itemsize == 1 else Scales([s], [_ROW]) for s in rest[:2])
    check(not tensors_in(rest[4:5]), "Scale result not supported yet")
    return scaled_grouped("_scaled_grouped_mm", (left, right), (a, b), *rest[2:4], *rest[5:])


def scaled_grouped_mm_v2(left: Tensor, right: Tensor, *rest: Any) -> Tensor:
    scales = Scales(*rest[:3]), Scales(*rest[3:6])
    return scaled_grouped("_scaled_grouped_mm_v2", (left, right), scales, *rest[6:])


def add_integers(left: Array, right: Array) -> Array:
    return (left.astype(np.float64) @ right.astype(np.float64)).astype(np.int64).astype(np.int32)


def int_mm(left: Tensor, right: Tensor, *, out: Tensor | None = None) -> Tensor:
    card = card_of("_int_mm", left, right, out)
    check(left.dtype == right.dtype == torch.int8, "Expected int8 matrices")
    check(left.ndim == right.ndim == 2 and left.shape[1] == len(right), "the shapes do not fit")
    check(len(left) > 16, f"self.size(0) needs to be greater than 16, but got {len(left)}")
    check(all(size and size % 8 == 0 for size in right.shape), "mat2 needs multiples of 8")
    check(out is None or out.shape == (len(left), right.shape[1]), "`out` has the wrong shape")
    return memory.deliver(add_integers(memory.read(left), memory.read(right)), card, out)


def dequantized_product(input: Tensor, weights: Array, card: int) -> Tensor:
    check(input.ndim == 2 and input.shape[1] == weights.shape[1], "the shapes do not fit")
    with np.errstate(all="ignore"):
        sums = accumulate(floats(input), weights, (input.dtype, input.dtype))
    return memory.store(finish(sums, None, None, input.dtype), card)


def int8_weights_mm(input: Tensor, weights: Tensor, scales: Tensor) -> Tensor:
    card = card_of("_weight_int8pack_mm", input, weights, scales)
    check(weights.dtype == torch.int8 and scales.shape == weights.shape[:1], "bad weights")
    return dequantized_product(input, floats(weights) * floats(scales)[:, None], card)


def split_bytes(pairs: Array) -> Array:
    """The packer's input has the earlier weight in the high half of each byte."""
    return np.stack([pairs >> 4, pairs & 15], axis=-1).reshape(len(pairs), -1)


def pack_int4(weights: Tensor, tiles: int) -> Tensor:
    """Its shape is CUDA's. Its order is not: each int32 holds one column of eight rows."""
    card = card_of("_convert_weight_to_int4pack", weights)
    check(weights.ndim == 2 and weights.dtype == torch.uint8, "Expected a matrix of uint8")
    rows, inner = len(weights), weights.shape[1] * 2
    check(tiles in (2, 4, 8) and inner % (16 * tiles) == 0 and rows % 8 == 0, "bad innerKTiles")
    codes = split_bytes(memory.read(weights)).reshape(rows // 8, 8, inner).astype(np.uint32)
    words = (codes << 4 * np.arange(8, dtype=np.uint32)[:, None]).sum(axis=1, dtype=np.uint32)
    return memory.store(words.view(np.int32).reshape(rows // 8, -1, 32, tiles // 2), card)


def int4_weights_mm(input: Tensor, packed: Tensor, group_size: int, pairs: Tensor) -> Tensor:
    card = card_of("_weight_int4pack_mm", input, packed, pairs)
    check(packed.ndim == 4 and packed.dtype == torch.int32, "Expected packed weights")
    check(group_size in (32, 64, 128, 256), "qGroupSize must be 32, 64, 128 or 256")
    words = memory.read(packed).reshape(len(packed), 1, -1)
    codes = (words >> 4 * np.arange(8)[:, None] & 15).reshape(len(packed) * 8, -1)
    check(pairs.shape == (codes.shape[1] / group_size, len(codes), 2), "the scales do not fit")
    scales, zeros = floats(pairs).transpose(2, 1, 0).repeat(group_size, axis=2)
    # As on CUDA, each weight is rounded to the input's dtype.
    weights = casts.convert((codes - 8).astype(np.float32) * scales + zeros, input.dtype)
    return dequantized_product(input, weights.astype(np.float32), card)
