"""The oracle of a core op: the numpy function in its row of the table of ops."""

from dataclasses import dataclass
from typing import Any

import torch

from conformance.ops.spec import CoreOp
from conformance.oracles.expected import USUAL, Arithmetic, Expected, InvalidCall
from conformance.program.data import Program, evaluate


@dataclass(frozen=True)
class CoreOracle:
    op: CoreOp

    def arguments(self, program: Program) -> dict[str, Any]:
        """The call's arguments by name, on the CPU."""
        call = program.call
        named = dict(zip(self.op.parameters, call.args, strict=False)) | dict(call.kwargs)
        arguments: dict[str, Any] = evaluate(named, program.values)
        return arguments

    def accepts(self, program: Program) -> bool:
        try:
            self.expect(program)
        except InvalidCall:
            return False
        return True

    def expect(self, program: Program, arithmetic: Arithmetic = USUAL) -> Expected:
        arguments = self.arguments(program)
        try:
            self.op.signature.bind(**arguments)
        except TypeError as error:
            raise InvalidCall(str(error)) from None
        if "dtype" not in arguments:
            return Expected((self.op.oracle(**arguments),))
        is_cast = arguments["dtype"] != arguments["input"].dtype
        if arithmetic.casts_to_float32 and is_cast and arguments["dtype"] == torch.float64:
            arguments["dtype"] = torch.float32
        return Expected((self.op.oracle(**arguments),), needs_a_kernel=is_cast)
