"""Says what each low-precision product multiplies. Each function names its op's parameters.

They read only shapes and offsets, so they can also tell whether a call on meta tensors is valid.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from conformance.errors import InvalidCall, Unjudgeable
from conformance.oracles.quantized.answers import Answer, Backend, require
from conformance.oracles.quantized.factors import (
    Factor,
    elements_per_item,
    round_up,
    swizzled_places,
    swizzled_size,
)
from conformance.oracles.quantized.sums import FLOAT8_STEP, FLOAT32_STEP, Accumulator, Group, Sums
from conformance.torchapi.dtypes import E8M0, FLOAT4, FLOAT8_DTYPES, format_of

Tensor = torch.Tensor
# These are the values of PyTorch's `ScalingType`.
PER_TENSOR, PER_ROW, BLOCKS_OF_16, BLOCKS_OF_32, BLOCKS_OF_128, SQUARES_OF_128 = range(6)
BLOCK_SIZES = {BLOCKS_OF_16: 16, BLOCKS_OF_32: 32, BLOCKS_OF_128: 128, SQUARES_OF_128: 128}
_NAMES = "per-tensor", "per-row", "nvfp4", "mxfp8", "1x128", "128x128"
_FLOATS = torch.float16, torch.bfloat16, torch.float32


class Scaling(NamedTuple):
    """Says how one factor is scaled."""

    kind: int
    scales: Tensor
    is_swizzled: bool = False
    overall: Tensor | None = None


def _scalings(given: Mapping[str, Any]) -> tuple[Scaling, Scaling]:
    """A v2 op is told its recipe. An older one finds it from the dtypes and the shapes."""
    if "recipe_a" in given:
        return _as_told(given, "a"), _as_told(given, "b")
    left, right = given["scale_a"], given["scale_b"]
    if left.itemsize == 1:
        kind = BLOCKS_OF_32 if left.dtype == E8M0 else BLOCKS_OF_16
        return Scaling(kind, left, True), Scaling(kind, right, True)
    if "offs" in given:
        return Scaling(PER_ROW, left), Scaling(PER_ROW, right)
    if left.numel() == right.numel() == 1:
        return Scaling(PER_TENSOR, left), Scaling(PER_TENSOR, right)
    require(left.ndim == right.ndim == 2, "the scales fit no recipe")
    rows, columns = len(given["self"]), given["mat2"].shape[-1]
    if (left.shape, right.shape) == ((rows, 1), (1, columns)):
        return Scaling(PER_ROW, left), Scaling(PER_ROW, right)
    return (
        Scaling(BLOCKS_OF_128, left) if len(left) == rows else Scaling(SQUARES_OF_128, left.mT),
        Scaling(BLOCKS_OF_128, right.mT)
        if right.shape[1] == columns
        else Scaling(SQUARES_OF_128, right),
    )


def _as_told(given: Mapping[str, Any], side: str) -> Scaling:
    scales, kinds, swizzles = (given[f"{name}_{side}"] for name in ("scale", "recipe", "swizzle"))
    require(len(scales) == len(kinds) > 0, f"each of `scale_{side}` needs one recipe")
    is_known = kinds[0] in range(len(_NAMES)) and list(kinds[1:]) in ([], [PER_TENSOR])
    if not is_known or not {0, 1}.issuperset(swizzles):
        raise Unjudgeable("the harness does not know its scaling recipe")
    return Scaling(kinds[0], scales[0], bool(swizzles and swizzles[0]), *scales[1:])


def recipe_names(given: Mapping[str, Any]) -> set[str]:
    """Names the recipes of a call, as a declaration does. One with no scales has none."""
    if "scale_a" not in given:
        return set()
    names = set()
    for scaling in _scalings(given):
        is_mxfp4 = scaling.kind == BLOCKS_OF_32 and given["self"].dtype == FLOAT4
        names.add("mxfp4" if is_mxfp4 else _NAMES[scaling.kind])
        if scaling.kind in (BLOCKS_OF_16, BLOCKS_OF_32):
            names.add("swizzled" if scaling.is_swizzled else "unswizzled")
    return names


class _Scaler:
    """Hands out the scales of one factor, which lie one group after another."""

    def __init__(self, scaling: Scaling, group_count: int) -> None:
        self._scaling, self._group_count = scaling, group_count
        self._used = self._groups_done = 0
        narrow = {BLOCKS_OF_16: torch.float8_e4m3fn, BLOCKS_OF_32: E8M0}
        dtype = narrow.get(scaling.kind, torch.float32)
        require(scaling.scales.dtype == dtype, f"the scales of this recipe must be {dtype}")

    def scaled(self, codes: Tensor) -> Factor:
        kind, overall = self._scaling.kind, self._scaling.overall
        if overall is not None:
            require(overall.numel() == self._group_count, "each group needs one overall scale")
            overall = overall.reshape(-1)[self._groups_done]
        self._groups_done += 1
        block, inner = BLOCK_SIZES.get(kind, 0), codes.shape[1] * elements_per_item(codes.dtype)
        blocks = math.ceil(inner / block) if block else 1
        return Factor(codes, self._next_scales(len(codes), blocks), block, overall)

    def _next_scales(self, rows: int, blocks: int) -> Tensor:
        kind, scales, is_swizzled, _ = self._scaling
        if kind == PER_TENSOR:
            require(scales.numel() == 1, "a tensor has one scale")
            return scales.reshape(1, 1).expand(rows, 1)
        if kind == SQUARES_OF_128:
            fits = scales.ndim == 2 and len(scales) in (blocks, round_up(blocks, 4))
            require(fits and scales.shape[1] == math.ceil(rows / 128), "the scales do not fit")
            return scales[:blocks].mT.repeat_interleave(128, dim=0)[:rows]
        if kind != PER_ROW and not is_swizzled and scales.ndim == 2 and self._group_count == 1:
            require(scales.shape == (rows, blocks), "the scales do not fit")
        count = swizzled_size(rows, blocks) if is_swizzled else rows * blocks
        self._used += count
        require(self._used <= scales.numel(), "there are too few scales")
        own = scales.reshape(-1)[self._used - count : self._used]
        if not is_swizzled or own.is_meta:
            return own[: rows * blocks].reshape(rows, blocks)
        return own.view(torch.uint8)[swizzled_places(rows, blocks)].view(own.dtype)

    def confirm_all_used(self) -> None:
        is_in_order = self._scaling.kind not in (PER_TENSOR, SQUARES_OF_128)
        has_more = is_in_order and self._used < self._scaling.scales.numel()
        require(not has_more, "there are too many scales")


class _Cut(NamedTuple):
    """Holds the indices of one group: in the left factor, in the right one, and in the result."""

    left: Any
    right: Any
    result: Any


def _cuts(left: Tensor, right: Tensor, offs: Tensor | None) -> tuple[tuple[int, ...], list[_Cut]]:
    """Also gives the result's shape. `offs` cuts whichever factors have two dimensions."""
    require({left.ndim, right.ndim} <= {2, 3}, "each factor needs two or three dimensions")
    require(left.shape[-1] == right.shape[-2], "the inner sizes differ")
    rows, columns, every = left.shape[-2], right.shape[-1], slice(None)
    if left.ndim == right.ndim == 3:
        require(offs is None and len(left) == len(right), "the batches do not fit")
        return (len(left), rows, columns), [_Cut(at, at, at) for at in range(len(left))]
    if offs is None or offs.ndim != 1 or offs.dtype != torch.int32:
        raise InvalidCall("`offs` must be a vector of int32")
    ends = [0, *offs.tolist()]
    require(ends == sorted(ends) and ends[-1] <= cut_size(left, right), "`offs` is out of order")
    parts = list(enumerate(slice(*pair) for pair in pairwise(ends)))
    if left.ndim == right.ndim:
        return (len(parts), rows, columns), [_Cut((every, s), s, at) for at, s in parts]
    require(len(left if left.ndim == 3 else right) == len(parts), "the batches do not fit")
    if left.ndim == 2:
        return (rows, columns), [_Cut(s, at, s) for at, s in parts]
    return (rows, columns), [_Cut(at, (every, s), (every, s)) for at, s in parts]


