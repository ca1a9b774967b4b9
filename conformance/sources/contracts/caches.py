"""Makes paged KV caches, and the calls that write to them."""

import math

import torch

from conformance.oracles.contracts import attention
from conformance.program.data import (
    Method,
    Node,
    Operator,
    Program,
    Ref,
    Shape,
    TensorSpec,
    View,
    substituted,
)
from conformance.sources.contracts.contract import (
    Arguments,
    Contract,
    Kind,
    Setup,
    Trait,
    choice,
    count,
    size,
)
from conformance.sources.contracts.tensors import (
    ROWS,
    TOKENS,
    dense_strides,
    in_buffer,
    margin_for,
    placed,
    uniform,
    whole_number,
)
from conformance.variations.layouts import decoys

DIM = size("the head size is {}", 64, 32, 80, 96, 112, 128, 160, 192, 256, large=(320, 512, 576))
KV_HEADS = size("there are {} KV heads", 1, 2, 3, 4, 8, large=(40,))
_LAYOUTS = {
    "heads first": "the heads of a cache lie outside its slots in memory",
    "interleaved": "the key and value caches take turns in one buffer",
    "padded": "a cache has gaps after its heads and blocks",
    "unlike": "the key and value caches have different strides",
}
_FAR = {"far": "a block lies 2**31 elements into its cache"}
_BLOCKS_IF_FAR = 34  # The last two lie past 2**31 elements, and so add a thirtieth to the memory.
CACHE_TRAITS = {
    "dim": DIM,
    "kv_heads": KV_HEADS,
    "block_size": size(
        "the block size is {}", 16, 1, 8, 32, 48, 64, 128, 256, large=(192, 544, 2048)
    ),
    "cache": Trait(Kind.CHOICE, ("dense", *_LAYOUTS), _LAYOUTS | _FAR, far=tuple(_FAR)),
    "unowned": choice(
        "zeros",
        {
            "stale": "slots that no sequence owns hold numbers",
            "nan": "slots that no sequence owns hold NaN",
        },
    ),
    "rows": ROWS,
    "blocks": count("the cache has {} blocks", 1, 10, 40, 300, large=(4100, 33000, 66000)),
}


