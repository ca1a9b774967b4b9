"""Presents the backend that a script gave `torch.compile` as a graph device, for the engine."""

import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from conformance.devices import Adapter, dynamo_private
from conformance.devices.adapter import GRAPH_FEATURES
from conformance.devices.compiling import compiler_declarations
from conformance.devices.dynamo_private import Choice
from conformance.devices.torch_private import map_leaves, tensors_in
from conformance.engine.executors import GraphExecutor
from conformance.engine.trial import TrialRunner
from conformance.program.data import Function, Program
from conformance.program.printing import literal


@dataclass(kw_only=True)
class ScriptsCompiler(Adapter):
    device: Adapter
    choice: Choice = field(init=False)  # That of the graph that is being judged.
    is_dynamic: bool = False

    def choose(self, choice: Choice, *, is_dynamic: bool) -> None:
        self.choice, self.is_dynamic = choice, is_dynamic
        self.declarations = self.device.declarations + compiler_declarations(
            self.device, choice.name
        )

    def run(self, function: Function, *arguments: Any) -> Any:
        _, backend, keywords = self.choice
        compiled = torch.compile(function, backend=backend, dynamic=self.is_dynamic, **keywords)
        return with_history(compiled, *arguments)

    def operand_bits(self) -> dict[str, int]:
        return self.device.operand_bits()

    def is_healthy(self) -> bool:
        return self.device.is_healthy()

    def script_setup(self) -> str:
        keywords = self.choice.keywords | {"dynamic": self.is_dynamic}
        given = "".join(f", {name}={literal(value)}" for name, value in keywords.items())
        run = f"    return torch.compile(function, backend=backend{given})(*arguments)"
        lines = self.device.script_setup(), *_backend_source(self.choice)
        return "\n".join([*lines, "def run(function, *arguments):", run]).strip()


def with_history(compiled: Function, *arguments: Any) -> Any:
    """Makes the call. A result that autograd has lost gives gradients of zero, and no error."""

    def known(result: torch.Tensor) -> torch.Tensor:
        is_lost = result.is_floating_point() and not result.requires_grad
        return result.detach().requires_grad_() if is_lost else result

    results = compiled(*arguments)
    is_differentiated = any(each.requires_grad for each in tensors_in(arguments))
    return map_leaves(known, results) if is_differentiated else results


def _backend_source(choice: Choice) -> list[str]:
    """Writes Python that names the backend or imports it, if it can be found outside the script."""
    module = getattr(choice.backend, "__module__", "torch")
    is_registered = choice.name in dynamo_private.backend_names()
    if module.partition(".")[0] == "torch" and is_registered:
        return [f"backend = {choice.name!r}"]
    for name, each in list(sys.modules.items()):
        scope = getattr(each, "__dict__", {})
        file = scope.get("__file__")
        known_as = next((key for key, value in list(scope.items()) if value is choice.backend), "")
        if file and known_as and name not in ("__main__", "__mp_main__"):
            depth = name.count(".") + (Path(file).stem == "__init__")
            path = f"sys.path.append({str(Path(file).parents[depth])!r})"
            return [path, f"from {name} import {known_as} as backend"]
    # The script's own source must stay out of the report.
    remedy = "NOT RUN: the audited script defines its own backend. Put it here as `backend`"
    return [f"print({remedy!r})", "sys.exit(2)"]


class _Executor(GraphExecutor):
    def prepare(self, program: Program) -> Program:
        """A program with no graph of its own calls code that the script has compiled already."""
        return super().prepare(program) if program.definitions else program


def compilers_runner(device: Adapter) -> TrialRunner:
    adapter = ScriptsCompiler(
        name=device.name,
        type=device.type,
        index=device.index,
        emulated=device.emulated,
        chip=device.chip,
        versions=device.versions,
        features=GRAPH_FEATURES | {"compiles"},
        device=device,
    )
    return TrialRunner(_Executor(adapter))