def cut_size(left: Tensor, right: Tensor) -> int:
    """Gives the length of the dimension that `offs` cuts."""
    return right.shape[-1] if left.ndim == 3 else left.shape[0 if right.ndim == 3 else 1]


def _confirm_matrices(left: Tensor, right: Tensor) -> None:
    require(left.ndim == right.ndim == 2, "each factor must be a matrix")
    require(left.shape[1] == len(right), "the inner sizes differ")


def _scaled_groups(
    given: Mapping[str, Any], cuts: Sequence[_Cut], backend: Backend
) -> Iterator[Group]:
    left, right = given["self"], given["mat2"]
    is_narrow = {left.dtype, right.dtype} <= {*FLOAT8_DTYPES} or left.dtype == right.dtype == FLOAT4
    require(is_narrow, "the factors must both be float8, or both be float4")
    if list(given.get("contraction_dim") or ()) not in ([], [1, 0], [-1, -2], [1, -2], [-1, 0]):
        raise Unjudgeable("the harness knows only the usual `contraction_dim`")
    scalings = _scalings(given)
    if backend.name in ("rocm", "xpu") and scalings[0].is_swizzled:
        raise Unjudgeable("this backend has an order of its own for block scales")
    first, second = (_Scaler(scaling, len(cuts)) for scaling in scalings)
    for cut in cuts:
        yield Group(first.scaled(left[cut.left]), second.scaled(right[cut.right].mT), cut.result)
    if "offs" not in given:  # Groups may leave a part of a factor out.
        first.confirm_all_used()
        second.confirm_all_used()


