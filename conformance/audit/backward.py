"""Watches the gradients that flow through one call of a compiled graph, and changes none."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

import torch

from conformance.audit.live_call import reading
from conformance.devices import following_private, torch_private
from conformance.engine.live import download

Edge = tuple[Any, int]  # An autograd node, and which of its inputs a gradient goes to.
Gradients = Sequence[torch.Tensor | None]
# It is given the gradient of each result, and those of the inputs that were wanted, by name.
OnEnd = Callable[[Gradients, Mapping[str, torch.Tensor | None]], None]


def edge_of(tensor: torch.Tensor) -> Edge:
    edge = torch.autograd.graph.get_gradient_edge(tensor)
    return edge.node, edge.output_nr


class BackwardWatch:
    """It is made just before the call, and `attach` comes just after."""

    def __init__(
        self, inputs: Mapping[str, torch.Tensor], hidden: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._inputs = {edge_of(each): name for name, each in inputs.items() if each.requires_grad}
        self._first_node, self._hidden = torch_private.autograd_nodes_made(), hidden
        self._seen: dict[str | int, torch.Tensor] = {}  # By an input's name, or a result's place.
        self._wanted: list[str] | None = None

    def attach(self, results: list[torch.Tensor], on_end: OnEnd) -> None:
        self._count, self._on_end = len(results), on_end
        made = range(self._first_node, torch_private.autograd_nodes_made())

        def is_of_the_call(node: Any) -> bool:
            return node is not None and following_private.number_of_node(node) in made

        outputs: dict[Edge, int] = {}
        for at, result in enumerate(results):
            if is_of_the_call(result.grad_fn) and edge_of(result) not in outputs:
                outputs[edge_of(result)] = at
                result.grad_fn.register_prehook(partial(self._arrives, at, result.output_nr))  # type: ignore[union-attr]
        waiting, nodes = [node for node, _ in outputs], set()
        while waiting:
            if (node := waiting.pop()) not in nodes:
                nodes.add(node)
                edges = node.next_functions
                waiting += [each for each, _ in edges if is_of_the_call(each)]
                keys = [self._inputs.get(edge, outputs.get(edge)) for edge in edges]
                if any(key is not None for key in keys):
                    node.register_hook(partial(self._leaves, keys))

    def _arrives(self, at: int, position: int, gradients: Gradients) -> None:
        if self._wanted is None:
            inputs = self._inputs.items()
            self._wanted = [
                n for (node, _), n in inputs if following_private.gradient_is_wanted(node)
            ]
            following_private.after_the_backward_pass(self._end)
        self._add(at, gradients[position], 1)

    def _leaves(self, keys: list[str | int | None], gradients: Gradients, _: Gradients) -> None:
        for key, gradient in zip(keys, gradients, strict=False):
            # What one result hands to another is no part of what came from outside.
            if key is not None:
                self._add(key, gradient, 1 if isinstance(key, str) else -1)

    def _add(self, key: str | int, gradient: torch.Tensor | None, sign: int) -> None:
        if gradient is not None and self._inputs:
            with self._hidden(), reading(), suppress(RuntimeError):
                copy = download(gradient) * sign
                self._seen[key] = self._seen[key] + copy if key in self._seen else copy

    def _end(self) -> None:
        seen, self._seen, self._inputs = self._seen, {}, {}  # A second pass is not watched.
        upstream = [seen.get(at) for at in range(self._count)]
        if self._wanted and any(each is not None for each in upstream):
            self._on_end(upstream, {name: seen.get(name) for name in self._wanted})
