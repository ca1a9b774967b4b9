"""A `Call` is what a source hands to the engine: a program with its oracle.

The calls that a test writes out are of this class itself. Any other source has a subclass, which
says how its calls are made smaller and put in words.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch

from conformance.devices.torch_private import custom_op_name
from conformance.errors import InvalidCall, TooLarge, without_numbers
from conformance.formats.results import Failure
from conformance.inputs import random_tensor
from conformance.ops.spec import OpSpec
from conformance.ops.table import spec_of
from conformance.oracles.exact import EXACT_ORACLES
from conformance.oracles.expected import Difference, Expected, Oracle
from conformance.oracles.reference import ReferenceOracle
from conformance.oracles.reference.tape import run_on_the_cpu
from conformance.program.building import ProgramBuilder
from conformance.program.data import (
    RESULT,
    Function,
    Node,
    Program,
    TensorSpec,
    differentiated,
    forward_call,
    forward_of,
    given_layouts,
    host_scope,
)
from conformance.program.helpers import results_in
from conformance.torchapi.dtypes import name_of


class Outcome(Enum):
    """Says what became of a call that was made to look into a failure."""

    FAILS = auto()  # In the same way.
    FAILS_OTHERWISE = auto()
    PASSES = auto()
    UNKNOWN = auto()  # The call is not valid, or cannot be judged.
    NOT_TRIED = auto()  # Time is up.


class Budget(NamedTuple):
    """Limits the shrinking of one failure."""

    attempts: int
    seconds: float
    rounds: int  # How often it goes through all of its stages.


class Diagnosis(NamedTuple):
    """Says what a failure needs in order to show."""

    text: str = ""  # It follows what its variation says, or stands alone for a plain call.
    is_between_ops: bool = False
    has_saved_inputs: bool = False  # A private call gets a script only then.
    part: "Call | None" = None  # One op of the call that fails alone, and so holds the kernel.


# Given a failing call, it yields smaller ones. It starts again from the first of them that fails.
Stage = Callable[[Any], Iterable["Call | None"]]
Attempt = Callable[["Call | None"], Outcome]


@dataclass(frozen=True, eq=False)
class Call:
    """Calls a function in its plainest form. Each check of it is a variation of this."""

    is_varied: ClassVar[bool] = True
    # A model needs each of its calls, so none can make up for another or be excused by its dtype.
    is_of_a_model: ClassVar[bool] = False
    is_private: ClassVar[bool] = False  # It holds a user's own data, which no report may show.
    runs_in_a_script: ClassVar[int] = 1
    # A usual device uses up the attempts first, so a shrunk call is the same in each run.
    budget: ClassVar[Budget] = Budget(attempts=400, seconds=2, rounds=400)

    op: str  # Its name in declarations and reports.
    function: Function  # As the test gave it.
    spec: OpSpec
    program: Program
    oracle: Oracle
    is_valid: bool = True  # False if the device must raise.
    # What other modules have worked out from this call, so that its variations can share it.
    memo: dict[Any, Any] = field(default_factory=dict, init=False)

    def with_program(self, program: Program) -> "Call":
        return replace(self, program=program)

    def as_given(self) -> "Call":
        """Restores the strides and the aliasing that the test gave its tensors."""
        return self.with_program(self.program.with_inputs(self.given_layouts))

    @cached_property
    def expected(self) -> Expected:
        """Says what PyTorch's rules demand. It raises what the oracle raises."""
        return self.oracle.expect(self.program)

    @cached_property
    def is_too_large(self) -> bool:
        """Tells whether it is invalid because its result would fit in no device's memory."""
        if self.is_valid or not self.oracle.is_exact:
            return False
        try:
            self.oracle.expect(self.program)
        except InvalidCall as invalid:
            return isinstance(invalid, TooLarge)
        return False

    @cached_property
    def forms(self) -> dict[str, Node]:
        return self.spec.forms(self.program)

    @cached_property
    def given_layouts(self) -> dict[str, TensorSpec]:
        return {} if self.spec.reads_storage else given_layouts(self.program)

    @cached_property
    def dtypes(self) -> frozenset[str]:
        """Gives the names of its tensors' dtypes, and of the dtype that it asks for."""
        call = forward_call(self.program)
        asked = call.args[-1] if self.spec.is_transfer else call.kwargs.get("dtype")
        held = [values.dtype for values in self.program.values.values()]
        return frozenset(map(name_of, [*held, asked] if isinstance(asked, torch.dtype) else held))

    @property
    def function_key(self) -> Hashable:
        """Each call of one function has the same key, even if the function cannot be hashed."""
        return self.function if isinstance(self.function, Hashable) else id(self.function)

    @property
    def is_gradient(self) -> bool:
        return forward_of(self.program) is not None

    @property
    def size(self) -> int:
        """Counts the bytes of its inputs and its results."""
        results = (math.prod(part.shape) * part.dtype.itemsize for part in self.expected.on_device)
        return sum(results) + self.program.nbytes

    @property
    def remarks(self) -> Mapping[str, str]:
        """Gives what the report should say of its case, by topic."""
        return {}

    def allows(self, subject: str, value: str) -> bool:
        """Tells whether an axis may make this choice for it, such as "state" and "again"."""
        return True

    def without_data(self, error: str) -> str:
        return without_numbers(error) if self.is_private else error

    def simplest(self) -> "Call | None":
        """Makes a tiny call with the same dtypes. A device that lacks the op refuses that too."""
        return replace(self, program=self.oracle.simplest(self.program), is_valid=True)

    def ops_alone(self) -> list["Call"]:
        """Makes a call of each op, if it is a program of several that a device may lack."""
        return []

    def stand_ins(self, difference: Difference) -> Iterable["Call | None"]:
        """Offers calls that the report shows in this one's place, if one of them fails too."""
        return ()

    def round_trips(self, results: list[torch.Tensor]) -> Iterable["Call | None"] | None:
        """Offers calls that only copy tensors like its own. With None, triage copies those."""
        return None

    def stages(self) -> Sequence[Stage]:
        """Says how to make it smaller. With none, the shrinker's stages for one call are used."""
        return ()

    def diagnose(self, smallest: Any, attempt: Attempt) -> Diagnosis:
        """Finds what its failure needs, given the smallest call of its class that fails too."""
        return Diagnosis()

    def describe(self) -> Failure | None:
        """Names the call and its tensors for a report. With None, its program is printed."""
        return None


