from pathlib import Path

import pytest

CASE = "--case=bincount/empty_input[dtype=int32]"


@pytest.fixture(scope="module")
def site(install):
    return install(Path(__file__).with_name("torch-npu-double"))


@pytest.mark.parametrize(("chip", "is_old"), [("Ascend910B3", False), ("Ascend910A", True)])
def test_an_installed_stack_is_real_and_says_what_its_chip_lacks(harness, site, chip, is_old):
    run = harness("--device=npu:1", "-n0", CASE, PYTHONPATH=site, NPU_DOUBLE=chip)
    assert run.status == 0, run.output
    device = run.results["device"]
    assert (device["emulated"], device["chip"], device["cards"]) == (False, chip, 2)
    versions = {"torch_npu": "2.13.0", "cann": "8.2.RC1", "driver": "25.0.1"}
    assert versions.items() <= device["versions"].items()
    for declared in ("saturates-float-overflow", "bfloat16 needs"):
        assert (declared in str(device["declarations"])) == is_old


@pytest.mark.parametrize(
    ("machine", "option", "message"),
    [
        ("no card", "-n0", "finds no npu card"),
        ("no toolkit", "-n1", "libhccl.so"),
    ],
)
def test_an_installed_stack_is_never_silently_emulated(harness, site, machine, option, message):
    run = harness("--device=npu", option, CASE, PYTHONPATH=site, NPU_DOUBLE=machine)
    assert (run.status, run.cases) == (4, {}), run.output
    assert message in run.output
    assert "Traceback" not in run.output
