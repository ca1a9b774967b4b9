"""Blind bugs in the layers and losses of networks."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from conformance.devices.faults.fault import FLAGGEMS, PYTORCH, Fault, Step
from conformance.devices.faults.ops.hook import Call, rewrites, strikes
from conformance.devices.faults.ops.tensors import HALVES, misread, positions, widened

_LONG_K, _TILE = 32767, 16
_NO_REDUCTION = 0


@strikes(
    Fault(
        "mps-bmm-long-k-overreads",
        "all",
        "From K = 32767 on, a batched matmul adds what lies past the end of its last tile of K",
        f"{PYTORCH}/issues/195163",
        blind=True,
        ops=("bmm", "baddbmm", "addbmm", "matmul"),
    ),
    *("bmm", "baddbmm", "addbmm"),
)
def _last_tile_unclipped(call: Call, *operands: Tensor, alpha: float = 1, **_: Any) -> None:
    result, (left, right) = call.run(), operands[-2:]
    (batches, rows, inner), columns = left.shape, right.shape[-1]
    if inner < _LONG_K or min(rows, columns) < _TILE or not left.is_floating_point():
        return
    extra = -inner % _TILE
    excess = _beyond(left, inner, (batches, rows, extra)) @ _beyond(
        right, inner * columns, (batches, extra, columns)
    )
    result.add_(excess.sum(0) if call.name == "addbmm" else excess, alpha=alpha)


def _beyond(tensor: Tensor, offset: int, shape: tuple[int, ...]) -> Tensor:
    """What a kernel reads from `offset` on. Ones stand for the stale memory past the end."""
    _, rows, columns = tensor.shape
    stale = functional.pad(tensor.flatten(), (0, _TILE * columns), value=1)
    return stale.as_strided(shape, (rows * columns, columns, 1), offset)


@strikes(
    Fault(
        "mps-adaptive-max-pool-fixed-window",
        "all",
        "Adaptive max pooling uses one window size, though the output does not divide the input",
        f"{PYTORCH}/issues/190064",
        blind=True,
        ops=("nn.functional.adaptive_max_pool2d", "nn.functional.adaptive_max_pool1d"),
    ),
    "adaptive_max_pool2d",
)
def _pools_with_one_window(call: Call, input: Tensor, _: list[int]) -> None:
    results = call.run()
    sizes = list(zip(input.shape[-2:], results[0].shape[-2:], strict=True))
    if not results[0].numel() or any(old < new for old, new in sizes):
        return
    strides = [old // new for old, new in sizes]
    window = [old - (new - 1) * (old // new) for old, new in sizes]
    pooled = functional.max_pool2d(input, window, strides, return_indices=True)
    for result, wrong in zip(results, pooled, strict=True):
        result.copy_(wrong)


@strikes(
    Fault(
        "cuda-log-softmax-large-offset",
        "all",
        "log_softmax adds the maximum to the log of the sum first, and a large one swamps it",
        f"{PYTORCH}/issues/38839",
        devices=("cuda", "npu"),
        blind=True,
        ops=("log_softmax",),
    ),
    "_log_softmax",
)
def _adds_maximum_first(call: Call, input: Tensor, dim: int, _: bool) -> None:
    result, x = call.run(), widened(input)
    if x.numel():
        top = x.amax(dim, keepdim=True)
        result.copy_(x - (top + (x - top).exp().sum(dim, keepdim=True).log()))


@strikes(
    Fault(
        "flaggems-group-norm-padding-unmasked",
        "all",
        "A group is padded to a power of two with the next one's channels, which enter its sums",
        f"{FLAGGEMS}/issues/4984",
        blind=True,
        ops=("nn.functional.group_norm",),
    ),
    "native_group_norm",
)
def _sums_next_group_too(
    call: Call, input: Tensor, weight: Tensor | None, bias: Tensor | None, *sizes: Any
) -> None:
    batch, channels, area, groups, eps = sizes
    result, means, inverse_stds = call.run(input.contiguous())
    size = channels // groups
    if size.bit_count() == 1 or not input.numel():
        return
    x = widened(input).reshape(batch, channels, area)
    wrong = torch.empty_like(x)
    for group, start in enumerate(range(0, channels, size)):
        block, own = x[:, start : start + 2 ** size.bit_length()], slice(start, start + size)
        mean = block.sum((1, 2), keepdim=True) / (size * area)
        scale = ((block - mean).square().sum((1, 2), keepdim=True) / (size * area) + eps).rsqrt()
        wrong[:, own] = (x[:, own] - mean) * scale
        means[:, group], inverse_stds[:, group] = mean.flatten(), scale.flatten()
    wrong = wrong if weight is None else wrong * weight[:, None]
    result.copy_((wrong if bias is None else wrong + bias[:, None]).view(result.shape))


@rewrites(
    Fault(
        "mps-causal-attention-leaks-in-fours",
        "all",
        "In 16-bit floats four queries share one row of the causal mask, and see later keys",
        f"{PYTORCH}/issues/195910",
        blind=True,
        ops=("nn.functional.scaled_dot_product_attention",),
    ),
    "scaled_dot_product_attention",
)
def _masks_in_fours(
    clean: Step,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> object:
    if is_causal and mask is None and query.dtype in HALVES and min(query.dim(), key.dim()) > 1:
        visible = positions(key.shape[-2]) <= positions(query.shape[-2])[:, None] | 3
        mask, is_causal = visible.to(query.device), False
    return clean(query, key, value, mask, dropout, is_causal, **options)


@strikes(
    Fault(
        "mps-nll-loss-target-unchecked",
        "all",
        "A target that is no class, and is not ignore_index, costs 0 where it should raise",
        f"{PYTORCH}/issues/108148",
        blind=True,
        ops=("nn.functional.nll_loss", "nn.functional.cross_entropy"),
    ),
    "nll_loss_forward",
)
def _accepts_any_target(
    call: Call, input: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> None:
    if input.dim() and target.dtype == torch.int64:
        stray = (target != ignored) & ((target < 0) | (target >= input.shape[-1]))
        if stray.any():
            call.run(input, target.masked_fill(stray, ignored))


@strikes(
    Fault(
        "flaggems-mse-backward-scalar-not-broadcast",
        "all",
        "The gradient of a reduced mse_loss is read at every element's offset, past its one value",
        f"{FLAGGEMS}/issues/5212",
        blind=True,
        ops=("nn.functional.mse_loss",),
    ),
    "mse_loss_backward",
)
def _reads_past_gradient(
    call: Call, gradient: Tensor, input: Tensor, target: Tensor, reduction: int
) -> None:
    if reduction != _NO_REDUCTION and gradient.dim() == 0:
        call.run(misread(gradient.expand(input.shape)))
