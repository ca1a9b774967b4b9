"""Follows a test's arguments, so that a failure can be written down and replayed."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from conformance.engine import properties
from conformance.engine.check_results import CheckResult, Failed, NotChecked
from conformance.engine.device import Device, NoResult

Test = Callable[..., Any]


class Examples:
    """A parametrized test has one, and a property test as many as Hypothesis draws."""

    def __init__(
        self,
        test: Test,
        arguments: Mapping[str, Any],
        device: Device,
        results: list[CheckResult],
        on_progress: Callable[[], None],
    ) -> None:
        self._test, self._device, self._results = test, device, results
        self._on_progress = on_progress
        self.counterexample = ""  # The arguments of the first example that failed.
        self._latest = test, arguments

    @property
    def latest(self) -> tuple[Test, Mapping[str, Any]]:
        if self._device.replay:
            function, arguments = self._device.replay
            return function, {"device": self._device, **arguments}
        return self._latest

    def keep_latest(self) -> None:
        """As the case's counterexample, unless it has one."""
        if not self.counterexample:
            function, arguments = self.latest
            drawn = {name: value for name, value in arguments.items() if name != "device"}
            self.counterexample = properties.encode_example(function.__name__, drawn)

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
            self._on_progress()
            start = len(self._results)
            try:
                with suppress(NoResult):
                    inner(*args, **kwargs)
            finally:
                if any(isinstance(result, Failed) for result in self._results[start:]):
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
            self._results.append(
                NotChecked("the baseline's counterexample no longer fits its case")
            )
            return
        self._device.replay = None if function is test else (function, arguments)
        function(device=self._device, **arguments)
