"""A wrong device exits 1 where the CPU's result cannot be compared, and its correct twin 0."""

NPU = "--device=npu", "--emulate=always", "--device-import=model_faults"
AUDIT = "audit", *NPU
MODEL = """
    import torch
    from torch import nn

    from conformance.oracles.kernel import parts

    parts._LARGEST_RESULT = 1000  # A result that is really too large to bound takes minutes.
    x = torch.randn(4, 8, 16, 16).to("npu").requires_grad_()
    nn.GroupNorm(2, 8).to("npu")(x).backward(torch.randn(x.shape).to("npu"))
    scores = nn.functional.dropout(torch.randn(60, 50, device="npu").requires_grad_(), 0.2)
    nn.functional.cross_entropy(scores, torch.randint(50, (60,), device="npu")).backward()
    torch.linalg.qr(torch.rand(9, 7, device="npu"))
    torch.empty(2, 3, device="npu").zero_().t_().unsqueeze_(0).resize_(4).as_strided([2], [2])
    z = torch.randn(2, 4, 3, dtype=torch.complex64).to("npu")
    print("OWN", bool(torch.linalg.lstsq(z[0], z[1], driver="gels").residuals.min() > 0))
"""


def test_large_calls_saved_results_factors_and_draws_are_judged(project):
    script = project.write("model.py", MODEL)
    ran = project.conformance(*AUDIT, script)
    assert (ran.status, "OWN True" in ran.output) == (0, True), ran.output
    assert not any(case["unjudged"] for case in ran.cases.values())

    ran = project.conformance(
        *AUDIT, "--fault=unscaled-dropout,total-weight,nan-q,large-gradient", script
    )
    wrong = {case["op"]: case for case in ran.cases.values() if case["status"] == "fail"}
    assert ran.status == 1
    assert set(wrong) == {
        "native_dropout",
        "nll_loss_forward",
        "linalg_qr",
        "native_group_norm_backward",
    }
    scripts = [
        wrong[op]["id"] for op in ("native_dropout", "linalg_qr", "native_group_norm_backward")
    ]
    assert [project.repro(ran, case).status for case in scripts] == [1] * 3
    project.env["CONFORMANCE_FAULTS"] = ""
    assert [project.repro(ran, case).status for case in scripts] == [0] * 3


def test_a_small_call_that_has_no_room_is_inconclusive(project):
    source = "import torch; [torch.ones(8, n) @ torch.ones(n, 8) for n in (2, 144)]"
    project.conformance("record", "--output=model.json", project.write("model.py", source))
    assert project.pytest(*NPU, "--workload=model.json").status == 0
    ran = project.pytest(*NPU, "--workload=model.json", "--fault=no-room")
    assert ran.status == 1
    assert [finding["category"] for finding in ran.results["gate"]["findings"]] == ["unjudged"]
    assert not ran.results["culprits"]


def test_a_write_between_the_rows_of_a_view_fails_an_audit_and_a_workload(project):
    source = "import sys, torch; torch.rand(4, 9).to(sys.argv[1])[:, :5].mul_(2)"
    script = project.write("cache.py", source)
    project.conformance("record", "--output=cache.json", script, "cpu")
    assert project.conformance(*AUDIT, script, "npu").status == 0
    ran = project.pytest(*NPU, "--workload=cache.json", "--fault=past-a-row")
    assert [case["kinds"] for case in ran.cases.values() if case["kinds"]] == [
        ["write out of bounds"]
    ]
    ran = project.conformance(*AUDIT, "--fault=past-a-row", script, "npu")
    case = ran.cases["audit/mul[dtype=float32]"]
    assert (ran.status, case["kinds"]) == (1, ["write out of bounds"]), ran.output
    assert project.repro(ran, case["id"]).status == 1
    project.env["CONFORMANCE_FAULTS"] = ""
    assert project.repro(ran, case["id"]).status == 0
