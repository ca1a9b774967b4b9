"""Takes a small call's sizes to nothing, past a grid's limit, and past 32 bits."""

import math
import re
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import torch

from conformance.devices import Adapter, probe
from conformance.errors import Gap, InvalidCall, Unjudgeable
from conformance.ops.table import spec_of
from conformance.oracles.call import Call
from conformance.oracles.dimensions import (
    Dimension,
    TensorAxis,
    axes_by_length,
    can_be_cut,
    independent_dimension,
    results_on_the_cpu,
    with_rows,
)
from conformance.program import helpers
from conformance.program.building import OUT
from conformance.program.data import (
    RESULT,
    Far,
    Folding,
    Node,
    Program,
    Ref,
    TensorSpec,
    View,
    differentiated,
    evaluate,
    forward_of,
    meta_scope,
    run_nodes,
)
from conformance.torchapi.dtypes import STANDARD_DTYPES
from conformance.variations.axis import NO_VALID_CALL, Axis, Context, depends_on_memory
from conformance.variations.layouts import FarLayout, decoys, lay_out
from conformance.variations.variation import Choice, Variation

_MOST_TENSORS = 3
# It divides no power of two, and not 65,535, so a row that is read from a wrapped index shows.
_PERIOD = 7
_PERIODS_IN_A_BLOCK = 63
_FEW_IN_A_ROW = 3  # Elements of one tensor. A call is cut down to this, if it allows that.
_MOST_BYTES_IN_A_ROW = {16: 1024, 22: 64, 31: 64}  # Of all its tensors, by the power of two.
_GIGABYTE = 2**30
_MOST_SECONDS = 10  # Of a stretch. It is far below the usual timeout, so slowness is no hang.
_SHARE_OF_THE_TIMEOUT = 1 / 3  # A stretch of gigabytes may take this, as its copies alone are slow.


def require_memory(adapter: Adapter, needed: int) -> None:
    """Raises `Unjudgeable` unless twice as much is free, since other workers share the card."""
    if not _has_memory(adapter, needed):
        gigabytes = math.ceil(2 * needed / _GIGABYTE - 0.1)
        raise Unjudgeable(
            f"sizes, offsets or strides past 32 bits need {gigabytes} GB of device memory "
            "that is known to be free"
        )


def _has_memory(adapter: Adapter, needed: int) -> bool:
    return (adapter.free_memory() or 0) >= 2 * needed


def _has_plain_tensors(call: Call) -> bool:
    """Tells whether its tensors may have any size and place that the CPU takes."""
    if depends_on_memory(call):
        return False
    inputs = call.program.inputs.values()
    return all(not s.view and s.values.dtype in STANDARD_DTYPES for s in inputs)


def _axes_of(call: Call) -> Iterator[TensorAxis]:
    if _has_plain_tensors(call):
        for name, values in list(call.program.values.items())[:_MOST_TENSORS]:
            yield from ((name, dim) for dim in range(values.ndim))


class SizeAxis(Axis):
    """One dimension has no elements or one, as in `input_dim1_is_0`. So have those as long."""

    subject = "size"
    needs = ()
    turns = 1

    def extremes(self, call: Call, adapter: Adapter) -> Iterable[Choice]:
        for name, dim in _axes_of(call):
            yield from (Choice(self.subject, f"{name}_dim{dim}_is_{size}") for size in (0, 1))

    def is_possible(self, choice: Choice, call: Call) -> bool:
        (name, dim), _ = self._parsed(choice)
        length = call.program.values[name].shape[dim]
        axes = axes_by_length(call.program)[length]
        if (
            length < 2
            or axes[0] != (name, dim)
            or not can_be_cut(call.program, axes, call.expected)
        ):
            return False
        cut = self._cut(call.program, choice)
        try:
            usual = results_on_the_cpu(call.oracle, cut)
        except InvalidCall:
            return False
        if choice.value.endswith("_is_0") and _has_other_shapes_on_meta(call, cut, usual):
            return False
        # That mode fills new memory, and so shows a result that the CPU never writes.
        with suppress(InvalidCall), helpers.deterministic_mode():
            filled = results_on_the_cpu(call.oracle, cut)
            return all(
                torch.equal(a.isnan(), b.isnan()) for a, b in zip(usual, filled, strict=True)
            )
        return True

    def changes_values(self, choice: Choice) -> bool:
        return True

    def change_values(self, call: Call, choice: Choice, adapter: Adapter) -> Call:
        return call.with_program(self._cut(call.program, choice))

    def _cut(self, program: Program, choice: Choice) -> Program:
        (name, dim), size = self._parsed(choice)
        length = program.values[name].shape[dim]
        return with_rows(program, axes_by_length(program)[length], range(min(size, length)))

    @staticmethod
    def _parsed(choice: Choice) -> tuple[TensorAxis, int]:
        name, _, rest = choice.value.rpartition("_dim")
        dim, size = map(int, rest.split("_is_"))
        return (name, dim), size

    def describe(self, choice: Choice) -> str:
        (name, dim), size = self._parsed(choice)
        return f"dimension {dim} of `{name}` has size {size}"


