"""Replays a tape in float64: as it is, with rounding errors imitated, or with overflows."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import torch

from conformance.devices.torch_private import (
    call_by_name,
    integer_names,
    is_symbolic_zero,
    map_leaves,
    results_of,
    tensors_in,
    written_names,
)
from conformance.ops.table import is_elementwise, works_on_lists, writable_names
from conformance.oracles.reference.error_model import (
    cancelled,
    cancelled_drift,
    drift,
    relative_error,
    working_dtype,
)
from conformance.oracles.reference.tape import EXACT_INTEGERS, Slot, Source, Step, Tape, dense_copy
from conformance.program.data import TensorSpec, make_inputs
from conformance.torchapi.dtypes import format_of, is_inexact

# The replays in which errors do not fall at random. Both are among the first three.
_ROUNDS_UPWARDS, _CUTS_OPERANDS = 1, 2
_FIRST_BY_VALUE = 3  # Hashing takes time, and most results are accepted before this replay.
# Its fraction in 64 bits is the usual multiplier of a hash.
_GOLDEN_RATIO = 0x9E3779B97F4A7C15 - 2**64
# Some kernels refuse float64 with these words, such as those of gradient scaling and quantization.
_WANTS_FLOAT32 = re.compile(r"\b(float|double)", re.IGNORECASE)
_MOST_COMBINED = 4  # Steps that overflow. Each set of them costs a replay.


def _wide(dtype: torch.dtype, real: torch.dtype) -> torch.dtype:
    return real.to_complex() if dtype.is_complex else real if is_inexact(dtype) else dtype


def widened(tensor: torch.Tensor, real: torch.dtype = torch.float64) -> torch.Tensor:
    """A copy whose floats, and the parts of whose complex numbers, are of the dtype `real`."""
    return dense_copy(tensor, _wide(tensor.dtype, real))


class NoReplay(Exception):
    """The tape does not run with these operands, or gives other shapes."""


class Edit:
    """A change to some steps of a replay."""

    def touches(self, step: Step) -> bool:
        raise NotImplementedError

    def operand(self, step: Step, name: str, value: Any) -> Any:
        """Gives what the step gets in place of this argument."""
        return value

    def results(self, step: Step, results: list[torch.Tensor], given: dict[str, Any]) -> None:
        """Changes the step's results in place."""


class Both(Edit):
    """One edit, and then another if there is one."""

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


