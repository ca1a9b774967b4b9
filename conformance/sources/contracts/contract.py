"""Defines what a contract is made of: a reference, and the traits by which its calls differ."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeVar

from conformance.oracles.expected import Expected
from conformance.program.data import Program

Setup = dict[str, Any]  # One value of each trait, which is all that it takes to make a call.
Offers = Mapping[str, Sequence[Any]]  # The values that each trait may have.
Arguments = dict[str, Any]  # By the contract's names, with a `TensorSpec` for each tensor.
_Result = TypeVar("_Result")


class Kind(Enum):
    """Says which values a trait can have, and so how a failure shrinks along it."""

    COUNT = auto()  # Any whole number, such as that of tokens.
    SIZE = auto()  # One of the numbers that models use, such as a head size.
    CHOICE = auto()


@dataclass(frozen=True)
class Trait:
    """Describes one way in which the calls of a contract differ. Its first value is plainest."""

    kind: Kind
    values: tuple[Any, ...]
    # They follow "only when". A number goes in place of "{}", and a choice may have its own words.
    words: str | Mapping[Any, str]
    large: tuple[Any, ...] = ()  # Only a few calls get these.
    options: tuple[str, ...] = ()  # The optional arguments that all its other values need.
    far: tuple[Any, ...] = ()  # These take gigabytes, and so have a case of their own.

    @property
    def every_value(self) -> tuple[Any, ...]:
        return *self.values, *self.large, *self.far


def count(words: str, *values: int, large: tuple[int, ...] = ()) -> Trait:
    return Trait(Kind.COUNT, values, words, large)


def size(words: str, *values: int, large: tuple[int, ...] = ()) -> Trait:
    return Trait(Kind.SIZE, values, words, large)


def choice(plainest: Any, others: Mapping[Any, str], *options: str) -> Trait:
    return Trait(Kind.CHOICE, (plainest, *others), others, options=options)


def option(name: str, *values: Any, large: tuple[Any, ...] = ()) -> Trait:
    """Makes the trait of an optional argument. The first value stands for its default."""
    return Trait(Kind.CHOICE, values, f"`{name}` is given", large, (name,))


class Contrast(NamedTuple):
    """Holds a condition that is no one trait. It is needed if one call fails and the other not."""

    words: str
    failing: Setup
    passing: Setup


@dataclass(frozen=True)
class Contract:
    """Holds all that is known of one kind of kernel.

    `make`, `work`, `is_valid` and `contrasts` each get the traits that their parameters name.
    """

    reference: Callable[..., Expected]  # Its name and its parameters are the contract's.
    traits: Mapping[str, Trait]
    make: Callable[..., Arguments]  # It draws from torch's default generator.
    work: Callable[..., int]  # About how many elements the inputs and the reference hold.
    is_valid: Callable[..., bool] = lambda: True
    contrasts: Callable[..., Iterable[Contrast]] = lambda: ()
    # The cases with no optional argument, and the values to which each narrows some traits.
    aspects: Mapping[str, Offers] = field(default_factory=lambda: {"plain": {}})
    results: tuple[str, ...] = ("the result",)  # What a failure calls each.
    overwrites: tuple[str, ...] = ()  # The arguments that a kernel may change.
    # It adds what must be done on the device before and after the call.
    staged: Callable[[Program, Setup], Program] = lambda program, setup: program
    calls: int = 100  # In one case. It is fewer where each takes longer.

    @property
    def name(self) -> str:
        return self.reference.__name__

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """Gives each optional parameter's default."""
        return {p.name: p.default for p in self._parameters if p.default is not p.empty}

    @cached_property
    def required(self) -> list[str]:
        return [each.name for each in self._parameters if each.default is each.empty]

    @property
    def signature(self) -> str:
        optional = (f"{name}={default!r}" for name, default in self.defaults.items())
        return f"def {self.name}({', '.join([*self.required, *optional])})"

    @property
    def _parameters(self) -> list[inspect.Parameter]:
        parameters = inspect.signature(self.reference).parameters.values()
        return [each for each in parameters if each.kind is not each.KEYWORD_ONLY]


@cache
def parameters_of(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def with_traits(function: Callable[..., _Result], setup: Setup) -> _Result:
    return function(*(setup[name] for name in parameters_of(function)))
