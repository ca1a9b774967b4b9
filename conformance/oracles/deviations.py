"""Says what each declared deviation means. A device that declares one is held to exactly that."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from conformance.declarations import Declarations, DeviationName
from conformance.errors import Gap, InvalidCall, Unjudgeable
from conformance.ops.table import spec_of
from conformance.oracles.call import Call
from conformance.oracles.exact.cast import cast
from conformance.oracles.expected import (
    ACTUAL,
    MUST_RAISE,
    USUAL,
    Arithmetic,
    Bounds,
    Expected,
    ExpectedTensor,
    MustRaise,
    Oracle,
)
from conformance.program.data import (
    Node,
    Program,
    arguments_in,
    evaluate,
    host_scope,
    run_nodes,
    substituted,
    with_arguments,
)
from conformance.program.helpers import flush_subnormals
from conformance.torchapi.dtypes import (
    Array,
    format_of,
    from_numbers,
    is_inexact,
    numbers,
    numpy_dtype,
)

_NARROWER = {torch.int64: torch.int32, torch.float64: torch.float32}


def _unchanged(oracle: Oracle, program: Program, arithmetic: Arithmetic) -> Expected:
    return oracle.expect(program, arithmetic)


@dataclass(frozen=True, kw_only=True)
class DeviationRule:
    """Gives the meaning of one deviation's name."""

    # Whether it can concern a call, given its op's name if that has an exact oracle, or else "".
    concerns: Callable[[str, Program], bool] = lambda exact_op, program: True
    # The declared result, given the oracle that it wraps. `InvalidCall` declares an error.
    expect: Callable[[Oracle, Program, Arithmetic], Expected] = _unchanged
    accepts_invalid: Callable[[Program], bool] = lambda program: False
    # Where `expect` finds an error and the device gives none: what it makes of the usual result.
    if_accepted: Callable[[Expected], Expected] | None = None
    spares_copies: bool = False  # `copy_` and transfers behave as in PyTorch.


@dataclass(frozen=True)
class DeviatingOracle(Oracle):
    """Wraps an oracle, and changes it by one deviation."""

    inner: Oracle
    rule: DeviationRule

    def expect(self, program: Program, arithmetic: Arithmetic = USUAL) -> Expected:
        return self.rule.expect(self.inner, program, arithmetic)


def _only(name: str) -> Callable[[str, Program], bool]:
    return lambda exact_op, program: exact_op == name


def _keywords(program: Program) -> Mapping[str, Any]:
    keywords: dict[str, Any] = evaluate(dict(program.call.kwargs), program.values)
    return keywords


def _with_inputs(program: Program, change: Callable[[torch.Tensor], torch.Tensor]) -> Program:
    """Gives the very same program if `change` leaves each tensor alone, to reuse its result."""
    changed = {name: change(values) for name, values in program.values.items()}
    changed = {name: new for name, new in changed.items() if new is not program.inputs[name].values}
    return program.with_values(changed) if changed else program


def _with_parts(expected: Expected, change: Callable[[ExpectedTensor], ExpectedTensor]) -> Expected:
    alternative = expected.alternative and _with_parts(expected.alternative, change)
    return replace(expected, parts=tuple(map(change, expected.parts)), alternative=alternative)


def _with_floats(part: ExpectedTensor, change: Callable[[Array], Array]) -> ExpectedTensor:
    if not is_inexact(part.dtype):
        return part
    values = replace(part.values, low=change(part.values.low), high=change(part.values.high))
    if others := values.others:
        changed = others._replace(low=change(others.low), high=change(others.high))
        values = replace(values, others=changed)
    return part.with_values(values)


def _either(first: ExpectedTensor, second: ExpectedTensor) -> ExpectedTensor:
    """Accepts both, since a plain copy does not pass through the arithmetic units' modes."""
    a, b = first.values, second.values
    low, high = np.fmin(a.low, b.low), np.fmax(a.high, b.high)
    values = replace(a, low=low, high=high, or_nan=a.nan_mask() | b.nan_mask())
    values = values.with_others(b.others)
    return replace(first.with_values(values), running_totals=None)


def _may_cast_to_float64(exact_op: str, program: Program) -> bool:
    if not exact_op:
        return True
    return any(value is torch.float64 for value in arguments_in(program.nodes))


