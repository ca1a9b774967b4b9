"""This oracle judges one call of an ATen op or a custom op, of any size.

It wraps the other oracles. A backend's own conventions are first restated as the CPU's. The call is
then cut into pieces that are small enough to bound. A result that is random or not unique is held
to its op's rule instead.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from conformance.devices import Adapter, torch_private
from conformance.devices.torch_private import Op, map_leaves, tensors_in
from conformance.errors import Gap, InvalidCall, Unjudgeable, in_brief, says_an_op_is_missing
from conformance.ops.open_choices import UNINITIALISED, order_or_ties, ties, ties_in_windows
from conformance.ops.spec import ROUNDED, AtenCall, OpSpec
from conformance.ops.table import accuracy_of, is_random, works_on_lists, writable_names
from conformance.oracles import accelerators, custom_ops, quantized
from conformance.oracles.call import Call
from conformance.oracles.exact import EXACT_ORACLES
from conformance.oracles.expected import (
    USUAL,
    Arithmetic,
    Difference,
    Expected,
    Oracle,
    Piece,
    Pieces,
    Returned,
    Settled,
)
from conformance.oracles.kernel.conventions import (
    arguments_of,
    as_on_the_cpu,
    by_its_reference,
    has_only_a_rule,
    why_not_judged,
)
from conformance.oracles.kernel.differences import (
    Located,
    broken_rule,
    in_the_whole,
    wrong_index,
    wrong_outline,
)
from conformance.oracles.kernel.low_precision import must_be_taken, quantized_pieces
from conformance.oracles.kernel.parts import Part, part_by_trial, parts_of
from conformance.oracles.kernel.snapshot import Outputs, Snapshot, on_the_cpu
from conformance.oracles.reference import ReferenceOracle
from conformance.oracles.references import operand_bits_of_triton, reference_for
from conformance.program import helpers
from conformance.program.building import ProgramBuilder
from conformance.program.data import (
    RESULT,
    Method,
    Node,
    Operator,
    Place,
    Program,
    Ref,
    Scope,
    TensorSpec,
    arguments_in,
    evaluate,
    host_scope,
    map_arguments,
    run_nodes,
)
from conformance.torchapi.dtypes import is_inexact

_SOME_ROWS = "of a huge product, most rows are compared only by a random sum of their elements"
_BY_A_RULE = "a result that is random or not unique is judged by the rules that it must obey"


def kernel_call(
    op: Op,
    arguments: Mapping[str, Any],
    inputs: Mapping[str, TensorSpec],
    adapter: Adapter,
    before: Sequence[Node] = (),
    *,
    follows_its_forward: bool = True,
) -> Call:
    """Makes a call of an ATen op, given its arguments by name with a `Ref` for each tensor.

    The nodes `before` it make what a forward pass saves for it.
    """
    args, kwargs = torch_private.by_position(op, arguments)
    writable = arguments_in([arguments.get(name) for name in sorted(writable_names(op))])
    written = [each for each in writable if isinstance(each, Ref)]
    program = Program(
        inputs,
        nodes=(*before, Node(op, tuple(args), kwargs, RESULT)),
        outputs=(Ref(RESULT), *written, *(Ref(node.name) for node in before[1:])),
        written=tuple(ref.name for ref in written),
        result_place=None,
        synchronizes=True,
    )
    places = {arguments.get("device")} - {None} or {spec.place for spec in inputs.values()}
    gives_on_the_card = Place.CARD in places and adapter.type != "cpu"
    oracle = KernelOracle(op, arguments, adapter, gives_on_the_card, follows_its_forward)
    return Call(torch_private.full_name_of(op), op, OpSpec(), program, oracle)


@dataclass(frozen=True)
class KernelOracle(Oracle):
    """Judges the program that `kernel_call` makes."""

    judges_in_pieces = True

    op: Op
    arguments: Mapping[str, Any]
    adapter: Adapter
    gives_on_the_card: bool
    follows_its_forward: bool  # False if a script has called a backward op itself.

    def expect(self, program: Program, arithmetic: Arithmetic = USUAL) -> Expected:
        return Expected(
            parts=(),
            aten=frozenset([torch_private.full_name_of(self.op)]),
            draws=is_random(self.op, self.arguments),
            needs_a_kernel=not torch_private.is_view(self.op),
        )

    def kernel(self, program: Program) -> str:
        return str(self.op).removeprefix("aten.")

    def confirm_valid(self, program: Program) -> None:
        reason = why_not_judged(self.op, self.adapter.type)
        if custom_ops.is_custom(self.op) and not accelerators.has_a_reference(self.op):
            if reason:
                raise reason
            custom_ops.confirm_usable(self.op, evaluate(dict(self.arguments), host_scope(program)))
            return
        if quantized.covers(self.op):
            given = evaluate(dict(self.arguments), host_scope(program))
            if must_be_taken(self.op, given, self.adapter):
                return
        try:
            with torch.random.fork_rng([]):
                run_nodes(program.nodes[:-1], scope := host_scope(program))
                given = arguments_of(self.op, evaluate(dict(self.arguments), scope))
                if references := [] if reason else accelerators.references_of(self.op, given):
                    references[0](**accelerators.needed_by(references[0], given))
                else:
                    run_nodes(program.nodes[-1:], scope)
        except Unjudgeable:
            raise
        except Exception as error:
            if says_an_op_is_missing(error) or "not implemented for" in str(error):
                raise Unjudgeable("the call raised, and PyTorch's CPU has no such kernel") from None
            words = "the call raised, and PyTorch's CPU rejects it too"
            raise Unjudgeable(words, Gap.HARMLESS) from None

    def pieces(self, program: Program, returned: Returned) -> Pieces:
        if reason := why_not_judged(self.op, self.adapter.type):
            raise reason
        written = {id(returned[name][0][0]) for name in program.written}
        new = [(None, None) if id(each[0]) in written else each for each in returned[RESULT]]
        first = next((leaf for leaf, _ in new if isinstance(leaf, torch.Tensor)), None)
        if self.gives_on_the_card and first is not None and first.is_cpu:
            assertion = Node(helpers.assert_on, (Located(0), Place.CARD))
            found: Pieces = iter(
                [Difference("placement", "the result is on the CPU", assertion=assertion)]
            )
        else:
            snapshot = self._snapshot(program, returned, [copy for _, copy in new])
            if quantized.covers(self.op):
                found = quantized_pieces(snapshot, self.adapter)
            else:
                found = pieces_of(snapshot, self._operand_bits())
        return map(self._in_the_program, found)

    def _operand_bits(self) -> dict[str, int]:
        is_triton = self.op.namespace == "triton"
        return operand_bits_of_triton(self.adapter) if is_triton else self.adapter.operand_bits()

    def _snapshot(
        self, program: Program, returned: Returned, results: list[torch.Tensor | None]
    ) -> Snapshot:
        copies = {name: leaves[0][1] for name, leaves in returned.items() if name != RESULT}
        places: Scope = dict.fromkeys(Place, "cpu")
        before = evaluate(dict(self.arguments), {**copies, **program.values, **places})
        after = evaluate(dict(self.arguments), {**program.values, **copies, **places})
        for name in torch_private.out_names(self.op):  # It is never read, and may be resized.
            before[name] = map_leaves(torch.zeros_like, after[name])
        return Snapshot(self.op, before, after, results, self.follows_its_forward)

    def _in_the_program(self, found: Piece | Settled | Difference) -> Piece | Settled | Difference:
        """Has the assertion of any difference use the program's own names for its tensors."""

        def name(value: Any) -> Any:
            if not isinstance(value, Located):
                return value
            if isinstance(value.key, int):
                return Node(helpers.result_at, (Ref(RESULT), value.key + value.item))
            argument = self.arguments[value.key]
            return argument[value.item] if isinstance(argument, list) else argument

        def named(difference: Difference) -> Difference:
            return replace(difference, assertion=map_arguments(name, difference.assertion))

        if isinstance(found, Piece):
            restate = found.in_the_whole
            return found._replace(in_the_whole=lambda *given: named(restate(*given)))
        return named(found) if isinstance(found, Difference) else found


