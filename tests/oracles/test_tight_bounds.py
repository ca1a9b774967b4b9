"""Bounds follow the terms that an element really sums, and judge a result's errors together."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from conformance.engine.judge import Actual, compare
from conformance.oracles.call import call_of, gradient_call_of
from conformance.oracles.reference import ReferenceOracle
from conformance.oracles.reference.bounds import most_outside
from conformance.program.building import ProgramBuilder
from conformance.suites.common.families import exactly_summable
from conformance.torchapi.dtypes import numbers

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rand(*shape, dtype=torch.float32, low=-2.0, high=2.0):
    return (torch.rand(shape) * (high - low) + low).to(dtype)


def loosest(function, *args, making=call_of, **kwargs):
    call = making(function, args, kwargs, "op", ReferenceOracle(), ProgramBuilder())
    return call.expected.loosest()


def difference(result, part):
    return compare(Actual(result.dtype, tuple(result.shape), numbers(result)), part)


def exact(function, *args):
    return function(*(each.double() if torch.is_tensor(each) else each for each in args))


def relative_width(part):
    low, high = part.values.low, part.values.high
    return np.median((high - low) / np.abs(high + low))


@pytest.mark.parametrize(
    ("function", "shapes", "options"),
    [
        (torch.softmax, [(4,)], [-1]),
        (torch.cumsum, [(4,)], [-1]),
        (F.layer_norm, [(8,)], [[8]]),
        (F.avg_pool1d, [(1, 6)], [3]),
        (lambda x: F.conv1d(x, torch.tensor([[[0.5, 1.5, 0.3]]])), [(1, 6)], []),
        (lambda x, y: F.mse_loss(x, y, reduction="none"), [(4,), (4,)], []),
    ],
)
def test_a_batch_does_not_widen_the_bound(function, shapes, options):
    def width(batch):
        tensors = [rand(batch, *shape, low=0.5) for shape in shapes]
        return relative_width(loosest(function, *tensors, *options).parts[0])

    assert width(2**13) < 1.5 * width(16)


def test_a_sum_of_a_million_random_terms_is_held_to_a_thousandth():
    terms = rand(2**20, low=0)
    (part,) = loosest(torch.sum, terms).parts
    one_by_one = torch.tensor(np.add.accumulate(terms.numpy())[-1])
    assert difference(one_by_one, part) is None
    assert difference(terms.sum() * 0.999, part)


@pytest.mark.parametrize(
    "terms",
    [torch.full((2**18,), 0.1), torch.cat([torch.tensor([3e7]), torch.full((2**14,), 0.9)])],
    ids=["equal", "swamped"],
)
def test_terms_that_really_drift_get_room_for_it(terms):
    (part,) = loosest(torch.sum, terms).parts
    one_by_one = torch.tensor(np.add.accumulate(terms.numpy())[-1])
    assert abs(one_by_one / terms.double().sum() - 1) > 4e-4
    assert difference(one_by_one, part) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("op", ["sum", "mean", "dot"])
def test_runs_of_equal_terms_that_cancel_leave_their_drift(op, dtype):
    for _ in range(5):
        levels = torch.randn(4, dtype=dtype)
        levels[-1] = -0.99 * levels[:-1].sum()
        terms = levels.repeat_interleave(5000)
        operands = (terms, torch.ones_like(terms)) if op == "dot" else (terms,)
        (part,) = loosest(getattr(torch, op), *operands).parts
        one_by_one = torch.tensor(np.add.accumulate(terms.numpy())[-1])
        divisor = len(terms) if op == "mean" else 1
        assert difference(one_by_one / divisor, part) is None
        assert difference(terms[:-64].sum() / divisor, part)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BF16])
def test_a_sum_that_is_exact_in_any_order_may_lose_no_term(dtype):
    terms = exactly_summable((2**18,), 0, dtype)
    (part,) = loosest(torch.sum, terms).parts
    assert part.is_unique
    assert difference(terms.sum(), part) is None
    assert difference(terms[:-1].sum(), part)


def test_whole_numbers_that_outgrow_the_dtype_may_round():
    assert not loosest(torch.sum, torch.ones(300, dtype=BF16)).parts[0].is_unique
    assert not loosest(lambda x: x.exp().round().sum(), rand(9)).parts[0].is_unique


@pytest.mark.parametrize("factor", [1.012, 0.988])
@pytest.mark.parametrize(
    ("function", "shapes", "options"),
    [
        (F.conv2d, [(2, 3, 10, 10), (8, 3, 3, 3)], []),
        (F.layer_norm, [(32, 16)], [[16]]),
        (F.scaled_dot_product_attention, [(2, 2, 16, 16)] * 3, []),
    ],
)
def test_a_small_error_in_every_element_fails_in_bfloat16(function, shapes, options, factor):
    args = (*(rand(*shape, dtype=BF16) for shape in shapes), *options)
    (part,) = loosest(function, *args).parts
    wrong = (exact(function, *args) * factor).to(BF16)
    assert difference(function(*args), part) is None
    assert not part.values.misses(numbers(wrong)).any()  # No one element gives it away.
    assert ("too large" if factor > 1 else "too small") in difference(wrong, part).detail


def test_noise_that_is_far_above_rounding_fails():
    args = rand(64, 64, dtype=BF16), rand(64, 64, dtype=BF16)
    (part,) = loosest(torch.mm, *args).parts
    middle, reach = exact(torch.mm, *args), (part.values.high - part.values.low) / 2
    signs = torch.randint(2, middle.shape) * 2 - 1
    noisy = (middle + 0.75 * signs * torch.from_numpy(reach).view(64, 64)).to(BF16)
    assert "further off" in difference(noisy, part).detail


def test_an_error_that_the_elements_share_is_no_bias():
    def scaled_by_a_sum(x, terms):
        return x * terms.sum()

    x, terms = rand(500, dtype=BF16), torch.tensor([64, 0.25, 0.7, -63], dtype=BF16)
    stored_on_the_way = (terms[0] + terms[1] + terms[2]) + terms[3]
    assert abs(stored_on_the_way / terms.double().sum() - 1) > 0.1
    assert difference(x * stored_on_the_way, loosest(scaled_by_a_sum, x, terms).parts[0]) is None


def test_copies_of_one_element_count_once():
    rows = rand(1, 40, dtype=BF16).expand(500, 40)
    assert loosest(torch.sum, rows, 1).parts[0].typical == ()


@pytest.mark.parametrize("count", [42, 100, 1000, 4096])
def test_the_false_alarm_rate_is_as_stated(count):
    ways = sum(math.comb(count, outside) for outside in range(most_outside(count) + 1, count + 1))
    assert 0 < ways * 10**9 < 2**count


def test_a_loose_step_leaves_other_results_alone():
    def three_results(x, long):
        return long.sum(), x * x, x.flip(0)

    total, product, flipped = loosest(three_results, rand(9), rand(2**14, low=0)).parts
    assert relative_width(total) > 1e-5
    assert product.is_unique
    assert flipped.is_unique


def test_a_loose_step_reaches_a_result_through_a_view_and_through_a_number():
    def through_a_view(x, long):
        x = x.clone()
        x[:5].mul_(long.sum())
        return x

    for function in (through_a_view, lambda x, long: x * long.sum().item()):
        assert relative_width(loosest(function, rand(9), rand(2**14, low=0)).parts[0]) > 1e-5


def test_a_tensor_that_the_cpu_fills_unseen_is_replayed():
    arguments = rand(6, 2, 4).log_softmax(2), torch.ones(2, 2, dtype=torch.long), [6, 6], [2, 2]
    assert difference(F.ctc_loss(*arguments), loosest(F.ctc_loss, *arguments).parts[0]) is None


def test_the_gradient_of_a_bias_alone_is_judged():
    bias = rand(4).requires_grad_()
    expected = loosest(F.conv1d, rand(2, 3, 70), rand(4, 3, 3), bias, making=gradient_call_of)
    assert not expected.why_unjudged


def test_a_sum_that_is_taken_off_again_leaves_its_drift():
    """The gradient of a softmax for equal gradients is zero, but for the error of their sum."""
    y, gradient = torch.full((4000,), 1 / 4000), torch.full((4000,), 1.917)
    total = torch.tensor(np.add.accumulate((y * gradient).numpy())[-1])
    (part,) = loosest(torch._softmax_backward_data, gradient, y, 0, torch.float32).parts
    assert difference(y * (gradient - total), part) is None
    assert difference(y * gradient * 0.01, part)


@pytest.mark.parametrize("low", [-2.0, 0.5])
def test_tf32_may_cut_every_operand_towards_zero(low):
    operands = rand(64, 512, low=low), rand(512, 64, low=low)
    cut = torch.mm(*((x.view(torch.int32) & -(2**13)).view(torch.float32) for x in operands))
    oracle = ReferenceOracle(operand_bits={"matmul": 11})
    call = call_of(torch.mm, operands, {}, "op", oracle, ProgramBuilder())
    (part,) = call.expected.loosest().parts
    assert difference(cut, part) is None
    assert difference(torch.mm(*operands) * 0.99, part)


def test_elements_that_are_as_good_as_zero_are_not_counted():
    """A float32 result is larger than their 1e-17, whatever its sign."""
    orthogonal = torch.linalg.qr(torch.randn(64, 64, dtype=torch.float64)).Q.float()
    (part,) = loosest(torch.mm, orthogonal, orthogonal.T).parts
    assert all(len(typical.positions) <= 64 for typical in part.typical)


def test_ldexp_may_take_its_power_in_the_exponents_dtype():
    arguments = torch.ones(1), torch.tensor([2.5]).half()
    assert difference(torch.tensor([5.65625]), loosest(torch.ldexp, *arguments).parts[0]) is None


@pytest.mark.parametrize("step", [-1, 1])
def test_repeated_values_share_the_error_of_an_earlier_step(step):
    """1 - tanh(x)² makes much of tanh's last bit, and two values of x have only two such errors."""
    x, gradient = torch.randint(1, 3, (2000,)).half(), rand(2000, dtype=torch.half)
    backward = torch.ops.aten.tanh_backward
    an_ulp_off = (x.tanh().view(torch.int16) + step).view(torch.half)
    (part,) = loosest(lambda x, gradient: backward(gradient, x.tanh()), x, gradient).parts
    assert difference(backward(gradient, an_ulp_off), part) is None


