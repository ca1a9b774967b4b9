"""The exact oracles judge the ops of the default suites.

They compute with numpy and never with torch's kernels, since the CPU has bugs of its own.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from conformance.errors import InvalidCall
from conformance.ops.spec import Arguments
from conformance.oracles.exact.bincount import bincount
from conformance.oracles.exact.cast import cast
from conformance.oracles.exact.histc import histc
from conformance.oracles.exact.searchsorted import bucketize, searchsorted
from conformance.oracles.expected import USUAL, Arithmetic, Expected, ExpectedTensor, Oracle
from conformance.program.building import ProgramBuilder
from conformance.program.data import Function, Method, Program, evaluate
from conformance.torchapi.dtypes import INDEX_DTYPES, REAL_DTYPES


@dataclass(frozen=True)
class ExactOracle(Oracle):
    """Judges one op by a numpy function. `EXACT_ORACLES` has one for each such op."""

    is_exact = True

    function: Function  # As a suite gives it to `check`.
    compute: Callable[..., ExpectedTensor]  # Its parameters name the op's arguments.
    simplify: Callable[[Arguments], Arguments]  # It makes a tiny valid call with the same dtypes.
    positional: int  # How many arguments go by position. The others go by keyword.
    overload: str  # Of ATen. `{}` stands for "Tensor" or "Scalar", whichever the input is.
    method: str = ""  # The tensor method that spells the plain call, if no function does.

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.compute)

    @cached_property
    def parameters(self) -> list[str]:
        return list(self.signature.parameters)

    def by_name(self, args: Sequence[Any], kwargs: Arguments) -> dict[str, Any] | None:
        """Names the arguments, or gives None for a call that it does not know, as `x.to(card)`."""
        names = self.parameters
        arguments = dict(zip(names, args, strict=False)) | dict(kwargs)
        is_known = len(args) <= len(names) and arguments.keys() <= {*names, "out"}
        is_whole = all(name in arguments for name in names[: self.positional])
        takes_its_dtype = isinstance(arguments.get("dtype", torch.bool), torch.dtype)
        return arguments if is_known and is_whole and takes_its_dtype else None

    def program(self, arguments: Arguments, builder: ProgramBuilder) -> Program:
        """Spells the call in one order and one style, however the test did."""
        positional = self.parameters[: self.positional]
        optional = [*self.parameters[self.positional :], "out"]
        keywords = {name: arguments[name] for name in optional if name in arguments}
        call = builder.call(self.function, [arguments[n] for n in positional], keywords, positional)
        if self.method:
            call = replace(call, function=Method(self.method))
        return Program(builder.inputs, (call,))

    def arguments(self, program: Program) -> dict[str, Any]:
        """Gives the call's arguments by name, on the CPU."""
        call = program.call
        named = dict(zip(self.parameters, call.args, strict=False)) | dict(call.kwargs)
        arguments: dict[str, Any] = evaluate(named, program.values)
        return arguments

    def expect(self, program: Program, arithmetic: Arithmetic = USUAL) -> Expected:
        arguments = self.arguments(program)
        try:
            self.signature.bind(**arguments)
        except TypeError as error:
            raise InvalidCall(str(error)) from None
        if "dtype" not in arguments:
            return Expected((self.compute(**arguments),))
        is_cast = arguments["dtype"] != arguments["input"].dtype
        if arithmetic.casts_to_float32 and is_cast and arguments["dtype"] == torch.float64:
            arguments["dtype"] = torch.float32
        return Expected((self.compute(**arguments),), needs_a_kernel=is_cast)

    def kernel(self, program: Program) -> str:
        is_tensor = torch.is_tensor(self.arguments(program)["input"])
        return self.overload.format("Tensor" if is_tensor else "Scalar")

    def simplest(self, program: Program) -> Program:
        return self.program(self.simplify(self.arguments(program)), ProgramBuilder())


def _tiny(like: Any, allowed: tuple[torch.dtype, ...], otherwise: torch.dtype) -> torch.Tensor:
    """Makes two elements in the dtype of `like`, unless that dtype is what makes a call invalid."""
    dtype = getattr(like, "dtype", None)
    return torch.tensor([0, 1], dtype=dtype if dtype in allowed else otherwise)


def _simplest_bincount(arguments: Arguments) -> Arguments:
    simplest = {"input": _tiny(arguments["input"], INDEX_DTYPES, torch.int32), "minlength": 2}
    if (weights := arguments.get("weights")) is not None:
        simplest["weights"] = torch.ones(2).to(weights.dtype)
    return simplest


def _simplest_histc(arguments: Arguments) -> Arguments:
    values = _tiny(arguments["input"], REAL_DTYPES, torch.float32)
    return {"input": values, "bins": 2, "min": 0, "max": 2}


def _simplest_search(arguments: Arguments) -> Arguments:
    name = "boundaries" if "boundaries" in arguments else "sorted_sequence"
    boundaries = _tiny(arguments[name], REAL_DTYPES, torch.float32)
    return {name: boundaries, "input": _tiny(arguments["input"], REAL_DTYPES, boundaries.dtype)}


def _simplest_cast(arguments: Arguments) -> Arguments:
    return {**arguments, "input": torch.ones(2).to(arguments["input"].dtype)}


EXACT_ORACLES = {
    "bincount": ExactOracle(torch.bincount, bincount, _simplest_bincount, 1, "bincount"),
    "histc": ExactOracle(torch.histc, histc, _simplest_histc, 1, "histc"),
    "bucketize": ExactOracle(torch.bucketize, bucketize, _simplest_search, 2, "bucketize.{}"),
    "searchsorted": ExactOracle(
        torch.searchsorted, searchsorted, _simplest_search, 2, "searchsorted.{}"
    ),
    "to": ExactOracle(torch.Tensor.to, cast, _simplest_cast, 2, "_to_copy", method="to"),
}
