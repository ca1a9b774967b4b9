"""The private torch APIs by which an audit follows a user's script, and stays out of its way."""

import gc
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any
from unittest import mock

import torch
from torch.utils import _python_dispatch

from conformance.devices.torch_private import (
    Intercept,
    Op,
    by_name,
    is_tracing,
    map_leaves,
    takes_ops_itself,
    tensors_in,
    written_names,
)

_C: Any = torch._C
# The modules whose frames lie between a script's call and its kernel.
_ON_THE_WAY = re.compile(r"conformance\.(audit|devices\.\w+_private)|torch\._ops$")


MODULE_CALL = torch.nn.Module._call_impl.__code__  # It is on the stack while a module runs.


without_torch_functions = _C.DisableTorchFunction


class Follow(Intercept):
    """Intercepts a user's script, whose `torch.compile` must work as it does alone."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            if not _writes_to_a_list(func):
                return super().__torch_dispatch__(func, types, args, kwargs)
            # Under a mode, such a write is not counted, and autograd would then miss it.
            counts = [(each, each._version) for each in args[0] if not each.is_inference()]
            result = super().__torch_dispatch__(func, types, args, kwargs)
            torch.autograd.graph.increment_version([t for t, n in counts if t._version == n])
            return result
        except Exception as error:  # Its traceback must read as it would alone.
            frames = error.__traceback__
            while frames and _ON_THE_WAY.match(str(frames.tb_frame.f_globals.get("__name__"))):
                frames = frames.tb_next
            error.__traceback__ = frames
            raise


@cache
def _writes_to_a_list(op: Any) -> bool:
    return str(op).startswith("aten._foreach_") and "self" in written_names(op)


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Keeps Dynamo from compiling it or what it calls, and does not import Dynamo."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


hide_from_dynamo(Follow.__torch_dispatch__)


def switch_profiling(*, is_on: bool) -> None:
    """Says whether a profiler is to see this thread's ops."""
    _C._autograd._enable_record_function(is_on)


def set_following(modes: list[Follow], *, on_top: bool) -> None:
    """Gives this thread these `Follow` modes, outside any `with` block, and takes others away."""
    stack = _pop_user_modes()
    # Leaving inference mode or a backward pass puts the keys back, which then need their mode.
    may_remove = not torch.is_inference_mode_enabled() and _C._current_autograd_node() is None
    stack = [m for m in stack if not (may_remove and isinstance(m, Follow) and m not in modes)]
    new = [mode for mode in modes if mode not in stack]
    if new and torch.is_inference_mode_enabled():
        _keep_modes_on_after_inference_mode()
    for mode in [*stack, *new] if on_top else [*new, *stack]:
        _C._push_on_torch_dispatch_stack(mode)


def _pop_user_modes() -> list[Any]:
    """Gives them lowest first. Torch keeps its own modes, such as the fake one, apart."""
    count = sum(not m.is_infra_mode() for m in _python_dispatch._get_current_dispatch_mode_stack())
    return [_C._pop_torch_dispatch_stack(None) for _ in range(count)][::-1]


def _keep_modes_on_after_inference_mode() -> None:
    """Leaving it puts the keys back as they were, which switches off a mode pushed inside it."""

    def switch_on() -> None:
        if _C._len_torch_dispatch_stack():
            for key in (_C.DispatchKey.Python, _C.DispatchKey.PythonTLSSnapshot):
                _C._dispatch_tls_set_dispatch_key_included(key, True)

    for each in gc.get_referrers(torch.inference_mode):
        if isinstance(each, torch.inference_mode) and hasattr(each, "_inference_mode_context"):
            endings = ExitStack()
            endings.callback(switch_on)
            endings.push(each._inference_mode_context)
            each._inference_mode_context = endings  # type: ignore[assignment]


def lift_following() -> list[Any]:
    """Takes the `Follow` modes off this thread. It returns what `put_back` needs.

    To switch their keys off would not do: under a mode, torch cannot call a Python fallback.
    """
    if not _C._len_torch_dispatch_stack():
        return []
    stack = _pop_user_modes()
    for mode in stack:
        if not isinstance(mode, Follow):
            _C._push_on_torch_dispatch_stack(mode)
    return stack


def put_back(stack: list[Any]) -> None:
    if stack:
        _pop_user_modes()
        for mode in stack:
            _C._push_on_torch_dispatch_stack(mode)


@contextmanager
def wrapping_custom_ops(
    device_type: str, handler: Callable[..., Any], is_wanted: Callable[[Op], bool]
) -> Iterator[None]:
    """Does the same for the custom ops that are wanted. They may be defined at any time."""

    def wrapping(call: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(op: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not _C._len_torch_dispatch_stack() or op.__module__ == "torch._ops.aten":
                return call(op, *args, **kwargs)
            make_the_call = partial(call, op, *args, **kwargs)
            tensors = tensors_in([*args, *kwargs.values()])
            is_there = any(each.device.type == device_type for each in tensors)
            if not is_there or is_tracing(tensors) or any(map(takes_ops_itself, tensors)):
                return make_the_call()
            if (overload := _overload_for(op, args, kwargs)) is None or not is_wanted(overload):
                return make_the_call()
            with _python_dispatch._disable_current_modes():
                return handler(overload, by_name(overload, args, kwargs), make_the_call)

        hide_from_dynamo(wrapper)
        return wrapper

    with ExitStack() as stack:
        for kind in (torch._ops.OpOverload, torch._ops.OpOverloadPacket):
            stack.enter_context(mock.patch.object(kind, "__call__", wrapping(kind.__call__)))
        yield


def _overload_for(op: Any, args: Any, kwargs: Any) -> Op | None:
    if isinstance(op, torch._ops.OpOverload):
        return op
    try:
        return getattr(op, _C._jit_resolve_packet(op._qualified_op_name, *args, **kwargs))
    except (RuntimeError, AttributeError):  # The call itself says what is wrong with it.
        return None


def after_the_backward_pass(action: Callable[[], None]) -> None:
    """Has the running backward pass call this when it ends."""
    torch.autograd.Variable._execution_engine.queue_callback(action)


def gradient_is_wanted(node: Any) -> bool:
    """Tells whether the running backward pass is to give this autograd node its gradient."""
    if torch.autograd._is_checkpoint_valid():  # It is a plain `backward()`, which wants them all.
        return True
    try:
        return bool(_C._will_engine_execute_node(node))
    except RuntimeError:  # It refuses to say so of just the leaves that `autograd.grad` asks for.
        return True


def number_of_node(node: Any) -> int:
    return int(node._sequence_nr())


def process_group_of(given: Any) -> Any:
    """Gives the group that a collective op names: boxed, by its name, or as it is."""
    c10d = torch.distributed.distributed_c10d
    if isinstance(given, str):
        return c10d._resolve_process_group(given)  # type: ignore[arg-type]
    return c10d.ProcessGroup.unbox(given) if isinstance(given, torch.ScriptObject) else given


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def wait_for_collective(op: Op, result: Any) -> None:
    if op.namespace != "c10d":
        map_leaves(torch.ops._c10d_functional.wait_tensor, result)
    elif (work := result[-1] if isinstance(result, tuple) else result) is not None:
        unboxed = torch.distributed.distributed_c10d.Work.unbox(work)
        if unboxed is not None:  # A collective that is not asynchronous may have none.
            unboxed.wait()
