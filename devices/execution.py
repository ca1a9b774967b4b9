"""Ways to tell whether an op ran on the device, or fell back to the CPU."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from conformance.devices import torch_private
from conformance.devices.adapter import Watch
from conformance.formats.results import Execution

_COMPOSITE_KEYS = (
    "CompositeImplicitAutograd",
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
)


@cache
def from_kernel_table(aten_op: str, device_type: str) -> Execution:
    """What the dispatcher will do with this op."""
    key = torch_private.dispatch_key(device_type)
    aten_op = aten_op.removesuffix(".default")
    kernels = [aten_op, "copy_", "_copy_from"] if aten_op in ("_to_copy", "copy_") else [aten_op]
    if torch_private.has_kernel(aten_op, "CompositeExplicitAutogradNonFunctional"):
        # A structured op makes its result, and calls its `out=` form.
        kernels += torch_private.out_overloads(torch_private.shared_name(aten_op.partition(".")[0]))
        aten_op = kernels[-1]
    if any(torch_private.has_kernel(kernel, key) for kernel in kernels):
        return "native"
    if any(torch_private.has_kernel(aten_op, composite) for composite in _COMPOSITE_KEYS):
        return "unknown"  # It is made of other ops, which may go either way.
    exists = torch_private.has_kernel(aten_op, "CPU")
    return "fallback" if exists and torch_private.has_backend_fallback(key) else "unknown"


@contextmanager
def by_counters(aten_op: str, metrics: Any, prefix: str) -> Iterator[Watch]:
    """Lazy backends count "aten::op" when they fall back, and "<prefix>::op" when they do not."""
    name = aten_op.partition(".")[0]
    counters: dict[str, Execution] = {f"aten::{aten_op}": "fallback", f"aten::{name}": "fallback"}
    counters[f"{prefix}::{name}"] = "native"
    if name in ("_to_copy", "copy_"):
        counters[f"{prefix}::_copy_from"] = "native"

    def read() -> dict[str, int]:
        return {counter: metrics.counter_value(counter) or 0 for counter in counters}

    watch, before = Watch(), read()
    try:
        yield watch
    finally:
        risen = (counters[counter] for counter, now in read().items() if now > before[counter])
        watch.execution = next(risen, watch.execution)


@contextmanager
def overhearing_stderr() -> Iterator[bytearray]:
    """Collect what native code writes to stderr, and then pass it on."""
    heard = bytearray()
    with tempfile.TemporaryFile() as copy, os.fdopen(os.dup(2), "wb") as stderr:
        os.dup2(copy.fileno(), 2)
        try:
            yield heard
        finally:
            os.dup2(stderr.fileno(), 2)
            copy.seek(0)
            heard += copy.read()
            stderr.write(heard)
