"""The axes of scale, dirty memory, single bad values and modes, each against a wrong function."""

import itertools
import random
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from conformance.cases.case_run import CaseRun, Conditions
from conformance.devices import Adapter
from conformance.devices.torch_private import Intercept
from conformance.errors import Unjudgeable
from conformance.formats.results import Case
from conformance.inputs.covering import TripleArray
from conformance.oracles.call import call_of
from conformance.oracles.dimensions import independent_dimension
from conformance.oracles.reference import ReferenceForAnyValues, ReferenceOracle
from conformance.program import helpers
from conformance.program.building import ProgramBuilder
from conformance.sources.generated import planning, recipes
from conformance.sources.generated.generator import OPS, WRITES, Generator, Theme
from conformance.sources.recorded import laid_out_as
from conformance.sources.recorded.description import describe_tensor, far_of, signature_of, view_of
from conformance.variations import scale
from conformance.variations.scale import SizeAxis
from conformance.variations.variation import Choice

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def checking(function, reference, *tensors, free=2**40, gradients=False, level="standard"):
    class Host(Adapter):
        def free_memory(self):
            return free

    def test(device):
        check = device.check_gradients if gradients else device.check
        check(function, *tensors, reference=reference and ReferenceForAnyValues(reference))

    adapter = Host(name="host", type="cpu", features=frozenset({"eager"}))
    case = Case(id="extremes/case", suite="extremes", op="op", status="skipped")
    running = CaseRun(case, adapter, Conditions(level=level, seed=0, planner="extremes"))
    running.run(lambda: test(running.device), test, {"device": running.device})
    return running


def rows(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)) + 0.5


def run_script(script):
    with pytest.raises(SystemExit, match="FAILED") as ending:
        exec(script, {"__name__": "__main__"})
    return str(ending.value)


@pytest.fixture(autouse=True)
def keep_the_hook(monkeypatch):
    monkeypatch.setattr("sys.excepthook", sys.excepthook)


@pytest.mark.parametrize(
    ("function", "shapes", "axis", "inputs", "results"),
    [
        (torch.mm, [(3, 4), (4, 5)], ("input", 0), {"input": 0}, (0,)),
        (torch.mm, [(3, 3), (3, 3)], ("arg1", 1), {"arg1": 1}, (1,)),
        (torch.add, [(3, 4), (4,)], ("input", 1), {"input": 1, "arg1": 0}, (1,)),
        (lambda x: x.sum(0), [(3, 4)], ("x", 1), {"x": 1}, (0,)),
        (torch.Tensor.chalf, [(3,)], ("input", 0), {"input": 0}, (0,)),
        (lambda x: (x * 2, x.mean()), [(3,)], ("x", 0), {"x": 0}, (0, None)),
        (torch.mm, [(3, 4), (4, 5)], ("input", 1), None, None),
        (lambda x: x.cumsum(0), [(3,)], ("x", 0), None, None),
        (lambda x: x - x.mean(), [(3,)], ("x", 0), None, None),
        (lambda x: x.flip(0), [(2,)], ("x", 0), None, None),
    ],
)
def test_the_cpu_tells_which_dimensions_are_independent(function, shapes, axis, inputs, results):
    tensors = [rows(*shape) * (at + 1) for at, shape in enumerate(shapes)]
    call = call_of(function, tensors, {}, "op", ReferenceOracle(), ProgramBuilder())
    found = independent_dimension(call.oracle, call.program, axis, call.expected)
    assert found == (inputs and (inputs, results))


def negated_but_for_one_row(x):
    result = -x
    result[2**22 : 2**22 + 1] = 0
    return result


def test_one_wrong_row_past_2_to_the_22_fails_and_its_script_shows_it():
    running = checking(negated_but_for_one_row, torch.neg, rows(3))
    assert running.case.variations == ["stretch=x_dim0_past_2^22"]
    assert "repeated to the shape [4194351]" in running.case.failure.arguments["x"]
    assert "those from 4,194,302 on" in running.case.failure.detail
    assert len(running.script) < 20_000
    assert "1 of 14 are wrong" in run_script(running.script)


def test_the_oddest_period_is_the_wrong_one_and_not_one_that_rounds_otherwise():
    result = torch.ones(7 * 1000)
    result[7::2] += 2**-23
    result[5000] = 1.01
    (folded,), _ = helpers.first_and_oddest([result], (0,), len(result), 7)
    assert folded.max() == result[5000]


def test_the_oddest_period_is_found_piece_by_piece(monkeypatch):
    result, measured = torch.ones(7 * 10 * 2**14), []
    result[7 * 3 * 2**14 :] = 1.5
    result[-9] = 3
    distances_from = helpers.distances_from
    monkeypatch.setattr(
        helpers, "distances_from", lambda *given: measured.append(1) or distances_from(*given)
    )
    (folded,), start = helpers.first_and_oddest([result], (0,), len(result), 7)
    assert (folded.max(), start, len(measured)) == (3, len(result) - 14, 3)