def test_repeated_values_share_the_error_of_a_step_that_is_not_pointwise():
    x, scale = torch.randint(2, (1, 2000)).half(), rand(2000, dtype=torch.half, low=1)
    an_ulp_off = (x.log_softmax(1).view(torch.int16) + 1).view(torch.half)
    (part,) = loosest(lambda x, scale: x.log_softmax(1).exp() * scale, x, scale).parts
    assert difference(an_ulp_off.exp() * scale, part) is None


def test_renorm_sums_all_but_its_dimension():
    x = torch.full((1, 5000), 1.3426114)
    norm = torch.tensor(np.add.accumulate(x.numpy()[0])[-1])
    assert difference(x / norm, loosest(torch.renorm, x, 1, 0, 1.0).parts[0]) is None


def test_a_size_is_not_rounded_as_a_scalar_is():
    """If it were, no replay would run, and a sum that cancels would get no room at all."""

    def total(x):
        return (torch.linspace(-1, 1, 1025, dtype=x.dtype) * x).sum()

    expected = loosest(total, torch.ones(1025, dtype=torch.float64))
    assert not expected.why_unjudged
    assert expected.parts[0].values.high[0] > 1e-15


def test_a_quotient_of_rounding_errors_is_not_judged():
    equal = torch.full((100,), 0.9589648878293451, dtype=torch.float64, requires_grad=True)
    assert "divides by" in loosest(torch.std, equal, making=gradient_call_of).why_unjudged
    assert not loosest(torch.std, rand(100).requires_grad_(), making=gradient_call_of).why_unjudged


