"""Random ops, judged by distribution, independence and seeding. The values are the device's own.

Each statistical test blames a correct device with a probability below `FALSE_ALARM`, by an
inequality that holds for any distribution and any sample size.
"""

import math
from collections.abc import Callable
from itertools import product
from typing import Any

import pytest
import torch
from torch import Tensor

from conformance.api import Device, assert_same
from conformance.suites.common.families import FLOATS, each_dtype, each_op, float32_for_smoke
from conformance.torchapi.overloads import needed_parameters, overloads_of

FALSE_ALARM = 1e-10
COUNT = 2**17
WEIGHTS = [0.0, 1.0, 2.0, 0.0, 5.0]
DRAWS = """rand rand_like uniform randn randn_like normal log_normal exponential cauchy geometric
    bernoulli poisson randint randint_like multinomial"""


def normal_cdf(x: Tensor, mean: float = 0, std: float = 1) -> Tensor:
    return torch.special.ndtr((x - mean) / std)  # type: ignore[no-any-return]


# The probability of a value of at most x.
CDFS: dict[str, Callable[[Tensor], Tensor]] = {
    "rand": lambda x: x.clamp(0, 1),
    "rand_like": lambda x: x.clamp(0, 1),
    "uniform": lambda x: ((x + 3) / 8).clamp(0, 1),
    "randn": normal_cdf,
    "randn_like": normal_cdf,
    "normal": lambda x: normal_cdf(x, 3, 2),
    "log_normal": lambda x: normal_cdf(x.clamp(min=0).log(), 1, 0.5),
    "exponential": lambda x: 1 - (-4 * x.clamp(min=0)).exp(),
    "cauchy": lambda x: 0.5 + ((x - 1) / 2).atan() / math.pi,
    "geometric": lambda x: 1 - 0.7 ** x.floor().clamp(min=0),
    "bernoulli": lambda x: 0.75 * (x >= 0) + 0.25 * (x >= 1),
    "poisson": lambda x: torch.igammac(x.floor().clamp(min=0) + 1, torch.tensor(12.0)) * (x >= 0),
    "randint": lambda x: ((x.floor() + 6) / 100).clamp(0, 1),
    "randint_like": lambda x: ((x.floor() + 6) / 100).clamp(0, 1),
    "multinomial": lambda x: ((x >= 1) + 2 * (x >= 2) + 5 * (x >= 4)) / 8,
}


def drawn(device: Device, op: str, dtype: torch.dtype, count: int = COUNT) -> Tensor:
    blank, made = torch.zeros(count, dtype=dtype), {"dtype": dtype, "device": device.card}
    calls: dict[str, tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]] = {
        "rand": (torch.rand, (count,), made),
        "rand_like": (torch.rand_like, (blank,), {}),
        "uniform": (Tensor.uniform_, (blank, -3, 5), {}),
        "randn": (torch.randn, (count,), made),
        "randn_like": (torch.randn_like, (blank,), {}),
        "normal": (torch.normal, (blank + 3, blank + 2), {}),
        "log_normal": (Tensor.log_normal_, (blank, 1, 0.5), {}),
        "exponential": (Tensor.exponential_, (blank, 4), {}),
        "cauchy": (Tensor.cauchy_, (blank, 1, 2), {}),
        "geometric": (Tensor.geometric_, (blank, 0.3), {}),
        "bernoulli": (torch.bernoulli, (blank + 0.25,), {}),
        "poisson": (torch.poisson, (blank + 12,), {}),
        "randint": (torch.randint, (-5, 95, (count,)), made),
        "randint_like": (torch.randint_like, (blank, -5, 95), {}),
        "multinomial": (torch.multinomial, (torch.tensor(WEIGHTS, dtype=dtype), count, True), {}),
    }
    function, args, kwargs = calls[op]
    values = device.draw(function, *args, **kwargs)
    wanted = torch.int64 if op == "multinomial" else dtype
    assert (values.dtype, values.shape) == (wanted, (count,)), (
        f"got {values.dtype}{list(values.shape)}"
    )
    return values


def seed_the_device() -> int:
    seed = int(torch.randint(2**31, ()))
    torch.manual_seed(seed)
    return seed


def margin(count: int) -> float:
    """For a mean of values from 0 to 1 (Hoeffding), and for a whole CDF (Dvoretzky et al.)."""
    return math.sqrt(math.log(2 / FALSE_ALARM) / (2 * count))


