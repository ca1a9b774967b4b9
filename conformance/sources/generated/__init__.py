"""Makes short programs, at random or to a plan, for `--suite=programs`."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from conformance.devices import Adapter, Feature
from conformance.devices.torch_private import storage_id
from conformance.errors import Gap, Unjudgeable, unknown
from conformance.ops.spec import OpSpec
from conformance.oracles.call import Attempt, Budget, Call, Diagnosis, Outcome, Stage
from conformance.oracles.reference import ReferenceOracle
from conformance.program import helpers
from conformance.program.data import (
    RESULT,
    Method,
    Node,
    Operator,
    Program,
    Ref,
    Subprogram,
    TensorSpec,
    define,
    given_layouts,
)
from conformance.sources.generated.data import MODES, Arguments, Generated, Step, side_by_side
from conformance.sources.generated.generator import THEMES, WRITES, Calls, Generator, Theme
from conformance.sources.generated.planning import PLANS
from conformance.sources.generated.shrinking import STAGES, step_alone
from conformance.sources.generated.soundness import Trace, Unsound, traces_of

_FUNCTION = Ref("program")
_MOST_IN_A_PACK = 4  # A pack that fails costs each of its programs a compilation of its own.
_CAST_BY_AUTOCAST = ("addmm", "baddbmm", "bmm", "linear", "matmul", "mm", "mv")


def generated_calls(
    op: str, adapter: Adapter, theme_name: str, dtype: torch.dtype, count: int, *, packs: bool
) -> Iterator[tuple[list[Call], Call | None]]:
    """Draws programs on a theme. Each group comes with a call that makes them side by side."""
    if theme_name not in THEMES:
        raise unknown("theme", theme_name, THEMES)
    generator = _generator(adapter, THEMES[theme_name], dtype)
    programs = [generator.program() for _ in range(count)]
    # One program that must be compiled again for a later call would have its whole pack be.
    packs = packs and generator.theme.calls in (Calls.ONCE, Calls.WITH_OTHER_SHAPES)
    return _grouped(op, adapter, programs, packs=packs)


def planned_calls(
    op: str, adapter: Adapter, plan: str, part: int, parts: int, *, backward: bool, packs: bool
) -> Iterator[tuple[list[Call], Call | None]]:
    """Makes one part of the programs that a plan needs, in groups as `generated_calls` does."""
    if plan not in PLANS:
        raise unknown("plan", plan, PLANS)
    needs: tuple[Feature, ...] = ("graph_gradients",) if backward else ()
    theme = Theme(families=(WRITES,), has_gradients=backward, needs=needs)
    planned = PLANS[plan](_generator(adapter, theme, torch.float32), part, parts)
    return _grouped(op, adapter, [each.program for each in planned], packs=packs)


def _generator(adapter: Adapter, theme: Theme, dtype: torch.dtype) -> Generator:
    for feature in theme.needs:
        if not adapter.is_eager_or_has(feature):
            raise Unjudgeable(f"needs the feature `eager` or `{feature}`", Gap.HARMLESS)
    if theme.calls is Calls.WITH_AND_WITHOUT_AUTOCAST and not _has_the_usual_autocast(adapter):
        raise Unjudgeable(
            "needs autocast to both 16-bit floats, with PyTorch's cast lists", Gap.HARMLESS
        )
    return Generator(
        random=random.Random(int(torch.randint(2**31, ()))),
        theme=theme,
        dtype=dtype,
        takes_views=adapter.is_eager_or_has("graph_layouts"),
        writes_inputs=adapter.is_eager_or_has("graph_in_place"),
    )


def _has_the_usual_autocast(adapter: Adapter) -> bool:
    if any(map(adapter.declarations.autocast_of, _CAST_BY_AUTOCAST)):
        return False
    offered = []
    for dtype in (torch.bfloat16, torch.float16):
        with suppress(AssertionError, RuntimeError), torch.autocast(adapter.type, dtype):
            offered.append(torch.is_autocast_enabled(adapter.type))  # It may only warn.
    return offered == [True, True]


def _grouped(
    op: str, adapter: Adapter, programs: list[Generated], *, packs: bool
) -> Iterator[tuple[list[Call], Call | None]]:
    builder = CallBuilder(op, adapter.operand_bits(), adapter.is_eager_or_has("graph_in_place"))
    size = _MOST_IN_A_PACK if packs else 1
    for start in range(0, len(programs), size):
        group = programs[start : start + size]
        pack = builder.call_if_sound(side_by_side(group)) if len(group) > 1 else None
        yield list(filter(None, map(builder.call_if_sound, group))), pack


class _WithoutModes(ReferenceOracle):
    """Only autocast may change a result. The other modes would hide ops from the tape."""

    def on_the_cpu(self, program: Program) -> Program:
        def plain(node: Node) -> Node:
            if node.function is not helpers.call_in or node.args[0].function is helpers.autocast_on:
                return node
            inside: Subprogram = node.args[1]
            return replace(inside.nodes[0], name=node.name)

        return program._replace(nodes=tuple(map(plain, program.nodes)))


@dataclass(frozen=True, eq=False, kw_only=True)
class GeneratedCall(Call):
    """Holds a generated program, as the engine runs it."""

    is_varied = False
    budget = Budget(attempts=60, seconds=math.inf, rounds=1)  # Each attempt costs a compilation.

    generated: Generated
    builder: "CallBuilder"

    @property
    def function_key(self) -> Hashable:
        return tuple(step.op for step in self.generated.steps)

    def ops_alone(self) -> list[Call]:
        calls = ((step, self._call_of_step(step)) for step in self.generated.steps)
        return [
            Call(step.op, step.node.function, call.spec, call.program, call.oracle)
            for step, call in calls
            if call
        ]

    def stages(self) -> list[Stage]:
        return [partial(self._smaller_calls, stage) for stage in STAGES]

    def diagnose(self, smallest: "GeneratedCall", attempt: Attempt) -> Diagnosis:
        """Says whether the fault lies in one op, or in how the ops or the calls meet."""
        ops: dict[Outcome, list[str]] = defaultdict(list)
        first: dict[Outcome, Call | None] = {}
        for step in smallest.generated.steps:
            alone = smallest._call_of_step(step)
            outcome = attempt(alone)
            ops[outcome].append(step.op)
            first.setdefault(outcome, alone)
        if failing := ops[Outcome.FAILS] + ops[Outcome.FAILS_OTHERWISE]:
            part = first.get(Outcome.FAILS) or first[Outcome.FAILS_OTHERWISE]
            return Diagnosis(f"fails with {_join_names(failing)} alone", part=part)
        if ops[Outcome.NOT_TRIED]:
            return Diagnosis("there was no time to try each of its ops alone")
        passing, unknown_ops = ops[Outcome.PASSES], ops[Outcome.UNKNOWN]
        parts = [f"passes with {_join_names(passing, 'or')} alone"] if passing else []
        parts += [f"{_join_names(unknown_ops)} cannot be judged alone"] if unknown_ops else []
        calls = len(smallest.generated.calls)
        parts.append(
            f"fails when it is called {calls} times" if calls > 1 else "fails as one program"
        )
        return Diagnosis("; ".join(parts), is_between_ops=True)

    def _smaller_calls(
        self, stage: Callable[[Generated], Iterator[Generated]], call: "GeneratedCall"
    ) -> Iterator[Call | None]:
        for program in stage(call.generated):
            yield self.builder.call_if_sound(program.pruned().numbered_afresh())

    def _call_of_step(self, step: Step) -> Call | None:
        alone = step_alone(self.generated, step, writes_inputs=self.builder.writes_inputs)
        return self.builder.call_if_sound(alone)


def _join_names(ops: list[str], conjunction: str = "and") -> str:
    *others, last = (f"`{op}`" for op in dict.fromkeys(ops))
    return f"{', '.join(others)} {conjunction} {last}" if others else last


@dataclass(frozen=True)
class CallBuilder:
    """Builds the calls of one case."""

    op: str
    operand_bits: Mapping[str, int]
    writes_inputs: bool  # Whether the device shows writes and aliasing to the caller.

    def call_of(self, generated: Generated) -> Call:
        """Raises `Unsound`."""
        parts = _ProgramParts(generated)
        for number, trace in enumerate(traces_of(generated), start=1):
            if trace.writes_an_input and not self.writes_inputs:
                raise Unsound("the device cannot show a write to an input")
            if not (generated.steps and (generated.returned or trace.writes_an_input)):
                raise Unsound("nothing comes of it")
            parts.add_call(number, generated.calls[number - 1], trace)
        program = Program(
            parts.inputs,
            tuple(parts.nodes),
            tuple(parts.outputs),
            assertions=(parts.aliasing_assertion(),) if self.writes_inputs else (),
            result_names=tuple(parts.result_names),
            needs_fresh_inputs=True,
        )
        program = program.with_inputs(given_layouts(program))
        oracle = _WithoutModes(operand_bits=self.operand_bits, allows_rewriting=True)
        return GeneratedCall(
            self.op, define, OpSpec(), program, oracle, generated=generated, builder=self
        )

    def call_if_sound(self, generated: Generated) -> Call | None:
        try:
            return self.call_of(generated)
        except Unsound:
            return None


@dataclass
class _ProgramParts:
    """Gathers the parts of a `Program`."""

    generated: Generated
    inputs: dict[str, TensorSpec] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Ref] = field(default_factory=list)
    result_names: list[str] = field(default_factory=list)
    # Each tensor that the caller holds at the end, by name: in the program, and on the CPU.
    held: dict[str, tuple[Any, torch.Tensor]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        body = tuple(step.node for step in self.generated.steps)
        returns = tuple(map(Ref, self.generated.returned))
        function = Subprogram(tuple(self.generated.parameters), body, returns)
        self.nodes.append(Node(define, (function,), name=_FUNCTION.name))

    def add_call(self, number: int, arguments: Arguments, trace: Trace) -> None:
        generated, count = self.generated, len(self.generated.calls)
        suffix, where = (f"_call{number}", f" of call {number}") if count > 1 else ("", "")
        given = dict(arguments)
        for name, value in arguments.items():
            if torch.is_tensor(value):
                given[name] = Ref(name + suffix)
                self.inputs[name + suffix] = TensorSpec.contiguous(value)
                self.held[name + suffix] = given[name], trace.values[name]
        leaves = [given[name] for name in generated.leaves]
        self.nodes += (Node(Method("requires_grad_"), (leaf,)) for leaf in leaves)

        result = Ref(RESULT if number == count else RESULT + suffix)
        call = Node(_FUNCTION, tuple(given.values()), name=RESULT)
        if mode := generated.modes and generated.modes[number - 1]:
            call = Node(helpers.call_in, (MODES[mode], Subprogram((), (call,))))
        self._add_output(result, replace(call, name=result.name))
        for at, name in enumerate(generated.returned):
            self.result_names.append(f"`{name}`{where}")
            label = f"the returned {name}" if name in arguments else name
            self.held[label + where] = Node(Operator("[]"), (result, at)), trace.values[name]
        if leaves:
            upstream = [self._upstream(trace, name, suffix) for name in generated.returned]
            gradients = Ref(f"grads{suffix}")
            call = Node(
                helpers.gradients_of_results, (result, leaves, upstream), {}, gradients.name
            )
            self._add_output(gradients, call)
            self.result_names += (f"the gradient of `{name}`{where}" for name in generated.leaves)

    def aliasing_assertion(self) -> Node:
        """Each result is written to, unless it is expanded. The CPU shows what else must change."""
        sharing: dict[int, list[str]] = {}
        for name, (_, tensor) in self.held.items():
            sharing.setdefault(storage_id(tensor), []).append(name)
        expected = {}
        for names in sharing.values():
            tensors = {name: self.held[name][1] for name in names}
            for target in names:
                if target not in self.inputs and 0 not in tensors[target].stride():
                    expected[target] = helpers.changed_by_a_write(target, tensors)
        in_program = {name: value for name, (value, _) in self.held.items()}
        return Node(helpers.assert_aliasing, (in_program, expected))

    def _add_output(self, output: Ref, node: Node) -> None:
        self.nodes.append(node)
        self.outputs.append(output)

    def _upstream(self, trace: Trace, name: str, suffix: str) -> Ref | None:
        """It follows from the result's shape alone, so that shrinking leaves it as it is."""
        result = trace.values[name]
        if not result.requires_grad:
            return None
        eighths = torch.arange(result.numel()).view(result.shape) * 7 % 23 - 9
        self.inputs[f"grad_{name}{suffix}"] = TensorSpec.contiguous((eighths / 8).to(result.dtype))
        return Ref(f"grad_{name}{suffix}")
