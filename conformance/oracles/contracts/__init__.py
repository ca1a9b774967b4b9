"""Says what a kernel must give under its contract. `docs/contracts.md` states each in words.

A reference takes the contract's arguments by name, and computes in float64. It counts the roundings
that a correct kernel may make, and takes each at its worst, so no bound is tuned to a kernel.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from conformance.oracles.expected import USUAL, Arithmetic, Expected, Oracle
from conformance.program.data import Node, Program, evaluate


@dataclass(frozen=True)
class ContractOracle(Oracle):
    """Judges one call of a vendor's kernel by the reference of its contract."""

    contract: str
    reference: Callable[..., Expected]
    arguments: Mapping[str, Any]  # All of the contract's, with a `Ref` for each tensor.
    operand_error: float  # By this share, a matrix product may cut its float32 operands short.

    def expect(self, program: Program, arithmetic: Arithmetic = USUAL) -> Expected:
        arguments = evaluate(dict(self.arguments), program.values)
        if "operand_error" in inspect.signature(self.reference).parameters:
            arguments["operand_error"] = self.operand_error
        return self.reference(**arguments)

    def kernel(self, program: Program) -> str:
        return self.contract

    def on_the_cpu(self, program: Program) -> Program:
        """Calls nothing, since a kernel that is given the host's memory may crash."""
        return program.with_call(Node(tuple))
