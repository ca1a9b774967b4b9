"""Random sequences of allocations, views, copies, moves and card switches, against the CPU."""

from typing import Any

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from conformance.api import Device, assert_same
from conformance.suites.device.common import sample

DTYPES = st.sampled_from(["float32", "int32", "float16", "uint8"])
PICKS = st.integers(0, 30)


class Twins:
    """Each tensor, and its model on the CPU. A step is a method's name and its arguments."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.current = device.index
        self.tensors: list[tuple[torch.Tensor, torch.Tensor, str]] = []  # With where it belongs.

    def take(self, step: list[Any]) -> None:
        getattr(self, step[0])(*step[1:])
        for actual, model, home in self.tensors:
            assert_same(actual, model, on=home)

    def place(self, where: str) -> tuple[str, str]:
        """How it is spelled, and what that must come to."""
        if where == "host" or self.device.type == "cpu":
            return "cpu", "cpu"
        if where == "current":
            return self.device.type, f"{self.device.type}:{self.current}"
        card = self.device.other_card if where == "other" else self.device.card
        return card, card

    def pick(self, number: int) -> tuple[torch.Tensor, torch.Tensor, str]:
        return self.tensors[-1 - number % len(self.tensors)]

    def allocate(self, where: str, dtype: str, rows: int, columns: int) -> None:
        spelling, home = self.place(where)
        model = sample(rows, columns, dtype=getattr(torch, dtype)) + len(self.tensors)
        self.tensors.append((model.to(spelling, copy=True), model, home))

    def view(self, number: int, start: int, step: int, transposed: bool) -> None:
        actual, model, home = self.pick(number)
        if transposed:
            actual, model = actual.t(), model.t()
        rows = slice(start % len(model), None, step)
        self.tensors.append((actual[rows], model[rows], home))

    def move(self, number: int, where: str, dtype: str) -> None:
        (actual, model, _), (spelling, home) = self.pick(number), self.place(where)
        target = getattr(torch, dtype)
        self.tensors.append(
            (actual.to(spelling, target, copy=True), model.to(target, copy=True), home)
        )

    def copy(self, into: int, source: int) -> None:
        """As much as fits, through a clone, since the two may overlap."""
        pairs = list(zip(self.pick(into)[:2], self.pick(source)[:2], strict=True))
        rows, columns = map(min, *(t.shape for t in pairs[1]))
        for destination, origin in pairs:
            destination[:rows, :columns].copy_(origin[:rows, :columns].clone())

    def fill(self, number: int, value: int) -> None:
        for tensor in self.pick(number)[:2]:
            tensor.fill_(value)

    def free(self, number: int) -> None:
        del self.tensors[number % len(self.tensors)]

    def switch(self, index: int) -> None:
        self.current = index
        self.device.module.set_device(index)


def replay(device: Device, steps: list[list[Any]]) -> None:
    device.require("eager")  # A baseline's counterexample is replayed before the test begins.
    twins = Twins(device)
    try:
        for step in steps:
            twins.take(step)
    finally:
        if twins.current != device.index:
            twins.switch(device.index)


@pytest.mark.hypothesis
def test_any_sequence(device: Device) -> None:
    device.require("eager", cards=device.cards)
    places = st.sampled_from(["card", "current", "host", *(["other"] if device.cards > 1 else [])])
    sizes = st.integers(1, 5)

    class Machine(RuleBasedStateMachine):
        def __init__(self) -> None:
            super().__init__()
            self.twins = Twins(device)
            self.steps: list[list[Any]] = []
            device.replay = replay, {"steps": self.steps}

        def take(self, *step: Any) -> None:
            self.steps.append(list(step))
            self.twins.take(list(step))

        @initialize(dtype=DTYPES)
        def start(self, dtype: str) -> None:
            self.take("allocate", "card", dtype, 4, 5)

        @rule(where=places, dtype=DTYPES, rows=sizes, columns=sizes)
        def allocate(self, where: str, dtype: str, rows: int, columns: int) -> None:
            self.take("allocate", where, dtype, rows, columns)

        @rule(number=PICKS, start=PICKS, step=st.integers(1, 2), transposed=st.booleans())
        def view(self, number: int, start: int, step: int, transposed: bool) -> None:
            self.take("view", number, start, step, transposed)

        @rule(number=PICKS, where=places, dtype=DTYPES)
        def move(self, number: int, where: str, dtype: str) -> None:
            self.take("move", number, where, dtype)

        @rule(into=PICKS, source=PICKS)
        def copy(self, into: int, source: int) -> None:
            self.take("copy", into, source)

        @rule(number=PICKS, value=st.integers(0, 100))
        def fill(self, number: int, value: int) -> None:
            self.take("fill", number, value)

        @precondition(lambda self: len(self.twins.tensors) > 1)
        @rule(number=PICKS)
        def free(self, number: int) -> None:
            self.take("free", number)

        @precondition(lambda self: device.has("current_card"))
        @rule(index=st.integers(0, device.cards - 1))
        def switch(self, index: int) -> None:
            self.take("switch", index)

        def teardown(self) -> None:
            if self.twins.current != device.index:
                self.twins.switch(device.index)

    run_state_machine_as_test(Machine, settings=settings())
