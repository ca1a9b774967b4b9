"""Presents each launch of a Triton kernel as a call of a custom op, which is defined on the fly.

The op has the kernel's name and parameters, and may write to any of its tensors. So the one engine
judges a launch as it does any custom op. Triton is never imported here, and this is the one file
that knows its private names.
"""

import inspect
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial, wraps
from itertools import combinations, count
from types import FrameType, SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch

from conformance.audit.imports import after_import
from conformance.devices import torch_private
from conformance.devices.torch_private import Op
from conformance.errors import Gap, Unjudgeable
from conformance.oracles.custom_ops import are_the_same
from conformance.oracles.references import reference_for, register_reference
from conformance.sources.recorded.description import LAUNCHES

OnCall = Callable[[Op, dict[str, Any], Callable[[], Any]], Any]

_GRID = "launch_grid"  # The op's one parameter beyond the kernel's own.
# A launch below one of these is part of another call, or is the audit's own.
_JUDGING = ("conformance.audit.auditor", "conformance.engine.", "conformance.oracles.")
_MOST_WORK: Any = 10_000  # In numpy's search for a shared element. Its stubs allow only 0 and -1.

_ops: dict[Hashable, Op] = {}  # Torch keeps an op for good, so these outlast an audit.
_numbers = count(1)
_lock = threading.Lock()


class _Thread(threading.local):
    is_hidden = False


_thread = _Thread()


