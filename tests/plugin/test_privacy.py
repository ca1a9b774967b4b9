"""A script's data stays out of an audit's report, and out of a workload."""

import json

import pytest

NPU = "--device=npu", "--emulate=always"


@pytest.mark.parametrize(
    ("ending", "said"),
    [("raise ValueError", "raised ValueError"), ("sys.exit", "exited with 1")],
)
def test_only_the_terminal_shows_the_text_that_a_script_ends_with(project, ending, said):
    script = f"""
        import sys, torch
        x = torch.tensor([86753.0]).to("npu") + 1
        {ending}(f"{{sys.argv[1]}} {{x.item()}}")
    """
    ran = project.conformance("audit", *NPU, project.write("net.py", script), "--key=hunter2")
    assert (ran.status, "--key=hunter2 86754.0" in ran.output) == (1, True), ran.output
    assert ran.results["run"]["incomplete"].startswith(f"the script {said}. Its latest call")
    written = b"".join(path.read_bytes() for path in ran.folder.rglob("*") if path.is_file())
    assert b"hunter2" not in written
    assert b"86754" not in written


def test_a_workload_holds_one_digit_of_a_number_from_the_data(project):
    script = """
        import math, torch
        x = torch.tensor([0.1875, 0.1953125, 1.375, 8675.25])
        ids = torch.tensor([4321, 4329])
        x / x.max().item()
        x - x.tolist()[2]
        x.pow(math.sqrt(x.numpy().max()) / 7)
        x.histc(4, 0.15, float(x[1]))
        torch.full((2,), ids[0].item())
        torch.randint(*ids.tolist(), (3,))
        torch.arange(*ids.tolist())
        torch.zeros(5000).roll(int(ids[1]))
        torch._foreach_add([x], [x[3].item() / 3])
        x * 0.044715
        x.masked_fill(x > 1, torch.finfo(x.dtype).min)
        torch.nn.functional.dropout(torch.ones(123), 0.25)
    """
    ran = project.conformance("record", "--output=net.json", project.write("net.py", script))
    assert ran.status == 0, ran.output
    calls = json.loads((project.root / "net.json").read_text())["calls"]
    of = {call["op"].partition(".")[0]: call["arguments"] for call in calls}
    assert (of["div"]["other"], of["sub"]["other"], of["pow"]["exponent"]) == (8000, 2, 10)
    assert (of["full"]["fill_value"], of["roll"]["shifts"]) == (4000, [4000])
    assert of["_foreach_add"]["scalars"] == [2000]
    assert (of["histc"]["min"], of["histc"]["max"]) == (0.15, 0.3)
    assert (of["randint"]["low"], of["randint"]["high"]) == (4000, 4001)
    assert (of["arange"]["start"], of["arange"]["end"]) == (4000, 4008)
    assert 0.044715 in [call["arguments"].get("other") for call in calls]
    assert (of["masked_fill"]["value"], of["ones"]["size"]) == (-3.4028234663852886e38, [123])
    replay = project.pytest(*NPU, "-q", "-n0", "--workload=net.json")
    assert set(replay.statuses.values()) <= {"pass", "skipped", "unjudged"}, replay.output


def test_a_kernels_error_quotes_no_element_in_the_report(project):
    script = """
        import contextlib, torch
        with contextlib.suppress(RuntimeError):
            torch.tensor([86753]).to("npu").abs()
    """
    faults = "--device-import=model_faults", "--fault=quotes-its-input"
    ran = project.conformance("audit", *NPU, *faults, project.write("net.py", script))
    assert (ran.status, "int64 value # is too odd" in ran.output) == (1, True), ran.output
    written = b"".join(path.read_bytes() for path in ran.folder.rglob("*") if path.is_file())
    assert b"86753" not in written


def test_numbers_that_a_compiled_graph_spells_out_stay_out_of_the_report(project):
    script = """
        import torch, stack_faults
        def scaled(x, numbers):
            return torch.tanh(x * torch.tensor(numbers))
        torch.compile(scaled, backend=stack_faults.drops_a_factor)(torch.rand(2), [0.86753, 0.309])
    """
    ran = project.conformance("audit", "--device=cpu", project.write("net.py", script))
    everything = "".join(path.read_text() for path in ran.folder.rglob("*.*")) + ran.output
    assert ("torch.tanh(" in everything, "0.86753" in everything) == (True, False), ran.output
