"""Each factory puts its tensor where it is told, however the device is spelled."""

from collections.abc import Callable
from typing import Any

import pytest
import torch

from conformance.api import STANDARD_DTYPES, Device, assert_same, home_of, rejected
from conformance.suites.device.common import card_of, each_card, sample

Factory = Callable[..., torch.Tensor]

FACTORIES: dict[str, Factory] = {
    "zeros": lambda **to: torch.zeros(2, 3, **to),
    "ones": lambda **to: torch.ones(2, 3, **to),
    "full": lambda **to: torch.full((2, 3), 7.0, **to),
    "empty": lambda **to: torch.empty(2, 3, **to),
    "empty_strided": lambda **to: torch.empty_strided((2, 3), (1, 2), **to),
    "arange": lambda **to: torch.arange(5, **to),
    "linspace": lambda **to: torch.linspace(0, 4, 5, **to),
    "eye": lambda **to: torch.eye(3, **to),
    "tensor": lambda **to: torch.tensor((2, 3), **to),
    "as_tensor": lambda **to: torch.as_tensor([[1.0, 2.0]], **to),
    "scalar_tensor": lambda **to: torch.scalar_tensor(3, **to),
    "rand": lambda **to: torch.rand(2, 3, **to),
    "randn": lambda **to: torch.randn(2, 3, **to),
    "randint": lambda **to: torch.randint(9, (2, 3), **to),
    "randperm": lambda **to: torch.randperm(5, **to),
}
DERIVED: dict[str, Factory] = {
    "zeros_like": torch.zeros_like,
    "ones_like": torch.ones_like,
    "full_like": lambda x, **to: torch.full_like(x, 7, **to),
    "empty_like": torch.empty_like,
    "rand_like": torch.rand_like,
    "randn_like": torch.randn_like,
    "new_zeros": lambda x, **to: x.new_zeros(4, **to),
    "new_ones": lambda x, **to: x.new_ones(4, **to),
    "new_full": lambda x, **to: x.new_full((4,), 7, **to),
    "new_empty": lambda x, **to: x.new_empty((2, 3), **to),
    "new_tensor": lambda x, **to: x.new_tensor([1, 2], **to),
    "to": lambda x, **to: x.to(**to),
}


def spellings(device: Device, card: str) -> list[Any]:
    """All that mean this card. With no index, a device means the current one."""
    where = torch.device(card_of(device, card))
    exact = [str(where), where, torch.device(where.type, where.index)]
    return [*exact, device.type, torch.device(device.type)] if card == "current" else exact


def assert_made(name: str, actual: torch.Tensor, on_cpu: torch.Tensor, card: str) -> None:
    __tracebackhide__ = True
    if "empty" in name or "rand" in name:  # Its values are its own.
        assert (home_of(actual), actual.dtype, actual.shape) == (card, on_cpu.dtype, on_cpu.shape)
    else:
        assert_same(actual, on_cpu, on=card)


@pytest.mark.parametrize("factory", FACTORIES)
@each_card
def test_factory(device: Device, factory: str, card: str) -> None:
    make = FACTORIES[factory]
    for where in spellings(device, card):
        for dtype in (torch.float32, None):
            made = make(device=where, dtype=dtype)
            assert_made(factory, made, make(dtype=dtype), card_of(device, card))
    assert_made(factory, make(device=None), make(), "cpu")


@pytest.mark.parametrize("factory", DERIVED)
@each_card
def test_like_and_new(device: Device, factory: str, card: str) -> None:
    """They inherit the card and the dtype, unless they are given others."""
    make, home, x = DERIVED[factory], card_of(device, card), sample(2, 3)
    assert_made(factory, make(x.to(home)), make(x), home)
    assert_made(factory, make(x.to(home), device="cpu"), make(x), "cpu")
    for where in spellings(device, card):
        for origin in ("cpu", device.card):
            made = make(x.to(origin), device=where, dtype=torch.float16)
            assert_made(factory, made, make(x, dtype=torch.float16), home)


@pytest.mark.parametrize("dtype", STANDARD_DTYPES)
def test_filled_values(device: Device, dtype: torch.dtype) -> None:
    """Made on the device, so that a fault in the upload cannot cancel one in the download."""
    device.require("eager")
    values: list[Any] = [0, 1]
    if dtype.is_floating_point or dtype.is_complex:
        values += [-0.0, 0.1, -2.5, torch.finfo(dtype).max, torch.inf, torch.nan]
        if dtype.is_complex:
            values.append(1 - 2j)
    elif dtype != torch.bool:
        values += [torch.iinfo(dtype).min, torch.iinfo(dtype).max, torch.iinfo(dtype).max - 1]
    for value in values:
        for shape in ((), (0,), (5,), (3, 67)):
            expected = torch.full(shape, value, dtype=dtype)
            assert_same(torch.full(shape, value, dtype=dtype, device=device.card), expected)
        assert_same(torch.tensor([value], dtype=dtype, device=device.card), expected[0, :1])


@each_card
def test_default_device(device: Device, card: str) -> None:
    home = card_of(device, card)
    with torch.device(home):
        inside, explicit = torch.ones(3), torch.ones(3, device="cpu")
    assert_same(inside, torch.ones(3), on=home)
    assert_same(explicit, torch.ones(3), on="cpu")


def test_like_keeps_the_strides(device: Device) -> None:
    device.require("eager")
    x = sample(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    moved = x.to(device.card)
    for made in (moved, moved.clone(), torch.zeros_like(moved), moved.half(), moved.cpu()):
        assert made.stride() == x.stride()


def test_rejects_a_card_that_is_not_there(device: Device) -> None:
    device.require("own_memory")
    assert_same(torch.ones(2).to(device.card), torch.ones(2))
    with rejected(f"card {device.cards}, of {device.cards}"):
        torch.ones(2).to(f"{device.type}:{device.cards}").cpu()
