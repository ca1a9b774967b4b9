"""Makes the calls of paged attention, and those that merge its splits."""

import itertools
import math
from collections.abc import Iterator

import torch

from conformance.oracles.contracts import attention
from conformance.sources.contracts.caches import (
    CACHE_TRAITS,
    DIM,
    fewest_blocks,
    laid_out,
    unowned_cache,
    with_far_caches,
)
from conformance.sources.contracts.contract import (
    Arguments,
    Contract,
    Contrast,
    choice,
    count,
    option,
    size,
)
from conformance.sources.contracts.tensors import TOKENS, placed, uniform, whole_number

_PEAK = 10  # The score of the one key that a query looks for. It outweighs 20,000 others.
_EXTREME_SCORE = 120  # Its exponential overflows float32, and that of its negative is zero.
_FEW_TERMS = 4  # A score of so few terms has a tight bound, even in bfloat16.
_SEVERAL_QUERIES = (2, 3, 5, 16, 17, 33, 64, 65, 128, 130)
_WORK_OF_A_SEQUENCE = 8000  # The reference takes them one at a time.


def _lengths(
    sequences: int, queries: int, context: int, block_size: int, batch: str, idle: str
) -> list[tuple[int, int]]:
    """Draws each sequence's numbers of queries and of keys. One has the most of both."""
    lengths = [(queries, context + queries)] * sequences
    for at in range(1, sequences if batch != "alike" else 0):
        own = 1 if batch == "mixed" and at % 2 else whole_number(1, queries)
        keys = own + whole_number(0, context) // 4 ** whole_number(0, 1)
        at_an_edge = keys - keys % block_size + whole_number(0, 1)
        lengths[at] = own, at_an_edge if own <= at_an_edge <= keys and at % 3 == 0 else keys
    if idle != "none" and sequences > 1:
        lengths[-1] = 0, lengths[-1][1] if idle == "no queries" else 0
    return [lengths[at] for at in torch.randperm(sequences)]


def _block_table(
    needed: list[int], blocks: int, order: str, table: str
) -> tuple[torch.Tensor, int]:
    """Gives the table and the number of blocks. One block that nobody owns fills the table up."""
    blocks = max(blocks, sum(needed) + 1)
    numbers = torch.arange(blocks - sum(needed) - 1, blocks)
    if order != "in order":  # The first block and the last are among them.
        numbers = torch.cat([torch.tensor([blocks - 1, 0]), 1 + torch.randperm(blocks - 2)])
        numbers = numbers[: sum(needed) + 1]
        numbers[:-1] = numbers[torch.randperm(sum(needed))]
    width = max(needed) if table == "tight" else 2 * max(needed) + 35
    rows = torch.full((len(needed), width), int(numbers[-1]), dtype=torch.int32)
    for row, owned in zip(rows, numbers[:-1].split(needed), strict=True):
        row[: len(owned)] = owned
    if order == "shared":
        longest = rows[needed.index(max(needed))].clone()
        for row, own in zip(rows, needed, strict=True):
            prefix = max(own - whole_number(1, 2), 0)
            row[:prefix] = longest[:prefix]
    return rows, blocks


def _keys_and_values(slots: int, kv_heads: int, dim: int, values: str) -> list[torch.Tensor]:
    shape = slots, kv_heads, dim
    keys = uniform(*shape)
    if values == "peaked":
        keys = keys.sign()
    elif values in ("high", "low"):
        keys[..., 0] = 8
    if values == "flat":  # A result then counts keys, and one that is dropped shows among many.
        return [keys, torch.zeros(shape).scatter(2, torch.randint(dim, (slots, kv_heads, 1)), 1)]
    # A mean of many values near zero would be zero, as a result that is never written may be.
    spread = uniform(*shape) + uniform(kv_heads, dim)
    return [keys, spread * 1000 if values == "huge" else spread]


