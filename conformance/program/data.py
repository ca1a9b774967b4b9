"""A program: the tensors that go to a device, and the calls that are made with them there.

The same data is run by an executor and printed into a repro script, so the two cannot differ.
"""

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, Literal, NamedTuple

import torch

Function = Callable[..., Any]
Shape = tuple[int, ...]

RESULT = "result"  # The name of what the call under test returns.


class Place(Enum):
    """Where a tensor lies. As an argument, it stands for that device's name, such as "npu:0"."""

    CARD = "card"
    OTHER_CARD = "other card"
    HOST = "host"


class View(NamedTuple):
    """The arguments of `as_strided`."""

    sizes: Shape
    strides: Shape
    offset: int


class TensorSpec(NamedTuple):
    """How one input is made on the device. Two inputs alias if they have the same `storage`."""

    values: torch.Tensor  # What the input holds, on the CPU, in the layout that the test gave it.
    storage: torch.Tensor  # What is uploaded. With no `view`, it is the input itself.
    view: View | None = None
    lazy: Literal["", "conj", "_neg_view"] = ""  # The method that sets the view's lazy bit.
    place: Place = Place.CARD

    @classmethod
    def contiguous(cls, values: torch.Tensor, place: Place = Place.CARD) -> "TensorSpec":
        # Detaching makes a new object, so a tensor that is given twice goes up twice.
        storage = values.resolve_conj().resolve_neg().contiguous().detach()
        if 1 in storage.shape:  # Such an axis may have any stride, and a script gives it the usual.
            storage = storage.reshape(-1).view(storage.shape)
        return cls(values, storage, place=place)

    def view_of(self, storage: torch.Tensor) -> torch.Tensor:
        """The input, given a copy of its storage."""
        if self.view is None:
            return storage
        tensor = storage.as_strided(*self.view)
        return getattr(tensor, self.lazy)() if self.lazy else tensor


@dataclass(frozen=True, slots=True)
class Ref:
    """As an argument, it stands for the input or the node of this name."""

    name: str


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    """One call. Its function and its arguments may hold a `Ref`, a `Place` or another node."""

    function: Any
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    name: str = ""  # What later nodes call its result.
    summary: str = ""  # What a message shows in its place, if it is too long to read.


@dataclass(frozen=True, slots=True)
class Method:
    """As a node's function, it calls this method of the first argument."""

    name: str

    def __call__(self, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(owner, self.name)(*args, **kwargs)


_OPERATORS: dict[str, Function] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "[]": operator.getitem,
}


@dataclass(frozen=True, slots=True)
class Operator:
    """As a node's function, it applies this Python operator to the two arguments."""

    symbol: str

    def __call__(self, left: Any, right: Any, /) -> Any:
        return _OPERATORS[self.symbol](left, right)


def define(function: Function) -> Function:
    """As a node's function, it gives the node's name to a subprogram, which later nodes call.

    On a graph device, that subprogram is what is compiled.
    """
    return function


@dataclass(frozen=True, slots=True)
class InTorch:
    """As an argument or a function, it stands for an attribute of torch, as "npu.synchronize"."""

    path: str


@dataclass(frozen=True, slots=True, eq=False)
class Subprogram:
    """As an argument, it stands for a Python function that runs these nodes."""

    parameters: tuple[str, ...]
    nodes: tuple[Node, ...]
    returns: Any = Ref(RESULT)


