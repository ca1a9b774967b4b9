"""An audit judges what a real stack runs besides eager ops: compiled graphs and collectives."""

import pytest

NPU = "--device=npu", "--emulate=always", "--device-import=model_faults"
COMPILED = """
    import sys, torch, stack_faults
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.norm, self.down = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 4)

        def forward(self, x):
            hidden = nn.functional.gelu(self.up(x))
            hidden = hidden + torch.tanh(self.norm(hidden) * 0.5)
            with torch.no_grad():
                size = hidden.abs().mean()
            return self.down(hidden / size), hidden[:, :3]

    torch.manual_seed(0)
    device, name, precision = sys.argv[1:]
    net = torch.compile(Net().to(device), backend=getattr(stack_faults, name, name))
    for _ in range(4):
        with torch.autocast(device, torch.bfloat16, enabled=precision == "mixed"):
            first, second = net(torch.randn(6, 8).to(device))
        (first.square().sum() + second.sum()).backward()
    print("OWN", first.sum().item(), net.up.weight.grad.sum().item())
"""


def blamed(ran):
    return {c["op"]: c for c in ran.cases.values() if c["status"] not in ("pass", "skipped")}


def own_line(ran):
    return next(line for line in ran.output.splitlines() if line.startswith("OWN"))


@pytest.fixture
def audit_compiled(project):
    project.write("net.py", COMPILED)
    return lambda backend, *options, precision="full": project.conformance(
        "audit", *NPU, *options, "net.py", "npu", backend, precision
    )


def test_a_correct_compiler_passes_forward_and_backward_under_autocast(project, audit_compiled):
    ran = audit_compiled("aot_eager", precision="mixed")
    assert (ran.status, blamed(ran)) == (0, {}), ran.output
    case = ran.cases["audit/torch.compile[backend=aot_eager,dtype=float32]"]
    assert (case["op"], case["calls"], case["checks"]) == ("torch.compile", 8, 6)
    start = "from conformance.devices.npu import emulator; emulator.install(); import net"
    alone = project.python("-c", start, "npu", "aot_eager", "mixed", imports="harness")
    assert own_line(alone) == own_line(ran)


@pytest.mark.parametrize(
    ("backend", "phase", "part"),
    [
        ("drops_a_factor", "forward", "2 of its 12 steps: t5 = t4 * 0.5; t6 = torch.tanh(t5)"),
        ("passes_the_gradient_through", "backward", "1 of its 12 steps: t6 = torch.tanh(t5)"),
    ],
)
def test_a_wrong_graph_is_cut_down_to_the_part_that_fails(
    project, audit_compiled, backend, phase, part
):
    ran = audit_compiled(backend)
    assert list(blamed(ran)) == ["torch.compile"], ran.output
    case = blamed(ran)["torch.compile"]
    failure = case["failure"]
    assert failure["diagnosis"].endswith(part)
    assert (failure["where"]["module"], failure["where"]["phase"]) == ("Net", phase)
    assert "elements" not in failure and "expected" not in failure["detail"]
    script = str(ran.folder / case["repro"])
    assert project.python(script, imports="harness").status == 1
    project.env["CONFORMANCE_FAULTS"] = ""
    assert project.python(script, imports="harness").status == 0


def test_results_that_autograd_has_lost_are_wrong_though_no_gradient_comes(project):
    script = """
        import torch, stack_faults
        x = torch.rand(4, requires_grad=True)
        torch.compile(lambda x: x.exp(), backend=stack_faults.loses_the_history)(x)
    """
    ran = project.conformance("audit", "--device=cpu", project.write("net.py", script))
    assert {op: c["status"] for op, c in blamed(ran).items()} == {"torch.compile": "fail"}


@pytest.mark.parametrize("backend", ["aot_eager", "forgets_the_update"])
def test_a_compiled_optimizer_is_judged_and_steps_only_once(project, backend):
    script = """
        import sys, torch, stack_faults
        weight = torch.nn.Parameter(torch.ones(4))
        optimizer = torch.optim.AdamW([weight], foreach=True)
        backend = getattr(stack_faults, sys.argv[1], sys.argv[1])
        step = torch.compile(optimizer.step, backend=backend)
        weight.grad = torch.rand(4)
        step()
        print("OWN", optimizer.state[weight]["step"].item())
    """
    ran = project.conformance("audit", "--device=cpu", project.write("net.py", script), backend)
    assert own_line(ran) == "OWN 1.0"
    statuses = [(op, case["status"]) for op, case in blamed(ran).items()]
    assert statuses == [("torch.compile", "fail")] * (backend != "aot_eager"), ran.output


@pytest.mark.parametrize("backend", ["aot_eager", "passes_the_gradient_through"])
def test_a_gradient_through_an_input_that_is_written_to_is_judged(project, backend):
    script = """
        import sys, torch, stack_faults
        backend = getattr(stack_faults, sys.argv[1], sys.argv[1])
        x, y = torch.rand(4, requires_grad=True) * 2, torch.rand(4, requires_grad=True)
        torch.compile(lambda x, y: x.add_(torch.tanh(y)) is None, backend=backend)(x, y)
        x.sum().backward()
    """
    ran = project.conformance("audit", "--device=cpu", project.write("net.py", script), backend)
    statuses = [(op, case["status"]) for op, case in blamed(ran).items()]
    assert statuses == [("torch.compile", "fail")] * (backend != "aot_eager"), ran.output
    assert sum(c["checks"] for c in ran.cases.values() if c["op"] == "torch.compile") == 2


