"""Judges a snapshot. It hands a part of the call to the engine's `judge`, as a program."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from conformance.call import Call, call_of
from conformance.devices import Adapter, torch_private
from conformance.devices.torch_private import tensors_in
from conformance.dtypes import is_inexact
from conformance.engine.check_results import Deviated, Extent, NotChecked, Notes, Passed
from conformance.engine.executors import Observation, Output
from conformance.engine.judge import TOO_WIDE, judge
from conformance.errors import in_brief
from conformance.ops.accuracy import ROUNDED
from conformance.ops.open_choices import order_or_ties, ties
from conformance.ops.spec import AtenCall
from conformance.ops.table import accuracy_of
from conformance.oracles.expected import Expected, InvalidCall, Unjudgeable
from conformance.oracles.reference import ReferenceOracle
from conformance.program import helpers
from conformance.program.building import ProgramBuilder
from conformance.program.data import RESULT, Node, Program, Ref
from conformance.recorded.conventions import as_on_the_cpu, is_a_fused_op
from conformance.recorded.parts import Cutter, Part, splits_of
from conformance.recorded.screening import on_the_cpu
from conformance.recorded.snapshot import Snapshot, same_bits
from conformance.recorded.wrong import Located, Wrong, wrong_of
from conformance.results import PARTLY_JUDGED
from conformance.variations.variation import PLAIN

_LARGEST_PART = 2**22  # Elements of a result. Its bounds take about 150 bytes for each.
_SOME_ROWS = "of a huge product, only a sample of the rows is compared"
_SOME_RESULTS = "a result that is not unique, or that the backend keeps for itself, is not compared"


Verdict = Passed | Deviated | NotChecked | Wrong


def judge_snapshot(snapshot: Snapshot, adapter: Adapter) -> Verdict:
    if changed := _changed_input(snapshot):
        return Wrong("input changed", f"the call changed `{changed}`, which it may only read")
    verdicts: list[Verdict] = []
    try:
        for item, call in enumerate(as_on_the_cpu(snapshot)):
            for verdict in _verdicts(call, item, adapter):
                if isinstance(verdict, Wrong):
                    return verdict
                verdicts.append(verdict)
    except Unjudgeable as reason:
        return NotChecked.of(reason, Extent.CALL)
    except InvalidCall:
        return NotChecked("PyTorch's CPU does not take this call", Extent.CALL)
    if not verdicts:
        return NotChecked("it gives nothing that PyTorch settles", Extent.CALL)
    for kind in (NotChecked, Deviated):
        if found := next((each for each in verdicts if isinstance(each, kind)), None):
            return found
    if snapshot.spec.free_results or is_a_fused_op(snapshot.op):
        verdicts.append(Passed(notes=Notes(observed={PARTLY_JUDGED: _SOME_RESULTS})))
    return next((each for each in verdicts if each != Passed()), Passed())


def _changed_input(snapshot: Snapshot) -> str:
    for name, value in snapshot.before.items():
        pairs = zip(tensors_in(value), tensors_in(snapshot.after[name]), strict=True)
        if name not in snapshot.written and any(old is not new for old, new in pairs):
            return name
    return ""


def _verdicts(call: Snapshot, item: int, adapter: Adapter) -> Iterator[Verdict]:
    outputs = tensors_in(list(call.outputs.values()))
    if not outputs:
        return
    has_one_answer = _has_one_answer(call, outputs)
    if has_one_answer and _is_the_cpus(call):
        yield Passed()
    elif len(outputs) == 2 and _may_break_ties(call):
        yield _of_values_and_indices(call, adapter)
    else:
        for split in splits_of(call.op, call.before):
            try:
                part = Cutter(call, split).part(in_float64=not has_one_answer)
            except RuntimeError as error:
                raise InvalidCall(in_brief(error)) from None
            if tensors_in(list(part.snapshot.outputs.values())):
                yield _of_a_part(call, part, item, adapter, may_be_large=has_one_answer)


def _has_one_answer(call: Snapshot, outputs: list[torch.Tensor]) -> bool:
    """Whether it moves values, or rounds each one correctly."""
    floats = [each.dtype for each in outputs if is_inexact(each.dtype)]
    if call.spec.core:  # The CPU has bugs in these.
        return False
    if not floats:
        return True
    accuracy = accuracy_of(call.op, AtenCall(call.before, call.operands, outputs, floats[0]))
    return not accuracy.rounds or accuracy is ROUNDED


def _is_the_cpus(call: Snapshot) -> bool:
    try:
        theirs = on_the_cpu(call, in_float64=False)
    except Exception as error:
        raise InvalidCall(in_brief(error)) from None
    ours = call.outputs
    has_all = max((key for key in theirs if isinstance(key, int)), default=-1) < len(call.results)
    return (has_all or bool(call.written)) and all(
        len(ours[key]) == len(theirs.get(key, ())) and all(map(same_bits, ours[key], theirs[key]))
        for key in ours
    )


def _may_break_ties(call: Snapshot) -> bool:
    return call.spec.open_choice in (ties, order_or_ties) and not call.before.get("stable")


def _of_values_and_indices(call: Snapshot, adapter: Adapter) -> Verdict:
    """Of equal elements any may be chosen, so an index need only lead to its value."""
    first, second = call.outputs
    (values,), (indices,) = call.outputs.values()
    name = torch_private.name_of(call.op)
    merged = 3 if "pool3d" in name else 2 if "pool2d" in name else 1
    options = call.before.get("dim", -1), merged, name in ("sort", "topk")
    if isinstance(second, str) or not call.before["self"].ndim:
        return _of_a_part(call, Part(call), 0, adapter, may_be_large=True)
    alone = replace(call, results=[values, None])
    verdict = _of_a_part(alone, Part(alone), 0, adapter, may_be_large=True)
    if isinstance(verdict, Passed):
        try:
            helpers.assert_points_to(values, indices, call.before["self"], *options)
        except helpers.Mismatch as mismatch:
            arguments = Located(first), Located(second), Located("self"), *options
            return Wrong("value", str(mismatch), Node(helpers.assert_points_to, arguments))
    return verdict


def _of_a_part(
    whole: Snapshot, part: Part, item: int, adapter: Adapter, *, may_be_large: bool
) -> Verdict:
    """`item` is the position in its lists of a call that is on lists, and else 0."""
    outputs = [(key, each) for key, tensors in part.snapshot.outputs.items() for each in tensors]
    if max(tensor.numel() for _, tensor in outputs) > _LARGEST_PART and not may_be_large:
        raise Unjudgeable("its result is too large to bound, and the op cannot be cut into parts")
    call, names = _as_a_call(part.snapshot, adapter)
    after = dict(zip(names, tensors_in(list(part.snapshot.after.values())), strict=False))
    # The oracle lists what the call has written to once more, after its outputs.
    tensors = [*(tensor for _, tensor in outputs), *(after[n] for n in call.expected.written)]
    seen = Observation([Output(each.dtype, tuple(each.shape), each, each) for each in tensors])
    judgement = judge(call, PLAIN, seen, adapter.declarations)
    expected, difference = judgement.expected, judgement.difference
    assert isinstance(expected, Expected)
    if difference:
        at = difference.part or 0
        output = Located(outputs[at][0], item)
        return replace(
            wrong_of(difference, output, part, expected.parts[at]), output=output, call=whole
        )
    if reason := expected.why_unjudged or ("" if judgement.is_convincing else TOO_WIDE):
        return NotChecked(reason, Extent.CALL)
    needed = tuple(name for name, is_needed in judgement.declared.items() if is_needed)
    observed = {PARTLY_JUDGED: _SOME_ROWS} if part.is_sampled else {}
    notes = Notes(declared=dict.fromkeys(needed, True), observed=observed)
    if needed:
        return Deviated(names=needed, notes=notes)
    return Passed(notes=notes) if observed else Passed()


def _as_a_call(snapshot: Snapshot, adapter: Adapter) -> tuple[Call, list[str]]:
    """With the name that the call's program gives each tensor among the arguments."""
    name, builder = torch_private.name_of(snapshot.op), ProgramBuilder()
    oracle = ReferenceOracle(operand_bits=adapter.operand_bits())
    if (core := snapshot.spec.core) and not snapshot.written:
        given = {("input" if n == "self" else n): value for n, value in snapshot.before.items()}
        return call_of(core.function, (), given, name, oracle, builder), []
    arguments = {key: builder.argument(key, value) for key, value in snapshot.before.items()}
    args, kwargs = torch_private.by_position(snapshot.op, arguments)
    nodes = [Node(snapshot.op, tuple(args), kwargs, RESULT)]
    outputs: list[Ref] = []
    for key in snapshot.outputs:
        if isinstance(key, int):
            nodes.append(Node(helpers.result_at, (Ref(RESULT), key), name=f"{RESULT}_{key}"))
            outputs.append(Ref(nodes[-1].name))
        elif value := arguments[key]:
            outputs += value if isinstance(value, list) else [value]
    program = Program(builder.inputs, tuple(nodes), tuple(outputs))
    spec = replace(snapshot.spec, core=None)
    return Call(name, snapshot.op, spec, program, oracle), list(builder.inputs)
