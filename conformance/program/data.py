"""A program holds the tensors that go to a device, and the calls that are made with them.

The same data is run by an executor and printed into a repro script, so the two cannot differ. The
functions at the end turn one program into another.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, Literal, NamedTuple

import torch

from conformance.program import helpers

Function = Callable[..., Any]
Predicate = Callable[[Any], bool]
Shape = tuple[int, ...]

RESULT = "result"  # The name of what the call under test returns.


class Place(Enum):
    """Says where a tensor lies. As an argument, it stands for a device's name, such as "npu:0"."""

    CARD = "card"
    OTHER_CARD = "other card"
    HOST = "host"


class View(NamedTuple):
    """Holds the arguments of `as_strided`."""

    sizes: Shape
    strides: Shape
    offset: int

    @property
    def span(self) -> int:
        """Counts the elements that its storage needs."""
        last = sum((size - 1) * step for size, step in zip(self.sizes, self.strides, strict=True))
        return self.offset + (last + 1 if all(self.sizes) else 0)

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "View":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


class Far(NamedTuple):
    """Says where a small storage goes in a huge buffer, of which no other element is touched."""

    skipped: int  # The elements before it.
    parts: int = 1  # It is cut into this many, which start `step` elements apart.
    step: int = 0
    dim: int | None = None  # The dimension of the view that goes from one part to the next.

    @property
    def arguments(self) -> tuple[int, int, int]:
        return self.skipped, self.parts, self.step


class Folding(NamedTuple):
    """Says how the results of a stretched call repeat, so that two periods can stand for all."""

    dims: tuple[int, ...]  # One for each result.
    length: int
    period: int


class TensorSpec(NamedTuple):
    """Says how an input is made on the device. Two inputs alias if they have one `storage`."""

    values: torch.Tensor  # What the input holds, on the CPU, in the layout that the test gave it.
    storage: torch.Tensor  # What is uploaded. With no `view`, it is the input itself.
    view: View | None = None
    lazy: Literal["", "conj", "_neg_view"] = ""  # The method that sets the view's lazy bit.
    place: Place = Place.CARD
    maker: "Node | None" = None  # A script makes the storage by this call, and holds no values.
    far: Far | None = None  # It needs a `view`, which says how the input lies in the small storage.

    @classmethod
    def contiguous(cls, values: torch.Tensor, place: Place = Place.CARD) -> "TensorSpec":
        # Detaching makes a new object, so a tensor that is given twice goes up twice.
        storage = helpers.dense_copy(values).detach()
        if 1 in storage.shape:  # Such an axis may have any stride, and a script gives it the usual.
            storage = storage.reshape(-1).view(storage.shape)
        return cls(values, storage, place=place)

    def laid_out_like(
        self, tensor: torch.Tensor, storage: torch.Tensor, view: View
    ) -> "TensorSpec":
        """Makes it this view of that storage, with the tensor's lazy bit."""
        if tensor.is_conj():
            return self._replace(storage=storage, view=view, lazy="conj")
        return self._replace(
            storage=storage, view=view, lazy="_neg_view" if tensor.is_neg() else ""
        )

    @property
    def view_on_the_device(self) -> View | None:
        if not (self.view and self.far):
            return self.view
        sizes, strides, offset = self.view
        apart = (self.far.step if dim == self.far.dim else step for dim, step in enumerate(strides))
        return View(sizes, tuple(apart), offset + self.far.skipped)

    def view_of(self, storage: torch.Tensor, *, is_uploaded: bool = False) -> torch.Tensor:
        """Makes the input, given a copy of its storage or the buffer that it was uploaded to."""
        view = self.view_on_the_device if is_uploaded else self.view
        if view is None:
            return storage
        tensor = storage.as_strided(*view)
        return getattr(tensor, self.lazy)() if self.lazy else tensor


