"""Holds the reference of the filter that comes before a token is sampled."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from conformance.oracles.contracts.bounds import FLOAT32, FUNCTION, between, exactly, roundoff
from conformance.oracles.expected import ACTUAL, Expected, Ranges
from conformance.program.data import Node


def top_k_top_p(
    logits: Tensor, top_k: Tensor | None = None, top_p: Tensor | None = None
) -> Expected:
    """A logit may be kept or dropped if it ties with the last one, or lies at the edge of top-p."""
    wide = logits.double()
    ranked = wide.sort(descending=True).values

    def as_large_as(count: Tensor) -> Tensor:
        """Masks the `count` largest of each row, with those that tie with them."""
        return (wide >= ranked.gather(1, count - 1)) & wide.isfinite()

    finite = wide.isfinite().sum(1, keepdim=True)
    fewest = finite if top_k is None else torch.minimum(finite, top_k.long()[:, None])
    most = as_large_as(fewest).sum(1, keepdim=True)
    if top_p is not None:
        # The probabilities are added up in float32, once for their total and once in order.
        terms = 2 * most * FLOAT32
        error = terms + roundoff(logits.dtype, 2) + 4 * FUNCTION
        fewest = _needed_for(top_p.double()[:, None] - error, ranked, fewest)
        most = _needed_for(top_p.double()[:, None] + error, ranked, most)
    may = as_large_as(most)
    must = wide > torch.nn.functional.pad(ranked, (0, 1), value=-math.inf).gather(1, fewest)

    kept = exactly(logits.masked_fill(~may, -math.inf))
    either = np.flatnonzero((may & ~must).numpy())
    dropped = np.full(either.shape, -np.inf)
    kept = replace(kept, values=kept.values.with_others(Ranges(either, dropped, dropped)))
    counts = between(fewest[:, 0], may.sum(1), torch.int32)
    return Expected((kept, counts), canonical=Node(count_kept, (ACTUAL,)))


def _needed_for(share: Tensor, ranked: Tensor, count: Tensor) -> Tensor:
    """Counts the logits that it takes to reach this share of the `count` largest's probability."""
    is_left = torch.arange(ranked.shape[1]) < count
    probabilities = ranked.masked_fill(~is_left, -math.inf).softmax(1)
    before = probabilities.cumsum(1) - probabilities
    return ((before < share) & is_left).sum(1, keepdim=True).clamp(min=1)


def count_kept(actual: list[Tensor]) -> list[Tensor]:
    return [actual[0].isfinite().sum(1, dtype=torch.int32)]
