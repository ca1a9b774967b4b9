"""Recipes for pointwise ops. OpInfo lists most of them, with their domains."""

from typing import Any

import torch

from conformance.suites.opinfo.database import Domain, entries, entries_named
from conformance.suites.opinfo.exceptions import LEFT_OUT
from conformance.suites.pairwise.draw import (
    NEXT_TO_NOTHING,
    RECIPES,
    Arguments,
    Draw,
    Shape,
    arguments,
    recipe,
)

# The cast suite has the first, and the others reach the kernels of ops that are here already.
_COVERED_ELSEWHERE = """
    bfloat16 bool byte cdouble cfloat chalf char double float half int long short
    __radd__ __rand__ __rdiv__ __rmod__ __rmul__ __ror__ __rpow__ __rsub__ __rxor__
    conj imag positive real special.polygamma true_divide"""
_DIVISIONS = ("div", "floor_divide", "fmod", "remainder")


def _within(draw: Draw, shape: Shape, domain: Domain) -> torch.Tensor:
    low, high = domain
    if low is None and high is None:
        return draw.tensor(shape)
    # Functions have poles at the ends of their domains, which the elementwise suite visits.
    margin = 1 / 16 if draw.is_inexact else 0
    low = -4 if low is None else low + margin
    return draw.between(shape, low, low + 6 if high is None else high - margin)


@recipe("""F.celu F.elu F.gelu F.hardshrink F.hardswish F.hardtanh F.leaky_relu F.softplus
    F.softshrink nan_to_num""")  # fmt: skip
def unary(draw: Draw) -> Arguments:
    return arguments(_within(draw, draw.shape(), entries_named(draw.op)[0].domains[0]))


def binary(draw: Draw) -> Arguments:
    entry = entries_named(draw.op)[0]
    shape = draw.shape()
    shapes = [shape, draw.broadcastable("other", shape)]
    if shapes[0] != shapes[1] and draw.flag("the first is broadcast"):
        shapes.reverse()
    first, second = (_within(draw, *each) for each in zip(shapes, entry.domains, strict=True))
    if "shift" in draw.op:  # By a negative count, or by the width or more, is undefined.
        second = draw.between(shapes[1], 0, 7)
    elif "polynomial" in draw.op:  # Its recurrence rounds once for each degree.
        second = draw.between(shapes[1], -1, 9)
    elif draw.op in _DIVISIONS and not draw.is_inexact:
        second = second.masked_fill(second == 0, 1)
    elif (
        kind := draw.one_of("other operand", "the first", "of another dtype", *range(4))
    ) == "the first":
        return arguments(first, first if entry.domains[0] == entry.domains[1] else second)
    elif kind == "of another dtype":
        second = draw.in_another_dtype(second)
    if entry.takes_a_scalar and not shapes[1] and draw.flag("a Python scalar"):
        return arguments(first, second.item())
    return arguments(first, second)


@recipe("polygamma")
def polygamma(draw: Draw) -> Arguments:
    return arguments(draw.one_of("n", 0, 1, 2, 3), draw.between(draw.shape(), 1, 6))


@recipe("mvlgamma")
def mvlgamma(draw: Draw) -> Arguments:
    return arguments(draw.between(draw.shape(), 3, 9), draw.one_of("p", 1, 2, 5))


@recipe("round")
def rounding(draw: Draw) -> Arguments:
    decimals = draw.one_of("decimals", None, 0, 1, -1) if draw.is_inexact else None
    options = {} if decimals is None else {"decimals": decimals}
    return arguments(draw.tensor(draw.shape()), **options)


@recipe("F.threshold")
def threshold(draw: Draw) -> Arguments:
    return arguments(draw.tensor(draw.shape()), draw.one_of("threshold", 0, 1), draw.scalar())


@recipe("F.rrelu")
def rrelu(draw: Draw) -> Arguments:
    return arguments(draw.tensor(draw.shape()), training=False)


@recipe("F.prelu")
def prelu(draw: Draw) -> Arguments:
    shape = draw.shape()
    channels = shape[1] if len(shape) > 1 and draw.flag("a weight for each channel") else 1
    return arguments(draw.tensor(shape), draw.tensor(channels))


@recipe("clamp")
def clamp(draw: Draw) -> Arguments:
    shape = draw.shape()
    bounds: dict[str, Any] = {"min": draw.one_of("min", 0, 2), "max": draw.one_of("max", 1, 3)}
    if draw.is_inexact and draw.one_of("the bounds nearly meet", *range(4)) == 0:
        bounds = {"min": 1.0, "max": 1 + NEXT_TO_NOTHING}
    if draw.flag("tensors for bounds"):
        bounds = {name: draw.wide(draw.broadcastable(name, shape)) for name in bounds}
        if draw.one_of("mixed dtypes", *range(3)) == 0:
            bounds = {name: draw.in_another_dtype(bound) for name, bound in bounds.items()}
    bounds.pop(draw.one_of("left out", "neither", "min", "max"), None)
    return arguments(draw.wide(shape), **bounds)


@recipe("addcmul addcdiv lerp")
def three_operands(draw: Draw) -> Arguments:
    shape = draw.shape()
    first, second = draw.tensor(shape), draw.tensor(draw.broadcastable("second", shape))
    if draw.op == "lerp" and draw.flag("a Python scalar"):
        return arguments(first, second, draw.one_of("weight", 0, 0.25, 0.5, 1, 3))
    third = draw.between(draw.broadcastable("third", shape), 0.25, 3)
    if draw.one_of("mixed dtypes", *range(4)) == 0:
        # A 0-dim tensor counts for less, so it may have another dtype where others may not.
        third = draw.in_another_dtype(third if draw.op != "lerp" else third.new_ones(()))
    return arguments(first, second, third)


@recipe("where")
def where(draw: Draw) -> Arguments:
    shape = draw.shape()
    condition = draw.mask("condition", draw.broadcastable("condition", shape))
    chosen = draw.junk(draw.wide(shape), ~condition)
    other = draw.wide(draw.broadcastable("other", shape))
    is_mixed = draw.one_of("mixed dtypes", *range(4)) == 0
    return arguments(condition, chosen, draw.in_another_dtype(other) if is_mixed else other)


@recipe("fill")
def fill(draw: Draw) -> Arguments:
    return arguments(draw.tensor(draw.shape()), draw.scalar())


def _add_the_rest_of_opinfo() -> None:
    for entry in entries().values():
        is_wanted = entry.name not in _COVERED_ELSEWHERE.split() and entry.name not in LEFT_OUT
        if entry.operands and is_wanted:
            RECIPES.setdefault(entry.name, unary if entry.operands == 1 else binary)


_add_the_rest_of_opinfo()