@dataclass(frozen=True, slots=True)
class Ref:
    """As an argument, it stands for the input or the node of this name."""

    name: str


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    """Makes one call. Its function and arguments may hold a `Ref`, a `Place` or another node."""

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
    """Holds all that is done on the device for one check. A single call has one node."""

    inputs: Mapping[str, TensorSpec]
    nodes: tuple[Node, ...]
    outputs: tuple[Ref, ...] = (Ref(RESULT),)  # These are downloaded and compared.
    written: tuple[str, ...] = ()  # The inputs that may change. All others must not.
    modes: tuple[Node, ...] = ()  # Each makes a context manager, inside which all the rest runs.
    assertions: tuple[Node, ...] = ()  # Each runs at the end, and raises `Mismatch` if untrue.
    result_place: Place | None = Place.CARD  # With None, the oracle judges where results lie.
    current_card: Place = Place.CARD
    swaps_cards: bool = False  # `Place.CARD` is the second card, and `Place.OTHER_CARD` the first.
    read_as: torch.dtype | None = None  # The result is cast to this before it is downloaded.
    needs_fresh_inputs: bool = False  # It cannot use tensors that another program has uploaded.
    synchronizes: bool = False  # The device finishes all its work before a result is read.
    result_names: tuple[str, ...] = ()  # What a message calls each tensor of the outputs.
    folding: Folding | None = None  # The downloaded results are cut down to two periods.
    reserved_bytes: int = 0  # What its stretched tensors take up.

    @property
    def definitions(self) -> list[Node]:
        return [node for node in self.nodes if node.function is define]

    @property
    def call(self) -> Node:
        """Gives the node under test."""
        return next(node for node in self.nodes if node.name == RESULT)

    @property
    def values(self) -> dict[str, torch.Tensor]:
        return {name: spec.values for name, spec in self.inputs.items()}

    @property
    def nbytes(self) -> int:
        return sum(spec.storage.nbytes for spec in self.inputs.values())

    @property
    def large_bytes(self) -> int:
        """Counts the device memory that it needs for stretched tensors and for far ones."""
        far = {
            id(spec.storage): (spec.far.skipped + spec.far.step * (spec.far.parts - 1))
            * spec.storage.itemsize
            for spec in self.inputs.values()
            if spec.far
        }
        return self.reserved_bytes + sum(far.values())

    def storage_name(self, name: str) -> str:
        """Says what a `Ref` calls the uploaded storage of an input."""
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
    """Gives what an argument stands for."""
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
    """Gives a node's function and arguments, ready to be called."""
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


def map_arguments(
    change: Callable[[Any], Any], value: Any, stops_at: Predicate | None = None
) -> Any:
    """Applies `change` to each argument that is no container and no node, or that it `stops_at`."""
    kind = type(value)
    if stops_at and stops_at(value):
        return change(value)
    if kind is list or kind is tuple:
        return kind([map_arguments(change, item, stops_at) for item in value])
    if kind is dict:
        return {key: map_arguments(change, item, stops_at) for key, item in value.items()}
    if kind is Node:
        parts = map_arguments(change, (value.function, value.args, dict(value.kwargs)), stops_at)
        return replace(value, function=parts[0], args=parts[1], kwargs=parts[2])
    if kind is Subprogram:
        return replace(value, nodes=map_arguments(change, value.nodes, stops_at))
    return change(value)


def arguments_in(value: Any) -> Iterator[Any]:
    """Yields those that `map_arguments` would change, in the same order."""
    found: list[Any] = []
    map_arguments(found.append, value)
    return iter(found)


