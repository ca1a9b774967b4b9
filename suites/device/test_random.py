"""Seeding and RNG state. The values are the device's own, and only their repetition is judged."""

from collections.abc import Callable

import pytest
import torch

from conformance.api import Device, assert_same
from conformance.suites.device.common import card_of, each_card

# Each draws over 200 bits, so that two draws never agree by chance.
DRAWS: dict[str, Callable[..., torch.Tensor]] = {
    "rand": lambda x, **g: torch.rand(x.shape, device=x.device, **g),
    "randn": lambda x, **g: torch.randn(x.shape, device=x.device, **g),
    "randint": lambda x, **g: torch.randint(1000, x.shape, device=x.device, **g),
    "randperm": lambda x, **g: torch.randperm(len(x), device=x.device, **g),
    "normal": lambda x, **g: torch.normal(x, x, **g),
    "normal_": lambda x, **g: x.normal_(**g),
    "uniform_": lambda x, **g: x.uniform_(**g),
    "exponential_": lambda x, **g: x.exponential_(**g),
    "random_": lambda x, **g: x.random_(1000, **g),
    "bernoulli": lambda x, **g: torch.bernoulli(x, **g),
    "bernoulli_": lambda x, **g: x.bernoulli_(0.5, **g),
    "multinomial": lambda x, **g: torch.multinomial(x, 64, replacement=True, **g),
}
each_draw = pytest.mark.parametrize("op", DRAWS)
two_for_smoke = pytest.mark.level("standard", smoke={"op": ["rand", "normal"]})


def draw(op: str, card: str, **generator: torch.Generator) -> torch.Tensor:
    return DRAWS[op](torch.full((256,), 0.5).to(card), **generator).cpu()


@each_draw
def test_each_call_draws_afresh(device: Device, op: str) -> None:
    device.require("eager")
    draws = [tuple(draw(op, device.card).tolist()) for _ in range(3)]
    assert len(set(draws)) == 3, "calls with no reseeding between them gave the same values"
    assert all(len(set(values)) > 1 for values in draws), "every element is the same"


@each_draw
@two_for_smoke
def test_a_draw_is_made_once(device: Device, op: str) -> None:
    """A device that defers its work must not draw again at each reading."""
    device.require("eager")
    drawn = DRAWS[op](torch.full((256,), 0.5).to(device.card))
    assert_same(drawn, drawn.to("cpu", copy=True))


@each_draw
@each_card
@two_for_smoke
def test_a_seed_repeats_its_values(device: Device, op: str, card: str) -> None:
    home, runs = card_of(device, card), []
    for seed in (7, 7, 8, 0, 0):
        torch.manual_seed(seed)
        runs.append(torch.stack([draw(op, home), draw(op, home)]))
    assert_same(runs[1], runs[0])
    assert_same(runs[4], runs[3])
    assert not torch.equal(runs[2], runs[0]), "two seeds gave the same values"


@pytest.mark.parametrize("seed", [2**31, 2**32 + 1, 2**63, 2**64 - 1, -1])
def test_any_64_bit_seed(device: Device, seed: int) -> None:
    device.require("eager")
    torch.manual_seed(seed)
    first = draw("rand", device.card)
    torch.manual_seed(seed)
    assert_same(draw("rand", device.card), first)


@pytest.mark.parametrize("op", [name for name in DRAWS if name.endswith("_")])
def test_a_draw_in_place_fills_its_view_and_no_more(device: Device, op: str) -> None:
    device.require("eager")
    for view in (lambda t: t.t(), lambda t: t[:, ::2], lambda t: t[1:, 3:]):
        base, inside = torch.full((8, 64), -99.0).to(device.card), torch.zeros(8, 64)
        DRAWS[op](view(base))
        view(inside).fill_(1)
        assert_same(base.cpu() != -99, inside.bool())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_uniform_draws_fill_their_range(device: Device, dtype: torch.dtype) -> None:
    """The upper end is left out, however the values are rounded."""
    device.require("eager")
    torch.manual_seed(7)
    blank = torch.zeros(2**17, dtype=dtype).to(device.card)
    for values in (torch.rand(2**17, dtype=dtype, device=device.card), blank.uniform_()):
        least, most = (float(end) for end in values.cpu().aminmax())
        assert values.cpu().view(64, -1).unique(dim=0).shape[0] == 64, "a block of values repeats"
        assert 0 <= least < 0.01 and 0.99 < most < 1, f"values from {least} to {most}"
    assert torch.randint(-3, 4, (2**12,), device=device.card).cpu().unique().tolist() == [
        *range(-3, 4)
    ]


@each_draw
@two_for_smoke
def test_state_restores_the_position(device: Device, op: str) -> None:
    device.require("rng_state")
    device.module.manual_seed(7)
    first = draw(op, device.card)
    state = device.module.get_rng_state()
    second = draw(op, device.card)
    device.module.manual_seed(8)
    device.module.set_rng_state(state)
    assert_same(draw(op, device.card), second)
    device.module.manual_seed(7)
    assert_same(draw(op, device.card), first)


def test_each_card_has_its_own_state(device: Device) -> None:
    device.require("rng_state", cards=2)
    torch.manual_seed(7)
    alone = draw("rand", device.other_card)
    torch.manual_seed(7)
    draw("rand", device.card)
    device.module.manual_seed(8)  # Seeds the current card only.
    state = device.module.get_rng_state(device.other_index)
    assert_same(draw("rand", device.other_card), alone)
    device.module.set_rng_state(state, device.other_index)
    assert_same(draw("rand", device.other_card), alone)


def test_the_host_has_its_own_state(device: Device) -> None:
    device.require("rng_state", "own_memory")
    before = torch.get_rng_state()
    device.module.manual_seed(7)
    draw("rand", device.card)
    assert torch.equal(torch.get_rng_state(), before), "the CPU's generator moved"


@each_draw
@two_for_smoke
def test_generator(device: Device, op: str) -> None:
    device.require("eager", "generators")
    ours, other = torch.Generator(device.card), torch.Generator(device.card)
    first = draw(op, device.card, generator=ours.manual_seed(7))
    other.set_state(ours.get_state())
    second = draw(op, device.card, generator=ours)
    assert not torch.equal(second, first), "the generator did not advance"
    assert_same(draw(op, device.card, generator=other), second)
    assert_same(draw(op, device.card, generator=other.manual_seed(7)), first)
    assert ours.initial_seed() == 7


def test_a_generator_leaves_the_default_one_alone(device: Device) -> None:
    device.require("eager", "generators")
    torch.manual_seed(7)
    alone = draw("rand", device.card)
    torch.manual_seed(7)
    draw("rand", device.card, generator=torch.Generator(device.card).manual_seed(8))
    assert_same(draw("rand", device.card), alone)
