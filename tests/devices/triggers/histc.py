"""Triggers of the faults in histc."""

import torch

from triggers.tools import INF, NAN, RAISES, t

TRIGGERS = {
    "cuda-histc-returns-int64": (lambda: t([1.0]).histc().dtype, "torch.float32", "torch.int64"),
    "histc-nan-counted-in-first-bin": (lambda: t([NAN, 2]).histc(2, 0, 2), [0, 1], [1, 1]),
    "cuda-histc-int8-bounds-narrowed": (
        lambda: t([1, 2], torch.int8).histc(2, 176, 8),
        RAISES,
        [0, 2],
    ),
    "mps-histc-many-bins-abort": (lambda: t([1.0]).histc(8192).sum(), 1, "SIGABRT"),
    "cuda-histc-float-counter-saturates": (
        lambda: t([1.0]).expand(2**24 + 2).histc(1),
        [2**24 + 2],
        [2**24],
    ),
    "mps-histc-range-has-slack": (
        lambda: t([-1e-7, 1.0000001, 1.1]).histc(2, 0, 1),
        [0, 0],
        [1, 1],
    ),
    "cuda-histc-empty-input-asserts": (lambda: t([]).histc(2, 0, 3), [0, 0], RAISES),
    "cpu-histc-infinite-data-crashes": (lambda: t([INF]).histc(), RAISES, "SIGSEGV"),
    "cpu-histc-wide-range-crashes": (
        lambda: t([[2.7771e38, -1.7855e38]]).histc(2),
        [1, 1],
        "SIGSEGV",
    ),
    "flaggems-histc-equal-bounds-count-nothing": (
        lambda: [t([-1.0, 2]).histc(10, end, end).sum().item() for end in (0, 0.5)],
        [2, 2],
        [2, 0],
    ),
    "cub-histc-integer-bin-width-truncated": (
        lambda: t([2, 6, 7, 2, 3, 0, 2, 2, 6, 999], torch.int32).histc(7, 0, 12),
        [1, 5, 0, 2, 1, 0, 0],
        [1, 0, 4, 1, 0, 0, 2],
    ),
    "cub-histc-negative-int8-dropped": (
        lambda: t([-60, -1, 10, 63], torch.int8).histc(4, -60, 64),
        [1, 1, 1, 1],
        [0, 0, 1, 1],
    ),
    "cub-histc-narrow-span-wraps": (
        lambda: t([-30000, 30000], torch.int16).histc(100, -32768, 32767).nonzero(),
        [[4], [95]],
        [[0]],
    ),
    "cub-histc-bin-index-held-in-half": (
        lambda: t([0.25, 0.75], torch.half).histc(2735, 0, 1).nonzero(),
        [[683], [2051]],
        [[683], [2052]],
    ),
    "legal-histc-other-formula": (
        lambda: t([0.5, 0.7]).histc(10, 0, 1).nonzero(),
        [[5], [6]],
        [[5], [7]],
    ),
}