def assert_follows(values: Tensor, cdf: Callable[[Tensor], Tensor]) -> None:
    """Each value may have been rounded by an ulp, and near 0 by as much as near 2."""
    eps = torch.finfo(values.dtype).eps if values.is_floating_point() else 1e-12
    x = values.double().sort().values
    assert not x.isnan().any(), "some values are NaN"
    x = x.clamp(-1e12, 1e12)  # A Cauchy value may overflow float16.
    slack = eps * (x.abs() + 2)
    above, below = cdf(x + slack), cdf(x - slack)
    assert (above > 0).all() and (below < 1).all(), f"values run from {x[0]} to {x[-1]}"
    shares = torch.arange(len(x) + 1) / len(x)
    gap = max((shares[1:] - above).max(), (below - shares[:-1]).max())
    assert gap <= margin(len(x)), f"the distribution is off by {gap:.3f} at some value"


def assert_independent(first: Tensor, second: Tensor, threshold: float, what: str) -> None:
    a, b = (first > threshold).double(), (second > threshold).double()
    covariance = abs((a * b).mean() - a.mean() * b.mean())
    assert covariance <= 3 * margin(len(a)), f"{what} are related (covariance {covariance:.3f})"


@each_op(DRAWS)
@each_dtype(*FLOATS, torch.float64)
@float32_for_smoke
def test_distribution(device: Device, op: str, dtype: torch.dtype) -> None:
    seed_the_device()
    values = drawn(device, op, dtype)
    assert_follows(values, CDFS[op])
    assert op == "cauchy" or values.isfinite().all(), "some values are infinite"
    # Short tensors, and the tail of a long one, have code of their own.
    assert_follows(
        torch.cat([drawn(device, op, dtype, n)[-7:] for n in (7, 15, 23) * 40]), CDFS[op]
    )


@each_op(DRAWS)
def test_independence(device: Device, op: str) -> None:
    seed_the_device()
    grid = torch.arange(-10, 100, 0.125, dtype=torch.float64)
    middle = float(grid[(CDFS[op](grid) - 0.5).abs().argmin()])
    values = drawn(device, op, torch.float32)
    assert_independent(values, drawn(device, op, torch.float32), middle, "two calls")
    for lag in (2**power for power in range(17)):  # Each value is in one pair only.
        first, second = values.view(-1, 2, lag).unbind(1)
        assert_independent(first.flatten(), second.flatten(), middle, f"values {lag} apart")


@each_op(DRAWS)
def test_seeding(device: Device, op: str) -> None:
    device.require("rng_state")
    seed = seed_the_device()
    first = drawn(device, op, torch.float32, 1000)
    torch.manual_seed(seed)
    assert_same(drawn(device, op, torch.float32, 1000), first)
    torch.manual_seed(seed + 1)
    assert not torch.equal(drawn(device, op, torch.float32, 1000), first), "the seed is ignored"


def call_overload(overload: Any, blank: Tensor) -> Tensor:
    """Draws values of the shape of `blank`, and with its layout wherever the op takes a tensor."""
    given: dict[str, Any] = {"size": list(blank.shape), "device": blank.device, "generator": None}
    given |= {"dtype": blank.dtype}
    given |= {"low": 0, "from": 0, "high": 200, "to": 200, "p": 0.5, "mean": 0.0, "std": 1.0}
    arguments = {}
    for name, kind in needed_parameters(overload).items():
        if kind != "Tensor":
            arguments[name] = given.get(name, True)
        elif name == "high":  # It is a number, which must be on the CPU.
            arguments[name] = torch.tensor(given[name])
        else:
            dtype = (
                torch.bool if name == "out1" else blank.dtype
            )  # It is for the mask of a dropout.
            like = torch.empty_strided(
                blank.shape, blank.stride(), dtype=dtype, device=blank.device
            )
            arguments[name] = like.fill_(0.5)
    result = overload(**arguments)
    drawn: Tensor = result[0] if isinstance(result, tuple) else result
    return drawn.cpu()


@each_op(DRAWS.replace("multinomial", "random native_dropout"))
@pytest.mark.level("standard")
def test_every_overload(device: Device, op: str) -> None:
    """At each rank and in each layout, a seed repeats it, and no slice repeats another."""
    device.require("eager")
    for rank, dtype in product(range(1, 7), (torch.float32, torch.bfloat16)):
        # A slice has over 100 random bits, so two never agree by chance.
        shape = (*(2, 3, 1, 2, 2)[: rank - 1], 256)
        for layout, blank in layouts_of(shape, dtype, device.card).items():
            for overload in overloads_of(op):
                what = f"{overload} of a {layout} {dtype} tensor of shape {shape}"
                seed = seed_the_device()
                first = call_overload(overload, blank)
                slices = first.reshape(-1, 128)
                assert len(slices.unique(dim=0)) == len(slices), f"{what} repeats a slice"
                again = call_overload(overload, blank)
                assert not torch.equal(again, first), f"{what} gives the same values twice"
                if device.has("rng_state") or device.type == "cpu":
                    torch.manual_seed(seed)
                    again = call_overload(overload, blank)
                    assert torch.equal(again, first), f"{what} does not follow the seed"


