"""Records a call on the CPU as a tape of the ATen ops that it is made of, and replays that."""

import re
from collections.abc import Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from conformance.devices import torch_private
from conformance.devices.precision import without_onednn
from conformance.devices.torch_private import Op, call_by_name, map_leaves, storage_id, tensors_in
from conformance.errors import InvalidCall, Unjudgeable
from conformance.ops import terms
from conformance.ops.open_choices import RANDOM
from conformance.ops.spec import (
    ALGORITHM,
    ATOMIC,
    FORMULA,
    SELECTS,
    Accuracy,
    AtenCall,
    Opening,
    OpSpec,
)
from conformance.ops.table import accuracy_of, spec_of, writable_names
from conformance.oracles import custom_ops
from conformance.oracles.expected import Arithmetic
from conformance.program.data import (
    Place,
    Program,
    Scope,
    TensorSpec,
    arguments_in,
    bind,
    evaluate,
    make_inputs,
    run_nodes,
)
from conformance.program.helpers import is_out_of_memory, leaves_of, results_in
from conformance.torchapi.dtypes import format_of, is_inexact, numbers, part_of

Tensors = Mapping[str, torch.Tensor]

_SUMS_OF_TWO = ("add", "sub", "rsub", "_foreach_add", "_foreach_sub")
EXACT_INTEGERS = 256  # bfloat16, the narrowest float that ops take, holds each integer up to this.
# Some kernels refuse float64 with these words, such as those of gradient scaling and quantization.
_WANTS_FLOAT32 = re.compile(r"\b(float|double)", re.IGNORECASE)
# A custom op that computes outside PyTorch may do anything that one of PyTorch's own does.
_BLACK_BOX = OpSpec(ALGORITHM, precision_switch="matmul", works_in_narrowest=True)


class Slot(int):
    """Stands for a tensor among a step's arguments."""


@dataclass(frozen=True, eq=False)
class Step:
    """Holds one ATen call of a tape."""

    op: Op
    name: str
    spec: OpSpec
    arguments: dict[str, Any]  # By name, with a `Slot` for each tensor.
    operands: list[Slot]
    results: list[Slot]
    is_returned: list[bool]  # For each item of a tuple that it returns: False where that is None.
    accuracy: Accuracy
    dtype: torch.dtype  # The narrowest float among its results, or else its operands.
    opening: Opening | None  # What PyTorch left open in it, if anything.
    call: AtenCall
    earlier_writes: int  # To its operands.
    terms_of_each: list[int]  # How many numbers go into one element, for each result.
    memo: dict[str, Any] = field(default_factory=dict)

    @property
    def terms(self) -> int:
        return max(self.terms_of_each, default=1)

    @property
    def changed(self) -> list[Slot]:
        """Lists its results, and any operand that it writes to without returning it."""
        names = writable_names(self.op)
        written = leaves_of([value for name, value in self.arguments.items() if name in names])
        return [*self.results, *(each for each in written if isinstance(each, Slot))]

    @property
    def reads_values(self) -> bool:
        """Tells whether it makes a shape or a Python number of its operands' values."""
        if self.name == "index":  # Only a mask does that.
            return any(each.dtype in (torch.bool, torch.uint8) for each in self.call.operands[1:])
        tags = torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output
        return any(tag in self.op.tags for tag in tags)

    @property
    def operands_are_intact(self) -> bool:
        """Tells whether they still hold what the call was given."""
        return _writes_to(self.call.operands) == self.earlier_writes


def _writes_to(tensors: list[torch.Tensor]) -> int:
    return sum(map(torch_private.writes_to, tensors))


class _PendingCall(NamedTuple):
    """Holds what is noted of an ATen call before it runs, since it may change its operands."""

    given: dict[str, Any]
    arguments: dict[str, Any]  # The same, with slots.
    operands: list[torch.Tensor]
    slots: list[Slot]
    earlier_writes: int


