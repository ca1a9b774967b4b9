"""Plans the cases of a kernel, and the calls of each, so that every two traits' values meet."""

import itertools
import random
from collections.abc import Iterator
from typing import Any

from conformance.errors import Gap, SetupError, Unjudgeable
from conformance.inputs.covering import CoveringArray
from conformance.sources.contracts.contract import (
    Contract,
    Offers,
    Setup,
    parameters_of,
    with_traits,
)
from conformance.sources.contracts.kernel import Kernel

TOGETHER, LARGE, MORE = "together", "large", "more"
_CALLS = {TOGETHER: 60, MORE: 600}
_USUAL_CALLS = 40
_CALLS_OF_A_LARGE_VALUE = 1
_MOST_WORK = 2**19  # Elements. Such a call takes some tens of milliseconds to make and to judge.
MOST_WORK_IF_LARGE = 10_000_000


def _not_taken(reason: str) -> Unjudgeable:
    return Unjudgeable(reason, Gap.HARMLESS)


def aspects_of(contract: Contract) -> list[str]:
    """Names its cases. Each option has one of its own, so that a known failure hides no other."""
    options = [name for name, trait in contract.traits.items() if trait.options]
    return [*contract.aspects, *options, *[TOGETHER] * (len(options) > 1), LARGE, MORE]


def confirm_some_call_is_taken(kernel: Kernel) -> None:
    """A test whose every case is skipped would show nothing."""
    contract = kernel.contract
    if plainest(contract, {name: kernel.offers(name) for name in contract.traits}) is None:
        tied = ", ".join(parameters_of(contract.is_valid))
        raise SetupError(
            f"the function's parameters and `takes` leave no values of {tied} that go together. "
            f"The contract is this:\n    {contract.signature}"
        )


def plan(kernel: Kernel, aspect: str, seed: int) -> Iterator[Setup]:
    """Raises `Unjudgeable`, with the reason, in place of yielding nothing."""
    offers, contract = _offers(kernel, aspect), kernel.contract
    array, order = CoveringArray(str(seed)), random.Random(seed)
    if (start := plainest(contract, offers)) is None:
        raise _not_taken("the kernel is declared to take no such call")
    if aspect == LARGE:
        starts, limit = list(_large_starts(kernel, offers)), MOST_WORK_IF_LARGE
        if not starts:
            raise _not_taken("the kernel is declared to take no large size")
    else:
        starts, limit = [({}, start)] * _CALLS.get(aspect, _USUAL_CALLS), _MOST_WORK
    for fixed, setup in starts:
        # A kernel that takes only large sizes still gets several tokens.
        own_limit = max(limit, 4 * with_traits(contract.work, start))
        array.start_row(fixed)
        for name in order.sample(
            [each for each in offers if each not in fixed], len(offers) - len(fixed)
        ):
            fitting = [v for v in offers[name] if fits(contract, setup | {name: v}, own_limit)]
            setup = setup | {name: array.choose(name, fitting)}
        array.end_row()
        yield setup


def fits(contract: Contract, setup: Setup, limit: float) -> bool:
    return with_traits(contract.is_valid, setup) and with_traits(contract.work, setup) <= limit


def plainest(contract: Contract, offers: Offers, limit: float = float("inf")) -> Setup | None:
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


def _offers(kernel: Kernel, aspect: str) -> dict[str, list[Any]]:
    contract = kernel.contract
    offers = {name: kernel.offers(name, with_large=aspect == LARGE) for name in contract.traits}
    options = [name for name, trait in contract.traits.items() if trait.options]
    if aspect == TOGETHER and sum(not kernel.lacks(contract.traits[n]) for n in options) < 2:
        raise _not_taken("the function names fewer than two optional arguments")
    if aspect in (TOGETHER, LARGE, MORE):
        return offers
    narrowed = dict(contract.aspects.get(aspect, {}))
    if aspect in options:
        if missing := kernel.lacks(contract.traits[aspect]):
            raise _not_taken(f"the function has no parameter `{missing[0]}`")
        narrowed[aspect] = contract.traits[aspect].values[1:]
    for name in set(options) - {aspect}:
        if kernel.allows(name, contract.traits[name].values[0]):  # Or the kernel cannot do without.
            del offers[name][1:]
    for name, values in narrowed.items():
        offers[name] = [each for each in offers[name] if each in values]
        if not offers[name]:
            raise _not_taken(f"the kernel is declared to take only {name}: {kernel.takes[name]}")
    return offers


def _large_starts(kernel: Kernel, offers: Offers) -> Iterator[tuple[Setup, Setup]]:
    """Yields each large value, with the plainest call that has it."""
    for name in offers:
        for value in offers[name]:
            if value not in kernel.offers(name):
                start = plainest(kernel.contract, {**offers, name: [value]}, MOST_WORK_IF_LARGE)
                yield from [({name: value}, start)] * (_CALLS_OF_A_LARGE_VALUE if start else 0)
