"""Makes the calls of the filter that comes before a token is sampled."""

import math

import torch

from conformance.oracles.contracts import sampling
from conformance.sources.contracts.contract import Arguments, Contract, choice, size
from conformance.sources.contracts.tensors import ROWS, TOKENS, placed, uniform, with_spikes


def _filtering(
    dtype: torch.dtype, tokens: int, vocabulary: int, values: str, rows: str, top_k: str, top_p: str
) -> Arguments:
    logits = torch.randn(tokens, vocabulary) * (0.1 if values == "flat" else 3)
    if values == "peaked":
        logits = with_spikes(logits, 60)
    elif values == "tied":
        logits = logits.round()
    elif values in ("high", "low"):
        logits += 100 if values == "high" else -100
    elif values == "masked":  # A grammar leaves half of the tokens, or only a few.
        left = torch.tensor([0.5, 4 / vocabulary])[torch.randint(2, (tokens, 1))]
        chances = torch.rand(tokens, vocabulary)
        logits[chances > torch.maximum(left, chances.amin(1, keepdim=True))] = -math.inf
    counts = {
        "one": torch.ones(tokens),
        "few": uniform(tokens, low=2, high=65),
        "many": uniform(tokens, low=vocabulary / 20, high=vocabulary),
        "all": torch.full((tokens,), vocabulary),
    }
    shares = {
        "usual": uniform(tokens, low=0.3, high=0.99),
        "tiny": 10 ** uniform(tokens, low=-9, high=-2),
        "one": torch.ones(tokens),
    }
    for table in counts, shares:  # Each request of a batch has settings of its own.
        listed = torch.stack(list(table.values()))
        table["mixed"] = listed[torch.randint(len(listed), (tokens,)), torch.arange(tokens)]
    return {
        "logits": placed(logits.to(dtype), rows, is_writable=True),
        "top_k": None if top_k == "none" else placed(counts[top_k].clamp(1, vocabulary).int()),
        "top_p": None if top_p == "none" else placed(shares[top_p]),
    }


TOP_K_TOP_P = Contract(
    sampling.top_k_top_p,
    {
        "vocabulary": size(
            "the vocabulary has {} entries",
            *(128, 7, 100, 1000, 1024, 4099, 32000, 50257),
            large=(128256, 151936, 262144),
        ),
        "values": choice(
            "random",
            {
                "peaked": "one logit is far from the others",
                "flat": "the logits are nearly equal",
                "tied": "some logits tie",
                "high": "the logits are near 100",
                "low": "the logits are near -100",
                "masked": "some logits are -inf",
            },
        ),
        "rows": ROWS,
        "top_k": choice(
            "none",
            {
                "few": "`top_k` is at most 64",
                "one": "`top_k` is 1",
                "many": "`top_k` is a large share of the vocabulary",
                "all": "`top_k` is the whole vocabulary",
                "mixed": "the tokens have very different `top_k`",
            },
            "top_k",
        ),
        "top_p": choice(
            "none",
            {
                "usual": "`top_p` is from 0.3 to 0.99",
                "tiny": "`top_p` is near 0",
                "one": "`top_p` is 1",
                "mixed": "the tokens have very different `top_p`",
            },
            "top_p",
        ),
        "tokens": TOKENS,
    },
    _filtering,
    work=lambda tokens, vocabulary: 4 * tokens * vocabulary,
    is_valid=lambda top_k, top_p: top_k != "none" or top_p != "none",
    aspects={},
    results=("the result", "the number of logits that each token keeps"),
    overwrites=("logits",),
)
