"""Makes the calls of a vendor's kernel under its contract, and says what a failure of one needs.

A call is made from a setup, which holds one value of each of the contract's traits. It shrinks by
taking plainer values, and the traits that stay are the conditions of the failure.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch

from conformance.devices import Adapter
from conformance.ops.spec import OpSpec
from conformance.oracles.call import Attempt, Budget, Call, Diagnosis, Stage
from conformance.oracles.contracts import ContractOracle
from conformance.oracles.references import operand_bits_of_triton
from conformance.program.data import RESULT, Place, Program, Ref, TensorSpec
from conformance.sources.contracts import attention, caches, experts, layers, planning, sampling
from conformance.sources.contracts.conditions import Conditions
from conformance.sources.contracts.contract import Kind, Setup, with_traits
from conformance.sources.contracts.kernel import Kernel

CONTRACTS = {
    each.name: each
    for each in (
        attention.PAGED_ATTENTION,
        caches.WRITE_KV_CACHE,
        attention.MERGE_ATTENTION,
        layers.ROTARY_EMBEDDING,
        layers.RMS_NORM,
        layers.GATED_ACTIVATION,
        experts.MOE_ROUTING,
        experts.MOE_EXPERTS,
        sampling.TOP_K_TOP_P,
        layers.QUANTIZE,
    )
}
_VARIED_EVERY = 8  # Calls. The state that a kernel meets has little to do with its sizes.


def contract_calls(
    plan: planning.Plan, dtype: torch.dtype, adapter: Adapter, seed: int
) -> Iterator["ContractCall"]:
    """Makes the calls of one case."""
    bits = operand_bits_of_triton(adapter).get("matmul")  # Any kernel may be written in it.
    operand_error = 2.0 ** (1 - bits) if bits and dtype == torch.float32 else 0
    for at, setup in enumerate(plan.setups(seed)):
        call = _made(plan.kernel, setup | {"dtype": dtype}, seed + at, operand_error)
        yield replace(call, meets_states=at % _VARIED_EVERY == 0 and not plan.is_costly)


def _made(kernel: Kernel, setup: Setup, seed: int, operand_error: float) -> "ContractCall":
    contract = kernel.contract
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        made = with_traits(contract.make, setup)
    inputs = {name: value for name, value in made.items() if isinstance(value, TensorSpec)}
    arguments = made | {name: Ref(name) for name in inputs}
    program = Program(
        inputs,
        (kernel.node(arguments),),
        outputs=(Ref(RESULT),) if contract.results else (),
        written=tuple(name for name in contract.overwrites if name in inputs),
        result_place=Place.CARD if contract.results else None,
        result_names=contract.results,
    )
    program = contract.staged(program, setup)
    oracle = ContractOracle(contract.name, contract.reference, arguments, operand_error)
    # The contract says which layouts a kernel must take, so the engine adds none.
    spec = OpSpec(reads_storage=True)
    given = contract.name, kernel.function, spec, program, oracle
    return ContractCall(*given, kernel=kernel, setup=setup, seed=seed, operand_error=operand_error)


@dataclass(frozen=True, eq=False, kw_only=True)
class ContractCall(Call):
    """Calls a vendor's function with the inputs of one setup."""

    runs_in_a_script = 3  # Scratch memory that a kernel keeps is clean only the first time.
    budget = Budget(attempts=400, seconds=30, rounds=3)  # An interpreter may be what runs it.

    kernel: Kernel
    setup: Setup
    seed: int
    operand_error: float
    meets_states: bool = False

    @property
    def remarks(self) -> Mapping[str, str]:
        return self.kernel.remarks

    def allows(self, subject: str, value: str) -> bool:
        """A kernel must work among other calls, and on any stream. No contract asks for more."""
        states = ["side_stream", *(() if self.program.written else ("again", "among_others"))]
        return self.meets_states and subject == "state" and value in states

    def simplest(self) -> Call | None:
        offers = {name: self.kernel.offers(name) for name in self.kernel.contract.traits}
        offers |= {n: [self.setup[n]] for n in offers if isinstance(self.setup[n], torch.dtype)}
        return self.changed(planning.plainest(self.kernel.contract, offers) or {})

    def stages(self) -> list[Stage]:
        """The counts go last, since a call that is too small hides a bug from the other traits."""
        traits = self.kernel.contract.traits
        counts = [name for name in traits if traits[name].kind is Kind.COUNT]
        others = [name for name in traits if name not in counts]
        return [
            *(partial(ContractCall._plainer, name=name) for name in others),
            *(_Bisection(name) for name in counts),
        ]

    def diagnose(self, smallest: "ContractCall", attempt: Attempt) -> Diagnosis:
        return Diagnosis(Conditions(self, smallest, attempt).in_words())

    def _plainer(self, name: str) -> Iterator[Call | None]:
        offers = self.kernel.offers(name, with_rare=True)
        return (self.changed({name: each}) for each in offers[: offers.index(self.setup[name])])

    def changed(self, changes: Setup, other_seed: int = 0) -> "ContractCall | None":
        """Makes the call with some traits changed, if the kernel takes that."""
        kernel, setup = self.kernel, self.setup | changes
        limit = max(planning.MOST_WORK_IF_LARGE, with_traits(kernel.contract.work, self.setup))
        is_taken = all(kernel.allows(name, value) for name, value in changes.items())
        if not (is_taken and planning.fits(kernel.contract, setup, limit)):
            return None
        call = _made(kernel, setup, self.seed + other_seed, self.operand_error)
        return replace(call, meets_states=self.meets_states)


class _Bisection:
    """Lowers one count. The shrinker restarts it at each failure, so it keeps what has passed."""

    def __init__(self, name: str) -> None:
        self._name, self._tried = name, 0

    def __call__(self, call: ContractCall) -> Iterator[Call | None]:
        least = call.kernel.offers(self._name)[0]
        smaller = [
            n for n in range(least, call.setup[self._name]) if call.kernel.allows(self._name, n)
        ]
        while self._tried < len(smaller):
            at = (self._tried + len(smaller)) // 2 if self._tried else 0
            yield call.changed({self._name: smaller[at]})
            self._tried = at + 1
        self._tried = 0
