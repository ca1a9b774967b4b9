"""`conformance audit`, as a user runs it."""

import shutil
import signal
import sys
from pathlib import Path

import pytest

TRAIN = Path(__file__).parent / "mocks" / "train.py"
FORWARD_LINE = 1 + next(
    at for at, line in enumerate(TRAIN.read_text().splitlines()) if "The forward line" in line
)
NPU = "--device=npu", "--emulate=always", "--device-import=model_faults"
AUDIT = "audit", *NPU


@pytest.fixture
def audit(project):
    shutil.copy(TRAIN, project.root)
    project.env["OMP_NUM_THREADS"] = "1"
    return lambda *options, steps=3: project.conformance(
        *AUDIT, *options, "train.py", "npu", str(steps)
    )


def blamed(ran):
    return {c["op"]: c for c in ran.cases.values() if c["status"] not in ("pass", "skipped")}


def own_line(ran):
    return next(line for line in ran.output.splitlines() if line.startswith("OWN"))


def exits_with_and_without_the_fault(project, ran, case):
    with_it = project.repro(ran, case["id"]).status
    project.env["CONFORMANCE_FAULTS"] = ""
    return with_it, project.repro(ran, case["id"]).status


def test_a_correct_device_passes_and_the_script_gets_what_it_would_have(project, audit):
    ran = audit("--every-call")
    assert (ran.status, blamed(ran)) == (0, {}), ran.output
    assert "No wrong op was found" in ran.output
    assert "native_dropout, rand: a result that is random" in ran.output
    assert "fell back to the CPU" in ran.output
    assert {"addmm", "gelu_backward", "lerp", "_to_copy"} <= {
        case["op"] for case in ran.cases.values() if case["checks"] == case["calls"]
    }
    for case in ran.cases.values():
        assert case["checks"] + sum(case["unchecked"].values()) == case["calls"]
    start = "from conformance.devices.npu import emulator; emulator.install(); import train"
    assert own_line(project.python("-c", start, "npu", "3")) == own_line(ran)


def test_it_names_the_op_its_place_and_the_size_that_matters(project, audit):
    ran = audit("--fault=addmm-off-at-one-size", "--baseline=known.toml", "--update-baseline")
    (case,) = blamed(ran).values()
    assert case["op"] == "addmm"
    failure = case["failure"]
    assert failure["arguments"]["mat1"] == "float32[6, 3072]"
    assert failure["detail"] == "scaled: the elements are 1.01 times the right value"
    assert failure["diagnosis"].startswith("only when the inner size is 3072;")
    where = f"in Net.mlp.2, at train.py:{FORWARD_LINE}, step 1"
    assert f"First wrong op:\n  addmm\n  {where}\n" in ran.output
    assert all(where in (ran.folder / name).read_text() for name in ("report.html", "summary.md"))
    assert (ran.folder / case["repro"]).stat().st_size < 10_000

    assert audit("--fault=addmm-off-at-one-size", "--baseline=known.toml").status == 0
    assert "Unexpected pass" in audit("--baseline=known.toml", "--report-dir=fixed").output
    assert exits_with_and_without_the_fault(project, ran, case) == (1, 0)


def test_a_backward_op_is_placed_in_the_module_of_its_forward_op(audit):
    ran = audit("--fault=backward")
    assert (ran.status, list(blamed(ran))) == (1, ["gelu_backward"])
    failure = blamed(ran)["gelu_backward"]["failure"]
    assert "in Net.mlp.1 (backward)" in ran.output
    assert failure["where"]["source"] == f"train.py:{FORWARD_LINE}"
    assert failure["detail"].endswith("all in the last 2 of 3,072 along dimension 1")


def test_a_bug_that_begins_late_is_met_and_its_script_waits_for_it(project, audit):
    ran = audit("--fault=late", steps=130)
    (case,) = blamed(ran).values()
    assert case["op"] == "gelu"
    assert 100 <= case["failure"]["where"]["step"] <= 125
    assert case["checks"] < 20
    assert exits_with_and_without_the_fault(project, ran, case) == (1, 0)


