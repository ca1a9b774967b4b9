"""The `device` fixture offers all that a suite can ask of the device under test."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, get_args

import pytest
import torch

from conformance.cases.checker import Checker
from conformance.declarations import CastPolicy
from conformance.devices import Adapter, Feature, Watch
from conformance.devices.torch_private import map_leaves, python_overrides
from conformance.engine.trial import (
    NOTHING_COMPILED,
    POISONED,
    Errored,
    Extent,
    NotChecked,
    Notes,
    Passed,
    Trial,
    not_checked,
)
from conformance.errors import Gap, InvalidCall, Unjudgeable, in_brief, unknown
from conformance.formats.results import Where
from conformance.formats.workload import RecordedCall
from conformance.oracles import quantized
from conformance.oracles.call import Call, call_of, gradient_call_of
from conformance.oracles.reference import ReferenceOracle
from conformance.program.building import Misplaced, ProgramBuilder
from conformance.program.data import (
    Function,
    Place,
    forward_call,
    given_layouts,
    meta_scope,
    run_nodes,
)
from conformance.program.helpers import results_in
from conformance.sources.contracts import contract_calls
from conformance.sources.contracts.kernel import Kernel
from conformance.sources.contracts.planning import NotTaken, Plan
from conformance.sources.generated import generated_calls, planned_calls
from conformance.sources.products import Product, product_call
from conformance.sources.recorded import Origin, made_up_call
from conformance.triage.tracing import executions_in

_SKIPPED_BY_A_KERNEL = (
    "the kernel's function called `skip` or `xfail`, which would drop the rest of the case. "
    "Declare what the kernel is meant for with `takes`"
)
_UNSAFE = "--skip-unsafe-calls leaves out the invalid calls that only a kernel can reject"


class NoResult(Exception):
    """`Device.run` or `Device.draw` has nothing to return. The reason is already recorded."""


class StopAtFailure(AssertionError):
    """A case has met its first failure, and a debugger is to see it."""


@contextmanager
def checking(checker: Checker, *, is_of_a_model: bool = False) -> Iterator[None]:
    """A device's errors end inside a check, so any that comes out is the test's or our own."""
    __tracebackhide__ = True
    try:
        with python_overrides(enabled=False):  # Oracles work on the CPU. Executors switch back.
            yield
    except InvalidCall as error:
        # A suite may go on from this, but a case that makes no valid call must not pass.
        checker.record(
            NotChecked("PyTorch has no such call for these dtypes", Extent.CALL, Gap.HARMLESS)
        )
        remedy = "An invalid one goes to check_raises."
        raise InvalidCall(f"check needs a valid call, but {error}. {remedy}") from None
    except Unjudgeable as reason:
        checker.record(not_checked(reason, is_of_a_model=is_of_a_model))
    except StopAtFailure:
        raise
    except Exception as error:
        checker.record(Errored(f"in the test or the harness: {in_brief(error)}"))
        raise


class Device:
    """Stands for the device under test. It takes CPU tensors, and goes on after a mismatch."""

    def __init__(
        self,
        checker: Checker,
        op: str,
        *,
        on_direct_use: Callable[[], None],
        on_progress: Callable[[], None],
        origin: Origin,
        packs: bool = False,
        skips_unsafe_calls: bool = False,
    ) -> None:
        self._origin, self._packs = origin, packs
        self._checker, self._op = checker, op
        self._adapter = checker.runner.adapter
        self._on_direct_use, self._on_progress = on_direct_use, on_progress
        self._skips_unsafe_calls = skips_unsafe_calls
        # The last call of each function that was checked.
        self._controls: dict[Hashable, Call] = {}
        self._drawn: set[Function] = set()
        self.modules: dict[str, None] = {}
        """Those of a model whose calls have been checked."""
        self.is_used_directly = False
        """Whether the test has asked for anything that lets it put tensors on the device itself."""
        self.declaration = ""
        """The declaration that the test holds the device to, in place of PyTorch's rule."""
        self.replay: tuple[Function, Mapping[str, Any]] | None = None
        """A test that builds its input step by step sets this to a function of its module and the
        arguments, besides `device`, that make the same steps. Repro scripts call that instead."""

    @property
    def type(self) -> str:
        """Gives the torch device type, as in "npu"."""
        return self._for_direct_use().type

    @property
    def index(self) -> int:
        return self._for_direct_use().index

    @property
    def card(self) -> str:
        """Names the card under test, as in "npu:0"."""
        return self._adapter.card(self.index)

    @property
    def cards(self) -> int:
        return self._for_direct_use().cards

    @property
    def module(self) -> Any:
        """Gives `torch.npu` or its like, or None."""
        return self._for_direct_use().module

    def check(
        self,
        function: Function,
        /,
        *args: Any,
        reference: Function | None = None,
        canonical: Function | None = None,
        **kwargs: Any,
    ) -> None:
        """Runs `function` on the device in many variations, and judges each.

        It must give what `reference`, or else the function itself, gives on the CPU, but for
        rounding. If its result is not unique, `canonical(results, *args, **kwargs)` makes a list
        of tensors that are. `device=device.card` stands for whichever card a variation uses.
        """
        __tracebackhide__ = True
        with checking(self._checker):
            call = self._call(function, args, kwargs, reference, canonical)
            self._check(call, self._checker.check_soon)

    def check_gradients(
        self, function: Function, /, *args: Any, reference: Function | None = None, **kwargs: Any
    ) -> None:
        """Checks the gradient of each tensor that requires one, for a random upstream gradient."""
        __tracebackhide__ = True
        if self._records_lack_of("graph_gradients"):
            return
        with checking(self._checker):
            oracle, builder = self._oracle(reference, None), self._builder()
            call = gradient_call_of(function, args, kwargs, self._op, oracle, builder)
            call = call if reference else self._with_quantized_oracle(call)
            self._check(call, self._checker.check_soon)

    def check_call(self, call: Call) -> None:
        """Judges a call that a source has made."""
        __tracebackhide__ = True
        with checking(self._checker, is_of_a_model=call.is_of_a_model):
            self._checker.check(call)

    def check_product(self, product: Product) -> None:
        """Draws the arguments of a low-precision product from the case's seed, and judges it."""
        __tracebackhide__ = True
        if self._records_lack_of("graph_layouts"):
            return
        if product.gradients and self._records_lack_of("graph_gradients"):
            return
        with checking(self._checker):
            seeded = replace(product, seed=product.seed + int(torch.randint(2**31, ())))
            self._checker.check(product_call(seeded, quantized.backend_of(self._adapter)))

    def check_programs(self, theme: str, dtype: torch.dtype, count: int) -> None:
        """Draws this many short programs on a theme, from the case's seed, and judges each."""
        __tracebackhide__ = True
        with checking(self._checker):
            drawn = generated_calls(self._op, self._adapter, theme, dtype, count, packs=self._packs)
            for calls, pack in drawn:
                self._checker.check_together(calls, pack)

    def check_planned_programs(self, plan: str, part: int, parts: int, *, backward: bool) -> None:
        """Judges one of so many parts of the programs in which ops meet as the plan says."""
        __tracebackhide__ = True
        with checking(self._checker):
            arguments = self._op, self._adapter, plan, part, parts
            for calls, pack in planned_calls(*arguments, backward=backward, packs=self._packs):
                self._checker.check_together(calls, pack)

    def check_kernel(self, kernel: Kernel, aspect: str, dtype: torch.dtype) -> None:
        """Judges the calls of one of the cases that `kernel_tests` makes."""
        __tracebackhide__ = True
        if not self.has("eager"):
            pytest.skip("needs the feature `eager`")
        with checking(self._checker):
            try:
                plan = Plan(kernel, aspect)
            except NotTaken as reason:
                pytest.skip(str(reason))
            self._require_memory(plan.gigabytes(dtype))
            for call in contract_calls(plan, dtype, self._adapter, self._origin.seed):
                try:
                    self._checker.check(call)
                except (pytest.skip.Exception, pytest.xfail.Exception):
                    raise ValueError(_SKIPPED_BY_A_KERNEL) from None

    def check_recorded(self, calls: Sequence[RecordedCall]) -> None:
        """Makes each of these calls of a workload once, at its own size, and judges it."""
        __tracebackhide__ = True
        if self._records_lack_of(
            "graph_layouts", "graph_in_place", "graph_arguments", gap=Gap.INCONCLUSIVE
        ):
            return
        for recorded in calls:
            self.modules |= dict.fromkeys(recorded.modules)
            where = Where(module=recorded.modules[0]) if recorded.modules else None
            with checking(self._checker, is_of_a_model=True):
                try:
                    call = made_up_call(recorded, self._origin._replace(where=where))
                except InvalidCall as error:
                    self._checker.record(Errored(str(error)))
                else:
                    plain = self._checker.check(call)
                    if plain and not plain.has_failed and (exact := call.with_exact_values()):
                        self._checker.check(exact)

    def run(self, function: Function, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Checks a call, and returns its result on the CPU. With no right one, the test ends."""
        __tracebackhide__ = True
        plain = None
        with checking(self._checker):
            plain = self._check(self._call(function, args, kwargs), self._checker.check)
        if plain is None or plain.right_result is None:
            raise NoResult
        return plain.right_result

    def execute(self, function: Function, /, *args: Any) -> Any:
        """Calls a function of tensors that are on `card`, for the test to judge what it returns.

        A graph device compiles the function. An eager one just calls it.
        """
        __tracebackhide__ = True
        self.require()
        if self.has("eager"):
            return function(*args)
        with self._adapter.watch_graph() as watch:
            result = self._adapter.run(function, *args)
        self._note_how_it_ran(watch)
        return result

    def draw(self, function: Function, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Calls a random op on the device, and brings its result back for the test to judge."""
        __tracebackhide__ = True
        self.require(*(() if self.has("graph_arguments") else ["eager"]))
        if self._checker.runner.is_poisoned:
            self._checker.record(NotChecked(POISONED, Extent.REST_OF_THE_TEST))
            raise NoResult

        def call() -> torch.Tensor:
            moved = map_leaves(lambda tensor: tensor.to(self.card, copy=True), args)
            return results_in(self._checker.runner.executor.call(function, moved, kwargs))[0]

        with self._adapter.watch_graph() as watch:
            result = call().cpu()
        if not self.has("eager"):
            self._note_how_it_ran(watch)
        elif function not in self._drawn:
            self._drawn.add(function)
            notes = Notes(aten_ops=executions_in(call, function, self._adapter))
            self._checker.record(Passed(notes=notes, is_by_the_test=True))
        return result

    def check_raises(self, function: Function, /, *args: Any, **kwargs: Any) -> None:
        """The call must raise. That counts only if a valid call of the function works.

        For a function with no exact oracle, `check` a valid call first.
        """
        __tracebackhide__ = True
        with checking(self._checker):
            call = replace(self._call(function, args, kwargs), is_valid=False)
            control = (
                call.simplest() if call.oracle.is_exact else self._controls.get(call.function_key)
            )
            if control is None:
                raise ValueError("check_raises needs a control: check a valid call of it first")
            if call.given_layouts and call.oracle.is_the_cpu and call.oracle.accepts(call.program):
                call = call.as_given()  # Its strides or its aliasing are what is invalid.
            if self._skips_unsafe_calls and (reason := why_unsafe(call)):
                self._checker.record(NotChecked(reason, Extent.CALL, Gap.HARMLESS))
            else:
                self._checker.check_raises(call, control)

    def on_host(self, tensor: torch.Tensor) -> Misplaced:
        """Makes an argument for `check_raises` that is left on the CPU."""
        self.require("own_memory")
        return Misplaced(tensor, Place.HOST)

    def on_other_card(self, tensor: torch.Tensor) -> Misplaced:
        """Makes an argument for `check_raises` that is put on a second card."""
        self.require("eager", cards=2)
        return Misplaced(tensor, Place.OTHER_CARD)

    @property
    def other_index(self) -> int:
        """Skips the case if there is no second card."""
        self.require(cards=2)
        return self._adapter.other_index

    @property
    def other_card(self) -> str:
        return self._adapter.card(self.other_index)

    def has(self, *features: Feature) -> bool:
        for feature in features:
            if feature not in get_args(Feature):
                raise unknown("feature", feature, get_args(Feature))
        return self._adapter.features.issuperset(features)

    def require(self, *features: Feature, cards: int = 1, gigabytes: float = 0) -> None:
        """Skips the case, with the reason, unless the device has all this."""
        __tracebackhide__ = True
        self._on_direct_use()
        self._on_progress()
        for feature in features:
            if not self.has(feature):
                pytest.skip(f"needs the feature `{feature}`")
        if self.cards < cards:
            pytest.skip(f"needs {cards} cards")
        if cards > 1 and self._adapter.other_card_problem:
            pytest.skip(self._adapter.other_card_problem)
        self._require_memory(gigabytes)

    def _require_memory(self, gigabytes: float) -> None:
        __tracebackhide__ = True
        if gigabytes and (self._adapter.free_memory() or 0) < gigabytes * 2**30:
            pytest.skip(f"needs {gigabytes} GB of device memory that is known to be free")

    def cast_policy(self, op: str, usual: CastPolicy) -> CastPolicy:
        """Says what autocast must do for this ATen op: as the device declares, or else `usual`.

        If that is not the usual, the checks that then pass count as deviations.
        """
        __tracebackhide__ = True
        declared = self._adapter.declarations.autocast_of(op)
        if declared is None or declared.policy == usual:
            return usual
        if declared.policy == "by-parts":
            pytest.skip(f"autocast casts only the ops that it is made of: {declared.reason}")
        self.declaration = declared.name
        return declared.policy

    def _records_lack_of(self, *features: Feature, gap: Gap = Gap.HARMLESS) -> bool:
        """Records that a graph device lacks a feature that a check needs, if it does."""
        for feature in features:
            if not self._adapter.is_eager_or_has(feature):
                reason = f"needs the feature `eager` or `{feature}`"
                self._checker.record(NotChecked(reason, Extent.CALL, gap))
                return True
        return False

    def _note_how_it_ran(self, watch: Watch) -> None:
        """Records whether a graph that the test judges itself was really compiled."""
        if watch.is_idle:
            self._checker.record(NotChecked(NOTHING_COMPILED, Extent.CALL, Gap.INCONCLUSIVE))
        elif watch.execution == "fallback":
            notes = Notes(aten_ops={self._op: watch.execution})
            self._checker.record(Passed(notes=notes, is_by_the_test=True))

    def _for_direct_use(self) -> Adapter:
        self.is_used_directly = True
        return self._adapter

    def _oracle(self, reference: Function | None, canonical: Function | None) -> ReferenceOracle:
        bits = self._adapter.operand_bits()
        return ReferenceOracle(reference=reference, canonical=canonical, operand_bits=bits)

    def _builder(self) -> ProgramBuilder:
        return ProgramBuilder(() if self.card == "cpu" else (self.card, self.type))

    def _call(
        self,
        function: Function,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        reference: Function | None = None,
        canonical: Function | None = None,
    ) -> Call:
        oracle = self._oracle(reference, canonical)
        call = call_of(function, args, kwargs, self._op, oracle, self._builder())
        return call if reference or canonical else self._with_quantized_oracle(call)

    def _with_quantized_oracle(self, call: Call) -> Call:
        """Changes only a call of an op that has that oracle. A product keeps its strides."""
        oracle = quantized.oracle_for(call.function, quantized.backend_of(self._adapter))
        if oracle is None:
            return call
        return replace(call.as_given() if call.spec.needs_its_strides else call, oracle=oracle)

    def _check(self, call: Call, check: Callable[[Call], Trial | None]) -> Trial | None:
        __tracebackhide__ = True
        is_placed = any(spec.place is not Place.CARD for spec in call.program.inputs.values())
        if is_placed or "out" in forward_call(call.program).kwargs:
            raise ValueError("check places its arguments and supplies `out` itself")
        self._controls[call.function_key] = replace(call)  # A copy, which keeps no bounds alive.
        try:
            return check(call)
        except InvalidCall:
            # It may need the strides that it has, or the memory around its views.
            layouts = given_layouts(call.program, whole_storage=True)
            if call.oracle.is_exact or not layouts:
                raise
            return check(call.with_program(call.program.with_inputs(layouts)))


def why_unsafe(call: Call) -> str:
    """Says why the call is left out, or gives "" if it is rejected before a value is read.

    Meta tensors have sizes and dtypes and no values, so what they reject, the host does.
    """
    program = call.program
    if any(spec.place is not Place.CARD for spec in program.inputs.values()):
        return ""
    scope = meta_scope(program)
    try:
        run_nodes(program.nodes, scope)
    except Exception as error:
        needs_values = isinstance(error, NotImplementedError) or "meta" in str(error).lower()
        return _UNSAFE if needs_values else ""
    return _UNSAFE