class _HarnessError(Exception):
    """The harness failed inside a call on the CPU, where other errors mean an invalid call."""


@dataclass
class Tape:
    """Holds the ATen calls that the CPU made for a program, and every tensor that they touched."""

    inputs: Tensors  # As the call left them.
    arithmetic: Arithmetic
    input_slots: dict[str, Slot] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    results: list[Slot] = field(default_factory=list)
    result_names: tuple[str, ...] = ()  # If it returned a dict of tensors.
    python_floats: set[Slot] = field(default_factory=set)  # The results that were no tensors.
    uncompared: list[str] = field(default_factory=list)  # In words, what else the call gave.
    returns_an_empty_list: bool = False  # As `unbind` may, and that is a result too.
    has_custom_ops: bool = False  # Those that it followed into have no step of their own.
    tensors: list[torch.Tensor] = field(default_factory=list)  # By slot. Held, so no id recurs.
    _slots: dict[Hashable, Slot] = field(default_factory=dict)

    @cached_property
    def rounding_steps(self) -> list[Step]:
        return [step for step in self.steps if step.accuracy.rounds]

    @cached_property
    def feeds_infinity_to_a_formula(self) -> bool:
        formulas = (s for s in self.steps if s.accuracy is FORMULA or s.spec.cancels_infinity)
        return any(_holds_infinity(each) for step in formulas for each in step.call.operands)

    @cached_property
    def overflowing_steps(self) -> list[Step]:
        """Lists the steps before the last that may have overflowed where float64 would not."""
        return [
            step
            for step in self.rounding_steps[:-1]
            if step.dtype != torch.float64 and any(map(_holds_infinity, step.call.results))
        ]

    def has_a_number_beyond(self, limit: float) -> bool:
        """Tells whether an operand is that large, or is so small that its reciprocal is."""
        for operand in (each for step in self.rounding_steps for each in step.call.operands):
            if is_inexact(operand.dtype) and not operand.is_meta:
                sizes = np.abs(numbers(results_in(operand)[0]))
                if ((sizes > limit) | ((sizes > 0) & (sizes < 1 / limit))).any():
                    return True
        return False

    @cached_property
    def draws(self) -> bool:
        return any(step.opening is RANDOM for step in self.steps)

    @cached_property
    def unwritten(self) -> set[Slot]:
        """Finds the tensors that were allocated, and that no step was then given to write to."""
        found: set[Slot] = set()
        for step in self.steps:
            is_alias = step.name == "detach" and step.operands[0] in found
            found.difference_update(step.operands)
            if (is_alias or step.spec.is_uninitialised) and self.tensors[step.results[0]].numel():
                found.add(step.results[0])
        return found

    @property
    def captures_tensors(self) -> bool:
        """Tells whether an op got a tensor that is no argument, no scalar and no op's result."""
        known = {*self.input_slots.values(), *(s for step in self.steps for s in step.results)}
        steps = (step for step in self.steps if step.name != "lift_fresh")
        return any(s not in known and self.tensors[s].ndim for step in steps for s in step.operands)

    def slot(self, tensor: torch.Tensor, *, is_result: bool = False) -> Slot:
        """Autograd hands back what it saved as another object, which is known by its memory."""
        if id(tensor) in self._slots:
            return self._slots[id(tensor)]
        if tensor.layout != torch.strided or tensor.is_quantized:
            raise Unjudgeable("only dense tensors are judged")
        place = storage_id(tensor), tensor.storage_offset()
        memory = *place, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj()
        slot = None if is_result else self._slots.get(memory)
        if slot is None:
            slot = self._slots[id(tensor)] = self._slots[memory] = Slot(len(self.tensors))
            self.tensors.append(tensor)
        return slot

    def add_step(self, op: Op, *args: Any, **kwargs: Any) -> Any:
        if op.namespace == "profiler":  # An optimizer marks its step with these.
            return op(*args, **kwargs)
        name = torch_private.full_name_of(op)
        is_widening = name == "_to_copy" and kwargs.get("dtype") == torch.float64 != args[0].dtype
        if is_widening and self.arithmetic.casts_to_float32:
            kwargs["dtype"] = torch.float32
        given = torch_private.by_name(op, args, kwargs)
        is_custom = _is_custom(op, tensors_in(args))
        if is_custom and (reason := custom_ops.why_no_reference(op)):
            raise reason
        self.has_custom_ops |= is_custom
        if is_custom and not custom_ops.is_a_black_box(op, given):
            return custom_ops.call_through(op, given, self.add_step)
        operands = tensors_in(list(given.values()))
        if name == "lift_fresh":  # A constant, which a later step may write to.
            given = {"self": args[0].clone()}
        arguments = {key: map_leaves(self.slot, value) for key, value in given.items()}
        slots = list(map(self.slot, operands))
        before = _PendingCall(given, arguments, operands, slots, _writes_to(operands))
        may_draw = torch.Tag.nondeterministic_seeded in op.tags
        state = torch.get_rng_state() if may_draw else None
        result = custom_ops.call_on_the_cpu(op, given) if is_custom else op(*args, **kwargs)
        if result is None:
            # Under a dispatch mode, a write to a list is not counted, and autograd then misses it.
            torch.autograd.graph.increment_version(torch_private.results_of(op, given, None))
        has_drawn = state is not None and not torch.equal(state, torch.get_rng_state())
        try:
            step = self._step(op, before, result, has_drawn=has_drawn)
        except Unjudgeable:
            raise
        except Exception as error:
            raise _HarnessError(f"the harness could not describe a call of {op}") from error
        self.steps.append(step)
        return result

    def _step(self, op: Op, before: _PendingCall, result: Any, *, has_drawn: bool) -> Step:
        given, arguments, operands, slots, earlier_writes = before
        name, results = torch_private.full_name_of(op), _results_of(op, given, result)
        floats = [tensor.dtype for tensor in results if is_inexact(tensor.dtype)]
        spec = _BLACK_BOX if _is_custom(op, operands) else spec_of(name)
        inexact_operands = [tensor.dtype for tensor in operands if is_inexact(tensor.dtype)]
        working = floats + inexact_operands if spec.works_in_narrowest else floats
        dtype = min(working or inexact_operands, key=_precision, default=torch.float64)
        if spec.works_in_float32 and dtype == torch.float64:
            dtype = torch.float32
        call = AtenCall(op, given, operands, results, dtype)
        has_values = not any(each.is_meta for each in results)
        accuracy = accuracy_of(op, call) if floats and has_values else SELECTS
        if spec is _BLACK_BOX and working:  # Even its integers may follow from a rounding.
            accuracy = ALGORITHM
        if spec.is_scan and floats and dtype.itemsize == 2 and self.arithmetic.rounds_partial_sums:
            accuracy = ATOMIC
        is_a_product = spec.terms is terms.inner_size and dtype == torch.float16
        if is_a_product and floats and self.arithmetic.adds_products_in_float16:
            accuracy = ATOMIC
        if floats and name in _SUMS_OF_TWO and self.arithmetic.is_rewritten:
            accuracy = FORMULA  # In another grouping, it errs by a share of its operands.
        # After a step that rounds, a device's terms need not be the CPU's.
        may_be_exact = floats and spec.only_adds and not any(s.accuracy.rounds for s in self.steps)
        if may_be_exact and is_an_exact_sum(op, call):
            accuracy = SELECTS
        counts = (spec.terms or terms.guessed)(call) if accuracy.adds_up else 1
        opening = RANDOM if has_drawn else spec.open_choice(call) if spec.open_choice else None
        return Step(
            op=op,
            name=name,
            spec=spec,
            arguments=arguments,
            operands=slots,
            results=[self.slot(tensor, is_result=True) for tensor in results],
            is_returned=[each is not None for each in result] if type(result) is tuple else [],
            accuracy=accuracy,
            dtype=part_of(dtype),
            opening=opening,
            call=call,
            earlier_writes=earlier_writes,
            terms_of_each=counts if isinstance(counts, list) else [counts] * len(results),
        )


