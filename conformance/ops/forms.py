"""The ways to spell one call: as a function, as a method, in place, and with `out=`."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

import torch

from conformance.devices import torch_private
from conformance.program.data import Function, Method, Node, Program, Ref
from conformance.program.naming import path_of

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


def usual_forms(program: Program) -> dict[str, Node]:
    """Those that one of PyTorch's functions may have. The CPU is asked whether each is valid."""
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