def _queries(
    keys: torch.Tensor, own: int, group: int, window: int | None, values: str
) -> torch.Tensor:
    """Makes a sequence's queries times their scale, given its keys."""
    length, kv_heads, dim = keys.shape
    shape = own, kv_heads * group, dim
    if values == "flat":
        return torch.zeros(shape)
    if values == "dense":
        return uniform(*shape) * 4 / math.sqrt(dim)
    if values != "peaked":
        terms = uniform(*shape[:2], _FEW_TERMS) * 3
        queries = torch.zeros(shape).scatter(2, torch.randint(dim, terms.shape), terms)
        if values in ("high", "low"):
            queries[..., 0] = _EXTREME_SCORE / (8 if values == "high" else -8)
        return queries

    def key_at(positions: torch.Tensor) -> torch.Tensor:
        found = keys[positions.clamp(0, length - 1), torch.arange(shape[1]) // group]
        return found * ((positions >= 0) & (positions < length))[..., None]

    # Each query looks for its first key, its last or any other. The keys just outside of what it
    # sees would suit it better still.
    last = torch.arange(length - own, length)[:, None]
    first = (last + 1 - (window or length)).clamp(min=0)
    share = uniform(*shape[:2], low=-0.5, high=1.5).clamp(0, 1)
    wanted = first + (share * (last - first)).round().long()
    return (key_at(wanted) + 1.25 * (key_at(last + 1) + key_at(first - 1))) * _PEAK / dim


def _paged(
    dtype: torch.dtype,
    sequences: int,
    queries: int,
    context: int,
    batch: str,
    idle: str,
    group: int,
    kv_heads: int,
    dim: int,
    block_size: int,
    blocks: int,
    order: str,
    table: str,
    cache: str,
    unowned: str,
    rows: str,
    values: str,
    scale: str,
    window: int | None,
    softcap: float | None,
    sinks: bool,
) -> Arguments:
    lengths = _lengths(sequences, queries, context, block_size, batch, idle)
    needed = [-(-keys // block_size) for _, keys in lengths]
    block_table, blocks = _block_table(needed, fewest_blocks(blocks, cache), order, table)
    shape = blocks, block_size, kv_heads, dim
    every_slot = torch.arange(blocks * block_size).view(blocks, block_size)
    slots = [
        attention.read_sequence(every_slot, row, keys)
        for row, (_, keys) in zip(block_table, lengths, strict=True)
    ]
    owned, caches = torch.cat(slots).unique(), []
    for contents in _keys_and_values(len(owned), kv_heads, dim, values):
        caches.append(unowned_cache(shape, unowned, dtype))
        caches[-1].flatten(0, 1)[owned] = contents.to(dtype)
    scaled = [
        _queries(caches[0].flatten(0, 1)[its_slots].float(), own, group, window, values)
        for its_slots, (own, _) in zip(slots, lengths, strict=True)
        if own
    ]
    factor = dim**-0.5 if scale == "usual" else 0.3
    starts = [0, *itertools.accumulate(own for own, _ in lengths)]
    # The dtype holds each sink exactly, so a kernel may cast them.
    of_each_head = uniform(kv_heads * group, low=-2, high=8).to(dtype).float()
    return {
        "query": placed((torch.cat(scaled) / factor).to(dtype), rows),
        **laid_out(caches[0], caches[1], cache),
        "block_table": placed(block_table),
        "seq_lens": placed(torch.tensor([keys for _, keys in lengths], dtype=torch.int32)),
        "query_start": placed(torch.tensor(starts, dtype=torch.int32)),
        "scale": factor,
        "window": window,
        "softcap": softcap,
        "sinks": placed(of_each_head) if sinks else None,
    }


def _work_of_attention(
    sequences: int,
    queries: int,
    context: int,
    group: int,
    kv_heads: int,
    dim: int,
    block_size: int,
    blocks: int,
) -> int:
    keys = sequences * (context + queries + block_size)
    scores = sequences * queries * (context + queries + dim) * group
    each = sequences * _WORK_OF_A_SEQUENCE
    return kv_heads * (max(keys, blocks * block_size) * dim + 2 * scores) + each


def _edges_of_blocks(queries: int, context: int, block_size: int, batch: str) -> Iterator[Contrast]:
    if batch == "alike":
        length = context + queries
        at_the_edge = {"context": context + -length % block_size}
        if length % block_size:
            inside = {"context": at_the_edge["context"] - 1}
            yield Contrast("a sequence ends inside a block", inside, at_the_edge)
        else:
            past = {"context": context + 1}
            yield Contrast(
                "a sequence ends where a block does", {"context": context + block_size}, past
            )


PAGED_ATTENTION = Contract(
    attention.paged_attention,
    {
        **CACHE_TRAITS,
        "group": size("{} heads share a KV head", 1, 2, 3, 4, 5, 7, 8, 16, large=(32, 71)),
        "batch": choice(
            "alike",
            {"ragged": "the sequences differ in length", "mixed": "decodes and prefills are mixed"},
        ),
        "idle": choice(
            "none",
            {"no queries": "a sequence has no queries", "no keys": "a sequence has no keys"},
        ),
        "order": choice(
            "in order",
            {"shuffled": "the blocks are shuffled", "shared": "sequences share blocks"},
        ),
        "table": choice("tight", {"wide": "the block table is wider than any sequence needs"}),
        "values": choice(
            "flat",  # All scores are equal. That shows best which keys a kernel has read.
            {
                "random": "the scores differ",
                "peaked": "one key outweighs the others",
                "dense": "a query has no zeros",
                "high": f"the scores are near {_EXTREME_SCORE}",
                "low": f"the scores are near -{_EXTREME_SCORE}",
                "huge": "the values are in the thousands",
            },
        ),
        "scale": choice("usual", {"other": "`scale` is not 1 / sqrt(dim)"}),
        "window": option("window", None, 1, 2, 5, 16, 17, 64, 100, 128, large=(1024, 4096)),
        "softcap": option("softcap", None, 5.0, 1.0, 30.0, 50.0),
        "sinks": option("sinks", False, True),
        "sequences": count("the batch has {} sequences", 1, 2, 3, 5, 8, 17, large=(33, 64, 260)),
        "queries": count("a sequence has {} queries", 1, *_SEVERAL_QUERIES, large=(520, 1100)),
        "context": count(
            "a sequence has {} keys before its queries",
            *(0, 1, 7, 15, 16, 31, 63, 64, 100, 127, 255, 256, 511, 600, 1025),
            large=(2050, 4100, 8200, 33000, 66000),
        ),
    },
    _paged,
    _work_of_attention,
    contrasts=_edges_of_blocks,
    staged=with_far_caches,
    calls=26,
    aspects={
        "decode": {"queries": [1], "batch": ["alike", "ragged"]},
        "prefill": {"queries": range(2, 2**20), "batch": ["alike", "ragged"]},
        "mixed": {"queries": range(2, 2**20), "sequences": range(2, 2**20), "batch": ["mixed"]},
    },
)


def _splits(
    dtype: torch.dtype,
    splits: int,
    tokens: int,
    heads: int,
    dim: int,
    lse: str,
    empty: str,
    unwritten: str,
    return_lse: bool,
) -> Arguments:
    outputs = uniform(splits, tokens, heads, dim).to(dtype)
    spread, middle = {"far apart": (100, 0), "high": (3, 200), "low": (3, -200)}.get(lse, (3, 0))
    logarithms = uniform(splits, tokens, heads) * spread + middle
    is_empty = torch.zeros(splits, tokens, dtype=torch.bool)
    if empty in ("first", "last"):
        is_empty[0 if empty == "first" else -1] = splits > 1
    elif empty == "some":
        is_empty = torch.rand(splits, tokens) < 0.6
        is_empty[torch.randint(splits, (tokens,)), torch.arange(tokens)] = False
    elif empty == "all":
        is_empty[:, ::2] = True
    logarithms[is_empty] = -math.inf
    outputs[is_empty] = math.nan if unwritten == "nan" else 0
    outputs[:, is_empty.all(0)] = 0
    return {"outputs": placed(outputs), "lse": placed(logarithms), "return_lse": return_lse}


MERGE_ATTENTION = Contract(
    attention.merge_attention,
    {
        "dim": DIM,
        "heads": size("there are {} heads", 1, 2, 3, 8, 12, 32, large=(128,)),
        "lse": choice(
            "near",
            {
                "far apart": "one split outweighs the others",
                "high": "`lse` is near 200",
                "low": "`lse` is near -200",
            },
        ),
        "empty": choice(
            "none",
            {
                "first": "the first split is empty",
                "last": "the last split is empty",
                "some": "some splits of a token are empty",
                "all": "all splits of a token are empty",
            },
        ),
        "unwritten": choice("zeros", {"nan": "an empty split's output is NaN"}),
        "return_lse": option("return_lse", False, True),
        "tokens": TOKENS,
        "splits": count(
            "there are {} splits", 1, 2, 3, 4, 5, 8, 16, 17, 32, 64, 128, large=(129, 256)
        ),
    },
    _splits,
    work=lambda splits, tokens, heads, dim: (splits + 1) * tokens * heads * dim,
    aspects={"plain": {"empty": ["none"]}, "empty": {"empty": ["first", "last", "some", "all"]}},
    results=("the output", "the merged `lse`"),
)