def make_inputs(
    inputs: Mapping[str, TensorSpec], copy: Callable[[torch.Tensor], torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Makes the inputs, as views of a `copy` of each storage."""
    storages = {id(spec.storage): spec.storage for spec in inputs.values()}
    copies = {key: copy(storage) for key, storage in storages.items()}
    return {name: spec.view_of(copies[id(spec.storage)]) for name, spec in inputs.items()}


def host_scope(program: Program) -> Scope:
    """Readies a program to run on the CPU, on copies of its inputs."""
    return {**make_inputs(program.inputs, torch.clone), **dict.fromkeys(Place, "cpu")}


def meta_scope(program: Program) -> Scope:
    """Readies a program to run on tensors that have sizes and dtypes, and no values."""
    inputs = make_inputs(program.inputs, lambda storage: storage.to("meta"))
    return {**inputs, **dict.fromkeys(Place, "meta")}


def differentiated(program: Program, leaves: Sequence[str], upstream: list[Ref | None]) -> Program:
    """Makes the program that returns the gradient of each leaf, given that of each result."""
    forward = Subprogram(tuple(leaves), program.nodes)
    arguments = forward, [Ref(name) for name in leaves], upstream
    return program._replace(nodes=(Node(helpers.gradients, arguments, name=RESULT),))


def forward_of(program: Program) -> Subprogram | None:
    """Finds what `differentiated` made this program of, if it did."""
    call = program.call
    return call.args[0] if call.function is helpers.gradients else None


def forward_call(program: Program) -> Node:
    """Finds the call that the test made, which a gradient's program differentiates."""
    forward = forward_of(program)
    return forward.nodes[-1] if forward else program.call


def with_forward_call(program: Program, call: Node) -> Program:
    if (forward := forward_of(program)) is None:
        return program.with_call(call)
    forward = replace(forward, nodes=(*forward.nodes[:-1], call))
    return program.with_call(replace(program.call, args=(forward, *program.call.args[1:])))


def with_arguments(program: Program, change: Callable[[Any], Any]) -> Program:
    return program._replace(nodes=map_arguments(change, program.nodes))


def substituted(value: Any, replacements: Mapping[str, Any]) -> Any:
    """Replaces each `Ref` to one of these names, in nodes or in arguments."""

    def change(each: Any) -> Any:
        if isinstance(each, Subprogram):  # Its parameters hide the names outside.
            outer = {name: new for name, new in replacements.items() if name not in each.parameters}
            return replace(each, nodes=substituted(each.nodes, outer))
        return replacements.get(each.name, each) if isinstance(each, Ref) else each

    return map_arguments(change, value, stops_at=lambda each: isinstance(each, Subprogram))


def names_in(value: Any) -> list[str]:
    """Lists those that nodes or arguments refer to, each once and in order."""
    return list(dict.fromkeys(each.name for each in arguments_in(value) if isinstance(each, Ref)))


def without_unused_inputs(program: Program) -> Program:
    used = names_in(program.nodes)
    return program._replace(inputs={n: spec for n, spec in program.inputs.items() if n in used})


def given_layouts(program: Program, *, whole_storage: bool = False) -> dict[str, TensorSpec]:
    """Lays out the inputs that the test gave as views or as aliases, just as it gave them.

    A storage ends where its last view does, unless the call needs the `whole_storage`.
    """
    groups: dict[tuple[object, ...], dict[str, TensorSpec]] = {}
    for name, spec in program.inputs.items():
        if spec.view is None and spec.values.numel():
            address = spec.values.untyped_storage().data_ptr()
            groups.setdefault((address, spec.values.dtype, spec.place), {})[name] = spec
    laid_out: dict[str, TensorSpec] = {}
    for group in groups.values():
        first, *others = tensors = [spec.values for spec in group.values()]
        memory = first.untyped_storage()
        has_more = whole_storage and memory.nbytes() > first.nbytes
        if others or has_more or not _is_plain(first):
            span = max(View.of(tensor).span for tensor in tensors)
            length = memory.nbytes() // first.itemsize if whole_storage else span
            storage = torch.empty(0, dtype=first.dtype).set_(memory, 0, (length,), (1,))
            for name, spec in group.items():
                if not (spec.values.is_conj() and spec.values.is_neg()):  # No method sets both.
                    laid_out[name] = spec.laid_out_like(spec.values, storage, View.of(spec.values))
    return laid_out


def _is_plain(tensor: torch.Tensor) -> bool:
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return tensor.is_contiguous() and not tensor.storage_offset() and not is_lazy