def pieces_of(snapshot: Snapshot, operand_bits: Mapping[str, int]) -> Pieces:
    """Yields all that must be judged of a call, until a shape or a dtype is found wrong."""
    spec = snapshot.spec
    has_no_other_oracle = has_only_a_rule(snapshot.op, snapshot.before)
    if accelerators.references_of(snapshot.op, snapshot.before) and not has_no_other_oracle:
        yield from _pieces_by_a_reference(snapshot, operand_bits)
        return
    if custom_ops.is_custom(snapshot.op):
        yield from _pieces_of_a_custom_op(snapshot, operand_bits)
        return
    if spec.is_uninitialised:
        yield from filter(None, [wrong_outline(snapshot)])
        raise Unjudgeable(UNINITIALISED.reason, UNINITIALISED.gap)
    if has_no_other_oracle or (spec.rule and spec.free_results):
        yield wrong_outline(snapshot) or broken_rule(snapshot) or Settled(_BY_A_RULE)
    for item, call in enumerate(() if has_no_other_oracle else as_on_the_cpu(snapshot)):
        outputs = tensors_in(list(call.outputs.values()))
        if not outputs:
            continue
        piece = partial(_piece, call, item if works_on_lists(call.op) else None, operand_bits)
        has_one_answer = _has_one_answer(call, outputs)
        if has_one_answer and _is_the_cpus(call):
            yield Settled()
        elif len(outputs) == 2 and _may_break_ties(call):
            if call.written or not call.before["self"].ndim:
                yield piece(Part(call))
            else:
                yield piece(Part(replace(call, results=[outputs[0], None])))
                yield wrong_index(call) or Settled()
        else:
            yield from map(piece, parts_of(call, in_float64=not has_one_answer))


