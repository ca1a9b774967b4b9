"""Makes up valid scales, zero points and group offsets for a workload's low-precision calls."""

from collections.abc import Mapping
from typing import Any

import torch
from msgspec.structs import replace

from conformance.devices import torch_private
from conformance.errors import InvalidCall
from conformance.formats.workload import RecordedCall, Tensor
from conformance.oracles import quantized
from conformance.oracles.custom_ops import with_defaults
from conformance.oracles.quantized import factors, packing, products
from conformance.oracles.quantized.answers import Backend, require
from conformance.program import helpers
from conformance.program.data import Node, evaluate
from conformance.sources.recorded.description import dtype_of, op_of

_USUAL_SCALES = (0.01, 0.1)
_FIXED_RANGES: dict[str, tuple[float, float]] = {
    **dict.fromkeys(("fake_quant_enabled", "fake_quant_on", "observer_on"), (1, 1)),
    "running_min": (-2.0, -1.0),
    "running_max": (1.0, 2.0),
}
_EXACT_TERMS = 64  # In a sum. Even bfloat16 holds each partial sum of so many signs.
_WIDEST_SCALES = 2**8  # The padding of swizzled scales makes their recorded range far too wide.


def is_quantized(call: RecordedCall) -> bool:
    op = torch_private.overload_named(call.op)
    return op is not None and quantized.covers(op)


def is_a_product(call: RecordedCall) -> bool:
    return call.name in quantized.PRODUCTS


def with_valid_range(call: RecordedCall, name: str, tensor: Tensor) -> Tensor:
    given: dict[str, Any] = call.arguments
    if name in _FIXED_RANGES:
        return replace(tensor, range=_FIXED_RANGES[name], fill=None)
    if name.startswith("scale"):
        low, high = tensor.range if tensor.range and tensor.range[1] > 0 else _USUAL_SCALES
        return replace(tensor, range=(max(low, high / _WIDEST_SCALES), high), fill=None)
    if name == "zero_point":
        ends = sorted([given["quant_min"], given["quant_max"]])
        low, high = (min(max(end, ends[0]), ends[1]) for end in tensor.range or (0, 0))
        return replace(tensor, range=(low, high), fill=None)
    if call.name == f"{packing.PACKER}_for_cpu":
        return replace(tensor, range=(0, 15))
    if "int" in tensor.dtype:  # Any bits are valid weights, however they are packed.
        limits = torch.iinfo(dtype_of(tensor))
        return replace(tensor, range=(limits.min, limits.max), fill=None)
    if tensor.dtype.startswith("float8") and tensor.fill is not None:
        # Its largest values are no mask's fill: quantized data is scaled to reach them.
        largest = torch.finfo(dtype_of(tensor)).max
        return replace(tensor, range=(-largest, largest), fill=None)
    return tensor


def can_be_exact(call: RecordedCall) -> bool:
    """Tells whether it is a product whose bounds would be far tighter with exact values."""
    left = call.arguments.get("self")
    is_narrow = isinstance(left, Tensor) and ("float8" in left.dtype or "weight" in call.name)
    return is_a_product(call) and is_narrow


def exact_maker(
    call: RecordedCall, name: str, tensor: Tensor, count: int, seed: int
) -> Node | None:
    """Gives the call that draws values whose sums no accumulator rounds, or None if any will do."""
    dtype = dtype_of(tensor)
    if name.startswith("scale"):
        return Node(helpers.made_up, (count, dtype, 1, 1), {"seed": seed})
    if name == "mat2" and call.name in packing.PACKERS:
        return None
    terms = _EXACT_TERMS // (4 if call.name in packing.PACKERS else 1)  # Those codes reach 8.
    share = terms / max(tensor.shape[-1], terms) if name == "self" else 1
    return Node(helpers.made_up_signs, (count, dtype, share), {"seed": seed})


def offsets_maker(given: Mapping[str, Any], seed: int) -> Node:
    """Gives the call that draws `offs`. `given` holds the arguments, on the meta device."""
    left, right = given["self"], given["mat2"]
    require({left.ndim, right.ndim} <= {2, 3}, "each factor needs two or three dimensions")
    step = 1 if (left.ndim, right.ndim) == (2, 3) else 16
    if any(each.itemsize == 1 for each in torch_private.tensors_in(given.get("scale_a"))):
        step = factors.TILE_ROWS  # Then no group's scales are padded, so the recorded ones suffice.
    arguments = given["offs"].numel(), products.cut_size(left, right), step
    return Node(helpers.made_up_offsets, arguments, {"seed": seed})


def result_bytes(call: RecordedCall, on_meta: Mapping[str, Any]) -> int:
    """Raises `InvalidCall` if a product's arguments do not fit together.

    PyTorch's meta kernels cannot say, since they reject calls that its real kernels take.
    """
    given = with_defaults(op_of(call), on_meta)
    try:
        if given.get("offs") is not None:
            given["offs"] = evaluate(offsets_maker(given, seed=0), {}).view(given["offs"].shape)
        if call.name in packing.PACKERS:
            given["mat2"] = torch.empty(packing.shape_of_weights(given), device="meta")
    except (AttributeError, KeyError) as error:
        raise InvalidCall(f"an argument is missing: {error}") from None
    (answer,) = quantized.answers_of(op_of(call), given, Backend())
    return torch.Size(answer.shape).numel() * answer.dtype.itemsize


def recipes_of(call: RecordedCall, on_meta: Mapping[str, Any]) -> set[str]:
    return products.recipe_names(with_defaults(op_of(call), on_meta))