def _results_of(op: Op, arguments: Mapping[str, Any], returned: Any) -> list[torch.Tensor]:
    """A custom op may both return tensors and write to others."""
    results = torch_private.results_of(op, arguments, returned)
    if custom_ops.is_custom(op):
        results += torch_private.results_of(op, arguments, None)
        return list({id(each): each for each in results}.values())
    return results


def _is_custom(op: Op, operands: list[torch.Tensor]) -> bool:
    """PyTorch works out some shapes with its own `prims` ops, on tensors that have no values."""
    return custom_ops.is_custom(op) and not any(each.is_meta for each in operands)


def _holds_infinity(tensor: torch.Tensor) -> bool:
    has_values = not (tensor.is_meta or torch_private.is_symbolic_zero(tensor))
    return has_values and bool(tensor.isinf().any())


def _precision(dtype: torch.dtype) -> int:
    return format_of(dtype).precision


def safe_cpu_kernels(program: Program) -> AbstractContextManager[object]:
    """Switches oneDNN off where it would not do, which leaves PyTorch's own kernels.

    Its float16 convolution can crash the process (docs/findings.md). Its LSTM has no float64.
    """
    dtypes = [spec.values.dtype for spec in program.inputs.values()]
    named = chain(dtypes, arguments_in(program.nodes))
    if any(each is torch.float16 or each is torch.nn.LSTM for each in named):
        return without_onednn()
    return nullcontext()


