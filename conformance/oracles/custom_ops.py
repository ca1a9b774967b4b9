"""Makes a custom op's call on the CPU: with its registered reference, or else its own CPU kernel.

Either is a vendor's code, and runs inside the script that is audited. So it is watched, and is
stopped before it could change what the script does.
"""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch

from conformance.devices import torch_private
from conformance.devices.torch_private import Op, map_leaves, storage_id, tensors_in
from conformance.errors import Gap, Unjudgeable
from conformance.ops.table import is_random, spec_for, writable_names
from conformance.oracles.references import missing_reference, parameter_names, reference_for
from conformance.program import helpers

Arguments = Mapping[str, Any]

# PyTorch registers these itself, so their CPU kernels are the standard, as those of ATen are.
_PYTORCHS = {"fsdp", "inductor", "mkl", "mkldnn", "onednn", "prims", "quantized_decomposed"}
_RUNNING: ContextVar[tuple[Op, ...]] = ContextVar("running", default=())


def is_custom(op: Op) -> bool:
    return op.namespace not in ("aten", "prim", "profiler")


@cache
def needs_other_ranks(op: Op) -> bool:
    is_an_exchange = torch_private.full_name_of(op) == "_dtensor::shard_dim_alltoall"
    return "c10d" in op.namespace or op.namespace == "symm_mem" or is_an_exchange


def why_no_reference(op: Op, device_type: str = "") -> Unjudgeable | None:
    """Gives the reason, if nothing but the device's own kernel could say what the op gives."""
    if reference_for(op):
        return None
    if not torch_private.cpu_kernel_key(op):
        return _lacks_a_reference(op, "it has no CPU kernel")
    if device_type == "cpu" and op.namespace not in _PYTORCHS:
        return _lacks_a_reference(op, "its CPU kernel is the one under test")
    return None


def _lacks_a_reference(op: Op, why: str) -> Unjudgeable:
    name = torch_private.qualified_name(op).removesuffix(".default")
    return missing_reference(name, parameter_names(op), why)


def _unusable(op: Op, what_it_does: str) -> Unjudgeable:
    if reference_for(op):
        return Unjudgeable(f"its reference {what_it_does}", Gap.INCONCLUSIVE)
    return _lacks_a_reference(op, f"its kernel, on the CPU, {what_it_does}")


def with_defaults(op: Op, arguments: Arguments) -> dict[str, Any]:
    """A dispatch mode is not told of the defaults that a call uses, and a reference needs them."""
    defaults = torch_private.default_arguments(op)
    names = torch_private.required_names(op)
    return {name: arguments.get(name, defaults.get(name)) for name in names}


def call_through(op: Op, arguments: Arguments, handler: Callable[..., Any]) -> Any:
    """Makes the call on the CPU, and hands each op that it is made of to the handler."""
    if op in _RUNNING.get():
        raise _unusable(op, "calls the op itself")
    function = reference_for(op) or partial(torch_private.run_own_cpu_kernel, op)
    args, kwargs = torch_private.by_position(op, with_defaults(op, arguments))
    token = _RUNNING.set((*_RUNNING.get(), op))
    try:
        with torch_private.usual_dispatch(), torch_private.only_intercepting(handler):
            return function(*args, **kwargs)
    finally:
        _RUNNING.reset(token)


def call_on_the_cpu(op: Op, arguments: Arguments) -> Any:
    return call_through(op, arguments, _Watcher(op, arguments, filler=0))


def is_a_black_box(op: Op, arguments: Arguments) -> bool:
    """Tells whether it computes where no tape can follow, as numpy and most C++ kernels do.

    It does if the ATen calls that it makes, made again on their own, give anything else.
    """
    given = _with_own_copies(op, arguments)
    watcher = _Watcher(op, given, filler=0)
    outputs = _outputs(op, given, call_through(op, given, watcher))
    repeated = watcher.repeat(_with_own_copies(op, arguments), outputs)
    if repeated is not None and are_the_same(outputs, repeated):
        return False
    given = _with_own_copies(op, arguments)
    again = _outputs(op, given, call_through(op, given, _Watcher(op, given, filler=1)))
    if not are_the_same(outputs, again):
        raise _unusable(op, "gives another result each time, or leaves part of one unwritten")
    return True


def confirm_usable(op: Op, arguments: Arguments) -> None:
    """Raises `Unjudgeable` unless the CPU can say what this call should give."""
    try:
        is_opaque = is_a_black_box(op, arguments)
    except Unjudgeable:
        raise
    except Exception as error:  # Its words may quote the script's data.
        raise _unusable(op, f"raised {type(error).__name__}") from None
    is_shared = not reference_for(op) and torch_private.cpu_kernel_key(op) != "CPU"
    if is_opaque and is_shared and op.namespace not in _PYTORCHS:
        # Such a kernel may launch the very code that the device ran, as Triton's interpreter does.
        raise _lacks_a_reference(op, "its kernel for all devices is not made of PyTorch's ops")


