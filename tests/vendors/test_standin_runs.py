"""The stand-ins, as a vendor's files meet them."""

import re
import shlex

from conformance.plugin.assignment import SUITES

NPU_FILE = """
import pickle
import numpy as np
import torch
import torch_npu.npu
from torch_npu.testing.common_utils import SupportedDevices, create_common_tensor
from torch_npu.testing.decorator import Dtypes, Formats, instantiate_tests
from torch_npu.testing.testcase import TestCase

torch.npu.set_compile_mode(jit_compile=True)
AT_IMPORT = np.random.rand()

@instantiate_tests
class TestIt(TestCase):
    def test_settings(self):
        self.assertFalse(torch_npu.npu.is_jit_compile_false())
        self.assertEqual(torch.new_device("xla:1"), torch.device("npu", 1))
        self.assertEqual(pickle.loads(pickle.dumps(torch.device("npu"))), torch.device("npu"))

    @Dtypes(torch.int8)
    @Formats(0, 29)
    def test_each(self, device, dtype, npu_format):
        host, card = create_common_tensor([np.float32, npu_format, (2, 3)], 0, 9, device)
        self.assertEqual(card.to(dtype), host.to(dtype))

    @SupportedDevices(["Ascend310P"])
    def test_other_chip(self):
        self.fail()

    def test_lenient(self):
        self.assertRtolEqual(np.int32([100000]), np.int32([100009]))

    def test_draws(self):
        self.fail(f"{AT_IMPORT} {np.random.rand()}")
"""

CUDA_FILE = """
import pytest
import torch
from megablocks import ops

@pytest.mark.gpu
def test_spellings():
    assert torch.cuda.is_available() and torch.cuda.device_count() == 2
    with torch.cuda.device("cuda:1"):
        x = torch.ones(2)
        placed = [x.cuda(), x.to("cuda"), torch.ones(2, device="cuda")]
        placed += [torch.nn.Linear(1, 1).cuda().weight, torch.nn.Linear(1, 1).to("cuda").weight]
    assert all(t.is_cuda and t.device == torch.device("cuda:1") for t in placed)

def test_kernels():
    x = torch.tensor([2, -1, 0, 2, 3]).cuda()
    assert ops.histogram(x, 3).tolist() == [1, 0, 2]
    assert ops.exclusive_cumsum(x, 0).tolist() == [0, 2, 1, 1, 3]
    assert [t.tolist() for t in ops.sort(x.abs(), 1)] == [[2, 0, 2, 1, 3], [0, 2, 3, 1, 4]]
    assert ops.topology(ops.round_up(x[3:], 2), 2, 2, 2).tolist() == [0, 1, 2, 3]
    weights = torch.tensor([[5.0, 7.0]]).cuda().requires_grad_()
    spread = ops.replicate(weights, x[3:], 3)
    spread.sum().backward()
    assert (spread.tolist(), weights.grad.tolist()) == ([[5, 5, 7]], [[2, 1]])
    for wrong in (x.cpu(), x.float(), x.view(1, 1, 5)):
        with pytest.raises(RuntimeError):
            ops.histogram(wrong, 3)

def test_moved_over(device):
    x = torch.ones(600, dtype=torch.int32)
    device.check(ops.histogram, x, 2, reference=lambda x, n: x.bincount(minlength=n).int())
"""

# Looks at the process from inside each case of the suites.
SPY = """
import importlib.util, sys, pytest, torch
DEVICE = torch.device

@pytest.hookimpl(trylast=True)
def pytest_runtest_call(item):
    if item.path.name == "test_bincount.py":
        assert torch.device is DEVICE and not hasattr(torch, "new_device")
        assert not {"cuda", "is_cuda"} & set(vars(torch.Tensor))
        assert torch.cuda.is_available.__module__ == "torch.cuda"
        assert not torch.overrides.has_torch_function((torch.ones(1),))
        for package in ("torch_npu", "megablocks"):
            assert package not in sys.modules and not importlib.util.find_spec(package)
"""
OURS = f"{SUITES / 'test_bincount.py'}::test_rejects_a_negative_minlength"
OUR_CASE = "bincount/rejects_a_negative_minlength"


def mixed_run(harness, tmp_path, source, *options):
    (tmp_path / "test_theirs.py").write_text(source)
    (tmp_path / "spy.py").write_text(SPY)
    run = harness(*options, "--emulate=always", "-n0", "-pspy", "test_theirs.py", OURS)
    assert run.cases.pop(OUR_CASE)["status"] == "pass", run.output
    return run, {name.partition("/")[2]: case for name, case in run.cases.items()}


def test_an_npu_file_beside_the_suites(harness, python, tmp_path):
    run, cases = mixed_run(harness, tmp_path, NPU_FILE, "--device=npu")
    assert {
        name.removeprefix("TestIt.test_").removeprefix("TestIt."): case["status"]
        for name, case in cases.items()
    } == {
        **dict.fromkeys(["settings", "each_int8_0", "each_int8_29", "lenient"], "pass"),
        "other_chip": "skipped",
        "draws": "fail",
    }
    warning = "assertRtolEqual passed 1 of 1 int32 values that differ, as 100000 and 100009"
    assert [list(case["observed"].values()) for case in cases.values() if case["observed"]] == [
        [warning]
    ]
    assert f"Warnings:\n  test_theirs/TestIt.lenient: {warning}" in run.output

    failed = cases["TestIt.draws"]
    rerun = harness(*shlex.split(re.search("Rerun a case: pytest (.*)", run.output)[1]))
    assert [case["message"] for case in rerun.cases.values()] == [failed["message"]]
    assert re.search(r"Or its script: python \S*/repro/\S+\.py", run.output)
    same_draws = failed["message"].rpartition(": ")[2]
    assert same_draws in python(run.folder / failed["repro"]).stdout


def test_a_cuda_file_beside_the_suites(harness, python, tmp_path):
    options = ["--device=cuda", "--strict-markers", "--fault=paddle-bincount-recounts-later-blocks"]
    run, cases = mixed_run(harness, tmp_path, CUDA_FILE, *options)
    statuses = {name: case["status"] for name, case in cases.items()}
    assert statuses == {"spellings": "pass", "kernels": "pass", "moved_over": "fail"}, run.output
    script = run.folder / cases["moved_over"]["repro"]
    assert python(script).stderr.startswith("FAILED (value)")
    fixed = python(script, CONFORMANCE_FAULTS="")
    assert (fixed.returncode, fixed.stderr) == (0, "")


def test_a_real_device_has_no_stand_ins(harness, tmp_path):
    (tmp_path / "test_theirs.py").write_text(CUDA_FILE)
    run = harness("--device=cpu", "-n0", "test_theirs.py")
    assert run.status != 0
    assert "No module named 'megablocks'" in run.output
