"""Makes a call in inference mode, or inside a transform of `torch.func`."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, ClassVar

from conformance.devices import Adapter
from conformance.oracles.call import Call
from conformance.oracles.reference import ReferenceOracle
from conformance.program import helpers
from conformance.program.data import InTorch, Node, Program, Ref, forward_call, with_forward_call
from conformance.variations.axis import Axis, Context
from conformance.variations.variation import Choice


class ModeAxis(Axis):
    """The call is made in inference mode, where tensors have no version and no autograd."""

    subject = "mode"
    needs = ("eager", "compiles")
    turns = 1
    phrases: ClassVar = {"inference": "inference mode is on"}

    def extremes(self, call: Call, adapter: Adapter) -> Iterable[Choice]:
        return [] if call.is_gradient else [Choice(self.subject, "inference")]

    def apply(self, program: Program, choice: Choice, context: Context) -> Program:
        mode = Node(InTorch("inference_mode"))
        return program._replace(modes=(*program.modes, mode), needs_fresh_inputs=True)


class TransformAxis(Axis):
    """A transform follows one argument. It may call other ops, so the CPU is given it too."""

    subject = "transform"
    needs = ("eager", "compiles")
    turns = 1
    phrases: ClassVar = {
        "vmap": "the call is inside `torch.vmap`",
        "grad": "the call is inside `torch.func.vjp`",
        "vmap_of_grad": "the call is inside `torch.func.vjp`, and that inside `torch.vmap`",
    }

    def extremes(self, call: Call, adapter: Adapter) -> Iterable[Choice]:
        oracle, expected = call.oracle, call.expected
        is_plain = isinstance(oracle, ReferenceOracle) and not oracle.uses_references
        is_pure = not (expected.written or expected.draws or expected.canonical)
        if is_plain and is_pure and _followed(call.program) is not None:
            yield from (Choice(self.subject, name) for name in self.phrases)

    def is_possible(self, choice: Choice, call: Call) -> bool:
        changed = self._transformed(call, choice)
        return changed.oracle.accepts(changed.program)

    def changes_values(self, choice: Choice) -> bool:
        return True

    def change_values(self, call: Call, choice: Choice, adapter: Adapter) -> Call:
        is_done = forward_call(call.program).function is helpers.transformed
        return call if is_done else self._transformed(call, choice)

    @staticmethod
    def _transformed(call: Call, choice: Choice) -> Call:
        node, oracle = forward_call(call.program), call.oracle
        arguments = tuple(choice.value.split("_of_")), _followed(call.program), node.function
        node = replace(node, function=helpers.transformed, args=(*arguments, *node.args))
        assert isinstance(oracle, ReferenceOracle)
        if reference := oracle.reference:

            def transformed(names: Any, position: int, _: Any, /, *args: Any, **kwargs: Any) -> Any:
                return helpers.transformed(names, position, reference, *args, **kwargs)

            oracle = replace(oracle, reference=transformed)
        return replace(call, program=with_forward_call(call.program, node), oracle=oracle)


def _followed(program: Program) -> int | None:
    """Finds the position of the first float tensor, or else of the first tensor."""
    arguments = enumerate(forward_call(program).args)
    tensors = {at: program.values[each.name] for at, each in arguments if isinstance(each, Ref)}
    return min(tensors, key=lambda at: not tensors[at].is_floating_point(), default=None)
