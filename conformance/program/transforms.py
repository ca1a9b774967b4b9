"""Changes that turn one program into another, whatever it calls."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from conformance.program import helpers
from conformance.program.data import (
    RESULT,
    Node,
    Program,
    Ref,
    Subprogram,
    TensorSpec,
    View,
    arguments_in,
    map_arguments,
)


def differentiated(program: Program, leaves: Sequence[str], upstream: list[Ref | None]) -> Program:
    """The program that returns the gradient of each leaf, given that of each result."""
    forward = Subprogram(tuple(leaves), program.nodes)
    arguments = forward, [Ref(name) for name in leaves], upstream
    return program._replace(nodes=(Node(helpers.gradients, arguments, name=RESULT),))


def forward_of(program: Program) -> Subprogram | None:
    """What `differentiated` made this program of, if it did."""
    call = program.call
    return call.args[0] if call.function is helpers.gradients else None


def forward_call(program: Program) -> Node:
    """The call that the test made: in a gradient's program, the one that is differentiated."""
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
    """Nodes or arguments, in which each `Ref` to one of these names is replaced."""
    if isinstance(value, Subprogram):  # Its parameters hide the names outside.
        outer = {name: new for name, new in replacements.items() if name not in value.parameters}
        return replace(value, nodes=substituted(value.nodes, outer))
    if isinstance(value, Node):
        parts = substituted((value.function, value.args, dict(value.kwargs)), replacements)
        return replace(value, function=parts[0], args=parts[1], kwargs=parts[2])
    if type(value) in (list, tuple):
        return type(value)(substituted(item, replacements) for item in value)
    if type(value) is dict:
        return {key: substituted(item, replacements) for key, item in value.items()}
    return replacements.get(value.name, value) if isinstance(value, Ref) else value


def names_in(value: Any) -> list[str]:
    """Those that nodes or arguments refer to, each once and in order."""
    return list(dict.fromkeys(each.name for each in arguments_in(value) if isinstance(each, Ref)))


def without_unused_inputs(program: Program) -> Program:
    used = names_in(program.nodes)
    return program._replace(inputs={n: spec for n, spec in program.inputs.items() if n in used})


def given_layouts(program: Program) -> dict[str, TensorSpec]:
    """The inputs that the test gave as views or as aliases, laid out again just so."""
    groups: dict[tuple[object, ...], dict[str, TensorSpec]] = {}
    for name, spec in program.inputs.items():
        if spec.view is None and spec.values.numel():
            address = spec.values.untyped_storage().data_ptr()
            groups.setdefault((address, spec.values.dtype, spec.place), {})[name] = spec
    laid_out: dict[str, TensorSpec] = {}
    for group in groups.values():
        if len(group) > 1 or not all(_is_plain(spec.values) for spec in group.values()):
            storage = _storage_under([spec.values for spec in group.values()])
            laid_out |= {name: _as_view(spec, storage) for name, spec in group.items()}
    return laid_out


def _is_plain(tensor: torch.Tensor) -> bool:
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return tensor.is_contiguous() and not tensor.storage_offset() and not is_lazy


def _storage_under(views: list[torch.Tensor]) -> torch.Tensor:
    """The storage that they share, as a flat tensor that ends where the last of them does."""

    def end(view: torch.Tensor) -> int:
        steps = zip(view.shape, view.stride(), strict=True)
        return int(view.storage_offset()) + sum((size - 1) * step for size, step in steps) + 1

    flat = torch.empty(0, dtype=views[0].dtype)
    return flat.set_(views[0].untyped_storage(), 0, (max(map(end, views)),), (1,))


def _as_view(spec: TensorSpec, storage: torch.Tensor) -> TensorSpec:
    given = spec.values
    if given.is_conj() and given.is_neg():  # No one method sets both bits.
        return spec
    view = View(tuple(given.shape), given.stride(), int(given.storage_offset()))
    if given.is_conj():
        return spec._replace(storage=storage, view=view, lazy="conj")
    return spec._replace(storage=storage, view=view, lazy="_neg_view" if given.is_neg() else "")