def run_on_the_cpu(program: Program, scope: Scope) -> None:
    """Adds each node's result to the scope, and records nothing. Raises `InvalidCall`."""
    try:
        with safe_cpu_kernels(program):
            run_nodes(program.nodes, scope)
    except Exception as error:
        raise InvalidCall(f"the CPU raised {error!r}") from None


def record(program: Program, arithmetic: Arithmetic) -> Tape:
    """Runs a program on the CPU, on copies of its inputs."""
    copies = make_inputs(program.inputs, lambda storage: dense_copy(storage, storage.dtype))
    tape = Tape(copies, arithmetic)
    tape.input_slots = {name: tape.slot(copy, is_result=True) for name, copy in copies.items()}
    scope: Scope = {**copies, **dict.fromkeys(Place, "cpu")}
    given = []
    try:
        with safe_cpu_kernels(program), torch_private.only_intercepting(tape.add_step):
            for node in program.nodes:
                function, args, kwargs = bind(node, scope)
                scope[node.name] = function(*args, **kwargs)
                given.append((function, args, kwargs))
            returned = evaluate(program.outputs, scope)
            results = results_in(*returned)
    except (Unjudgeable, _HarnessError):
        raise
    except Exception as error:
        if "not implemented for '" in str(error):
            raise Unjudgeable("the CPU has no kernel for this dtype") from None
        if is_out_of_memory(error):
            raise Unjudgeable("the host ran out of memory for the reference") from None
        raise InvalidCall(f"the CPU raised {error!r}") from error
    leaves = leaves_of(returned)
    if any(isinstance(leaf, np.ndarray) for leaf in leaves):
        raise InvalidCall("it returned a numpy array, and must return tensors")
    compared = []
    for leaf in leaves:
        if isinstance(leaf, torch.Tensor | int | float | complex):
            compared.append(leaf)
        elif leaf is not None:
            tape.uncompared.append(f"a result of type {type(leaf).__name__} cannot be compared")
    if len(given) == 1 and _holds_new_tensors(given, copies):  # Later nodes get earlier results.
        tape.uncompared.append("a tensor that the call stores in an argument is not compared")
    tape.returns_an_empty_list = not leaves and isinstance(returned[0], list | tuple)
    if isinstance(returned[0], dict) and all(map(torch.is_tensor, returned[0].values())):
        tape.result_names = tuple(map(str, sorted(returned[0], key=repr)))  # As `leaves_of` does.
    tape.results = [tape.slot(tensor) for tensor in results]
    for slot, leaf in zip(tape.results, compared, strict=True):
        if isinstance(leaf, float | complex):
            tape.python_floats.add(slot)
    return tape