def unowned_cache(shape: Shape, unowned: str, dtype: torch.dtype) -> torch.Tensor:
    """Makes a cache that no sequence has written to."""
    if unowned == "stale":  # A short pattern, so that a repro script stays small.
        pattern = uniform(127, low=-9, high=9).to(dtype)
        return pattern.repeat(math.prod(shape) // len(pattern) + 1)[: math.prod(shape)].view(shape)
    return torch.full(shape, math.nan if unowned == "nan" else 0, dtype=dtype)


def laid_out(keys: torch.Tensor, values: torch.Tensor, cache: str) -> dict[str, TensorSpec]:
    shape, (_, block_size, kv_heads, dim) = tuple(keys.shape), keys.shape
    dense, wide = dense_strides(shape), dim + 16
    if cache == "interleaved":
        strides = (2 * dense[0], *dense[1:])
        views = [View(shape, strides, margin_for(strides) + at * dense[0]) for at in range(2)]
        buffers = [decoys(views[1].span + views[0].offset, keys.dtype)] * 2
    else:
        by_name = {
            "dense": dense,
            "far": dense,  # They are spread out on the device.
            "heads first": (dense[0], dim, block_size * dim, 1),
            "padded": ((block_size + 1) * kv_heads * wide, kv_heads * wide, wide, 1),
        }
        names = ("heads first", "padded") if cache == "unlike" else (cache, cache)
        views = [View(shape, by_name[name], margin_for(by_name[name])) for name in names]
        buffers = [decoys(view.span + view.offset, keys.dtype) for view in views]
    specs = map(in_buffer, (keys, values), buffers, views)
    return dict(zip(("key_cache", "value_cache"), specs, strict=True))


def fewest_blocks(blocks: int, cache: str) -> int:
    return max(blocks, _BLOCKS_IF_FAR) if cache == "far" else blocks


def spread_out(key_cache: torch.Tensor, value_cache: torch.Tensor) -> list[torch.Tensor]:
    """Copies the caches into one buffer, where their last two blocks lie past 2**31 elements.

    The memory between the blocks is never touched.
    """
    blocks, block = len(key_cache), key_cache[0].numel()
    stride = (2**31 // (blocks - 2) // 256 + 1) * 256
    buffer = key_cache.new_empty((blocks - 1) * stride + 2 * block)
    strides = stride, *key_cache.stride()[1:]
    pairs = enumerate((key_cache, value_cache))
    return [buffer.as_strided(cache.shape, strides, at * block).copy_(cache) for at, cache in pairs]


def with_far_caches(program: Program, setup: Setup) -> Program:
    """Has the kernel get caches that are spread out, and brings back what it writes to them."""
    if setup["cache"] != "far":
        return program
    names = "key_cache", "value_cache"
    far = {name: Node(Operator("[]"), (Ref("far"), at)) for at, name in enumerate(names)}
    before = Node(spread_out, tuple(map(Ref, names)), name="far")
    after = (Node(Method("copy_"), (Ref(name), far[name])) for name in names)
    return program._replace(nodes=(before, substituted(program.call, far), *after))


def _write(
    dtype: torch.dtype,
    tokens: int,
    kv_heads: int,
    dim: int,
    block_size: int,
    blocks: int,
    cache: str,
    unowned: str,
    rows: str,
    order: str,
    padding: str,
    values: str,
) -> Arguments:
    blocks = max(fewest_blocks(blocks, cache), -(-tokens // block_size) + (order != "in order"))
    slots, last = torch.arange(tokens), blocks * block_size - 1
    if order == "in order":
        slots += last + 1 - tokens - (-tokens % block_size)
    elif order == "runs":
        slots += whole_number(0, block_size - 1)
        slots = torch.randperm(blocks)[slots // block_size] * block_size + slots % block_size
    else:  # The first slot and the last are among them, since a wrong guard drops those.
        slots = torch.cat([torch.tensor([last, 0]), 1 + torch.randperm(last - 1)])[:tokens]
        slots = slots[torch.randperm(tokens)]
    if padding == "at the end":
        slots[tokens // 2 :] = -1
    elif padding == "anywhere":
        slots[torch.randperm(tokens)[: tokens // 3 + 1]] = -1

    key, value = uniform(2, tokens, kv_heads, dim).to(dtype)
    if values == "extreme":
        limits = torch.finfo(dtype)
        extremes = torch.tensor([limits.max, limits.min, limits.tiny, math.inf, -0.0], dtype=dtype)
        for each in key, value:
            each[..., ::3] = extremes[torch.randint(len(extremes), each[..., ::3].shape)]
    caches = (unowned_cache((blocks, block_size, kv_heads, dim), unowned, dtype) for _ in range(2))
    return {
        "key": placed(key, rows),
        "value": placed(value, "dense" if order == "runs" else rows),  # Rotary copies only one.
        **laid_out(next(caches), next(caches), cache),
        "slots": placed(slots),
    }


WRITE_KV_CACHE = Contract(
    attention.write_kv_cache,
    {
        **CACHE_TRAITS,
        "order": choice(
            "in order",
            {"runs": "the tokens fill shuffled blocks", "scattered": "the slots are scattered"},
        ),
        "padding": choice(
            "none",
            {"at the end": "the last slots are -1", "anywhere": "a slot among the others is -1"},
        ),
        "values": choice("random", {"extreme": "some values are huge, tiny or infinite"}),
        "tokens": TOKENS,
    },
    _write,
    work=lambda tokens, blocks, block_size, kv_heads, dim: (
        (tokens + max(blocks * block_size, tokens + block_size)) * kv_heads * dim
    ),
    aspects={"plain": {"padding": ["none"]}, "padding": {"padding": ["at the end", "anywhere"]}},
    results=(),
    staged=with_far_caches,
    overwrites=("key_cache", "value_cache"),
)