@pytest.mark.parametrize(("timeout", "is_refused"), [(30, True), (120, False)])
def test_a_stretch_of_gigabytes_gets_a_share_of_the_timeout(timeout, is_refused):
    pace, call = scale.StretchPace(), SimpleNamespace(is_gradient=False)
    variation = frozenset([Choice("stretch", "x_dim0_past_2^31")])
    pace.timeout = timeout
    pace.note(call, variation, SimpleNamespace(reserved_bytes=2**22), 20 / 2**10)
    with pytest.raises(Unjudgeable, match="--call-timeout") if is_refused else nullcontext():
        pace.require_time(call, variation, SimpleNamespace(reserved_bytes=2**32))


def test_a_dimension_that_only_seems_independent_blames_nobody():
    def first_rows(x):
        return x * (torch.arange(len(x)) < 1000)

    case = checking(first_rows, None, rows(3)).case
    assert case.status == "pass"
    assert "the CPU's own result does not repeat when the call is stretched" in case.unchecked


def test_a_slow_device_is_spared_the_long_stretch(monkeypatch):
    monkeypatch.setattr(scale, "_MOST_SECONDS", 0)
    case = checking(negated_but_for_one_row, torch.neg, rows(3)).case
    assert case.status == "pass"
    assert any("too slow" in reason for reason in case.unjudged)


def with_a_wrapped_offset(x):
    return -x.as_strided(x.shape, x.stride(), x.storage_offset() % 2**31)


def with_wrapped_strides(x):
    return -x.as_strided(x.shape, [step % 2**29 for step in x.stride()], x.storage_offset())


@pytest.mark.parametrize(
    ("function", "what"), [(with_a_wrapped_offset, "offset"), (with_wrapped_strides, "stride")]
)
def test_an_address_that_wraps_fails(function, what):
    running = checking(function, torch.neg, (rows(2, 5) * 50).to(torch.uint8))
    assert running.case.variations == [f"far=x_{what}_past_2^31_elements"]
    assert "wrong" in run_script(running.script)


def test_a_device_that_lacks_the_memory_passes_and_is_told_what_it_missed():
    case = checking(with_a_wrapped_offset, torch.neg, rows(2, 5).half(), free=2**30).case
    assert case.status == "pass"
    assert any("need 8 GB of device memory" in reason for reason in case.unjudged)


def test_only_the_exhaustive_level_asks_for_2_to_the_31_elements():
    def missed(level):
        case = checking(torch.neg, None, rows(3).double(), free=2**33, level=level).case
        return [reason for reason in case.unjudged if "64 GB" in reason]

    assert missed("exhaustive")
    assert not missed("standard")


def test_an_audit_and_a_workload_keep_a_far_offset():
    whole = torch.empty(2**31 + 500, device="meta")
    far, near = whole[2**31 + 200 :][:3], whole[200:203]
    assert signature_of(far) != signature_of(near)
    described = describe_tensor(far, has_a_host=True)
    assert far_of(described).skipped + view_of(described).offset == 2**31 + 200
    assert view_of(described).span < 200
    program = ProgramBuilder().program(torch.neg, [torch.ones(3)], {})
    (spec,) = laid_out_as(program.inputs, [far]).values()
    assert (spec.view_on_the_device.offset, len(spec.storage) < 200) == (2**31 + 200, True)