def _for_narrow_floats(dtype: torch.dtype) -> Accumulator:
    return Accumulator(FLOAT32_STEP if dtype == FLOAT4 else FLOAT8_STEP)


def scaled(given: Mapping[str, Any], backend: Backend) -> list[Answer]:
    left, right, bias = given["self"], given["mat2"], given["bias"]
    _confirm_matrices(left, right)
    dtype = given["out_dtype"] or (left if given.get("out") is None else given["out"]).dtype
    require(dtype in (*_FLOATS, *FLOAT8_DTYPES), f"the result cannot be {dtype}")
    require(bias is None or bias.numel() == right.shape[1], "each column needs one bias")
    scale = given.get("scale_result") if dtype.itemsize == 1 else None
    require(scale is None or scale.numel() == 1, "the result has one scale")
    groups = list(_scaled_groups(given, [_Cut(..., ..., ...)], backend))
    shape, accumulator = (len(left), right.shape[1]), _for_narrow_floats(left.dtype)
    divides = backend.name in ("cpu", "xpu")
    return [Sums(dtype, shape, groups, accumulator, bias, scale, divides)]


def scaled_grouped(given: Mapping[str, Any], backend: Backend) -> list[Answer]:
    left, right = given["self"], given["mat2"]
    require(given["bias"] is None and given.get("scale_result") is None, "it takes no bias yet")
    if left.dtype == FLOAT4 and left.ndim == right.ndim == 2:
        raise Unjudgeable("PyTorch does not say whether `offs` counts float4's bytes or elements")
    shape, cuts = _cuts(left, right, given["offs"])
    groups = list(_scaled_groups(given, cuts, backend))
    dtype = given["out_dtype"] or torch.bfloat16
    return [Sums(dtype, shape, groups, _for_narrow_floats(left.dtype))]


def _for_floats(dtype: torch.dtype, backend: Backend, roundings: int = 0) -> Accumulator:
    """`roundings` counts those of a weight, as it is dequantized to `dtype`."""
    require(dtype in _FLOATS, f"a factor cannot be {dtype}")
    roundoff = format_of(dtype).roundoff
    if dtype.itemsize == 2:
        return Accumulator(FLOAT32_STEP, roundoff, roundings * roundoff)
    bits = backend.operand_bits.get("matmul")  # TF32 may cut both factors off.
    return Accumulator(FLOAT32_STEP, 0, roundings * roundoff + (2.0 ** (2 - bits) if bits else 0))