def _has_other_shapes_on_meta(call: Call, program: Program, results: list[torch.Tensor]) -> bool:
    """The CPU may hand an empty input back unchanged, as its `pixel_unshuffle` does."""
    if call.oracle.is_the_cpu and not call.is_gradient:
        scope = meta_scope(program)
        with suppress(Exception):  # Not every op runs without values.
            run_nodes(program.nodes, scope)
            shapes = [each.shape for each in helpers.results_in(scope[RESULT])]
            return shapes != [each.shape for each in results]
    return False


class Stretch(NamedTuple):
    """Names a choice of `StretchAxis`. With the power 31, it is the elements that pass that."""

    tensor: str
    dim: int
    power: int

    def __str__(self) -> str:
        return f"{self.tensor}_dim{self.dim}_past_2^{self.power}"

    @classmethod
    def named(cls, text: str) -> "Stretch":
        name, dim, power = re.split(r"_dim(?=\d+_past)|_past_2\^", text)
        return cls(name, int(dim), int(power))


class StretchAxis(Axis):
    """A few rows are repeated along an independent dimension, so the result must repeat too.

    The oracle gets a call of two periods. Of the device's results, it judges the first period and
    the one that is least like it.
    """

    subject = "stretch"
    turns = 1

    def extremes(self, call: Call, adapter: Adapter) -> Iterable[Choice]:
        expected = call.expected
        if expected.needs_a_kernel and not (expected.written or expected.draws):
            for power in _MOST_BYTES_IN_A_ROW:
                yield from (Choice(self.subject, str(Stretch(*a, power))) for a in _axes_of(call))

    def kind_of(self, choice: Choice, call: Call) -> Hashable:
        return choice, call.program.values[Stretch.named(choice.value).tensor].ndim

    def is_possible(self, choice: Choice, call: Call) -> bool:
        name, dim, power = Stretch.named(choice.value)
        dimension = _independent(call, (name, dim))
        if not dimension or name != next(n for n in call.program.inputs if n in dimension.inputs):
            return False  # An earlier tensor names this dimension, if it is one.
        found = _two_periods(call, (name, dim))
        return found is not None and _bytes_in_a_row(*found) <= _MOST_BYTES_IN_A_ROW[power]

    def changes_values(self, choice: Choice) -> bool:
        return True

    def change_values(self, call: Call, choice: Choice, adapter: Adapter) -> Call:
        name, dim, _ = Stretch.named(choice.value)
        if (found := _two_periods(call, (name, dim))) is None:
            raise Unjudgeable(NO_VALID_CALL, Gap.HARMLESS)
        return found[0]

    def apply(self, program: Program, choice: Choice, context: Context) -> Program:
        name, dim, power = Stretch.named(choice.value)
        found = _two_periods(context.call, (name, dim))
        assert found
        dimension, least = found[1], 2**power
        if power == max(_MOST_BYTES_IN_A_ROW):
            least //= _most_in_a_row(program, dimension)
        blocks = least // (_PERIOD * _PERIODS_IN_A_BLOCK) + 1 | 1  # An odd length leaves a tail.
        length = blocks * _PERIODS_IN_A_BLOCK * _PERIOD
        needed = length * _bytes_in_a_row(*found)
        if needed >= _GIGABYTE:
            require_memory(context.adapter, needed)
            if (probe.free_host_memory() or 0) < 4 * needed:
                raise Unjudgeable("the host lacks the memory for a tensor of 2^31 elements")
        inputs = {}
        for each, along in dimension.inputs.items():
            period = program.values[each].narrow(along, 0, _PERIOD).contiguous()
            maker = Node(helpers.repeated, (period, along, _PERIODS_IN_A_BLOCK, blocks))
            values = evaluate(maker, {})
            inputs[each] = TensorSpec(values, values, place=program.inputs[each].place, maker=maker)
        folding = Folding(tuple(each or 0 for each in dimension.results), length, _PERIOD)
        return program.with_inputs(inputs)._replace(folding=folding, reserved_bytes=needed)

    def describe(self, choice: Choice) -> str:
        name, dim, power = Stretch.named(choice.value)
        unit = "elements" if power == max(_MOST_BYTES_IN_A_ROW) else "rows"
        return (
            f"the first {_PERIOD} rows along dimension {dim} of `{name}` are repeated past "
            f"2^{power} {unit}. The result's first {_PERIOD} are shown, and the {_PERIOD} least "
            "like them"
        )


