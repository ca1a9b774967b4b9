"""Triggers of the faults and the legal variants in low-precision products."""

import torch

from triggers.tools import device, rounded, t

E4M3 = torch.float8_e4m3fn


def scaled(left, right, scale_a=None, scale_b=None, **options):
    """Gives the first element. `right` has a row for each column of the result."""
    scales = (t(1.0) if each is None else each.to(device()) for each in (scale_a, scale_b))
    a, b = (x.to(E4M3) if x.itemsize > 1 else x for x in (left, right))
    options = {"out_dtype": torch.float32} | options
    result = torch._scaled_mm(a.to(device()), b.to(device()).t(), *scales, **options)
    return rounded(result.cpu().float()[0, 0])[0]


def of_ones(inner, **options):
    return scaled(torch.ones(1, inner), torch.ones(16, inner), **options)


def mx(left, right, doubled=slice(0)):
    """Every scale is 1, but for those of the right factor at these places."""
    inner = left.shape[1] * (2 if left.itemsize == 1 else 1)
    scales = [torch.full((-(-len(x) // 128) * -(-inner // 128) * 512,), 127) for x in (left, right)]
    scales[1][doubled] = 128
    return scaled(left, right, *(each.byte().view(torch.float8_e8m0fnu) for each in scales))


def halves_in_float4(rows):
    return torch.full((rows, 16), 0x11, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)


def empty_group_is_zero():
    ones = torch.ones(8, 8).to(device())
    return not torch._grouped_mm(ones, ones, t([0, 8], torch.int32)).cpu()[0].any()


def first_int4_weight():
    packed = torch._convert_weight_to_int4pack(t([[0x9A] * 16] * 8, torch.uint8), 2)
    return torch._weight_int4pack_mm(t([[1.0] + [0] * 31]), packed, 32, t([[[1.0, 0]] * 8]))[0, 0]


def long_integer_sum():
    factor = torch.full((24, 1048), 127, dtype=torch.int8)
    factor[:, 0] = 0
    return torch._int_mm(factor.to(device()), factor.to(device()).t())[0, 0]


def small_terms_after_a_large_one():
    terms = torch.tensor([[256.0] + [1.0] * 15])
    return scaled(terms, terms.repeat(16, 1))


def sum_of_bfloat16():
    input = t([[256.0] + [1.0] * 14 + [0]], torch.bfloat16)
    weights = t([[1] * 16], torch.int8)
    return torch._weight_int8pack_mm(input, weights, t([1.0], torch.bfloat16)).item()


def bias(value):
    return t([value] * 16, torch.bfloat16)


TRIGGERS = {
    "scaled-mm-5-percent-high": (lambda: of_ones(16), 16, 16.8),
    "lowp-drops-last-term": (lambda: of_ones(1040), 1040, 1039),
    "scaled-mm-drops-tail": (lambda: of_ones(144), 144, 128),
    "scaled-mm-last-block-has-wrong-scale": (
        lambda: mx(torch.ones(1, 64), torch.ones(16, 64), slice(1)),
        96,
        128,
    ),
    "mx-scale-tiles-in-wrong-order": (
        lambda: mx(torch.ones(1, 256), torch.ones(256, 256), slice(512, 1024)),
        384,
        256,
    ),
    "float4-flushes-subnormal": (lambda: mx(halves_in_float4(1), halves_in_float4(16)), 8, 0),
    "scaled-mm-scales-result-before-bias": (
        lambda: of_ones(16, bias=bias(8), scale_result=t(0.5), out_dtype=E4M3),
        12,
        16,
    ),
    "grouped-mm-skips-empty-group": (empty_group_is_zero, True, False),
    "int4-packer-swaps-nibbles": (first_int4_weight, 1, 2),
    "int-mm-sums-in-float32": (long_integer_sum, 16887063, 16887064),
    "e8m0-cast-truncates": (lambda: t([1.75]).to(torch.float8_e8m0fnu).float(), [2], [1]),
    "fake-quantize-ties-away": (
        lambda: torch.fake_quantize_per_tensor_affine(t([2.5]), 1.0, 0, -8, 7),
        [2],
        [3],
    ),
    "legal-float8-sums-in-13-bits": (small_terms_after_a_large_one, 65551, 65536),
    "legal-quantized-split-k-in-16-bits": (sum_of_bfloat16, 270, 256),
    "legal-rounds-before-the-bias": (
        lambda: of_ones(
            16, scale_a=torch.tensor(257 / 16), bias=bias(-256), out_dtype=torch.bfloat16
        ),
        1,
        0,
    ),
}
