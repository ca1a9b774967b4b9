"""Prints a program as Python: for a failure's message, for a repro script, and for a compiler."""

import base64
import math
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from enum import Enum
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from conformance.program import helpers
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
from conformance.torchapi.dtypes import FLOAT4, name_of, raw_bytes

_NAMESPACES = (
    *("", "special", "linalg", "fft", "nn.functional", "masked", "signal.windows", "Tensor"),
)
_SPELLED_OUT = 512  # Nobody reads more elements than this, so a larger tensor is packed.
_SHOWN = 12  # About as many elements as fit on a line of a message.
_PLAIN_TYPES = {
    *("NoneType", "bool", "int", "float", "complex", "str", "bytes"),
    *("ellipsis", "slice", "range", "set", "frozenset"),
}


def function_named(name: str) -> Function:
    """Finds PyTorch's function of a name such as "nn.functional.gelu", or else the method."""
    function = _in_torch(name) or _in_torch(f"Tensor.{name}")
    if function is None:
        raise ValueError(f"torch has no function {name!r}")
    return function


def _in_torch(path: str) -> Function | None:
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found if callable(found) else None


def path_of(function: Function) -> str:
    """Says how a script that imports torch spells this function. It is "" if not torch's."""
    return _path_of(function) if isinstance(function, Hashable) else ""


def spelling_of(function: Function) -> str:
    """Does what `path_of` does, also for torch's private functions, which get no other forms."""
    name = getattr(function, "__name__", "")
    is_private = isinstance(name, str) and name.startswith("_") and _in_torch(name) is function
    return f"torch.{name}" if is_private else path_of(function)


@lru_cache(maxsize=4096)  # Room for all of torch's, and a bound on the tests' own lambdas.
def _path_of(function: Function) -> str:
    if type(function).__module__ == "torch._ops":
        return f"torch.ops.{function}" if str(function).startswith("aten.") else ""
    paths = (f"torch.{path}" for path in _likely_paths(function) if _in_torch(path) is function)
    return next(paths, None) or torch.overrides.resolve_name(function) or ""


def _likely_paths(function: Function) -> Iterator[str]:
    """`resolve_name` alone would call `torch.mm` by its alias `torch.spmm`."""
    name = getattr(function, "__name__", "")
    for namespace in _NAMESPACES:
        yield f"{namespace}.{name.removeprefix(f'{namespace}_')}".lstrip(".")


def short_name_of(function: Function) -> str:
    """Makes an identifier for a function that is not torch's. A lambda has none of its own."""
    name = getattr(function, "__name__", "")
    return name if name.isidentifier() else "function"


def literal(value: Any, of_item: Callable[[Any], str] | None = None) -> str:
    """Writes source that needs only `torch` and `helpers.unpack`. `of_item` writes the items."""
    item = of_item or literal
    if isinstance(value, torch.Tensor):
        return _spelled_out(value) if can_be_spelled_out(value) else _packed(value)
    if isinstance(value, np.generic):
        return literal(value.item())
    if isinstance(value, float) and not math.isfinite(value):
        return {"nan": "torch.nan", "inf": "torch.inf", "-inf": "-torch.inf"}[repr(value)]
    if isinstance(value, complex):
        return f"complex({literal(value.real)}, {literal(value.imag)})"
    if isinstance(value, list):
        return f"[{', '.join(map(item, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(item, value))}{',' if len(value) == 1 else ''})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{item(key)}: {item(each)}" for key, each in value.items()) + "}"
    if isinstance(value, torch.device):
        return f"torch.device({str(value)!r})"
    return repr(value)


def has_literal(value: Any) -> bool:
    """Tells whether its literal, but for its items, runs with no import but torch."""
    kind = type(value)
    is_torchs = isinstance(value, torch.dtype | torch.device | torch.layout | torch.memory_format)
    is_data = isinstance(value, torch.Tensor | np.generic | list | tuple | dict)
    return is_torchs or is_data or (kind.__module__ == "builtins" and kind.__name__ in _PLAIN_TYPES)


