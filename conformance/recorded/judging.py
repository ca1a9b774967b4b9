"""Judges a snapshot. It hands a part of the call to the engine's `judge`, as a program."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from conformance.call import Call, call_of
from conformance.devices import Adapter, torch_private
from conformance.devices.torch_private import map_leaves, tensors_in
from conformance.dtypes import is_inexact
from conformance.engine.check_results import Deviated, Extent, NotChecked, Notes, Passed
from conformance.engine.executors import Observation, Output
from conformance.engine.judge import judge
from conformance.errors import in_brief
from conformance.ops.accuracy import ROUNDED
from conformance.ops.open_choices import UNINITIALISED, order_or_ties, ties, ties_in_windows
from conformance.ops.spec import AtenCall
from conformance.ops.table import accuracy_of
from conformance.oracles.expected import Expected, Gap, InvalidCall, Unjudgeable
from conformance.oracles.reference import NO_FLOAT64, ReferenceOracle
from conformance.program import helpers
from conformance.program.building import ProgramBuilder
from conformance.program.data import RESULT, Method, Node, Operator, Program, Ref
from conformance.recorded.conventions import as_on_the_cpu, has_only_a_rule, unchecked
from conformance.recorded.parts import Cutter, Part, some_elements_of, splits_of
from conformance.recorded.ruled import broken_rule, wrong_outline
from conformance.recorded.screening import on_the_cpu
from conformance.recorded.snapshot import Snapshot, same_bits
from conformance.recorded.wrong import Located, Wrong, wrong_of
from conformance.results import PARTLY_JUDGED
from conformance.variations.variation import PLAIN

_SOME_ROWS = "of a huge product, most rows are compared only by a random sum of their elements"
_BY_A_RULE = "a result that is random or not unique is judged by the rules that it must obey"

Verdict = Passed | Deviated | NotChecked | Wrong


def judge_snapshot(snapshot: Snapshot, adapter: Adapter) -> Verdict:
    if changed := _changed_input(snapshot):
        return Wrong("input changed", f"the call changed `{changed}`, which it may only read")
    try:
        return _of_the_outputs(snapshot, adapter)
    except Unjudgeable as reason:  # The CPU may lack a kernel that the device has.
        return unchecked(reason)
    except InvalidCall:
        return unchecked(Unjudgeable("PyTorch's CPU does not take this call"))


def _of_the_outputs(snapshot: Snapshot, adapter: Adapter) -> Verdict:
    spec = snapshot.spec
    if spec.is_uninitialised:
        return wrong_outline(snapshot) or NotChecked(UNINITIALISED.reason, gap=UNINITIALISED.gap)
    verdicts: list[Verdict] = []
    is_ruled = has_only_a_rule(snapshot.op, snapshot.before)
    if is_ruled or (spec.rule and spec.free_results):
        if wrong := wrong_outline(snapshot) or broken_rule(snapshot):
            return wrong
        verdicts.append(Passed(notes=Notes(observed={PARTLY_JUDGED: _BY_A_RULE})))
    for item, call in enumerate(() if is_ruled else as_on_the_cpu(snapshot)):
        for verdict in _verdicts(call, item, adapter):
            if isinstance(verdict, Wrong):
                return verdict
            verdicts.append(verdict)
    if not verdicts:
        return NotChecked("it gives nothing to compare", Extent.CALL, Gap.HARMLESS)
    if gaps := [each for each in verdicts if isinstance(each, NotChecked)]:
        return max(gaps, key=lambda each: each.gap.value)
    if deviated := next((each for each in verdicts if isinstance(each, Deviated)), None):
        return deviated
    passed = [each for each in verdicts if isinstance(each, Passed)]
    notes = next(filter(None, (each.notes for each in passed)), None)
    return Passed(notes=notes, free_elements=sum(each.free_elements for each in passed))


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
                part = some_elements_of(part, in_float64=not has_one_answer)
            except RuntimeError as error:
                raise InvalidCall(in_brief(error)) from None
            if tensors_in(list(part.snapshot.outputs.values())):
                yield _of_a_part(call, part, item, adapter)


def _has_one_answer(call: Snapshot, outputs: list[torch.Tensor]) -> bool:
    """Whether it moves values, or rounds each one correctly."""
    floats = [each.dtype for each in outputs if is_inexact(each.dtype)]
    if call.spec.core:  # The CPU has bugs in these.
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
    ours = call.outputs
    has_all = max((key for key in theirs if isinstance(key, int)), default=-1) < len(call.results)
    return (has_all or bool(call.written)) and all(
        len(ours[key]) == len(theirs.get(key, ())) and all(map(same_bits, ours[key], theirs[key]))
        for key in ours
    )


def _may_break_ties(call: Snapshot) -> bool:
    return call.spec.open_choice in (ties, ties_in_windows, order_or_ties) and not call.before.get(
        "stable"
    )


def _of_values_and_indices(call: Snapshot, adapter: Adapter) -> Verdict:
    """Of equal elements any may be chosen, so an index need only lead to its value."""
    first, second = call.outputs
    (values,), (indices,) = call.outputs.values()
    name = torch_private.name_of(call.op)
    merged = 3 if "pool3d" in name else 2 if "pool2d" in name else 1
    options = call.before.get("dim", -1), merged, name in ("sort", "topk")
    if isinstance(second, str) or not call.before["self"].ndim:
        return _of_a_part(call, Part(call), 0, adapter)
    alone = replace(call, results=[values, None])
    verdict = _of_a_part(alone, Part(alone), 0, adapter)
    if not isinstance(verdict, Passed):
        return verdict
    located = {n: Located(n) if torch.is_tensor(v) else v for n, v in call.before.items()}
    assertion = Node(
        helpers.assert_points_to, (Located(first), Located(second), Located("self"), *options)
    )
    try:
        helpers.assert_points_to(values, indices, call.before["self"], *options)
        if merged > 1 and indices.numel():
            assertion = Node(helpers.assert_in_windows, (Located(second), name, located))
            helpers.assert_in_windows(indices, name, dict(call.before))
    except helpers.Mismatch as mismatch:
        return Wrong("value", str(mismatch), assertion)
    return verdict


def _of_a_part(whole: Snapshot, part: Part, item: int, adapter: Adapter) -> Verdict:
    """`item` is the position in its lists of a call that is on lists, and else 0."""
    outputs = [(key, each) for key, tensors in part.outputs.items() for each in tensors]
    call, names = _as_a_call(part, adapter)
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
    if reason := judgement.unjudged:
        # An ill-conditioned call is an accident of the data, and says nothing about the op.
        return (
            unchecked(reason) if str(reason) == NO_FLOAT64 else NotChecked.of(reason, Extent.CALL)
        )
    needed = tuple(name for name, is_needed in judgement.declared.items() if is_needed)
    observed = {PARTLY_JUDGED: _SOME_ROWS} if part.is_sampled else {}
    notes = Notes(declared=dict.fromkeys(needed, True), observed=observed)
    if needed:
        return Deviated(names=needed, notes=notes)
    return Passed(notes=notes if observed else None, free_elements=judgement.free_elements)


def _as_a_call(part: Part, adapter: Adapter) -> tuple[Call, list[str]]:
    """Also gives the name that the call's program has for each tensor among the arguments."""
    snapshot = part.snapshot
    name, builder = torch_private.name_of(snapshot.op), ProgramBuilder()
    oracle = ReferenceOracle(operand_bits=adapter.operand_bits())
    if (core := snapshot.spec.core) and not (snapshot.written or part.picked):
        given = {("input" if n == "self" else n): value for n, value in snapshot.before.items()}
        return call_of(core.function, (), given, name, oracle, builder), []
    arguments = {key: builder.argument(key, value) for key, value in snapshot.before.items()}
    nodes: list[Node] = []

    def named(function: Any, *args: Any) -> Ref:
        nodes.append(Node(function, args, name=f"{RESULT}_{len(nodes)}"))
        return Ref(nodes[-1].name)

    if part.picked:  # The oracle would bound every element of an input that is written to.
        for each in snapshot.written:
            arguments[each] = map_leaves(partial(named, Method("clone")), arguments[each], Ref)
    args, kwargs = torch_private.by_position(snapshot.op, arguments)
    nodes.append(Node(snapshot.op, tuple(args), kwargs, RESULT))
    outputs: list[Ref] = []
    for key in snapshot.outputs:
        value = (
            named(helpers.result_at, Ref(RESULT), key) if isinstance(key, int) else arguments[key]
        )
        refs = value if isinstance(value, list) else [value] if value else []
        if key in part.picked:
            refs = [named(Operator("[]"), Node(Method("flatten"), (refs[0],)), part.picked[key])]
        outputs += refs
    program = Program(builder.inputs, tuple(nodes), tuple(outputs))
    spec = replace(snapshot.spec, core=None)
    return Call(name, snapshot.op, spec, program, oracle), list(builder.inputs)
