"""Triggers of the blind bugs in other ops."""

import torch
from torch.nn import functional

from triggers.tools import INF, RAISES, device, gradient, is_nan, ramp, rounded, t


def long_bmm(inner):
    left = torch.ones(1, 16, inner, device=device())
    return left.bmm(left.mT.contiguous())[0, 0, 0].item() - inner


def first_query_sees(dtype):
    zeros, values = (ramp(1, 1, 8, 1) * 0).to(dtype), ramp(1, 1, 8, 1).to(dtype)
    attended = functional.scaled_dot_product_attention(zeros, zeros, values, is_causal=True)
    return attended[0, 0, 0].item()


TRIGGERS = {
    "mps-unary-out-strides-ignored": (
        lambda: torch.neg(ramp(2, 2), out=ramp(2, 2).T),
        [[0, -1], [-2, -3]],
        [[0, -2], [-1, -3]],
    ),
    "mps-gelu-tanh-overflows": (
        lambda: is_nan(functional.gelu(t([10, 10.5], torch.bfloat16), approximate="tanh")),
        [False, False],
        [False, True],
    ),
    "cuda-prod-large-is-zero": (
        lambda: [t([1] * size, torch.uint8).prod().item() for size in (24, 240000)],
        [1, 1],
        [1, 0],
    ),
    "cuda-logcumsumexp-adjacent-minus-inf": (
        lambda: is_nan(t([[2, -INF, -INF, 1]]).logcumsumexp(-1)),
        [[False] * 4],
        [[False, False, True, False]],
    ),
    "mps-topk-stops-at-16": (lambda: t(range(30)).topk(17).values[-2:], [14, 13], [14, 0]),
    "cuda-median-ignores-strides": (lambda: ramp(3, 3).diagonal().median(-1).values, 4, 1),
    "flaggems-scatter-add-expanded-index": (
        lambda: (ramp(2, 2) * 0).scatter_add_(0, t([[0], [1]]).expand(2, 2), ramp(2, 2)),
        [[0, 1], [2, 3]],
        [[2, 3], [0, 1]],
    ),
    "flaggems-index-skipped-dim-rejected": (
        lambda: ramp(2, 2, 2)[t([1]), :, t([0])],
        [[4, 6]],
        RAISES,
    ),
    "cuda-triangle-of-column-swapped": (
        lambda: t([[1]] * 4).triu(2).flatten(),
        [0, 0, 0, 0],
        [0, 0, 1, 1],
    ),
    "mps-linspace-integer-ends-kept-fractional": (
        lambda: torch.linspace(4.3, -3, 50, dtype=torch.int8, device=device())[:4],
        [4, 3, 3, 3],
        [4, 4, 4, 3],
    ),
    "mps-randperm-two-ascending-runs": (
        lambda: (torch.randperm(100, device=device()).diff() < 0).sum() <= 1,
        False,
        True,
    ),
    "mps-bmm-long-k-overreads": (
        lambda: [long_bmm(inner) for inner in (32766, 32767, 32768)],
        [0, 0, 0],
        [0, 1, 0],
    ),
    "mps-adaptive-max-pool-fixed-window": (
        lambda: functional.adaptive_max_pool2d(ramp(1, 1, 5, 5), 3)[0, 0, 0],
        [6, 8, 9],
        [12, 13, 14],
    ),
    "cuda-log-softmax-large-offset": (
        lambda: rounded(t([-1e7] * 3).log_softmax(0)[0]),
        [-1.1],
        [-1],
    ),
    "flaggems-group-norm-padding-unmasked": (
        lambda: rounded(functional.group_norm(ramp(1, 6, 1), 2)[0, ::3]),
        [-1.22, -1.22],
        [-1.41, -1.22],
    ),
    "mps-causal-attention-leaks-in-fours": (
        lambda: [first_query_sees(dtype) for dtype in (torch.float32, torch.bfloat16)],
        [0, 0],
        [0, 1.5],
    ),
    "mps-nll-loss-target-unchecked": (
        lambda: functional.nll_loss(ramp(2, 2), t([1, 5]), reduction="none"),
        RAISES,
        [-1, 0],
    ),
    "flaggems-mse-backward-scalar-not-broadcast": (
        lambda: gradient(lambda x: functional.mse_loss(x, t([0.0, 0])), t([1.0, 2])),
        [1, 2],
        [1, 0],
    ),
}
