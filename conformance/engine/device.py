"""The `device` fixture: all that a suite can ask of the device under test."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, get_args

import pytest
import torch

from conformance.call import Call, call_of, gradient_call_of
from conformance.declarations import CastPolicy
from conformance.devices import Adapter, Feature, Watch
from conformance.devices.torch_private import map_leaves, python_overrides
from conformance.engine import coverage
from conformance.engine.check import Checker
from conformance.engine.check_results import Errored, Extent, NotChecked, Notes, Passed
from conformance.engine.trial import NOTHING_COMPILED, POISONED, Trial
from conformance.engine.unsafe_calls import why_unsafe
from conformance.errors import in_brief, unknown
from conformance.oracles.expected import Gap, InvalidCall, Unjudgeable
from conformance.oracles.reference import ReferenceOracle
from conformance.program.building import Misplaced, ProgramBuilder
from conformance.program.data import Function, Place
from conformance.program.helpers import results_in
from conformance.program.transforms import forward_call
from conformance.workload import RecordedCall


class NoResult(Exception):
    """`Device.run` or `Device.draw` has nothing to return. The reason is already recorded."""


class StopAtFailure(AssertionError):
    """Raised at a case's first failure when a debugger is to see it."""


@contextmanager
def checking(checker: Checker) -> Iterator[None]:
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
        checker.record(NotChecked.of(reason, Extent.CALL))
    except StopAtFailure:
        raise
    except Exception as error:
        checker.record(Errored(f"in the test or the harness: {in_brief(error)}"))
        raise


