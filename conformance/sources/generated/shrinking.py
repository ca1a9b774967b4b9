"""Makes smaller versions of a generated program, and of each step a program of its own."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from conformance.program.data import Node, Ref
from conformance.sources.generated.data import (
    Behaviour,
    Generated,
    Step,
    contiguous,
    lengths_in,
    with_length,
)
from conformance.sources.generated.soundness import traces_of


def _first_calls(program: Generated) -> Iterator[Generated]:
    """No earlier call is dropped: a device's cache may remember it, and a script's would not."""
    for count in range(1, len(program.calls)):
        yield replace(program, calls=program.calls[:count])


def _without_modes(program: Generated) -> Iterator[Generated]:
    for at, mode in enumerate(program.modes):
        if mode:
            yield replace(program, modes=(*program.modes[:at], "", *program.modes[at + 1 :]))


def _less_returned(program: Generated) -> Iterator[Generated]:
    returned = program.returned
    if program.leaves:
        yield replace(program, leaves=())
    if len(returned) > 3:  # Several programs side by side.
        half = len(returned) // 2
        yield from (replace(program, returned=part) for part in (returned[:half], returned[half:]))
    for name in returned:
        yield replace(program, returned=tuple(each for each in returned if each != name))
    for name in program.leaves if len(program.leaves) > 1 else ():
        yield replace(program, leaves=tuple(each for each in program.leaves if each != name))


def _fewer_steps(program: Generated) -> Iterator[Generated]:
    traces = traces_of(program)
    for step in reversed(program.steps):
        without = replace(program, steps=tuple(each for each in program.steps if each is not step))
        name, tensors = step.node.name, traces[0].tensors
        if not name:
            yield without
            continue
        operands = [each for each in step.operands if each in tensors]
        is_read = any(name in other.operands for other in program.steps)
        for operand in operands:  # Its operand takes its place.
            is_alike = tensors[operand].shape == tensors[name].shape
            if is_alike if is_read else operand in program.values:
                yield without.with_replaced({name: operand})
        if is_read:  # Or an input does, that holds what the step gave.
            given = zip(program.calls, traces, strict=True)
            with_it = tuple({**call, name: trace.as_defined[name]} for call, trace in given)
            is_leaf = tensors[name].requires_grad
            leaves = (*program.leaves, name) if is_leaf else program.leaves
            yield replace(without, calls=with_it, leaves=leaves)


def _plainer_inputs(program: Generated) -> Iterator[Generated]:
    tensors = [v for call in program.calls for v in call.values() if torch.is_tensor(v)]
    storages = {tensor.untyped_storage().data_ptr() for tensor in tensors}
    if len(storages) < len(tensors) or not all(tensor.is_contiguous() for tensor in tensors):
        yield replace(program, calls=tuple(map(contiguous, program.calls)))
        return
    for old in lengths_in(program.calls[0]):
        cut = tuple(with_length(arguments, old, 2) for arguments in program.calls)
        yield replace(program, calls=cut)


STAGES = _first_calls, _without_modes, _less_returned, _fewer_steps, _less_returned, _plainer_inputs


def step_alone(program: Generated, step: Step, *, writes_inputs: bool) -> Generated:
    """Puts the step on inputs that hold what its operands did in the last call."""
    before = replace(program, steps=program.steps[: program.steps.index(step)], leaves=())
    values = traces_of(before)[-1].values
    arguments = contiguous({name: values[name] for name in step.operands})
    with_gradients = traces_of(program)[-1].values
    leaves = [name for name in step.operands if getattr(with_gradients[name], "requires_grad", 0)]
    if not step.target:
        return Generated((arguments,), (step,), (step.node.name,), tuple(leaves))
    write = Generated((arguments,), (step,), (step.target,))
    if writes_inputs:
        return write
    clone = Step("clone", Node(torch.clone, (Ref(step.target),), name="copy"), Behaviour.MOVES)
    write = write.with_replaced({step.target: clone.node.name})
    return replace(write, steps=(clone, *write.steps))
