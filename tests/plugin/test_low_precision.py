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


LONG_SUMS = """
    from conformance.devices.emulation import quantized

    right = quantized.accumulate

    def high(left, other, dtypes):
        return right(left, other, dtypes) * (1.03 if left.shape[1] >= 4096 else 1)

    quantized.accumulate = high
"""
DECODE = """
    import sys, torch

    torch.manual_seed(0)
    x, weights = torch.randn(1, 14336), torch.randn(64, 14336) * 40
    one, to = torch.tensor(0.01), lambda *tensors: [each.to(sys.argv[1]) for each in tensors]
    left, right = (each.to(torch.float8_e4m3fn) for each in (x * 40, weights))
    left, right, one = to(left, right, one)
    torch._scaled_mm(left, right.t(), one, one, out_dtype=torch.bfloat16)
    scales = torch.rand(64).bfloat16()
    torch._weight_int8pack_mm(*to(x.bfloat16(), weights.clamp(-127, 127).char(), scales))
"""


@pytest.mark.parametrize("is_high", [False, True])
def test_3_percent_in_one_long_row_shows_with_exact_values(project, is_high):
    script, options = project.write("decode.py", DECODE), ["--device=cuda", "--emulate=always"]
    project.write("long_sums.py", LONG_SUMS)
    options += ["--device-import=long_sums" if is_high else "--fault=legal-float8-sums-in-13-bits"]
    assert project.conformance("record", "--output=decode.json", script, "cpu").status == 0
    audit = project.conformance("audit", *options, script, "cuda_emu").cases
    for cases in audit, project.pytest(*options, "--workload=decode.json").cases:
        statuses = {c["op"]: c["status"] for c in cases.values() if c["op"].endswith("_mm")}
        assert statuses == dict.fromkeys(
            ["_scaled_mm", "_weight_int8pack_mm"], "fail" if is_high else "pass"
        )


@pytest.mark.parametrize(
    ("error", "status"),
    [
        ("RuntimeError('block scales are not supported')", 0),
        ("RuntimeError('CUDA error: an illegal memory access was encountered')", 1),
        ("IndexError('list index out of range')", 1),
    ],
)
def test_a_crash_is_not_excused_as_a_recipe_that_the_device_lacks(project, error, status):
    raising = f"""
        from conformance.devices.emulation import quantized

        right = quantized.operands

        def operands(matrices, scales):
            if scales.kinds[0] > 1:
                raise {error}
            return right(matrices, scales)

        quantized.operands = operands
    """
    project.write("raising.py", raising)
    chosen = "--suite=lowp", "--level=smoke", "--op=_scaled_mm", "--device-import=raising"
    ran = project.pytest(*NPU, *chosen)
    assert ran.status == status, ran.output


def test_a_function_that_holds_a_scaled_product_blames_nobody(project):
    suite = """
        import torch

        def layer(x, weight, scale):
            return torch._scaled_mm(x, weight.t(), scale, scale, out_dtype=torch.float32) + 1

        def test_layer(device):
            x, weight = (torch.randn(16, 64).to(torch.float8_e4m3fn) for _ in range(2))
            device.check(layer, x, weight, torch.tensor(0.5))
    """
    ran = project.pytest("--device=cuda", "--emulate=always", project.write("test_own.py", suite))
    assert ran.statuses == {"test_own/layer": "skipped"}, ran.output
    assert "INCONCLUSIVE" in ran.output