def grouped(given: Mapping[str, Any], backend: Backend) -> list[Answer]:
    left, right = given["self"], given["mat2"]
    require(given["bias"] is None, "it takes no bias yet")
    require(left.dtype == right.dtype, "the factors need one dtype")
    shape, cuts = _cuts(left, right, given["offs"])
    groups = [Group(Factor(left[c.left]), Factor(right[c.right].mT), c.result) for c in cuts]
    return [Sums(given["out_dtype"] or left.dtype, shape, groups, _for_floats(left.dtype, backend))]


def grouped_gradients(
    given: Mapping[str, Any], upstream: Tensor, backend: Backend
) -> dict[str, Answer]:
    left, right = given["self"], given["mat2"]
    _, cuts = _cuts(left, right, given["offs"])
    of_left = [Group(Factor(upstream[c.result]), Factor(right[c.right]), c.left) for c in cuts]
    of_right = [
        Group(Factor(left[c.left].mT), Factor(upstream[c.result].mT), c.right) for c in cuts
    ]
    accumulator = _for_floats(left.dtype, backend)
    return {
        "self": Sums(left.dtype, tuple(left.shape), of_left, accumulator),
        "mat2": Sums(right.dtype, tuple(right.shape), of_right, accumulator),
    }


def integers(given: Mapping[str, Any], backend: Backend) -> list[Answer]:
    left, right = given["self"], given["mat2"]
    _confirm_matrices(left, right)
    require(left.dtype in (torch.int8, torch.uint8) and right.dtype == torch.int8, "it needs int8")
    group = Group(Factor(left), Factor(right.mT))
    return [Sums(torch.int32, (len(left), right.shape[1]), [group], Accumulator(0))]


def _with_weights(input: Tensor, weights: Factor, backend: Backend) -> list[Answer]:
    _confirm_matrices(input, weights.codes.mT)
    accumulator = _for_floats(input.dtype, backend, roundings=2)
    group = Group(Factor(input), weights)
    return [Sums(input.dtype, (len(input), weights.rows), [group], accumulator)]


def int8_weights(given: Mapping[str, Any], backend: Backend) -> list[Answer]:
    codes, scales = given["mat2"], given["scales"]
    require(codes.dtype == torch.int8 and codes.ndim == 2, "the weights must be a matrix of int8")
    require(scales.shape == (len(codes),), "each row of weights needs one scale")
    return _with_weights(given["self"], Factor(codes, scales[:, None]), backend)


def int4_weights(given: Mapping[str, Any], backend: Backend) -> list[Answer]:
    """In place of the packed weights, `mat2` holds one code from 0 to 15 for each."""
    codes, size, pairs = given["mat2"], given["qGroupSize"], given["qScaleAndZeros"]
    require(size > 0 and codes.shape[1] % size == 0, "the groups do not fill a row")
    require(pairs.shape == (codes.shape[1] // size, len(codes), 2), "the scales do not fit")
    scales, zeros = pairs.permute(2, 1, 0)
    return _with_weights(given["self"], Factor(codes, scales, size, zeros=zeros, middle=8), backend)


def is_portable(name: str, given: Mapping[str, Any]) -> bool:
    """Tells whether a valid call also has the sizes and the layouts that CUDA insists on."""
    left, right = given["self"], given["mat2"]
    if name == "_int_mm":
        return len(left) > 16 and all(size and size % 8 == 0 for size in right.shape)
    if "scale_a" in given:
        is_laid_out = left.stride(-1) == 1 and right.stride(-2) == 1
        return is_laid_out and all(size % 16 == 0 for size in right.shape[-2:])
    if name == "_grouped_mm":
        return False  # The CPU makes the same checks as CUDA, and so it can be asked.
    return bool(left.is_contiguous() and left.shape[1] % 32 == 0)
