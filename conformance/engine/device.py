"""The `device` fixture: all that a suite can ask of the device under test."""

from collections.abc import Callable, Mapping
from typing import Any, get_args

import pytest
import torch

from conformance.devices import Feature
from conformance.devices.torch_private import python_overrides
from conformance.engine.call import Call, Misplaced, bind
from conformance.engine.checker import Checker
from conformance.engine.ops import OPS
from conformance.errors import unknown

Function = Callable[..., Any]


class NoResult(Exception):
    """`Device.run` has nothing to return. The reason is already in the ledger."""


class Device:
    """Checks take CPU tensors. A mismatch is recorded, and the case goes on."""

    def __init__(self, checker: Checker, op: str, on_direct_use: Callable[[], None]) -> None:
        self._on_direct_use = on_direct_use
        self._checker = checker
        self._adapter = adapter = checker.bench.adapter
        self._op = op
        self._controls: dict[Function, Call] = {}
        self.type = adapter.type
        """The torch device type, as in "npu"."""
        self.index = adapter.index
        self.card = adapter.card(adapter.index)
        """The card under test, as in "npu:0"."""
        self.cards = adapter.cards
        self.module: Any = adapter.module
        """`torch.npu` or its like, or None."""
        self.replay: tuple[Function, Mapping[str, Any]] | None = None
        """A test that builds its input step by step sets this to a function of its module and the
        arguments, besides `device`, that make the same steps. Repro scripts call that instead."""

    def check(
        self, function: Function, /, *args: Any, reference: Function | None = None, **kwargs: Any
    ) -> None:
        """Run `function` on the device in many variations, and judge each.

        A function that has no oracle must return one tensor, exactly that which `reference`, or
        else the function itself, returns on the CPU.
        """
        __tracebackhide__ = True
        self._check(function, args, kwargs, reference)

    def run(self, function: Function, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        """`check`, and return the plain result on the CPU. With no right result, the test ends."""
        __tracebackhide__ = True
        result = self._check(function, args, kwargs, None)
        if result is None:
            raise NoResult
        return result

    def check_raises(self, function: Function, /, *args: Any, **kwargs: Any) -> None:
        """The call must raise. That counts only if a valid call of the function works.

        For a function that has no oracle, `check` a valid call first.
        """
        __tracebackhide__ = True
        call = bind(function, args, kwargs, None, self._op)
        control = call.simplest() if function in OPS else self._controls.get(function)
        if control is None:
            raise ValueError("check_raises needs a control: check a valid call of it first")
        with python_overrides(enabled=False):
            self._checker.check_raises(call, control)

    def on_host(self, tensor: torch.Tensor) -> Misplaced:
        """An argument for `check_raises` that is left on the CPU."""
        self.require("own_memory")
        return Misplaced(tensor, "host")

    def on_other_card(self, tensor: torch.Tensor) -> Misplaced:
        """An argument for `check_raises` that is put on a second card."""
        self.require("eager", cards=2)
        return Misplaced(tensor, "other card")

    @property
    def other_index(self) -> int:
        """Skips the case if there is no second card."""
        self.require(cards=2)
        return (self.index + 1) % self.cards

    @property
    def other_card(self) -> str:
        return self._adapter.card(self.other_index)

    def has(self, *features: Feature) -> bool:
        for feature in features:
            if feature not in get_args(Feature):
                raise unknown("feature", feature, get_args(Feature))
        return self._adapter.features.issuperset(features)

    def require(self, *features: Feature, cards: int = 1, gigabytes: float = 0) -> None:
        """Skip the case, with the reason, unless the device has all this."""
        __tracebackhide__ = True
        self._on_direct_use()
        for feature in features:
            if not self.has(feature):
                pytest.skip(f"needs the feature `{feature}`")
        if self.cards < cards:
            pytest.skip(f"needs {cards} cards")
        if gigabytes and (self._adapter.free_memory() or 0) < gigabytes * 2**30:
            pytest.skip(f"needs {gigabytes} GB of device memory that is known to be free")

    def _check(
        self,
        function: Function,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        reference: Function | None,
    ) -> torch.Tensor | None:
        __tracebackhide__ = True
        call = bind(function, args, kwargs, reference, self._op)
        if "out" in call.arguments or call.places:
            raise ValueError("check places its arguments and supplies `out` itself")
        self._controls[function] = call
        with python_overrides(enabled=False):  # Oracles work on the CPU. A trial switches back.
            plain = self._checker.check(call)
        return None if plain.difference else plain.actual
