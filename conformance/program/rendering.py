"""Prints a program as Python, for a failure's message or a repro script."""

from collections.abc import Mapping
from enum import Enum
from typing import Any

import torch

from conformance.program.data import (
    RESULT,
    Function,
    InTorch,
    Method,
    Node,
    Operator,
    Place,
    Program,
    Ref,
    Subprogram,
    define,
)
from conformance.program.literals import literal
from conformance.program.naming import short_name_of, spelling_of


class Renderer:
    """Writes calls as a message shows them. A script's renderer also defines what they use."""

    def __init__(self, cards: Mapping[Place, str]) -> None:
        self._cards = cards
        self._definitions: list[str] = []  # Of the subprograms that the next statement uses.

    def name_function(self, function: Function) -> str:
        """Of a function or a class that is not torch's."""
        return short_name_of(function)

    def name_tensor(self, tensor: torch.Tensor, hint: str = "data") -> str:
        """Of a CPU tensor that is part of the program."""
        return literal(tensor)

    def constant(self, value: Any) -> str:
        """Of any other argument, such as a number or a list."""
        return literal(value, self.expression)

    def shorten(self, node: Node) -> str:
        """What to show in place of a node, or "" to show it in full."""
        return node.summary

    def expression(self, value: Any) -> str:
        match value:
            case Ref(name):
                return name
            case Place():
                return repr(self._cards[value])
            case InTorch(path):
                return f"torch.{path}"
            case Node():
                return self.shorten(value) or self._call(value)
            case Subprogram():
                return self._subprogram(value)
            case torch.Tensor():
                return self.name_tensor(value)
            case _ if callable(value):
                return spelling_of(value) or self.name_function(value)
            case Enum():
                return f"{self.expression(type(value))}({self.expression(value.value)})"
        return self.constant(value)

    def statements(self, nodes: tuple[Node, ...]) -> list[str]:
        lines = []
        for node in nodes:
            if node.function is define:
                lines += self.definition(node.name, node.args[0])
                continue
            call = self.expression(node)
            lines += [*self._definitions, f"{node.name} = {call}" if node.name else call]
            self._definitions = []
        return lines

    def definition(self, name: str, subprogram: Subprogram) -> list[str]:
        earlier, self._definitions = self._definitions, []
        body = [*self.statements(subprogram.nodes), f"return {self.expression(subprogram.returns)}"]
        self._definitions = earlier
        return [f"def {name}({', '.join(subprogram.parameters)}):", *(f"    {x}" for x in body)]

    def uploads(self, program: Program) -> list[str]:
        """The lines that make each input on the device."""
        lines = []
        uploaded: dict[int, str] = {}
        for name, spec in program.inputs.items():
            storage = program.storage_name(name)
            if (earlier := uploaded.setdefault(id(spec.storage), storage)) != storage:
                lines.append(f"{storage} = {earlier}")
            else:
                data = self.name_tensor(spec.storage, f"{name}_data")
                lines.append(f"{storage} = {data}.to({self.expression(spec.place)}, copy=True)")
            if spec.view:
                lazy = f".{spec.lazy}()" if spec.lazy else ""
                lines.append(f"{name} = {storage}.as_strided{tuple(spec.view)}{lazy}")
        return lines

    def _operation(self, symbol: str, left: Any, right: Any) -> str:
        if symbol == "[]":
            indices = right if type(right) is tuple and len(right) > 1 else (right,)
            return f"{self._operand(left)}[{', '.join(map(self._index, indices))}]"
        return f"{self._operand(left)} {symbol} {self._operand(right)}"

    def _operand(self, value: Any) -> str:
        is_infix = isinstance(value, Node) and isinstance(value.function, Operator)
        needs_brackets = is_infix and value.function.symbol != "[]"
        return f"({self.expression(value)})" if needs_brackets else self.expression(value)

    def _index(self, index: Any) -> str:
        if not isinstance(index, slice):
            return self.expression(index)
        ends = ("" if end is None else str(end) for end in (index.start, index.stop))
        return ":".join(ends) + (f":{index.step}" if index.step else "")

    def _call(self, node: Node) -> str:
        if isinstance(node.function, Operator):
            return self._operation(node.function.symbol, *node.args)
        arguments = [self.expression(value) for value in node.args]
        if isinstance(node.function, Method):
            function = f"{arguments.pop(0)}.{node.function.name}"
        else:
            function = self.expression(node.function)
        arguments += [f"{name}={self.expression(value)}" for name, value in node.kwargs.items()]
        return f"{function}({', '.join(arguments)})"

    def _subprogram(self, subprogram: Subprogram) -> str:
        parameters = ", ".join(subprogram.parameters)
        if len(subprogram.nodes) == 1 and subprogram.returns == Ref(RESULT):
            return f"lambda {parameters}: {self.expression(subprogram.nodes[0])}"
        name = f"_function{len(self._definitions) or ''}"
        self._definitions = [*self._definitions, *self.definition(name, subprogram)]
        return name
