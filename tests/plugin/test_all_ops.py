"""`--suite=all`, as a user runs it."""

import re
import sys
from pathlib import Path

import pytest

from conformance import api

WATCHES_IMPORTS = """
import sys, torch, hypothesis

def pytest_sessionfinish():
    torch.backends.cudnn.benchmark = False  # OpInfo's import would make this raise.
    print("OpInfo:", "torch.testing._internal.common_methods_invocations" in sys.modules)
    print("compiler:", "torch._inductor.utils" in sys.modules)
    print("profile:", hypothesis.settings.get_current_profile_name())
"""
ONE_OP = "--device=npu", "--suite=all", "--op=aten::gelu", "--level=smoke", "-n0"


def test_one_op_by_its_aten_name_is_judged_in_breadth_and_depth(project):
    ran = project.pytest(*ONE_OP)
    assert ran.status == 0, ran.output
    assert ran.statuses == {
        "elementwise/every_magnitude[op=nn.functional.gelu,dtype=float32]": "pass",
        "models/calls[model=vit,op=gelu,dtype=float32]": "pass",
        "opinfo/gradients[op=nn.functional.gelu,dtype=float32]": "pass",
        "opinfo/samples[op=nn.functional.gelu,dtype=float32]": "pass",
    }
    gradients = ran.cases["opinfo/gradients[op=nn.functional.gelu,dtype=float32]"]
    assert gradients["aten_ops"]["gelu_backward"] == "fallback"
    assert gradients["aten_ops"]["detach"] == "native"
    assert "gelu" in ran.results["run"]["all_aten_ops"]["core"]


@pytest.mark.fresh_processes
def test_loading_opinfo_imports_no_compiler_and_changes_no_setting(project):
    project.write("watch.py", WATCHES_IMPORTS)
    # A recorded call is validated by PyTorch's meta kernels, which import the compiler themselves.
    ran = project.pytest(*ONE_OP, "-k", "not models", "-p", "watch")
    assert list(ran.statuses.values()) == ["pass"] * 3, ran.output
    assert "OpInfo: True\ncompiler: False\nprofile: conformance" in ran.output


def test_opinfo_collects_only_the_op_that_is_asked_for(project):
    script = """
        import pytest

        class Names:
            def pytest_itemcollected(self, item):
                print("collected", item.name)

        pytest.main(["--device=cpu", "--suite=opinfo", "--op=topk", "-n0", "--co"], [Names()])
    """
    output = project.python(project.write("collect.py", script), imports="harness").output
    ops = set(re.findall(r"collected test_\w+\[(\w+)", output))
    assert ops - {"NOTSET"} == {"topk"}


@pytest.mark.fresh_processes
def test_other_suites_do_not_import_opinfo(project):
    project.write("watch.py", WATCHES_IMPORTS)
    ran = project.pytest(
        "--device=cpu", "--suite=sorting", "--op=mode", "--level=smoke", "-n0", "-p", "watch"
    )
    assert ran.status == 0, ran.output
    assert "OpInfo: False" in ran.output


def test_a_wrong_gradient_has_a_script_that_tells_the_fault(project):
    case = "normalization/gradients[op=nn.functional.batch_norm,dtype=float32]"
    fault = "--fault=mps-batchnorm-backward-channels-last"
    ran = project.pytest("--device=npu", fault, f"--case={case}", "--report-dir=out", folder="out")
    assert ran.statuses == {case: "fail"}
    assert "the gradient of" in ran.cases[case]["message"]
    assert project.repro(ran, case).status == 1
    project.env["CONFORMANCE_FAULTS"] = ""
    assert project.repro(ran, case).status == 0


def test_a_declared_cast_explains_the_ops_that_are_made_of_it(project):
    case = "opinfo/samples[op=float_power,dtype=float32]"
    ran = project.pytest("--device=npu", f"--case={case}", "--report-dir=out", "-n0", folder="out")
    assert ran.statuses == {case: "deviation"}


def test_the_whole_public_api_is_listed():
    listed = (Path(__file__).parents[2] / "docs" / "api.md").read_text()
    methods = [name for name in vars(api.Device) if not name.startswith("_")]
    assert [name for name in (*api.__all__, *methods) if f"`{name}" not in listed] == []


def test_opinfo_loads_while_the_stand_ins_claim_a_gpu(project):
    script = """
        from conformance.devices import standins
        from conformance.devices.cuda import emulator
        from conformance.torchapi import opinfo

        emulator.install()
        standins.install("cuda")
        import torch

        print(torch.cuda.is_available(), len(opinfo.database()) > 600)
    """
    ran = project.run(sys.executable, project.write("loads.py", script))
    assert ran.output.endswith("True True\n"), ran.output
