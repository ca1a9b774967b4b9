"""Checks what is not random in a random op: its range, its distribution, and a draw's effects."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from conformance.program.helpers import demand

Given = Mapping[str, Any]

# By Hoeffding's inequality, a sum of independent terms strays from its mean by more than this times
# the root of the sum of their squared ranges less than once in 10^12 times.
_HOEFFDING = math.sqrt(math.log(2e12) / 2)
_QUANTILES = (0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98)
_COARSE = 0.01  # A device may draw in 16 bits, which moves a probability by less than this.
_MOST_DRAWS = 2**20  # That are counted. More would show nothing that `_COARSE` does not hide.
_GROUPS = 8  # A kernel may get one block wrong, or one lane of each vector.
_MOST_WITH_EACH_BIT = 2**16  # Values. In a wider range, a device may scale a float that it drew.
_MOST_HEADS, _MOST_SCORES = 8, 2**22  # A head with more scores is the only one that is tried.
_HIDES_A_KEY = -1e4  # The least in size that models put in a mask.


def _groups(draws: Tensor) -> list[Tensor]:
    """Gives all of the draws, each stretch of them, and each lane."""
    draws = draws.flatten()[:: max(1, draws.numel() // _MOST_DRAWS) | 1]
    lanes = (draws[at::_GROUPS] for at in range(_GROUPS))
    return [each for each in (draws, *draws.tensor_split(_GROUPS), *lanes) if each.numel()]


def _demand_distribution(below: Tensor, up_to: Tensor) -> None:
    """Takes for each draw the probability of a smaller value, and of one that is no larger."""
    for lows, highs in zip(_groups(below), _groups(up_to), strict=True):
        room = _HOEFFDING / math.sqrt(lows.numel()) + _COARSE
        for share in _QUANTILES if room < 1 else ():
            demand((highs < share).double().mean() <= share + room, "too many draws are small")
            demand((lows > share).double().mean() <= 1 - share + room, "too many draws are large")


def _demand_continuous(
    drawn: Tensor, cdf: Callable[[Tensor], Tensor], low: Any = -math.inf, high: Any = math.inf
) -> None:
    """Each draw stands for the numbers that round to it, or to its neighbours."""
    limits = torch.finfo(drawn.dtype)
    values = drawn.double()
    demand(~values.isnan(), "a draw is NaN")
    values = values.clamp(limits.min, limits.max)
    rounding = 2 * limits.eps * values.abs() + limits.tiny
    demand((values + rounding >= low) & (values - rounding <= high), "a draw is out of range")
    above = cdf(values + rounding).where(drawn < math.inf, 1)
    _demand_distribution(cdf(values - rounding).where(drawn > -math.inf, 0), above)


def _demand_whole(drawn: Tensor, cdf: Callable[[Tensor], Tensor], low: Any, high: Any) -> None:
    values = drawn.double()
    rounding = values.abs() * torch.finfo(drawn.dtype).eps if drawn.is_floating_point() else 0
    rounding = (values * 0 + rounding).floor()  # A float dtype skips large integers.
    is_inside = (values + rounding >= low) & (values - rounding <= high)
    demand(is_inside & (values == values.round()), "a draw is out of range")
    _demand_distribution(cdf(values - rounding - 1), cdf(values + rounding))


def _parts(drawn: Tensor) -> Tensor:
    return torch.view_as_real(drawn) if drawn.is_complex() else drawn


def _wide(value: Any) -> Tensor:
    return torch.as_tensor(value, dtype=torch.float64)


def uniform(results: list[Tensor], given: Given) -> None:
    low, high = given.get("from", 0.0), given.get("to", 1.0)
    drawn = _parts(results[0])
    # A kernel may round the ends to its dtype before it draws.
    room = torch.finfo(drawn.dtype).eps * max(abs(low), abs(high))
    is_inside = (drawn.double() >= low - room * bool(low)) & (drawn.double() <= high + room)
    demand(is_inside, "a draw is out of range")
    if high - low > room / _COARSE:
        _demand_continuous(drawn, lambda x: ((x - low) / (high - low)).clamp(0, 1))


def normal(results: list[Tensor], given: Given) -> None:
    drawn, mean, deviation = results[0], _wide(given.get("mean", 0)), _wide(given.get("std", 1))
    if drawn.is_complex():  # Each part has half of the variance.
        drawn, deviation = drawn.real, deviation / math.sqrt(2)
    mean, deviation = (each.expand(drawn.shape) for each in (mean, deviation))
    is_usual = (mean.abs() + 10 * deviation) < torch.finfo(drawn.dtype).max
    drawn, mean, deviation = drawn[is_usual], mean[is_usual], deviation[is_usual]
    # No draw in 10^20 is ten deviations out.
    ends = mean - 10 * deviation, mean + 10 * deviation
    _demand_continuous(drawn, lambda x: torch.special.ndtr((x - mean) / deviation), *ends)


def log_normal(results: list[Tensor], given: Given) -> None:
    mean, deviation = given.get("mean", 1.0), given.get("std", 2.0)
    _demand_continuous(
        results[0], lambda x: torch.special.ndtr((x.clamp(min=0).log() - mean) / deviation), 0
    )


def exponential(results: list[Tensor], given: Given) -> None:
    rate = given.get("lambd", 1.0)
    _demand_continuous(results[0], lambda x: -torch.expm1(-rate * x.clamp(min=0)), 0)


def cauchy(results: list[Tensor], given: Given) -> None:
    median, width = given.get("median", 0.0), given.get("sigma", 1.0)
    _demand_continuous(results[0], lambda x: 0.5 + torch.atan((x - median) / width) / math.pi)


def gamma(results: list[Tensor], given: Given) -> None:
    shape = given["self"].double()
    _demand_continuous(results[0], lambda x: torch.special.gammainc(shape, x.clamp(min=0)), 0)


def dirichlet(results: list[Tensor], given: Given) -> None:
    drawn = results[0]
    room = 4 * drawn.shape[-1] * torch.finfo(drawn.dtype).eps
    demand(drawn >= 0, "a draw is out of range")
    demand((drawn.double().sum(-1) - 1).abs() <= room, "the draws of a row do not add up to 1")
    shapes = given["self"].double()
    _demand_mean(drawn[..., 0], shapes[..., 0] / shapes.sum(-1))
    # A share of a gamma total is itself gamma. Beyond these shapes, rounding hides that.
    is_usual = ((shapes >= 0.5) & (shapes <= 100)).all(-1) & (drawn.itemsize >= 4)
    drawn, shapes = drawn[is_usual], shapes[is_usual]
    totals = torch.ops.aten._standard_gamma(shapes.sum(-1), torch.Generator().manual_seed(2**40))
    gamma([drawn[:, 0] * totals], {"self": shapes[:, 0]})


def _demand_mean(shares: Tensor, means: Tensor) -> None:
    """Takes independent draws between 0 and 1."""
    errors, means = torch.broadcast_tensors(shares.double() - means, means)
    # Draws that got each other's probabilities are right on the whole.
    is_likelier = means > means.mean()
    for group in (*_groups(errors), errors[is_likelier], errors[~is_likelier]):
        room = _HOEFFDING * math.sqrt(group.numel()) + _COARSE * group.numel()
        strayed = float(group.sum())
        demand(abs(strayed) <= room, f"too many draws are {'large' if strayed > 0 else 'small'}")


def bernoulli(results: list[Tensor], given: Given) -> None:
    """With no `p`, the probabilities are in `self`."""
    drawn = results[0].double()
    chance = _wide(given["p"] if "p" in given else given["self"])
    is_possible = ((drawn == 0) & (chance < 1)) | ((drawn == 1) & (chance > 0))
    demand(is_possible, "a draw is not 0 or 1, or had no chance")
    _demand_mean(drawn, chance)


def binomial(results: list[Tensor], given: Given) -> None:
    drawn, count, chance = results[0].double(), given["count"].double(), given["prob"].double()
    demand((drawn >= 0) & (drawn <= count) & (drawn == drawn.round()), "a draw is out of range")
    _demand_mean(drawn / count.clamp(min=1), chance * (count > 0))


def geometric(results: list[Tensor], given: Given) -> None:
    _demand_whole(results[0], lambda k: 1 - (1 - given["p"]) ** k.clamp(min=0), 1, math.inf)


def poisson(results: list[Tensor], given: Given) -> None:
    rate = given["self"].double()
    _demand_whole(
        results[0],
        lambda k: torch.special.gammaincc(k.clamp(min=0) + 1, rate) * (k >= 0),
        0,
        math.inf,
    )


def integers(results: list[Tensor], given: Given) -> None:
    drawn = results[0]
    low, end = given.get("low", given.get("from", 0)), given.get("high", given.get("to"))
    if end is None and drawn.is_floating_point():  # It goes as far as the dtype holds each integer.
        end = 2 / torch.finfo(drawn.dtype).eps + 1
    elif end is None:
        end = 2 if drawn.dtype == torch.bool else torch.iinfo(drawn.dtype).max + 1
    count = float(end) - low
    _demand_whole(drawn, lambda k: ((k + 1 - low) / count).clamp(0, 1), low, float(end - 1))
    if count <= _MOST_WITH_EACH_BIT and (drawn.itemsize >= 4 and max(-low, end) <= 2**24):
        odd = (drawn.double() - low) % 2
        _demand_mean(odd, _wide(count // 2 / count))


def permutation(results: list[Tensor], given: Given) -> None:
    drawn = results[0]
    in_order = torch.arange(len(drawn)).to(drawn.dtype)
    demand(drawn.sort().values == in_order, "the result is no permutation")
    # Each pair of neighbours is as likely to fall as to rise.
    rises = drawn[1::2] > drawn[:-1:2][: len(drawn) // 2]
    _demand_mean(rises, _wide(0.5))


def multinomial(results: list[Tensor], given: Given) -> None:
    weights, drawn = torch.atleast_2d(given["self"].double(), results[0])
    demand((drawn >= 0) & (drawn < weights.shape[1]), "a draw is out of range")
    is_possible = weights.gather(1, drawn) > 0
    if not given.get("replacement"):
        demand(drawn.sort().values.diff() != 0, "an index is drawn twice")
        is_possible |= (weights > 0).sum(1, keepdim=True) < drawn.shape[1]  # They have run out.
        drawn = drawn[:, :1]  # The later draws depend on it.
    demand(is_possible, "an index with no weight is drawn")
    shares = weights / weights.sum(1, keepdim=True)
    up_to = shares.cumsum(1).gather(1, drawn)
    _demand_distribution(up_to - shares.gather(1, drawn), up_to)


def _demand_scaled(result: Tensor, source: Tensor, scale: Tensor, what: str) -> None:
    """The scale may be rounded to the result's dtype, and so may the product."""
    limits, exact = torch.finfo(result.dtype), source.double() * scale
    is_near = (result.double() - exact).abs() <= 2 * limits.eps * exact.abs() + limits.tiny
    is_special = ~(exact.abs() < limits.max * (1 - 2 * limits.eps))
    is_skipped = (scale == 0) & (result == 0)  # A kernel need not multiply a NaN that it drops.
    is_huge = ~(result.double().abs() < limits.max / 2)
    demand(is_near & ~is_special | is_special & (is_huge | is_skipped), what)