def test_running_statistics_have_a_tight_bound():
    mean = rand(4, low=1)
    expected = loosest(F.batch_norm, rand(64, 4), mean, rand(4, low=1), None, None, True)
    bounds = expected.parts[1].values
    assert (bounds.high - bounds.low).max() < 1e-4


def test_the_reference_of_a_float16_convolution_avoids_onednn():
    """On some processors, this call would kill the process there."""
    x, weight = torch.ones(4, 6, 2, 1).half(), torch.ones(4, 3, 1, 1).half()
    assert loosest(F.conv2d, x, weight, None, 2, 1, (1, 2), 2).parts[0].shape == (4, 4, 2, 2)


def test_a_norm_whose_squares_overflow_is_not_judged():
    """The mean of these is 0 in one order of adding, and infinite in another."""
    huge = torch.tensor([[3e38, -3e38, 3e38, -3e38]])
    assert "overflows" in loosest(F.layer_norm, huge, [4]).why_unjudged
    assert not loosest(F.layer_norm, huge * 1e-25, [4]).why_unjudged


def test_in_a_list_only_the_floats_that_fit_no_integer_are_free():
    integers = [torch.zeros(1, dtype=torch.int32) for _ in range(2)]
    for last, is_open in (1.5, False), (math.nan, True):
        floats = [torch.ones(1), torch.tensor([last])]
        parts = loosest(torch._foreach_copy_, integers, floats).parts
        assert [part.free.all() for part in parts[-2:]] == [False, is_open]


def test_a_missing_tangent_is_bounded_and_does_not_crash():
    def tangent(x, y, direction):
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(x, direction)
            return torch.autograd.forward_ad.unpack_dual(torch.sub(dual, y, alpha=3).sin()).tangent

    assert not loosest(tangent, rand(4), rand(4), rand(4)).why_unjudged


def test_a_list_is_written_even_if_no_bit_of_it_changes_on_the_cpu():
    assert len(loosest(torch._foreach_tan_, [torch.full((2,), 1e-10), rand(2)]).written) == 2
