"""What real stacks are read to do, imitated on the emulators. None of this has met a card."""

import pytest

from conformance.plugin.postmortem import cause_of_death
from conformance.reports import read_results


@pytest.fixture
def run(project):
    def run_on(stack, *options, device="npu"):
        project.env["STACK"] = stack
        return project.pytest(
            f"--device={device}", "--emulate=always", "--device-import=stacks", *options
        )

    return run_on


def suite(project, body):
    return project.write("test_it.py", f"\n        import pytest, torch\n{body}")


def without_float64(project):
    project.write(
        "declared.toml", '[[unsupported]]\ndtypes = ["float64", "complex128"]\nreason = "no FPU"'
    )
    return "--declarations=declared.toml"


def test_a_queue_that_drops_kernels_gets_a_fresh_worker(run, project):
    name = suite(
        project,
        """
        @pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16])
        def test_exp(device, dtype):
            device.check(torch.exp, torch.ones(3, dtype=dtype))
        """,
    )
    ran = run("a queue that drops kernels after a failed launch", name, without_float64(project))
    assert (ran.status, list(ran.statuses.values())) == (0, ["pass", "pass", "unsupported"])


def test_a_declared_dtype_that_only_kernels_refuse(run, project):
    suites = "--suite=device,random", "-k", "float64 or complex128"
    ran = run("kernels that refuse float64", *suites, "-n0", without_float64(project))
    assert ran.status == 0, ran.output
    refusing = {case["suite"] for case in ran.cases.values() if case["status"] == "unsupported"}
    assert refusing == {"device", "random"}


def test_what_pytorch_says_that_cuda_lacks_needs_no_declaration(run):
    options = "--suite=all", "--op=mm,histogram", "-n0", "-k", "samples or whole_tiles_and"
    ran = run("", *options, device="cuda")
    assert ran.status == 0, ran.output
    for name in ("mm,dtype=int32", "histogram,dtype=float32"):
        assert (
            ran.cases[f"opinfo/samples[op={name}]"]["excuse"]
            == "PyTorch lists no such kernel for cuda"
        )
    assert ran.statuses["opinfo/samples[op=mm,dtype=float32]"] == "pass"


def test_a_full_second_card_skips_its_cases(run):
    ran = run("a full second card", "--suite=device,bincount", "--level=smoke", "-n0")
    assert ran.status == 0, ran.output
    skipped = ran.cases["device/to_in_every_form[card=other]"]
    assert (skipped["status"], "npu:1, is busy or full" in skipped["message"]) == ("skipped", True)
    counting = ran.cases["bincount/counts_the_largest_value[dtype=uint8]"]
    assert (counting["status"], "busy or full" in str(counting["unchecked"])) == ("pass", True)


def test_checks_share_one_side_stream(run, project):
    assert (
        run("a workspace for each stream", "--suite=bincount", "--level=smoke", "-n0").status == 0
    )
    assert (project.root / "streams").read_text() == "2"  # With the default one.


def test_one_switch_leaves_out_the_calls_that_abort(run, project):
    name = suite(
        project,
        """
        def test_it(device):
            x = torch.ones(3)
            device.check(torch.gather, x, 0, torch.tensor([1]))
            device.check_raises(torch.gather, x, 2, torch.tensor([1]))
            device.check_raises(torch.gather, x, 0, torch.tensor([9]))
        """,
    )
    assert run("an abort for an index out of range", name).statuses == {"test_it/it": "crash"}
    safe = run("an abort for an index out of range", name, "--skip-unsafe-calls", "-n0")
    assert safe.status == 0
    assert [
        count for why, count in safe.cases["test_it/it"]["unchecked"].items() if "unsafe" in why
    ] == [1]


@pytest.mark.parametrize("option", ["--call-timeout=2", "--case-timeout=2"])
def test_a_slow_compiler_is_not_called_hung(run, project, option):
    name = suite(
        project, "        def test_it(device): device.check(torch.bincount, torch.tensor([1]))"
    )
    ran = run("a slow compiler", name, "--level=smoke", option)
    assert ran.status == 0, ran.output
    assert ran.cases["test_it/it"]["seconds"] > 3


@pytest.mark.fresh_processes
def test_a_forked_helper_does_not_stall_the_run(project):
    name = suite(
        project, "        def test_it(device): device.check(torch.bincount, torch.tensor([1]))"
    )
    project.env["STACK"] = "a forked helper"
    process = project.start_pytest("--device=npu", "--device-import=stacks", name)
    try:
        assert process.wait(timeout=120) == 1
    finally:
        project.write("over", "")
        process.kill()
        process.communicate()
    assert read_results(project.root / "conformance-report").cases[0].status == "crash"