def call_of(
    function: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    op: str,
    oracle: ReferenceOracle,
    builder: ProgramBuilder,
) -> Call:
    """Makes the call that a test wrote. `op` and `oracle` serve unless it has an exact oracle."""
    name = getattr(function, "__name__", "")
    exact = None if oracle.reference or oracle.canonical else EXACT_ORACLES.get(name)
    if exact and exact.function is function and (arguments := exact.by_name(args, kwargs)):
        return Call(name, function, spec_of(name), exact.program(arguments, builder), exact)
    program = builder.program(function, args, kwargs)
    return Call(op, function, _spec_of(function), program, oracle.for_program(program))


def gradient_call_of(
    function: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    op: str,
    oracle: ReferenceOracle,
    builder: ProgramBuilder,
) -> Call:
    """Makes the call that returns the gradients, given a random one for each result."""
    program, leaves = builder.program(function, args, kwargs), list(builder.requiring_grad)
    oracle, scope = oracle.for_program(program), host_scope(program)
    scope |= {name: scope[name].requires_grad_().clone() for name in leaves}
    run_on_the_cpu(oracle.on_the_cpu(program), scope)
    upstream = [
        random_tensor(tuple(result.shape), result.dtype, -2, 2) if result.requires_grad else None
        for result in results_in(scope[RESULT])
    ]
    if all(gradient is None for gradient in upstream):
        raise InvalidCall("no result has a gradient. An argument must require one")
    upstream_inputs = builder.argument("grad", upstream)
    program = differentiated(program.with_inputs(builder.inputs), leaves, upstream_inputs)
    return Call(op, function, _spec_of(function), program, oracle)


def _spec_of(function: Function) -> OpSpec:
    """Gives the facts of a function that the CPU judges, even if it has an exact op's name."""
    name = getattr(function, "__name__", "")
    return OpSpec() if name in EXACT_ORACLES or custom_op_name(function) else spec_of(name)