def can_be_spelled_out(tensor: torch.Tensor) -> bool:
    """Tells whether it is small, and digits give its bits. They give no NaN's sign or payload."""
    if tensor.numel() > _SPELLED_OUT or tensor.dtype == FLOAT4:
        return False
    numbers = [_with_plain_nan(number) for number in tensor.reshape(-1).tolist()]
    return np.array_equal(raw_bytes(torch.tensor(numbers, dtype=tensor.dtype)), raw_bytes(tensor))


def _with_plain_nan(number: complex) -> complex:
    if isinstance(number, complex):
        return complex(_with_plain_nan(number.real).real, _with_plain_nan(number.imag).real)
    return math.nan if number != number else number


def _spelled_out(tensor: torch.Tensor) -> str:
    if tensor.numel() == 0:
        return f"torch.empty({tuple(tensor.shape)}, dtype={tensor.dtype})"
    return f"torch.tensor({literal(tensor.tolist())}, dtype={tensor.dtype})"


def _packed(tensor: torch.Tensor) -> str:
    packed = base64.b64encode(zlib.compress(raw_bytes(tensor).tobytes(), 1)).decode()
    return f"unpack({packed!r}, {tensor.dtype}, {tuple(tensor.shape)})"


def describe(tensor: torch.Tensor) -> str:
    """Puts a tensor in words, as in "int64[3] = [1, 2, 2]"."""
    shown = tensor.view(torch.uint8) if tensor.dtype == FLOAT4 else tensor
    if tensor.numel() <= _SHOWN:
        values = repr(shown.tolist())
    else:
        values = repr(shown.reshape(-1)[:_SHOWN].tolist()).removesuffix("]") + ", ...]"
    return f"{name_of(tensor.dtype)}{list(tensor.shape)} = {values}"


class Renderer:
    """Writes calls as a message shows them. A script's renderer also defines what they use."""

    def __init__(self, cards: Mapping[Place, str]) -> None:
        self._cards = cards
        self._definitions: list[str] = []  # Of the subprograms that the next statement uses.

    def name_function(self, function: Function) -> str:
        """Names a function or a class that is not torch's."""
        return short_name_of(function)

    def name_tensor(self, tensor: torch.Tensor, hint: str = "data") -> str:
        """Names a CPU tensor that is part of the program."""
        return literal(tensor)

    def constant(self, value: Any) -> str:
        """Writes any other argument, such as a number or a list."""
        return literal(value, self.expression)

    def shorten(self, node: Node) -> str:
        """Gives what to show in place of a node, or "" to show it in full."""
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
        """Writes the lines that make each input on the device."""
        lines = []
        uploaded: dict[int, str] = {}
        for name, spec in program.inputs.items():
            storage = program.storage_name(name)
            if (earlier := uploaded.setdefault(id(spec.storage), storage)) != storage:
                lines.append(f"{storage} = {earlier}")
            else:
                data = self.name_tensor(spec.storage, f"{name}_data")
                upload = Node(Method("to"), (Ref(data), spec.place), {"copy": True})
                if spec.far:
                    upload = Node(helpers.place_far, (Ref(data), spec.place, *spec.far.arguments))
                lines.append(f"{storage} = {self.expression(upload)}")
            if view := spec.view_on_the_device:
                lazy = f".{spec.lazy}()" if spec.lazy else ""
                lines.append(f"{name} = {storage}.as_strided{tuple(view)}{lazy}")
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


class FunctionSource(Renderer):
    """Holds the text of one function, as a repro script has it, and the objects that it names."""

    def __init__(self, name: str, subprogram: Subprogram, cards: Mapping[Place, str]) -> None:
        super().__init__(cards)
        self._name = name
        self._objects: dict[str, Any] = {"torch": torch}
        self._text = "\n".join(self.definition(name, subprogram))

    @property
    def key(self) -> Hashable:
        """Two that do the same have one key, for as long as a function of either is alive."""
        return self._text, *map(id, self._objects.values())

    def function(self) -> Function:
        """Makes a new one at each call, of which no compiler has seen anything."""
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
