"""`--op` takes the name of a kernel, as a report's culprits have it."""

import json
from pathlib import Path

import pytest
import torch

from conformance.formats.settings import ops_with_main_kernel

NPU = "--device=npu", "--emulate=always", "--suite=all", "-q", "-n0"


@pytest.mark.skipif(
    not torch.__version__.startswith("2.13."), reason="the table is derived from torch 2.13"
)
def test_the_table_is_what_the_installed_torch_gives(project):
    ran = project.python(str(Path(__file__).with_name("derive_main_kernels.py")), imports="harness")
    derived = json.loads(ran.output[ran.output.index("{\n") :])
    missing = {kernel: set(ops) - ops_with_main_kernel(kernel) for kernel, ops in derived.items()}
    assert len(derived) > 300
    assert {kernel: ops for kernel, ops in missing.items() if ops} == {}


def test_a_kernel_selects_the_cases_of_its_ops_in_every_suite(project):
    kernels = "silu_backward,_scaled_dot_product_efficient_attention,aten::nll_loss_forward.output"
    ran = project.pytest(*NPU, "--co", f"--op={kernels}")
    for test in (
        "test_opinfo.py::test_gradients[nn.functional.silu-float32]",
        "test_pairwise.py::test_gradients[nn.functional.silu-float32]",
        "test_modules.py::test_module[nn.SiLU-",
        "test_attention.py::",
        "test_opinfo.py::test_samples[nn.functional.cross_entropy-float32]",
    ):
        assert test in ran.output
    assert "gelu" not in ran.output


@pytest.mark.parametrize(("fault", "status"), [("softmax-inner", 1), ("", 0)])
def test_a_softmax_that_is_wrong_off_the_last_dimension_fails(project, fault, status):
    options = "--device-import=default_faults", f"--fault={fault}", "--level=smoke"
    ran = project.pytest(*NPU, *options, "--op=_softmax", "-k", "opinfo/")
    assert ran.status == status, ran.output
    assert "opinfo/samples[op=softmax,dtype=float32]" in ran.cases