def test_a_nan_is_caught_in_a_call_that_is_not_sampled_and_does_not_spread_blame(audit):
    ran = audit("--fault=nan-once", steps=14)
    assert list(blamed(ran)) == ["addcdiv"], ran.output
    failure = blamed(ran)["addcdiv"]["failure"]
    assert (failure["where"]["step"], failure["where"]["phase"]) == (5, "optimizer")
    assert failure["detail"].startswith("NaN: 1 of 50 elements")
    assert "failed and then passed" in failure["diagnosis"]


def test_a_scripts_own_values_are_saved_only_when_asked(project):
    project.write("own.py", "import torch\ntorch.tensor([0.123456, 0.654321]).to('npu').tanh()")
    ran = project.conformance(*AUDIT, "--fault=one-value", "own.py")
    case = blamed(ran)["tanh"]
    assert "only the script's own values" in case["failure"]["diagnosis"]
    assert not case["repro"]
    everything = "".join(path.read_text() for path in ran.folder.rglob("*.*")) + ran.output
    assert "0.1234" not in everything and "0.6543" not in everything

    ran = project.conformance(*AUDIT, "--fault=one-value", "--save-inputs", "own.py")
    assert len(list(ran.folder.glob("inputs/*.pt"))) == 1
    assert exits_with_and_without_the_fault(project, ran, blamed(ran)["tanh"]) == (1, 0)


@pytest.mark.parametrize(("fault", "status"), [("crash", "crash"), ("hang", "timeout")])
def test_a_crash_or_a_hang_names_the_call_and_keeps_what_was_judged(audit, fault, status):
    ran = audit(f"--fault={fault}", "--call-timeout=3", steps=9)
    assert ran.status == 1
    assert {op: case["status"] for op, case in blamed(ran).items()} == {"gelu": status}
    failure = blamed(ran)["gelu"]["failure"]
    assert (failure["where"]["step"], failure["where"]["module"]) == (4, "Net.mlp.1")
    assert "model_faults.py" in failure["stack"]
    assert ran.cases["audit/addmm[dtype=float32]"]["checks"] > 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_names_the_call(project, audit, number):
    command = sys.executable, "-m", "conformance", *AUDIT, "--fault=hang", "train.py", "npu", "9"
    process = project.start(*command, start_new_session=True)
    assert any(line == "hanging\n" for line in process.stdout)
    process.send_signal(number)
    output = process.stdout.read()
    assert process.wait() == 2
    assert "interrupted. Its latest call was aten.gelu.default(float32[6, 3072])" in output
    assert (project.root / "conformance-report" / "report.html").exists()


def test_a_missing_op_is_unsupported_and_the_scripts_own_mistake_is_not(project, audit):
    ran = audit("--fault=missing")
    assert {op: case["status"] for op, case in blamed(ran).items()} == {"gelu": "unsupported"}
    refused = blamed(ran)["gelu"]
    assert "gelu" in refused["failure"]["call"]
    assert "aten.gelu" in (ran.folder / refused["repro"]).read_text()
    assert "gelu for float32, in Net.mlp.1" in ran.output

    project.write("bad.py", "import torch\nx = torch.ones(2, 3, device='npu')\n(x + x) @ x")
    ran = project.conformance(*AUDIT, "bad.py")
    assert (ran.status, blamed(ran)) == (1, {})
    assert "the script raised RuntimeError" in ran.results["run"]["incomplete"]
    assert "aten.mm.default" in ran.results["run"]["incomplete"]
    assert ran.cases["audit/add[dtype=float32]"]["status"] == "pass"


