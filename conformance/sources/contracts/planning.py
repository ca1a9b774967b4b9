"""Plans the cases of a kernel, and the calls of each, so that the values of its traits meet."""

import itertools
import math
import random
from collections.abc import Iterator
from typing import Any

import torch

from conformance.errors import SetupError
from conformance.inputs.covering import CoveringArray
from conformance.sources.contracts.contract import (
    Contract,
    Offers,
    Setup,
    parameters_of,
    with_traits,
)
from conformance.sources.contracts.kernel import Kernel

TOGETHER, LARGE, FAR, MORE = "together", "large", "far", "more"
# How many calls a case has, as a share of its contract's usual number. That of `LARGE` is for each
# large value.
_SHARES = {TOGETHER: 2, LARGE: 0.03, FAR: 0.1, MORE: 15}
_MOST_WORK = 2**19  # Elements. Such a call takes some tens of milliseconds to make and to judge.
MOST_WORK_IF_LARGE = 10_000_000


class NotTaken(Exception):
    """The kernel takes no call of a case."""


def aspects_of(contract: Contract) -> list[str]:
    """Names its cases. Each option has one of its own, so that a known failure hides no other."""
    options = _options_of(contract)
    together = [TOGETHER] if len(options) > 1 else []
    far = [FAR] if any(trait.far for trait in contract.traits.values()) else []
    return [*contract.aspects, *options, *together, LARGE, *far, MORE]


def confirm_some_call_is_taken(kernel: Kernel) -> None:
    """A test whose every case is skipped would show nothing."""
    contract = kernel.contract
    if plainest(contract, {name: kernel.offers(name) for name in contract.traits}) is None:
        tied = ", ".join(parameters_of(contract.is_valid))
        raise SetupError(
            f"the function's parameters and `takes` leave no values of {tied} that go together. "
            f"The contract is this:\n    {contract.signature}"
        )


class Plan:
    """Draws the setups of one case. It raises `NotTaken`, with the reason, if there are none."""

    def __init__(self, kernel: Kernel, aspect: str) -> None:
        self.kernel, self._aspect, self.is_costly = kernel, aspect, aspect in (LARGE, FAR)
        self._offers = _offers(kernel, aspect)
        if (start := plainest(kernel.contract, self._offers)) is None:
            raise NotTaken("the kernel is declared to take no such call")
        # Each call starts from a valid setup, of which some traits are fixed.
        starts = list(self._large_starts()) if aspect == LARGE else [({}, start)]
        if not starts:
            raise NotTaken("the kernel is declared to take no large size")
        self._starts = starts * math.ceil(kernel.contract.calls * _SHARES.get(aspect, 1))
        self._least_limit = _MOST_WORK * (4 if aspect == LARGE else 1)

    def gigabytes(self, dtype: torch.dtype) -> int:
        """Says how much memory must be free. An interpreter takes a copy of each whole buffer."""
        return 5 * dtype.itemsize if self._aspect == FAR else 0

    def setups(self, seed: int) -> Iterator[Setup]:
        """The traits are chosen in a new order for each call, so that each gets to be large."""
        array, order = CoveringArray(str(seed)), random.Random(seed)
        for fixed, setup in self._starts:
            # A call that is large from the start still gets some room for its other traits.
            work = with_traits(self.kernel.contract.work, setup)
            limit = max(self._least_limit, work, min(4 * work, MOST_WORK_IF_LARGE))
            array.start_row(fixed)
            free = [name for name in self._offers if name not in fixed]
            for name in order.sample(free, len(free)):
                others = (setup | {name: value} for value in self._offers[name])
                fitting = [s[name] for s in others if fits(self.kernel.contract, s, limit)]
                setup = setup | {name: array.choose(name, fitting)}
            array.end_row()
            yield setup

    def _large_starts(self) -> Iterator[tuple[Setup, Setup]]:
        """Yields each large value, with the plainest call that has it."""
        for name, values in self._offers.items():
            for value in (each for each in values if each not in self.kernel.offers(name)):
                offers = {**self._offers, name: [value]}
                if start := plainest(self.kernel.contract, offers, MOST_WORK_IF_LARGE):
                    yield {name: value}, start


def fits(contract: Contract, setup: Setup, limit: float) -> bool:
    return with_traits(contract.is_valid, setup) and with_traits(contract.work, setup) <= limit


def plainest(contract: Contract, offers: Offers, limit: float = math.inf) -> Setup | None:
    """Takes the first value of each trait, and changes as few as make the call a valid one."""
    setup = {name: values[0] for name, values in offers.items()}
    tied = parameters_of(contract.is_valid)
    if with_traits(contract.work, setup) > limit:
        tied = (*tied, *(name for name in parameters_of(contract.work) if name not in tied))
    for changes in range(3):
        for names in itertools.combinations(tied, changes):
            for values in itertools.product(*(offers[name] for name in names)):
                if fits(contract, changed := setup | dict(zip(names, values, strict=True)), limit):
                    return changed
    return None


def _options_of(contract: Contract) -> list[str]:
    return [name for name, trait in contract.traits.items() if trait.options]


def _offers(kernel: Kernel, aspect: str) -> dict[str, list[Any]]:
    traits, options = kernel.contract.traits, _options_of(kernel.contract)
    offers = {name: kernel.offers(name) for name in traits}
    for name, trait in traits.items():
        rare = [each for each in kernel.offers(name, with_rare=True) if each not in offers[name]]
        offers[name] += [each for each in rare if aspect == LARGE and each not in trait.far]
        if aspect == FAR and trait.far:
            offers[name] = [each for each in trait.far if kernel.allows(name, each)]
            if not offers[name]:
                raise _declared(kernel, name)
    if aspect == TOGETHER and sum(not kernel.lacks(traits[name]) for name in options) < 2:
        raise NotTaken("the function names fewer than two optional arguments")
    if aspect in (TOGETHER, LARGE, FAR, MORE):
        return offers
    narrowed = dict(kernel.contract.aspects.get(aspect, {}))
    if aspect in options:
        if missing := kernel.lacks(traits[aspect]):
            raise NotTaken(f"the function has no parameter `{missing[0]}`")
        narrowed[aspect] = [each for each in offers[aspect] if each != traits[aspect].values[0]]
    for name in set(options) - {aspect}:
        if kernel.allows(name, traits[name].values[0]):  # Or the kernel cannot do without it.
            del offers[name][1:]
    for name, values in narrowed.items():
        offers[name] = [each for each in offers[name] if each in values]
        if not offers[name]:
            raise _declared(kernel, name)
    return offers


def _declared(kernel: Kernel, name: str) -> NotTaken:
    return NotTaken(f"the kernel is declared to take only {name}: {kernel.takes[name]}")
