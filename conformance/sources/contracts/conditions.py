"""Finds what a kernel's failure needs, by changing one trait of its smallest call at a time."""

from typing import TYPE_CHECKING, Any

from conformance.oracles.call import Attempt, Outcome
from conformance.sources.contracts.contract import Kind, Setup, Trait, with_traits

if TYPE_CHECKING:
    from conformance.sources.contracts import ContractCall

_SEEDS = 2  # A call is said to pass only if it does with so many sets of values.
_MOST_ALTERNATIVES = 2  # That a condition puts in words.


class Conditions:
    """Puts one failure in words, given the call that showed it and the smallest that does."""

    def __init__(self, first: "ContractCall", smallest: "ContractCall", attempt: Attempt) -> None:
        self._first, self._smallest, self._attempt = first, smallest, attempt
        self._kernel, self._traits = first.kernel, first.kernel.contract.traits
        self._unusual = [n for n in self._traits if smallest.setup[n] != first.kernel.offers(n)[0]]

    def in_words(self) -> str:
        values = ", ".join(f"{name}={self._smallest.setup[name]!r}" for name in self._unusual)
        text = f"it fails with {values}, and all else plain"
        text = text if values else "the plainest call fails"
        needed = ", and ".join(filter(None, self._needed()))
        return f"only when {needed}; {text}" if needed else text

    def _needed(self) -> list[str]:
        smallest = self._smallest
        if Outcome.PASSES in self._with_other_values(smallest):
            # It fails by chance, and so a smaller call passes by chance. No size can be blamed.
            is_steady = set(self._with_other_values(self._first)) == {Outcome.FAILS}
            names = [n for n in self._unusual if is_steady and self._traits[n].kind is Kind.CHOICE]
            return [
                *(self._of_values(self._first, n) for n in names),
                "the values happen to show it",
            ]
        found = [
            self._of_a_count(name)
            if self._traits[name].kind is Kind.COUNT
            else self._of_values(smallest, name)
            for name in self._unusual
        ]
        for words, failing, passing in with_traits(self._kernel.contract.contrasts, smallest.setup):
            if self._fails(smallest, failing) and self._passes(smallest, passing):
                found.append(words)
        return found

    def _of_a_count(self, name: str) -> str:
        """Gives "" if the failure is not shown to need so many."""
        words, value = str(self._traits[name].words), self._smallest.setup[name]
        if not self._passes(self._smallest, {name: value - 1}):
            return ""
        larger = [each for each in (value + 1, 2 * value) if self._kernel.allows(name, each)]
        if all(self._fails(self._smallest, {name: each}) for each in larger):
            return words.format(f"at least {value}")
        return f"{words.format(value)} (it passes with {value - 1})"

    def _of_values(self, call: "ContractCall", name: str) -> str:
        """Tries each value of a size or a choice. It gives "" if none is shown to pass."""
        offers, known = self._kernel.offers(name), (call.setup[name], self._first.setup[name])
        # A small call may pass with another value just for being too small to show the bug.
        calls = dict.fromkeys((call, self._first))
        failing = [
            value
            for value in dict.fromkeys([*offers, call.setup[name]])
            if value in known or any(self._fails(each, {name: value}) for each in calls)
        ]
        passing = [value for value in offers if value not in failing]
        if not any(self._passes(call, {name: value}) for value in passing):
            return ""
        return _worded(name, self._traits[name], failing, passing)

    def _with_other_values(self, call: "ContractCall") -> list[Outcome]:
        return [self._attempt(call.changed({}, at + 1)) for at in range(_SEEDS)]

    def _fails(self, call: "ContractCall", changes: Setup) -> bool:
        return self._attempt(call.changed(changes)) is Outcome.FAILS

    def _passes(self, call: "ContractCall", changes: Setup) -> bool:
        outcomes = (self._attempt(call.changed(changes, at)) for at in range(_SEEDS))
        return all(each is Outcome.PASSES for each in outcomes)


def _worded(name: str, trait: Trait, failing: list[Any], passing: list[Any]) -> str:
    if trait.kind is Kind.SIZE:
        is_a_threshold = len(failing) > 1 and min(failing) > max(passing)
        sizes = f"at least {min(failing)}" if is_a_threshold else _one_of(sorted(failing))
        return str(trait.words).format(sizes)
    if trait.values[0] in failing:
        return ""
    if isinstance(trait.words, str):
        return trait.words
    if trait.options and trait.values[0] in passing and len(failing) >= max(len(passing), 2):
        return f"`{trait.options[0]}` is given"
    if len(failing) > _MOST_ALTERNATIVES:
        return f"{trait.words[failing[0]]} (or `{name}` is {_one_of([*map(repr, failing[1:])])})"
    return _one_of([trait.words[each] for each in failing])


def _one_of(items: list[Any]) -> str:
    *others, last = map(str, items)
    return f"{', '.join(others)} or {last}" if others else last
