"""An element that PyTorch leaves open has its own set of right answers, and frees no other."""

import math

import pytest
import torch
import torch.nn.functional as F

from conformance.declarations import Declarations
from conformance.engine.executors import Observation, Output
from conformance.engine.judge import judge
from conformance.oracles.call import call_of
from conformance.oracles.reference import ReferenceOracle
from conformance.program import helpers
from conformance.program.building import ProgramBuilder
from conformance.variations.variation import PLAIN

NAN, INF = math.nan, math.inf
T = torch.tensor


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def judgement_of(results, function, *args):
    call = call_of(function, args, {}, "op", ReferenceOracle(), ProgramBuilder())
    outputs = [Output(t.dtype, tuple(t.shape), t, t) for t in helpers.results_in(results)]
    return judge(call, PLAIN, Observation(outputs), Declarations())


def verdict(results, function, *args):
    judgement = judgement_of(results, function, *args)
    return "wrong" if judgement.difference else "unjudged" if judgement.unjudged else "right"


def with_one(tensor, value):
    tensor.view(-1)[tensor.numel() // 3] = value
    return tensor


@pytest.mark.parametrize("special", [NAN, INF])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("function", "shape", "other"),
    [
        (F.conv2d, (1, 2, 8, 8), lambda dtype: torch.randn(3, 2, 3, 3).to(dtype)),
        (F.layer_norm, (4, 16), lambda dtype: [16]),
        (F.group_norm, (2, 4, 8), lambda dtype: 2),
    ],
)
def test_what_is_not_finite_may_not_become_any_number(function, shape, other, dtype, special):
    args = with_one(torch.randn(shape).to(dtype), special), other(dtype)
    right = function(*args)
    assert verdict(right, function, *args) == "right"
    assert verdict(right.nan_to_num(INF, NAN, NAN), function, *args) == "right"
    for number in 12345, 0:
        assert verdict(right.nan_to_num(number, number, number), function, *args) == "wrong"


def test_a_kernel_may_skip_the_padding_that_a_nan_is_multiplied_by():
    x, weight = torch.randn(1, 1, 4, 4), torch.randn(1, 1, 3, 3)
    weight[0, 0, 0, 0] = NAN
    args = x, weight, None, 1, 1
    skipping = F.conv2d(x, weight.nan_to_num(0), padding=1)
    assert verdict(skipping, F.conv2d, *args) == "wrong"
    skipping[..., 1:, 1:] = NAN
    assert verdict(skipping, F.conv2d, *args) == "right"


@pytest.mark.parametrize(
    ("function", "x", "right", "wrong"),
    [
        (lambda x: (x * x) / x, 300, [INF, 300], [-7, 0, NAN, -INF]),
        (lambda x: (x * x) / (x * x), 300, [NAN, 1, INF, 0], [-7, 2]),
        (lambda x: x / (x * x) + 1 / x, 300, [1 / 300, 2 / 300], [0, 1, INF]),
        (F.gelu, -INF, [NAN, 0], [-7, 1]),
    ],
)
def test_an_overflow_has_few_right_answers(function, x, right, wrong):
    verdicts = [verdict(T([y]).half(), function, T([x]).half()) for y in (*right, *wrong)]
    assert verdicts == ["right"] * len(right) + ["wrong"] * len(wrong)


def test_a_complex_nan_may_not_become_a_number():
    z = T([complex(NAN, 1), 1j])
    right = z.exp()
    assert verdict(right, torch.exp, z) == "right"
    assert verdict(torch.stack([T(5 + 5j), right[1]]), torch.exp, z) == "wrong"


def pooling_gradient(window, stride):
    return lambda x, upstream: helpers.gradients(
        lambda x: F.max_pool2d(x, window, stride), [x], [upstream]
    )


def test_equal_values_in_different_windows_are_no_tie():
    x, upstream, function = torch.randn(1, 4, 4), torch.randn(1, 2, 2), pooling_gradient(2, 2)
    x[0, 0, 0] = x[0, 3, 3] = 9
    (right,) = function(x, upstream)
    assert verdict(right, function, x, upstream) == "right"
    assert verdict(2 * right, function, x, upstream) == "wrong"


def test_a_gradient_may_go_to_any_tied_place_and_to_no_other():
    x, upstream, function = T([[[5.0, 1], [2, 5]]]), T([[[3.0]]]), pooling_gradient(2, 2)
    gradients = [[3.0, 0, 0, 0], [0.0, 0, 0, 3], [0.0, 3, 0, 0], [6.0, 0, 0, 0]]
    verdicts = [verdict(T(each).view(1, 2, 2), function, x, upstream) for each in gradients]
    assert verdicts == ["right", "right", "wrong", "wrong"]


def test_ties_in_windows_that_overlap_free_only_the_tied_places():
    x, upstream, function = torch.randn(1, 9, 9), torch.randn(1, 7, 7), pooling_gradient(3, 1)
    x[0, 1, 1] = x[0, 1, 2] = 9
    (last_wins,) = function(x.flip(1, 2), upstream.flip(1, 2))
    judgement = judgement_of(last_wins.flip(1, 2), function, x, upstream)
    assert (judgement.difference, judgement.free_elements) == (None, 2)
    assert verdict(2 * last_wins.flip(1, 2), function, x, upstream) == "wrong"


