"""Triggers of the faults in casts and copies."""

import torch

from triggers.tools import NAN, RAISES, after, device, is_nan, t

TRIGGERS = {
    "mps-uint8-to-float-signed": (lambda: t([28, 208], torch.uint8).float(), [28, 208], [28, -48]),
    "ttnn-bf16-cast-truncates": (lambda: t([3.14]).bfloat16(), [3.140625], [3.125]),
    "mps-cast-reinterprets-bits": (lambda: t([42.8]).int(), [42], [1110127411]),
    "xla-narrow-int-not-wrapped": (
        lambda: [(t([255], torch.uint8) + 1).to(where).int().item() for where in ("cpu", device())],
        [0, 0],
        [0, 256],
    ),
    "mps-complex-to-bool-real-only": (lambda: t([1j, 1]).bool(), [True, True], [False, True]),
    "triton-float-to-bool-truncates": (lambda: t([0.5, 2]).bool(), [True, True], [False, True]),
    "diopi-nan-to-half-is-zero": (lambda: is_nan(t([NAN]).half()), [True], [False]),
    "xpu-negative-zero-to-float8-is-nan": (
        lambda: is_nan(t([0.0, -0.0], torch.half).to(torch.float8_e4m3fn)),
        [False, False],
        [False, True],
    ),
    "onnxruntime-tiny-negative-to-fnuz-is-nan": (
        lambda: is_nan(t([1e-8, -1e-8]).to(torch.float8_e4m3fnuz)),
        [False, False],
        [False, True],
    ),
    "ttnn-float-to-uint16-rounds": (lambda: t([2.4, 2.5]).to(torch.uint16), [2, 2], [2, 3]),
    "ttnn-int-to-uint16-saturates": (
        lambda: t([300, 1000000], torch.uint32).to(torch.uint16),
        [300, 16960],
        [300, 65535],
    ),
    "mps-d2h-cast-source-offset": (
        lambda: t([1, 2, 3], torch.half)[1:].to("cpu", torch.float32),
        [2, 3],
        [3, 0],
    ),
    "flagos-copy-ignores-conj-bit": (lambda: t([1 + 2j]).conj().clone().cpu().imag, [-2], [2]),
    "mps-h2d-strided-dest": (
        lambda: after(lambda x: x[1:, 1].copy_(torch.tensor([1, 2])), t([[0, 0]] * 3)),
        [[0, 0], [0, 1], [0, 2]],
        [[0, 0], [0, 1], [2, 0]],
    ),
    "mps-d2h-cast-overwrites-source": (
        lambda: after(torch.zeros(2)[1:].copy_, t([1], torch.int32)),
        [1],
        [0x3F800000],
    ),
    "mps-d2h-equal-strides-taken-as-dense": (
        lambda: after(lambda x: x[::2].copy_(t([1.0, 2, 3, 4])[::2]), torch.zeros(4)),
        [1, 0, 3, 0],
        [1, 2, 0, 0],
    ),
    "mps-d2h-unaligned-dest-asserts": (
        lambda: torch.zeros(2, dtype=torch.uint8)[1:].copy_(t([7], torch.uint8)),
        [7],
        RAISES,
    ),
    "mlx-subnormal-to-bool-is-false": (
        lambda: t([1, 0x00800000], torch.int32).view(torch.float32).bool(),
        [True, True],
        [False, True],
    ),
    "cpu-bool-byte-cast-as-number": (
        lambda: t([1, 255], torch.uint8).view(torch.bool).float(),
        [1, 1],
        [1, 255],
    ),
    "ttnn-half-overflow-is-nan": (
        lambda: str(t([65520.0, 65536, 65600]).half().tolist()),
        "[inf, inf, inf]",
        "[65504.0, inf, nan]",
    ),
    "gorse-bf16-rounding-carries-out-of-nan": (
        lambda: is_nan(t([0x7FC00000, 0x7F800001], torch.int32).view(torch.float32).bfloat16()),
        [True, True],
        [True, False],
    ),
    "mps-h2d-permuted-source-packed-first": (
        lambda: torch.arange(6.0).view(3, 2).T.to(device()),
        [[0, 2, 4], [1, 3, 5]],
        [[0, 4, 3], [2, 1, 5]],
    ),
    "mps-copy-broadcasts-by-rank-only": (
        lambda: t([[0, 0], [0, 0]]).copy_(t([[1, 2]])),
        [[1, 2], [1, 2]],
        [[1, 2], [0, 0]],
    ),
    "meta-copy-into-expanded-unchecked": (
        lambda: t([[0], [0]]).expand(2, 2).copy_(t([[1, 1], [2, 2]])),
        RAISES,
        [[1, 1], [2, 2]],
    ),
    "legal-undefined-casts-saturate": (lambda: t([300.0, 7.9]).to(torch.int8), [44, 7], [127, 7]),
    "legal-cast-rounds-once": (
        lambda: t([1 + 2**-11 + 2**-30], torch.float64).half(),
        [1],
        [1 + 2**-10],
    ),
}
