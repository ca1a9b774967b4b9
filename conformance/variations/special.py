"""Puts values where kernels go wrong among a call's floats: many of them, or only one."""

import math
import zlib
from collections.abc import Iterable
from dataclasses import fields, replace
from typing import ClassVar

import torch

from conformance.devices import Adapter
from conformance.oracles.bad_value import BadValueOracle, can_follow_a_bad_value
from conformance.oracles.call import Call
from conformance.oracles.reference import ReferenceOracle
from conformance.program.data import names_in
from conformance.torchapi.dtypes import FLOAT_DTYPES, bits_of
from conformance.variations.axis import Axis
from conformance.variations.variation import Choice

_MANY = {
    "nan": (math.nan,),
    "infinite": (math.inf, -math.inf),
    "zero": (-0.0, 0.0),
    "large": (100.0, -100.0),  # Its exponential overflows float32.
}
_ONE = {"nan": math.nan, "infinity": math.inf, "minus_infinity": -math.inf}
_ROWS = {"nan_rows": math.nan, "masked_rows": -math.inf}
_MOST_TENSORS = 3


class SpecialValuesAxis(Axis):
    """Some elements of each float tensor are replaced, or as in `nan_in_grad`, one of one."""

    subject = "special"
    needs = ()
    turns = 3
    phrases: ClassVar = {
        "nan": "some values are NaN",
        "infinite": "some values are infinite",
        "zero": "some values are zero",
        "large": "some values are as large as 100",
        "nan_rows": "the first row along each dimension is all NaN",
        "masked_rows": "the first row along each dimension is all minus infinity",
    }

    def choices(self, call: Call, adapter: Adapter) -> Iterable[Choice]:
        if not _is_settled(call):
            return []
        has_floats = any(t.is_floating_point() for t in call.program.values.values())
        return [Choice(self.subject, name) for name in _MANY if has_floats]

    def extremes(self, call: Call, adapter: Adapter) -> Iterable[Choice]:
        rows = [Choice(self.subject, name) for name in _ROWS if self.choices(call, adapter)]
        return [*self.of_one_element(call), *rows]

    @classmethod
    def of_one_element(cls, call: Call) -> list[Choice]:
        names = _tensors_for_one(call)[:_MOST_TENSORS]
        return [Choice(cls.subject, f"{value}_in_{name}") for name in names for value in _ONE]

    def is_possible(self, choice: Choice, call: Call) -> bool:
        if choice.value in _ROWS:
            return True
        values = call.program.values[choice.value.partition("_in_")[2]]
        return values.numel() > 1 and bool(values.isfinite().all())

    def changes_values(self, choice: Choice) -> bool:
        return True

    def change_values(self, call: Call, choice: Choice, adapter: Adapter) -> Call:
        if choice.value in _MANY:
            return _with_many(call, _MANY[choice.value])
        if choice.value in _ROWS:
            return _with_rows(call, _ROWS[choice.value])
        value, _, name = choice.value.partition("_in_")
        return _with_one(call, name, _ONE[value])

    def describe(self, choice: Choice) -> str:
        value, _, name = choice.value.partition("_in_")
        one = f"one element of `{name}` is {_ONE[value]}" if name else ""
        return self.phrases.get(choice.value, one)


def _is_settled(call: Call) -> bool:
    """Tells whether PyTorch says what any values give. It never does for a gradient.

    The suites of the ops that have exact oracles choose such values themselves.
    """
    is_defined = call.oracle.takes_any_values and not call.is_gradient
    return is_defined and call.expected.takes_any_values


def _tensors_for_one(call: Call) -> list[str]:
    """Names the floats that may get one bad value. Of a gradient's, only the incoming ones may."""
    if not (call.oracle.takes_any_values and isinstance(call.oracle, ReferenceOracle)):
        return []
    if not (_is_settled(call) or can_follow_a_bad_value(call.expected)):
        return []
    values = call.program.values
    names = names_in(call.program.call.args[2]) if call.is_gradient else values
    return [name for name in names if values[name].dtype in FLOAT_DTYPES and values[name].numel()]


def _with_many(call: Call, specials: tuple[float, ...]) -> Call:
    floats = {n: t for n, t in call.program.values.items() if t.is_floating_point()}
    changed = {}
    for position, (name, tensor) in enumerate(floats.items()):
        changed[name] = tensor.clone(memory_format=torch.contiguous_format)
        # Far enough apart that most results of a reduction still hold a number.
        flat, step = changed[name].view(-1), math.isqrt(tensor.numel()) * 2 + 3
        for turn, value in enumerate(specials):
            flat[position % 2 + turn * step :: step * 2] = value
    return call.with_program(call.program.with_values(changed))


def _with_rows(call: Call, special: float) -> Call:
    """Whichever dimension the op works along, one of its rows then holds no ordinary number."""
    name, tensor = next((n, t) for n, t in call.program.values.items() if t.is_floating_point())
    tensor = tensor.clone(memory_format=torch.contiguous_format)
    for dim in range(tensor.ndim):
        tensor[tuple(slice(None if each == dim else 1) for each in range(tensor.ndim))] = special
    return call.with_program(call.program.with_values({name: tensor}))


def _with_one(call: Call, name: str, special: float) -> Call:
    """Its place follows from the values, and is as often at an end as anywhere between."""
    tensor = call.program.values[name].clone(memory_format=torch.contiguous_format)
    if not tensor.isfinite().all():
        return call
    flat, checksum = tensor.view(-1), zlib.crc32(bits_of(tensor))
    place = (0, -1, checksum // 4, checksum // 4)[checksum % 4] % len(flat)
    oracle = call.oracle
    if not _is_settled(call):
        usual = {each.name: getattr(oracle, each.name) for each in fields(ReferenceOracle)}
        oracle = BadValueOracle(**usual, tensor=name, stand_in=float(flat[place]))
    flat[place] = special
    return replace(call, program=call.program.with_values({name: tensor}), oracle=oracle)