class StretchPace:
    """Times the stretches of a case, and refuses one that a shorter one shows to be too slow."""

    def __init__(self) -> None:
        self.timeout = 60.0  # Seconds, after which a call counts as a hang.
        # Of the quickest stretch along each dimension. A kernel may loop over one and not another.
        self._seconds_per_byte: dict[Hashable, float] = {}

    def note(self, call: Call, variation: Variation, program: Program, seconds: float) -> None:
        if program.reserved_bytes:
            key, pace = self._key(call, variation), seconds / program.reserved_bytes
            self._seconds_per_byte[key] = min(self._seconds_per_byte.get(key, pace), pace)

    def require_time(self, call: Call, variation: Variation, program: Program) -> None:
        if program.reserved_bytes:
            pace = self._seconds_per_byte.get(self._key(call, variation), 0)
            seconds = program.reserved_bytes * pace
            if program.reserved_bytes < _GIGABYTE and seconds > _MOST_SECONDS:
                raise Unjudgeable(
                    "a shorter stretch shows that the device is too slow for a long one"
                )
            if seconds > max(self.timeout * _SHARE_OF_THE_TIMEOUT, _MOST_SECONDS):
                raise Unjudgeable("a stretch past 2^31 elements needs a longer --call-timeout")

    @staticmethod
    def _key(call: Call, variation: Variation) -> Hashable:
        (stretch,) = (Stretch.named(each.value) for each in variation if each.subject == "stretch")
        return call.is_gradient, stretch.tensor, stretch.dim


def way_through_memory(call: Call, stretch: Stretch) -> Hashable:
    """Says if a stretch has elements before and after it. Like ones give like addresses."""
    found = _two_periods(call, (stretch.tensor, stretch.dim))
    assert found
    shape = found[0].program.values[stretch.tensor].shape
    is_first = stretch.tensor == next(iter(call.program.inputs))
    sides = shape[: stretch.dim].numel() > 1, shape[stretch.dim + 1 :].numel() > 1
    return is_first or _most_in_a_row(found[0].program, found[1]) == 1, *sides


def _independent(call: Call, axis: TensorAxis) -> Dimension | None:
    if (_independent, axis) not in call.memo:
        found = independent_dimension(call.oracle, call.program, axis, call.expected)
        call.memo[_independent, axis] = found
    dimension: Dimension | None = call.memo[_independent, axis]
    return dimension


def _two_periods(call: Call, axis: TensorAxis) -> tuple[Call, Dimension] | None:
    """Makes a call that has two periods along an independent axis, and is small in the others."""
    if (_two_periods, axis) not in call.memo:
        found = call.memo[_two_periods, axis] = _find_two_periods(call, axis)
        if found:
            found[0].memo[_two_periods, axis] = found
    result: tuple[Call, Dimension] | None = call.memo[_two_periods, axis]
    return result


def _find_two_periods(call: Call, axis: TensorAxis) -> tuple[Call, Dimension] | None:
    program, dimension = call.program, _independent(call, axis)
    if dimension and (forward := forward_of(program)):
        # A weight's gradient adds the rows up, so it is left out.
        pairs = zip(forward.parameters, dimension.results, strict=True)
        leaves = [name for name, along in pairs if along is not None]
        upstream: list[Ref | None] = program.call.args[2]
        program = differentiated(program._replace(nodes=forward.nodes), leaves, upstream)
    elif dimension is None or None in dimension.results:
        return None
    length, axes = program.values[axis[0]].shape[axis[1]], list(dimension.inputs.items())
    program = _narrowed(call, program, dimension)
    # An op such as `tril` may treat the first few rows alike, and no later ones.
    period = [row % length for row in range(_PERIOD)]
    try:
        longer = with_rows(program, axes, period * _PERIODS_IN_A_BLOCK)
        dimension = independent_dimension(call.oracle, longer, axis, call.expected)
        small = call.with_program(with_rows(program, axes, period * 2))
        if dimension is None or None in dimension.results or small.expected.why_unjudged:
            return None
    except (InvalidCall, Unjudgeable):
        return None
    return small, dimension


