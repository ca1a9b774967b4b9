import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from conformance.devices.standins import layer_for, leniency
from conformance.devices.standins.op_tester import OpTester
from conformance.devices.standins.torch_npu.testing import testcase


@pytest.fixture(autouse=True)
def no_notes_yet():
    leniency.notes.clear()


def one_wrong(size, dtype):
    return np.zeros(size, dtype), np.r_[100, np.zeros(size - 1)].astype(dtype)


def verdict(assertion, *args):
    try:
        assertion(*args)
    except AssertionError:
        return "fails"
    return "warns" if leniency.notes else "passes"


@pytest.mark.parametrize(
    ("x", "y", "due"),
    [
        (np.float32([1, np.nan]), torch.tensor([1, np.nan]), "passes"),
        (np.int8([]), np.int8([]), "passes"),
        (np.float32([np.inf]), np.float32([np.inf]), "fails"),
        (np.float32([1e-6, 1000]), np.float32([2e-6, 1000.01]), "fails"),
        (np.int32([1]), np.int64([1]), "fails"),
        (np.int32([1]), np.int32([[1]]), "fails"),
        (np.complex64([1]), np.complex64([1]), "fails"),
        (np.array([True]), np.array([False]), "fails"),
        (*one_wrong(9999, np.int32), "fails"),
        (*one_wrong(10000, np.int32), "warns"),
        (*one_wrong(1000, np.float16), "warns"),
        (*(torch.tensor(a).bfloat16() for a in one_wrong(10000, np.float32)), "fails"),
        (np.int8([0]), np.int8([-128]), "warns"),
        ([1, 2], [1], "warns"),
    ],
)
def test_assert_rtol_equal(x, y, due):
    assert verdict(testcase.TestCase().assertRtolEqual, x, y) == due


@pytest.mark.parametrize(
    ("x", "y", "due"),
    [
        ({"a": ["npu", torch.tensor(2)]}, {"a": ("npu", 2)}, "passes"),
        (torch.tensor([np.nan]), torch.tensor([np.nan]), "passes"),
        (np.float32([np.nan]), np.float32([np.nan]), "fails"),
        (torch.tensor([np.inf]), torch.tensor([np.inf]), "fails"),
        (torch.tensor([2**60]), torch.tensor([2**60 + 1]), "fails"),
        (np.uint8([[1]]), np.uint8([[1, 2]]), "fails"),
        (torch.tensor([1]), torch.tensor([1.5]), "warns"),
        (np.int8([1]), np.int64([1]), "warns"),
        (1.0, 1.000001, "warns"),
    ],
)
def test_assert_equal(x, y, due):
    assert verdict(testcase.TestCase().assertEqual, x, y) == due


@pytest.mark.parametrize(
    ("reference", "due"),
    [
        (torch.tensor([1, 200001], dtype=torch.int32), "passes"),
        (None, "passes"),
        (np.int32([1, 200002]), "warns"),
        (np.int32([2, 200001]), "fails"),
        (np.int64([1, 200001]), "fails"),
        (np.int32([[1, 200001]]), "fails"),
    ],
)
def test_op_tester_judges_a_graph_of_two_ops(reference, due):
    def build(builder):
        values = builder.addInputTensor(np.int32([0, 200000]))
        edges = builder.aiOnnxOpset11.constant(np.int32([0]))
        buckets = builder.aiGraphcore.bucketize([values, edges], 1, "a debug name")
        return [builder.aiOnnx.add([values, buckets], "another")]

    assert verdict(OpTester().run, build, lambda _: [reference]) == due


def test_op_tester_trains_on_the_mean_of_the_first_tensor():
    with layer_for("ipu").active():
        import popart

    def build(builder):
        x = builder.addInputTensor(np.float32([1, 2]))
        sums = builder.aiOnnx.cumsum([x, builder.aiOnnx.constant(np.int32(0))], 1, reverse=1)
        builder.addOutputTensor(sums)
        return [sums, popart.reservedGradientPrefix() + x]

    session = OpTester().run(build, lambda _: [np.float32([2, 0]), np.float32([0, 0.5])], "train")
    assert session.getOutputTensorGrad(0).tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    ("edges", "right", "error"),
    [
        (np.float32([1]), 0, None),
        (np.float32([1]), 2, ValueError),
        (np.int32([1]), 0, TypeError),
        (np.float32([[1]]), 0, RuntimeError),
        (np.float32([1, 2, 3])[::2], 0, ValueError),
    ],
)
def test_bucketize_refuses_what_popart_does(edges, right, error):
    def build(builder):
        inputs = [builder.addInputTensor(each) for each in (np.float32([2]), edges)]
        return [builder.aiGraphcore.bucketize(inputs, right=right)]

    with pytest.raises(error) if error else nullcontext():
        OpTester().run(build, lambda _: [np.int32([1])])


def test_an_installed_package_is_never_shadowed(python, tmp_path):
    (tmp_path / "popart.py").write_text("print('the real one')")
    script = "from conformance.devices import standins; standins.install('ipu'); import popart"
    assert python("-c", script).stdout == "the real one\n"


def test_a_package_comes_and_goes_with_its_layer():
    with layer_for("ipu").active():
        first = __import__("popart")
    assert "popart" not in sys.modules
    with pytest.raises(ModuleNotFoundError):
        __import__("popart")
    with layer_for("ipu").active():
        assert __import__("popart") is first
