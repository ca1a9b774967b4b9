"""Holds a vendor's function together with its contract, and checks that the two fit."""

import difflib
import inspect
from collections.abc import Collection, Mapping
from typing import Any

import torch

from conformance.errors import SetupError, unknown
from conformance.formats.results import ONLY_TAKES, OPTIONS_LEFT_OUT
from conformance.program.data import RESULT, Function, Node
from conformance.program.printing import short_name_of
from conformance.sources.contracts.contract import Arguments, Contract, Kind, Trait

_MOST_TIMES_OURS = 4  # A declared size may be so many times the largest of ours.
_BY_KEYWORD = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY


class Kernel:
    """Knows how to call a vendor's function, and which calls it takes."""

    def __init__(
        self, contract: Contract, function: Function, takes: Mapping[str, Collection[Any]]
    ) -> None:
        self.contract, self.function, self.takes = contract, function, dict(takes)
        if not callable(function):
            raise self._misfit(f"{function!r} is no function")
        try:
            self._signature = inspect.signature(
                function.forward if isinstance(function, torch.nn.Module) else function
            )
        except ValueError:
            raise self._misfit("the function has no signature that Python can read") from None
        parameters = self._signature.parameters.values()
        self._named = [each.name for each in parameters if each.kind in _BY_KEYWORD]
        self.left_out = [name for name in contract.defaults if name not in self._named]
        self._check_signature()
        for name, values in self.takes.items():
            self._check_declaration(name, values)

    @property
    def remarks(self) -> dict[str, str]:
        """Says for the report what was never asked of it."""
        declared = "; ".join(f"{name}: {values}" for name, values in self.takes.items())
        remarks = {OPTIONS_LEFT_OUT: ", ".join(self.left_out), ONLY_TAKES: declared}
        return {topic: text for topic, text in remarks.items() if text}

    def lacks(self, trait: Trait) -> list[str]:
        return [name for name in trait.options if name in self.left_out]

    def allows(self, name: str, value: Any) -> bool:
        trait = self.contract.traits[name]
        if self.lacks(trait):
            return bool(value == trait.values[0])
        return name not in self.takes or value in self.takes[name]

    def offers(self, name: str, *, with_rare: bool = False) -> list[Any]:
        """Lists the values of a trait that its calls get, with the plainest first."""
        trait, declared = self.contract.traits[name], self.takes.get(name, ())
        if isinstance(declared, range):  # Its ends are where a kernel goes wrong.
            declared = [end for end in (declared[0], declared[-1]) if end <= _largest(trait)]
        ours = [each for each in trait.every_value if self.allows(name, each)]
        every = [*ours, *(each for each in declared if each not in ours)]
        if trait.kind is Kind.COUNT:
            every.sort()
        if with_rare:
            return every
        usual = [v for v in every if v in trait.values or (v in declared and v not in trait.far)]
        if trait.kind is Kind.COUNT:
            usual = [each for each in usual if each <= max(trait.values)]
        return usual or every[:1]

    def node(self, arguments: Arguments) -> Node:
        """Makes the call. An option that is at its default is left to the function's own."""
        required = [arguments[name] for name in self.contract.required]
        options = {
            name: arguments[name]
            for name, default in self.contract.defaults.items()
            if name in self._named and (arguments[name] != default or self._is_required(name))
        }
        if self._takes_by_keyword:
            by_name = dict(zip(self.contract.required, required, strict=True))
            return Node(self.function, (), by_name | options, RESULT)
        return Node(self.function, tuple(required), options, RESULT)

    @property
    def _takes_by_keyword(self) -> bool:
        required = self.contract.required
        is_in_order = self._named[: len(required)] == required and all(
            self._signature.parameters[name].kind is _BY_KEYWORD[0] for name in required
        )
        return set(required) <= set(self._named) and not is_in_order

    def _is_required(self, name: str) -> bool:
        return self._signature.parameters[name].default is inspect.Parameter.empty

    def _check_signature(self) -> None:
        contract = self.contract
        names = [*contract.required, *contract.defaults]
        call = self.node(dict(zip(names, names, strict=True)))
        own = f"{short_name_of(self.function)}{self._signature}"
        try:
            given = self._signature.bind(*call.args, **call.kwargs).arguments
        except TypeError as error:
            raise self._misfit(f"{own} cannot be called so ({error})") from None
        for name, parameter in self._signature.parameters.items():
            if name in names and given.get(name, name) != name:
                raise self._misfit(f"{own} has `{name}` in the place of `{given[name]}`")
            if name not in given and (meant := _meant_by(name, self.left_out)):
                raise self._misfit(f"{own} would never be given `{name}`. Call it `{meant}`")
            if name in contract.defaults and parameter.kind is parameter.POSITIONAL_ONLY:
                raise self._misfit(f"{own} must take `{name}` as a keyword")
        for trait in contract.traits.values():
            if 0 < len(missing := self.lacks(trait)) < len(trait.options):
                raise self._misfit(f"{own} needs `{missing[0]}` too")

    def _misfit(self, reason: str) -> SetupError:
        return SetupError(
            f"{reason}. The contract is this, and you may leave out what has a default:\n"
            f"    {self.contract.signature}"
        )

    def _check_declaration(self, name: str, values: Collection[Any]) -> None:
        if name not in self.contract.traits:
            every = ", ".join(self.contract.traits)
            error = str(unknown(f"trait of {self.contract.name}", name, self.contract.traits))
            raise SetupError(f"`takes`: {error.partition(' Choose')[0]} Choose from: {every}.")
        trait, where = self.contract.traits[name], f"`takes[{name!r}]`"
        if not isinstance(values, list | tuple | set | range) or not values:
            raise SetupError(f"{where} must list one value or more, and is {values!r}")
        if missing := self.lacks(trait):
            raise SetupError(f"{where} has no effect, since the function has no `{missing[0]}`")
        if trait.kind is Kind.CHOICE:
            if not all(each in trait.every_value or _is_like(trait, each) for each in values):
                known = ", ".join(map(repr, trait.every_value))
                raise SetupError(f"{where} is {values!r}. Choose from: {known}.")
            return
        least, most = min(1, *trait.values), _MOST_TIMES_OURS * _largest(trait)
        numbers = values[:1] if isinstance(values, range) else values
        if not all(type(each) is int and least <= each <= most for each in numbers):
            raise SetupError(f"{where} must hold whole numbers from {least} to {most}: {values!r}")


def _is_like(trait: Trait, value: Any) -> bool:
    """Tells whether it is another number for an option that takes one, such as a window."""
    kind = type(trait.values[-1])
    is_numeric = (
        isinstance(trait.words, str) and kind in (int, float) and type(value) in (int, kind)
    )
    return is_numeric and 0 < value <= _MOST_TIMES_OURS * max(trait.every_value[1:])


def _largest(trait: Trait) -> int:
    largest: int = max(trait.every_value)
    return largest


def _meant_by(name: str, options: list[str]) -> str:
    """Finds the option that a parameter such as `sliding_window` or `soft_cap` is meant to be."""
    containing = [each for each in options if each in name.split("_")]
    return next(iter(containing + difflib.get_close_matches(name, options, cutoff=0.8)), "")
