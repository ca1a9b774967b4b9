"""Makes each kind of low-precision call once. Its argument names the device."""

import sys

import torch
from torch.ao.quantization import FusedMovingAvgObsFakeQuantize

device = sys.argv[1]
torch.manual_seed(0)


def r(*shape, dtype=torch.float32):
    return (torch.randn(shape) * 4).to(dtype).to(device)


def mx_scales(*shape):
    return torch.randint(124, 129, shape).byte().view(torch.float8_e8m0fnu).to(device)


def float4(*shape):
    return torch.randint(256, shape).byte().view(torch.float4_e2m1fn_x2).to(device)


E4M3, BF16 = torch.float8_e4m3fn, torch.bfloat16
a, b, experts = r(160, 256, dtype=E4M3), r(48, 256, dtype=E4M3), r(3, 48, 256, dtype=E4M3)
offs = torch.tensor([32, 32, 160], dtype=torch.int32).to(device)
torch._scaled_mm(a, b.t(), r(160, 1).abs(), r(1, 48).abs(), r(48, dtype=BF16), out_dtype=BF16)
torch._scaled_mm(float4(8, 64), float4(16, 64).t(), mx_scales(512), mx_scales(512), out_dtype=BF16)
scales = [mx_scales(2048)], [3], [1], [mx_scales(1024)], [3], [1]
torch._scaled_mm_v2(a, b.t(), *scales, None, torch.float32)
torch._scaled_grouped_mm(a, experts.mT, r(160).abs(), r(3, 48).abs(), offs)
torch._scaled_grouped_mm(a, experts.mT, mx_scales(256, 8), mx_scales(3, 1024), offs)
weights = r(3, 64, 32, dtype=BF16).requires_grad_()
torch._grouped_mm(r(160, 64, dtype=BF16), weights, offs).backward(r(160, 32, dtype=BF16))
torch._int_mm(r(24, 64, dtype=torch.int8), r(16, 64, dtype=torch.int8).t())
x = r(3, 128, dtype=BF16)
torch._weight_int8pack_mm(x, r(32, 128, dtype=torch.int8), r(32, dtype=BF16))
packed = torch._convert_weight_to_int4pack(torch.randint(256, (32, 64)).byte().to(device), 4)
torch._weight_int4pack_mm(x, packed, 32, r(4, 32, 2, dtype=BF16))
zeros = torch.zeros(6, dtype=torch.int32).to(device)
torch.fake_quantize_per_channel_affine(r(6, 9), r(6).abs() + 0.1, zeros, 0, -8, 7)
FusedMovingAvgObsFakeQuantize().to(device)(r(6, 9))
