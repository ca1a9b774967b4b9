"""From a faulty kernel to its culprit, and from a vendor's skip list to a green gate."""

CALLS = """
    import pytest, torch
    from torch.nn import functional

    X = torch.linspace(0.5, 3, 6).reshape(2, 3)

    @pytest.mark.parametrize("op", ["cumsum", "sin"])
    @pytest.mark.parametrize("dtype", [torch.bfloat16])
    def test_alone(device, op, dtype):
        dim = [0] if op == "cumsum" else []
        device.check(getattr(torch, op), torch.ones(1000, dtype=dtype), *dim)

    def test_inside_a_composite(device):
        device.check(torch.cumulative_trapezoid, torch.ones(1000, dtype=torch.bfloat16))

    def test_inside_a_generic_kernel(device):
        device.check(torch.logcumsumexp, torch.tensor([[-torch.inf, -torch.inf, 1.0]]), 1)

    def test_only_in_backward(device):
        weight = X.clone().requires_grad_()
        options = {"padding_idx": 0, "scale_grad_by_freq": True}
        device.check_gradients(functional.embedding, torch.tensor([0, 0, 1]), weight, **options)

    def test_an_error_in_backward(device):
        device.check_gradients(torch.linalg.lu_factor_ex, X.clone().requires_grad_())
"""
FAULTS = {
    "ttnn-cumsum-bf16-accumulator": "cumsum",
    "cuda-logcumsumexp-adjacent-minus-inf": "_logcumsumexp",
    "cuda-embedding-backward-padding-row-trained": "embedding_dense_backward",
    "flaggems-cat-negative-dim-rejected": "cat",
}
SKIPS = """
    test_compare_cpu_cumsum_npu_bfloat16  # NPU-7
    test_compare_cpu_sin_npu_bfloat16
    test_nothing_of_ours_npu
"""


def test_each_faulty_kernel_is_one_culprit_and_a_skip_makes_its_op_known(project):
    options = "--device=npu", "--emulate=always", "--baseline=baseline.toml"
    imported = project.conformance("import-skips", project.write("skips.txt", SKIPS), *options)
    assert imported.status == 0, imported.output
    assert "  test_nothing_of_ours_npu\nMapped 2 of 3 names" in imported.output

    faults = [f"--fault={name}" for name in FAULTS]
    ran = project.pytest(
        *options, *faults, "--level=smoke", "-n0", project.write("test_a.py", CALLS)
    )
    alone, inside = "test_a/alone[op=cumsum,dtype=bfloat16]", "test_a/inside_a_composite"
    culprits = ran.results["culprits"]
    assert {each["op"] for each in culprits if each["is_confirmed"]} == set(FAULTS.values())
    assert (len(culprits), culprits[0]["cases"], culprits[0]["new"]) == (4, [inside, alone], 1)

    assert ran.results["gate"]["known"] == [{"cases": [alone], "reason": "NPU-7", "link": ""}]
    assert "4 failed, 1 passed, 1 xfailed" in ran.output
    assert "the skip of sin for bfloat16 is no longer needed" in ran.output


PLANTED = """
    from conformance.devices.faults.fault import Fault
    from conformance.devices.faults.tools.kernels import overrides_kernel

    FAULT = Fault("planted", "all", "tanh and amax are off, and put clamps its indices")

    @overrides_kernel(FAULT, "tanh")
    def _(call, *args):
        call.run().mul_(1.25)

    @overrides_kernel(FAULT, "amax")
    def _(call, *args, **kwargs):
        call.run().add_(1000)

    @overrides_kernel(FAULT, "put")
    def _(call, input, index, *args):
        call.run(input, index.clamp(max=input.numel() - 1))
"""
PROGRAMS_AND_PUT = """
    import torch

    def test_programs(device):
        device.check_programs("layers", torch.float32, 120)

    def test_a_generic_kernel_of_an_out_form(device):
        device.check(torch.logsumexp, torch.ones(2, 3), 1)

    def test_a_generic_kernel_that_copies(device):
        device.check(torch.put, torch.ones(3), torch.tensor([1]), torch.ones(1))
        device.check_raises(torch.put, torch.ones(3), torch.tensor([7]), torch.ones(1))
"""


def test_neither_the_other_ops_of_a_program_nor_the_copies_of_a_kernel_are_blamed(project):
    project.write("planted.py", PLANTED)
    options = "--device=npu", "--emulate=always", "--device-import=planted", "--fault=planted"
    ran = project.pytest(*options, "-n0", project.write("test_a.py", PROGRAMS_AND_PUT))
    culprits = {each["op"]: each["is_confirmed"] for each in ran.results["culprits"]}
    assert culprits == {"amax": True, "tanh": True, "put": False}, ran.output
    assert ran.cases["test_a/a_generic_kernel_that_copies"]["failure"]["suspects"] == ["put"]


SOFTMAX = """
    from conformance.devices.faults.fault import Fault
    from conformance.devices.faults.tools.kernels import overrides_kernel

    @overrides_kernel(Fault("planted", "all", "softmax is doubled"), "_softmax")
    def _(call, *args):
        call.run().mul_(2)
"""
ATTENTION = """
    import sys, torch

    x = torch.randn(1, 1, 2, 2, device=sys.argv[1])
    torch.ops.aten._safe_softmax(x, -1)
"""


def test_a_recorded_op_that_pytorch_makes_of_others_is_not_the_culprit(project):
    project.write("planted.py", SOFTMAX)
    script = project.write("model.py", ATTENTION)
    recorded = project.conformance("record", "--output=model.json", script, "cpu")
    assert recorded.status == 0, recorded.output
    faulty = "--device=npu", "--emulate=always", "--device-import=planted", "--fault=planted"
    for run in (
        lambda: project.pytest(*faulty, "-n0", "--workload=model.json"),
        lambda: project.conformance("audit", *faulty, script, "npu"),
    ):
        ran = run()
        culprits = {each["op"]: each["is_confirmed"] for each in ran.results["culprits"]}
        assert culprits == {"_softmax": True}, ran.output
