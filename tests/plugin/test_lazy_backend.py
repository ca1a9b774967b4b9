"""A backend that nobody here wrote: PyTorch's own lazy tensors."""

import json
import re
from pathlib import Path

from conformance.reports import read_results
from conformance.reports.coverage import coverage
from conformance.torchapi.opinfo import aten_ops

BASELINE = Path(__file__).parents[2] / "examples" / "backends" / "lazy" / "baseline.toml"


def test_lazy_runs_to_the_end_and_is_green_on_its_baseline(project):
    ran = project.pytest(
        "--device=lazy",
        "--device-import=torch._lazy.ts_backend:init",
        "--level=smoke",
        f"--baseline={BASELINE}",
        "--require-reasons",
    )
    assert ran.status == 0, ran.output
    assert ran.results["run"]["incomplete"] == ""
    assert len(ran.cases) == ran.results["run"]["selected"]
    assert not ran.results["device"]["emulated"]

    cases = ran.cases.values()
    passing = [case for case in cases if case["status"] == "pass"]
    assert {case["suite"] for case in passing} == {
        "bincount",
        "bucketize",
        "cast",
        "device",
        "histc",
    }
    for op in ("bincount", "bucketize", "histc", "searchsorted"):
        executions = {case["aten_ops"].get(op, "unknown") for case in passing}
        assert executions - {"unknown"} == {"fallback"}, op


def test_an_audit_and_a_workload_blame_nothing_on_lazy(project):
    """It traces, so it would draw a dropout's mask anew each time that a tensor is read."""
    script = str(Path(__file__).parent / "mocks" / "train.py")
    device = "--device=lazy", "--device-import=torch._lazy.ts_backend:init"
    ran = project.conformance("audit", *device, script, "lazy", "2")
    assert ran.status == 0, ran.output
    assert ran.cases["audit/addmm[dtype=float32]"]["aten_ops"] == {"addmm": "native"}
    ran = project.pytest(*device, f"--workload={BASELINE.parents[3]}/tests/samples/workload-1.json")
    assert set(ran.statuses.values()) <= {"pass", "skipped", "unsupported"}, ran.output


CALLS = """
    import json
    import pytest, torch
    from torch._lazy import metrics

    X = torch.linspace(0.5, 3, 6).reshape(2, 3)

    @pytest.mark.parametrize("op", ["softmax", "log_softmax", "mean", "std"])
    def test_masked(device, op):
        device.check(getattr(torch, op), X, 1)
        device.check(getattr(torch.masked, op), X, 1, mask=X > 0)

    def test_max(device):
        device.check(torch.max, X, 1)
        device.check_gradients(torch.max, X.clone().requires_grad_(), X.flip(1) + 0.1)

    def test_refused(device):
        device.check(torch.addr, X, X[:, 0].clone(), X[0])

    @pytest.mark.op("empty_strided")
    def test_raises(device):
        for stride in (1, 2):
            device.check(torch.empty_strided, (2,), (stride,), device=device.card)

    def test_counters():
        with open("counters.json", "w") as file:
            json.dump(metrics.counter_names(), file)
"""


def test_what_the_report_says_of_lazy_is_true_by_its_own_counters(project):
    device = "--device=lazy", "--device-import=torch._lazy.ts_backend:init"
    ran = project.pytest(*device, "--level=smoke", "-n0", project.write("test_calls.py", CALLS))
    counters = json.loads((project.root / "counters.json").read_text())
    counted = {
        prefix: {name.partition("::")[2].split(".")[0] for name in counters if prefix in name}
        for prefix in ("aten::", "lazy::")
    }
    results = read_results(ran.folder)
    results.run.all_aten_ops = aten_ops()  # A run of one's own tests does not list them.
    places = coverage(results).scopes[1].of_those
    assert "where" in places["fell back"]
    assert places["fell back"].keys() <= counted["aten::"]
    composites = {"softmax", "log_softmax"}  # Each is made of a kernel such as `_softmax`.
    assert composites | {"max", "mean", "std"} <= places["ran natively"].keys()
    assert places["ran natively"].keys() - composites <= counted["lazy::"]

    assert "empty_strided" in places["with a failure"]
    assert re.search(
        r"interpreter\. \[\.\.\.\] \w+Error: ", ran.cases["test_calls/raises"]["message"]
    )
    refused = ran.cases["test_calls/refused"]
    assert (refused["status"], refused["failure"]["call"][:10]) == ("unsupported", "torch.addr")
    assert refused["id"] in {each["op"]: each["cases"] for each in ran.results["culprits"]}["view"]
    script = project.repro(ran, refused["id"])
    assert (script.status, "aten::view" in script.output) == (1, True)