class Program(NamedTuple):
    """All that is done on the device for one check. A single call is a program of one node."""

    inputs: Mapping[str, TensorSpec]
    nodes: tuple[Node, ...]
    outputs: tuple[Ref, ...] = (Ref(RESULT),)  # These are downloaded and compared.
    written: tuple[str, ...] = ()  # The inputs that may change. All others must not.
    modes: tuple[Node, ...] = ()  # Each makes a context manager, inside which all the rest runs.
    assertions: tuple[Node, ...] = ()  # Each runs at the end, and raises `Mismatch` if untrue.
    result_place: Place = Place.CARD
    current_card: Place = Place.CARD
    swaps_cards: bool = False  # `Place.CARD` is the second card, and `Place.OTHER_CARD` the first.
    read_as: torch.dtype | None = None  # The result is cast to this before it is downloaded.
    needs_fresh_inputs: bool = False  # It cannot use tensors that another program has uploaded.
    result_names: tuple[str, ...] = ()  # What a message calls each tensor of the outputs.

    @property
    def definitions(self) -> list[Node]:
        return [node for node in self.nodes if node.function is define]

    @property
    def call(self) -> Node:
        """The node under test."""
        return next(node for node in self.nodes if node.name == RESULT)

    @property
    def values(self) -> dict[str, torch.Tensor]:
        return {name: spec.values for name, spec in self.inputs.items()}

    def storage_name(self, name: str) -> str:
        """What a `Ref` calls the uploaded storage of an input."""
        return f"{name}_buffer" if self.inputs[name].view else name

    def with_call(self, call: Node) -> "Program":
        named = call if call.name == RESULT else replace(call, name=RESULT)
        return self._replace(nodes=tuple(named if n.name == RESULT else n for n in self.nodes))

    def with_inputs(self, specs: Mapping[str, TensorSpec]) -> "Program":
        return self._replace(inputs={**self.inputs, **specs})

    def with_values(self, values: Mapping[str, torch.Tensor]) -> "Program":
        return self.with_inputs(
            {name: TensorSpec.contiguous(v, self.inputs[name].place) for name, v in values.items()}
        )


Scope = dict[Any, Any]  # The value of each name, and of each `Place`.


def evaluate(value: Any, scope: Scope) -> Any:
    """What an argument stands for."""
    kind = type(value)
    if kind is Ref:
        return scope[value.name]
    if kind is Node:
        function, args, kwargs = bind(value, scope)
        return function(*args, **kwargs)
    if kind is list or kind is tuple:
        return kind([evaluate(item, scope) for item in value])
    if kind is dict:
        return {key: evaluate(item, scope) for key, item in value.items()}
    if kind is Place:
        return scope[value]
    if kind is InTorch:
        return operator.attrgetter(value.path)(torch)
    if kind is Subprogram:
        return _as_function(value, scope)
    return value


def bind(node: Node, scope: Scope) -> tuple[Function, list[Any], dict[str, Any]]:
    """A node's function and arguments, ready to be called."""
    args = [evaluate(value, scope) for value in node.args]
    kwargs = {name: evaluate(value, scope) for name, value in node.kwargs.items()}
    return evaluate(node.function, scope), args, kwargs


def run_nodes(nodes: tuple[Node, ...], scope: Scope) -> None:
    for node in nodes:
        scope[node.name] = evaluate(node, scope)


def _as_function(subprogram: Subprogram, outer: Scope) -> Function:
    def function(*tensors: torch.Tensor) -> Any:
        scope = dict(outer)
        for position, name in enumerate(subprogram.parameters):
            scope[name] = tensors[position]
        run_nodes(subprogram.nodes, scope)
        return evaluate(subprogram.returns, scope)

    return function


def map_arguments(change: Callable[[Any], Any], value: Any) -> Any:
    """`value`, with `change` applied to each argument in it that is no container and no node."""
    kind = type(value)
    if kind is list or kind is tuple:
        return kind([map_arguments(change, item) for item in value])
    if kind is dict:
        return {key: map_arguments(change, item) for key, item in value.items()}
    if kind is Node:
        parts = map_arguments(change, (value.function, value.args, dict(value.kwargs)))
        return replace(value, function=parts[0], args=parts[1], kwargs=parts[2])
    if kind is Subprogram:
        return replace(value, nodes=map_arguments(change, value.nodes))
    return change(value)


def arguments_in(value: Any) -> Iterator[Any]:
    """Those that `map_arguments` would change, in the same order."""
    found: list[Any] = []
    map_arguments(found.append, value)
    return iter(found)


def make_inputs(
    inputs: Mapping[str, TensorSpec], copy: Callable[[torch.Tensor], torch.Tensor]
) -> dict[str, torch.Tensor]:
    """The inputs, as views of a `copy` of each storage."""
    storages = {id(spec.storage): spec.storage for spec in inputs.values()}
    copies = {key: copy(storage) for key, storage in storages.items()}
    return {name: spec.view_of(copies[id(spec.storage)]) for name, spec in inputs.items()}


def host_scope(program: Program) -> Scope:
    """For running a program on the CPU, on copies of its inputs."""
    return {**make_inputs(program.inputs, torch.clone), **dict.fromkeys(Place, "cpu")}
