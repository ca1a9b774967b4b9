"""This oracle judges low-precision products and fake quantization, with no kernel of the CPU's.

A *rule* takes an op's arguments by name, and gives an `Answer` for each result and for each
argument that is written to. A suite bounds all of an answer, and an audit its worst elements.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from conformance.devices import Adapter, torch_private
from conformance.devices.torch_private import Op
from conformance.errors import InvalidCall, in_brief
from conformance.oracles.custom_ops import with_defaults
from conformance.oracles.expected import USUAL, Arithmetic, Expected, Oracle
from conformance.oracles.quantized import fake, packing, products
from conformance.oracles.quantized.answers import Answer, Backend
from conformance.program.data import (
    Function,
    Place,
    Program,
    Ref,
    evaluate,
    forward_call,
    forward_of,
)
from conformance.torchapi.dtypes import FLOAT4

Rule = Callable[[Mapping[str, Any], Backend], list[Answer]]
GradientRule = Callable[[Mapping[str, Any], torch.Tensor, Backend], dict[str, Answer]]

PRODUCTS: dict[str, Rule] = {
    **dict.fromkeys(("_scaled_mm", "_scaled_mm_v2"), products.scaled),
    **dict.fromkeys(("_scaled_grouped_mm", "_scaled_grouped_mm_v2"), products.scaled_grouped),
    **dict.fromkeys(packing.PACKERS, products.int4_weights),
    "_grouped_mm": products.grouped,
    "_int_mm": products.integers,
    "_weight_int8pack_mm": products.int8_weights,
}
_AFFINE = "fake_quantize_per_tensor_affine", "fake_quantize_per_channel_affine"
_LEARNT = (
    "_fake_quantize_learnable_per_tensor_affine",
    "_fake_quantize_learnable_per_channel_affine",
)
RULES: dict[str, Rule] = {
    **PRODUCTS,
    **dict.fromkeys((*_AFFINE, *_LEARNT), fake.without_mask),
    **{f"{name}_cachemask": fake.with_mask for name in _AFFINE},
    **{f"{name}_backward": fake.backward for name in _LEARNT},
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams": fake.with_mask,
    "_fused_moving_avg_obs_fq_helper": fake.observer_with_mask,
    "fused_moving_avg_obs_fake_quant": fake.observer,
}
GRADIENT_RULES: dict[str, GradientRule] = {
    **dict.fromkeys((*_AFFINE, *_LEARNT), fake.gradients),
    "_grouped_mm": products.grouped_gradients,
    "fused_moving_avg_obs_fake_quant": fake.observer_gradients,
}


def covers(op: Op) -> bool:
    name = torch_private.full_name_of(op)
    return name in RULES or name in packing.PACKERS.values()


def backend_of(adapter: Adapter) -> Backend:
    return Backend(adapter.pytorch_backend or adapter.type, adapter.operand_bits())


def answers_of(op: Op, arguments: Mapping[str, Any], backend: Backend) -> list[Answer]:
    """Raises `InvalidCall` if the arguments do not fit together."""
    try:
        return RULES[torch_private.name_of(op)](with_defaults(op, arguments), backend)
    except (AttributeError, IndexError, TypeError) as error:  # As for None in place of a tensor.
        raise InvalidCall(in_brief(error)) from None


def oracle_for(function: Function, backend: Backend) -> "QuantizedOracle | None":
    """Gives None unless the function is one of these ops, in `torch` or in `torch.ops.aten`."""
    name = str(getattr(function, "__name__", "")).partition(".")[0]
    if name not in RULES or name in packing.PACKERS:  # Packed weights come with their packer.
        return None
    packet = getattr(torch.ops.aten, name)
    is_the_op = any(
        function is each for each in (getattr(torch, name, None), packet, packet.default)
    )
    return QuantizedOracle(packet.default, backend) if is_the_op else None


@dataclass(frozen=True)
class QuantizedOracle(Oracle):
    """Judges one call or its gradients. A node before the call may pack int4 weights for it."""

    is_exact = True

    op: Op
    backend: Backend

    def expect(self, program: Program, arithmetic: Arithmetic = USUAL) -> Expected:
        spelled, arguments = self._spelled(program), self.arguments(program)
        name = torch_private.name_of(self.op)
        answers = answers_of(self.op, arguments, self.backend)
        if forward := forward_of(program):
            (upstream,) = evaluate(program.call.args[2], program.values)
            given = with_defaults(self.op, arguments)
            found = GRADIENT_RULES[name](given, upstream, self.backend)
            by_input = {spelled[each].name: answer for each, answer in found.items()}
            state = [answer for answer in answers if answer.written]
            if missing := [leaf for leaf in forward.parameters if leaf not in by_input]:
                raise InvalidCall(f"`{missing[0]}` has no gradient")
            answers = [*(by_input[leaf] for leaf in forward.parameters), *state]
        written = tuple(spelled[answer.written].name for answer in answers if answer.written)
        other = answers[0].other_reading()
        return Expected(
            tuple(answer.whole() for answer in answers),
            returned=len(answers) - len(written),
            written=written,
            aten=frozenset([name]),
            # A grid has no scale of zero, and PyTorch cannot fill a float4 tensor.
            takes_any_values=name in PRODUCTS and arguments["self"].dtype != FLOAT4,
            alternative=Expected((other.whole(),)) if other else None,
        )

    def accepts(self, program: Program) -> bool:
        try:
            answers_of(self.op, self.arguments(program), self.backend)
        except InvalidCall:
            return False
        return True

    def arguments(self, program: Program) -> dict[str, Any]:
        """Gives the call's arguments by name, on the CPU."""
        scope: dict[Any, Any] = {**program.values, **dict.fromkeys(Place, "cpu")}
        if packer := packing.PACKERS.get(torch_private.name_of(self.op)):
            weights = evaluate(program.nodes[0].args[0], scope)
            scope[program.nodes[0].name] = packing.codes_in(weights, packer, self.backend.name)
        arguments: dict[str, Any] = evaluate(self._spelled(program), scope)
        return arguments

    def kernel(self, program: Program) -> str:
        name = torch_private.name_of(self.op)
        # PyTorch takes the others apart, or adds kernels of their backward passes.
        return name if name in PRODUCTS and not forward_of(program) else ""

    def simplest(self, program: Program) -> Program:
        """A smaller product might break one of its op's many rules for sizes."""
        return program if torch_private.name_of(self.op) in PRODUCTS else super().simplest(program)

    def _spelled(self, program: Program) -> dict[str, Ref]:
        call = forward_call(program)
        keywords = {("self" if n == "input" else n): each for n, each in call.kwargs.items()}
        return torch_private.by_name(self.op, call.args, keywords)
