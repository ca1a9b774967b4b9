"""Turns a graph of Dynamo's into a subprogram, which runs on the CPU as it does on the device.

The graph's switches become calls: a step under `no_grad` detaches its operands, and one under
autocast casts them. So any run of the steps is a program of its own.
"""

import copy
import operator
import re
from contextlib import suppress
from typing import Any

import torch
from torch import fx

from conformance.devices import dynamo_private
from conformance.devices.dynamo_private import example_of
from conformance.devices.torch_private import map_leaves, tensors_in
from conformance.errors import Unjudgeable
from conformance.program.data import Method, Node, Operator, Place, Ref, Subprogram

_OPERATORS = {
    operator.add: "+",
    operator.sub: "-",
    operator.mul: "*",
    operator.truediv: "/",
    operator.getitem: "[]",
}
_CANNOT_BE_REPEATED = {
    "c10d": "a compiled graph holds a collective, which the CPU cannot repeat",
    "triton_kernel_wrapper": "a compiled graph holds a Triton kernel, which the CPU cannot run",
}
# Such a call opens or closes a context, so the steps between two of them cannot be taken out.
_CHANGES_A_STATE = re.compile(r"_nesting|_enter_|_exit_|saved_tensors_hooks|_sdpa_kernel|^_set_")


def as_subprogram(module: fx.GraphModule, device_type: str, *, is_autocast: bool) -> Subprogram:
    """Raises `Unjudgeable` if the CPU must not run it."""
    for each in module.modules():
        for node in each.graph.nodes if isinstance(each, fx.GraphModule) else ():
            for words, reason in _CANNOT_BE_REPEATED.items():
                if node.op == "call_function" and words in str(node.target):
                    raise Unjudgeable(reason)
    return _Converter(module, device_type, is_autocast).subprogram()


def can_be_cut(graph: Subprogram) -> bool:
    names = (getattr(step.function, "__name__", "") for step in graph.nodes)
    return not any(map(_CHANGES_A_STATE.search, names))


def spells_out_a_tensor(step: Node) -> bool:
    """Dynamo puts a script's own numbers into such a step, and no report may show those."""
    name = getattr(step.function, "name", None) or getattr(step.function, "__name__", "")
    return bool(re.fullmatch(r"(as_|new_)?tensor|asarray|\w*Tensor", str(name)))


class _Converter:
    def __init__(self, module: fx.GraphModule, device_type: str, is_autocast: bool) -> None:
        self._module, self._device_type = module, device_type
        self._values: dict[fx.Node, Any] = {}
        self._steps: list[Node] = []
        self._autocast = [is_autocast]  # Whether it is on, in each context that is open.
        self._records_gradients = True

    def subprogram(self) -> Subprogram:
        parameters: list[str] = []
        for node in self._module.graph.nodes:
            if node.op == "placeholder":
                parameters.append(f"x{len(parameters) + 1}")
                self._values[node] = Ref(parameters[-1])
            elif node.op == "output":
                returns = self._argument(node.args[0])
            elif node.op == "get_attr":
                value = operator.attrgetter(node.target)(self._module)
                is_a_graph = isinstance(value, fx.GraphModule)
                self._values[node] = self._moved_to_the_cpu(value) if is_a_graph else value
            elif not self._is_a_switch(node):
                self._add_step(node)
        return Subprogram(tuple(parameters), tuple(self._steps), returns)

    def _is_a_switch(self, node: fx.Node) -> bool:
        """Notes what it switches, if it is one."""
        if node.target is dynamo_private.SET_GRAD_MODE:
            self._records_gradients = bool(node.args[0])
        elif node.target is dynamo_private.ENTER_AUTOCAST:
            is_ours, is_on = node.args[0] == self._device_type, [*node.args, True, True][2]
            self._autocast.append(bool(is_on) if is_ours else self._autocast[-1])
        elif node.target is dynamo_private.EXIT_AUTOCAST:
            self._autocast.pop()
        else:
            return str(node.target).startswith("streams.")  # The CPU has no streams.
        return True

    def _add_step(self, node: fx.Node) -> None:
        if node.op == "call_module":
            raise Unjudgeable("a compiled graph holds a whole module, which the CPU cannot run")
        function: Any = Method(node.target) if isinstance(node.target, str) else node.target
        dtype = _dtype_under_autocast(node, function) if self._autocast[-1] else None

        def operand(each: fx.Node) -> Any:
            value, example = self._values.get(each), example_of(each)
            if not isinstance(example, torch.Tensor):
                return value
            if example.requires_grad and not self._records_gradients:
                value = Node(Method("detach"), (value,))
            if (
                dtype
                and example.is_floating_point()
                and example.dtype not in (dtype, torch.float64)
            ):
                value = Node(Method("to"), (value, dtype))
            return value

        args, kwargs = self._argument((node.args, node.kwargs), operand)
        if function == Method(self._device_type):  # As `x.cuda()`.
            function, args, kwargs = Method("to"), (args[0], Place.CARD), {}
        elif node.target in _OPERATORS:
            function = Operator(_OPERATORS[node.target])
        self._steps.append(Node(function, args, kwargs, f"t{len(self._steps) + 1}"))
        self._values[node] = Ref(self._steps[-1].name)

    def _argument(self, value: Any, of_node: Any = None) -> Any:
        def convert(each: Any) -> Any:
            if isinstance(each, fx.Node):
                return of_node(each) if of_node else self._values[each]
            if isinstance(each, list | tuple):
                return (list if isinstance(each, list) else tuple)(map(convert, each))
            if isinstance(each, dict):
                return {key: convert(item) for key, item in each.items()}
            if isinstance(each, slice):
                ends = each.start, each.stop, each.step
                has_a_node = any(isinstance(end, fx.Node) for end in ends)
                return Node(slice, convert(ends)) if has_a_node else each
            return Place.CARD if self._is_the_device(each) else each

        return convert(value)

    def _is_the_device(self, value: Any) -> bool:
        is_named = isinstance(value, str | torch.device)
        return is_named and str(value).partition(":")[0] == self._device_type

    def _moved_to_the_cpu(self, module: fx.GraphModule) -> fx.GraphModule:
        """Copies the graph that a higher-order op, such as a checkpoint, is given."""
        moved = _copy_of(module)
        for node in moved.graph.nodes:
            node.args, node.kwargs = fx.node.map_aggregate(
                (node.args, node.kwargs), lambda each: "cpu" if self._is_the_device(each) else each
            )
        for name, inner in moved.named_children():
            if isinstance(inner, fx.GraphModule):
                setattr(moved, name, self._moved_to_the_cpu(inner))
        moved.recompile()
        return moved


