"""Gathers the distinct calls of a script into a workload, and keeps its data out of that."""

import ast
import linecache
import math
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from decimal import ROUND_DOWN, Context, Decimal
from functools import cache, partial, wraps
from itertools import product
from types import FrameType
from typing import Any, cast
from unittest import mock

import torch
from msgspec.structs import replace
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from conformance.audit.interception import intercepting
from conformance.audit.location import Locator
from conformance.audit.triton_launches import following_triton
from conformance.devices import precision, torch_private
from conformance.devices.torch_private import (
    Op,
    full_name_of,
    integer_list_names,
    integer_names,
    name_of,
    python_overrides,
    tensors_in,
)
from conformance.errors import Unjudgeable
from conformance.formats.workload import MOST_MODULES, RecordedCall, Workload, oldest_format_for
from conformance.ops.table import spec_for
from conformance.oracles.kernel.conventions import acts_on_memory, is_bookkeeping
from conformance.sources.recorded.description import LAUNCHES, describe, signature_of, with_ranges
from conformance.sources.recorded.workloads import why_not_replayable

aten = torch.ops.aten

_CALLS_WITH_RANGES = 8  # Of each distinct call. To measure more would slow a long script down.
_MOST_SCALARS = 4  # Sets of floats for one signature. An optimizer has new ones at each step.
_MOST_STEPS = 2  # Of a recurrent layer. The second is the first to get a state from another.
_ATTENTION = aten.scaled_dot_product_attention.default
_RECURRENT = (
    *(aten.gru.input, aten.gru.data, aten.gru_cell.default),
    *(aten.lstm.input, aten.lstm.data, aten.lstm_cell.default),
)
_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
_LIMITS = {torch.finfo(dtype).max for dtype in _FLOATS} | {2**bits - 1 for bits in (31, 63)}
# The integer parameters that no shape depends on. Any other is a size or a setting, and is kept.
_POSITIONS = {"index", "shifts", "diagonal", "ignore_index", "padding_idx"}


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
            torch.compiler.set_stance("force_eager"),  # A compiled kernel makes no ATen calls.
            _WholeAttention(self._note),
            self._routing_as_on_an_accelerator(),
            following_triton(self._on_call, device_type=""),
            self._scalars.watching_reads(),
            intercepting(self._on_call),
        ):
            yield

    @contextmanager
    def _routing_as_on_an_accelerator(self) -> Iterator[None]:
        """PyTorch makes these ops of simple ones on the CPU, and of fused ones on a device.

        A workload of the simple ones would pass on a device that cannot run the model.
        """
        routers: dict[Op, Callable[..., Any]] = {aten.dropout.default: _dropout}
        routers |= {op: partial(self._recurrent, op) for op in _RECURRENT}
        with ExitStack() as stack:
            for (op, router), key in product(routers.items(), ("CPU", "Meta")):
                stack.callback(torch_private.reroute(op, key, router))
            yield

    def _recurrent(self, op: Op, /, *args: Any) -> Any:
        """Records the layer whole, for a device to pick its kernels, and then its steps too."""
        with precision.without_onednn():
            result = torch_private.run_composite_kernel(op, *args)
        with torch_private.usual_dispatch(), python_overrides(enabled=False):
            whole = _first_steps(op, torch_private.by_name(op, args, {}))
        self._note(*whole)

        def on_backward(_: object) -> None:
            self._note(*whole, backward=True)

        if outputs := [each for each in tensors_in(result) if each.requires_grad]:
            torch.autograd.graph.register_multi_grad_hook(outputs, on_backward, mode="any")
        return result

    def workload(self, name: str) -> Workload:
        calls = [
            replace(each.call, count=each.count, modules=tuple(each.modules))
            for variants in self._calls.values()
            for each in variants.values()
            if each.count
        ]
        return Workload(oldest_format_for(calls), name, calls, str(torch.__version__))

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

    def _note(
        self, op: Op, arguments: dict[str, Any], *, backward: bool = False
    ) -> _Distinct | None:
        with self._lock, torch_private.usual_dispatch(), python_overrides(enabled=False):
            module = self._locator.locate().module
            if _is_initialising() or is_bookkeeping(op) or acts_on_memory(op):
                return None
            try:
                distinct = self._distinct(op, self._scalars.without_data(op, arguments), backward)
            except Unjudgeable as reason:
                self.left_out[
                    f"{op if op.namespace == 'aten' else full_name_of(op)}: {reason}"
                ] += 1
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

    def _distinct(self, op: Op, arguments: dict[str, Any], backward: bool) -> _Distinct:
        if op.namespace == LAUNCHES:
            raise Unjudgeable("a workload holds no code, and so no Triton kernel")
        if op is aten._pack_padded_sequence.default:
            raise Unjudgeable("the lengths of its sequences are data")
        if op.is_view or spec_for(op).is_uninitialised:
            # It has no kernel that sizes could matter to, so one call will do.
            key: Hashable = op, getattr(arguments.get("self"), "dtype", None)
        else:
            key = op, backward, tuple(arguments), signature_of(list(arguments.values()))
        # One that was never counted has only raised, and must not stand for calls that work.
        variants = {floats: each for floats, each in self._calls.get(key, {}).items() if each.count}
        floats = repr([value for value in arguments.values() if isinstance(value, float)])
        if floats in variants or len(variants) == _MOST_SCALARS:
            return variants.get(floats) or next(reversed(variants.values()))
        call = replace(describe(op, arguments, has_a_host=False), backward=backward)
        if reason := why_not_replayable(call):
            raise Unjudgeable(reason)
        self._calls[key] = variants
        return variants.setdefault(floats, _Distinct(call))


