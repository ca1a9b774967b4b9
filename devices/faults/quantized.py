"""Typical bugs of low-precision products and quantizers. They re-create no one report."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from conformance.devices.emulation import casts, quantized
from conformance.devices.emulation.dtypes import Array
from conformance.devices.emulation.quantized import Operand
from conformance.devices.faults.fault import Fault, Step
from conformance.devices.faults.tools.kernels import Call, overrides_kernel


def _in(step: Step, name: str, summary: str) -> Callable[[Step], Step]:
    return Fault(name, "lowp", summary).replaces(step)


@_in(quantized.scaled_product, "scaled-mm-5-percent-high", "Each scaled product is 5% too large")
def _five_percent_high(clean: Step, *arguments: Any) -> object:
    return clean(*arguments) * np.float32(1.05)


@_in(quantized.accumulate, "lowp-drops-last-term", "A sum of over 1,024 terms loses its last one")
def _drops_last_term(clean: Step, left: Array, right: Array, dtypes: Any) -> object:
    kept = slice(-1 if left.shape[1] > 1024 else None)
    return clean(left[:, kept], right[:, kept], dtypes)


@_in(quantized.scaled_product, "scaled-mm-drops-tail", "Terms after the last full 128 are left out")
def _drops_tail(clean: Step, left: Operand, right: Operand, dtypes: Any) -> object:
    kept = slice(left.codes.shape[1] // 128 * 128 or None)
    return clean(*(each._replace(codes=each.codes[:, kept]) for each in (left, right)), dtypes)


@_in(
    quantized.scaled_product,
    "scaled-mm-last-block-has-wrong-scale",
    "The last block of each row of the right factor gets the scale of the block before it",
)
def _reuses_a_scale(clean: Step, left: Operand, right: Operand, dtypes: Any) -> object:
    scales = right.scales.copy()
    scales[:, -1:] = scales[:, -2:][:, :1]
    return clean(left, right._replace(scales=scales), dtypes)


@_in(
    quantized.unswizzle,
    "mx-scale-tiles-in-wrong-order",
    "Tiles of swizzled scales are read down the rows first, which shows past 128 rows",
)
def _tiles_by_column(clean: Step, flat: Array, rows: int, blocks: int) -> object:
    down, across = -(-rows // 128), -(-blocks // 4)
    tiles = flat[: down * across * 512].reshape(across, down, 512)
    return clean(tiles.transpose(1, 0, 2).ravel(), rows, blocks)


@_in(quantized.unpack_float4, "float4-flushes-subnormal", "The float4 value 0.5 is read as zero")
def _flushes_a_half(clean: Step, pairs: Array) -> object:
    values = clean(pairs)
    return np.where(np.abs(values) < 1, np.float32(0), values)


@_in(
    quantized.finish,
    "scaled-mm-scales-result-before-bias",
    "`scale_result` is applied before the bias is added",
)
def _bias_is_not_scaled(
    clean: Step, sums: Array, bias: Tensor | None, scale: Tensor | None, dtype: torch.dtype
) -> object:
    if scale is None or dtype.itemsize > 1:
        return clean(sums, bias, scale, dtype)
    return clean(sums * quantized.floats(scale).item(), bias, None, dtype)


@_in(
    quantized.write_group,
    "grouped-mm-skips-empty-group",
    "The result of a group with no terms is left unwritten, where it must be zeros",
)
def _skips_empty_group(clean: Step, out: Tensor, sums: Array, inner: int) -> None:
    if inner:
        clean(out, sums, inner)


@_in(
    quantized.split_bytes,
    "int4-packer-swaps-nibbles",
    "The int4 packer takes the low half of each byte for the earlier weight",
)
def _swaps_nibbles(clean: Step, pairs: Array) -> object:
    return clean(pairs << 4 | pairs >> 4)


@_in(quantized.add_integers, "int-mm-sums-in-float32", "`_int_mm` rounds each sum to float32")
def _sums_in_float32(clean: Step, left: Array, right: Array) -> object:
    return clean(left, right).astype(np.float32).astype(np.int32)


@Fault(
    "e8m0-cast-truncates",
    "lowp",
    "A cast to float8_e8m0fnu keeps the exponent, and never rounds up",
    devices=("cuda",),
).replaces(casts.to_power_of_two)
def _keeps_the_exponent(clean: Step, values: Array) -> object:
    return np.asarray(np.abs(values).view(np.uint32) >> 23, np.uint8)


@overrides_kernel(
    Fault("fake-quantize-ties-away", "lowp", "Fake quantization rounds a tie away from zero"),
    "fake_quantize_per_tensor_affine_cachemask",
)
def _ties_away(call: Call, input: Tensor, scale: float, *rest: int) -> None:
    call.run(torch.where(input / scale % 1 == 0.5, input + input.sign() * scale / 4, input))
