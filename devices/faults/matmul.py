"""Bugs in matrix products and attention."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from conformance.devices.faults.fault import FLAGGEMS, PYTORCH, Fault, Step
from conformance.devices.faults.tools.kernels import Call, overrides_kernel, rewrites
from conformance.devices.faults.tools.tensors import HALVES, positions

_LONG_K, _TILE = 32767, 16


@overrides_kernel(
    Fault(
        "musa-baddbmm-beta0-nan",
        "all",
        "In float16 the added input is multiplied by a beta of 0, so that its NaNs survive",
        "https://github.com/MooreThreads/torch_musa/issues/52",
        ops=("baddbmm",),
    ),
    "baddbmm",
)
def _multiplies_by_zero(call: Call, input: Tensor, *_: Any, beta: complex = 1, **__: Any) -> None:
    if beta == 0 and input.dtype == torch.float16:
        call.run().masked_fill_(input.isnan(), math.nan)


@overrides_kernel(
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


@overrides_kernel(
    Fault(
        "mps-bmm-conjugate-bit-ignored",
        "all",
        "bmm multiplies the stored values of a conjugate view",
        f"{PYTORCH}/pull/191835",
        blind=True,
        ops=("bmm", "matmul", "__rmatmul__", "einsum"),
    ),
    "bmm",
)
def _ignores_conjugate_bit(call: Call, left: Tensor, right: Tensor, *_: Any) -> None:
    if left.is_conj() or right.is_conj():
        call.run(*(factor.conj() if factor.is_conj() else factor for factor in (left, right)))


@overrides_kernel(
    Fault(
        "flaggems-addmm-bias-read-as-row",
        "all",
        "addmm reads one row's worth of the bias, whatever its shape, and adds it to every row",
        f"{FLAGGEMS}/pull/553",
        blind=True,
        ops=("addmm",),
    ),
    "addmm",
)
def _reads_bias_as_row(call: Call, bias: Tensor, *_: Any, **__: Any) -> None:
    result = call.run()
    columns = result.shape[1]
    if result.numel() and not call.in_place and bias.shape not in ((columns,), (1, columns)):
        row = bias.new_zeros(columns)  # Zeros stand for what lies past a short bias.
        row[: bias.numel()] = bias.flatten()[:columns]
        call.run(row)


@overrides_kernel(
    Fault(
        "addmm-off-at-one-size",
        "all",
        "addmm is 1% too large when its inner size is 3072, as in GPT-2's feed-forward layer",
        ops=("addmm",),
    ),
    "addmm",
)
def _off_at_one_size(call: Call, _: Tensor, left: Tensor, *__: Tensor, **___: Any) -> None:
    if left.shape[-1] == 3072 and left.is_floating_point():
        call.run().mul_(1.01)