def dropout(results: list[Tensor], given: Given) -> None:
    result, mask = results
    kept = 1.0 if given["train"] is False else 1 - given["p"]
    scale = mask.double() / kept if kept else mask.double() * 0
    source = given["input"]
    if source.is_complex():
        result, source, scale = _parts(result), _parts(source), scale.unsqueeze(-1)
    _demand_scaled(result, source, scale, "the result is not the input times the mask over 1 - p")
    bernoulli([mask], {"p": kept})


def dropout_that_keeps(results: list[Tensor], given: Given) -> None:
    """The `p` of `_fused_dropout` is the chance that an element stays."""
    dropout(results, {"input": given["self"], "p": 1 - given["p"], "train": True})


def leaky_slopes(results: list[Tensor], given: Given) -> None:
    """The op `rrelu_with_noise` keeps the slopes that it has drawn in its argument `noise`."""
    (result, slopes), source = results, given["self"]
    _demand_scaled(result, source, slopes.double(), "the result is not the input times the noise")
    demand(slopes[source > 0] == 1, "a positive element has a slope")
    uniform(
        [slopes[source < 0]], {"from": given.get("lower", 1 / 8), "to": given.get("upper", 1 / 3)}
    )


def attention(results: list[Tensor], given: Given) -> None:
    """With dropout, attention and its gradients are right on average over the masks.

    Each is linear in the mask. So its product with the result of no dropout is a sum of independent
    terms, whose ranges autograd finds.
    """
    query, key, value = given["query"], given["key"], given["value"]
    upstream = [given[name] for name in ("grad_out", "grad_out_") if name in given]
    wanted = given.get("grad_input_mask", [True] * 3)[:3] if upstream else [True]
    found = {at: results[at] for at, is_wanted in enumerate(wanted) if is_wanted}
    bias = given.get("attn_mask", given.get("attn_bias"))
    bias = torch.zeros(1) if bias is None else bias if bias.is_floating_point() else bias.log()
    # Kernels differ on a query that sees no key.
    if not all(each.isfinite().all() for each in (query, key, value, *upstream, bias.amax(-1))):
        return
    if not (upstream and query.dtype == torch.float16):  # A scaled gradient may overflow.
        demand(all(each.isfinite().all() for each in found.values()), "a result is not finite")
    bias = bias.expand(*query.shape[:-1], key.shape[-2])
    are_alike = key.shape[:-3] == query.shape[:-3] and key.shape[:-1] == value.shape[:-1]
    if query.ndim < 3 or not are_alike or not bias.numel() or given["dropout_p"] == 1:
        return
    count = math.prod(key.shape[:-2])
    sums = torch.zeros(len(found), 3, dtype=torch.float64)
    for group in torch.linspace(0, count - 1, min(count, _MOST_HEADS)).long():
        place = torch.unravel_index(group, key.shape[:-2])

        def select_group(tensor: Tensor, place: Any = place) -> Tensor:
            """The heads that share a key stay together."""
            grouped: Tensor = tensor.unflatten(-3, (key.shape[-3], -1))
            return grouped[tuple(place)].double()

        operands = list(map(select_group, (query, key, value, bias, *upstream)))
        if upstream and operands[3].amax(-1).min() <= _HIDES_A_KEY:
            # A padded query sees no key. A fused kernel's logsumexp then rounds its scores away.
            continue
        sums += _attention_sums(operands, {i: select_group(t) for i, t in found.items()}, given)
        if operands[3].numel() > _MOST_SCORES:
            break
    for strayed, squared_ranges, size in sums.tolist():
        by_chance = _HOEFFDING * math.sqrt(squared_ranges) / (1 - given["dropout_p"])
        is_off = abs(strayed) > by_chance + 2 * _COARSE * size
        demand(not is_off, "the result is not right on average over the dropout")


