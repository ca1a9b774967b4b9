"""Judges low-precision results that a test has made or bent, as a suite and as an audit would."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from conformance.api import Product
from conformance.declarations import Declarations, Unsupported
from conformance.devices import open_device, torch_private
from conformance.devices.faults.legal.quantized import sums_in_13_bits
from conformance.engine.executors import Observation, Output
from conformance.engine.judge import judge
from conformance.engine.live import downloaded, live_call, observe
from conformance.errors import InvalidCall, Unjudgeable
from conformance.formats.workload import RecordedCall, Tensor
from conformance.oracles.quantized import packing
from conformance.oracles.quantized.answers import Backend
from conformance.sources.products import product_call
from conformance.sources.products.arguments import RECIPES
from conformance.sources.recorded import Origin, made_up_call
from conformance.variations.variation import PLAIN

aten, CPU, E4M3 = torch.ops.aten, open_device("cpu"), torch.float8_e4m3fn
ONE, BF16 = torch.tensor(1.0), torch.bfloat16


def r(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def in_words(judgement):
    return "wrong" if judgement.difference else "unjudged" if judgement.unjudged else "right"


def audited(op, *args, result=None, bend=lambda result: result):
    """The result is the CPU's, unless one is given."""
    arguments = torch_private.by_name(op.default, args, {})
    call = live_call(op.default, arguments, downloaded(arguments), CPU)
    result = bend(op(*args) if result is None else result)
    return in_words(judge(call, PLAIN, observe(call, arguments, result, CPU), Declarations()))


def in_a_suite(call, result):
    seen = Observation([Output(result.dtype, tuple(result.shape), result, result)])
    return in_words(judge(call, PLAIN, seen, Declarations()))


def high(result):
    return (result.float() * 1.05).to(result.dtype)


def zeros(result):
    return torch.zeros(result.shape).to(result.dtype)


PRODUCTS = [
    *(Product("_scaled_mm_v2", 5, 512, 32, recipe=each, out_dtype=BF16) for each in RECIPES),
    Product("_scaled_grouped_mm", 5, 256, 32, recipe="per-row", groups=(3, 0, 5)),
    Product("_grouped_mm", 8, 512, 32, torch.bfloat16, groups=(3, 0, 5)),
    Product("_weight_int8pack_mm", 5, 512, 32, torch.bfloat16),
    Product("_weight_int4pack_mm", 5, 512, 32, torch.bfloat16),
]


@pytest.mark.parametrize("product", PRODUCTS, ids=lambda each: f"{each.op}-{each.recipe}")
def test_exact_values_have_one_answer_and_random_ones_show_5_percent(product):
    (exact,) = product_call(product, Backend()).expected.parts
    assert exact.is_unique
    assert (exact.values.high != 0).mean() > 0.8
    call = product_call(replace(product, values="random"), Backend())
    (part,) = call.expected.parts
    right = torch.from_numpy((part.values.low + part.values.high) / 2).view(part.shape).bfloat16()
    verdicts = [in_a_suite(call, each) for each in (right, high(right), zeros(right))]
    assert verdicts == ["right", "wrong", "wrong"]


FACTORS = {
    "random": lambda x: x,
    "positive": torch.abs,
    "after a relu": lambda x: x.relu() if len(x) < 32 else x,
    "outliers": lambda x: x * torch.where(torch.arange(x.shape[1]) % 500 == 7, 50, 0.1),
    "signs in order": lambda x: x.abs() * (1 if len(x) < 32 else torch.linspace(-1, 1, x.shape[1])),
    "subnormal": lambda x: x / 256,
}


@pytest.mark.parametrize("inner", [16, 512, 4096])
@pytest.mark.parametrize("kind", FACTORS)
def test_an_audit_never_blames_13_bits_and_still_sees_5_percent(kind, inner):
    left, right = (FACTORS[kind](r(rows, inner) * 2).to(E4M3) for rows in (8, 48))
    args = left, right.t(), ONE, ONE, None, None, torch.bfloat16
    cut = sums_in_13_bits(left.float().numpy(), right.float().numpy(), (E4M3, E4M3))
    assert audited(aten._scaled_mm, *args, result=torch.from_numpy(cut).bfloat16()) != "wrong"
    verdicts = [audited(aten._scaled_mm, *args, bend=bend) for bend in (torch.clone, high, zeros)]
    # Those running sums are so much larger than their result that 13 bits could lose 5% of it.
    is_hidden = (kind, inner) == ("signs in order", 4096)
    assert verdicts == ["right", "unjudged" if is_hidden else "wrong", "wrong"]


def test_an_audit_finds_one_wrong_element_of_a_large_product():
    args = r(700, 256).to(E4M3), r(1600, 256).to(E4M3).t(), ONE, ONE, None, None, torch.float32

    def one_wrong(result):
        result[612, 1533] += 1
        return result

    assert audited(aten._scaled_mm, *args) == "right"
    assert audited(aten._scaled_mm, *args, bend=one_wrong) == "wrong"
    assert audited(aten._scaled_mm, *args, bend=torch.Tensor.half) == "wrong"