def _pieces_by_a_reference(snapshot: Snapshot, operand_bits: Mapping[str, int]) -> Pieces:
    call, theirs = by_its_reference(snapshot)
    if not tensors_in(list(call.outputs.values())):
        return
    if call.spec.precision_switch == "convolution" and "convolution" in operand_bits:
        # A recurrent layer's products run in the library that has the convolutions.
        operand_bits = {"matmul": operand_bits["convolution"], **operand_bits}
    if "_rnn" in str(snapshot.op) and "recurrent" in operand_bits:  # It has a switch of its own.
        operand_bits = {"matmul": operand_bits["recurrent"], **operand_bits}
    parts = parts_of(call, in_float64=True) if call.spec.splits else [part_by_trial(call, theirs)]
    yield from map(partial(_piece, call, None, operand_bits), parts)


def _pieces_of_a_custom_op(call: Snapshot, operand_bits: Mapping[str, int]) -> Pieces:
    if not tensors_in(list(call.outputs.values())):
        raise Unjudgeable("it returns no tensor, and writes to none of its arguments")
    custom_ops.confirm_usable(call.op, call.before)
    theirs = on_the_cpu(call, in_float64=False)
    counts = [sum(isinstance(key, int) for key in each) for each in (call.outputs, theirs)]
    if counts[0] != counts[1] and all(counts) and torch_private.returns_a_list(call.op):
        arguments = "shape", "the number of results", Node(len, (Ref(RESULT),)), counts[1]
        detail = "it returns {} tensors, and its reference {}".format(*counts)
        yield Difference("shape", detail, assertion=Node(helpers.assert_equal, arguments))
        return
    if theirs.keys() != call.outputs.keys():
        raise Unjudgeable("its reference does not return as many tensors as it does")
    if _are_the_same(call.outputs, theirs):
        yield Settled()
    else:
        yield _piece(call, None, operand_bits, part_by_trial(call, theirs))


