"""An audit follows the launches of Triton kernels. They run in Triton's interpreter here."""

import importlib.util

import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")

SCRIPT = """
    import sys, threading, torch
    from triton_kernels import *

    x, y = (torch.randn(40).to(sys.argv[1]) for _ in range(2))
    out, right = torch.empty_like(x), (x + y + y).cpu().exp()
    add.warmup(x, y, out, 40, BLOCK=16, grid=(3,))
    add[(3,)](x, y, out, 40, BLOCK=16, num_warps=2)
    add[(3,)](out, y, out, 40, 16)  # One tensor is given twice.
    exp_in_place[lambda given: (-(-40 // given["BLOCK"]),)](out, 40)
    torch.testing.assert_close(out.cpu(), right)
    rows = torch.randn(5, 30).to(x.device)[:, :20]
    softmax[(5,)](rows, rows.new_empty(5, 20), 30, 20, 32)
    shift[(1,)](y[1:17], y[:16], 16)
    unknown[(1,)](x, 2.0)
    launch = scale_all_but_the_last[(1,)]
    thread = threading.Thread(target=launch, args=(x, torch.zeros_like(x), 40, 0.3, 64))
    thread.start(), thread.join()
"""


@pytest.mark.fresh_processes  # Triton reads its variable as it is imported.
@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_each_launch_is_judged_or_counted(project, device):
    project.env["TRITON_INTERPRET"] = "1"
    script = project.write("launches.py", SCRIPT)
    ran = project.conformance("audit", f"--device={device}", "--save-inputs", script, device)
    cases = {case["op"]: case for case in ran.cases.values()}
    launched = {op: case["status"] for op, case in cases.items() if op.startswith("triton::")}
    assert launched == {
        "triton::add": "pass",
        "triton::exp_in_place": "pass",
        "triton::softmax": "pass",
        "triton::scale_all_but_the_last": "fail",
        "triton::shift": "unjudged",
        "triton::unknown": "unjudged",
    }, ran.output
    assert [op for op, case in cases.items() if case["status"] == "fail"] == [
        "triton::scale_all_but_the_last"
    ]
    assert not {"set", "new_empty_strided", "clone"} & set(cases)  # Triton's own calls.
    assert [cases[f"triton::{op}"]["checks"] for op in ("add", "exp_in_place")] == [2, 1]
    wrong = cases["triton::scale_all_but_the_last"]
    assert not wrong.get("repro")
    assert not wrong.get("flaky")
    assert "overlaps another argument" in str(cases["triton::shift"]["unchecked"])
    assert "def unknown(x, value, extra): ..." in ran.output
    assert 'register_reference("triton::unknown", unknown)' in ran.output


@pytest.mark.fresh_processes
def test_a_workload_says_that_it_leaves_launches_out(project):
    project.env["TRITON_INTERPRET"] = "1"
    ran = project.conformance("record", "--output=w.json", project.write("s.py", SCRIPT), "cpu")
    assert "Left out: 2 calls of triton::add: a workload holds no code" in ran.output, ran.output
    assert "triton" not in (project.root / "w.json").read_text()


def test_a_real_kernels_launch_is_handed_over_and_its_warm_up_is_not(project):
    script = """
        import torch, triton
        from conformance.audit.triton_launches import following_triton

        @triton.jit
        def kernel(x, size): ...

        def on_call(op, arguments, make_the_call):
            print(op.name(), *arguments)
            return make_the_call()

        # No card is here to compile for.
        triton.JITFunction.run = lambda self, *args, grid, warmup: "compiled"
        with following_triton(on_call, "cpu"):
            print(kernel.warmup(torch.float32, 1, grid=(1,)), kernel[(1,)](torch.ones(1), 1))
        kernel[(1,)](torch.ones(1), 1)
    """
    ran = project.python(project.write("real.py", script))
    assert ran.output == "triton::kernel x size\ncompiled compiled\n"
