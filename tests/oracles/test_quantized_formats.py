"""Holds our reading of each low-precision format against libraries that we did not write."""

import sys
from types import ModuleType

import ml_dtypes
import numpy as np
import pytest
import torch
from gfloat import RoundMode, decode_float, formats, round_float

from conformance.api import FLOAT8_DTYPES, every_value
from conformance.devices.emulation import casts, quantized
from conformance.devices.faults.legal.quantized import sums_in_13_bits
from conformance.oracles.exact.cast import cast
from conformance.oracles.quantized import answers_of, factors, packing
from conformance.oracles.quantized.answers import Backend
from conformance.torchapi.dtypes import E8M0, FLOAT4, numbers

aten = torch.ops.aten
BYTES = torch.arange(256).byte()


def r(*shape):
    """Magnitudes differ from block to block, so that a misplaced scale shows."""
    generator = torch.Generator().manual_seed(sum(shape))
    sizes = 2 ** torch.randint(-3, 3, (*shape[:-1], shape[-1] // 16), generator=generator).float()
    return torch.randn(shape, generator=generator) * sizes.repeat_interleave(16, dim=-1)


@pytest.mark.parametrize("dtype", [*FLOAT8_DTYPES, E8M0])
def test_each_byte_decodes_as_torch_does(dtype):
    (ours,) = factors.decoded(every_value(dtype)[None])
    np.testing.assert_array_equal(ours, every_value(dtype).double().numpy())


@pytest.mark.parametrize(
    ("dtype", "form"),
    [
        (torch.float8_e4m3fn, formats.format_info_ocp_e4m3),
        (torch.float8_e5m2, formats.format_info_ocp_e5m2),
        (E8M0, formats.format_info_ocp_e8m0),
    ],
)
def test_each_byte_decodes_as_gfloat_does(dtype, form):
    (ours,) = factors.decoded(every_value(dtype)[None])
    np.testing.assert_array_equal(ours, [decode_float(form, code).fval for code in range(256)])


def test_float4_decodes_as_gfloat_and_ml_dtypes_do():
    codes = np.stack([BYTES.numpy() & 15, BYTES.numpy() >> 4], axis=1).ravel()
    by_gfloat = [decode_float(formats.format_info_ocp_e2m1, int(code)).fval for code in codes]
    by_ml_dtypes = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float64)
    for ours in (
        factors.decoded(BYTES.view(FLOAT4)[None])[0],
        quantized.unpack_float4(BYTES.numpy()),
    ):
        assert ours.tolist() == by_gfloat == by_ml_dtypes.tolist()


def test_a_cast_to_e8m0_rounds_as_gfloat_and_ml_dtypes_do():
    values = (
        np.outer(2.0 ** np.arange(-126, 127), [1, 1.25, 1.4999, 1.5, 1.75]).astype("f4").ravel()
    )
    bounds = cast(torch.from_numpy(values), E8M0).values
    form, mode = formats.format_info_ocp_e8m0, RoundMode.TiesToAway
    by_gfloat = [round_float(form, float(value), mode) for value in values]
    by_ml_dtypes = values.astype(ml_dtypes.float8_e8m0fnu).astype(np.float64).tolist()
    emulated = casts.convert(values, E8M0).astype(np.float64).tolist()
    assert bounds.low.tolist() == bounds.high.tolist() == by_gfloat == by_ml_dtypes == emulated


def misses(op, given, result):
    (answer,) = answers_of(op.default, given, Backend())
    return int(answer.whole().values.misses(numbers(result.to(answer.dtype))).sum())


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, FLOAT4])
def test_an_mx_product_is_that_of_torchaos_dequantized_factors(dtype):
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.utils import to_blocked

    a, b = (MXTensor.to_mx(r(rows, 288), dtype, 32) for rows in (130, 272))
    given = {"self": a.qdata.view(dtype), "mat2": b.qdata.view(dtype).t()}
    given |= {"scale_a": to_blocked(a.scale), "scale_b": to_blocked(b.scale)}
    given["out_dtype"] = torch.float32
    right = a.dequantize(torch.float32).double() @ b.dequantize(torch.float32).double().T
    assert misses(aten._scaled_mm, given, right) == 0
    unswizzled = {**given, "scale_b": given["scale_b"].view(torch.uint8).flip(0).view(E8M0)}
    assert misses(aten._scaled_mm, unswizzled, right) > right.numel() / 2
    emulated = quantized.unswizzle(numbers(given["scale_b"]), 272, 9)[:272, :9]
    assert emulated.ravel().tolist() == numbers(b.scale).tolist()