def _has_one_answer(call: Snapshot, outputs: list[torch.Tensor]) -> bool:
    """Tells whether it moves values, or rounds each one correctly."""
    floats = [each.dtype for each in outputs if is_inexact(each.dtype)]
    if torch_private.full_name_of(call.op) in EXACT_ORACLES:  # The CPU has bugs in these.
        return False
    if not floats:
        return True
    accuracy = accuracy_of(
        call.op, AtenCall(call.op, call.before, call.operands, outputs, floats[0])
    )
    return not accuracy.rounds or accuracy is ROUNDED


def _is_the_cpus(call: Snapshot) -> bool:
    try:
        theirs = on_the_cpu(call, in_float64=False)
    except Exception as error:
        raise InvalidCall(in_brief(error)) from None
    has_all = max((key for key in theirs if isinstance(key, int)), default=-1) < len(call.results)
    return (has_all or bool(call.written)) and _are_the_same(call.outputs, theirs)


def _are_the_same(ours: Outputs, theirs: Outputs) -> bool:
    return all(custom_ops.are_the_same(ours[key], theirs.get(key, [])) for key in ours)


def _may_break_ties(call: Snapshot) -> bool:
    has_ties = call.spec.open_choice in (ties, ties_in_windows, order_or_ties)
    return has_ties and not call.before.get("stable")


def _piece(whole: Snapshot, item: int | None, operand_bits: Mapping[str, int], part: Part) -> Piece:
    """`item` is the position of the call in its lists, if it is an op on lists."""
    snapshot, builder = part.snapshot, ProgramBuilder()
    name = torch_private.full_name_of(snapshot.op)
    oracle: Oracle = ReferenceOracle(operand_bits=operand_bits)
    given = {("input" if n == "self" else n): value for n, value in snapshot.before.items()}
    exact = EXACT_ORACLES.get(name)
    if exact and not (snapshot.written or part.picked) and exact.by_name((), given):
        program, oracle = exact.program(given, builder), exact
    else:
        program = _program_of(part, builder)

    def restate(difference: Difference, expected: Expected) -> Difference:
        return replace(in_the_whole(whole, part, item or 0, difference, expected), item=item)

    outputs = tensors_in(list(part.outputs.values()))
    after = dict(zip(program.inputs, tensors_in(list(snapshot.after.values())), strict=False))
    return Piece(
        name, program, oracle, outputs, after, restate, _SOME_ROWS if part.is_sampled else ""
    )


def _program_of(part: Part, builder: ProgramBuilder) -> Program:
    """Makes the part's call, and returns just the elements that are to be bounded."""
    snapshot = part.snapshot
    arguments = {key: builder.argument(key, value) for key, value in snapshot.before.items()}
    nodes: list[Node] = []

    def named(function: Any, *args: Any) -> Ref:
        nodes.append(Node(function, args, name=f"{RESULT}_{len(nodes)}"))
        return Ref(nodes[-1].name)

    if part.picked:  # The oracle would bound every element of an input that is written to.
        for each in snapshot.written:
            arguments[each] = map_leaves(partial(named, Method("clone")), arguments[each], Ref)
    if snapshot.reference:
        nodes.append(Node(snapshot.reference, (), arguments, RESULT))
    else:
        function = snapshot.op
        if custom_ops.is_custom(function) and torch_private.kernel_above_modes(function, "cpu"):
            # No tape would see the op, and so its own kernel would take its reference's place.
            arguments = custom_ops.with_defaults(function, arguments)
            function = reference_for(function) or function
        args, kwargs = torch_private.by_position(snapshot.op, arguments)
        nodes.append(Node(function, tuple(args), kwargs, RESULT))
    outputs: list[Ref] = []
    for key in snapshot.outputs:
        value = (
            named(helpers.result_at, Ref(RESULT), key) if isinstance(key, int) else arguments[key]
        )
        refs = value if isinstance(value, list) else [value] if value else []
        if key in part.picked:
            refs = [named(Operator("[]"), Node(Method("flatten"), (refs[0],)), part.picked[key])]
        outputs += refs
    return Program(builder.inputs, tuple(nodes), tuple(outputs))
