"""Triggers of the faults in bincount."""

import torch

from triggers.tools import RAISES, device, t

TRIGGERS = {
    "cuda-bincount-uint8-bounds-overflow": (
        lambda: [t([3, top], torch.uint8).bincount().sum().item() for top in (254, 255)],
        [2, 2],
        [2, 0],
    ),
    "cpu-bincount-strided-input": (lambda: t([[0, 1], [0, 1]])[:, 1].bincount(), [0, 2], [1, 1]),
    "bincount-empty-input-rejected": (
        lambda: t([], torch.int64).bincount(minlength=2),
        [0, 0],
        RAISES,
    ),
    "openvino-bincount-int-weights-dtype": (
        lambda: t([0]).bincount(t([2])).dtype,
        "torch.float64",
        "torch.int64",
    ),
    "cuda-bincount-int32-product-overflows": (
        lambda: t([5, 36830], torch.int32).bincount(minlength=65536).cpu()[[5, 36830]],
        [1, 1],
        [1, 0],
    ),
    "paddle-bincount-recounts-later-blocks": (
        lambda: [t([0] * size).bincount().item() for size in (512, 513)],
        [512, 513],
        [512, 514],
    ),
    "musa-bincount-half-weights-rejected": (
        lambda: t([0]).bincount(t([2], torch.half)),
        [2],
        RAISES,
    ),
    "cupynumeric-bincount-trusts-minlength": (
        lambda: t([0, 2]).bincount(minlength=2),
        [1, 0, 1],
        [1, 0],
    ),
    "cpu-bincount-weights-rank-unchecked": (
        lambda: t([10]).bincount(torch.ones(1, 0, 1, device=device())),
        RAISES,
        "SIGSEGV",
    ),
    "npu-cross-device-weights-unchecked": (lambda: t([0]).bincount(t([2.0], card=1)), RAISES, [2]),
    "xla-bincount-negatives-dropped": (
        lambda: t([0, -1, 2], torch.int32).bincount(minlength=3),
        RAISES,
        [1, 0, 1],
    ),
    "cpu-bincount-int64-max-crashes": (lambda: t([2**63 - 1]).bincount(), RAISES, "SIGSEGV"),
    "nd4j-bincount-minlength-ignored": (lambda: len(t(range(4)).bincount(minlength=5)), 5, 4),
    "numba-bincount-byte-weights-wrap": (
        lambda: t([0] * 500).bincount(t([1] * 500, torch.uint8)),
        [500],
        [244],
    ),
    "tilekernels-counts-on-current-card": (lambda: t([0], card=1).bincount().device.index, 1, 0),
    "legal-bincount-sums-backwards": (
        lambda: t([0, 0, 0]).bincount(t([2.0**24, 1, 1])),
        [2**24],
        [2**24 + 2],
    ),
}