def _holds_new_tensors(arguments: object, inputs: Tensors) -> bool:
    """Tells whether a module or a container argument now holds a tensor that is no input."""
    storages = set(map(storage_id, inputs.values()))
    return any(
        isinstance(leaf, torch.Tensor) and storage_id(leaf) not in storages
        for leaf in leaves_of(arguments)
    )


def dense_copy(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=dtype).copy_(tensor.detach())


def is_an_exact_sum(op: Op, call: AtenCall) -> bool:
    """Tells whether the terms of an op that only adds are whole, and every sum of them fits."""
    if torch_private.written_names(op):  # Its operands are gone.
        return False
    floats = [operand for operand in call.operands if is_inexact(operand.dtype)]
    if not (floats and all(map(_holds_small_whole_numbers, floats))):
        return False
    if any(call.arguments.get(scale, 1) != 1 for scale in ("alpha", "beta")):
        return False
    sizes = {
        name: value.double().abs() if any(value is each for each in floats) else value
        for name, value in call.arguments.items()
        if name != "dtype"
    }
    return bool((call_by_name(op, sizes) <= 2 ** format_of(call.dtype).precision).all())


def _holds_small_whole_numbers(tensor: torch.Tensor) -> bool:
    """Tells whether a device keeps its values even if it cuts its operands to bfloat16."""
    if tensor.is_complex():
        return False
    return torch.equal(tensor, tensor.round().clamp(-EXACT_INTEGERS, EXACT_INTEGERS))


class Source(NamedTuple):
    """Names a step whose rounding errors reach a tensor, and counts the terms of their result."""

    step: Step
    terms: int


class Dependencies:
    """Traces errors through storages, not tensors, since a write to one view shows in all."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self.every_source = [Source(step, step.terms) for step in tape.rounding_steps]

    def sources_of(self, slot: Slot) -> list[Source]:
        steps = self._tape.steps
        is_simple = len(steps) == 1 and len(steps[0].results) == 1
        # Batch norm writes to its statistics without saying so, so an input gets them all.
        if is_simple or slot in self._tape.input_slots.values():
            return self.every_source
        return list(self._sources_by_storage.get(self._storage(slot), ()))

    @cached_property
    def last_steps(self) -> set[Step]:
        """Finds the steps whose results no later step reads, unless to make a view."""
        last, read = set(), set[int]()
        for step in reversed(self._tape.steps):
            if read.isdisjoint(map(self._storage, step.results)):
                last.add(step)
            if not step.op.is_view:
                read.update(map(self._storage, step.operands))
        return last

    @cached_property
    def _sources_by_storage(self) -> dict[int, set[Source]]:
        found: dict[int, set[Source]] = {}
        in_python: set[Source] = set()  # Behind the numbers that `item` gave, which go anywhere.
        for step in self._tape.steps:
            inherited = in_python.union(*(found.get(self._storage(s), ()) for s in step.operands))
            if not step.results:  # It gave a number, or it wrote to its operands.
                in_python = inherited | ({Source(step, 1)} if step.accuracy.rounds else set())
            for slot, count in zip(step.results, step.terms_of_each, strict=True):
                own = {Source(step, count)} if step.accuracy.rounds else set()
                found.setdefault(self._storage(slot), set()).update(inherited, own)
        return found

    def _storage(self, slot: Slot) -> int:
        return storage_id(self._tape.tensors[slot])


def _wide(dtype: torch.dtype, real: torch.dtype) -> torch.dtype:
    return real.to_complex() if dtype.is_complex else real if is_inexact(dtype) else dtype


def widened(tensor: torch.Tensor, real: torch.dtype = torch.float64) -> torch.Tensor:
    """Makes a copy whose floats, and the parts of whose complex numbers, have the dtype `real`."""
    return dense_copy(tensor, _wide(tensor.dtype, real))


class NoReplay(Exception):
    """The tape does not run with these operands, or gives other shapes."""


class Edit:
    """Changes some steps of a replay."""

    def touches(self, step: Step) -> bool:
        raise NotImplementedError

    def operand(self, step: Step, name: str, value: Any) -> Any:
        """Gives what the step gets in place of this argument."""
        return value

    def results(self, step: Step, results: list[torch.Tensor], given: dict[str, Any]) -> None:
        """Changes the step's results in place."""