def test_a_script_that_never_uses_the_device_does_not_pass(project):
    project.write("idle.py", "import sys, torch\ntorch.ones(2) + 1\nprint(sys.argv)")
    ran = project.conformance(*AUDIT, "idle.py", "--device=mine", "-x")
    assert "['idle.py', '--device=mine', '-x']" in ran.output
    assert ran.status == 1
    assert "The script made no call on the device" in ran.output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--device=npu", "absent.py"), "there is no script absent.py"),
        (("--device=npu", "-m", "absent.main"), "there is no module absent.main"),
        (("train.py",), "name the device"),
        (("--device=nup", "train.py"), "Did you mean 'npu'"),
        (("--device=ipu", "--emulate=always", "train.py"), "no single calls to audit"),
        (("--device=npu", "--baseline=absent.toml", "train.py"), "absent.toml"),
    ],
)
def test_it_says_why_it_cannot_start(project, audit, arguments, words):
    ran = project.conformance("audit", *arguments)
    assert (ran.status, words in ran.output) == (4, True), ran.output


def test_ranks_report_for_themselves_and_merge(project):
    project.write(
        "ranks.py",
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        torch.nn.functional.gelu(torch.randn(8).to("npu"))
        dist.barrier()
        """,
    )
    launch = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    command = sys.executable, *launch, "-m", "conformance", *AUDIT
    project.run(*command, "--fault=second-rank", "ranks.py")
    ranks = [f"conformance-report/rank-{rank}" for rank in (0, 1)]
    merged = project.conformance("merge", *ranks)
    assert merged.status == 1, merged.output
    assert merged.statuses["audit/gelu[dtype=float32,rank=0]"] == "pass"
    assert "First wrong op:\n  gelu, on rank 1" in merged.output


def test_the_context_manager_follows_threads_and_ends_with_its_block(project):
    project.write(
        "server.py",
        """
        import threading, torch, torch.distributed as dist
        from conformance.audit import Audit

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        layer = torch.nn.Linear(4, 4)

        def serve():
            with torch.inference_mode(), torch.autocast("cpu"):
                layer(torch.ones(2, 4))

        with Audit("cpu") as audit:
            thread = threading.Thread(target=serve)
            thread.start()
            thread.join()
            dist.all_reduce(torch.ones(2))
        torch.ones(2).exp()
        assert audit.passed
        """,
    )
    ran = project.python("server.py", imports="harness")
    assert ran.status == 0, ran.output
    assert ran.cases["audit/addmm[dtype=bfloat16]"]["modules"] == ["Linear"]
    assert ran.statuses["audit/addmm[dtype=bfloat16]"] == "pass"
    assert ran.statuses["audit/c10d::allreduce[dtype=float32]"] == "pass"
    assert not any("exp" in name for name in ran.cases)


def test_a_backends_own_composite_is_judged_as_a_whole(project):
    """Each call that this attention makes is right, and its result is not."""
    project.write(
        "attend.py",
        """
        import torch
        torch.manual_seed(0)
        x = torch.randn(1, 2, 8, 16).to("npu", torch.bfloat16).requires_grad_()
        # With large keys each query would attend to itself alone, and a leak would change little.
        y = torch.nn.functional.scaled_dot_product_attention(x, x / 2, x, is_causal=True)
        y.sum().backward()
        """,
    )
    ran = project.conformance(*AUDIT, "--fault=mps-causal-attention-leaks-in-fours", "attend.py")
    op = "scaled_dot_product_attention"
    assert list(blamed(ran)) == [op], ran.output
    assert exits_with_and_without_the_fault(project, ran, blamed(ran)[op]) == (1, 0)


def test_a_generator_of_another_device_is_the_scripts_mistake(project):
    project.write(
        "draws.py",
        """
        import contextlib, torch
        with contextlib.suppress(RuntimeError):
            torch.rand(3, device="npu", generator=torch.Generator())
        torch.rand(3, device="npu").exp()
        """,
    )
    ran = project.conformance("audit", *NPU, "draws.py")
    assert (ran.status, blamed(ran)) == (0, {}), ran.output