class RoundingPerturbation(Edit):
    """One way in which the roundings of a correct device might fall."""

    def __init__(
        self,
        seed: int,
        operand_bits: Mapping[str, int],
        last_steps: Collection[Step],
        *,
        drifts: bool,
    ) -> None:
        """The bound already holds the own error of `last_steps`, so it is not made again."""
        self._seed, self._operand_bits = seed, operand_bits
        self._last_steps, self._drifts = last_steps, drifts
        self._generator = torch.Generator().manual_seed(seed)
        # The quotient of such an element can be anything, however far it has strayed.
        self.lost_divisors: dict[Step, torch.Tensor] = {}

    def touches(self, step: Step) -> bool:
        return step.accuracy.rounds

    def operand(self, step: Step, name: str, value: Any) -> Any:
        if isinstance(value, list) and works_on_lists(step.op):
            return [self.operand(step, name, item) for item in value]
        is_written = name in writable_names(step.op)
        if step.name == "div" and name == "other":
            self._look_at_divisor(step, value)
        if not is_written and name not in integer_names(step.op):
            value = self._narrowed(step, name, value)
        if not (step.accuracy.is_conditioned and _is_inexact(value)) or value.numel() == 0:
            return value
        if name == step.spec.exact_operand:
            return value
        size = _size(step, step.terms)
        if self._drifts and not (step.spec.only_adds or step.accuracy.is_atomic):
            # It may take its sum off an operand, as a norm does, and leave only that sum's drift.
            size += drift(Source(step, step.terms), step.dtype)
        if shortened := self._shortened(step):
            if self._seed == _CUTS_OPERANDS and not is_written:
                # Tensor cores drop the other bits, which takes half an ulp off a typical operand.
                return value * (1 - shortened / 2)
            size += shortened
        if name == "grid":  # It is shifted by 1 on its way to pixels.
            return value + 2 * size * (1 + value.abs()) * self._noise(value)
        if step.accuracy.mixes_operand and value.ndim > 1 and not is_written:
            typical = value.abs().square().mean((-2, -1), keepdim=True).sqrt()
            return value + size * value.abs().maximum(typical) * self._noise(value)
        if step.spec.subtracts_maximum:  # That step is exact.
            value = value - value.amax(step.arguments["dim"], keepdim=True)
        is_pointwise = is_elementwise(step.op)
        noise = self._noise(value, step.call.arguments[name] if is_pointwise else None)
        factor = 1 + size * noise
        if self._drifts and (share := cancelled_drift(step)):
            factor += share * self._noise(value, step.call.arguments[name])
        if self._seed == _ROUNDS_UPWARDS and step.accuracy.adds_up and not value.is_complex():
            # All upwards: the partial sums of sorted terms are far larger than random ones.
            factor = 1 + value.sign() * relative_error(step.accuracy, working_dtype(step.dtype), 1)
        return value.mul_(factor) if is_written else value * factor

    def results(self, step: Step, results: list[torch.Tensor], given: dict[str, Any]) -> None:
        stored = format_of(step.dtype)
        underflow = stored.smallest_normal * stored.roundoff
        for result, recorded, terms in zip(
            results, step.call.results, step.terms_of_each, strict=True
        ):
            if _is_inexact(result) and result.numel() and not is_symbolic_zero(result):
                size = cancelled(step, given, results, result, self._shortened(step))
                if relative := self._error_of_result(step, terms):
                    rounding = relative * result.abs() + underflow * (result != 0)
                    size = rounding if size is None else size + rounding
                if size is not None:
                    result += torch.where(
                        result.isfinite(), size * self._noise(result, recorded), -0.0
                    )

    def _shortened(self, step: Step) -> float:
        """Gives the share of an operand that a switch such as TF32 may cut off."""
        bits = self._operand_bits.get(step.spec.precision_switch)
        return 2.0 ** (1 - bits) if bits and step.dtype == torch.float32 else 0.0

    def _look_at_divisor(self, step: Step, divisor: Any) -> None:
        """Rounding may be all that a divisor is made of, as in the deviation of equal values."""
        recorded = step.call.arguments["other"]
        if not (_is_inexact(divisor) and step.operands_are_intact):
            return
        if (is_lost := (divisor - recorded).abs() > recorded.abs()).any():
            self.lost_divisors[step] = is_lost

    def _error_of_result(self, step: Step, terms: int) -> float:
        accuracy = step.accuracy
        if step in self._last_steps:
            if not accuracy.is_conditioned:
                return 0.0
            if step.spec.terms and not accuracy.is_atomic:
                return _size(step, 1)  # What it rounds on the way, apart from its sum.
        return _size(step, terms) + (drift(Source(step, terms), step.dtype) if self._drifts else 0)

    def _narrowed(self, step: Step, name: str, value: Any) -> Any:
        """A scalar or a wider operand may first be rounded to the op's dtype, or to float32."""
        dtypes = step.dtype, working_dtype(step.dtype), torch.float64
        dtype = dtypes[self._seed % len(dtypes)]  # The replays take these in turn.
        if type(value) in (float, complex):
            return _rounded(value, dtype)
        casts = step.spec.casts_operand or step.arguments.get("dtype") is not None
        if not (casts or is_elementwise(step.op)):
            return value
        if type(value) is int and abs(value) > EXACT_INTEGERS:
            return torch.tensor(value).to(dtype).item()
        if torch.is_tensor(value) and value.is_complex():
            return torch.complex(value.real.to(dtype).double(), value.imag.to(dtype).double())
        if torch.is_tensor(value) and value.dtype != torch.bool:
            narrow = value.to(dtype).double()
            if getattr(step.call.arguments[name], "dtype", None) == dtype:
                # An earlier step's overflow is no rounding error, and has its own right answers.
                return narrow.where(narrow.isfinite(), value.double())
            return narrow
        return value

    def _noise(self, like: torch.Tensor, recorded: Any = None) -> torch.Tensor:
        """Between -1 and 1. Elements that were equal in the `recorded` tensor get the same.

        A kernel gives equal values equal errors, so on repeated data they do not average out.
        """
        is_by_value = torch.is_tensor(recorded) and self._seed >= _FIRST_BY_VALUE
        if not is_by_value or like.is_complex() or recorded.shape != like.shape:
            noise = torch.empty(like.shape, dtype=like.dtype)
            return noise.uniform_(-1, 1, generator=self._generator)
        salt = torch.randint(2**62, (), generator=self._generator)
        bits = recorded.detach().double().abs().contiguous().view(torch.int64) ^ salt
        for _ in range(2):  # Each round carries the high bits down, and then the low ones up.
            bits = (bits ^ (bits >> 32)) * _GOLDEN_RATIO
        hashed: torch.Tensor = (bits / 2.0**63).to(like.dtype)
        return hashed * torch.ones_like(like).copysign(like)


