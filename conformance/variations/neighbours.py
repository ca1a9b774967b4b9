"""Puts other ops into a call's graph, since a compiler fuses, folds and reorders what it meets."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, ClassVar

import torch

from conformance.devices import Adapter
from conformance.oracles.call import Call
from conformance.oracles.reference import ReferenceOracle
from conformance.program import helpers
from conformance.program.data import (
    Method,
    Node,
    Operator,
    Place,
    Program,
    Ref,
    TensorSpec,
    evaluate,
    forward_call,
    forward_of,
    map_arguments,
    with_forward_call,
    without_unused_inputs,
)
from conformance.variations.axis import Axis, Context, depends_on_memory
from conformance.variations.variation import Choice, Variation

_NARROW = (torch.bool, torch.uint8, torch.int8, torch.int16)
# Many devices lack the other dtypes, or hold them in narrower ones.
_COMMON = (*_NARROW, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32)
_LARGEST_CONSTANT = 64  # Elements. A longer literal would make its script hard to read.


class OperandAxis(Axis):
    """The graph makes the call's tensors itself, by ops that round nothing."""

    subject = "operands"
    needs = ("compiles",)
    phrases: ClassVar = {
        "computed": "its tensors come from pointwise ops in the same graph",
        "viewed": "its tensors are transposed views of what the same graph has computed",
        "updated": "its tensors have been written in place in the same graph",
        "constant": "its small tensors are constants of the graph",
        "filled_first": "its first tensor is made by `torch.full` in the same graph",
        "filled_last": "its last tensor is made by `torch.full` in the same graph",
    }

    def choices(self, call: Call, adapter: Adapter) -> Iterable[Choice]:
        # A compiler may lay a temporary out as it likes.
        if call.expected.written or depends_on_memory(call):
            return []
        names = (name for name in self.phrases if self._operands(call.program, name))
        choices = (Choice(self.subject, name) for name in names)
        return [c for c in choices if call.expected.takes_any_values or not self.changes_values(c)]

    def changes_values(self, choice: Choice) -> bool:
        return choice.value.startswith("filled")

    def change_values(self, call: Call, choice: Choice, adapter: Adapter) -> Call:
        operands = self._operands(call.program, choice.value)
        filled = {name: torch.full_like(t, t.flatten()[0].item()) for name, t in operands.items()}
        return call.with_program(call.program.with_values(filled))

    def apply(self, program: Program, choice: Choice, context: Context) -> Program:
        made, uploads = dict[str, Node](), dict[str, TensorSpec]()
        for name, values in self._operands(program, choice.value).items():
            negated: Node | Ref = _method(_negation_of(values.dtype), Ref(name))
            # A bug may cancel in two negations. Only a gradient needs the first in the graph.
            if name not in _leaves_of(program):
                uploads[f"negated_{name}"] = TensorSpec.contiguous(
                    evaluate(negated, {name: values})
                )
                negated = Ref(f"negated_{name}")
            made[name] = _made(negated, values, choice.value)
        call = _with_tensors(forward_call(program), lambda name: made.get(name, Ref(name)))
        return without_unused_inputs(with_forward_call(program.with_inputs(uploads), call))

    @staticmethod
    def _operands(program: Program, how: str) -> dict[str, torch.Tensor]:
        """Finds the call's tensors that can be made in this way."""
        names: list[str] = []
        _with_tensors(forward_call(program), names.append)
        specs = {name: program.inputs[name] for name in names}
        found = {
            name: spec.values
            for name, spec in specs.items()
            if spec.place is Place.CARD and not spec.view and _survives_negation(spec.values)
        }
        if how.startswith(("constant", "filled")):
            leaves = _leaves_of(program)
            found = {name: t for name, t in found.items() if t.numel() and name not in leaves}
        match how:
            case "viewed":
                return {name: t for name, t in found.items() if t.ndim > 1}
            case "constant":
                return {name: t for name, t in found.items() if t.numel() <= _LARGEST_CONSTANT}
            case "filled_first":
                return dict(list(found.items())[:1])
            case "filled_last":
                return dict(list(found.items())[1:][-1:])
        return found


def _leaves_of(program: Program) -> tuple[str, ...]:
    return forward.parameters if (forward := forward_of(program)) else ()


