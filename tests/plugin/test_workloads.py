"""`conformance record`, `--workload` and `--suite=models`, as a user runs them."""

import json
import shutil
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
NPU = "--device=npu", "--emulate=always", "--device-import=model_faults", "-q"


def record(project, device):
    shutil.copy(TESTS / "plugin" / "mocks" / "train.py", project.root)
    ran = project.conformance("record", "--output=net.json", "train.py", device, "2")
    assert ran.status == 0, ran.output
    return json.loads((project.root / "net.json").read_text())


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_workload_shows_what_is_wrong_and_where(project, device):
    calls = record(project, device)["calls"]
    assert (project.root / "net.json").stat().st_size < 50_000
    assert not {"normal_.default", "uniform_.default"} & {call["op"] for call in calls}
    ran = project.pytest(*NPU, "--workload=net.json", "--fault=addmm-off-at-one-size,missing")
    assert ran.results["run"]["suites"] == ["workload"]
    wrong = {
        name: status for name, status in ran.statuses.items() if status not in ("pass", "skipped")
    }
    assert wrong == {
        "workload/calls[name=net,op=addmm,dtype=float32]": "fail",
        "workload/calls[name=net,op=gelu,dtype=float32]": "unsupported",
    }, ran.output
    assert "addmm\n  in Net.mlp.2" in ran.output
    assert "Missing ops:\n  gelu for float32, in Net.mlp.1" in ran.output
    assert ran.cases["workload/calls[name=net,op=gelu,dtype=float32]"]["repro"]
    assert ran.statuses["workload/calls[name=net,op=nll_loss_backward,dtype=float32]"] == "pass"
    assert project.repro(ran, "workload/calls[name=net,op=addmm,dtype=float32]").status == 1


def test_a_workload_of_format_1_still_runs_however_it_was_saved(project):
    text = (TESTS / "samples" / "workload-1.json").read_text()
    (project.root / "saved.json").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    other = json.dumps(json.loads(text) | {"name": "other"}, sort_keys=True, indent=2)
    (project.root / "other.json").write_bytes(other.replace("float32", "Float32").encode("utf-16"))
    ran = project.pytest(*NPU, "--workload=saved.json", "--workload=other.json")
    assert ran.status == 0, ran.output
    net, other = (
        {
            (c["op"], c["params"]["dtype"]): c["checks"]
            for c in ran.cases.values()
            if name in c["id"]
        }
        for name in ("name=net", "name=other")
    )
    assert net == other
    assert net["addmm", "float32"] == 2


def test_a_bad_workload_stops_the_run_before_any_case(project):
    call = {
        "op": "from_file.default",
        "arguments": {"filename": "written", "shared": True, "size": 9},
    }
    project.write("bad.json", json.dumps({"format": 1, "name": "bad", "calls": [call]}))
    ran = project.pytest(*NPU, "--workload=bad.json")
    assert ran.status == 4
    assert "the workload bad, call 1: a workload may not call from_file" in ran.output
    assert not (project.root / "written").exists()


def test_a_script_that_fails_leaves_an_earlier_workload_alone(project):
    project.write("net.json", "earlier")
    project.write("broken.py", "import torch\ntorch.ones(2)\n1 / 0")
    ran = project.conformance("record", "--output=net.json", "broken.py")
    assert (ran.status, (project.root / "net.json").read_text()) == (1, "earlier")
    assert "ZeroDivisionError" in ran.output


def test_the_models_suite_catches_a_bug_at_one_size(project):
    options = "--suite=models", "--level=smoke", "--op=addmm,gelu"
    ran = project.pytest(*NPU, *options, "--fault=addmm-off-at-one-size")
    assert ran.statuses == {
        "models/calls[model=vit,op=addmm,dtype=float32]": "fail",
        "models/calls[model=vit,op=gelu,dtype=float32]": "pass",
    }
    assert "only when the inner size is 3072" in ran.output


