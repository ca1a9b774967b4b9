"""Triggers of the legal variants in other ops."""

import torch
from torch.nn import functional

from triggers.tools import gradient, t

BIG = 2.0**24  # Adding 1 to it changes nothing in float32.


def ulps_from_cpu(function):
    x = torch.tensor([0.0, 0.5, 0.75])
    found = function(t(x.tolist())).cpu()
    return (found.view(torch.int32) - function(x).view(torch.int32)).abs().tolist()


def differs_from_cpu(function, *shapes):
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator) for shape in shapes]
    return not function(*(t(x.tolist()) for x in inputs)).cpu().equal(function(*inputs))


def product_under(precision):
    torch.set_float32_matmul_precision(precision)
    try:
        return t([[1 + 2.0**-12]]).mm(t([[2.0**12]])).item()
    finally:
        torch.set_float32_matmul_precision("highest")


TRIGGERS = {
    "legal-tf32": (lambda: [*map(product_under, ("highest", "high"))], [4097, 4097], [4097, 4096]),
    "legal-transcendentals-ulp-off": (
        lambda: [ulps_from_cpu(function) for function in (torch.exp, torch.asin)],
        [[0, 0, 0], [0, 0, 0]],
        [[0, 1, 1], [0, 1, 1]],
    ),
    "legal-sums-in-another-order": (
        lambda: [
            t([1.0, 1, BIG]).sum().item() - BIG,
            t([1.0, BIG, 1]).cumsum(0)[-1].item() - BIG,
            t([0.0]).index_add(0, t([0, 0, 0]), t([1.0, 1, BIG])).item() - BIG,
        ],
        [2, 2, 2],
        [0, 0, 0],
    ),
    "legal-sums-one-by-one": (
        lambda: [
            t([BIG, *[1] * 63]).sum().item() > BIG,
            t([BIG, 1, 1]).cumsum(0)[-1].item() - BIG,
        ],
        [True, 2],
        [False, 0],
    ),
    "legal-split-k-in-16-bits": (
        # The first split gives 2049, which float16 rounds to 2048.
        lambda: t([[2048, 1, *[0] * 14, 1, *[0] * 15]], torch.half).mm(t([[1]] * 32, torch.half)),
        [[2050]],
        [[2048]],
    ),
    "legal-atomics-in-random-order": (
        lambda: len(
            {t([0.0]).index_add(0, t([0, 0, 0]), t([1.0, 1, BIG])).item() for _ in range(50)}
        ),
        1,
        2,
    ),
    "legal-matmuls-in-another-order": (
        lambda: [
            differs_from_cpu(torch.mm, (8, 64), (64, 8)),
            differs_from_cpu(functional.conv2d, (2, 4, 8, 8), (4, 4, 3, 3)),
            differs_from_cpu(
                lambda x, w: gradient(lambda w: functional.conv2d(x, w), w),
                (2, 4, 8, 8),
                (4, 4, 3, 3),
            ),
        ],
        [False] * 3,
        [True] * 3,
    ),
    "legal-fused-multiply-add": (
        # Whether the CPU fuses addcmul depends on the machine. It never fuses addcdiv.
        lambda: t([-(BIG + 8192)]).addcdiv(t([4097.0]), t([1.0]), value=4097),
        [0],
        [1],
    ),
    "legal-other-ties": (
        lambda: [
            t([1, 1, 0]).sort().indices.tolist(),
            t([1, 1, 0]).sort(stable=True).indices.tolist(),
            t([1, 1, 0]).mode().indices.item(),
        ],
        [[2, 0, 1], [2, 0, 1], 1],
        [[2, 1, 0], [2, 0, 1], 0],
    ),
    "legal-first-write-wins": (
        lambda: [
            t([0]).scatter(0, t([0, 0]), t([1, 2])).item(),
            t([0]).index_put((t([0, 0]),), t([1, 2])).item(),
        ],
        [2, 2],
        [1, 1],
    ),
}
