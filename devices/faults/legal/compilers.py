"""What a correct compiler may do to a program."""

from typing import Any

import torch
from torch import fx

from conformance.devices.emulation import compiler
from conformance.devices.emulation.compiler import name_of
from conformance.devices.faults.fault import Fault, Step
from conformance.devices.torch_private import map_leaves, tensors_in

_NARROW = (torch.float16, torch.bfloat16)
_POINTWISE = {
    *("add", "sub", "rsub", "mul", "div", "pow", "addcmul", "lerp", "sqrt", "rsqrt", "log"),
    *("reciprocal", "sin", "cos", "tanh", "sigmoid", "exp", "atan", "gelu", "silu"),
}


def _legal(name: str, summary: str) -> Fault:
    return Fault(name, "programs", summary, legal=True, is_in_compiler=True)


def _dtype_of(node: object) -> torch.dtype | None:
    example = node.meta.get("example_value") if isinstance(node, fx.Node) else None
    return example.dtype if isinstance(example, torch.Tensor) else None


def _is_narrow_pointwise(node: fx.Node) -> bool:
    return name_of(node) in _POINTWISE and _dtype_of(node) in _NARROW


@_legal(
    "legal-wide-intermediates", "a chain of 16-bit pointwise ops keeps its values in float32"
).replaces(compiler.run_node)
def _keeps_float32(clean: Step, node: fx.Node, args: Any, kwargs: Any) -> Any:
    if not (_is_narrow_pointwise(node) and all(t.is_floating_point() for t in tensors_in(args))):
        return clean(node, args, kwargs)
    wide = clean(node, map_leaves(torch.Tensor.float, args), kwargs)
    return wide if all(map(_is_narrow_pointwise, node.users)) else wide.to(_dtype_of(node))


def _is_plain_float_add(node: object) -> bool:
    dtype = _dtype_of(node)
    if not (isinstance(node, fx.Node) and dtype and dtype.is_floating_point):
        return False
    is_plain = name_of(node) == "add" and not node.kwargs
    return is_plain and all(_dtype_of(operand) == dtype for operand in node.args)


def _regrouped(first: torch.Tensor, second: torch.Tensor, third: torch.Tensor) -> torch.Tensor:
    return first + (second + third)


_REASSOCIATE = _legal(
    "legal-reassociate", "sums are reordered, and a division by a constant becomes a product"
)


@_REASSOCIATE.replaces(compiler.rewrite)
def _regroups_and_multiplies(clean: Step, graph: fx.Graph) -> None:
    clean(graph)
    for node in graph.nodes:
        if name_of(node) == "div" and not node.kwargs:
            dividend, divisor = node.args
            dtype = _dtype_of(dividend)
            if isinstance(divisor, int | float) and divisor and dtype and dtype.is_floating_point:
                node.op, node.target, node.args = (
                    "call_function",
                    torch.mul,
                    (dividend, 1 / divisor),
                )
    if any(name_of(node).endswith("_") for node in graph.nodes):
        return  # A write may lie between the two additions.
    for node in filter(_is_plain_float_add, graph.nodes):
        inner, third = sorted(node.args, key=_is_plain_float_add, reverse=True)
        if _is_plain_float_add(inner):
            node.op, node.target, node.args = "call_function", _regrouped, (*inner.args, third)


@_REASSOCIATE.replaces(compiler.run_node)
def _sums_backwards(clean: Step, node: fx.Node, args: Any, kwargs: Any) -> Any:
    if name_of(node) == "sum" and len(args) == 2 and type(args[1]) is int:
        return clean(node, (args[0].flip(args[1]), args[1]), kwargs)
    return clean(node, args, kwargs)