def flash_attention(results: list[Tensor], given: Given) -> None:
    """Its causal mask puts the last query at the last key, and not the first at the first."""
    queries, keys = given["query"].shape[-2], given["key"].shape[-2]
    if given.get("is_causal") and queries != keys:
        is_seen = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
        given = {**given, "is_causal": False, "attn_mask": is_seen}
    attention(results, given)


def _attention_sums(operands: list[Tensor], found: dict[int, Tensor], given: Given) -> Tensor:
    """Gives each result's error along its mean, the terms' squared ranges, and the mean's size."""
    with torch.enable_grad():
        query, key, value = leaves = [each.detach().requires_grad_() for each in operands[:3]]
        scale = query.shape[-1] ** -0.5 if given.get("scale") is None else given["scale"]
        scores = query @ key.mT * scale + operands[3]
        if given.get("is_causal"):
            scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1).bool(), -math.inf)
        kept = torch.ones_like(scores, requires_grad=True)
        means = [(scores.softmax(-1) * kept) @ value]
        if len(operands) > 4:
            means = list(torch.autograd.grad(means, leaves, operands[4], create_graph=True))
        rows = []
        for at, result in found.items():
            mean = means[at]
            # Each row gets a like share, or a few that see few keys would outweigh the rest.
            squares = mean.detach().square().sum(-1, keepdim=True)
            along = (mean.detach() / (squares + squares.median())).nan_to_num(0, 0, 0)
            (ranges,) = torch.autograd.grad(mean, kept, along, retain_graph=True)
            terms = (result - mean) * along, ranges.square(), mean * along
            rows.append(torch.stack([each.sum() for each in terms]))
    return torch.stack(rows).detach()