class OtherTerms(Edit):
    """Changes each term of each sum by up to a half, so that terms which cancelled no longer do."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def touches(self, step: Step) -> bool:
        return step.accuracy.adds_up

    def operand(self, step: Step, name: str, value: Any) -> Any:
        if not _is_inexact(value) or name in written_names(step.op):
            return value
        return value * torch.empty(value.shape).uniform_(0.5, 1.5, generator=self._generator)


def _size(step: Step, terms: int) -> float:
    """With the rounding to its dtype, which the error of a correctly rounded step leaves out."""
    error = relative_error(step.accuracy, step.dtype, terms)
    return error + 2 * format_of(step.dtype).roundoff if step.accuracy.is_nearest else error


def replay(
    tape: Tape,
    inputs: Mapping[str, TensorSpec],
    edit: Edit | None,
    real: torch.dtype,
) -> dict[int, torch.Tensor]:
    """The counterpart of each tensor of the tape, by slot, with floats of the dtype `real`."""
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
            given = {name: _rounded(value, step.dtype) for name, value in given.items()}
        if edit and edit.touches(step):
            given = {name: edit.operand(step, name, value) for name, value in given.items()}
        results = _as_recorded(_run(step, given, real), step, given, held)
        if len(results) != len(step.results):
            raise RuntimeError(f"{step.name} has other results in {real}")
        if step.spec.is_uninitialised:
            _fill_as_recorded(results[0], tape.tensors[step.results[0]])
        elif edit and edit.touches(step):
            edit.results(step, results, given)
        held.update(zip(step.results, results, strict=True))
    return held


def _as_recorded(
    returned: Any, step: Step, given: dict[str, Any], held: Mapping[int, torch.Tensor]
) -> list[torch.Tensor]:
    """One dtype's backward kernel may return a gradient that nobody wants, and another's None."""
    wanted = step.arguments.get("output_mask")
    if wanted is None or len(step.is_returned) != len(wanted):
        return results_of(step.op, given, returned)
    slots = iter(step.results)
    recorded = [next(slots) if is_returned else None for is_returned in step.is_returned]
    pairs = zip(returned, recorded, strict=True)
    return [held[slot] if new is None else new for new, slot in pairs if slot is not None]


def _fill_as_recorded(fresh: torch.Tensor, recorded: torch.Tensor) -> None:
    """C++ code may have written to it directly, as it does to make a tensor of a list."""
    if fresh.shape == recorded.shape and 0 not in fresh.stride():
        fresh.copy_(recorded.detach())


def _run(step: Step, given: dict[str, Any], real: torch.dtype) -> Any:
    if step.spec.in_float64 and step.accuracy.rounds and not written_names(step.op):
        with np.errstate(all="ignore"):
            values = step.spec.in_float64(np.asarray(given["self"]), np.asarray(given["other"]))
        return torch.as_tensor(values, dtype=real)
    if step.spec.misreads_one_column and given["output_size"][-1] == 1:
        return _run_transposed(step, given)
    if any(map(_is_inexact, step.call.operands)):
        try:
            return call_by_name(step.op, given)
        except RuntimeError as error:
            if step.dtype == torch.float64 or not _WANTS_FLOAT32.search(str(error)):
                raise
        return _run_in_float32(step, given, real)
    # Only then does the default dtype matter. It is global, and an audit has other threads.
    with _by_default(real):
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
    returned = call_by_name(step.op, narrow)
    originals = {}
    for name in written_names(step.op).intersection(given):
        for wide, written in zip(tensors_in(given[name]), tensors_in(narrow[name]), strict=True):
            originals[id(written)] = wide.resize_(written.shape).copy_(written)

    def widen(tensor: torch.Tensor) -> torch.Tensor:
        return originals[id(tensor)] if id(tensor) in originals else widened(tensor, real)

    return tuple(map(widen, returned)) if type(returned) is tuple else map_leaves(widen, returned)


class _Counterparts(dict[int, torch.Tensor]):
    def __init__(self, tape: Tape, real: torch.dtype) -> None:
        self._tape, self._real = tape, real

    def __missing__(self, slot: int) -> torch.Tensor:
        """No step made it, so it is a constant."""
        return self.setdefault(slot, widened(self._tape.tensors[slot], self._real))


def _rounded(value: Any, dtype: torch.dtype) -> Any:
    if type(value) is complex:
        return complex(_rounded(value.real, dtype), _rounded(value.imag, dtype))
    return (
        torch.tensor(value, dtype=torch.float64).to(dtype).item() if type(value) is float else value
    )


def _is_inexact(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and is_inexact(value.dtype)


@contextmanager
def _by_default(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


class Overflowing(Edit):
    """Has some steps overflow as their own dtype would. A device may keep any of them wider."""

    def __init__(self, steps: Collection[Step]) -> None:
        self._steps = steps

    def touches(self, step: Step) -> bool:
        return step in self._steps

    def results(self, step: Step, results: list[torch.Tensor], given: dict[str, Any]) -> None:
        for result in results:
            if result.is_floating_point():
                narrow = result.to(step.dtype)
                result.copy_(torch.where(narrow.isinf(), narrow, result))


def ways_to_overflow(tape: Tape) -> Iterator[Overflowing]:
    steps = tape.overflowing_steps
    for count in range(1, _MOST_COMBINED + 1):
        yield from map(Overflowing, combinations(steps[:_MOST_COMBINED], count))
    if len(steps) > _MOST_COMBINED:
        yield Overflowing(steps)


class Finite(Edit):
    """Gives each step that rounds a number in place of NaN, and a huge one in place of infinity.

    An element that comes out the same for two such pairs has a right answer that is finite. Either
    it is a limit, as 0 is of gelu(-inf), or the NaN was only multiplied by a zero, such as that of
    a convolution's padding, which a kernel may skip.
    """

    def __init__(self, for_nan: float, for_infinity: float) -> None:
        self._numbers = for_nan, for_infinity, -for_infinity

    def touches(self, step: Step) -> bool:
        return step.accuracy.rounds

    def operand(self, step: Step, name: str, value: Any) -> Any:
        is_written = name in writable_names(step.op)

        def finite(tensor: torch.Tensor) -> torch.Tensor:
            if not is_inexact(tensor.dtype) or tensor.isfinite().all():
                return tensor
            numbers = tensor.nan_to_num(*self._numbers)
            return tensor.copy_(numbers) if is_written else numbers

        return map_leaves(finite, value)


# The squares and the cubes of these still fit float64.
FINITE_STAND_INS = Finite(0.7, 1e40), Finite(-1.3, 1e80)
