"""Triggers of the faults that need several ops or several calls."""

import torch
from torch.nn import functional

from conformance.devices.emulation import compiler
from triggers.tools import after, t


def compiled(function):
    compiler.install()
    torch.compiler.reset()
    return torch.compile(function, backend=compiler.NAME, fullgraph=True)


def put_and_add_flip(x):
    x[torch.arange(len(x), device=x.device)] = x * 3
    x += x.flip(0)


def add_in_inference_mode(x):
    with torch.inference_mode():
        compiled(lambda x: x.add_(1))(x)


def with_three_floats():
    function = compiled(lambda x, s: functional.rms_norm(torch.mul(x, s), (1,), eps=s * 0.5))
    return [round(function(t([1.0]), s).item(), 2) for s in (0.5, 1.5, 4.0)]


def twins_after_a_write():
    first, second = compiled(lambda x: (x * 2, x * 2))(t([1.0]).requires_grad_())
    first.detach().zero_()
    return second


def piece_after_a_write():
    whole = t([1, 2])
    piece = torch.split(whole, 1)[0]
    whole.add_(5)
    return piece


def sum_of_three(x, y, z):
    return torch.add(torch.add(x, y), z)


def halves(*values):
    return [t([value], torch.float16) for value in values]


TRIGGERS = {
    "foreach-add-own-flip": (
        lambda: after(
            compiled(lambda x: torch._foreach_add_([x], [torch.flip(x, (0,))])), t([1, 2])
        ),
        [3, 3],
        [3, 5],
    ),
    "index-put-then-own-flip": (
        lambda: after(compiled(put_and_add_flip), t([1, 2])),
        [9, 9],
        [9, 15],
    ),
    "compiled-writes-lost-in-inference-mode": (
        lambda: after(add_in_inference_mode, t([1])),
        [2],
        [1],
    ),
    "eval-dropout-loses-mutation": (
        lambda: after(compiled(lambda x: functional.dropout(x, training=False).add_(1)), t([1.0])),
        [2],
        [1],
    ),
    "stale-float-argument": (with_three_floats, [0.71, 0.87, 0.94], [0.71, 0.87, 0.98]),
    "addmm-drops-scales": (
        lambda: compiled(lambda x: torch.addmm(x, x, x, alpha=2, beta=3).relu())(t([[1.0]])),
        [[5]],
        [[2]],
    ),
    "twin-outputs-merged": (twins_after_a_write, [2], [0]),
    "mps-cache-key-rounds-clamp-bound": (
        lambda: [t([-1.0]).clamp(min=bound).item() > 0 for bound in (0.0, 1e-7)],
        [False, True],
        [False, False],
    ),
    "xla-split-pieces-are-copies": (piece_after_a_write, [6], [1]),
    "legal-wide-intermediates": (
        lambda: compiled(sum_of_three)(*halves(2048, 1, 1)),
        [2048],
        [2050],
    ),
    "legal-reassociate": (lambda: compiled(sum_of_three)(*halves(2048, 1, 1)), [2048], [2050]),
}
