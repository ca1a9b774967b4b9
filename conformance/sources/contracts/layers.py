"""Makes the calls of the kernels that treat each token alone, between a model's products."""

import math

import torch

from conformance.oracles.contracts import layers
from conformance.sources.contracts.caches import DIM, KV_HEADS
from conformance.sources.contracts.contract import Arguments, Contract, choice, count, option, size
from conformance.sources.contracts.tensors import (
    PADDED,
    ROWS,
    TOKENS,
    placed,
    uniform,
    with_padding,
    with_spikes,
)

_HIDDEN = size(
    "`hidden` is {}",
    *(128, 8, 64, 96, 384, 768, 769, 896, 1000, 1024, 2880, 4096, 5120, 7168, 8200),
    large=(18944, 32768, 66048),
)
_OF_EACH_TOKEN = {"hidden": _HIDDEN, "rows": ROWS, "padded": PADDED}
ACTIVATION = choice(
    "silu",
    {"gelu": 'the activation is "gelu"', "gelu_tanh": 'the activation is "gelu_tanh"'},
    "activation",
)


def _elements(tokens: int, hidden: int) -> int:
    return 2 * tokens * hidden


def _rotation(
    dtype: torch.dtype,
    tokens: int,
    group: int,
    kv_heads: int,
    dim: int,
    rotated: float,
    most_positions: int,
    order: str,
    rows: str,
    padded: bool,
    interleaved: bool,
) -> Arguments:
    if order == "in order":
        most_positions = max(most_positions, tokens)
        positions = torch.arange(tokens)
    else:
        positions = torch.randint(most_positions, (tokens,))
        positions[tokens // 2] = most_positions - 1
    # With angles at random, each wrong row or column of the tables shows.
    angles = uniform(most_positions, int(dim * rotated) // 2) * math.pi
    query, key = (
        with_padding(uniform(tokens, heads, dim).to(dtype), padded)
        for heads in (group * kv_heads, kv_heads)
    )
    return {
        "query": placed(query, rows, is_writable=True),
        "key": placed(key, rows, is_writable=True),
        "positions": placed(positions),
        "cos": placed(angles.cos().to(dtype)),
        "sin": placed(angles.sin().to(dtype)),
        "interleaved": interleaved,
    }


ROTARY_EMBEDDING = Contract(
    layers.rotary_embedding,
    {
        "dim": DIM,
        "kv_heads": KV_HEADS,
        "group": size("the query has {} times the key's heads", 1, 2, 3, 4, 7, 8, large=(128,)),
        "rotated": choice(
            1.0, {0.5: "half of each head is rotated", 0.25: "a quarter of each head is rotated"}
        ),
        "order": choice("in order", {"scattered": "the positions do not count up from 0"}),
        "rows": ROWS,
        "padded": PADDED,
        "interleaved": option("interleaved", False, True),
        "tokens": TOKENS,
        "most_positions": count(
            "the tables have {} positions", 2, 9, 300, 2100, large=(33000, 66000, 132000)
        ),
    },
    _rotation,
    work=lambda tokens, group, kv_heads, dim, most_positions: (
        (tokens * (group + 1) * kv_heads + most_positions // 2) * dim
    ),
    results=("the query", "the key"),
    overwrites=("query", "key"),
)


def _norm(
    dtype: torch.dtype,
    tokens: int,
    hidden: int,
    values: str,
    eps: float,
    rows: str,
    padded: bool,
    residual: bool,
    weight_offset: float,
) -> Arguments:
    x, added = uniform(2, tokens, hidden) * uniform(tokens, 1, low=0.3, high=3)
    if values == "spiked":
        x = with_spikes(x, 10 * math.sqrt(hidden))
    elif values == "zero":
        x[::2] = added[::2] = 0
    elif values != "random":
        x, added = (each * (300 if values == "large" else math.sqrt(eps)) for each in (x, added))
    return {
        "x": placed(with_padding(x.to(dtype), padded), rows, is_writable=True),
        "weight": placed(uniform(hidden, low=-2, high=2).to(dtype)),
        "eps": eps,
        "residual": placed(added.to(dtype), is_writable=True) if residual else None,
        "weight_offset": weight_offset,
    }


RMS_NORM = Contract(
    layers.rms_norm,
    {
        **_OF_EACH_TOKEN,
        "values": choice(
            "random",
            {
                "spiked": "one element outweighs the rest of its row",
                "small": "the values are so small that `eps` matters",
                "large": "the values are in the hundreds",
                "zero": "a row is all zeros",
            },
        ),
        "eps": choice(1e-6, {1e-5: "`eps` is 1e-5", 0.01: "`eps` is 0.01"}),
        "residual": option("residual", False, True),
        "weight_offset": option("weight_offset", 0.0, 1.0),
        "tokens": TOKENS,
    },
    _norm,
    _elements,
    results=("the result", "the sum with the residual"),
    overwrites=("x", "residual"),
)


def _gates(
    dtype: torch.dtype,
    tokens: int,
    hidden: int,
    values: str,
    rows: str,
    padded: bool,
    activation: str,
    limit: float | None,
) -> Arguments:
    spans = {"random": (4, 4), "small": (0.01, 4), "large": (20, 20), "huge": (2000, 10)}
    x = torch.cat([uniform(tokens, hidden) * span for span in spans[values]], 1).to(dtype)
    return {"x": placed(with_padding(x, padded), rows), "activation": activation, "limit": limit}


GATED_ACTIVATION = Contract(
    layers.gated_activation,
    {
        **_OF_EACH_TOKEN,
        "values": choice(
            "random",
            {
                "small": "the gates are near zero",
                "large": "the values reach 20",
                "huge": "the gates are in the thousands",
            },
        ),
        "activation": ACTIVATION,
        "limit": option("limit", None, 1.5, 7.0),
        "tokens": TOKENS,
    },
    _gates,
    _elements,
)


def _to_quantize(
    dtype: torch.dtype,
    tokens: int,
    hidden: int,
    target: torch.dtype,
    values: str,
    rows: str,
    padded: bool,
    group_size: int | None,
    power_of_two: bool,
    scale: bool,
) -> Arguments:
    shape, largest = (tokens, hidden // (group_size or hidden)), layers.largest_of(target)
    groups = uniform(*shape, group_size or hidden)
    if values == "spiked":
        groups = with_spikes(groups, 8)
    elif values == "negative":
        groups = -groups.abs()
    elif values == "zero":
        groups.flatten(0, 1)[::2] = 0
    peaks = groups.abs().amax(-1, keepdim=True).clamp(min=1e-9)
    # Kernels put a floor under their scales, each at another height. These lie above all of them.
    low, high = {"small": (-7.3, -5), "huge": (0, 12)}.get(values, (-3, 5))
    sizes = uniform(*shape, 1, low=low, high=high)  # The logarithm of each group's peak.
    exponents = sizes - math.log2(largest)
    if power_of_two:  # Rounding must not decide which power it is.
        sizes += 0.2 * ((exponents - exponents.round()).abs() < 0.05)
    wanted = largest * exponents.round().exp2() if values == "exact" else sizes.exp2()
    groups = groups / peaks * wanted
    x = groups.flatten(1).to(dtype)
    # Some values are then too large for the target.
    fixed = (0.6 * x.float().abs().max().clamp(min=0.01) / largest).reshape(1)
    return {
        "x": placed(with_padding(x, padded), rows),
        "target": target,
        "group_size": group_size,
        "power_of_two": power_of_two,
        "scale": placed(fixed) if scale else None,
    }


QUANTIZE = Contract(
    layers.quantize,
    {
        **_OF_EACH_TOKEN,
        "target": choice(torch.int8, {torch.float8_e4m3fn: "the target is float8"}),
        "values": choice(
            "random",
            {
                "spiked": "one element outweighs the rest of its group",
                "negative": "all values are negative",
                "zero": "a group is all zeros",
                "small": "a group's values are below 0.03",
                "exact": "a scale is exactly a power of two",
                "huge": "the values are in the thousands",
            },
        ),
        "group_size": option("group_size", None, 128, 64, 32, 16, 256, 512),
        "power_of_two": option("power_of_two", False, True),
        "scale": option("scale", False, True),
        "tokens": TOKENS,
    },
    _to_quantize,
    _elements,
    is_valid=lambda hidden, group_size, power_of_two, scale: (
        hidden % (group_size or 1) == 0 and not (scale and (group_size or power_of_two))
    ),
    aspects={"int8": {"target": [torch.int8]}, "float8": {"target": [torch.float8_e4m3fn]}},
    results=("the quantized tensor", "the scales"),
)
