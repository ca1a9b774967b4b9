"""Gathers the distinct ATen calls of a script into a workload."""

import re
import sys
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from msgspec.structs import replace
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from conformance.audit.interception import intercepting
from conformance.audit.location import Locator
from conformance.audit.scalars import ScalarFilter
from conformance.devices import torch_private
from conformance.devices.torch_private import Op, python_overrides, tensors_in
from conformance.ops.table import spec_of
from conformance.oracles.expected import Unjudgeable
from conformance.recorded.conventions import acts_on_memory
from conformance.recorded.description import describe, signature_of, with_ranges
from conformance.recorded.validation import why_not_replayable
from conformance.workload import FORMAT, MOST_MODULES, RecordedCall, Workload

_CALLS_WITH_RANGES = 8  # Of each distinct call. To measure more would slow a long script down.
_MOST_SCALARS = 4  # Sets of floats for one signature. An optimizer has new ones at each step.
_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default


@dataclass
class _Distinct:
    call: RecordedCall
    count: int = 0
    modules: dict[str, None] = field(default_factory=dict)


class Recorder:
    def __init__(self) -> None:
        self._locator, self._scalars = Locator(), ScalarFilter()
        self._calls: dict[Hashable, dict[str, _Distinct]] = {}  # By signature, and by floats.
        self._lock = threading.RLock()
        self.left_out = Counter[str]()  # How many calls a workload cannot hold, by op and reason.

    @contextmanager
    def recording(self) -> Iterator[None]:
        """The CPU's own fused ops are switched off, since no other device would be given them."""
        with (
            sdpa_kernel(SDPBackend.MATH),
            self._locator.following_modules(),
            _FusedOps(self._note),
            self._scalars.watching_reads(),
            intercepting(self._on_call, {"cpu", "meta", *_accelerators()}),
        ):
            yield

    def workload(self, name: str) -> Workload:
        calls = [
            replace(each.call, count=each.count, modules=tuple(each.modules))
            for variants in self._calls.values()
            for each in variants.values()
            if each.count
        ]
        return Workload(FORMAT, name, calls, str(torch.__version__))

    def _on_call(self, op: Op, arguments: dict[str, Any], run: Callable[[], Any]) -> Any:
        distinct = self._note(op, arguments)  # Before the call, which may write to its arguments.
        try:
            result = run()
        except Exception:  # The script may catch it, as when it tries what a device can do.
            if distinct:
                distinct.count -= 1
            raise
        self._scalars.note_read(result)
        return result

    def _note(self, op: Op, arguments: dict[str, Any]) -> _Distinct | None:
        with self._lock, torch_private.usual_dispatch(), python_overrides(enabled=False):
            module = self._locator.locate().module
            if _is_initialising() or op.namespace == "profiler" or acts_on_memory(op):
                return None
            try:
                distinct = self._distinct(op, self._scalars.without_data(op, arguments))
            except Unjudgeable as reason:
                self.left_out[f"{op}: {reason}"] += 1
                return None
            distinct.count += 1
            if module and len(distinct.modules) < MOST_MODULES:
                # Layers that repeat make the same calls.
                distinct.modules[re.sub(r"(?<=\.)\d+(?=\.)", "*", module)[-500:]] = None
            if distinct.count <= _CALLS_WITH_RANGES and not op.is_view:
                tensors = tensors_in(list(arguments.values()))
                on_host = [each if each.is_meta else each.cpu() for each in tensors]
                distinct.call = with_ranges(distinct.call, on_host)
            return distinct

    def _distinct(self, op: Op, arguments: dict[str, Any]) -> _Distinct:
        if op.namespace != "aten":
            raise Unjudgeable("it is no ATen op")
        if op.is_view or spec_of(torch_private.name_of(op)).is_uninitialised:
            # It has no kernel that sizes could matter to, so one call will do.
            key: Hashable = op, getattr(arguments.get("self"), "dtype", None)
        else:
            key = op, tuple(arguments), signature_of(list(arguments.values()))
        variants = self._calls.get(key, {})
        floats = repr([value for value in arguments.values() if isinstance(value, float)])
        if floats in variants or len(variants) == _MOST_SCALARS:
            return variants.get(floats) or next(reversed(variants.values()))
        call = describe(op, arguments, has_a_host=False)
        if reason := why_not_replayable(call):
            raise Unjudgeable(reason)
        return self._calls.setdefault(key, variants).setdefault(floats, _Distinct(call))


class _FusedOps(TorchFunctionMode):
    """Records attention whole too, for a device to pick its own kernel. An LSTM goes by steps."""

    def __init__(self, note: Callable[[Op, dict[str, Any]], object]) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention:
            self._note(_ATTENTION, torch_private.by_name(_ATTENTION, args, kwargs or {}))
        if func is torch.lstm:
            with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
                return func(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _accelerators() -> list[str]:
    return [
        "cuda",
        "mps",
        "xpu",
        "privateuseone",
        *filter(None, [torch_private.custom_backend_name()]),
    ]


def _is_initialising() -> bool:
    """Weights are drawn on the host, before a model is moved."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename != torch.nn.init.__file__:
        frame = frame.f_back
    return frame is not None
