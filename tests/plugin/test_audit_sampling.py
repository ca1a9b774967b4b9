"""An audit's sample holds every layer, the last step, and each call that makes a NaN."""

import pytest

FAULTS = """
    import itertools, math
    from conformance.devices.faults.fault import Fault
    from conformance.devices.faults.tools.kernels import overrides_kernel

    CALLS = itertools.count(1)

    def fault(name, *ops):
        return overrides_kernel(Fault(name, "all", name), *ops)

    @fault("one-weight", "mm")
    def _(call, left, right):
        if len(left) == 1 and right[0, 0] == 17:
            call.run().mul_(1.01)

    @fault("third-call-on", "tanh")
    def _(call, *_):
        if next(CALLS) >= 3:
            call.run().mul_(1.01)

    @fault("tenth-call", "tanh")
    def _(call, *_):
        if next(CALLS) == 10:
            call.run().mul_(1.01)

    @fault("masked-nan", "_softmax")
    def _(call, *_):
        if next(CALLS) == 5:
            call.run()[0] = math.nan
"""


@pytest.fixture
def audit(project):
    project.write("faults.py", FAULTS)

    def run(script, *options):
        npu = "--device=npu", "--emulate=always", "--device-import=faults"
        ran = project.conformance("audit", *npu, *options, project.write("net.py", script))
        for case in ran.cases.values():
            assert case["checks"] + sum(case["unchecked"].values()) == case["calls"]
        wrong = [case for case in ran.cases.values() if case["status"] not in ("pass", "skipped")]
        return ran, {case["op"]: case.get("failure") for case in wrong}

    return run


@pytest.mark.parametrize(
    ("forward", "module"),
    [("net(x)", "Sequential.17"), ("[x @ layer.weight.T for layer in net]", None)],
)
def test_one_layers_weight_is_met_while_decoding(audit, forward, module):
    script = f"""
        import torch
        net = torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(30)))
        net[17].weight.data[0, 0] = 17
        net.to("npu")
        for rows in 5, 1:
            x = torch.rand(rows, 4).to("npu")
            {forward}
    """
    ran, wrong = audit(script, "--fault=one-weight")
    assert list(wrong) == ["mm"], ran.output
    assert wrong["mm"]["where"].get("module") == module


@pytest.mark.parametrize(
    ("fault", "size"), [("third-call-on", 8), ("tenth-call", 8), ("third-call-on", 2**21)]
)
def test_the_last_step_is_judged(audit, fault, size):
    script = f"import torch\nx = torch.rand({size}).to('npu')\nfor _ in range(10): x.tanh()"
    ran, wrong = audit(script, f"--fault={fault}")
    assert list(wrong) == ["tanh"], ran.output
    assert ran.cases["audit/tanh[dtype=float32]"]["checks"] == 3


def test_a_mask_of_minus_infinity_excuses_no_nan(audit):
    script = """
        import torch
        class Attention(torch.nn.Module):
            def forward(self, x):
                return x.softmax(-1)
        layers, x = [Attention(), Attention()], torch.tensor([1, 2, -torch.inf]).to("npu")
        for at in [0, 1, 1, 1, 1, 1, 0]:
            layers[at](x)
    """
    ran, wrong = audit(script, "--fault=masked-nan")
    assert list(wrong) == ["_softmax"], ran.output


def test_during_a_capture_nothing_is_read_and_the_calls_are_counted(project):
    project.write(
        "capturing.py",
        """
        import torch
        from conformance.devices.emulation import copies, device_module
        is_on = False
        device_module.is_current_stream_capturing = lambda: is_on

        def forbidden(function):
            def guarded(*args, **kwargs):
                assert not is_on, "not permitted while capturing"
                return function(*args, **kwargs)
            return guarded

        copies.to_copy = forbidden(copies.to_copy)
        device_module.synchronize = forbidden(device_module.synchronize)
        """,
    )
    script = """
        import capturing, torch
        x = torch.rand(3).to("npu")
        x.sin()
        capturing.is_on = True
        x.sin(), x.cos()
        capturing.is_on = False
        x.exp()
    """
    options = "--device=npu", "--emulate=always", "--device-import=capturing"
    ran = project.conformance("audit", *options, project.write("net.py", script))
    assert "2: it was captured into a graph" in ran.output
    findings = [(each["category"], each["case"]) for each in ran.results["gate"]["findings"]]
    assert findings == [("unjudged", "audit/cos[dtype=float32]")]
    assert ran.statuses["audit/exp[dtype=float32]"] == "pass"
