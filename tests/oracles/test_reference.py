"""The oracle of any function accepts other correct algorithms, and rejects near misses."""

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from conformance.api import FLOAT8_DTYPES, FLOAT_DTYPES, InvalidCall
from conformance.oracles.call import call_of
from conformance.oracles.reference import ReferenceOracle
from conformance.program.building import ProgramBuilder
from conformance.suites.common.canonical import CANONICAL
from conformance.torchapi.dtypes import format_of, numbers, numpy_dtype

GENERATOR = torch.Generator().manual_seed(0)


def rand(*shape, dtype=torch.float32, low=-2.0, high=2.0):
    return (torch.rand(shape, generator=GENERATOR) * (high - low) + low).to(dtype)


def expected_of(function, *args, canonical=None, bits=None, **kwargs):
    oracle = ReferenceOracle(canonical=canonical, operand_bits=bits or {})
    return call_of(function, args, kwargs, "op", oracle, ProgramBuilder()).expected


def accepts(result, function, *args, **options):
    (part,) = expected_of(function, *args, **options).loosest().parts
    assert (result.dtype, result.shape) == (part.dtype, part.shape)
    return not part.values.misses(numbers(result)).any()


def ulps_up(x, count):
    for _ in range(count):
        x = torch.nextafter(x, torch.full_like(x, torch.inf))
    return x


def one_by_one(terms, dtype):
    return torch.tensor(np.add.accumulate(terms.numpy().astype(dtype))[-1].item())


@pytest.mark.parametrize("dtype", FLOAT_DTYPES + FLOAT8_DTYPES)
def test_the_formats_are_those_of_ml_dtypes(dtype):
    ours, theirs = format_of(dtype), ml_dtypes.finfo(numpy_dtype(dtype))
    due = theirs.nmant + 1, float(theirs.smallest_normal), float(theirs.max)
    assert (ours.precision, ours.smallest_normal, ours.largest) == due


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_moves_and_basic_arithmetic_allow_no_error(dtype):
    x, y = rand(50, dtype=dtype), rand(50, dtype=dtype)
    for function, args in ((torch.flip, (x, [0])), (torch.mul, (x, y)), (torch.add, (x, y))):
        assert accepts(function(*args), function, *args)
        assert not accepts(ulps_up(function(*args), 1), function, *args)


def test_the_sign_of_zero_counts_in_a_copy_and_not_in_a_maximum():
    zeros = torch.tensor([0.0, -0.0])
    assert not accepts(zeros, torch.flip, zeros, [0])
    assert accepts(zeros, torch.maximum, zeros, -zeros)


@pytest.mark.parametrize(
    ("dtype", "most", "too_many"), [(torch.float32, 15, 40), (torch.half, 1, 6)]
)
def test_a_math_function_may_be_a_few_ulp_off(dtype, most, too_many):
    x = rand(500, dtype=dtype)
    exact = x.double().exp().to(dtype)
    assert accepts(ulps_up(exact, most), torch.exp, x)
    assert accepts(torch.exp(x), torch.exp, x)
    assert not accepts(ulps_up(exact, too_many), torch.exp, x)


def test_a_sum_may_take_any_order_but_no_narrow_accumulator():
    for terms in (rand(20_000), rand(20_000, low=0), rand(20_000).sort().values):
        assert accepts(one_by_one(terms, np.float32), torch.sum, terms)
        assert not accepts(one_by_one(terms, np.float16), torch.sum, terms)


def test_equal_terms_may_all_round_the_same_way():
    terms = torch.full((2798,), 1.3426114)
    assert accepts(one_by_one(terms, np.float32), torch.sum, terms)
    assert not accepts(one_by_one(terms[5:], np.float32), torch.sum, terms)


def test_a_fused_multiply_add_is_as_good():
    x, y = rand(1000), rand(1000)
    z = -x * y  # All that is left is the product's rounding error.
    assert accepts((z.double() + x.double() * y.double()).float(), torch.addcmul, z, x, y)
    assert not accepts(torch.full((1000,), 1e-3), torch.addcmul, z, x, y)


def test_the_bound_follows_the_conditioning():
    x = rand(4, 100) + 10_000
    one_pass = x.square().mean(1) - x.mean(1).square()
    assert accepts((x - x.mean(1, keepdim=True)).square().mean(1), torch.var, x, 1, correction=0)
    assert not accepts(one_pass, torch.var, x, 1, correction=0)
    tame = rand(4, 100)
    assert not accepts(tame.var(1) * 1.001, torch.var, tame, 1)


@pytest.mark.parametrize(
    ("function", "switch", "shapes"),
    [(torch.mm, "matmul", [(8, 16), (16, 8)]), (F.conv1d, "convolution", [(2, 4, 9), (3, 4, 3)])],
)
def test_tf32_is_accepted_only_while_its_switch_is_on(function, switch, shapes):
    operands = [rand(*shape) for shape in shapes]
    result = function(*((x.view(torch.int32) & -(2**13)).view(torch.float32) for x in operands))
    other = {"matmul": "convolution", "convolution": "matmul"}[switch]
    assert accepts(result, function, *operands, bits={switch: 11})
    assert not accepts(result, function, *operands, bits={other: 11})


def test_each_stage_lies_within_the_next():
    outcome = expected_of(F.layer_norm, rand(5, 9), [9])
    while outcome.looser:
        inner, outcome = outcome.parts[0].values, outcome.looser()
        outer = outcome.parts[0].values
        assert (outer.low <= inner.low).all() and (inner.high <= outer.high).all()
    assert (outer.high - outer.low).max() < 1e-3


