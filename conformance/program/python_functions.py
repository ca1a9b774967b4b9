"""Makes a real Python function of a subprogram, so that a compiler traces no harness code."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch

from conformance.program.data import Function, Node, Place, Subprogram
from conformance.program.literals import has_literal
from conformance.program.rendering import Renderer


class FunctionSource(Renderer):
    """The text of one function, as a repro script has it, and the objects that it names."""

    def __init__(self, name: str, subprogram: Subprogram, cards: Mapping[Place, str]) -> None:
        super().__init__(cards)
        self._name = name
        self._objects: dict[str, Any] = {"torch": torch}
        self._text = "\n".join(self.definition(name, subprogram))

    @property
    def key(self) -> Hashable:
        """The same for two that do the same, for as long as a function of either is alive."""
        return self._text, *map(id, self._objects.values())

    def function(self) -> Function:
        """A new one at each call, of which no compiler has seen anything."""
        scope = dict(self._objects)
        exec(compile(self._text, "<graph>", "exec"), scope)
        function: Function = scope[self._name]
        # TorchScript needs a module's name. Dynamo would import one that the scope named.
        function.__module__ = "graph"
        return function

    def shorten(self, node: Node) -> str:
        return ""

    def name_function(self, function: Function) -> str:
        return self._named(function)

    def name_tensor(self, tensor: torch.Tensor, hint: str = "data") -> str:
        return self._named(tensor)

    def constant(self, value: Any) -> str:
        keeps_its_type = has_literal(value) and not isinstance(value, np.generic)
        return super().constant(value) if keeps_its_type else self._named(value)

    def _named(self, value: object) -> str:
        name = f"_object{len(self._objects)}"
        self._objects[name] = value
        return name