def summed_with_the_next(x):
    has_next = x.untyped_storage().nbytes() > (x.storage_offset() + x.numel()) * x.itemsize
    after = x.as_strided((), (), x.storage_offset() + x.numel()) if has_next else 0
    return x.sum() + (after * 0 if x.is_floating_point() else after // 1000)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_a_read_past_an_input_shows_even_if_a_decoy_would_not(dtype):
    running = checking(summed_with_the_next, torch.sum, rows(5).to(dtype), free=0)
    assert running.case.variations == ["dirty=around"]


def normalized(x):
    return functional.layer_norm(x, x.shape[-1:])


@pytest.mark.parametrize(
    ("wrong", "variation"),
    [
        (lambda x: normalized(x) + 0 * x.sum(), "special=nan_in_x"),
        (lambda x: normalized(x).nan_to_num(), "special=nan_in_x"),
    ],
)
def test_a_nan_must_reach_its_own_row_and_no_other(wrong, variation):
    assert variation in checking(wrong, normalized, rows(3, 20), free=0).case.variations


def test_a_nan_may_spread_within_its_image():
    def convolved(x, weight):
        return functional.conv1d(x, weight)

    def by_transforms(x, weight):
        return convolved(x, weight) + 0 * x.sum((1, 2), keepdim=True)

    case = checking(by_transforms, convolved, rows(3, 4, 9), rows(2, 4, 5), free=0).case
    assert not [each for each in case.variations if "special" in each]
    assert case.checks > 10


class Swallowing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient.nan_to_num(0, 0, 0) * 2


def test_an_overflow_in_an_incoming_gradient_must_come_out():
    x = rows(3, 20).requires_grad_()
    case = checking(lambda x: Swallowing.apply(x), lambda x: x * 2, x, gradients=True, free=0).case
    assert {"special=infinity_in_grad_0", "special=nan_in_grad_0"} <= set(case.variations)


def test_each_dimension_is_tried_empty():
    def dividing_by_the_width(x):
        return x * (x.shape[1] // x.shape[1])

    case = checking(dividing_by_the_width, torch.clone, rows(30, 20), free=0).case
    assert case.variations == ["size=x_dim1_is_0"]


def test_modes_meet_in_pairs():
    def wrong_in_both(x):
        in_both = torch.is_inference_mode_enabled() and torch.are_deterministic_algorithms_enabled()
        return x.cumsum(0) + in_both

    case = checking(wrong_in_both, lambda x: x.cumsum(0), rows(5), free=0).case
    assert case.variations == ["mode=inference+state=deterministic"]


def test_a_triple_array_covers_every_three_choices():
    array, met = TripleArray("seed"), set()
    for _ in range(110):
        array.start_row()
        row = [(factor, array.choose(factor, range(3))) for factor in "abcdef"]
        array.end_row()
        met.update(itertools.combinations(row, 3))
    assert len(met) == 20 * 27


def generator(**options):
    return Generator(
        random=random.Random(0),
        theme=Theme(families=(WRITES,), **options),
        dtype=torch.float32,
        takes_views=True,
        writes_inputs=True,
    )


def test_a_part_of_the_plan_has_most_of_its_pairs_and_each_once():
    names = list(OPS)
    found = [
        p for each in planning.pairs(generator(), 1, 1000) for p in itertools.pairwise(each.ops)
    ]
    assert len(set(found)) == len(found) > 0.8 * len(names)
    assert {(names.index(b) - names.index(a)) % len(names) for a, b in found} == {1}


def test_a_triple_of_kinds_comes_on_an_input_and_on_a_temporary():
    on_an_input, on_a_temporary = planning.triples(generator(has_gradients=True), 9, 1000)
    kinds = [recipes.KINDS[at] for at in (0, 1, 2)]
    for ops in on_an_input.ops, on_a_temporary.ops[1:]:
        assert all(op in kind for op, kind in zip(ops, kinds, strict=True))
    assert on_an_input.program.leaves


def test_a_write_in_place_gets_a_far_tensor():
    def kernel(op, *args, **kwargs):
        result = op(*args, **kwargs)
        return (
            result.zero_()
            if op is torch.ops.aten.neg_.default and args[0].storage_offset() > 2**31
            else result
        )

    with Intercept(kernel):
        case = checking(torch.neg, None, rows(5).half()).case
    assert case.variations == ["far=input_offset_past_2^31_elements+form=in_place"]


def test_an_infinite_end_of_lerp_may_give_nan():
    def as_documented(start, end):
        return start + 0.75 * (end - start)

    case = checking(
        as_documented, lambda a, b: torch.lerp(a, b, 0.75), rows(9), rows(9) + 1, free=0
    ).case
    assert case.status == "pass"


def test_statistics_that_only_a_nan_changes_blame_nobody():
    def with_no_momentum(x, mean, variance):
        return functional.batch_norm(x, mean, variance, training=True, momentum=0.0)

    assert (
        checking(with_no_momentum, None, rows(4, 3), rows(3), rows(3), free=0).case.status == "pass"
    )


def test_an_empty_call_whose_shape_the_cpu_gets_wrong_is_not_made():
    call = call_of(
        torch.pixel_unshuffle, [rows(3, 2, 2), 2], {}, "op", ReferenceOracle(), ProgramBuilder()
    )
    is_wrong = torch.pixel_unshuffle(torch.empty(0, 2, 2), 2).shape != (0, 1, 1)
    assert SizeAxis().is_possible(Choice("size", "input_dim0_is_0"), call) != is_wrong


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_a_maximum_that_starts_from_the_least_float_fails_on_a_masked_row(dim):
    def reference(x):
        return x.amax(dim)

    def from_the_least_float(x):
        return x.amax(dim).clamp(min=torch.finfo(x.dtype).min)

    ran = checking(from_the_least_float, reference, rows(3, 4, 5))
    assert "special=masked_rows" in ran.case.variations
    assert not any("_in_" in variation for variation in ran.case.variations)
    assert "expected -inf" in run_script(ran.script)