def test_a_wrong_kernel_in_a_graph_blames_no_compiler(audit_compiled):
    ran = audit_compiled("aot_eager", "--fault=backward")
    assert list(blamed(ran)) == ["gelu_backward"], ran.output


def test_a_graph_that_draws_random_numbers_is_inconclusive(project):
    script = """
        import torch
        torch.compile(lambda x: torch.dropout(x, 0.5, True), backend="aot_eager")(torch.ones(9))
    """
    ran = project.conformance("audit", "--device=cpu", project.write("net.py", script))
    assert {op: c["status"] for op, c in blamed(ran).items()} == {"torch.compile": "unjudged"}


def test_higher_order_ops_and_tracing_work_and_their_ops_are_judged(project):
    script = """
        import torch
        from torch.nn.attention.flex_attention import flex_attention
        x = torch.randn(1, 2, 16, 16)
        torch.cond(x.sum() > 1e9, torch.sin, torch.cos, (x,))
        flex_attention(x, x, x, score_mod=lambda score, b, h, q, k: score.tanh())
        torch.export.export(torch.nn.Linear(16, 4), (x,)).module()(x)
    """
    ran = project.conformance("audit", "--device=cpu", project.write("net.py", script))
    assert (ran.status, blamed(ran)) == (0, {}), ran.output
    assert {"cos", "tanh", "bmm", "addmm"} <= {c["op"] for c in ran.cases.values() if c["checks"]}


def test_what_torch_notes_of_a_script_is_as_it_would_be(project):
    script = """
        import torch
        from torch.fx.experimental.proxy_tensor import make_fx
        x = torch.ones(2, 2)
        torch._foreach_add_([x], 1)
        nodes = len(make_fx(lambda x: x.sin() @ x)(x).graph.nodes)
        with torch.profiler.profile() as profile:
            x.exp()
        show = lambda x: (torch.ops.aten._print("in a graph"), x + 1)[1]
        torch.compile(show, backend="aot_eager")(x)
        print("OWN", x._version, nodes, {e.name for e in profile.events() if "aten" in e.name})
    """
    ran = project.conformance("audit", "--device=cpu", project.write("net.py", script))
    assert own_line(ran) == "OWN 1 4 {'aten::exp'}", ran.output


def test_a_nested_result_is_unjudged_and_no_missing_op(project):
    script = "import torch as t\nt._nested_tensor_from_mask(t.ones(1, 2, 2), t.ones(1, 2) > 0)"
    ran = project.conformance("audit", "--device=cpu", project.write("net.py", script))
    assert [case["status"] for case in blamed(ran).values()] == ["unjudged"], ran.output


RANKS = """
    import multiprocessing, sys, torch, torch.distributed as dist
    import torch.distributed._functional_collectives as functional
    from torch.distributed.fsdp import fully_shard

    def work(rank):
        dist.init_process_group("gloo", "file://" + sys.argv[1], rank=rank, world_size=2)
        torch.manual_seed(rank)
        new = lambda size=4: torch.randn(size)
        dist.all_reduce(new(), async_op=True).wait()
        dist.all_reduce(new().bfloat16(), dist.ReduceOp.MAX)
        dist.reduce(new(), 1, dist.ReduceOp.PRODUCT)
        dist.broadcast(new(), 1)
        dist.all_gather([new(), new()], new())
        dist.gather(new(), [new(), new()] if rank else None, 1)
        dist.scatter(new(), None if rank else [new(), new()], 0)
        dist.all_to_all_single(new(2 + 4 * rank), new(), [1 + 2 * rank] * 2, [1, 3])
        dist.all_gather_object([None, None], rank)
        functional.all_reduce(new(), "sum", dist.group.WORLD).exp()
        dist.barrier()
        fully_shard(torch.nn.Linear(4, 4))(new()).sum().backward()
        if "send" in sys.argv:
            dist.recv(new(), 0) if rank else dist.send(new(), 1)

    ranks = [multiprocessing.get_context("fork").Process(target=work, args=(r,)) for r in (0, 1)]
    [each.start() for each in ranks], [each.join() for each in ranks]
    sys.exit(any(each.exitcode for each in ranks))
"""


def test_collectives_are_judged_but_for_those_between_two_ranks(project):
    script, store = project.write("net.py", RANKS), str(project.root / "store")
    ran = project.conformance("audit", "--device=cpu", script, store, "send")
    statuses = {op: case["status"] for op, case in blamed(ran).items()}
    assert statuses == {"c10d::send": "unjudged", "c10d::recv": "unjudged"}, ran.output
    judged = {case["op"].partition("::")[2] for case in ran.cases.values() if case["checks"]}
    assert judged >= {"allreduce", "reduce", "broadcast", "allgather", "gather", "scatter"}
    assert judged >= {"alltoall_base", "all_reduce", "_allgather_base", "_reduce_scatter_base"}


def test_a_wrong_collective_is_named_with_its_rank_and_none_of_its_values(project):
    script, store = project.write("net.py", RANKS), str(project.root / "store")
    options = "--device=cpu", "--device-import=stack_faults:spoil_all_reduce"
    ran = project.conformance("audit", *options, script, store)
    assert "c10d::allreduce" in blamed(ran), ran.output
    failure = ran.cases["audit/c10d::allreduce[dtype=float32]"]["failure"]
    assert failure["where"]["process"] == "rank 1"
    assert failure["detail"] == "25% of the elements are out of bounds, by about 1%"
