"""Every private API of torch.compile that the harness relies on. Importing it takes seconds."""

import logging
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from unittest import mock

import torch._dynamo
import torch._functorch.config
from torch._dynamo import exc
from torch._dynamo.output_graph import OutputGraph

Backend = Callable[..., Callable[..., Any]]

COMPILE_ERROR = exc.TorchDynamoException


def backend_names() -> list[str]:
    return list(torch._dynamo.list_backends(exclude_tags=()))


def backend_named(name: str) -> Backend:
    backend: Backend = torch._dynamo.lookup_backend(name)
    return backend


def register_backend(name: str, backend: Backend) -> None:
    if name not in backend_names():
        torch._dynamo.register_backend(backend, name)


def compile_backward_at_once() -> None:
    """So that all errors of compilation come from the call, and none from `backward`."""
    if hasattr(torch._functorch.config, "force_non_lazy_backward_lowering"):
        torch._functorch.config.force_non_lazy_backward_lowering = True


def switch_off_trace_log() -> None:
    """pytest would capture this log, and its having a handler makes Dynamo write it."""
    if "TORCH_TRACE" not in os.environ:
        log = logging.getLogger("torch.__trace")
        log.handlers.clear()
        log.propagate, log.disabled = True, True


def keep_caches_in(folder: str) -> None:
    """Those that Inductor and AOTAutograd write to disk."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder


def is_a_graph_break(error: Exception) -> bool:
    """Whether Dynamo can run the function only by leaving some or all of it to eager mode."""
    breaks = exc.Unsupported, exc.UserError, exc.UncapturedHigherOrderOpError
    return isinstance(error, breaks) or "found no compiled frames" in str(error)


def cause_of(error: Exception) -> BaseException:
    """The backend's own error, if Dynamo has wrapped one."""
    inner = getattr(error, "inner_exception", None)
    return cause_of(inner) if isinstance(inner, Exception) else error


class Choice(NamedTuple):
    """Holds what a script gave `torch.compile` to choose its backend."""

    name: str  # It need not be a registered one.
    backend: Any  # A function, or "inductor".
    keywords: dict[str, Any]


def wrapping_compiled_graphs(
    wrap: Callable[[torch.fx.GraphModule, Choice, Callable[[], Any]], Any],
) -> AbstractContextManager[object]:
    """Has Dynamo run what `wrap` gives, which gets each graph and a function that compiles it."""
    original = OutputGraph.call_user_compiler

    def call_user_compiler(output: Any, graph: torch.fx.GraphModule, *examples: Any) -> Any:
        if output.export:
            return original(output, graph, *examples)
        return wrap(
            graph, _choice_in(output.compiler_fn), lambda: original(output, graph, *examples)
        )

    return mock.patch.object(OutputGraph, "call_user_compiler", call_user_compiler)


def _choice_in(compiler: Any) -> Choice:
    for wrapped in ("_torchdynamo_orig_backend", "_torchdynamo_orig_callable"):
        while hasattr(compiler, wrapped):
            compiler = getattr(compiler, wrapped)
    if isinstance(compiler, torch._TorchCompileInductorWrapper):
        return Choice(
            "inductor", "inductor", {"options": compiler.config} if compiler.config else {}
        )
    if isinstance(compiler, torch._TorchCompileWrapper):
        return Choice(compiler.compiler_name, compiler.compiler_fn, compiler.kwargs)
    return Choice(getattr(compiler, "__name__", type(compiler).__name__), compiler, {})


def has_compiled_anything() -> bool:
    return bool(torch._dynamo.convert_frame.output_codes.seen)


def example_of(node: torch.fx.Node) -> Any:
    """Gives the fake value that Dynamo worked out for a node."""
    return node.meta.get("example_value")


SET_GRAD_MODE = torch._C._set_grad_enabled
ENTER_AUTOCAST = torch.amp.autocast_mode._enter_autocast
EXIT_AUTOCAST = torch.amp.autocast_mode._exit_autocast