@contextmanager
def following_triton(on_call: OnCall, device_type: str) -> Iterator[None]:
    """Hands over each launch on this type of device, or with "", on any, from every thread."""

    def following(run: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(run)
        def followed(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
            launch = partial(run, kernel, *args, grid=grid, warmup=warmup, **kwargs)
            if warmup or _thread.is_hidden or _is_inside_a_call():  # A warm-up only compiles.
                return launch()
            with _hidden():
                call = _as_a_call(partial(run, kernel), kernel, args, kwargs, grid, device_type)
                return on_call(*call, launch) if call else launch()

        return followed

    with ExitStack() as stack:

        def patch(module: str, kind: str, method: str, wrap: Callable[[Any], Any]) -> None:
            owner = getattr(sys.modules[module], kind)
            stack.enter_context(mock.patch.object(owner, method, wrap(getattr(owner, method))))

        for module, kind, method, wrap in (
            ("triton.runtime.jit", "JITFunction", "run", following),
            ("triton.runtime.interpreter", "InterpretedFunction", "run", following),
            # It times each configuration many times, and then launches the best in the usual way.
            ("triton.runtime.autotuner", "Autotuner", "_bench", _hidden()),
        ):
            stack.callback(after_import(module, partial(patch, module, kind, method, wrap)))
        yield


@contextmanager
def _hidden() -> Iterator[None]:
    """Hides the calls that Triton makes for itself, as when its interpreter copies a tensor."""
    was_hidden, _thread.is_hidden = _thread.is_hidden, True
    try:
        with torch_private.without_dispatch_modes():
            yield
    finally:
        _thread.is_hidden = was_hidden


def _is_inside_a_call() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and not str(frame.f_globals.get("__name__")).startswith(_JUDGING):
        frame = frame.f_back
    return frame is not None


def _as_a_call(
    run: Callable[..., Any],
    kernel: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    grid: Any,
    device_type: str,
) -> tuple[Op, dict[str, Any]] | None:
    """Gives None for a launch on another device, or with arguments that Triton will reject."""
    signature = _signature(kernel.fn)
    options = {name: each for name, each in kwargs.items() if name not in signature.parameters}
    try:
        bound = signature.bind(*args, **{n: v for n, v in kwargs.items() if n not in options})
    except TypeError:
        return None
    bound.apply_defaults()
    values = bound.arguments
    tensors = [tensor for value in values.values() for tensor in _tensors_inside(value)]
    if device_type and tensors and all(each.device.type != device_type for each in tensors):
        return None
    if reference_for(kernel) is None:
        arguments = {n: v if _type_of(v) else type(v).__name__ for n, v in values.items()}
        return _op_with_no_reference(kernel.fn.__name__, tuple(values)), arguments
    form = _Form.of(kernel, values, options)
    sizes = [int(size) for size in (grid(dict(values)) if callable(grid) else grid)]
    return form.op(run, device_type), form.arguments(values) | {_GRID: sizes}


_signature = cache(inspect.signature)


@cache
def _library() -> torch.library.Library:
    return torch.library.Library(LAUNCHES, "FRAGMENT")


def _new_op(name: str, parameters: list[str]) -> Op:
    return torch_private.define_op(_library(), f"{name}.form{next(_numbers)}", parameters)


def _op_with_no_reference(name: str, parameters: tuple[str, ...]) -> Op:
    """It has the kernel's plain name if that is free, since a report asks for a reference by it."""
    typed = [f"Any {parameter}" for parameter in parameters]
    with _lock:
        if (name, parameters) not in _ops:
            is_free = torch_private.overload_named(f"{LAUNCHES}::{name}") is None
            define = partial(torch_private.define_op, _library()) if is_free else _new_op
            _ops[name, parameters] = define(name, typed)
        return _ops[name, parameters]


def _type_of(value: Any) -> str:
    """Gives its type in a schema, or "" if no schema can hold it."""
    if isinstance(value, torch.Tensor):
        return "Tensor"
    if type(value) is int:
        return "int" if -(2**63) <= value < 2**63 else ""
    return type(value).__name__ if type(value) in (bool, float) else ""


def _tensors_inside(value: Any) -> list[torch.Tensor]:
    if isinstance(value, tuple):
        return [tensor for item in value for tensor in _tensors_inside(item)]
    if isinstance(value, torch.Tensor):
        return [value]
    base = getattr(value, "base", None)  # That of a descriptor, or of a reinterpreted tensor.
    return [base] if isinstance(base, torch.Tensor) else []


@dataclass
class _Form:
    """Holds what the launches that one op stands for have in common."""

    kernel: Any
    types: dict[str, str]  # Of the parameters that the op is given. The rest follow from these:
    constants: dict[str, Any]  # Such as None, a dtype, or another kernel.
    twins: dict[str, str]  # A tensor that is given twice, with its first name.
    overlapping: list[str]  # Tensors that share only some of their elements with another.
    options: dict[str, Any]  # Such as `num_warps`.
    problem: str = ""

    @classmethod
    def of(cls, kernel: Any, values: Mapping[str, Any], options: dict[str, Any]) -> "_Form":
        form, first_names = cls(kernel, {}, {}, {}, [], options), dict[Hashable, str]()
        for name, value in values.items():
            if isinstance(value, torch.Tensor):
                view = value.device, value.data_ptr(), value.dtype, value.shape, value.stride()
                if first_names.setdefault(view, name) != name:
                    form.twins[name] = first_names[view]
                    continue
            if kind := _type_of(value):
                form.types[name] = kind
            elif _tensors_inside(value):
                form.problem = f"`{name}` holds a tensor inside a {type(value).__name__}"
            else:
                form.constants[name] = value
        for pair in combinations(first_names.values(), 2):
            if _overlap(*(values[name] for name in pair)):
                form.overlapping += pair
        return form

    def arguments(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: values[name] for name in self.types}

    def op(self, run: Callable[..., Any], device_type: str) -> Op:
        key = self.kernel.fn, device_type, repr([*vars(self).values()][1:])
        with _lock:
            if key not in _ops:
                _ops[key] = self._define(run, device_type)
            return _ops[key]

    def _define(self, run: Callable[..., Any], device_type: str) -> Op:
        def launch_again(*given: Any) -> None:
            values = self._values(given)
            with _hidden():
                run(**values, grid=tuple(given[-1]), warmup=False, **self.options)

        parameters = [
            f"Tensor(t{at}!) {name}" if kind == "Tensor" else f"{kind} {name}"
            for at, (name, kind) in enumerate(self.types.items())
        ]
        op = _new_op(self.kernel.fn.__name__, [*parameters, f"int[] {_GRID}"])
        register_reference(op, self._refer)
        if device_type:  # A failing launch is repeated, to see whether it is flaky.
            _library().impl(op, launch_again, torch_private.dispatch_key(device_type))
        return op

    def _values(self, given: tuple[Any, ...]) -> dict[str, Any]:
        """Turns the op's arguments into the kernel's, in their order."""
        values = dict(zip(self.types, given, strict=False)) | self.constants
        values |= {name: values[first] for name, first in self.twins.items()}
        return {name: values[name] for name in _signature(self.kernel.fn).parameters}

    def _refer(self, *given: Any) -> None:
        if self.problem:
            raise Unjudgeable(self.problem, Gap.INCONCLUSIVE)
        reference, values = reference_for(self.kernel), self._values(given)
        assert reference
        # Each tensor has a copy of its own here, so a write to one would not reach the other.
        with torch_private.without_dispatch_modes():
            before = {name: values[name].clone() for name in self.overlapping}
        reference(*values.values())
        with torch_private.without_dispatch_modes():
            for name, earlier in before.items():
                if not are_the_same([earlier], [values[name]]):
                    reason = f"it writes to `{name}`, which overlaps another argument"
                    raise Unjudgeable(reason, Gap.INCONCLUSIVE)


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Tells whether they share an element. The queries and keys of one projection share none."""
    if not (first.numel() and second.numel() and torch_private.share_memory(first, second)):
        return False
    try:
        return np.shares_memory(_addresses(first), _addresses(second), max_work=_MOST_WORK)
    except np.exceptions.TooHardError:
        return True


def _addresses(tensor: torch.Tensor) -> Any:
    """Shows numpy where the elements lie. Nothing reads them."""
    interface = {
        "data": (tensor.data_ptr(), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
        "typestr": f"|V{tensor.itemsize}",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
