"""A PopART graph: built op by op from tensor ids, and then run whole on the emulated IPU."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from conformance.devices.emulation.dtypes import Array
from conformance.devices.ipu import emulator
from conformance.devices.standins import graph_ops

Kernel = Callable[..., torch.Tensor]
Values = dict[str, torch.Tensor]

GRADIENT_PREFIX = "Gradient___"


@dataclass(frozen=True)
class _Node:
    kernel: Kernel
    inputs: Sequence[str]


class Builder:
    def __init__(self) -> None:
        self.outputs: list[str] = []
        self._inputs: dict[str, torch.Tensor] = {}
        self._nodes: dict[str, _Node] = {}  # In the order of building, which is one to run them in.
        self.aiGraphcore = _Opset(self, graph_ops.GRAPHCORE)
        self.aiOnnx = _OnnxOpset(self, graph_ops.ONNX)
        for version in range(6, 12):
            setattr(self, f"aiOnnxOpset{version}", self.aiOnnx)

    def addInputTensor(self, data: Array, debugName: str = "") -> str:
        if not data.flags.c_contiguous:
            raise ValueError("an input must be C-contiguous")
        name = self._new_id(debugName or "input")
        self._inputs[name] = torch.from_numpy(np.array(data))
        return name

    addInitializedInputTensor = addInputTensor

    def addOutputTensor(self, name: str) -> None:
        self._require(name.removeprefix(GRADIENT_PREFIX))
        self.outputs.append(name)

    def add_node(
        self, kernel: Kernel, args: Sequence[str], *more: Any, debugContext: str = "", **named: Any
    ) -> str:
        self._require(*args)
        # What follows an op's own attributes is its debug name. Torch's functions take none.
        taken = kernel.__code__.co_argcount - len(args) if inspect.isfunction(kernel) else 0
        more, debugContext = more[:taken], next(iter(more[taken:]), debugContext)
        name = self._new_id(debugContext or kernel.__name__)
        self._nodes[name] = _Node(lambda *inputs: kernel(*inputs, *more, **named), list(args))
        return name

    def run(self, loss: Callable[[Values], torch.Tensor] | None = None) -> dict[str, Array]:
        """The value of every tensor by id, and with a loss, every gradient."""
        names: list[str] = []

        def graph(*inputs: torch.Tensor) -> list[torch.Tensor]:
            values = dict(zip(self._inputs, inputs, strict=True))
            with torch.set_grad_enabled(loss is not None):
                for tensor in inputs:
                    tensor.requires_grad_(loss is not None and tensor.is_floating_point())
                for name, node in self._nodes.items():
                    values[name] = node.kernel(*(values[each] for each in node.inputs))
                if loss:
                    values |= _gradients(loss(values), values)
            names.extend(values)
            return [tensor.detach() for tensor in values.values()]

        results = emulator.run(graph, *self._inputs.values())
        return {name: tensor.numpy() for name, tensor in zip(names, results, strict=True)}

    def _new_id(self, hint: str) -> str:
        return f"{hint}/{len(self._inputs) + len(self._nodes)}"

    def _require(self, *names: str) -> None:
        for name in names:
            if name not in self._inputs and name not in self._nodes:
                raise ValueError(f"the graph has no tensor {name!r}")


class _Opset:
    def __init__(self, builder: Builder, kernels: Mapping[str, Kernel]) -> None:
        self._builder, self._kernels = builder, kernels

    def __getattr__(self, name: str) -> Callable[..., str]:
        if name not in self._kernels:
            raise AttributeError(f"the stand-in for PopART has no op {name!r}")
        return partial(self._builder.add_node, self._kernels[name])


class _OnnxOpset(_Opset):
    def constant(self, value: Array, debugContext: str = "") -> str:
        return self._builder.addInputTensor(np.array(value, order="C"), debugContext or "constant")


def _gradients(loss: torch.Tensor, values: Values) -> Values:
    wanted = {GRADIENT_PREFIX + name: t for name, t in values.items() if t.requires_grad}
    found = torch.autograd.grad(loss, list(wanted.values()), materialize_grads=True)
    return dict(zip(wanted, found, strict=True))