def test_an_nvfp4_product_is_that_of_torchaos_dequantized_factors():
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    given = {"bias": None, "out_dtype": torch.float32}
    dequantized = []
    for side, name, rows, overall in ("a", "self", 130, 0.013), ("b", "mat2", 48, 0.021):
        scale = torch.tensor(overall)
        x = NVFP4Tensor.to_nvfp4(r(rows, 160), per_tensor_scale=scale, is_swizzled_scales=True)
        given[name] = x.qdata.view(FLOAT4) if side == "a" else x.qdata.view(FLOAT4).t()
        given |= {f"scale_{side}": [x.scale, scale], f"recipe_{side}": [2, 0]}
        given[f"swizzle_{side}"] = [1, 0]
        dequantized.append(x.dequantize(torch.float32).double())
    right = dequantized[0] @ dequantized[1].T
    assert misses(aten._scaled_mm_v2, given, right) == 0
    assert misses(aten._scaled_mm_v2, given, right * 1.001) > right.numel() / 2


@pytest.mark.parametrize("cut", ["rows", "inner"])
def test_grouped_mx_scales_lie_as_torchao_puts_them(cut):
    from torchao.prototype.moe_training.kernels.mxfp8 import quant
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    def mx(*shape):
        x = MXTensor.to_mx(r(*shape), torch.float8_e4m3fn, 32)
        return x.qdata, x.scale, x.dequantize(torch.float32).double()

    offs = torch.tensor([160, 160, 192, 256], dtype=torch.int32)
    groups = [slice(0, 160), slice(160, 160), slice(160, 192), slice(192, 256)]
    if cut == "rows":
        (a, a_scale, left), (b, b_scale, right) = mx(256, 128), mx(4, 144, 128)
        scales = quant.torch_to_blocked_2d_M_groups(a_scale, offs)[0]
        scales = scales, quant.torch_to_blocked_per_group_3d(b_scale)
        result = torch.cat([left[group] @ right[at].T for at, group in enumerate(groups)])
    else:
        (a, a_scale, left), (b, b_scale, right) = mx(130, 256), mx(144, 256)
        scales = [quant.torch_to_blocked_2d_K_groups(s, offs // 32)[0] for s in (a_scale, b_scale)]
        result = torch.stack([left[:, group] @ right[:, group].T for group in groups])
    given = {"self": a, "mat2": b.mT, "scale_a": scales[0], "scale_b": scales[1], "offs": offs}
    assert misses(aten._scaled_grouped_mm, given, result) == 0


def test_int4_weights_mean_what_they_do_to_torchao():
    from torchao.quantization import utils

    weights, input = r(32, 128), r(3, 128)
    scales, zeros = utils.get_groupwise_affine_qparams(weights, 4, 32, torch.float32)
    # It packs two codes in a byte on any device but the CPU.
    codes = utils.groupwise_affine_quantize_tensor_from_qparams(weights, scales, zeros, 4, 32)
    right = utils.groupwise_affine_dequantize_tensor_from_qparams(codes, scales, zeros, 4, 32)
    pairs = utils.pack_tinygemm_scales_and_zeros(scales, zeros, torch.float32)
    given = {"self": input, "mat2": codes.byte(), "qGroupSize": 32, "qScaleAndZeros": pairs}
    assert misses(aten._weight_int4pack_mm, given, input @ right.T) == 0
    for backend in ("cuda", "xpu"):
        halves = packing.packer_input(codes.byte(), packing.PACKER, backend)
        assert packing.codes_in(halves, packing.PACKER, backend).equal(codes.byte())


@pytest.mark.parametrize("name", ["e4m3", "e5m2"])
def test_the_13_bit_accumulator_gives_the_bits_of_mmasims_hopper(name, monkeypatch):
    # That module compiles C++ as it is imported, and serves only float64.
    monkeypatch.setitem(sys.modules, "mmasim.arithmetic.fma", ModuleType("fma"))
    from mmasim.nv_ptx import WGMMA

    dtype = torch.float8_e4m3fn if name == "e4m3" else torch.float8_e5m2
    left, right = (r(64, 128) / 8).to(dtype), r(8, 128).to(dtype)
    instruction, theirs = WGMMA("Hopper", f"m64n8k32.f32.{name}.{name}"), torch.zeros(64, 8)
    for start in range(0, 128, 32):
        theirs = instruction(left[:, start : start + 32], right[:, start : start + 32].T, theirs)
    ours = sums_in_13_bits(left.float().numpy(), right.float().numpy(), (dtype, dtype))
    assert ours.tolist() == theirs.tolist()
    assert ours.tolist() != (left.float() @ right.float().T).tolist()