def layouts_of(shape: tuple[int, ...], dtype: torch.dtype, card: str) -> dict[str, Tensor]:
    def empty(*sizes: int) -> Tensor:
        return torch.empty(sizes, dtype=dtype, device=card)

    layouts = {
        "contiguous": empty(*shape),
        "transposed": empty(*shape[::-1]).permute(*reversed(range(len(shape)))),
        "strided": empty(*shape, 2)[..., 0],
    }
    if len(shape) > 2:
        layouts["channels-last"] = empty(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
    return layouts


@each_op("randint")
@pytest.mark.parametrize("bits", [8, 25, 40, 62])
def test_wide_ranges(device: Device, op: str, bits: int) -> None:
    """A draw through float32 leaves the low bits zero, and one of 32 bits the high ones."""
    seed_the_device()
    values = device.draw(torch.randint, 0, 2**bits, (COUNT,), device=device.card)
    assert values.min() >= 0 and values.max() < 2**bits, "some values are out of range"
    for bit in range(bits):
        share = ((values >> bit) & 1).double().mean()
        assert abs(share - 0.5) <= margin(COUNT), f"bit {bit} is set in {share:.1%} of the values"


@each_op("randperm multinomial")
@pytest.mark.parametrize("length", [2, 257, 65537])
def test_without_replacement(device: Device, op: str, length: int) -> None:
    seed_the_device()
    if op == "randperm":
        order = device.draw(torch.randperm, length, device=device.card)
    else:  # It must never draw the last, whose weight is zero.
        order = device.draw(torch.multinomial, (torch.arange(length + 1) < length).float(), length)
    assert_same(order.sort().values, torch.arange(length))
    # The inequality holds without replacement too.
    share = (order[: length // 2] < length // 2).double().mean()
    assert abs(share - 0.5) <= margin(length // 2) + 1 / length, "the order is not shuffled"
    for lag in (1, 2, 64):
        first, second = order[: length // (2 * lag) * 2 * lag].view(-1, 2, lag).unbind(1)
        if count := first.numel():
            rises = (first < second).double().mean()
            assert abs(rises - 0.5) <= margin(count), f"{rises:.0%} of values {lag} apart rise"


@each_op("multinomial")
@pytest.mark.level("standard")
@pytest.mark.parametrize("replacement", [False, True])
def test_one_sample_or_many_classes(device: Device, op: str, replacement: bool) -> None:
    """A language model draws one token for each row, from a vocabulary of over 2^16."""
    seed_the_device()
    weights = torch.tensor(WEIGHTS).repeat(2**14, 1)
    assert_follows(device.draw(torch.multinomial, weights, 1, replacement).flatten(), CDFS[op])
    weights = torch.zeros(2, 2**17 + 3).index_fill(1, torch.tensor([5, 2**16, 2**17 + 2]), 1)
    for count in (1, 3):
        classes = device.draw(torch.multinomial, weights, count, replacement)
        assert weights.gather(1, classes).all(), "a class of probability zero was drawn"


@each_op("multinomial")
@pytest.mark.level("exhaustive")
def test_never_draws_what_cannot_happen(device: Device, op: str) -> None:
    """A kernel draws a number for each class, and one that has 24 random bits is 0 now and then.

    This makes 2^29 of them, and so meets a case of one in 2^25 with all but certainty.
    """
    seed_the_device()
    weights = torch.zeros(64, 2**17).index_fill(1, torch.tensor([5, 2**16]), 1)
    for _ in range(64):
        classes = device.draw(torch.multinomial, weights, 1)
        assert weights.gather(1, classes).all(), "a class of probability zero was drawn"


@each_op("F.dropout native_dropout")
@each_dtype(*FLOATS)
@float32_for_smoke
def test_dropout(device: Device, op: str, dtype: torch.dtype) -> None:
    seed_the_device()
    function = torch.native_dropout if op == "native_dropout" else torch.nn.functional.dropout
    x = torch.rand(COUNT).add(1).to(dtype)
    for p in (0.0, 0.1, 0.75, 1.0):
        y = device.draw(function, x, p, True)
        kept = y != 0
        share, slack = kept.double().mean(), 2 * torch.finfo(dtype).eps
        assert abs(share - (1 - p)) <= (margin(COUNT) + slack) * (0 < p < 1), (
            f"{p=} keeps {share:.1%}"
        )
        errors = (y[kept].double() * (1 - p) / x[kept].double() - 1).abs()
        assert (errors <= slack).all(), f"with {p=}, what is kept is not scaled by 1 / (1 - p)"
