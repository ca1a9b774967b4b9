"""The low-precision ops in a suite, an audit and a workload, as a user runs them."""

import shutil
from pathlib import Path

import pytest

NPU = "--device=npu", "--emulate=always"
HIGH = "--fault=scaled-mm-5-percent-high"
SCALED = {"_scaled_mm", "_scaled_mm_v2", "_scaled_grouped_mm"}
OTHERS = {"_grouped_mm", "_int_mm", "_weight_int8pack_mm", "_weight_int4pack_mm"}
OTHERS |= {"_convert_weight_to_int4pack", "_fused_moving_avg_obs_fq_helper"}
OTHERS |= {"fake_quantize_per_channel_affine_cachemask"}
RECORD_ON_NPU = """
import sys
from conformance.cli import main
from conformance.devices.npu import emulator

emulator.install()
sys.exit(main())
"""


@pytest.fixture
def script(project):
    shutil.copy(Path(__file__).parent / "mocks" / "quantized_model.py", project.root)
    return "quantized_model.py"


def assert_only_the_scaled_products_fail(project, ran):
    statuses = {(case["op"], case["status"]) for case in ran.cases.values()}
    expected = {(op, "fail") for op in SCALED} | {(op, "pass") for op in OTHERS}
    assert {each for each in statuses if each[0] in SCALED | OTHERS} == expected, ran.output
    assert "1.05 times the right value" in ran.output
    assert_the_script_shows_it(
        project, ran, next(name for name in ran.cases if "float4" in name and "_mm" in name)
    )


def assert_the_script_shows_it(project, ran, case):
    assert project.repro(ran, case).status == 1
    project.env["CONFORMANCE_FAULTS"] = ""
    assert project.repro(ran, case).status == 0


def test_an_audit_sees_5_percent(project, script):
    ran = project.conformance("audit", *NPU, HIGH, script, "npu")
    assert_only_the_scaled_products_fail(project, ran)


def test_a_workload_sees_5_percent(project, script):
    recorder = project.write("record_on_npu.py", RECORD_ON_NPU)
    ran = project.python(
        recorder, "record", "--output=model.json", script, "npu", imports="harness"
    )
    assert ran.status == 0, ran.output
    assert_only_the_scaled_products_fail(
        project, project.pytest(*NPU, HIGH, "--workload=model.json")
    )


def test_the_suite_says_what_a_failure_needs(project):
    empty, tail = (
        "lowp/groups[cut=inner,dtype=bfloat16]",
        "lowp/scaled_shapes[op=_scaled_mm,recipe=nvfp4]",
    )
    right = "lowp/int4_weights[dtype=bfloat16,group_size=32,tiles=2]"
    faults = "grouped-mm-skips-empty-group,scaled-mm-drops-tail,legal-quantized-split-k-in-16-bits"
    ran = project.pytest(
        *NPU,
        "--report-dir=conformance-report",
        f"--fault={faults}",
        *(f"--case={c}" for c in (empty, tail, right)),
    )
    assert ran.status == 1, ran.output
    assert ran.statuses == {empty: "fail", tail: "fail", right: "pass"}, ran.output
    assert "only when a group is empty" in ran.cases[empty]["failure"]["diagnosis"]
    assert (
        "= 1 x 160 x 16, and passes if the inner size is 128"
        in ran.cases[tail]["failure"]["diagnosis"]
    )
    assert_the_script_shows_it(project, ran, tail)