def _copy_of(module: fx.GraphModule) -> fx.GraphModule:
    return fx.GraphModule(module, copy.deepcopy(module.graph))


def with_no_tensors(module: fx.GraphModule) -> tuple[fx.GraphModule, list[torch.Tensor]]:
    """Copies a graph, which a backend may rewrite. The tensors that it holds become further inputs.

    They are the script's own, such as an optimizer's state, and no other run may write to them.
    """
    graph, held = copy.deepcopy(module.graph), dict[str, tuple[fx.Node, torch.Tensor]]()
    last = next(reversed(graph.find_nodes(op="placeholder")), None)
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(value := operator.attrgetter(node.target)(module), torch.Tensor):
            if node.target not in held:
                with graph.inserting_after(last) if last else graph.inserting_before():
                    last = graph.placeholder(f"held_{len(held)}")
                last.meta, held[node.target] = node.meta, (last, value)
            node.replace_all_uses_with(held[node.target][0])
            graph.erase_node(node)
    return fx.GraphModule(module, graph), [tensor for _, tensor in held.values()]


def _dtype_under_autocast(node: fx.Node, function: Any) -> torch.dtype | None:
    """Gives the dtype that autocast has made the node work in, or None if it left it alone.

    The CPU's autocast has other lists of ops than a device's, so it cannot stand in.
    """
    floats = [each.dtype for each in tensors_in(example_of(node)) if each.is_floating_point()]
    if not floats:
        return None

    def on_meta(each: fx.Node) -> Any:
        def blank(fake: torch.Tensor) -> torch.Tensor:
            return torch.empty(list(map(_hint, fake.shape)), dtype=fake.dtype, device="meta")

        return map_leaves(_hint, map_leaves(blank, example_of(each)), torch.SymInt)

    operands = tensors_in([example_of(each) for each in node.all_input_nodes])
    given = {each.dtype for each in operands if each.is_floating_point()}
    if given <= {floats[0]}:
        return None
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), on_meta)
    # Meta kernels let a product of two dtypes through, which any real one refuses.
    with suppress(Exception):
        plain = [t.dtype for t in tensors_in(function(*args, **kwargs)) if t.is_floating_point()]
        if plain == floats and not (floats[0].itemsize == 2 and _multiplies(node)):
            return None
    return floats[0]


def _multiplies(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", str(node.target))
    return bool(re.search(r"mm$|mv$|matmul|linear$|^conv|attention|einsum|dot$|prelu", name))


def _hint(size: Any) -> int:
    """Reads a symbolic size without making Dynamo guard it."""
    return int(size.node.hint or 2) if isinstance(size, torch.SymInt) else int(size)
