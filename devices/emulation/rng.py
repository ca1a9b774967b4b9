"""A random number generator for each card."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from conformance.devices.emulation import cards

_SALT = 0x5DEECE66  # With one seed, a card and the CPU draw different numbers.

generators = [torch.Generator().manual_seed(_SALT) for _ in range(cards.COUNT)]


def seed(card: int, value: int) -> None:
    generators[card].manual_seed(int(value) % 2**64 ^ _SALT)


def initial_seed(card: int) -> int:
    return generators[card].initial_seed() ^ _SALT


def get_state(card: int) -> torch.Tensor:
    return generators[card].get_state()


def set_state(card: int, state: torch.Tensor) -> None:
    generators[card].set_state(state)


@contextmanager
def drawing(card: int, op: str) -> Iterator[None]:
    """Lend a card's generator to the CPU kernel of `op`."""
    host_state = torch.get_rng_state()
    torch.set_rng_state(generators[card].get_state())
    try:
        yield
    finally:
        generators[card].set_state(torch.get_rng_state())
        torch.set_rng_state(host_state)
