"""Each oracle accepts what CPU torch gives, where that is right, and rejects near misses."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from conformance.api import (
    ALL_DTYPES,
    FLOAT_DTYPES,
    REAL_DTYPES,
    edge_values,
    every_value,
    rounding_ties,
    tensors,
)
from conformance.engine.judge import Actual, compare
from conformance.errors import InvalidCall
from conformance.oracles import deviations
from conformance.oracles.call import call_of
from conformance.oracles.exact.bincount import bincount
from conformance.oracles.exact.cast import cast
from conformance.oracles.exact.histc import histc
from conformance.oracles.exact.searchsorted import bucketize, searchsorted
from conformance.oracles.expected import Expected
from conformance.oracles.reference import ReferenceOracle
from conformance.program.building import ProgramBuilder
from conformance.torchapi.dtypes import format_of, numbers

T = torch.tensor
quick = settings(max_examples=100, derandomize=True, deadline=None, database=None)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def accepts(expected, result):
    result = result if torch.is_tensor(result) else T(result, dtype=expected.dtype)
    return compare(Actual(result.dtype, tuple(result.shape), numbers(result)), expected) is None


@pytest.mark.parametrize("source", ALL_DTYPES, ids=str)
def test_cast_accepts_the_cpu(source):
    is_small = source.itemsize <= 2 and source != torch.bool
    x = every_value(source) if is_small else edge_values(source)
    assert [target for target in ALL_DTYPES if not accepts(cast(x, target), x.to(target))] == []


@pytest.mark.parametrize("target", [torch.float16, torch.bfloat16], ids=str)
def test_ties_have_one_answer_and_it_is_the_cpus(target):
    ties = rounding_ties(torch.float32, target)
    finite = int(every_value(target).isfinite().sum())
    assert len(ties) == 3 * finite
    assert cast(ties, target).is_unique
    assert accepts(cast(ties, target), ties.to(target))


@quick
@given(st.integers(-(2**63), 2**63 - 1), st.sampled_from(FLOAT_DTYPES[1:]))
def test_integers_round_to_the_nearest(value, dtype):
    form = format_of(dtype)
    rounded = form.round(np.array([value]))
    assert (
        abs(Fraction(rounded[0]) - value) <= Fraction(form.spacing(np.array([float(value)]))[0]) / 2
    )


@pytest.mark.parametrize(
    ("x", "dtype", "right", "wrong"),
    [
        (T([3.14]), torch.bfloat16, [3.140625], [3.125]),
        (T([1 + 2**-11 + 2**-30], dtype=torch.float64), torch.float16, [1, 1 + 2**-10], [1.002]),
        (T([2**60 + 2**36 + 1]), torch.float32, [2.0**60 + 2**37], [2.0**60]),
        (T([-0.0]), torch.float16, [-0.0], [0.0]),
        (T([math.nan]), torch.float16, [math.nan], [0.0, math.inf]),
        (T([65520.0]), torch.float16, [math.inf], [65504, math.nan]),
        (T([300.0]), torch.uint8, [44, 255, 0], []),
        (T([255.9]), torch.uint8, [255], [0]),
        (T([-0.9]), torch.uint8, [0], [255]),
        (T([300]), torch.uint8, [44], [255]),
        (T([1j]), torch.bool, [True], [False]),
    ],
)
def test_cast_bounds(x, dtype, right, wrong):
    assert [v for v in right + wrong if accepts(cast(x, dtype), [v])] == right


def test_a_bool_must_be_0_or_1():
    assert not accepts(cast(T([2]), torch.bool), T([2], dtype=torch.uint8).view(torch.bool))


@quick
@given(tensors(REAL_DTYPES, ndim=1), st.integers(1, 5), st.integers(0, 7))
def test_bincount_accepts_the_cpu_in_either_order(weights, bins, minlength):
    x = torch.arange(len(weights)) % bins
    expected = bincount(x, weights, minlength)
    assert accepts(expected, torch.bincount(x, weights, minlength))
    assert accepts(expected, torch.bincount(x.flip(0), weights.flip(0), minlength))
    assert accepts(bincount(x, None, minlength), torch.bincount(x, None, minlength))


def test_bincount_bounds():
    x = torch.zeros(3, dtype=torch.int64)
    ordered = bincount(x, T([2.0**24, 1, 1]))
    assert [accepts(ordered, [2.0**24 + n]) for n in (0, 2, 8)] == [True, True, False]
    many = bincount(torch.zeros(60_000, dtype=torch.int64), torch.ones(60_000))
    assert [accepts(many, [total]) for total in (60_000, 59_999)] == [True, False]
    assert not accepts(bincount(x, T([1, 2, 3])), T([6]))


FORMULAS = [
    lambda x, bins, low, high: (x - low) * bins / (high - low),
    lambda x, bins, low, high: (x - low) / (high - low) * bins,
    lambda x, bins, low, high: (x - low) / ((high - low) / bins),
    lambda x, bins, low, high: (x - low) * (bins / (high - low)),
    lambda x, bins, low, high: (
        torch.bucketize(x, torch.linspace(low, high, bins + 1, dtype=x.dtype), right=True) - 1
    ),
]


@quick
@given(
    st.sampled_from([torch.float32, torch.float64]),
    st.integers(1, 130),
    st.integers(-1000, 1000),
    st.integers(1, 1000),
    st.sampled_from([1, 8, 10]),
)
def test_histc_accepts_the_cpu_and_every_usual_formula(dtype, bins, start, width, scale):
    low, high = start / scale, (start + width) / scale
    x = torch.linspace(low, high, 2 * bins + 1, dtype=torch.float64).to(dtype)
    x = torch.cat([x, x.nextafter(x + 1), x.nextafter(x - 1)])
    expected = histc(x, bins, low, high)
    assert accepts(expected, torch.histc(x, bins, low, high))
    ends = T(low, dtype=dtype), T(high, dtype=dtype)
    inside = x[(x >= ends[0]) & (x <= ends[1])]
    for formula in FORMULAS:
        chosen = formula(inside, bins, *ends).long().clamp(0, bins - 1)
        assert accepts(expected, torch.bincount(chosen, minlength=bins).to(dtype))


def test_histc_bounds():
    exact = histc(T([0.0, 1, 2, 4]), 4, 0, 4)
    assert accepts(exact, [1, 1, 1, 1])
    assert not accepts(exact, [2, 1, 0, 1])
    edge = histc(T([0.3]), 10, 0, 1)
    counts = {(1, 0): True, (0, 1): True, (1, 1): False, (0, 0): False}
    assert {pair: accepts(edge, [0, 0, *pair, *[0] * 6]) for pair in counts} == counts


@pytest.mark.parametrize(
    ("x", "bins", "low", "high"),
    [
        (torch.ones(3000).half(), 1, 0, 2),
        (torch.arange(128).half(), 128, 0, 127),
        (T([1e38, 2e38, 3e38]), 4, 0, 3.2e38),
    ],
)
def test_histc_rejects_the_cpus_bugs(x, bins, low, high):
    torch.set_num_threads(1)  # Each thread's count stalls on its own.
    expected = histc(x, bins, low, high)
    assert not accepts(expected, torch.histc(x, bins, low, high))
    assert accepts(expected, torch.histc(x.double(), bins, low, high).to(x.dtype))


@quick
@given(tensors(REAL_DTYPES), tensors(REAL_DTYPES, ndim=1), st.booleans(), st.booleans())
def test_searches_accept_the_cpu(x, boundaries, right, in_order):
    sorter = boundaries.argsort()
    assert accepts(
        searchsorted(boundaries, x, right=right, sorter=sorter),
        torch.searchsorted(boundaries, x, right=right, sorter=sorter),
    )
    boundaries = boundaries[sorter] if in_order else boundaries
    expected = bucketize(x, boundaries, right=right)
    assert accepts(expected, torch.bucketize(x, boundaries, right=right))


def test_search_bounds():
    tie = bucketize(T([2.0, math.nan]), T([1.0, 2, 3]))
    assert [accepts(tie, r) for r in ([1, 3], [2, 3], [1, 0])] == [True, False, False]
    unsorted = bucketize(T([3]), T([3, 1, 2]))
    assert [accepts(unsorted, [r]) for r in (0, 3, 4)] == [True, True, False]
    assert unsorted.freedoms[0].choice(np.array([3])) == "binary search"


def test_int64_and_floats_are_ordered_exactly_with_no_long_double(monkeypatch):
    monkeypatch.setattr(np, "longdouble", np.float64)  # As on Windows and Apple silicon.
    for edge in (2.0**53, -(2.0**62), 2.0**62):
        values = T([int(edge) - 1, int(edge), int(edge) + 1])
        found = bucketize(values, T([edge], dtype=torch.float64))
        assert accepts(found, [0, 0, 1])
        assert not accepts(found, [1, 0, 1])


def as_declared(name, function, *args):
    call = call_of(function, args, {}, "op", ReferenceOracle(), ProgramBuilder())
    return deviations.DeviatingOracle(call.oracle, deviations.RULES[name]).expect(call.program)


@pytest.mark.parametrize(
    ("name", "x", "dtype", "right", "wrong"),
    [
        ("saturates-float-overflow", T([1e6]), torch.float16, T([65504.0]).half(), T([1.0]).half()),
        ("flushes-subnormals", T([1e-6]), torch.float16, T([0.0]).half(), T([1e-4]).half()),
        ("narrows-64-bit-types", T([2**32 + 5]), torch.float64, T([5.0]), T([2.0**32])),
        ("float64-cast-gives-float32", T([1]), torch.float64, T([1.0]), T([2.0])),
    ],
)
def test_a_deviation_is_itself_checked(name, x, dtype, right, wrong):
    (declared,) = as_declared(name, torch.Tensor.to, x, dtype).parts
    assert not accepts(cast(x, dtype), right)
    assert accepts(declared, right)
    assert not accepts(declared, wrong)


def test_a_declared_error_and_a_tolerance():
    with pytest.raises(InvalidCall):
        as_declared("bincount-length-is-minlength", torch.bincount, T([1]))
    (wider,) = deviations.with_tolerance(Expected((cast(T([1.0]), torch.float16),)), 2).parts
    assert [accepts(wider, [1 + n * 2**-10]) for n in (2, 3)] == [True, False]
