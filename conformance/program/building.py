"""Turns a function and its arguments into a program, and spells its call in other forms.

A form is a way to make the same call: as a function, as a method, in place, or with `out=`.
"""

import dataclasses
import inspect
import keyword
import re
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch

from conformance.devices import torch_private
from conformance.program import helpers
from conformance.program.data import RESULT, Function, Method, Node, Place, Program, Ref, TensorSpec
from conformance.program.printing import path_of, short_name_of

# An input gets an underscore after a name that a script needs, or that a variation's label has.
_TAKEN = {
    *("actual", "complex", "earlier", "result", "rng_state", "run", "slice"),
    *("form", "layout", "precision", "read", "reuse", "route", "special", "state"),
    *("dirty", "far", "incoming", "mode", "size", "stretch", "transform"),
    *vars(helpers),
    *keyword.kwlist,
}
_TAKEN_PATTERN = re.compile(r".*_(data|buffer)|out_\d+")
# A program's call in each form but the plain one, by the form's name.
Forms = Callable[[Program], dict[str, Node]]
OUT = Ref("out")  # The tensor, or the tuple of tensors, that a form writes its result to.
_CAST_METHODS = {
    torch.bool: "bool",
    torch.uint8: "byte",
    torch.int8: "char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "long",
    torch.float16: "half",
    torch.bfloat16: "bfloat16",
    torch.float32: "float",
    torch.float64: "double",
    torch.complex32: "chalf",
    torch.complex64: "cfloat",
    torch.complex128: "cdouble",
}


@dataclass(frozen=True)
class Misplaced:
    """Marks an argument that an invalid call puts somewhere else than on the card under test."""

    tensor: torch.Tensor
    place: Place


class ProgramBuilder:
    """Gives each tensor among the arguments a name, and makes it an input."""

    def __init__(self, card_names: Collection[str] = ()) -> None:
        """An argument that is one of `card_names`, such as "npu:0", means the card under test."""
        self.inputs: dict[str, TensorSpec] = {}
        self.requiring_grad: list[str] = []
        self._card_names = card_names
        self._function_names: set[str] = set()

    def program(
        self, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Program:
        call = self.call(function, args, kwargs, _parameter_names(function, len(args)))
        return Program(self.inputs, (call,))

    def call(
        self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], names: Sequence[str]
    ) -> Node:
        """`names` are those of the positional arguments."""
        is_module = isinstance(function, torch.nn.Module)
        if not (is_module or path_of(function)):
            self._function_names.add(short_name_of(function))
        positional = tuple(map(self.argument, names, args))
        keywords = {name: self.argument(name, value) for name, value in kwargs.items()}
        callee = self._module("", function, {}) if is_module else function
        return Node(callee, positional, keywords, RESULT)

    def argument(self, name: str, value: Any, shared: dict[int, Ref] | None = None) -> Any:
        """Puts a `Ref` in place of each tensor. Those in `shared` have one already."""
        if isinstance(value, torch.Tensor | Misplaced):
            if shared is None:
                return self._input(name, value)
            if id(value) not in shared:
                shared[id(value)] = self._input(name, value)
            return shared[id(value)]
        if shared is None and self._is_the_card(name, value):
            return Place.CARD
        if isinstance(value, torch.nn.Module):
            return self._module(name, value, {} if shared is None else shared)
        return self._container(name, value, shared)

    def _is_the_card(self, name: str, value: Any) -> bool:
        is_named = isinstance(value, str | torch.device) and str(value) in self._card_names
        return is_named or name == "device"

    def add(self, name: str, spec: TensorSpec) -> Ref:
        """Makes it an input, under a name like this one that is free."""
        name = re.sub(r"\W+", "_", name).lstrip("_") if not name.isidentifier() else name
        name = name if name.isidentifier() else f"item_{name}"
        while (
            name in _TAKEN
            or name in self.inputs
            or name in self._function_names
            or _TAKEN_PATTERN.fullmatch(name)
        ):
            name += "_"
        self.inputs[name] = spec
        return Ref(name)

    def add_each(
        self, name: str, value: Any, kind: type, spec_of: Callable[[Any], TensorSpec]
    ) -> Any:
        """Adds an input for an ATen argument of this kind, or for each one in its list."""
        if isinstance(value, list | tuple):
            return [self.add_each(f"{name}_{at}", v, kind, spec_of) for at, v in enumerate(value)]
        return self.add(name, spec_of(value)) if isinstance(value, kind) else value

    def _input(self, name: str, value: torch.Tensor | Misplaced) -> Ref:
        given = value if isinstance(value, Misplaced) else Misplaced(value, Place.CARD)
        if not given.tensor.is_cpu:
            where = given.tensor.device
            raise TypeError(f"`{name}` is on {where}: give CPU tensors, and they are moved")
        ref = self.add(name, TensorSpec.contiguous(given.tensor.detach(), given.place))
        if given.tensor.requires_grad:
            self.requiring_grad.append(ref.name)
        return ref

    def _container(self, name: str, value: Any, shared: dict[int, Ref] | None) -> Any:
        """Takes any pytree. One that is no list, tuple or dict becomes the call that makes it."""

        def item(key: object, each: Any) -> Any:
            return self.argument(f"{name}_{key}" if name else str(key), each, shared)

        kind = type(value)
        if isinstance(value, Mapping):
            items = {key: item(key, each) for key, each in value.items()}
            if kind is dict:
                return items
            factory = [value.default_factory] if hasattr(value, "default_factory") else []
            return Node(kind, (*factory, items))
        if isinstance(value, list | tuple | deque):
            listed = [item(position, each) for position, each in enumerate(value)]
            if hasattr(value, "_fields"):
                return Node(kind, tuple(listed))
            if kind is deque or hasattr(value, "n_fields"):  # The latter as `torch.sort` returns.
                return Node(kind, (listed,))
            return listed if isinstance(value, list) else tuple(listed)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            names = [field.name for field in dataclasses.fields(value) if field.init]
            return Node(kind, (), {each: item(each, getattr(value, each)) for each in names})
        if registered := torch_private.flatten_registered(value):
            leaves, rebuild = registered
            return Node(rebuild, ([item(position, each) for position, each in enumerate(leaves)],))
        return value

    def _module(self, name: str, module: torch.nn.Module, shared: dict[int, Ref]) -> Node:
        """Its parameters and buffers are inputs like any other. Tied ones stay one tensor."""
        state = {}
        for key, value in torch_private.module_state(module).items():
            if key in torch_private.MODULE_MEMBERS:  # These go by their own names, as "weight".
                state[key] = self.argument(name, dict(value), shared)
            else:
                state[key] = self.argument(f"{name}_{key}".strip("_"), value, shared)
        summary = f"{type(module).__name__}({module.extra_repr() or '...'})"
        return Node(helpers.rebuild_module, (type(module), state), summary=summary)


