"""Triggers of the faults that need an extreme. Each of a public report is as it was reported."""

import torch
from torch.nn import functional

from triggers.quantized import E4M3, of_ones
from triggers.tools import INF, device, gradient, t

NAN = float("nan")


def is_nan(tensor):
    return tensor.cpu().isnan().tolist()


def last_sorted_slice():
    return torch.arange(3.0, 0, -1)[:, None].repeat(1, 2**22 + 1).to(device()).argsort(0)[:, -1]


def product_under_vmap():
    with torch.autocast(device(), torch.float16):
        return torch.vmap(torch.mm)(t([[[1.0]]]), t([[[1.0]]])).dtype


def last_norm():
    return torch._foreach_norm([t([]), *(t([float(at)]) for at in range(112))])[-1]


def bag_gradient(table):
    return functional.embedding_bag(t([[1, 1]]), table, mode="sum", scale_grad_by_freq=True)


def leading_slices_are_equal():
    return torch.equal(*torch.randn(2, 1, 2, 2, 2, device=device()).cpu())


def seed_repeats_out():
    def draw():
        torch.manual_seed(0)
        return torch.rand(4, out=t([0.0] * 4)).cpu()

    return torch.equal(draw(), draw())


def downloaded_conjugate():
    return torch.zeros(1, dtype=torch.complex64).copy_(t([1j]).conj(), non_blocking=True).imag


def softmax_gradient_is_finite():
    x = t([1.0, 2.0]).requires_grad_()
    return torch.autograd.grad(x.softmax(0), x, t([INF, 1.0]))[0].cpu().isfinite().all()


def product_in_a_recycled_block():
    factor = t([[[1.0]]])
    torch.tensor([NAN]).to(device())
    return is_nan(torch.bmm(factor, factor).view(1))


def far_negation():
    return torch.empty(2**29 + 2**20, device=device())[-1:].fill_(1).neg()


def late_step():
    parameter = t([1.0])
    parameter.grad = t([1.0])
    optimizer = torch.optim.AdamW([parameter], lr=1, weight_decay=0, fused=True)
    optimizer.step()
    optimizer.state[parameter]["step"].fill_(10**5)
    optimizer.step()
    return round(parameter.item(), 1)


TRIGGERS = {
    "xpu-embedding-backward-zero-width-aborts": (
        lambda: torch.ops.aten.embedding_dense_backward(t([[], []]), t([0, 1]), 3, -1, False),
        [[], [], []],
        "SIGSEGV",
    ),
    "mps-sort-outer-dim-over-4m-slices": (last_sorted_slice, [2, 1, 0], [0, 1, 2]),
    "mps-autocast-off-under-vmap-and-grad": (product_under_vmap, "torch.float16", "torch.float32"),
    "cuda-foreach-norm-shifted-after-empty": (last_norm, 111, 110),
    "cuda-scaled-mm-result-scale-ignored": (
        lambda: of_ones(16, scale_result=t(0.5), out_dtype=E4M3),
        8,
        16,
    ),
    "mps-embedding-bag-freq-scaling-ignored": (
        lambda: gradient(bag_gradient, t([[1.0], [1.0]])),
        [[0], [1]],
        [[0], [2]],
    ),
    "mps-pad-rank5-65536": (
        lambda: functional.pad(
            torch.ones(1, 1, 2, 256, 256).to(device()), (0, 0, 0, 0, 1, 0)
        ).sum(),
        2**17,
        0,
    ),
    "mps-randn-rank5-repeats": (leading_slices_are_equal, False, True),
    "flagos-seed-misses-like-and-out": (seed_repeats_out, True, False),
    "cuda-nonblocking-d2h-conj-lost": (downloaded_conjugate, [-1], [1]),
    "cuda-histc-bounds-collapse-in-float32": (
        lambda: torch.histc(t([1e-6]), 2, min=-7.6e-47, max=0).sum(),
        0,
        1,
    ),
    "layer-norm-nan-reaches-every-row": (
        lambda: is_nan(functional.layer_norm(t([[NAN, 1.0], [1.0, 2.0]]), [2])[:, 1]),
        [True, False],
        [True, True],
    ),
    "softmax-backward-swallows-overflow": (softmax_gradient_is_finite, False, True),
    "mm-out-adds-zero-times-out": (
        lambda: is_nan(torch.mm(t([[1.0]]), t([[1.0]]), out=t([[NAN]]))),
        [[False]],
        [[True]],
    ),
    "sum-reads-one-past-the-end": (lambda: is_nan(t([1.0, NAN])[:1].sum()), False, True),
    "bmm-adds-zero-times-recycled-memory": (product_in_a_recycled_block, [False], [True]),
    "neg-wraps-byte-offset": (far_negation, [-1], [0]),
    "fused-adamw-wrong-after-step-100": (late_step, -4.2, -1.3),
}
