"""Faults in the emulated compiler. Each needs a program of several ops, or several calls."""

from typing import Any

import torch
from torch import fx

from conformance.devices.emulation import compiler
from conformance.devices.emulation.compiler import name_of
from conformance.devices.faults.fault import PYTORCH, Fault, Step

_POINTWISE = {
    *("add", "sub", "rsub", "mul", "div", "neg", "abs", "pow", "relu", "clamp", "where"),
    *("sin", "cos", "tanh", "sigmoid", "exp", "gelu", "silu", "maximum", "minimum"),
}
_POSITION_OF_EPS = {"rms_norm": 3, "layer_norm": 4}

_eps_by_graph: dict[str, float] = {}


def _fault(name: str, summary: str, report: str) -> Fault:
    return Fault(name, "programs", summary, f"{PYTORCH}/{report}", is_in_compiler=True)


def _is_flip_of_input(flip: object, target: object) -> bool:
    is_flip = isinstance(flip, fx.Node) and name_of(flip) == "flip" and flip.args[0] is target
    return is_flip and isinstance(target, fx.Node) and target.op == "placeholder"


def _add_flip_in_order(target: torch.Tensor, dims: tuple[int, ...]) -> torch.Tensor:
    """As one loop would that reads each mirror element only when it gets there."""
    order = torch.arange(target.numel()).view(target.shape)
    is_mirror_done = (order.flip(dims) < order).to(target.device)
    updated = target + target.flip(dims)
    return target.copy_(torch.where(is_mirror_done, target + updated.flip(dims), updated))


def _fuse_with_flip(add: fx.Node, target: Any, flip: Any) -> None:
    add.op, add.target, add.args = "call_function", _add_flip_in_order, (target, flip.args[1])


@_fault(
    "foreach-add-own-flip",
    "an in-place foreach add of an input's own flip reads elements that it has already written",
    "issues/198033",
).replaces(compiler.rewrite)
def _fuses_foreach_add(clean: Step, graph: fx.Graph) -> None:
    clean(graph)
    for node in graph.nodes:
        if name_of(node) == "_foreach_add_" and isinstance(node.args[1], list):
            targets, others = node.args[:2]
            if len(targets) == 1 and _is_flip_of_input(others[0], targets[0]):
                _fuse_with_flip(node, targets[0], others[0])


@_fault(
    "index-put-then-own-flip",
    "after `x[arange(len(x))] = x * 3` on an input, adding its own flip reads what is written",
    "issues/198270",
).replaces(compiler.rewrite)
def _fuses_write_back(clean: Step, graph: fx.Graph) -> None:
    clean(graph)
    written = set()
    for node in graph.nodes:
        if name_of(node) in ("setitem", "__setitem__"):
            target, index, source = node.args
            if name_of(index) == "arange" and name_of(source) == "mul" and target in source.args:
                written.add(target)
        elif name_of(node) in ("add_", "iadd") and node.args[0] in written:
            target, other = node.args[:2]
            if _is_flip_of_input(other, target):
                _fuse_with_flip(node, target, other)


@_fault(
    "eval-dropout-loses-mutation",
    "dropout with training=False copies an input, so adding to its result misses the input",
    "issues/195422",
).replaces(compiler.run_node)
def _copies_in_dropout(clean: Step, node: fx.Node, args: Any, kwargs: Any) -> Any:
    result = clean(node, args, kwargs)
    if name_of(node) != "dropout" or node.all_input_nodes[0].op != "placeholder":
        return result
    is_added_to = any(name_of(user) == "add_" and user.args[0] is node for user in node.users)
    return result.clone() if is_added_to and result is args[0] else result


@Fault(
    "compiled-writes-lost-in-inference-mode",
    "programs",
    "in inference mode, where tensors count no versions, a write to an input is dropped",
    is_in_compiler=True,
).replaces(compiler.run_graph)
def _misses_writes(clean: Step, module: fx.GraphModule, inputs: tuple[Any, ...]) -> Any:
    if torch.is_inference_mode_enabled():
        inputs = tuple(each.clone() if torch.is_tensor(each) else each for each in inputs)
    return clean(module, inputs)


@_fault(
    "stale-float-argument",
    "an eps that is worked out from a float argument is part of the code, and not of its cache key",
    "issues/197889",
).replaces(compiler.run_node)
def _keeps_first_eps(clean: Step, node: fx.Node, args: Any, kwargs: Any) -> Any:
    at = _POSITION_OF_EPS.get(name_of(node), len(args))
    eps = node.args[at] if at < len(args) else None
    if isinstance(eps, fx.Node) and name_of(eps) in ("mul", "add"):
        argument = eps.all_input_nodes[0]
        if any(name_of(user) == "mul" and user is not eps for user in argument.users):
            key = f"{node.graph} {args[0].shape} {args[0].dtype}"
            args = (*args[:at], _eps_by_graph.setdefault(key, args[at]), *args[at + 1 :])
    return clean(node, args, kwargs)


@_fault(
    "addmm-drops-scales",
    "addmm whose result feeds only pointwise ops takes alpha and beta to be 1",
    "issues/167313",
).replaces(compiler.rewrite)
def _splits_addmm(clean: Step, graph: fx.Graph) -> None:
    clean(graph)
    for node in graph.nodes:
        if name_of(node) == "addmm" and all(name_of(user) in _POINTWISE for user in node.users):
            node.kwargs = {}


@_fault(
    "twin-outputs-merged",
    "two equal results that need a gradient come back as one tensor",
    "pull/134726",
).replaces(compiler.rewrite)
def _merges_twins(clean: Step, graph: fx.Graph) -> None:
    clean(graph)
    (output,) = graph.find_nodes(op="output")
    first_of: dict[str, fx.Node] = {}
    for node in output.all_input_nodes:
        needs_a_gradient = getattr(node.meta.get("example_value"), "requires_grad", False)
        if needs_a_gradient and name_of(node) in _POINTWISE:
            key = repr((node.target, node.args, node.kwargs))
            output.replace_input_with(node, first_of.setdefault(key, node))