class Device:
    """The device under test. Checks take CPU tensors, and the test goes on after a mismatch."""

    def __init__(
        self,
        checker: Checker,
        op: str,
        *,
        on_direct_use: Callable[[], None],
        on_progress: Callable[[], None],
        check_recorded: Callable[[RecordedCall], None],
        check_programs: Callable[[str, torch.dtype, int], None],
        skips_unsafe_calls: bool = False,
    ) -> None:
        self._check_recorded, self._check_programs = check_recorded, check_programs
        self._checker, self._op = checker, op
        self._adapter = checker.runner.adapter
        self._on_direct_use, self._on_progress = on_direct_use, on_progress
        self._skips_unsafe_calls = skips_unsafe_calls
        # The last call of each function that was checked.
        self._controls: dict[Hashable, Call] = {}
        self._drawn: set[Function] = set()
        self.is_used_directly = False
        """Whether the test has asked for anything that lets it put tensors on the device itself."""
        self.declaration = ""
        """The declaration that the test holds the device to, in place of PyTorch's rule."""
        self.replay: tuple[Function, Mapping[str, Any]] | None = None
        """A test that builds its input step by step sets this to a function of its module and the
        arguments, besides `device`, that make the same steps. Repro scripts call that instead."""

    @property
    def type(self) -> str:
        """The torch device type, as in "npu"."""
        return self._for_direct_use().type

    @property
    def index(self) -> int:
        return self._for_direct_use().index

    @property
    def card(self) -> str:
        """The card under test, as in "npu:0"."""
        return self._adapter.card(self.index)

    @property
    def cards(self) -> int:
        return self._for_direct_use().cards

    @property
    def module(self) -> Any:
        """`torch.npu` or its like, or None."""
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
        """Run `function` on the device in many variations, and judge each.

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
        """`check` the gradient of each tensor that requires one, for a random upstream gradient."""
        __tracebackhide__ = True
        if self._records_lack_of("graph_gradients"):
            return
        with checking(self._checker):
            oracle, builder = self._oracle(reference, None), self._builder()
            call = gradient_call_of(function, args, kwargs, self._op, oracle, builder)
            self._check(call, self._checker.check_soon)

    def check_programs(self, theme: str, dtype: torch.dtype, count: int) -> None:
        """Draw this many short programs on a theme, from the case's seed, and judge each."""
        __tracebackhide__ = True
        with checking(self._checker):
            self._check_programs(theme, dtype, count)

    def check_recorded(self, calls: Sequence[RecordedCall]) -> None:
        """Make each of these calls of a workload once, at its own size, and judge it."""
        __tracebackhide__ = True
        if self._records_lack_of(
            "graph_layouts", "graph_in_place", "graph_arguments", gap=Gap.INCONCLUSIVE
        ):
            return
        for call in calls:
            with checking(self._checker):
                self._check_recorded(call)

    def run(self, function: Function, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        """`check`, and return the plain result on the CPU. With no right result, the test ends."""
        __tracebackhide__ = True
        plain = None
        with checking(self._checker):
            plain = self._check(self._call(function, args, kwargs), self._checker.check)
        if plain is None or plain.right_result is None:
            raise NoResult
        return plain.right_result

    def execute(self, function: Function, /, *args: Any) -> Any:
        """Call a function of tensors that are on `card`, for the test to judge what it returns.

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
        """Call a random op on the device, and bring its result back for the test to judge."""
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
            notes = Notes(aten_ops=coverage.observe(call, function, self._adapter))
            self._checker.record(Passed(notes=notes, is_by_the_test=True))
        return result

    def check_raises(self, function: Function, /, *args: Any, **kwargs: Any) -> None:
        """The call must raise. That counts only if a valid call of the function works.

        For a function that is no core op, `check` a valid call first.
        """
        __tracebackhide__ = True
        with checking(self._checker):
            call = replace(self._call(function, args, kwargs), is_valid=False)
            control = call.simplest() if call.is_core else self._controls.get(call.function_key)
            if control is None:
                raise ValueError("check_raises needs a control: check a valid call of it first")
            if call.given_layouts and call.runs_on_cpu and call.oracle.accepts(call.program):
                call = call.as_given()  # Its strides or its aliasing are what is invalid.
            if self._skips_unsafe_calls and (reason := why_unsafe(call)):
                self._checker.record(NotChecked(reason, Extent.CALL, Gap.HARMLESS))
            else:
                self._checker.check_raises(call, control)

    def on_host(self, tensor: torch.Tensor) -> Misplaced:
        """An argument for `check_raises` that is left on the CPU."""
        self.require("own_memory")
        return Misplaced(tensor, Place.HOST)

    def on_other_card(self, tensor: torch.Tensor) -> Misplaced:
        """An argument for `check_raises` that is put on a second card."""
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
        """Skip the case, with the reason, unless the device has all this."""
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
        if gigabytes and (self._adapter.free_memory() or 0) < gigabytes * 2**30:
            pytest.skip(f"needs {gigabytes} GB of device memory that is known to be free")

    def cast_policy(self, op: str, usual: CastPolicy) -> CastPolicy:
        """What autocast must do for this ATen op: as the device declares, or else `usual`.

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
        """For a check that a graph device can make only with these features."""
        for feature in features:
            if not self._adapter.is_eager_or_has(feature):
                reason = f"needs the feature `eager` or `{feature}`"
                self._checker.record(NotChecked(reason, Extent.CALL, gap))
                return True
        return False

    def _note_how_it_ran(self, watch: Watch) -> None:
        """Of a graph that the test judges itself."""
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
        return call_of(function, args, kwargs, self._op, oracle, self._builder())

    def _check(self, call: Call, check: Callable[[Call], Trial | None]) -> Trial | None:
        __tracebackhide__ = True
        is_placed = any(spec.place is not Place.CARD for spec in call.program.inputs.values())
        if is_placed or "out" in forward_call(call.program).kwargs:
            raise ValueError("check places its arguments and supplies `out` itself")
        self._controls[call.function_key] = replace(call)  # A copy, which keeps no bounds alive.
        try:
            return check(call)
        except InvalidCall:
            if call.is_core or not call.given_layouts:
                raise
            return check(call.as_given())  # It may need the strides that it has.
