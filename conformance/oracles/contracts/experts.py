"""Holds the references of a mixture of experts: of its routing, and of its products."""

import math

import torch
from torch import Tensor

from conformance.oracles.contracts.bounds import (
    FLOAT32,
    FUNCTION,
    around,
    between,
    roundoff,
    underflow,
)
from conformance.oracles.contracts.layers import activated
from conformance.oracles.expected import ACTUAL, Expected
from conformance.program.data import Node

_STEEPEST = 1.13  # No activation has a larger slope.


def moe_routing(
    logits: Tensor,
    top_k: int,
    renormalize: bool = False,
    scoring: str = "softmax",
    bias: Tensor | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
) -> Expected:
    """Experts whose ranks lie within each other's error may be picked either way."""
    tokens, experts = logits.shape
    wide, dtype = logits.double(), logits.dtype
    scores = wide.softmax(-1) if scoring == "softmax" else wide.sigmoid()
    # A score is computed in float32, and may be rounded to the dtype of the logits.
    exponents = 4 * FLOAT32 * float(wide.nan_to_num(0, 0, 0).abs().max())
    share = roundoff(dtype) + experts * FLOAT32 + 2 * FUNCTION + exponents
    tiny = underflow(dtype) + FUNCTION * (scoring == "sigmoid")
    ranks = scores if bias is None else scores + bias.double()
    error = share * scores + tiny + 4 * FLOAT32 * ranks.abs()
    low, high = ranks - error, ranks + error
    is_in = may_be_in = torch.ones_like(logits, dtype=torch.bool)
    if groups and top_groups:
        best = 1 if bias is None else 2
        ends = (end.unflatten(1, (groups, -1)).topk(best).values.sum(-1) for end in (low, high))
        chosen = _among_the_best(next(ends), next(ends), top_groups)
        is_in, may_be_in = (each.repeat_interleave(experts // groups, 1) for each in chosen)
    must, may = _among_the_best(
        low.masked_fill(~is_in, -math.inf), high.masked_fill(~may_be_in, -math.inf), count=top_k
    )

    nan_if_padded = 0 * scores[:, :1]
    picks = between((must & is_in) + nan_if_padded, (may & may_be_in) + nan_if_padded, torch.int32)
    if renormalize:  # The sum errs as its terms do, and both it and the quotient may be rounded.
        share = 2 * share + roundoff(dtype, 2) + top_k * FLOAT32
    ones = torch.ones(tokens, top_k, dtype=torch.float64)
    parts = (
        around(ones * math.nan, ones, torch.float32),
        between(0 * ones, (experts - 1) * ones, torch.int32),
        picks,
        around(ones + nan_if_padded, share * ones, torch.float64),
    )
    slack = (top_k + 2) * tiny / share
    canonical = Node(picks_and_weights, (ACTUAL, scores, renormalize, slack))
    return Expected(parts, returned=2, canonical=canonical)


def _among_the_best(low: Tensor, high: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Masks those of each row that must be among its `count` largest, and those that may be."""
    padded = torch.nn.functional.pad(high, (0, 1), value=-math.inf)
    return low > padded.topk(count + 1).values[:, -1:], high >= low.topk(count).values[:, -1:]


def picks_and_weights(
    actual: list[Tensor], scores: Tensor, renormalize: bool, slack: float
) -> list[Tensor]:
    """Counts how often each expert is picked, and divides each weight by that expert's right one.

    `slack` is added to both weights, so that a tiny one may underflow.
    """
    weights, experts = actual[0].double(), actual[1].long()
    picks = torch.zeros(scores.shape, dtype=torch.int32)
    picks.scatter_add_(1, experts, torch.ones(experts.shape, dtype=torch.int32))
    right = scores.gather(1, experts)
    total = right.sum(1, keepdim=True) if renormalize else 1
    return [picks, (weights * total + slack) / (right + slack)]


def moe_experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    weights: Tensor,
    experts: Tensor,
    activation: str = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    *,
    operand_error: float,
) -> Expected:
    dtype = x.dtype

    def product(
        rows: Tensor, error: Tensor, matrices: Tensor, biases: Tensor | None, expert: int
    ) -> tuple[Tensor, Tensor]:
        """The sums are in float32. They may be rounded before the bias is added, and after."""
        matrix = matrices[expert].double().T
        bias = torch.zeros(()) if biases is None else biases[expert].double()
        exact, share = rows @ matrix, len(matrix) * FLOAT32 + 2 * operand_error
        error = (error + share * rows.abs()) @ matrix.abs() + underflow(dtype)
        rounded = roundoff(dtype, 1 if biases is None else 2) * (exact.abs() + bias.abs() + error)
        return exact + bias, error + rounded

    exact, sizes, error = (torch.zeros(x.shape, dtype=torch.float64) for _ in range(3))
    for expert in experts[experts >= 0].unique().tolist():
        tokens, places = (experts == expert).nonzero(as_tuple=True)
        rows = x[tokens].double()
        both, their_errors = product(rows, 0 * rows, gate_up, gate_up_bias, expert)
        (gate, up), (of_gate, of_up) = both.chunk(2, 1), their_errors.chunk(2, 1)
        active, of_active = activated(gate, activation, dtype)
        of_active += _STEEPEST * of_gate
        inner = active * up
        # It is rounded, and again if the kernel applies the token's weight already here.
        of_inner = of_active * (up.abs() + of_up) + active.abs() * of_up
        of_inner += roundoff(dtype, 2) * inner.abs()
        weight = weights[tokens, places].double()[:, None]
        of_inner += underflow(dtype) * (1 + 1 / weight.abs())
        result, of_result = product(inner, of_inner, down, down_bias, expert)
        exact.index_add_(0, tokens, weight * result)
        sizes.index_add_(0, tokens, (weight * result).abs())
        error.index_add_(0, tokens, weight.abs() * of_result + 2 * underflow(dtype))
    # The weight and the product may be rounded, and so may each partial sum of a token's experts.
    error += roundoff(dtype, experts.shape[1] + 1) * (sizes + error)
    is_padded = x.isnan().any(1, keepdim=True)
    return Expected((around(exact.masked_fill(is_padded, math.nan), error, dtype),))
