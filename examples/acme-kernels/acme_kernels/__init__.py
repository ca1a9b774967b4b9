"""An imaginary vendor's paged attention, and the write to its cache, in Triton."""

import torch
import triton
import triton.language as tl

ROWS, KEYS = 128, 128  # The size of a tile of scores.


@triton.jit
def _attend(
    out, q, k, v, table, lengths, starts, scale, window,
    out_strides, q_strides, k_strides, v_strides, table_stride,
    GROUP: tl.constexpr, BLOCK: tl.constexpr, DIM: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """One program takes a tile of one sequence's rows. A row is one head of one query."""
    sequence, kv_head, tile = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    start, length = tl.load(starts + sequence), tl.load(lengths + sequence)
    queries = tl.load(starts + sequence + 1) - start
    if tile * ROWS >= queries * GROUP:
        return
    rows, columns = tile * ROWS + tl.arange(0, ROWS), tl.arange(0, DIM)[None, :]
    query, head = (rows // GROUP)[:, None], (kv_head * GROUP + rows % GROUP)[:, None]
    token, position = (start + query).to(tl.int64), length - queries + query
    q_tile = tl.load(q + token * q_strides[0] + head * q_strides[1] + columns, query < queries, 0)

    largest = tl.full((ROWS, 1), -1e30, tl.float32)
    total, result = tl.zeros((ROWS, 1), tl.float32), tl.zeros((ROWS, DIM), tl.float32)
    first = 0
    while first < length:
        keys = first + tl.arange(0, KEYS)
        is_key, slot = (keys < length)[:, None], (keys % BLOCK)[:, None]
        block = tl.load(table + sequence * table_stride + (keys // BLOCK)[:, None], is_key, 0)
        block = block.to(tl.int64)
        k_rows = k + block * k_strides[0] + slot * k_strides[1] + kv_head * k_strides[2]
        v_rows = v + block * v_strides[0] + slot * v_strides[1] + kv_head * v_strides[2]
        scores = tl.dot(q_tile, tl.trans(tl.load(k_rows + columns, is_key, 0))) * scale
        distance = position - keys[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1, keep_dims=True))
        weights, fading = tl.exp(scores - new_largest), tl.exp(largest - new_largest)
        values = tl.load(v_rows + columns, is_key, 0)
        result = result * fading + tl.dot(weights.to(values.dtype), values)
        total, largest = total * fading + tl.sum(weights, 1, keep_dims=True), new_largest
        first += KEYS
    place = out + token * out_strides[0] + head * out_strides[1] + columns
    tl.store(place, result / tl.maximum(total, 1e-30), query < queries)


def attend(q, k_cache, v_cache, table, lengths, starts, *, scale, window=2**30):
    """The head size must be a power of two."""
    out, group = q.new_empty(q.shape), q.shape[1] // k_cache.shape[2]
    most_queries = int(starts.diff().max())
    grid = len(lengths), k_cache.shape[2], triton.cdiv(most_queries * group, ROWS)
    _attend[grid](
        *(out, q, k_cache, v_cache, table, lengths, starts, scale, window),
        *(out.stride(), q.stride(), k_cache.stride(), v_cache.stride(), table.stride(0)),
        *(group, k_cache.shape[1], q.shape[2], ROWS, KEYS),
    )
    return out


@triton.jit
def _store(
    cache, new, slots, tokens, cache_strides, new_strides,
    BLOCK: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    token = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    head, columns = tl.program_id(1), tl.arange(0, DIM)[None, :]
    slot = tl.load(slots + token, token < tokens, -1)
    rows = tl.load(new + token * new_strides[0] + head * new_strides[1] + columns, slot >= 0)
    place = slot // BLOCK * cache_strides[0] + slot % BLOCK * cache_strides[1]
    tl.store(cache + place + head * cache_strides[2] + columns, rows, slot >= 0)


def store(cache: torch.Tensor, new: torch.Tensor, slots: torch.Tensor) -> None:
    """Writes new keys, or new values, to their cache."""
    tokens, heads, dim = new.shape
    _store[triton.cdiv(tokens, ROWS), heads](
        cache, new, slots, tokens, cache.stride(), new.stride(), cache.shape[1], dim, ROWS
    )