def _float32_for_float64(oracle: Oracle, program: Program, arithmetic: Arithmetic) -> Expected:
    return oracle.expect(program, replace(arithmetic, casts_to_float32=True))


def _scans_in_16_bits(oracle: Oracle, program: Program, arithmetic: Arithmetic) -> Expected:
    return oracle.expect(program, replace(arithmetic, rounds_partial_sums=True))


def _narrowed(oracle: Oracle, program: Program, arithmetic: Arithmetic) -> Expected:
    def narrow_tensor(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype not in _NARROWER:
            return tensor
        return cast(tensor, _NARROWER[tensor.dtype]).example()

    def narrow_dtype(value: Any) -> Any:
        return _NARROWER.get(value, value) if isinstance(value, torch.dtype) else value

    narrow = with_arguments(_with_inputs(program, narrow_tensor), narrow_dtype)
    expected = _with_parts(_float32_for_float64(oracle, narrow, arithmetic), _narrowed_part)
    numbers_given = (value for value in arguments_in(program.nodes) if type(value) is int)
    if expected.aten and any(not -(2**31) <= value < 2**31 for value in numbers_given):
        reason = "the device has no 64-bit integer for an argument"
        return replace(expected, why_unjudged=reason, gap=Gap.HARMLESS)
    return expected


def _narrowed_part(part: ExpectedTensor) -> ExpectedTensor:
    if part.dtype not in _NARROWER:
        return part
    dtype, ends = _NARROWER[part.dtype], [part.values.low, part.values.high]
    if not is_inexact(dtype):  # One value wraps, but a range would turn inside out.
        limits, is_range = torch.iinfo(dtype), ends[0] != ends[1]
        ends = [np.where(is_range, end.clip(limits.min, limits.max), end) for end in ends]
    with np.errstate(over="ignore"):
        low, high = (end.astype(numpy_dtype(dtype)).astype(end.dtype) for end in ends)
    return replace(part.with_values(replace(part.values, low=low, high=high)), dtype=dtype)


def _mixes_only_widths(program: Program) -> bool:
    """Tells whether the call is invalid only for a tensor's width, which the device loses."""
    dtypes = {tensor.dtype for tensor in program.values.values()}
    mixed = {narrow: wide for wide, narrow in _NARROWER.items() if {wide, narrow} <= dtypes}
    if "out" in program.inputs and (out := program.values["out"].dtype) in _NARROWER:
        mixed = mixed or {out: _NARROWER[out]}
    if not mixed:
        return False
    alike = _with_inputs(program, lambda tensor: tensor.to(mixed.get(tensor.dtype, tensor.dtype)))
    try:
        run_nodes(alike.nodes, host_scope(alike))
    except (RuntimeError, IndexError, TypeError, ValueError):
        return False
    return True


def _saturated(oracle: Oracle, program: Program, arithmetic: Arithmetic) -> Expected:
    def or_saturated(part: ExpectedTensor) -> ExpectedTensor:
        def saturate(values: Array) -> Array:
            largest = format_of(part.dtype).largest
            return np.nan_to_num(values, posinf=largest, neginf=-largest)

        # An overflow on the way leaves the largest number, and later steps carry that anywhere.
        is_free = part.values.has_others() & is_inexact(part.dtype)
        return _either(part, _with_floats(part, saturate)).with_free(is_free)

    return _with_parts(oracle.expect(program, arithmetic), or_saturated)


def _flush(values: Array, dtype: torch.dtype) -> Array:
    is_subnormal = np.abs(values) < format_of(dtype).smallest_normal
    return np.where(is_subnormal, np.copysign(0.0, values), values)


def _flush_tensor(tensor: torch.Tensor) -> torch.Tensor:
    if not is_inexact(tensor.dtype):
        return tensor
    values = numbers(tensor)
    flushed = _flush(values, tensor.dtype)
    if np.array_equal(flushed, values, equal_nan=True):
        return tensor
    return from_numbers(flushed, tensor.dtype, tuple(tensor.shape))


def _flushed(oracle: Oracle, program: Program, arithmetic: Arithmetic) -> Expected:
    """Each element is PyTorch's, or what it would be with subnormal operands and results as 0."""
    usual = oracle.expect(program, arithmetic)
    with_zeros = _with_inputs(program, _flush_tensor)
    flushed = _with_parts(
        oracle.expect(with_zeros, arithmetic),
        lambda part: _with_floats(part, lambda values: _flush(values, part.dtype)),
    )
    if flushed.why_unjudged:  # As when the zeros are ties.
        return flushed
    if [part.shape for part in usual.parts] == [part.shape for part in flushed.parts]:
        usual = replace(usual, parts=tuple(map(_either, usual.parts, flushed.parts)))
        flushed = replace(flushed, parts=usual.parts)
    if with_zeros is program or not usual.aten:
        return usual
    return replace(usual, alternative=_with_subnormals_for_zeros(flushed))


def _with_subnormals_for_zeros(flushed: Expected) -> Expected:
    """An op such as `sort` compares subnormal numbers as zeros, and then moves them as they are."""

    def widen(part: ExpectedTensor) -> ExpectedTensor:
        if not is_inexact(part.dtype):
            return part
        low, high = part.values.low, part.values.high
        largest = np.nextafter(format_of(part.dtype).smallest_normal, 0)
        low, high = np.where(low == 0, -largest, low), np.where(high == 0, largest, high)
        return part.with_values(replace(part.values, low=low, high=high))

    canonical = substituted(flushed.canonical, {ACTUAL.name: Node(flush_subnormals, (ACTUAL,))})
    return replace(_with_parts(flushed, widen), canonical=canonical)


def _exactly_minlength(oracle: Oracle, program: Program, arithmetic: Arithmetic) -> Expected:
    length = _keywords(program).get("minlength", 0)
    if length <= 0:
        raise InvalidCall("the device is declared to need a positive minlength")
    expected = oracle.expect(program, arithmetic)
    (part,) = expected.parts
    if part.shape == (length,):
        return expected
    inexact = is_inexact(part.dtype)
    most = np.inf if inexact else 2**31 - 1  # Survives narrowing.
    anything = Bounds(np.full(length, -most - 1), np.full(length, most), np.full(length, inexact))
    return replace(expected, parts=(ExpectedTensor(part.dtype, (length,), anything),))


def _has_a_value_with_no_bin(program: Program) -> bool:
    values, length = numbers(program.values["input"]), _keywords(program).get("minlength", 0)
    return length > 0 and bool(((values < 0) | (values >= length)).any())


def _in_weights_dtype(oracle: Oracle, program: Program, arithmetic: Arithmetic) -> Expected:
    if (weights := _keywords(program).get("weights")) is not None:
        call = program.call
        keywords = {**call.kwargs, "sum_dtype": weights.dtype}
        program = program.with_call(replace(call, kwargs=keywords))
    return oracle.expect(program, arithmetic)


def _with_static_shapes(oracle: Oracle, program: Program, arithmetic: Arithmetic) -> Expected:
    expected = oracle.expect(program, arithmetic)
    if expected.reads_values:
        raise InvalidCall("the device is declared to need shapes that follow from shapes alone")
    return expected


def _has_out_of_another_dtype(program: Program) -> bool:
    tensors = program.values
    return "out" in tensors and tensors["out"].dtype != tensors["input"].dtype


# Innermost first: each wraps the oracle that those before it make.
RULES: dict[DeviationName, DeviationRule] = {
    "bincount-keeps-weights-dtype": DeviationRule(
        concerns=_only("bincount"), expect=_in_weights_dtype
    ),
    "bincount-length-is-minlength": DeviationRule(
        concerns=_only("bincount"),
        expect=_exactly_minlength,
        accepts_invalid=_has_a_value_with_no_bin,
    ),
    "histc-out-takes-any-dtype": DeviationRule(
        concerns=_only("histc"), accepts_invalid=_has_out_of_another_dtype
    ),
    "needs-static-shapes": DeviationRule(concerns=_only(""), expect=_with_static_shapes),
    "float64-cast-gives-float32": DeviationRule(
        concerns=_may_cast_to_float64, expect=_float32_for_float64, spares_copies=True
    ),
    "scans-in-16-bits": DeviationRule(concerns=_only(""), expect=_scans_in_16_bits),
    "saturates-float-overflow": DeviationRule(expect=_saturated),
    "flushes-subnormals": DeviationRule(expect=_flushed),
    "narrows-64-bit-types": DeviationRule(
        expect=_narrowed,
        accepts_invalid=_mixes_only_widths,
        # The CPU rejects a narrowed input beside a 64-bit value that an earlier op has made.
        if_accepted=lambda usual: _with_parts(usual, _narrowed_part),
    ),
}


def with_tolerance(expected: Expected, ulp: int) -> Expected:
    """Puts a declared tolerance around each finite float."""

    def widen(part: ExpectedTensor) -> ExpectedTensor:
        if not is_inexact(part.dtype):
            return part
        spacing, bounds = format_of(part.dtype).spacing, part.values
        with np.errstate(over="ignore"):
            low = bounds.low - ulp * spacing(bounds.low)
            high = bounds.high + ulp * spacing(bounds.high)
        return replace(part.with_values(replace(bounds, low=low, high=high)), running_totals=None)

    return _with_parts(expected, widen)


class Declared(NamedTuple):
    names: tuple[str, ...]  # The declarations that change what the call must give.
    expected: Expected | MustRaise
    if_accepted: Expected | None = None  # What will do as well as an error.


@dataclass(frozen=True)
class _Loosest(Oracle):
    """Gives a call's oracle at its full bound. Most deviations leave most calls as they are."""

    call: Call

    def expect(self, program: Program, arithmetic: Arithmetic = USUAL) -> Expected:
        if program is self.call.program and not _matters(arithmetic, self.call):
            return self.call.expected.loosest()
        return self.call.oracle.expect(program, arithmetic).loosest()


def _matters(arithmetic: Arithmetic, call: Call) -> bool:
    """Tells whether it can change the call's result, whose bounds may take seconds to redo."""
    if call.oracle.is_exact:
        return arithmetic != USUAL
    ops = call.expected.aten
    has_a_scan = any(spec_of(op).is_scan for op in ops)
    return (arithmetic.casts_to_float32 and "_to_copy" in ops) or (
        arithmetic.rounds_partial_sums and has_a_scan
    )


def as_declared(call: Call, declarations: Declarations, *, is_copy: bool) -> Declared | None:
    """Gives None if no declaration changes what this call must give."""
    key = as_declared, is_copy
    if key not in call.memo or call.memo[key][0] is not declarations:
        try:
            call.memo[key] = declarations, _as_declared(call, declarations, is_copy)
        except Unjudgeable:
            call.memo[key] = declarations, None
    declared: Declared | None = call.memo[key][1]
    return declared


def _as_declared(call: Call, declarations: Declarations, is_copy: bool) -> Declared | None:
    rules = _rules_for(call, declarations)
    rules = {name: rule for name, rule in rules.items() if not (is_copy and rule.spares_copies)}
    tolerance = next((t for t in declarations.tolerances if t.covers(call.op, call.dtypes)), None)
    if not (rules or tolerance):
        return None
    oracle: Oracle = _Loosest(call)
    expected, names = oracle.expect(call.program), []
    for name, rule in rules.items():
        oracle = DeviatingOracle(oracle, rule)
        try:
            before, expected = expected, oracle.expect(call.program)
        except InvalidCall:
            if_accepted = rule.if_accepted(expected) if rule.if_accepted else None
            return Declared((name,), MUST_RAISE, if_accepted)
        if not expected.same_as(before):
            names.append(name)
    if tolerance:
        expected = with_tolerance(expected, tolerance.ulp)
        names.append(f"tolerance: {tolerance.name}")
    return Declared(tuple(names), expected) if names else None


def accepting_invalid(call: Call, declarations: Declarations) -> list[str]:
    """Lists the deviations by which the device accepts this invalid call."""
    rules = _rules_for(call, declarations).items()
    return [name for name, rule in rules if rule.accepts_invalid(call.program)]


def _rules_for(call: Call, declarations: Declarations) -> dict[str, DeviationRule]:
    names = {deviation.name for deviation in declarations.deviations}
    exact_op = call.op if call.oracle.is_exact else ""
    return {
        n: rule for n, rule in RULES.items() if n in names and rule.concerns(exact_op, call.program)
    }
