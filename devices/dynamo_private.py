"""Every private API of torch.compile that the harness relies on. Importing it takes seconds."""

import logging
import os
from collections.abc import Callable
from typing import Any

import torch._dynamo
import torch._functorch.config
from torch._dynamo import exc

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