class Both(Edit):
    """Applies one edit, and then another if there is one."""

    def __init__(self, first: Edit, second: Edit | None) -> None:
        self._edits = [first, second] if second else [first]

    def touches(self, step: Step) -> bool:
        return any(edit.touches(step) for edit in self._edits)

    def operand(self, step: Step, name: str, value: Any) -> Any:
        for edit in self._edits:
            value = edit.operand(step, name, value) if edit.touches(step) else value
        return value

    def results(self, step: Step, results: list[torch.Tensor], given: dict[str, Any]) -> None:
        for edit in self._edits:
            if edit.touches(step):
                edit.results(step, results, given)


def replay(
    tape: Tape,
    inputs: Mapping[str, TensorSpec],
    edit: Edit | None,
    real: torch.dtype,
) -> dict[int, torch.Tensor]:
    """Runs the tape again with floats of the dtype `real`, and gives each tensor by its slot."""
    held = _Counterparts(tape, real)
    tensors = make_inputs(inputs, lambda storage: widened(storage, real))
    held.update((slot, tensors[name]) for name, slot in tape.input_slots.items())

    def counterpart(value: Any) -> Any:
        return held[value] if isinstance(value, Slot) else _wide(value, real)

    for step in tape.steps:
        given = {
            name: map_leaves(counterpart, value, (Slot, torch.dtype))
            for name, value in step.arguments.items()
        }
        if not step.accuracy.rounds:  # It compares or stores a number in its own dtype.
            given = {name: rounded_to(value, step.dtype) for name, value in given.items()}
        if edit and edit.touches(step):
            given = {name: edit.operand(step, name, value) for name, value in given.items()}
        results = _match_recorded_results(_run(step, given, real), step, given, held)
        if len(results) != len(step.results):
            raise RuntimeError(f"{step.name} has other results in {real}")
        if step.spec.is_uninitialised:
            _fill_as_recorded(results[0], tape.tensors[step.results[0]])
        elif edit and edit.touches(step):
            edit.results(step, results, given)
        held.update(zip(step.results, results, strict=True))
    return held


def _match_recorded_results(
    returned: Any, step: Step, given: dict[str, Any], held: Mapping[int, torch.Tensor]
) -> list[torch.Tensor]:
    """One dtype's backward kernel may return a gradient that nobody wants, and another's None."""
    wanted = step.arguments.get("output_mask")
    if wanted is None or len(step.is_returned) != len(wanted):
        return _results_of(step.op, given, returned)
    slots = iter(step.results)
    recorded = [next(slots) if is_returned else None for is_returned in step.is_returned]
    pairs = zip(returned, recorded, strict=True)
    return [held[slot] if new is None else new for new, slot in pairs if slot is not None]


def _fill_as_recorded(fresh: torch.Tensor, recorded: torch.Tensor) -> None:
    """C++ code may have written to it directly, as it does to make a tensor of a list."""
    if fresh.shape == recorded.shape and 0 not in fresh.stride():
        fresh.copy_(recorded.detach())