@pytest.mark.parametrize(
    "write",
    [
        lambda x, at, new: x.index_copy(0, at, new),
        lambda x, at, new: x.index_put([at], new),
        lambda x, at, new: x.scatter(0, at, new),
        lambda x, at, new: x.put(at, new),
        lambda x, at, new: x.index_put([at], new).view(10, 100).clone().flatten(),
    ],
)
def test_two_writes_leave_one_of_their_values_and_all_else_as_it_was(write):
    args = x, _, _ = torch.randn(1000), T([1, 1]), T([7.0, 8.0])
    ends = [x.index_fill(0, T(1), value) for value in (7, 8, 7.5, x[1])]
    results = [*ends, ends[0][:1], torch.zeros(1000).index_fill(0, T(1), 8)]
    assert [verdict(each, write, *args) for each in results] == ["right"] * 2 + ["wrong"] * 4


def test_a_tied_index_leads_to_an_equal_value():
    x = T([2.0, 1, 2, 0])
    orders = [3, 1, 0, 2], [3, 1, 2, 0], [1, 3, 0, 2], [3, 1, 1, 2]
    assert [verdict(T(each), torch.argsort, x) for each in orders] == ["right"] * 2 + ["wrong"] * 2


def test_a_product_that_overflows_on_the_way_frees_no_other_row():
    args = T([[0.0, 1e30, 1e30], [1, 2, 3]]), 1
    results = [NAN, 6.0], [0.0, 6.0], [5.0, 6.0], [NAN, 7.0]
    assert [verdict(T(y), torch.prod, *args) for y in results] == ["right"] * 2 + ["wrong"] * 2


def test_a_float_that_fits_no_integer_frees_one_element_and_is_counted():
    def cast(x):
        return x.to(torch.uint8) + 1

    x = T([-3.0, 5.0])
    judgement = judgement_of(T([77, 6], dtype=torch.uint8), cast, x)
    assert (judgement.difference, judgement.unjudged, judgement.free_elements) == (None, None, 1)
    assert verdict(T([77, 7], dtype=torch.uint8), cast, x) == "wrong"


def test_a_singular_matrix_frees_no_other_of_its_batch():
    matrices = T([[[0.3, 0.7], [0.3, 0.7]], [[2.0, 0], [0, 1]]])
    assert verdict(T([-17.0, math.log(2)]), torch.logdet, matrices) == "right"
    assert verdict(T([-17.0, 1.0]), torch.logdet, matrices) == "wrong"


@pytest.mark.parametrize(
    "function",
    [lambda x: (x - x.mean(1, True)) / x.std(1, keepdim=True), lambda x: F.layer_norm(x, [100])],
)
@pytest.mark.parametrize("flat", [0.9589648878293451, 30000.1])
def test_a_flat_row_frees_no_other(function, flat):
    x = torch.randn(4, 100)
    x[0] = flat
    result = function(x)
    assert verdict(result, function, x) != "wrong"
    result[2] *= 1.05
    assert verdict(result, function, x) == "wrong"


def test_a_random_result_frees_neither_its_shape_nor_another_result():
    def function(x):
        return F.dropout(x), x * 2

    x = torch.randn(9)
    assert verdict([x * 99, x * 2], function, x) == "right"
    assert verdict([x, x * 3], function, x) == "wrong"
    assert verdict(x, F.dropout, x) == "unjudged"
    assert verdict(x[:1], F.dropout, x) == "wrong"


def test_a_script_accepts_what_the_judge_does():
    low, others = T([8.0, 1.0]), (T([0]), T([7.0]), T([7.0]))
    helpers.assert_within("result", T([7.0, 1.0]), low, others=others)
    with pytest.raises(helpers.Mismatch, match=r"is 7\.5, expected 8\.0 or 7\.0"):
        helpers.assert_within("result", T([7.5, 1.0]), low, others=others)


def test_a_sort_may_not_return_one_tied_index_twice():
    values = T([1.0, 1.0, 2.0])
    assert verdict((values, T([1, 0, 2])), torch.sort, values) == "right"
    assert verdict((values, T([1, 1, 2])), torch.sort, values) == "wrong"
    assert verdict((T([2.0, 1.0, 1.0]), T([2, 0, 0])), torch.topk, values, 3) == "wrong"


def test_a_draw_reaches_what_the_op_writes_as_well_as_what_it_returns():
    def slopes(x):
        noise = torch.zeros_like(x)
        torch.ops.aten.rrelu_with_noise(x, noise, training=True)
        return noise, x * 2

    x = -torch.ones(4)
    assert verdict((torch.full((4,), 0.2), x * 2), slopes, x) == "right"
    assert verdict((torch.full((4,), 0.2), x * 3), slopes, x) == "wrong"
