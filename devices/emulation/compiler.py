"""A backend of torch.compile for the emulators: it runs Dynamo's graph node by node.

It optimises nothing. It is there for faults and legal variants to replace its steps.
"""

from collections.abc import Callable
from typing import Any

from torch import fx

NAME = "emulator"


def install() -> None:
    """Register it under `NAME`."""
    from conformance.devices import dynamo_private  # Slow to import, and few runs need it.

    dynamo_private.register_backend(NAME, _compile)


def rewrite(graph: fx.Graph) -> None:
    """Change the graph before it first runs."""


def run_graph(module: fx.GraphModule, inputs: tuple[Any, ...]) -> Any:
    return _Interpreter(module).run(*inputs)


def run_node(node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make the call of a function or a method."""
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def name_of(node: object) -> str:
    """What a node calls, as "add" or "add_", or "" if it is no call."""
    if not (isinstance(node, fx.Node) and node.op in ("call_function", "call_method")):
        return ""
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


class _Interpreter(fx.Interpreter):
    def run_node(self, n: fx.Node) -> Any:
        if n.op in ("call_function", "call_method"):
            return run_node(n, *self.fetch_args_kwargs_from_env(n))
        return super().run_node(n)


def _compile(module: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
    rewrite(module.graph)
    return lambda *inputs: run_graph(module, inputs)
