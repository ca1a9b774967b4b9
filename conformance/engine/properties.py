"""Runs Hypothesis the way a gate needs it: seeded, bounded, and replayable.

Every private API of Hypothesis that the harness uses is here.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import hypothesis.core
import hypothesis.internal.conjecture.engine
import hypothesis.internal.conjecture.providers
import numpy as np
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis.errors import Flaky

from conformance.dtypes import ALL_DTYPES, from_bytes, name_of, raw_bytes
from conformance.results import Level

_EXAMPLES: dict[Level, int] = {"smoke": 6, "standard": 25, "exhaustive": 400}
_DTYPES = {name_of(dtype): dtype for dtype in ALL_DTYPES}


def configure(level: Level) -> None:
    """Call before the suites are imported, since `@given` reads the settings then."""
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
    # Its own 300 s would turn a failure into a timeout.
    hypothesis.internal.conjecture.engine.MAX_SHRINKING_SECONDS = 5
    # It draws literals from the modules that happen to be loaded, so `-k` would change inputs.
    providers = hypothesis.internal.conjecture.providers
    providers._get_local_constants = lambda: providers._local_constants


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """As `--hypothesis-seed` does, but for one test."""
    core: Any = hypothesis.core
    before, core.global_force_seed = core.global_force_seed, seed
    try:
        yield
    finally:
        core.global_force_seed = before


def is_flaky(error: BaseException) -> bool:
    return isinstance(error, Flaky)


def encode_example(function: str, arguments: Mapping[str, Any]) -> str:
    """As JSON, so that a baseline holds data and never code. "" if a value has no encoding."""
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