def _dropout(input: torch.Tensor, p: float, train: bool) -> Any:
    if train and 0 < p < 1 and input.numel():
        return torch.native_dropout(input, p, train)[0]
    return torch_private.run_composite_kernel(aten.dropout.default, input, p, train)


def _first_steps(op: Op, arguments: dict[str, Any]) -> tuple[Op, dict[str, Any]]:
    """Cuts a layer's call to its first steps, since each later one meets the same kernels."""
    if "batch_sizes" in arguments:  # The first step of a packed sequence has the whole batch.
        rest = {n: each for n, each in arguments.items() if n not in ("data", "batch_sizes")}
        first = arguments["data"][None, : int(arguments["batch_sizes"][0])]
        op, arguments = op.overloadpacket.input, {"input": first, **rest, "batch_first": False}
    if "batch_first" not in arguments:
        return op, arguments
    sequence, dim = arguments["input"], int(arguments["batch_first"])
    steps = sequence.narrow(dim, 0, min(_MOST_STEPS, sequence.shape[dim])).contiguous()
    # The dropout between its layers is recorded by itself.
    return op, arguments | {"input": steps, "dropout": 0.0}


class _WholeAttention(TorchFunctionMode):
    """Records attention whole too, for a device to pick its own kernel."""

    def __init__(self, note: Callable[[Op, dict[str, Any]], object]) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention:
            self._note(_ATTENTION, torch_private.by_name(_ATTENTION, args, kwargs or {}))
        return func(*args, **(kwargs or {}))


def _is_initialising() -> bool:
    """Weights are drawn on the host, before a model is moved."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename != torch.nn.init.__file__:
        frame = frame.f_back
    return frame is not None


_POSITIONS |= {"low", "high", "from", "to"}
_ENDS = ("start", "end"), ("low", "high"), ("from", "to"), ("min", "max"), ("min_val", "max_val")
_MOST_ELEMENTS_NOTED = 1024  # A larger tensor is not spelled out in a script.
_MOST_NUMBERS_NOTED = 2**20


class ScalarFilter:
    """Keeps a script's data out of the scalar arguments of a workload.

    A number that has left a tensor cannot be followed through Python's arithmetic, or numpy's. So
    each scalar is cut to one digit, as ranges are, unless the calling code spells it out.
    """

    def __init__(self) -> None:
        # A script may spell out its data too, so a number that it has read is no constant.
        self._read: set[float] = set()

    @contextmanager
    def watching_reads(self) -> Iterator[None]:
        """Notes what `tolist` and `numpy` give in any thread, since they make no ATen call."""
        tolist = torch.Tensor.tolist

        def noting(method: Any) -> Any:
            @wraps(method)
            def read(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
                result = method(tensor, *args, **kwargs)
                if tensor.numel() <= _MOST_ELEMENTS_NOTED:
                    self.note_read(result if method is tolist else result.tolist())
                return result

            return read

        with ExitStack() as stack:
            for name in ("tolist", "numpy"):
                noted = noting(getattr(torch.Tensor, name))
                stack.enter_context(mock.patch.object(torch.Tensor, name, noted))
            yield

    def note_read(self, value: object) -> None:
        """Notes any numbers that a call has returned."""
        if isinstance(value, list):
            for item in value:
                self.note_read(item)
        elif isinstance(value, int | float) and len(self._read) < _MOST_NUMBERS_NOTED:
            self._read.add(abs(value))

    def without_data(self, op: Op, arguments: dict[str, Any]) -> dict[str, Any]:
        """Returns the arguments of a call that is as valid as the real one."""
        sizes, kept = (integer_names(op) | integer_list_names(op)) - _POSITIONS, dict(arguments)
        for name, value in arguments.items():
            if name not in sizes or (op.is_view and name in ("start", "end")):
                kept[name] = self._rounded(value)
            if name.startswith("scales") and isinstance(value, float) and kept[name] != value:
                kept[name] = None  # It must fit the output's size, from which it then follows.
        for low, high in _ENDS:
            ends = arguments.get(low, 0), arguments.get(high)
            if not all(isinstance(end, int | float) for end in ends):
                continue
            first, last = cast(tuple[float, float], ends)
            if name_of(op) == "arange" and isinstance(last - first, int):
                kept[high] = kept.get(low, 0) + last - first  # The length is a size.
            elif first < last and kept.get(low, 0) >= kept[high]:
                kept[high] = kept[low] + (1 if isinstance(last, int) else abs(kept[low]))
        return kept

    def _rounded(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._rounded(item) for item in value]
        if isinstance(value, complex):
            return complex(self._rounded(value.real), self._rounded(value.imag))
        if not isinstance(value, int | float) or not math.isfinite(value):
            return value
        rounded, size = _to_one_digit(value), abs(value)
        is_round = rounded == value or size in _LIMITS or math.frexp(size)[0] == 0.5
        if is_round or (size not in self._read and _is_spelled_out(size)):
            return value
        return rounded


def _to_one_digit(value: float) -> float:
    """It rounds towards zero, so a probability or an index stays in range, and none becomes 0."""
    rounded = Context(prec=1, rounding=ROUND_DOWN).plus(Decimal(str(value + 0)))
    if isinstance(value, int):
        return int(rounded)
    # A factor or an exponent of 1 would leave the kernel nothing to do.
    return math.copysign(2.0, value) if 1 < abs(value) < 2 else float(rounded)


def _is_spelled_out(number: float) -> bool:
    """Says whether it stands in the source of any code that is making the current call."""
    frame: FrameType | None = sys._getframe()
    while frame and number not in _numbers_in(frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None


@cache
def _numbers_in(file: str) -> frozenset[float]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # It has changed on disk, or is no Python.
        return frozenset()
    values = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return frozenset(value for value in values if isinstance(value, int | float))