def _made(negated: Node | Ref, values: torch.Tensor, how: str) -> Node:
    """Makes these values in the graph, given a tensor that holds their negation."""
    negation, options = _negation_of(values.dtype), {"dtype": values.dtype, "device": Place.CARD}
    match how:
        case "constant":
            return Node(torch.tensor, (values.tolist(),), options)
        case "filled_first" | "filled_last":
            return Node(torch.full, (tuple(values.shape), values.flatten()[0].item()), options)
        case "updated":
            return _method(f"{negation}_", _method("clone", negated))
        case "viewed":
            turned = _method("contiguous", _method("transpose", negated, 0, -1))
            return _method("transpose", _method(negation, turned), 0, -1)
    return _method(negation, negated)


class AfterwardsAxis(Axis):
    """The graph goes on after the call. The CPU is given all of it, and so settles any aliasing."""

    subject = "afterwards"
    needs = ("compiles",)
    phrases: ClassVar = {
        "updated": "the same graph then negates the result in place",
        "widened": "the same graph then casts the result to int32",
        "picked_first": "the graph returns only the first of its results",
        "picked_last": "the graph returns only the last of its results",
        "overwritten": "the same graph then overwrites its first tensor",
    }

    def choices(self, call: Call, adapter: Adapter) -> Iterable[Choice]:
        if _goes_on(call):  # The shrinker asks about the changed call.
            return [Choice(self.subject, name) for name in self.phrases]
        oracle, expected = call.oracle, call.expected
        is_plain = isinstance(oracle, ReferenceOracle) and oracle.is_the_cpu
        is_pure = not (expected.written or expected.draws or expected.canonical)
        if call.is_gradient or depends_on_memory(call) or not (is_plain and is_pure):
            return []
        dtypes, first = [part.dtype for part in expected.parts], call.program.call.args[:1]
        is_possible = {
            "updated": len(dtypes) == 1 and dtypes[0] in _COMMON,
            "widened": len(dtypes) == 1 and dtypes[0] in _NARROW,
            "picked_first": len(dtypes) > 1 and not expected.result_names,
            "picked_last": len(dtypes) > 1 and not expected.result_names,
            "overwritten": bool(first) and isinstance(first[0], Ref),
        }
        return [Choice(self.subject, name) for name in is_possible if is_possible[name]]

    def changes_values(self, choice: Choice) -> bool:
        return True

    def change_values(self, call: Call, choice: Choice, adapter: Adapter) -> Call:
        if _goes_on(call):
            return call
        node = replace(call.program.call, name="")
        match choice.value:
            case "updated":
                node = _method(f"{_negation_of(call.expected.parts[0].dtype)}_", node)
            case "widened":
                node = _method("to", node, torch.int32)
            case "picked_first" | "picked_last":
                node = Node(Operator("[]"), (node, 0 if choice.value == "picked_first" else -1))
            case _:
                node = replace(node, function=helpers.then_zeroed, args=(node.function, *node.args))
        assert isinstance(call.oracle, ReferenceOracle)
        oracle = replace(call.oracle, allows_rewriting=True)
        return replace(call, program=call.program.with_call(node), oracle=oracle)


def for_one_tensor(variation: Variation) -> Variation:
    """Gives the variation that puts the same ops around a call of a single tensor."""
    last, first = (Choice(OperandAxis.subject, name) for name in ("filled_last", "filled_first"))
    return frozenset([first]) if last in variation else variation


def _goes_on(call: Call) -> bool:
    function = call.program.call.function
    return isinstance(function, Method | Operator) or function is helpers.then_zeroed


def _survives_negation(values: torch.Tensor) -> bool:
    """A device may flush a subnormal number, and negate as `0 - x`, which never gives -0.0."""
    if values.dtype not in _COMMON or not values.is_floating_point():
        return values.dtype in _COMMON
    is_tiny = values.abs() < torch.finfo(values.dtype).tiny
    return not (is_tiny & ((values != 0) | values.signbit())).any()


def _negation_of(dtype: torch.dtype) -> str:
    """Names a method that undoes itself, and never overflows."""
    return "neg" if dtype.is_floating_point else "bitwise_not"


def _method(name: str, *args: Any) -> Node:
    return Node(Method(name), args)


def _with_tensors(node: Node, change: Callable[[str], Any]) -> Node:
    """Changes the tensors that a call is given. Those of a module are left, as it needs leaves."""

    def changed(value: Any) -> Any:
        return change(value.name) if isinstance(value, Ref) else value

    given = node.args, dict(node.kwargs)
    args, kwargs = map_arguments(changed, given, stops_at=lambda each: isinstance(each, Node))
    return replace(node, args=args, kwargs=kwargs)
