"""An axis is one kind of variation, with the choices that it offers and what they do."""

from collections.abc import Hashable, Iterable, Mapping
from typing import ClassVar, NamedTuple

from conformance.devices import Adapter, Feature
from conformance.ops.table import spec_of
from conformance.oracles.call import Call
from conformance.program.building import OUT
from conformance.program.data import Program
from conformance.variations.variation import Choice, Variation

NO_VALID_CALL = "the CPU does not take this variation of the call"


class Context(NamedTuple):
    """Holds what an axis may need to know when it changes a program."""

    call: Call
    variation: Variation
    adapter: Adapter


class Axis:
    """Offers one kind of variation. A subclass in `AXES` is all that it takes to add one."""

    subject: ClassVar[str]  # Its choices are named "subject=value".
    phrases: ClassVar[Mapping[str, str]] = {}  # For each value, words that follow "fails when".
    needs: ClassVar[tuple[Feature, ...]] = ("eager",)  # The device must have one of these, if any.
    turns: ClassVar[int] = 2  # How many calls of a case get each kind of its extremes.

    def choices(self, call: Call, adapter: Adapter) -> Iterable[Choice]:
        """Lists those that a valid call allows in any case."""
        return ()

    def choices_if_invalid(self, call: Call) -> Iterable[Choice]:
        """Lists those that an invalid call allows, and that leave it invalid."""
        return ()

    def extremes(self, call: Call, adapter: Adapter) -> Iterable[Choice]:
        """Lists those that a case with the marker `extremes` makes sure of."""
        return ()

    def kind_of(self, choice: Choice, call: Call) -> Hashable:
        """Extremes of one kind stand for each other, so only the first few are made."""
        return choice

    def is_possible(self, choice: Choice, call: Call) -> bool:
        """Tells whether an extreme suits the call, which may take the CPU a while to find."""
        return True

    def milder(self, choice: Choice) -> Iterable[Choice]:
        """Lists ordinary choices that an extreme includes. One that fails too is reported."""
        return ()

    def changes_values(self, choice: Choice) -> bool:
        """Tells whether the choice changes the expected result, as other input values do."""
        return False

    def change_values(self, call: Call, choice: Choice, adapter: Adapter) -> Call:
        """Gives the changed call. The shrinker may hand that in again, to be left as it is."""
        return call

    def apply(self, program: Program, choice: Choice, context: Context) -> Program:
        """Raises `Unjudgeable` if the variation turns out to be no valid call."""
        return program

    def describe(self, choice: Choice) -> str:
        return self.phrases[choice.value]


def depends_on_memory(call: Call) -> bool:
    """Tells whether an op of the call takes only some strides, or reads around its tensors."""
    specs = call.spec, *map(spec_of, call.expected.aten)
    return any(spec.reads_storage or spec.needs_its_strides for spec in specs)


def out_names(count: int) -> list[str]:
    """Names the tensors that `out=` is given for this many results."""
    return [OUT.name] if count == 1 else [f"{OUT.name}_{at}" for at in range(count)]
