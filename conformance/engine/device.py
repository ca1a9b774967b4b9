"""The `device` fixture: all that a suite can ask of the device under test."""

from collections.abc import Callable, Mapping
from typing import Any, get_args

import pytest
import torch

from conformance.devices import Feature
from conformance.devices.torch_private import map_leaves, python_overrides
from conformance.engine.calls.call import Call, Misplaced, bind
from conformance.engine.calls.functions import Request
from conformance.engine.calls.ops import OPS
from conformance.engine.checker import Checker
from conformance.engine.source.portable import results_in
from conformance.engine.trials import coverage
from conformance.engine.trials.trial import Trial
from conformance.errors import unknown
from conformance.inputs import random_tensor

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
        self._drawn: set[Function] = set()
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
        self,
        function: Function,
        /,
        *args: Any,
        reference: Function | None = None,
        canonical: Function | None = None,
        **kwargs: Any,
    ) -> None:
        """Run `function` on the device in many variations, and judge each.

        It must give what `reference`, or else the function itself, gives on the CPU, but for
        rounding. If its result is not unique, `canonical(results, *args, **kwargs)` makes a list
        of tensors that are. `device=device.card` stands for whichever card a variation uses.
        """
        __tracebackhide__ = True
        self._check(Request(function, args, kwargs, reference, canonical))

    def check_gradients(
        self, function: Function, /, *args: Any, reference: Function | None = None, **kwargs: Any
    ) -> None:
        """`check` the gradient of each tensor that requires one, for a random upstream gradient."""
        __tracebackhide__ = True
        if not self.has("eager"):
            self._checker.ledger.not_checked("needs the feature `eager`", is_plain=True)
            return
        with python_overrides(enabled=False):
            on_cpu = {n: "cpu" if n == "device" else _copied(v) for n, v in kwargs.items()}
            try:
                results = results_in((reference or function)(*_copied(args), **on_cpu))
            except Exception as error:
                raise self._checker.rejects(f"the CPU raised {error!r}") from None
            upstream = [
                random_tensor(tuple(result.shape), result.dtype, -2, 2)
                if result.requires_grad
                else None
                for result in results
            ]
        if all(gradient is None for gradient in upstream):
            raise self._checker.rejects("no result has a gradient. An argument must require one")
        self._check(Request(function, args, kwargs, reference, upstream=upstream))

    def run(self, function: Function, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        """`check`, and return the plain result on the CPU. With no right result, the test ends."""
        __tracebackhide__ = True
        plain = self._check(Request(function, args, kwargs))
        if plain is None or plain.difference:
            raise NoResult
        return plain.actual[0]

    def draw(self, function: Function, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Call a random op on the device, and bring its result back for the test to judge."""
        __tracebackhide__ = True
        self.require("eager")

        def call() -> torch.Tensor:
            moved = map_leaves(lambda tensor: tensor.to(self.card, copy=True), args)
            return results_in(function(*moved, **kwargs))[0]

        result = call().cpu()
        if function not in self._drawn:
            self._drawn.add(function)
            self._checker.ledger.reached(coverage.observe(call, function, self._adapter))
        return result

    def check_raises(self, function: Function, /, *args: Any, **kwargs: Any) -> None:
        """The call must raise. That counts only if a valid call of the function works.

        For a function that has no oracle, `check` a valid call first.
        """
        __tracebackhide__ = True
        call = self._bind(Request(function, args, kwargs))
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
        return self._adapter.other_index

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

    def _bind(self, request: Request) -> Call:
        return bind(request, self._op, self._adapter.operand_bits())

    def _check(self, request: Request) -> Trial | None:
        __tracebackhide__ = True
        with python_overrides(enabled=False):  # Oracles work on the CPU. A trial switches back.
            call = self._bind(request)
            if "out" in request.kwargs or call.places:
                raise ValueError("check places its arguments and supplies `out` itself")
            self._controls[request.function] = call
            return self._checker.check(call)


def _copied(value: Any) -> Any:
    return map_leaves(torch.clone, value)