def test_invalid_calls_after_a_device_side_assert_are_counted(project):
    name = suite(
        project,
        """
        import unruly

        def test_it(device):
            for _ in range(3):
                device.check_raises(torch.bincount, torch.tensor([-1]), minlength=unruly.POISON)
            device.check(torch.bincount, torch.tensor([1]))
        """,
    )
    case = project.pytest("--device=npu", "--device-import=unruly", name).cases["test_it/it"]
    variations = 4  # As a method, strided, and at two offsets.
    assert case["checks"] == 1
    assert sum(case["unchecked"].values()) == variations + 3


def test_a_crash_is_named_on_windows_too():
    assert cause_of_death(0xC0000005, "") == "an access violation"
    assert cause_of_death(3, "Windows fatal exception: stack overflow\n") == "stack overflow"
    assert (cause_of_death(-11, ""), cause_of_death(3, "")) == ("SIGSEGV", "")


def test_float8_types_are_covered_if_the_device_takes_them(run, project):
    project.write(
        "undeclared.py",
        """
        from conformance.devices.cuda import emulator
        from msgspec.structs import replace

        declared = emulator.CHIP.declarations
        vars(emulator.CHIP)["declarations"] = replace(declared, float8=())
        """,
    )
    options = "--device-import=undeclared", "--suite=cast", "-k", "rounding_ties and float32"
    ran = run("a float8 cast that spoils the device", *options, device="cuda")
    targets = {case["params"]["target"] for case in ran.cases.values()}
    assert {name for name in targets if "float8" in name} == {
        "float8_e4m3fn",
        "float8_e4m3fnuz",
        "float8_e5m2fnuz",
    }
    assert ran.status == 0, ran.output


def test_printing_may_need_the_float64_that_a_device_lacks(run, project):
    options = "--suite=device", "-k", "one_element_is_a_number or rebinding", "-n0"
    stack = "kernels that refuse float64"
    ran = run(stack, *options, without_float64(project), device="cuda")
    assert (ran.status, set(ran.statuses.values())) == (0, {"pass", "unsupported"}), ran.output
    assert run(stack, *options, device="cuda").status == 1


def test_a_formula_that_pytorch_lacks_is_no_fault_of_the_device(run):
    options = (
        "--suite=training",
        "--op=nn.functional.linear,tanh",
        "-k",
        "forward_mode or second",
        "-n0",
    )
    ran = run("a kernel for linear", *options)
    assert ran.status == 0, ran.output
    assert ran.statuses["training/forward_mode[op=nn.functional.linear]"] == "skipped"
    assert ran.statuses["training/forward_mode[op=tanh]"] == "pass"
    assert "PyTorch has no such derivative of `linear`" in ran.output


TRAINING = """
    import torch
    from torch import nn
    from torch.nn.functional import scaled_dot_product_attention as attention

    torch.manual_seed(0)
    first = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(0.2)).to("cuda_emu")
    lstm, gru = nn.LSTMCell(16, 16).to("cuda_emu"), nn.GRUCell(16, 16).to("cuda_emu")
    x = first(torch.randn(4, 6, 16).to("cuda_emu"))
    heads = gru(lstm(x.flatten(0, 1))[0]).view(2, 2, 6, 16) * 4
    halves = attention(*[heads.bfloat16()] * 3, is_causal=True)
    (attention(heads, heads, heads, scale=0.5) + halves).square().sum().backward()
    with torch.inference_mode():
        first.eval()(x)
"""
CUDAS_OPS = {
    f"{op}{ending}"
    for op in (
        *("cudnn_batch_norm", "native_dropout", "_thnn_fused_gru_cell"),
        *("_scaled_dot_product_efficient_attention", "_scaled_dot_product_flash_attention"),
    )
    for ending in ("", "_backward")
} | {"_thnn_fused_lstm_cell", "_thnn_fused_lstm_cell_backward_impl"}


@pytest.mark.parametrize("stack", ["", "attention that loses its scale in the backward pass"])
def test_an_audit_judges_the_ops_that_cuda_chooses(project, stack):
    project.env["STACK"] = stack
    options = "--device=cuda", "--emulate=always", "--device-import=stacks"
    ran = project.conformance("audit", *options, project.write("train.py", TRAINING))
    passed = {case["op"] for case in ran.cases.values() if case["status"] == "pass"}
    failed = {case["op"] for case in ran.cases.values() if case["status"] == "fail"}
    wrong = {"_scaled_dot_product_efficient_attention_backward"} if stack else set()
    assert (ran.status, failed, CUDAS_OPS - passed) == (len(wrong), wrong, wrong), ran.output
