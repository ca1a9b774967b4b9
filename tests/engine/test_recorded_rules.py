"""In a model's calls, no size, saved result, choice of factors or random draw goes unjudged."""

import math
from dataclasses import replace

import pytest
import torch
from snapshots import judged, snapshot_of, verdict

from conformance.devices import torch_private
from conformance.engine.trial import not_checked
from conformance.errors import Gap, Unjudgeable
from conformance.oracles.kernel import parts
from conformance.oracles.kernel.snapshot import Snapshot

aten = torch.ops.aten
r = torch.randn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def one_nan(tensor):
    return tensor.put(torch.tensor(tensor.numel() // 3), torch.tensor(math.nan).to(tensor.dtype))


def test_the_gradient_of_stable_diffusions_group_norm_is_judged():
    x, weight, sizes = r(4, 320, 64, 64), r(320), (4, 320, 64 * 64, 32)
    _, *saved = aten.native_group_norm(x, weight, None, *sizes, 1e-5)
    op = aten.native_group_norm_backward.default
    snapshot = snapshot_of(op, r(x.shape), x, *saved, weight, *sizes, [True, False, False])
    assert verdict(snapshot) == "right"
    assert verdict(snapshot, 0, one_nan) == "wrong"


def test_a_large_result_that_cannot_be_cut_is_judged_by_some_elements(monkeypatch):
    monkeypatch.setattr(parts, "_LARGEST_RESULT", 1000)
    written = snapshot_of(aten.index_add_.default, r(300, 90), 0, torch.arange(50), r(50, 90))
    in_complex = snapshot_of(aten._fft_c2c.default, r(300, 64, dtype=torch.cfloat), [1], 0, True)
    for snapshot, key in (written, "self"), (in_complex, 0):
        assert verdict(snapshot) == "right"
        for bend in one_nan, torch.zeros_like, lambda y: y * 1.001:
            assert verdict(snapshot, key, bend) == "wrong"


def test_a_saved_result_whose_meaning_is_fixed_is_judged():
    loss = snapshot_of(aten.nll_loss_forward.default, r(6, 5), torch.arange(6) % 5, None, 1, -100)
    norm = snapshot_of(aten.native_batch_norm.default, r(8, 4) + 1, *[None] * 4, True, 0.1, 1e-5)
    assert verdict(loss) == verdict(norm) == "right"
    assert verdict(loss, 1, lambda total_weight: total_weight * 2) == "wrong"
    assert verdict(norm, 1, torch.zeros_like) == "wrong"
    assert verdict(norm, 2, lambda inverse: inverse**-2) == "right"  # Some save the variance.


def test_any_other_saved_result_is_judged_by_the_backward_pass():
    x = r(8, 4)
    _, mean, inverse = aten.native_batch_norm(x, *[None] * 4, True, 0.1, 1e-5)
    for factor, expected in (1, "right"), (1.02, "wrong"):
        arguments = r(8, 4), x, None, None, None, mean, inverse * factor, True, 1e-5
        op = aten.native_batch_norm_backward.default
        assert verdict(snapshot_of(op, *arguments, [True, False, False])) == expected


def test_the_gradients_of_a_vendors_batch_norm_are_judged():
    x, weight, upstream = r(8, 4, 3), r(4), r(8, 4, 3)
    _, *saved = aten.native_batch_norm(x, weight, None, None, None, True, 0.1, 1e-5)
    right = aten.native_batch_norm_backward(
        upstream, x, weight, None, None, *saved, True, 1e-5, [True] * 3
    )
    op = aten.cudnn_batch_norm_backward.default
    given = torch_private.by_name(op, (x, upstream, weight, None, None, *saved, 1e-5, r(0)), {})
    snapshot = Snapshot(op, given, given, list(right))
    assert verdict(snapshot) == "right"
    assert [verdict(snapshot, at, lambda y: y * 1.01) for at in range(3)] == ["wrong"] * 3


@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_fused_attention_and_its_gradients_are_judged(dropout):
    leaves = query, key, value = [r(2, heads, 200, 16, requires_grad=True) for heads in (4, 2, 2)]
    result = aten.scaled_dot_product_attention(*leaves, None, dropout, True, enable_gqa=True)
    gradients = torch.autograd.grad(result, leaves, upstream := r(result.shape))
    given = {"query": query.detach(), "key": key.detach(), "value": value.detach()}
    given |= {"dropout_p": dropout, "is_causal": True}
    op = aten._scaled_dot_product_flash_attention.default
    forward = Snapshot(op, given, given, [result.detach()])
    given = {"grad_out": upstream, "out": r(1), "logsumexp": r(1), **given}
    op = aten._scaled_dot_product_flash_attention_backward.default
    backward = Snapshot(op, given, given, list(gradients))
    assert verdict(forward) == verdict(backward) == "right"
    for snapshot, at in (forward, 0), (backward, 0), (backward, 1), (backward, 2):
        assert verdict(snapshot, at, lambda y: y * 0.8) == "wrong"
        assert verdict(snapshot, at, one_nan) == "wrong"


def symmetric():
    return (matrix := r(2, 6, 6)) + matrix.mT


FACTORS = {
    "qr": lambda: (aten.linalg_qr.default, r(2, 7, 5)),
    "geqrf": lambda: (aten.geqrf.default, r(7, 5)),
    "svd": lambda: (aten._linalg_svd.default, r(2, 5, 7)),
    "eigh": lambda: (aten._linalg_eigh.default, symmetric()),
    "eig": lambda: (aten.linalg_eig.default, r(2, 6, 6)),
    "lu": lambda: (aten.linalg_lu.default, r(2, 6, 5)),
    "lu_factor": lambda: (aten.linalg_lu_factor_ex.default, r(2, 6, 6)),
    "det": lambda: (aten._linalg_det.default, r(2, 6, 6)),
    "slogdet": lambda: (aten._linalg_slogdet.default, r(2, 6, 6)),
    "solve": lambda: (aten._linalg_solve_ex.default, r(6, 6), r(6, 2)),
    "ldl": lambda: (aten.linalg_ldl_factor_ex.default, symmetric()),
    "lstsq": lambda: (aten.linalg_lstsq.default, r(7, 5), r(7, 2)),
}


@pytest.mark.parametrize("name", FACTORS)
def test_a_factor_is_judged_by_its_identity(name):
    snapshot = snapshot_of(*FACTORS[name]())
    assert verdict(snapshot) == "right"
    for at, result in enumerate(snapshot.results):
        if result.numel() and (result.is_floating_point() or result.is_complex()):
            assert verdict(snapshot, at, lambda y: y * math.nan) == "wrong", at
            assert verdict(snapshot, at, lambda y: y * 1.01) == "wrong", at


def test_other_signs_of_the_factors_are_as_good():
    snapshot = snapshot_of(aten.linalg_qr.default, r(7, 5))
    assert verdict(replace(snapshot, results=[-each for each in snapshot.results])) == "right"


def test_an_unsorted_result_may_have_any_order_and_no_other_values():
    snapshot = snapshot_of(aten.topk.default, r(5, 9), 3, -1, True, False)
    assert verdict(replace(snapshot, results=[t.flip(1) for t in snapshot.results])) == "right"
    assert verdict(snapshot, 0, lambda values: values.flip(1)) == "wrong"
    assert (
        verdict(replace(snapshot, results=list(snapshot.before["self"].topk(3, -1, False))))
        == "wrong"
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_is_exact_given_its_mask(dtype):
    snapshot = snapshot_of(aten.native_dropout.default, r(100, 100).to(dtype), 0.1, True)
    assert verdict(snapshot) == "right"
    assert verdict(snapshot, 0, lambda y: y * 0.9) == "wrong"
    keeps_all = [snapshot.before["input"] / 0.9, torch.ones(100, 100, dtype=torch.bool)]
    assert verdict(replace(snapshot, results=keeps_all)) == "wrong"


N = 5000
DRAWS = {
    "rand": lambda dtype: (aten.rand_like.default, r(N, dtype=dtype)),
    "uniform": lambda dtype: (aten.uniform_.default, r(N, dtype=dtype), -3, 5),
    "normal": lambda dtype: (aten.normal_.default, r(N, dtype=dtype), 2, 3),
    "normal of tensors": lambda dtype: (
        aten.normal.Tensor_Tensor,
        r(N).to(dtype),
        r(N).abs().to(dtype),
    ),
    "log_normal": lambda dtype: (aten.log_normal_.default, r(N, dtype=dtype)),
    "exponential": lambda dtype: (aten.exponential_.default, r(N, dtype=dtype), 2),
    "cauchy": lambda dtype: (aten.cauchy_.default, r(N, dtype=dtype)),
    "geometric": lambda dtype: (aten.geometric_.default, r(N, dtype=dtype), 0.3),
    "bernoulli": lambda dtype: (aten.bernoulli_.float, r(N, dtype=dtype)),
    "poisson": lambda dtype: (aten.poisson.default, torch.full((N,), 4.0, dtype=dtype)),
    "binomial": lambda dtype: (aten.binomial.default, torch.full((N,), 9.0), torch.rand(N)),
    "gamma": lambda dtype: (aten._standard_gamma.default, torch.rand(N) + 1),
    "dirichlet": lambda dtype: (aten._sample_dirichlet.default, torch.rand(N, 3) + 1),
    "randint": lambda dtype: (aten.randint.low, 3, 1000, [N]),
    "random": lambda dtype: (aten.random_.default, r(N, dtype=dtype)),
    "randperm": lambda dtype: (aten.randperm.default, N),
    "multinomial": lambda dtype: (aten.multinomial.default, torch.rand(N, 9).to(dtype), 2),
    "rrelu": lambda dtype: (aten.rrelu_with_noise.default, r(N), r(N), 0.1, 0.3, True),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", DRAWS)
def test_a_random_op_is_judged_by_its_distribution(name, dtype):
    snapshot = snapshot_of(*DRAWS[name](dtype))
    key = next(iter(snapshot.outputs))
    assert verdict(snapshot) == "right"
    for bend in torch.zeros_like, lambda y: y * 3, lambda y: y[:-1]:
        assert verdict(snapshot, key, bend) == "wrong"


def test_an_allocation_has_only_its_shape_judged():
    snapshot = snapshot_of(aten.empty_like.default, r(4, 4))
    with pytest.raises(Unjudgeable) as raised:
        judged(snapshot)
    assert raised.value.gap is Gap.HARMLESS
    assert verdict(snapshot, 0, lambda y: y[:1]) == "wrong"


def test_a_call_that_the_cpu_lacks_is_inconclusive():
    given = {"input": r(2, 12)}
    snapshot = Snapshot(aten._cslt_compress.default, given, given, [r(2, 4)])
    with pytest.raises(Unjudgeable) as raised:
        judged(snapshot)
    assert not_checked(raised.value, is_of_a_model=True).gap is Gap.INCONCLUSIVE


@pytest.mark.parametrize(
    ("op", "options"),
    [
        (aten.max_pool2d_with_indices.default, ([2], [1], [1], [2])),
        (aten.adaptive_max_pool2d.default, ([4, 3],)),
        (aten.fractional_max_pool2d.default, ([2, 2], [4, 4], torch.full((1, 2, 2), 0.3))),
    ],
)
def test_a_tied_index_must_lie_in_its_own_window(op, options):
    snapshot = snapshot_of(op, torch.zeros(1, 2, 9, 9), *options)
    assert verdict(snapshot) == "right"
    assert verdict(snapshot, 1, torch.zeros_like) == "wrong"


def test_any_tied_index_of_a_window_will_do():
    snapshot = snapshot_of(aten.max_pool2d_with_indices.default, torch.zeros(1, 8, 8), [2, 2])
    assert verdict(snapshot, 1, lambda indices: indices + 9) == "right"


@pytest.mark.parametrize(
    ("op", "arguments", "bend"),
    [
        (aten.randn.default, lambda: [[50_000]], lambda t: t.sort().values),
        (aten.bernoulli.default, lambda: [torch.rand(50_000)], lambda t: t.flip(0)),
        (aten.randint.low, lambda: [0, 50_000, [50_000]], lambda t: t // 2 * 2),
        (aten.rand.default, lambda: [[50_000]], lambda t: t.view(-1, 8).sort().values.flatten()),
        (aten._sample_dirichlet.default, lambda: [torch.ones(9000, 4)], lambda t: t * 0 + 0.25),
    ],
)
def test_draws_that_are_right_only_on_the_whole_fail(op, arguments, bend):
    snapshot = snapshot_of(op, *arguments())
    assert verdict(snapshot) == "right"
    assert verdict(snapshot, 0, bend) == "wrong"


def test_a_gradient_whose_terms_cancel_is_judged():
    """Before a batch norm, the true gradient of a convolution's bias is 0."""
    upstream = r(4, 8, 14, 14)
    upstream -= upstream.mean((0, 2, 3), keepdim=True)
    options = [8], [1, 1], [0, 0], [1, 1], False, [0, 0], 1, [False, True, True]
    op = aten.convolution_backward.default
    snapshot = snapshot_of(op, upstream, r(4, 3, 16, 16), r(8, 3, 3, 3), *options)
    assert verdict(snapshot) == "right"
    assert verdict(snapshot, 2, lambda gradient: gradient + 1e-5) == "right"
    assert verdict(snapshot, 2, lambda gradient: gradient + upstream[0, :, 0, 0]) == "wrong"


def test_the_distance_of_a_point_from_itself_may_be_the_root_of_a_rounding():
    points = r(40, 5)
    snapshot = snapshot_of(aten._euclidean_dist.default, points, points)
    assert snapshot.results[0].diagonal().max() > 1e-4
    assert verdict(snapshot) == "right"
    assert verdict(snapshot, 0, lambda distances: distances * 1.001) == "wrong"


@pytest.mark.parametrize("last", [1.0, math.inf])
def test_the_kernels_of_gradient_scaling_are_judged_though_they_lack_float64(last):
    gradients, flag = [r(5), torch.tensor([3.0, last])], torch.zeros(1)
    op = aten._amp_foreach_non_finite_check_and_unscale_.default
    snapshot = snapshot_of(op, gradients, flag, torch.tensor([0.125]))
    assert verdict(snapshot) == "right"
    assert verdict(snapshot, "found_inf", lambda found: 1 - found) == "wrong"
    assert verdict(snapshot, "self", lambda each: [each[0], each[1] * 8]) == "wrong"

    scale, steps = torch.tensor([1024.0]), torch.tensor([2], dtype=torch.int32)
    snapshot = snapshot_of(aten._amp_update_scale_.default, scale, steps, flag, 2.0, 0.5, 3)
    assert verdict(snapshot) == "right"
    assert verdict(snapshot, "self", lambda _: torch.tensor([1024.0])) == "wrong"