def _run(step: Step, given: dict[str, Any], real: torch.dtype) -> Any:
    if step.spec is _BLACK_BOX:
        return _run_as_recorded(step, given, real)
    if step.spec.in_float64 and step.accuracy.rounds and not torch_private.written_names(step.op):
        with np.errstate(all="ignore"):
            values = step.spec.in_float64(np.asarray(given["self"]), np.asarray(given["other"]))
        return torch.as_tensor(values, dtype=real)
    if step.spec.misreads_one_column and given["output_size"][-1] == 1:
        return _run_transposed(step, given)
    if any(map(holds_floats, step.call.operands)):
        try:
            return call_by_name(step.op, given)
        except RuntimeError as error:
            if step.dtype == torch.float64 or not _WANTS_FLOAT32.search(str(error)):
                raise
        return _run_in_float32(step, given, real)
    # Only then does the default dtype matter. It is global, and an audit has other threads.
    with _default_dtype(real):
        return call_by_name(step.op, given)


def _run_transposed(step: Step, given: dict[str, Any]) -> torch.Tensor:
    """Resizes the transposed image to one row, which the CPU gets right."""
    scales = given.get("scales_w"), given.get("scales_h")
    size, kernel = given["output_size"][::-1], step.op.overloadpacket.default
    column: torch.Tensor = kernel(given["self"].mT, size, given["align_corners"], *scales).mT
    return given["out"].resize_(column.shape).copy_(column) if "out" in given else column


def _run_in_float32(step: Step, given: dict[str, Any], real: torch.dtype) -> Any:
    """The reference then has the CPU's own error, which is far less than a device may make."""
    narrow = {n: map_leaves(partial(widened, real=torch.float32), v) for n, v in given.items()}
    return _widen_outputs(step, given, narrow, call_by_name(step.op, narrow), real)


def _run_as_recorded(step: Step, given: dict[str, Any], real: torch.dtype) -> Any:
    """A black box may misread any other dtype. Its own error then shows in how replays stray."""
    narrow = dict(step.call.arguments)
    for name, recorded in step.call.arguments.items():
        if isinstance(recorded, float):
            narrow[name] = given[name]
        elif originals := tensors_in(recorded):
            copies = map(dense_copy, tensors_in(given[name]), (each.dtype for each in originals))
            narrow[name] = map_leaves(partial(next, copies), recorded)
    return _widen_outputs(step, given, narrow, custom_ops.call_on_the_cpu(step.op, narrow), real)


def _widen_outputs(
    step: Step, given: dict[str, Any], narrow: dict[str, Any], returned: Any, real: torch.dtype
) -> Any:
    """Takes what a step made of the `narrow` arguments for what it made of those `given`."""
    originals = {}
    for name in torch_private.written_names(step.op).intersection(given):
        for wide, written in zip(tensors_in(given[name]), tensors_in(narrow[name]), strict=True):
            originals[id(written)] = wide.resize_(written.shape).copy_(written)

    def widen(tensor: torch.Tensor) -> torch.Tensor:
        return originals[id(tensor)] if id(tensor) in originals else widened(tensor, real)

    return map_leaves(widen, returned)


class _Counterparts(dict[int, torch.Tensor]):
    def __init__(self, tape: Tape, real: torch.dtype) -> None:
        self._tape, self._real = tape, real

    def __missing__(self, slot: int) -> torch.Tensor:
        """No step made it, so it is a constant."""
        return self.setdefault(slot, widened(self._tape.tensors[slot], self._real))


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def rounded_to(value: Any, dtype: torch.dtype) -> Any:
    if type(value) is complex:
        return complex(rounded_to(value.real, dtype), rounded_to(value.imag, dtype))
    if type(value) is float:
        return torch.tensor(value, dtype=torch.float64).to(dtype).item()
    return value


def holds_floats(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and is_inexact(value.dtype)
