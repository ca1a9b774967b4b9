"""Triton kernels for the interpreter, with the references of all but one."""

import torch
import triton
import triton.language as tl

from conformance.api import register_reference


def time_once(call, quantiles):
    call()
    return [1.0] * len(quantiles)


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr, dtype: tl.constexpr = tl.float32):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(x + at, mask=at < n).to(dtype) + tl.load(y + at, mask=at < n)
    tl.store(out + at, total, mask=at < n)


@triton.autotune(
    [triton.Config({"BLOCK": size}) for size in (16, 32)],
    key=["n"],
    restore_value=["x"],
    do_bench=time_once,
)
@triton.jit
def exp_in_place(x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.exp(tl.load(x + at, mask=at < n)), mask=at < n)


@triton.jit
def scale_all_but_the_last(x, out, n, factor, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < n) * factor, mask=at < n - 1)


@triton.jit
def softmax(x, out, stride, n, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    scores = tl.load(x + row * stride + at, mask=at < n, other=-float("inf"))
    weights = tl.exp(scores - tl.max(scores, 0))
    tl.store(out + row * n + at, weights / tl.sum(weights, 0), mask=at < n)


@triton.jit
def shift(x, out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), tl.load(x + tl.arange(0, BLOCK)))


@triton.jit
def unknown(x, value, extra=None):
    tl.store(x, value)


register_reference(add, lambda x, y, out, *_: torch.add(x, y, out=out))
register_reference(exp_in_place, lambda x, n, block: x.exp_())
register_reference(scale_all_but_the_last, lambda x, out, n, by, _: out.copy_(x * by))
register_reference(softmax, lambda x, out, *_: out.copy_(x.softmax(-1)))
register_reference(shift, lambda x, out, _: out.copy_(x))