def _with_own_copies(op: Op, arguments: Arguments) -> dict[str, Any]:
    written = writable_names(op)
    with torch_private.usual_dispatch():
        return {n: map_leaves(torch.clone, v) if n in written else v for n, v in arguments.items()}


def _outputs(op: Op, arguments: Arguments, returned: Any) -> list[torch.Tensor]:
    written = [value for name, value in arguments.items() if name in writable_names(op)]
    return helpers.results_in(returned, written)


def are_the_same(first: list[torch.Tensor], second: list[torch.Tensor]) -> bool:
    return len(first) == len(second) and all(map(_same_bits, first, second))


def _same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    bits = (helpers.as_integers(each.resolve_conj().resolve_neg()) for each in (first, second))
    return first.dtype == second.dtype and torch.equal(*bits)


class _Watcher:
    """Handles the calls that a reference or a kernel makes, and notes them."""

    def __init__(self, op: Op, arguments: Arguments, filler: int) -> None:
        """`filler` goes into new memory, so that a result that is left unwritten shows."""
        self._op, self._filler = op, filler
        self._operands = tensors_in(list(arguments.values()))
        self._storages = set(map(storage_id, self._operands))
        self._calls: list[tuple[Op, dict[str, Any], list[torch.Tensor]]] = []

    def __call__(self, op: Op, /, *args: Any, **kwargs: Any) -> Any:
        arguments = torch_private.by_name(op, args, kwargs)
        if problem := self._problem_with(op, arguments):
            raise _unusable(self._op, problem)
        if is_custom(op):
            return call_through(op, arguments, self)
        result = _call_and_fill(op, arguments, self._filler)
        self._storages.update(map(storage_id, tensors_in(result)))
        self._calls.append((op, arguments, tensors_in(result)))
        return result

    def _problem_with(self, op: Op, arguments: Arguments) -> str:
        devices = [each.device for each in tensors_in(list(arguments.values()))]
        devices += [each for each in arguments.values() if isinstance(each, torch.device)]
        written = tensors_in([arguments.get(name) for name in writable_names(op)])
        if needs_other_ranks(op):
            return "depends on the other ranks"
        if any(device.type not in ("cpu", "meta") for device in devices):
            return "uses tensors on the device"
        if is_random(op, arguments):
            return "draws random numbers"
        if not self._storages.issuperset(map(storage_id, written)):
            return "writes to a tensor that is no argument"
        return ""

    def repeat(
        self, arguments: Arguments, outputs: list[torch.Tensor]
    ) -> list[torch.Tensor] | None:
        """Makes the noted calls on other copies. It gives None if data came from elsewhere."""
        twins = dict(
            zip(map(id, self._operands), tensors_in(list(arguments.values())), strict=True)
        )
        # A lone number is usually a constant, unless the call's job is to work one out.
        takes_numbers = all(each.numel() != 1 for each in outputs)
        with torch_private.usual_dispatch():
            for op, given, results in self._calls:
                for operand in tensors_in(list(given.values())):
                    if id(operand) not in twins:
                        if operand.ndim or not takes_numbers:
                            return None
                        twins[id(operand)] = operand.clone()
                again = {n: map_leaves(lambda each: twins[id(each)], v) for n, v in given.items()}
                repeated = tensors_in(_call_and_fill(op, again, self._filler + 1))
                twins.update(zip(map(id, results), repeated, strict=True))
        return [twins[id(each)] for each in outputs if id(each) in twins]


def _call_and_fill(op: Op, arguments: Arguments, filler: int) -> Any:
    result = torch_private.call_by_name(op, arguments)
    if spec_for(op).is_uninitialised:
        result.untyped_storage().fill_(filler)
    return result


def call_with_references(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls the function, with its reference in place of each custom op that has one.

    That happens above autograd, so a gradient is the reference's, and not the op's own formula.
    """
    with torch_private.only_overriding(partial(_call_or_refer, [])):
        return function(*args, **kwargs)


def reaches_a_reference(run: Callable[[], object]) -> bool:
    """Tells whether the function calls a custom op that has a reference."""
    reached: list[object] = []
    try:
        with (
            torch.random.fork_rng([]),
            torch_private.only_overriding(partial(_call_or_refer, reached)),
        ):
            run()
    except Exception:  # The oracle will meet the same error, and report it.
        pass
    return bool(reached)


def _call_or_refer(reached: list[object], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    overloads = torch_private.overloads_of(function)
    if not any(map(reference_for, overloads)):
        return function(*args, **kwargs)
    op = overloads[0] if len(overloads) == 1 else torch_private.overload_for(function, args, kwargs)
    if (reference := reference_for(op)) is None:
        return function(*args, **kwargs)
    reached.append(op)
    arguments = with_defaults(op, torch_private.by_name(op, args, kwargs))
    positional, keywords = torch_private.by_position(op, arguments)
    with torch_private.only_overriding(partial(_call_or_refer, reached)):
        return reference(*positional, **keywords)