def test_a_result_scale_may_multiply_or_divide_but_not_be_ignored():
    left, right = r(8, 64).to(E4M3), r(16, 64).to(E4M3).t()
    args, exact = (left, right, ONE, ONE, None, ONE * 4, E4M3), left.float() @ right.float()
    verdicts = [audited(aten._scaled_mm, *args, result=(exact * x).to(E4M3)) for x in (4, 1 / 4, 1)]
    assert verdicts == ["right", "right", "wrong"]


def test_only_the_rows_of_no_group_are_free():
    args = r(16, 16), r(2, 16, 16), torch.tensor([4, 8], dtype=torch.int32)

    def with_row(row):
        return audited(
            aten._grouped_mm, *args, bend=lambda x: x.index_fill(0, torch.tensor(row), 5)
        )

    assert (with_row(7), with_row(8)) == ("wrong", "right")
    assert audited(aten._grouped_mm, *args, bend=lambda result: result * 1.001) == "wrong"


def test_an_audit_learns_the_layout_of_int4_weights_from_the_packer():
    codes = (r(80, 64) * 4 + 8).clamp(0, 15).int()
    packer, product = aten._convert_weight_to_int4pack_for_cpu, aten._weight_int4pack_mm_for_cpu
    args = r(3, 64).bfloat16(), packer(codes, 2), 32, r(2, 80, 2).bfloat16()
    assert audited(packer, codes, 2) == audited(product, *args) == "right"
    assert audited(packer, codes, 2, bend=lambda packed: packed.roll(1)) == "wrong"
    assert audited(product, *args, bend=high) == "wrong"


def test_fake_quantization_may_go_either_way_only_near_a_tie():
    op, x = aten.fake_quantize_per_tensor_affine_cachemask, torch.tensor([0.25, 0.26])

    def giving(*values, scale=0.1):
        result = torch.tensor(values), torch.ones(2, dtype=torch.bool)
        return audited(op, x, scale, 0, -8, 7, result=result)

    assert giving(0.2, 0.3) == giving(0.3, 0.3) == "right"
    assert giving(0.2, 0.2) == giving(0.2, 0.26) == "wrong"
    assert (giving(0, 0.5, scale=0.5), giving(0.5, 0.5, scale=0.5)) == ("right", "wrong")


@pytest.mark.parametrize("at", range(3))
def test_each_gradient_of_a_learnt_grid_is_judged(at):
    args = r(6, 50).abs(), r(6, 50).abs() * 2, torch.full((6,), 0.2), torch.ones(6), 0, 0, 15, 0.5
    op = aten._fake_quantize_learnable_per_channel_affine_backward
    assert audited(op, *args) == "right"
    bent = tuple(each * 2 if i == at else each for i, each in enumerate(op(*args)))
    assert audited(op, *args, result=bent) == "wrong"


def test_a_workload_whose_scales_do_not_fit_reaches_no_kernel():
    arguments = {
        "self": Tensor("float8_e4m3fn", (256, 64)),
        "mat2": Tensor("float8_e4m3fn", (64, 16), (1, 64)),
        **dict.fromkeys(("scale_a", "scale_b"), Tensor("float8_e8m0fnu", (512,))),
    }
    with pytest.raises(InvalidCall, match="too few scales"):
        made_up_call(RecordedCall("_scaled_mm.default", arguments), Origin(CPU, 0))


def test_a_declaration_can_name_a_recipe():
    lacking = Unsupported(ops=("_scaled_mm_v2",), dtypes=("1x128",), reason="it has none")
    calls = {each.recipe: product_call(each, Backend()) for each in PRODUCTS[: len(RECIPES)]}
    covered = [name for name, call in calls.items() if lacking.covers(call.op, call.dtypes)]
    assert covered == ["1x128+1x128", "1x128+128x128", "128x128+1x128"]


@pytest.mark.parametrize(
    ("recode", "verdict"), [(lambda c: c ^ 8, "right"), (lambda c: c ^ c >> 1, "unjudged")]
)
def test_a_packer_may_store_its_weights_with_a_sign(recode, verdict):
    packer, product = aten._convert_weight_to_int4pack_for_cpu, aten._weight_int4pack_mm_for_cpu
    codes, x, pairs = (r(64, 64) * 4 + 8).clamp(0, 15).int(), r(3, 64).bfloat16(), r(2, 64, 2)
    right = product(x, packer(codes, 2), 32, pairs.bfloat16())
    args = x, packer(recode(codes), 2), 32, pairs.bfloat16()
    packing._layout.cache_clear()
    recoding = mock.patch.object(aten, packer.__name__, lambda c, tiles: packer(recode(c), tiles))
    try:
        with recoding:
            assert audited(product, *args, result=right) == verdict
    except Unjudgeable:
        assert verdict == "unjudged"
    finally:
        packing._layout.cache_clear()
