"""Holds the references of paged attention, the write to its cache, and the merge of its splits."""

import itertools
import math

import torch
from torch import Tensor

from conformance.errors import InvalidCall
from conformance.oracles.contracts.bounds import (
    FLOAT32,
    FUNCTION,
    around,
    between,
    exactly,
    roundoff,
    underflow,
)
from conformance.oracles.expected import Expected

_FAST_TANH = 2.0**-11  # The relative error of the instruction that 16-bit kernels use on GPUs.


def read_sequence(cache: Tensor, blocks: Tensor, length: int) -> Tensor:
    """Gathers a sequence's keys or values as `[length, kv_heads, dim]`, given its row of blocks."""
    positions, block_size = torch.arange(length), cache.shape[1]
    return cache[blocks[positions // block_size].long(), positions % block_size]


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_start: Tensor,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    *,
    operand_error: float,
) -> Expected:
    tokens, heads, dim = query.shape
    if query_start[-1] != tokens:
        raise InvalidCall("each row of `query` must belong to a sequence")
    kv_heads, dtype = key_cache.shape[2], query.dtype
    rounding = max(roundoff(dtype), operand_error)
    low, high = (torch.empty(query.shape, dtype=torch.float64) for _ in range(2))
    rows = itertools.pairwise(query_start.tolist())
    for (start, end), blocks, length in zip(rows, block_table, seq_lens.tolist(), strict=True):
        if start == end:
            continue
        # From here on, the dimensions are a KV head, a head of its group, a position and `dim`.
        queries = query[start:end].double().transpose(0, 1).unflatten(0, (kv_heads, -1))
        keys, values = (
            read_sequence(cache, blocks, length).double().transpose(0, 1)[:, None]
            for cache in (key_cache, value_cache)
        )
        scores, drift = _scores(queries * scale, keys, softcap, rounding)
        distance = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        scores.masked_fill_((distance < 0) | (distance >= (window or length)), -math.inf)
        if sinks is not None:  # A sink is a key whose value is zero.
            sink = sinks.double().view(kv_heads, -1, 1, 1).expand(*scores.shape[:-1], 1)
            scores = torch.cat([scores, sink], -1)
            drift = torch.cat([drift, 2 * rounding * sink.abs()], -1)
            values = torch.nn.functional.pad(values, (0, 0, 0, 1))
        ends = _weighted_mean(scores, drift, values, rounding, underflow(dtype))
        for bound, found in zip((low, high), ends, strict=True):
            bound[start:end] = found.reshape(heads, -1, dim).transpose(0, 1)
    return Expected(parts=(between(low, high, dtype),))


def _scores(
    queries: Tensor, keys: Tensor, softcap: float | None, rounding: float
) -> tuple[Tensor, Tensor]:
    """Gives each score, and its drift, which is how far a kernel's may be from it."""
    scores, sizes = queries @ keys.mT, queries.abs() @ keys.abs().mT
    # Each operand may be scaled and rounded. So may the product, before and after it is scaled.
    drift = (2 * rounding + keys.shape[-1] * FLOAT32) * sizes + 2 * rounding * scores.abs()
    if softcap is None:
        return scores, drift
    # The cap is steepest on the side towards zero.
    nearer = (scores.abs() - drift).clamp(min=0)
    drift = drift / torch.cosh((nearer / softcap).clamp(max=40)) ** 2
    capped = softcap * torch.tanh(scores / softcap)
    share = 3 * rounding + min(rounding, _FAST_TANH)
    return capped, drift + share * capped.abs() + FUNCTION * softcap


def _weighted_mean(
    scores: Tensor, drift: Tensor, values: Tensor, rounding: float, tiny: float
) -> tuple[Tensor, Tensor]:
    """Bounds `softmax(scores) @ values`, however the keys are split and the sums are ordered."""
    is_seen, largest = scores.isfinite(), scores.amax(-1, keepdim=True)
    # The largest score is taken off, and a split's own largest is added to its logarithm again.
    drift = drift + rounding * (largest - scores) + FUNCTION + 4 * FLOAT32 * largest.abs()
    drift = drift.where(is_seen, 0)
    weights = scores.softmax(-1)
    exact = weights @ values

    # If a weight changes by a share, the mean moves by that share of its value's distance from the
    # mean. The Cauchy-Schwarz inequality turns the sum of those moves into matrix products.
    changes = weights * drift.expm1()
    total = changes.sum(-1, keepdim=True)
    squares = changes @ values**2 - 2 * exact * (changes @ values) + total * exact**2
    moved = (total * squares.clamp(min=0)).sqrt() / (weights / drift.exp()).sum(-1, keepdim=True)
    low = torch.maximum(exact - moved, values.amin(-2, keepdim=True))
    high = torch.minimum(exact + moved, values.amax(-2, keepdim=True))

    # A kernel may round the weights, each product, each split's result and its weight, and the
    # result. The weights and the products are both added up in float32.
    share = 5 * rounding + 2 * scores.shape[-1] * FLOAT32
    sizes = weights @ values.abs() + (high - low)
    error = share * sizes + tiny * (is_seen.double() @ (values.abs() + 1))
    return low - error, high + error


def write_kv_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> Expected:
    def written(cache: Tensor, rows: Tensor) -> Tensor:
        cache = cache.clone(memory_format=torch.contiguous_format)
        cache.flatten(0, 1)[slots[slots >= 0].long()] = rows[slots >= 0]
        return cache

    parts = exactly(written(key_cache, key)), exactly(written(value_cache, value))
    return Expected(parts, returned=0, written=("key_cache", "value_cache"))


def merge_attention(outputs: Tensor, lse: Tensor, return_lse: bool = False) -> Expected:
    dtype, is_empty = outputs.dtype, lse.isneginf()
    merged = lse.double().logsumexp(0)
    weights = lse.double().softmax(0).masked_fill(is_empty, 0)
    values = outputs.double().masked_fill(is_empty[..., None], 0)
    terms = weights[..., None] * values

    # A kernel may merge two splits at a time. Each merge rounds a weight, a product and a sum.
    merges = max(len(outputs) - 1, 1)
    largest = lse.double().abs().masked_fill(is_empty, 0).amax(0)
    drift = merges * (2 * FUNCTION + 4 * FLOAT32 * largest)
    share = roundoff(dtype, 3 * merges) + 2 * drift[..., None]
    error = share * terms.abs().sum(0) + merges * underflow(dtype) * (values.abs() + 2).sum(0)
    parts = [around(terms.sum(0), error, dtype)]
    if return_lse:
        parts.append(around(merged, drift, torch.float32))
    return Expected(tuple(parts), returned=len(parts))
