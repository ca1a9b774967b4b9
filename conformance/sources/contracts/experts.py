"""Makes the calls of a mixture of experts: of its routing, and of its products."""

import math

import torch

from conformance.oracles.contracts import experts as references
from conformance.sources.contracts.contract import Arguments, Contract, choice, option, size
from conformance.sources.contracts.layers import ACTIVATION
from conformance.sources.contracts.tensors import (
    PADDED,
    ROWS,
    TOKENS,
    placed,
    uniform,
    with_padding,
)

_EXPERTS = size(
    "there are {} experts", 8, 2, 4, 16, 32, 60, 64, 72, 128, 160, 256, 384, large=(512, 1024)
)
_TOP_K = size("`top_k` is {}", 1, 2, 3, 4, 6, 8, 10, large=(22,))
_GROUPS = (2, 1), (4, 2), (8, 3), (8, 4), (3, 2), (1, 1), (16, 4)


def _logits(
    dtype: torch.dtype,
    tokens: int,
    experts: int,
    top_k: int,
    values: str,
    rows: str,
    padded: bool,
    renormalize: bool,
    scoring: str,
    bias: str,
    groups: tuple[int, int] | None,
) -> Arguments:
    logits = uniform(tokens, experts) * 3
    if values == "tied":
        logits = logits.round()
    elif values == "equal":
        logits = logits[:, :1].repeat(1, experts)
    elif values == "peaked":  # The softmax of all the others underflows to zero.
        logits.scatter_(1, torch.randint(experts, (tokens, 1)), 120)
    elif values != "random":  # A sigmoid would be 0 or 1 throughout.
        logits += (100 if scoring == "softmax" else 4) * (1 if values == "high" else -1)
    spread = min(2 / experts, 0.2) if scoring == "softmax" else 0.2
    biases = uniform(experts) * spread + {"negative": -2, "large": 10}.get(bias, 0)
    return {
        "logits": placed(with_padding(logits.to(dtype), padded), rows),
        "top_k": top_k,
        "renormalize": renormalize,
        "scoring": scoring,
        "bias": None if bias == "none" else placed(biases),
        **dict(zip(("groups", "top_groups"), groups or (None, None), strict=True)),
    }


def _can_route(experts: int, top_k: int, groups: tuple[int, int] | None) -> bool:
    runs, top_groups = groups or (1, 1)
    return experts % runs == 0 and experts >= 2 * runs and top_k <= experts // runs * top_groups


MOE_ROUTING = Contract(
    references.moe_routing,
    {
        "experts": _EXPERTS,
        "top_k": _TOP_K,
        "values": choice(
            "random",
            {
                "tied": "some logits tie",
                "equal": "all logits of a token are equal",
                "peaked": "one logit is far above the others",
                "high": "all logits are large",
                "low": "all logits are negative",
            },
        ),
        "rows": ROWS,
        "padded": PADDED,
        "renormalize": option("renormalize", False, True),
        "scoring": choice("softmax", {"sigmoid": 'the scoring is "sigmoid"'}, "scoring"),
        "bias": choice(
            "none",
            {
                "small": "the bias is near 0",
                "negative": "the bias is negative",
                "large": "the bias is near 10",
            },
            "bias",
        ),
        "groups": choice(
            None,
            {each: "`groups` is {} and `top_groups` is {}".format(*each) for each in _GROUPS},
            *("groups", "top_groups"),
        ),
        "tokens": TOKENS,
    },
    _logits,
    work=lambda tokens, experts: 4 * tokens * experts,
    is_valid=_can_route,
    results=(
        "the weights",
        "the experts",
        "the number of times that each token picks each expert",
        "each weight divided by the right one",
    ),
)


def _matrices(experts: int, rows: int, columns: int, values: str) -> torch.Tensor:
    """Each gives results of about the size of its inputs."""
    if values in (
        "sparse",
        "large",
    ):  # With two terms in a sum, one that is dropped or misplaced shows.
        terms = uniform(experts, rows, 2, low=0.5, high=1.5)
        at = torch.randint(columns, terms.shape)
        at[:, 0, 0] = columns - 1
        return torch.zeros(experts, rows, columns).scatter(2, at, terms)
    if values == "positive":  # Nothing cancels, so the bound is a small share of the result.
        sizes = uniform(experts, rows, 1, low=1, high=4) / columns
        return uniform(experts, rows, columns, low=0) * sizes
    return uniform(experts, rows, columns) * 2 / math.sqrt(columns)


def _routed_tokens(
    dtype: torch.dtype,
    tokens: int,
    experts: int,
    top_k: int,
    hidden: int,
    inner: int,
    load: str,
    remote: str,
    values: str,
    rows: str,
    padded: bool,
    activation: str,
    gate_up_bias: bool,
    down_bias: bool,
) -> Arguments:
    liking = torch.rand(tokens, experts)
    if load == "few":
        liking[:, torch.randperm(experts)[:top_k]] += 1
    elif load == "uneven":
        liking += torch.rand(experts)
        liking[0, -1] = 2  # A wrong guard drops the last expert.
    picked = liking.topk(top_k).indices.int()
    if remote != "none":
        picked[picked % 2 == 0 if remote == "some" else picked >= 0] = -1
    x = uniform(tokens, hidden, low=0 if values == "positive" else -1)
    x = (8 * x if values == "large" else x).to(dtype)
    biases = [uniform(experts, width, low=0).to(dtype) for width in (2 * inner, hidden)]
    return {
        "x": placed(with_padding(x, padded), rows, is_writable=True),
        "gate_up": placed(_matrices(experts, 2 * inner, hidden, values).to(dtype)),
        "down": placed(_matrices(experts, hidden, inner, values).to(dtype)),
        "weights": placed(uniform(tokens, top_k, low=0.1)),
        "experts": placed(picked),
        "activation": activation,
        "gate_up_bias": placed(biases[0]) if gate_up_bias else None,
        "down_bias": placed(biases[1]) if down_bias else None,
    }


MOE_EXPERTS = Contract(
    references.moe_experts,
    {
        "experts": _EXPERTS,
        "top_k": _TOP_K,
        "hidden": size("`hidden` is {}", 64, 32, 96, 128, 200, 256, 512, large=(2880, 7168)),
        "inner": size("`inner` is {}", 32, 16, 64, 88, 128, 192, 352, large=(1408, 2880)),
        "load": choice(
            "even",
            {"uneven": "the experts' loads are uneven", "few": "a few experts get every token"},
        ),
        "remote": choice("none", {"some": "some experts are -1", "all": "all experts are -1"}),
        "values": choice(
            "sparse",
            {
                "positive": "all values are positive",
                "dense": "the matrices have no zeros",
                "large": "the gates reach 20",
            },
        ),
        "rows": ROWS,
        "padded": PADDED,
        "activation": ACTIVATION,
        "gate_up_bias": option("gate_up_bias", False, True),
        "down_bias": option("down_bias", False, True),
        "tokens": TOKENS,
    },
    _routed_tokens,
    work=lambda tokens, experts, top_k, hidden, inner: (
        experts * hidden * inner // 2 + tokens * (experts + top_k * (hidden + 2 * inner))
    ),
    is_valid=lambda experts, top_k: top_k <= experts,
    aspects={"plain": {"remote": ["none"]}, "remote": {"remote": ["some", "all"]}},
    overwrites=("x",),
    calls=33,
)
