"""Follows a test's arguments, so that a failure can be written down and replayed."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from conformance.engine import properties
from conformance.engine.device import Device, NoResult
from conformance.engine.verdicts.ledger import Ledger

Test = Callable[..., Any]


class Examples:
    """A parametrized test has one, and a property test as many as Hypothesis draws."""

    def __init__(
        self, test: Test, arguments: Mapping[str, Any], device: Device, ledger: Ledger
    ) -> None:
        self._test, self._device, self._ledger = test, device, ledger
        self._latest = test, arguments

    @property
    def latest(self) -> tuple[Test, Mapping[str, Any]]:
        if self._device.replay:
            function, arguments = self._device.replay
            return function, {"device": self._device, **arguments}
        return self._latest

    def keep_latest(self) -> None:
        """As the case's counterexample, unless it has one."""
        if not self._ledger.counterexample:
            function, arguments = self.latest
            drawn = {name: value for name, value in arguments.items() if name != "device"}
            self._ledger.counterexample = properties.encode_example(function.__name__, drawn)

    @contextmanager
    def watched(self) -> Iterator[Test]:
        """Notes the arguments of each drawn example. Yields the function that they go to."""
        if (handle := getattr(self._test, "hypothesis", None)) is None:
            yield self._test
            return
        inner = handle.inner_test
        signature = inspect.signature(inner)

        @functools.wraps(inner)
        def watched(*args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            self._latest = inner, signature.bind(*args, **kwargs).arguments
            before = self._ledger.mismatches
            try:
                with suppress(NoResult):
                    inner(*args, **kwargs)
            finally:
                if self._ledger.mismatches > before:
                    self.keep_latest()

        handle.inner_test = watched
        try:
            yield watched
        finally:
            handle.inner_test = inner

    def replay(self, counterexample: str, test: Test) -> None:
        __tracebackhide__ = True
        try:
            name, arguments = properties.decode_example(counterexample)
            module = inspect.unwrap(test).__globals__
            function = test if name == test.__name__ else module[name]
            if inspect.unwrap(function).__globals__ is not module:
                raise KeyError(name)
            inspect.signature(function).bind(device=self._device, **arguments)
        except (ValueError, KeyError, TypeError, AttributeError):
            self._ledger.unchecked["the baseline's counterexample no longer fits its case"] += 1
            return
        self._device.replay = None if function is test else (function, arguments)
        function(device=self._device, **arguments)