def test_what_only_the_cpus_formula_makes_of_an_extreme_is_free():
    lowest, negative = torch.tensor([-torch.inf]), torch.tensor([-90.0])
    assert accepts(torch.tensor([-0.0]), F.gelu, lowest, approximate="tanh")
    assert not accepts(torch.tensor([0.0]), F.gelu, torch.tensor([torch.nan]))
    assert accepts(negative * 2**-23, F.gelu, negative)  # As if erf were an ulp short of -1.
    assert accepts(-lowest, torch.pow, negative, 2**24 + 1)  # In float32 that power is even.
    assert not accepts(-lowest, torch.pow, negative, 101)


def test_a_huge_quotient_has_its_true_remainder():
    x, y = torch.full((32,), 1e308, dtype=torch.float64), torch.full((32,), 3e-9).double()
    assert accepts(torch.from_numpy(np.fmod(x.numpy(), y.numpy())), torch.fmod, x, y)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_an_image_that_is_resized_to_one_column_keeps_its_rows(mode):
    image, options = rand(2, 3, 4, 4), {"size": (3, 1), "mode": mode, "antialias": True}
    right = F.interpolate(image.contiguous(memory_format=torch.channels_last), **options)
    assert accepts(right.contiguous(), F.interpolate, image, **options)
    assert not accepts(right[:, :, :1].repeat(1, 1, 3, 1), F.interpolate, image, **options)


def test_an_argument_that_is_written_to_is_judged():
    outcome = expected_of(F.batch_norm, rand(4, 3), torch.zeros(3), torch.ones(3), training=True)
    assert outcome.written == ("running_mean", "running_var")
    assert len(outcome.parts) == 3
    assert expected_of(torch.Tensor.mul_, rand(3), 1).written == ("input",)  # Though unchanged.


@pytest.mark.parametrize(
    ("reason", "function", "args"),
    [
        ("random", F.dropout, (torch.ones(9),)),
        ("uninitialised", torch.empty_like, (torch.ones(3),)),
        ("singular", torch.logdet, (torch.tensor([[0.3, 0.7], [0.3, 0.7]]),)),
        ("does not fit", torch.Tensor.byte, (torch.tensor([-3.0]),)),
    ],
)
def test_what_pytorch_leaves_open_is_not_judged(reason, function, args):
    assert reason in expected_of(function, *args).loosest().why_unjudged


def test_a_choice_that_changes_nothing_is_judged():
    x = torch.tensor([2.0, 1.0, 2.0])
    assert accepts(torch.tensor([1.0, 2.0, 2.0]), torch.msort, x)
    assert accepts(torch.tensor([1, 0, 2]), torch.argsort, x, stable=True)
    assert not accepts(torch.tensor([1, 2, 0]), torch.argsort, x, stable=True)


@pytest.mark.parametrize(
    ("op", "args", "right", "wrong"),
    [
        ("sort", (), ([1, 2, 2], [1, 2, 0]), ([1, 2, 2], [1, 0, 0])),
        ("topk", (2,), ([2, 2], [2, 0]), ([2, 2], [2, 2])),
        ("kthvalue", (3,), (2, 0), (2, 1)),
        ("mode", (), (2, 0), (1, 1)),
        ("cummax", (0,), ([2, 2, 2], [0, 0, 0]), ([2, 2, 2], [0, 2, 2])),
    ],
)
def test_canonical_forms_take_any_ties_and_no_wrong_index(op, args, right, wrong):
    x = torch.tensor([2, 1, 2])

    def canonical(results):
        return [
            each.tolist() for each in CANONICAL[op](list(map(torch.as_tensor, results)), x, *args)
        ]

    assert canonical(right) == canonical(getattr(torch, op)(x, *args)) != canonical(wrong)


def test_a_call_that_the_cpu_rejects_is_invalid():
    with pytest.raises(InvalidCall, match="the CPU raised"):
        expected_of(torch.mm, torch.ones(2, 3), torch.ones(2, 3))


def test_a_widened_largest_norm_is_exact_so_its_gradient_keeps_its_conditioning():
    def gradient(x):
        leaf = x.detach().requires_grad_()
        return torch.autograd.grad(torch.renorm(leaf, torch.inf, 0, 0.5).sum(), leaf)[0]

    x = torch.ones(1, 1, dtype=torch.bfloat16)  # Two terms near 0.5 cancel, each with its rounding.
    assert accepts(gradient(x), gradient, x)
    assert not accepts(gradient(x) + 0.05, gradient, x)


def test_a_result_that_no_replay_reaches_is_not_judged():
    def cancels_behind_an_equality(x):
        is_same = x.exp() == x.exp()  # Until each is disturbed.
        return (x + 1e-7 - x) * is_same / is_same

    expected = expected_of(cancels_behind_an_equality, torch.ones(1)).loosest()
    assert "error is unknown" in expected.why_unjudged


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_16_bit_op_may_use_pytorchs_float32_kernel(dtype):
    x = torch.tensor([torch.inf, -torch.inf, 1.0, 2.0] * 8, dtype=dtype)
    assert accepts(F.gelu(x.float()).to(dtype), F.gelu, x)
    assert not accepts(F.gelu(x).index_fill(0, torch.tensor(2), torch.nan), F.gelu, x)
    assert not accepts(torch.full_like(x, torch.nan), torch.exp, x.abs() * torch.inf)


def test_an_overflow_on_the_way_settles_nothing_even_if_the_result_is_finite():
    def function(x):
        return x / (x * x * x).sqrt()

    x = torch.tensor([100.0, 2.0]).half()
    call = call_of(function, [x], {}, "op", ReferenceOracle(), ProgramBuilder())
    bounds = call.expected.loosest().parts[0].values
    assert not bounds.misses(function(x).double().numpy()).any()
    assert bounds.misses(torch.tensor([0.1, 0.0]).double().numpy()).tolist() == [False, True]