def _parameter_names(function: Function, count: int) -> list[str]:
    """Names the first `count` parameters. Built-in functions have no names to show."""
    code = getattr(function, "__code__", None)
    declared = code.co_varnames[: code.co_argcount] if code else ("input",)
    names = (declared[at] if at < len(declared) else f"arg{at}" for at in range(count))
    return ["out_" if name == "out" else name for name in names]  # `out` is the keyword's.


def usual_forms(program: Program) -> dict[str, Node]:
    """Lists the forms that a function of PyTorch may have. The CPU is asked if each is valid."""
    call = program.call
    path = path_of(call.function) if callable(call.function) else ""
    if not path:
        return {}
    namespace, _, name = path.rpartition(".")
    forms = {}
    if namespace in ("torch", "torch.Tensor") and call.args and isinstance(call.args[0], Ref):
        if namespace == "torch" and hasattr(torch.Tensor, name):
            forms["method"] = replace(call, function=Method(name))
        if hasattr(torch.Tensor, f"{name}_"):
            forms["in_place"] = replace(call, function=Method(f"{name}_"))
    if namespace != "torch.Tensor" and "out" not in call.kwargs and _takes_out(call.function):
        forms["out"] = forms["empty_out"] = replace(call, kwargs={**call.kwargs, "out": OUT})
    return forms


@lru_cache(maxsize=4096)  # Room for all of torch's functions.
def _takes_out(function: Function) -> bool:
    if inspect.isfunction(function):
        return "out" in inspect.signature(function).parameters
    return inspect.isbuiltin(function) and bool(torch_private.out_overloads(function.__name__))


def out_form(program: Program) -> dict[str, Node]:
    """Serves a private op whose `out` must have the right shape already."""
    return {"out": replace(program.call, kwargs={**program.call.kwargs, "out": OUT})}


def bucketize_forms(program: Program) -> dict[str, Node]:
    """It takes no `out` when its input is a number."""
    return usual_forms(program) if isinstance(program.call.args[0], Ref) else {}


def cast_forms(program: Program) -> dict[str, Node]:
    input, dtype = program.call.args
    forms = {
        "out": Node(Method("copy_"), (OUT, input)),
        "type": Node(Method("type"), (input, dtype)),
        "copy": Node(Method("to"), (input, dtype), {"copy": True}),
    }
    if method := _CAST_METHODS.get(dtype):
        forms["method"] = Node(Method(method), (input,))
        if legacy := getattr(torch, f"_cast_{method.title()}", None):
            forms["_cast"] = Node(legacy, (input,))
    if dtype == program.inputs[input.name].values.dtype:
        forms["clone"] = Node(Method("clone"), (input,))
        forms["contiguous"] = Node(Method("contiguous"), (input,))
        forms["resolve"] = Node(Method("resolve_neg"), (Node(Method("resolve_conj"), (input,)),))
    return forms