def test_calls_on_a_backend_that_the_script_loads_are_recorded(project):
    script = """
        import torch
        from conformance.devices.npu import emulator

        emulator.install()
        torch.ones(2, 3).to("npu").tanh()
    """
    ran = project.conformance("record", "--output=net.json", project.write("loads.py", script))
    assert ran.status == 0, ran.output
    assert '"tanh.default"' in (project.root / "net.json").read_text()


def test_a_call_that_raised_is_not_recorded(project):
    project.write(
        "tries.py",
        """
        import contextlib, torch
        x = torch.ones(2, 3)
        with contextlib.suppress(RuntimeError):
            x @ x
        with contextlib.suppress(RuntimeError):
            x.t().view(-1)
        x.view(-1)
        """,
    )
    assert project.conformance("record", "--output=net.json", "tries.py").status == 0
    calls = json.loads((project.root / "net.json").read_text())["calls"]
    assert [call["op"] for call in calls] == ["ones.default", "t.default", "view.default"]
    assert "strides" not in calls[-1]["arguments"]["self"]


MODEL = """
    import torch
    from torch import nn
    from acme_kernels import gate, save

    x = torch.randn(5, 3, 4)
    packed = nn.utils.rnn.pack_padded_sequence(x, [5, 4, 2])
    results = nn.LSTM(4, 6)(x)[0], nn.GRU(4, 6, 2, dropout=0.2)(packed)[0].data
    sum(each.sum() for each in results).backward()
    with torch.inference_mode():
        nn.LSTMCell(4, 6)(x[0])
        gate(torch.ops.acme.scale(x, 3.0), x)
        save(x, "saved")
        torch.ops.prims.neg(x)
"""
FUSED = "lstm", "gru", "lstm_cell", "native_dropout", "native_dropout_backward"


def statuses_by_op(ran):
    return {case["op"]: case["status"] for case in ran.cases.values()}


def test_a_workload_holds_custom_ops_and_what_a_device_would_fuse(project):
    ran = project.conformance("record", "--output=net.json", project.write("net.py", MODEL))
    assert "Left out: 1 call of prims::neg" in ran.output
    (project.root / "saved").unlink()
    ran = project.pytest(*NPU, "--workload=net.json", "--device-import=acme_kernels", "-n0")
    statuses = statuses_by_op(ran)
    assert {statuses[op] for op in (*FUSED, "acme::gate")} == {"pass"}, ran.output
    assert (statuses["acme::scale"], statuses["acme::save"]) == ("fail", "unjudged")
    assert not (project.root / "saved").exists()
    assert project.repro(ran, "workload/calls[name=net,op=acme::scale,dtype=float32]").status == 1


def test_a_workload_of_format_2_shows_that_its_model_cannot_run(project):
    project.env["STACK"] = "a young backend"
    workload = f"--workload={TESTS / 'samples' / 'workload-2.json'}"
    ran = project.pytest(*NPU, workload, "--device-import=stacks", "-n0")
    statuses = statuses_by_op(ran)
    assert ran.status == 1
    missing = {op for op in FUSED if statuses[op] == "unsupported"}
    assert missing == {"lstm", "lstm_cell", "native_dropout"}, ran.output
    assert "the gradient of aten.gru.input" in ran.output
    assert statuses["gru"] == "fail"
    assert statuses["acme::scale"] == "unjudged"
    assert "acme::scale.default is not loaded" in ran.output


def test_no_op_that_torch_registers_outside_aten_is_let_through(project):
    script = """
        import torch, torch._dynamo, torch._inductor.inductor_prims, torch.distributed.fsdp
        import acme_kernels
        from conformance.devices.torch_private import is_registered_by_torch, overload_named
        from conformance.sources.recorded.workloads import TORCHS_NAMESPACES

        names = torch._C._dispatch_get_all_op_names()
        print(*{name.partition("::")[0] for name in names} - TORCHS_NAMESPACES - {"aten"})
        for name in "c10d::barrier", "fsdp::copy_", "streams::fork", "acme::scale", "acme::save":
            print(is_registered_by_torch(overload_named(name)))
    """
    ran = project.python(project.write("names.py", script), imports="harness")
    assert ran.output.split() == ["acme", *["True"] * 3, *["False"] * 2]
