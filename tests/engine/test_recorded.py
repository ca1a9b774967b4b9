"""Judging real calls by their parts, and the workload format. The CPU stands in for a device."""

import json
import math
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from snapshots import judged, snapshot_of, verdict

from conformance.cases.case_run import CaseRun, Conditions
from conformance.devices import open_device, torch_private
from conformance.devices.torch_private import python_overrides
from conformance.engine.executors import Executor
from conformance.engine.trial import Errored, NotChecked, Passed, TrialRunner
from conformance.errors import SetupError, Unjudgeable
from conformance.formats.results import Case
from conformance.formats.workload import RecordedCall, Tensor, read_workload
from conformance.oracles.kernel import parts
from conformance.oracles.kernel.snapshot import Snapshot
from conformance.sources.recorded import Origin, made_up_call
from conformance.sources.recorded.description import describe, with_ranges
from conformance.sources.recorded.workloads import outline_of, validate_workloads
from conformance.triage.explanation import Shrinker
from conformance.variations.variation import PLAIN

aten = torch.ops.aten
CPU = open_device("cpu")
MODELS = sorted((Path(__file__).parents[2] / "suites" / "models").glob("*.json"))


def r(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def statistics(x, dims, keepdim):
    return x.mean(dims, keepdim), (x.var(dims, False, keepdim) + 1e-5).rsqrt()


ALL = [True] * 3
IMAGES, KERNEL, CONV = r(3, 8, 20, 20), r(12, 8, 3, 3), ([1, 1], [1, 1], [1, 1])
LARGE_CALLS = {
    "addmm": lambda: (aten.addmm.default, r(300), r(200, 64), r(300, 64).T),
    "baddbmm": lambda: (aten.baddbmm.default, r(70, 1), r(5, 70, 32), r(5, 32, 90)),
    "broadcast": lambda: (aten.mul.Tensor, r(40, 1, 90), r(50, 1)),
    "in place": lambda: (aten.addcmul_.default, r(300, 400), r(400), r(300, 1)),
    "lists": lambda: (
        aten._foreach_lerp_.Scalar,
        [r(7), r(90, 800)],
        [r(8)[1:], r(800, 90).T],
        0.3,
    ),
    "softmax": lambda: (aten._softmax.default, r(30, 20, 100), 1, False),
    "sum": lambda: (aten.sum.dim_IntList, r(100, 9, 300), [-2]),
    "layer norm": lambda: (aten.native_layer_norm.default, r(4, 90, 64), [64], r(64), None, 1e-5),
    "layer norm's gradients": lambda: (
        aten.native_layer_norm_backward.default,
        *(r(200, 700), r(700, 200).T + 1, [700], *statistics(r(700, 200).T + 1, [1], True)),
        *(r(700), r(700), ALL),
    ),
    "batch norm": lambda: (
        aten.native_batch_norm.default,
        IMAGES,
        r(8),
        r(8),
        r(8),
        r(8).abs(),
        True,
        0.1,
        1e-5,
    ),
    "batch norm's gradients": lambda: (
        aten.native_batch_norm_backward.default,
        *(IMAGES.flip(0), IMAGES, r(8), None, None, *statistics(IMAGES, [0, 2, 3], False)),
        *(True, 1e-5, ALL),
    ),
    "convolution": lambda: (aten.convolution.default, IMAGES, KERNEL, r(12), *CONV, False, [0], 1),
    "transposed": lambda: (
        aten.convolution.default,
        IMAGES,
        r(8, 6, 3, 3),
        r(6),
        *CONV,
        True,
        [0, 0],
        1,
    ),
    "convolution's gradients": lambda: (
        aten.convolution_backward.default,
        *(r(3, 12, 20, 20), IMAGES, KERNEL, [12], *CONV, False, [0], 1, ALL),
    ),
    "attention": lambda: (
        aten.scaled_dot_product_attention.default,
        *r(3, 2, 4, 50, 32),
        r(1, 4, 50, 50),
    ),
    "pooling": lambda: (aten.avg_pool2d.default, IMAGES, [2, 2], [1, 1]),
    "moves": lambda: (aten.cat.default, [r(100, 100), r(5, 100)]),
}


@pytest.mark.parametrize("name", LARGE_CALLS)
def test_one_wrong_element_anywhere_in_any_output_is_found(name):
    snapshot = snapshot_of(*LARGE_CALLS[name]())
    assert verdict(snapshot) == "right"
    for key, tensors in snapshot.outputs.items():
        if key in snapshot.spec.free_results:
            continue
        for share in (0, 0.37, 0.999):
            place = torch.unravel_index(
                torch.tensor(int(share * tensors[-1].numel())), tensors[-1].shape
            )
            right = tensors[-1][place].clone()
            tensors[-1][place] += 0.05 * tensors[-1].abs().mean()
            assert verdict(snapshot) == "wrong", (key, share)
            tensors[-1][place] = right


def test_a_small_bias_in_16_bits_is_found():
    snapshot = snapshot_of(aten.mm.default, r(5, 3072).bfloat16(), r(3072, 768).bfloat16())
    biased = replace(snapshot, results=[(snapshot.results[0].float() * 1.01).bfloat16()])
    assert verdict(snapshot) == "right"
    assert verdict(biased) == "wrong"


def test_a_wrong_element_in_any_row_of_a_huge_product_is_found(monkeypatch):
    monkeypatch.setattr(parts, "_MOST_PRODUCTS", 2**20)
    snapshot = snapshot_of(aten.mm.default, r(900, 64), r(64, 300))
    assert "random sum" in judged(snapshot).note
    for row, error in (17, 1), (333, math.nan), (650, -1), (-1, 1):
        (wrong,) = map(torch.clone, snapshot.results)
        wrong[row, 7] += error
        assert verdict(replace(snapshot, results=[wrong])) == "wrong", row


@pytest.mark.parametrize(
    ("bend", "words"),
    [
        (lambda y: y * 0.97, "scaled: the elements are 0.97 times"),
        (lambda y: y + 0.5, "shifted: 10,000 of 10,000 elements are off by about 0.5"),
        (lambda y: y.T.contiguous(), "a wrong layout"),
        (lambda y: y.index_fill(0, torch.tensor([3]), math.nan), "NaN: 100 of 10,000"),
        (lambda y: y.index_fill(1, torch.tensor([99]), 0), "zeros: 100 of 10,000"),
        (lambda y: torch.cat([y[:-3], r(3, 100)]), "one tail: 300 of 10,000"),
    ],
)
def test_the_pattern_of_an_error_is_named(bend, words):
    snapshot = snapshot_of(aten.mm.default, r(100, 30), r(30, 100).flip(1))
    wrong = judged(replace(snapshot, results=[bend(snapshot.results[0])]))
    assert wrong.difference.pattern().startswith(words)


def test_a_dtype_and_a_shape_are_wrong():
    snapshot = snapshot_of(aten.exp.default, r(100, 100))
    (result,) = snapshot.results
    for kind, bent in ("dtype", result.double()), ("shape", result[:-1]):
        assert judged(replace(snapshot, results=[bent])).difference.kind == kind


def test_of_tied_elements_any_index_will_do_that_leads_to_its_value():
    snapshot = snapshot_of(aten.topk.default, torch.tensor([5.0, 1, 5, 3]), 2)

    def with_indices(*indices):
        return verdict(snapshot, 1, lambda _: torch.tensor(indices))

    assert with_indices(0, 2) == with_indices(2, 0) == "right"
    assert all(with_indices(0, other) == "wrong" for other in (0, 3, 9))


def test_an_accelerators_own_conventions_are_not_blamed():
    x = r(40, 64).bfloat16()
    norm = snapshot_of(aten.native_layer_norm.default, x, [64], None, None, 1e-5)
    in_float32 = replace(norm, results=[norm.results[0], *statistics(x.float(), [1], True)])
    assert verdict(in_float32) == "right"

    arguments = dict(zip(("query", "key", "value"), r(3, 2, 4, 50, 32), strict=True))
    right = aten.scaled_dot_product_attention(**arguments, is_causal=True)
    arguments |= {"dropout_p": 0.0, "is_causal": True}
    op = aten._scaled_dot_product_flash_attention.default
    assert verdict(Snapshot(op, arguments, arguments, [right, r(3)])) == "right"
    assert verdict(Snapshot(op, arguments, arguments, [right * 1.1])) == "wrong"

    gradients = snapshot_of(*LARGE_CALLS["batch norm's gradients"]())
    gradients.before["save_invstd"].fill_(7)
    assert verdict(gradients) == "right"
    by_the_script = replace(gradients, follows_its_forward=False)
    with pytest.raises(Unjudgeable, match="other statistics"):
        judged(by_the_script)


def test_a_range_gives_no_value_away():
    tensors = [torch.tensor([0.1234, 5.678, -math.inf]), torch.tensor([31337, 4242, 4242])]
    call = describe(
        aten.mul.Tensor, dict(zip(("self", "other"), tensors, strict=True)), has_a_host=False
    )
    floats, tokens = with_ranges(call, tensors).tensors
    assert (floats.range, floats.fill.name, tokens.range) == ((0.1, 6), "-inf", (1, 32767))


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_each_shipped_workload_is_valid_and_has_both_dtypes_and_a_training_step(path):
    workload = read_workload(path)
    validate_workloads([workload])
    assert {call.dtype for call in workload.calls if call.name == "addcdiv"} == {
        "float32",
        "bfloat16",
    }
    assert all(outline_of(call).size < 2**33 for call in workload.calls)


def tensor(*shape, **more):
    return {"type": "tensor", "dtype": "float32", "shape": shape, **more}


def workload_of(folder, op, arguments, **more):
    content = {"format": 1, "name": "w", "calls": [{"op": op, "arguments": arguments}], **more}
    (folder / "w.json").write_text(json.dumps(content))
    workload = read_workload(folder / "w.json")
    validate_workloads([workload])
    return workload


@pytest.mark.parametrize(
    ("op", "arguments", "more", "words"),
    [
        ("exp.default", {"self": tensor(2)}, {"format": 3}, "Upgrade device-conformance"),
        ("exp.default", {"self": tensor(2)}, {"name": "<b>"}, "$.name"),
        ("exp.default", {"self": tensor(2)}, {"calls": []}, "$.calls"),
        ("exp.default", {"self": tensor(-2)}, {}, "shape[0]"),
        ("exp.default", {"self": tensor(2, data=[1])}, {}, "unknown field `data`"),
        ("exp.default", {"self": tensor(2, dtype="float31")}, {}, "unknown dtype 'float31'"),
        ("exp.default", {"self": tensor(2, strides=[1, 1])}, {}, "one stride for each size"),
        ("exp.default", {"self": tensor(2, range=[2, 1])}, {}, "reversed"),
        ("exp.default", {"self": tensor(2**20, 2**20)}, {}, "limit of 8 GiB"),
        ("exp.default", {"self": tensor(2, strides=[2**39])}, {}, "limit of 8 GiB"),
        ("exp.default", {"self": {"type": "constant", "name": "load"}}, {}, "unknown constant"),
        ("exp.default", {"self": 3, "slef": 4}, {}, "Did you mean 'self'"),
        ("exp.default", {"self": "tanh"}, {}, "Expected a value of type 'Tensor'"),
        ("exp.default", {}, {}, "needs the argument 'self'"),
        ("exp", {"self": tensor(2)}, {"torch": 2}, "$.torch"),
        ("os.system", {}, {}, "no ATen op 'os.system'"),
        ("c10d::barrier.default", {}, {}, "PyTorch's own"),
        ("aten::from_file.default", {}, {}, "may not call from_file"),
        ("a::b::c", {}, {}, "matching regex"),
        ("save.default", {}, {}, "no ATen op"),
        ("__class__", {}, {}, "no ATen op"),
        (
            "_reshape_alias.default",
            {"self": tensor(4), "size": [9], "stride": [10**8]},
            {},
            "reach outside",
        ),
        (
            "_reshape_alias.default",
            {"self": tensor(4), "size": [2], "stride": [-9]},
            {},
            "reach outside",
        ),
        (
            "bincount.default",
            {"self": tensor(9, dtype="int64", range=[0, 10**12])},
            {},
            "1e+12 bins",
        ),
        ("bincount.default", {"self": tensor(9, dtype="int64", fill=1e12)}, {}, "1e+12 bins"),
        (
            "bincount.default",
            {"self": tensor(9, dtype="int64"), "minlength": 10**12},
            {},
            "1e+12 bins",
        ),
        (
            "one_hot.default",
            {"self": tensor(9, dtype="int64", range=[0, 10**12])},
            {},
            "1e+12 bins",
        ),
        ("gelu.default", {"self": tensor(2), "approximate": "../x"}, {}, "matching regex"),
    ],
)
def test_a_bad_workload_gets_a_clear_error(tmp_path, op, arguments, more, words):
    with pytest.raises(SetupError) as raised:
        workload_of(tmp_path, op, arguments, **more)
    assert words in str(raised.value)


@pytest.mark.parametrize(
    ("op", "arguments", "kind"),
    [
        ("mm.default", {"self": tensor(2, 3), "mat2": tensor(2, 3)}, Errored),
        (
            "gru.input",
            {"input": tensor(2, 1, 4), "hx": tensor(1, 1, 4), "params": [tensor(12, 4)] * 4}
            | {"has_biases": False, "num_layers": 2, "dropout": 0.0, "train": False}
            | {"bidirectional": False, "batch_first": False},
            Errored,
        ),
        ("ones.default", {"size": [2**20, 2**20]}, Errored),
        ("empty_strided.default", {"size": [2], "stride": [2**39]}, Errored),
        ("mse_loss.default", {"self": tensor(10**5, 1), "target": tensor(1, 10**5)}, Errored),
        ("histogram.bin_ct", {"self": tensor(2), "bins": 10**12}, Errored),
        (
            "max_unpool2d.default",
            {
                "self": tensor(1, 2, 2),
                "indices": tensor(1, 2, 2, dtype="int64"),
                "output_size": [4, 4],
            },
            NotChecked,
        ),
        (
            "embedding.default",
            {"weight": tensor(5, 2), "indices": tensor(99, dtype="Int64", range=[-9, 10**9])},
            Passed,
        ),
    ],
)
def test_no_kernel_gets_sizes_or_indices_that_it_might_trust(tmp_path, op, arguments, kind):
    (call,) = workload_of(tmp_path, op, arguments).calls
    case = Case(id="workload/calls", suite="workload", op=call.name, status="skipped")
    running = CaseRun(case, CPU, Conditions(level="standard", seed=0))
    running.device.check_recorded([call])
    assert [type(result) for result in running.results] == [kind]


def sized(rows, inner, strides=None):
    left = Tensor("float32", (rows, inner))
    return RecordedCall(
        "mm.default", {"self": left, "mat2": Tensor("float32", (inner, 9), strides)}
    )


@pytest.mark.parametrize(
    ("fails", "conditions"),
    [
        (lambda left, right: True, []),
        (lambda left, right: left.shape[1] == 768, ["the inner size is 768"]),
        (
            lambda left, right: left.shape[1] % 256 == 0,
            ["the inner size is one such as 256 or 768"],
        ),
        (lambda left, right: left.shape[0] > 70, ["the number of rows is at least 71"]),
        (lambda left, right: left.shape[0] % 8, ["the number of rows is no multiple of 8"]),
        (lambda left, right: right.stride(0) == 1, ["`mat2` is not contiguous"]),
    ],
)
def test_shrinking_finds_the_sizes_and_layouts_that_matter(fails, conditions):
    call = sized(100, 768, strides=(1, 768))
    runner = TrialRunner(Executor(CPU))
    with torch_private.Intercept(wrong_product_if(fails)), python_overrides(enabled=False):
        trial = runner.run(made_up_call(call, Origin(CPU, seed=0)), PLAIN)
        shrinker = Shrinker(trial, runner)
        smallest = shrinker.smallest()
        diagnosis = trial.call.diagnose(smallest.call, shrinker.attempt).text
    assert re.findall("only when (.*);", diagnosis) == conditions
    assert smallest.has_failed
    assert smallest.call.recorded.tensors[1].shape[1] == 1


@pytest.mark.parametrize(
    ("rows", "fails", "words"),
    [
        (5, lambda rows, inner: inner >= 8, "when the inner size is at least 8"),
        (1, lambda rows, inner: rows == 1, "for one row"),
        (1, lambda rows, inner: rows <= 4, "when the number of rows is at most 4"),
        (3, lambda rows, inner: rows <= 16, "when the number of rows is at most 16"),
        (20, lambda rows, inner: 9 <= rows <= 32, "when the number of rows is from 9 to 32"),
        (1, lambda rows, inner: rows % 4, ""),
        (
            1,
            lambda rows, inner: rows == 1 and inner > 16,
            "when the inner size is at least 17 and for one row",
        ),
        (
            10,
            lambda rows, inner: rows * inner >= 200,
            "when the number of rows is at least 5 and when the inner size is at least 20",
        ),
    ],
)
def test_bisection_finds_the_limits_of_a_size(rows, fails, words):
    runner, kernel = TrialRunner(Executor(CPU)), wrong_product_if(lambda a, _: fails(*a.shape))
    with torch_private.Intercept(kernel), python_overrides(enabled=False):
        trial = runner.run(made_up_call(sized(rows, 40), Origin(CPU, seed=0)), PLAIN)
        shrinker = Shrinker(trial, runner)
        diagnosis = trial.call.diagnose(shrinker.smallest().call, shrinker.attempt).text
    assert "".join(re.findall("only (.*);", diagnosis)) == words


def wrong_product_if(fails):
    def kernel(op, *args, **kwargs):
        return (
            op(*args, **kwargs) + 1
            if op is aten.mm.default and fails(*args)
            else op(*args, **kwargs)
        )

    return kernel
