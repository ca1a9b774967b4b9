"""Crosses each op's options, sizes, ranks and data with each other, and with layouts and forms.

The main dtype gets enough calls for most pairs of choices to meet. Each other dtype gets enough to
meet nearly every choice once.
"""

from functools import partial
from typing import Any

import pytest
import torch

from conformance.api import Device, function_named, is_asked_for
from conformance.inputs.covering import CoveringArray
from conformance.suites.pairwise import pointwise
from conformance.suites.pairwise.cases import Plan, names_of, op_of
from conformance.suites.pairwise.checks import check_gradients, check_values
from conformance.suites.pairwise.draw import FEW, LONG, RECIPES, Arguments, Draw, Lengths
from conformance.suites.pairwise.invalid import invalid_calls_like

pytestmark = pytest.mark.pairwise

# For each input dtype, a dtype of `out` that is no more precise than what the op computes in.
_OUT_DTYPES = {torch.float32: torch.float16, torch.int32: torch.float32}
_CAST_THEIR_RESULT = """add addcmul atan2 cos div eq erf exp floor_divide fmod ge log log1p
    logical_and logical_not lt maximum mul pow reciprocal remainder rsqrt sigmoid sin sqrt sub
    tanh"""
_ORDINARY, _EMPTY_OR_TINY = Lengths((7, 2), ()), Lengths((0, 1, 2), (0,))


def _only_the_main(dtypes: list[torch.dtype]) -> list[torch.dtype]:
    return dtypes[:1]


CALLS = Plan(name="test_calls")
MORE_CALLS = Plan(name="test_more_calls", lowest_level="exhaustive", rounds=(8, 8))
GRADIENTS = Plan(name="test_gradients", for_gradients=True)
LONG_AXIS = Plan(
    name="test_long_axis", dtypes=_only_the_main, lowest_level="standard", lengths=LONG
)
LONG_AXIS_GRADIENTS = Plan(
    name="test_long_axis_gradients",
    # The gradients of the others are made of ops that have a long axis in a case of their own.
    has_op=lambda key: key.startswith("nn.functional.") or "softmax" in key,
    dtypes=_only_the_main,
    lowest_level="standard",
    for_gradients=True,
    lengths=LONG,
)
OUT_OF_ANOTHER_DTYPE = Plan(
    name="test_out_of_another_dtype",
    has_op=lambda key: key in _CAST_THEIR_RESULT.split(),
    dtypes=lambda dtypes: [dtype for dtype in dtypes if dtype in _OUT_DTYPES],
    lowest_level="standard",
    lengths=FEW,
    rounds=(1, 1),
)
INVALID_CALLS = Plan(
    name="test_invalid_calls",
    has_op=lambda key: RECIPES[key] is not pointwise.unary,
    dtypes=_only_the_main,
)
_PLANS = (
    *(CALLS, MORE_CALLS, GRADIENTS, LONG_AXIS, LONG_AXIS_GRADIENTS),
    *(OUT_OF_ANOTHER_DTYPE, INVALID_CALLS),
)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    (plan,) = (each for each in _PLANS if each.name == metafunc.function.__name__)
    cases = []
    for key in sorted(RECIPES):
        names = names_of(key)
        for dtype, level in plan.cases(key) if is_asked_for(metafunc.config, *names) else ():
            if is_asked_for(metafunc.config, *names, level=level):
                marks = [pytest.mark.op(*names), pytest.mark.level(level)]
                cases.append(pytest.param(key, dtype, marks=marks))
    metafunc.parametrize(["op", "dtype"], cases)


def test_calls(device: Device, op: str, dtype: torch.dtype) -> None:
    CALLS.run(op, dtype, partial(check_values, device))


def test_more_calls(device: Device, op: str, dtype: torch.dtype) -> None:
    MORE_CALLS.run(op, dtype, partial(check_values, device))


def test_gradients(device: Device, op: str, dtype: torch.dtype) -> None:
    GRADIENTS.run(op, dtype, partial(check_gradients, device))


def test_long_axis(device: Device, op: str, dtype: torch.dtype) -> None:
    """Past 2^16, indices of 16 bits wrap, and a grid of threads needs another dimension."""
    LONG_AXIS.run(op, dtype, partial(check_values, device))


def test_long_axis_gradients(device: Device, op: str, dtype: torch.dtype) -> None:
    LONG_AXIS_GRADIENTS.run(op, dtype, partial(check_gradients, device))


def into(result: torch.Tensor, op: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(torch, op)(*args, **kwargs, out=result)


def test_out_of_another_dtype(device: Device, op: str, dtype: torch.dtype) -> None:
    def check_into(draw: Draw, call: Arguments) -> None:
        tensors = [each for each in call.args if torch.is_tensor(each)]
        if any(each.dtype != dtype for each in tensors):
            return  # It may then compute in a dtype that is narrower than `out`.
        shape = torch.broadcast_shapes(*(each.shape for each in tensors))
        result = torch.zeros(shape, dtype=_OUT_DTYPES[dtype])
        device.check(into, result, op, *call.args, **call.kwargs)

    OUT_OF_ANOTHER_DTYPE.run(op, dtype, check_into)


def test_invalid_calls(device: Device, op: str, dtype: torch.dtype) -> None:
    """A kernel that returns early for an empty tensor must still reject a wrong argument."""
    name = op_of(op)
    function, array = function_named(name), CoveringArray(f"{INVALID_CALLS.name} {op}")
    has_checked = False
    for lengths in (_ORDINARY, _EMPTY_OR_TINY, _EMPTY_OR_TINY):
        array.start_row()
        draw = Draw(array, name, dtype, lengths)
        call = RECIPES[op](draw)
        array.end_row()
        if invalid := invalid_calls_like(name, function, call):
            check_values(device, draw, call)
            has_checked = True
        for args, kwargs in invalid:
            device.check_raises(function, *args, **kwargs)
    if not has_checked:
        pytest.skip("it has no argument that the suite can make invalid")