def _narrowed(call: Call, program: Program, kept: Dimension) -> Program:
    """Cuts the other dimensions down: the independent ones first, since that loses least."""

    def others() -> list[tuple[int, list[TensorAxis]]]:
        groups = sorted(axes_by_length(program).items(), reverse=True)
        free = ((n, [a for a in axes if kept.inputs.get(a[0]) != a[1]]) for n, axes in groups)
        return [(length, axes) for length, axes in free if axes and length > 1]

    for name, dim in [axis for _, axes in others() for axis in axes]:
        found = _independent(call, (name, dim)) if program.values[name].shape[dim] > 1 else None
        if found and not found.inputs.items() & kept.inputs.items():
            program = with_rows(program, list(found.inputs.items()), [0])
    for size in (3, 2, 1):
        for length, axes in others():
            is_too_long = length > size and _most_in_a_row(program, kept) > _FEW_IN_A_ROW
            if is_too_long and can_be_cut(program, axes, call.expected):
                cut = with_rows(program, axes, range(size))
                program = cut if call.oracle.accepts(cut) else program
    return program


def _most_in_a_row(program: Program, dimension: Dimension) -> int:
    values = program.values
    return max(values[n].numel() // values[n].shape[dim] for n, dim in dimension.inputs.items())


def _bytes_in_a_row(call: Call, dimension: Dimension) -> int:
    inputs = sum(call.program.values[name].nbytes for name in dimension.inputs)
    results = sum(math.prod(p.shape) * p.dtype.itemsize for p in call.expected.on_device)
    return (inputs + results) // (2 * _PERIOD)


class FarAxis(Axis):
    """One tensor lies past 2^31 elements or bytes of a buffer, by its offset or by a stride.

    No other part of that buffer is touched, so it costs no time.
    """

    subject = "far"
    _LONGEST = 4  # With no more rows, a float32 stride is itself past 2^31 bytes.
    _GUARD = 64
    _WIDEST = 4  # Bytes. With 2^31 wider elements, a buffer would fit few cards twice.

    def extremes(self, call: Call, adapter: Adapter) -> Iterable[Choice]:
        copies_storage = any(spec_of(name).copies_storage for name in call.expected.aten)
        if copies_storage or not _has_plain_tensors(call):
            return
        tensors = dict(list(call.program.values.items())[:_MOST_TENSORS])
        shapes = {name: (tuple(t.shape), t.dtype) for name, t in tensors.items()}
        if "out" in call.forms and not call.expected.written and call.expected.returned == 1:
            shapes[OUT.name] = call.expected.parts[0].shape, call.expected.parts[0].dtype
        for name, (shape, dtype) in shapes.items():
            # Past 2^31 elements is past as many bytes, so only a device that lacks room needs both.
            units = ["elements"] if dtype.itemsize <= self._WIDEST else []
            if not (units and _has_memory(adapter, 2**31 * dtype.itemsize)):
                units.append("bytes")
            for unit in units:
                for what in ("offset", "stride") if self._dim(shape) is not None else ("offset",):
                    if math.prod(shape):
                        yield Choice(self.subject, str(FarLayout(name, what, unit)))

    def milder(self, choice: Choice) -> Iterable[Choice]:
        name, what, _ = FarLayout.named(choice.value)
        traits = ("offset",) if what == "offset" else ("padded", "strided")
        return (Choice(name, trait) for trait in traits)

    def _dim(self, shape: tuple[int, ...]) -> int | None:
        return next((dim for dim, size in enumerate(shape) if 1 < size <= self._LONGEST), None)

    def apply(self, program: Program, choice: Choice, context: Context) -> Program:
        name, what, unit = FarLayout.named(choice.value)
        spec = program.inputs[name]
        values, distance = spec.values, 2**31 + 2**20
        distance //= values.itemsize if unit == "bytes" else 1
        if what == "offset":
            laid_out = lay_out(values, ["offset"])._replace(far=Far(distance))
        else:
            laid_out = self._with_a_far_stride(values, distance)
        return program.with_inputs({name: laid_out._replace(place=spec.place)})

    def _with_a_far_stride(self, values: torch.Tensor, distance: int) -> TensorSpec:
        dim = self._dim(tuple(values.shape))
        assert dim is not None
        rows = values.movedim(dim, 0).contiguous()
        count, width = len(rows), rows[0].numel() + self._GUARD
        strides = [*rows.stride()[1:]]
        strides.insert(dim, width)
        view, storage = (
            View(tuple(values.shape), tuple(strides), 0),
            decoys(count * width, values.dtype),
        )
        storage.as_strided(*view).copy_(values)
        step = -(-distance // (count - 1) // self._GUARD) * self._GUARD
        return TensorSpec(values, storage, view, far=Far(0, count, step, dim))

    def describe(self, choice: Choice) -> str:
        name, what, unit = FarLayout.named(choice.value)
        how = "starts" if what == "offset" else "has a stride that takes its last row"
        return f"`{name}` {how} past 2^31 {unit} of its buffer"
