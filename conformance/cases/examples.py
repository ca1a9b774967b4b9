"""Runs Hypothesis seeded and bounded, and follows a test's arguments so that they can be replayed.

Every private API of Hypothesis that the harness uses is here.
"""

import functools
import inspect
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import hypothesis.core
import hypothesis.internal.conjecture.engine
import hypothesis.internal.conjecture.providers
import numpy as np
import torch
from hypothesis import HealthCheck, Phase, settings

from conformance.cases.device import Device, NoResult
from conformance.engine.trial import CheckResult, Failed, NotChecked
from conformance.formats.results import Level
from conformance.torchapi.dtypes import ALL_DTYPES, from_bytes, name_of, raw_bytes

Test = Callable[..., Any]
_EXAMPLES: dict[Level, int] = {"smoke": 6, "standard": 25, "exhaustive": 400}
_MOST_SECONDS_TO_SHRINK = 5  # Hypothesis's own 300 would turn a failure into a timeout.
_DTYPES = {name_of(dtype): dtype for dtype in ALL_DTYPES}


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
        self.has_failed = False  # An example's assertion has, and Hypothesis may be shrinking it.
        self._latest = test, arguments

    @property
    def latest(self) -> tuple[Test, Mapping[str, Any]]:
        if self._device.replay:
            function, arguments = self._device.replay
            return function, {"device": self._device, **arguments}
        return self._latest

    def keep_latest(self) -> None:
        """Keeps the latest example as the case's counterexample, unless it has one."""
        if not self.counterexample:
            function, arguments = self.latest
            drawn = {name: value for name, value in arguments.items() if name != "device"}
            self.counterexample = encode_example(function.__name__, drawn)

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
            except AssertionError:
                self.has_failed = True
                raise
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
            name, arguments = decode_example(counterexample)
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


def configure_hypothesis(level: Level) -> None:
    """This must come before the suites are imported, since `@given` reads the settings then."""
    settings.register_profile(
        "conformance",
        max_examples=_EXAMPLES[level],
        stateful_step_count=30,
        phases=(Phase.explicit, Phase.generate, Phase.shrink),
        suppress_health_check=list(HealthCheck),
        deadline=None,
        database=None,
        derandomize=False,
        print_blob=False,
        report_multiple_bugs=False,
    )
    settings.load_profile("conformance")
    limit_shrinking(_MOST_SECONDS_TO_SHRINK)
    # It draws literals from the modules that happen to be loaded, so `-k` would change inputs.
    providers = hypothesis.internal.conjecture.providers
    providers._get_local_constants = lambda: providers._local_constants


def limit_shrinking(seconds: float) -> None:
    engine: Any = hypothesis.internal.conjecture.engine
    engine.MAX_SHRINKING_SECONDS = min(seconds, _MOST_SECONDS_TO_SHRINK)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Does what `--hypothesis-seed` does, but for one test."""
    core: Any = hypothesis.core
    before, core.global_force_seed = core.global_force_seed, seed
    try:
        yield
    finally:
        core.global_force_seed = before


def encode_example(function: str, arguments: Mapping[str, Any]) -> str:
    """Writes JSON, so that a baseline holds no code. It gives "" if a value has no encoding."""
    try:
        return json.dumps({function: arguments}, default=_encode, separators=(",", ":"))
    except TypeError:
        return ""


def decode_example(text: str) -> tuple[str, dict[str, Any]]:
    """Raises `ValueError` if the text is not what `encode_example` writes."""
    try:
        ((function, arguments),) = json.loads(text, object_hook=_decode).items()
        return function, dict(arguments)
    except (AttributeError, KeyError, TypeError, RuntimeError) as error:
        raise ValueError(f"not a counterexample: {error}") from error


def _encode(value: Any) -> dict[str, Any]:
    if isinstance(value, torch.dtype):
        return {"$dtype": name_of(value)}
    if isinstance(value, torch.Tensor):
        return {"$tensor": [name_of(value.dtype), value.shape, raw_bytes(value).tobytes().hex()]}
    raise TypeError(type(value))


def _decode(mapping: dict[str, Any]) -> Any:
    if "$dtype" in mapping:
        return _DTYPES[mapping["$dtype"]]
    if "$tensor" in mapping:
        dtype, shape, digits = mapping["$tensor"]
        return from_bytes(np.frombuffer(bytes.fromhex(digits), np.uint8), _DTYPES[dtype], shape)
    return mapping
