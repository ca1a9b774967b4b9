"""`--compile=BACKEND`: makes a graph adapter of an eager device and a backend of torch.compile."""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from conformance.declarations import Declarations, Deviation
from conformance.devices import dynamo_private
from conformance.devices.adapter import GRAPH_FEATURES, Adapter, CannotCompile, Watch
from conformance.devices.emulation import compiler as emulated_compiler
from conformance.errors import SetupError, in_full, unknown

Function = Callable[..., Any]

# Dynamo holds on to all that it has compiled. A case seldom goes back further than this.
_MOST_FUNCTIONS_KEPT = 64

_RUN_SOURCE = """\
def run(function, *arguments):
    try:
        return torch.compile(function, backend={backend!r}, fullgraph=True)(*arguments)
    except torch._dynamo.exc.Unsupported:
        return torch.compile(function, backend={backend!r})(*arguments)"""

_EMULATOR_SOURCE = "from conformance.devices.emulation import compiler\ncompiler.install()"

_numbers = itertools.count()


@dataclass(kw_only=True)
class CompilingAdapter(Adapter):
    """It runs each function through torch.compile, and counts what the backend's code ran."""

    device: Adapter
    backend: dynamo_private.Backend
    _caches: "tempfile.TemporaryDirectory[str]"
    _whole: dict[Function, Function] = field(default_factory=dict)  # Each compiled as one graph.
    _graph_runs: int = 0
    _fallbacks: int = 0

    def run(self, function: Function, *arguments: Any) -> Any:
        try:
            return self._run_whole_or_in_parts(function, arguments)
        except dynamo_private.COMPILE_ERROR as error:
            raise CannotCompile(in_full(dynamo_private.cause_of(error))) from error

    @contextmanager
    def watch_graph(self) -> Iterator[Watch]:
        watch, graph_runs, fallbacks = Watch(), self._graph_runs, self._fallbacks
        yield watch
        if self._fallbacks > fallbacks:
            watch.execution = "fallback"
        elif self._graph_runs > graph_runs:
            watch.execution = "native"
        else:
            watch.is_idle = True

    def operand_bits(self) -> dict[str, int]:
        return self.device.operand_bits()

    def synchronize(self) -> None:
        self.device.synchronize()

    def is_healthy(self) -> bool:
        return self.device.is_healthy()

    def free_memory(self) -> int | None:
        return self.device.free_memory()

    def _run_whole_or_in_parts(self, function: Function, arguments: tuple[Any, ...]) -> Any:
        try:
            return self._compiled_whole(function)(*arguments)
        except RuntimeError as error:
            if not dynamo_private.is_a_graph_break(error):
                raise
        self._fallbacks += 1
        self._forget_all()  # The functions that it calls are compiled too, and would be cached.
        return torch.compile(_anew(function), backend=self._counting_backend)(*arguments)

    def _compiled_whole(self, function: Function) -> Function:
        if function not in self._whole:
            if len(self._whole) >= _MOST_FUNCTIONS_KEPT:
                self._forget_all()
            backend = self._counting_backend
            self._whole[function] = torch.compile(_anew(function), backend=backend, fullgraph=True)
        return self._whole[function]

    def _forget_all(self) -> None:
        self._whole.clear()
        torch.compiler.reset()

    def _counting_backend(self, graph: torch.fx.GraphModule, examples: list[Any]) -> Function:
        compiled = self.backend(graph, examples)

        def counted(*arguments: Any) -> Any:
            self._graph_runs += 1
            return compiled(*arguments)

        return counted


def _anew(function: Function) -> Function:
    """Dynamo caches by code object, and remembers by name which sizes have varied."""

    def entry(*arguments: Any) -> Any:
        return function(*arguments)

    entry.__code__ = entry.__code__.replace(co_name=f"graph_{next(_numbers)}")
    return entry


def compiler_declarations(device: Adapter, backend: str) -> Declarations:
    """Says how a backend's kernels are known to differ from the device's eager ones."""
    if (backend, device.pytorch_backend, device.emulated) != ("inductor", "cuda", False):
        return Declarations()
    reason = "Inductor builds its CUDA kernels to flush them (PyTorch's issue 125557)"
    return Declarations(deviations=(Deviation(name="flushes-subnormals", reason=reason),))


def through_compiler(device: Adapter, backend: str) -> Adapter:
    """Raises `SetupError` unless the backend exists, and torch.compile calls it."""
    if "eager" not in device.features:
        raise SetupError(f"{device.name} compiles its own graphs. Drop --compile.")
    setup = [device.setup_source]
    if backend == emulated_compiler.NAME:
        if not device.emulated:
            raise SetupError(f"--compile={backend} needs an emulator. Use --device=npu.")
        emulated_compiler.install()
        setup.append(_EMULATOR_SOURCE)
    if backend not in dynamo_private.backend_names():
        error = unknown("backend", backend, dynamo_private.backend_names())
        raise SetupError(f"{error} Register your own with --device-import=MODULE[:FUNC].")
    # Code that an earlier build of the compiler has left on disk must not answer for this one.
    caches = tempfile.TemporaryDirectory(prefix="conformance-", ignore_cleanup_errors=True)
    dynamo_private.keep_caches_in(caches.name)
    dynamo_private.compile_backward_at_once()
    dynamo_private.switch_off_trace_log()
    adapter = CompilingAdapter(
        name=f"{device.name}+{backend}",
        type=device.type,
        index=device.index,
        emulated=device.emulated,
        why=device.why,
        chip=device.chip,
        versions=device.versions,
        features=GRAPH_FEATURES | {"compiles"},
        declarations=device.declarations + compiler_declarations(device, backend),
        faults=device.faults,
        setup_source="\n".join([*setup, _RUN_SOURCE.format(backend=backend)]).strip(),
        pytorch_backend=device.pytorch_backend,
        precision_switches=device.precision_switches,
        unvaried_switches=device.unvaried_switches,
        device=device,
        backend=dynamo_private.backend_named(backend),
        _caches=caches,
    )
    _require_the_backend_is_called(adapter)
    return adapter


def _require_the_backend_is_called(adapter: Adapter) -> None:
    """An error of the backend shows that it was, and the suites will report it."""
    try:
        with adapter.watch_graph() as watch:
            adapter.run(lambda x: x + x, torch.ones(2).to(adapter.card(adapter.index)))
    except Exception:
        return
    if watch.is_idle or watch.execution == "fallback":
        raise SetupError(
            "torch.compile runs functions eagerly here, and never calls the backend. "
            "Unset TORCH_COMPILE_DISABLE, TORCHDYNAMO_DISABLE and TORCHDYNAMO_SUPPRESS_ERRORS."
        )
