"""An audit judges custom ops and those that the CPU lacks, and asks for missing references."""

SCRIPT = """
import torch

@torch.library.custom_op("acme::gate", mutates_args=())
def gate(x: torch.Tensor) -> torch.Tensor:
    return x.sigmoid() * x

@torch.library.custom_op("acme::bent", mutates_args=(), device_types="cpu")
def bent(x: torch.Tensor) -> torch.Tensor:
    return x.tanh()

bent.register_kernel("npu", lambda x: x.tanh() * 1.01)

@torch.library.custom_op("acme::scale_", mutates_args=["x"], device_types="npu")
def scale_(x: torch.Tensor, by: float = 0.3) -> None:
    x.div_(1 / by)

@torch.library.custom_op("acme::shift", mutates_args=(), device_types="npu")
def shift(x: torch.Tensor, by: float) -> torch.Tensor:
    return x + by

x = torch.randn(8, 16).to("npu")
library = torch.library.Library("acme", "FRAGMENT")
for name, key in ("whole", "CompositeImplicitAutograd"), ("above", "AutogradPrivateUse1"):
    library.define(f"{name}(Tensor x) -> Tensor")
    library.impl(name, lambda x: x * 3, key)
library.define("counted(Tensor x) -> (Tensor, int)")
library.impl("counted", lambda x: (x * 2, 3), "PrivateUse1")
library.define("short(Tensor[] x) -> Tensor[]")
library.impl("short", lambda x: [x[0] * 2], "PrivateUse1")
ops = torch.ops.acme
ops.whole(x), ops.above.default(x), ops.counted(x), ops.short([x, x])
with torch.inference_mode():
    gate(x), bent(x), shift(x, 2.0)
scale_(x)
"""
REFERENCES = """
from conformance.api import register_reference

def scale_(x, by):
    x.mul_(by)

register_reference("acme::scale_", scale_)
register_reference("acme::whole", lambda x: x * 2)
register_reference("acme::above", lambda x: x * 2)
register_reference("acme::counted", lambda x: (x * 2, x.numel()))
register_reference("acme::short", lambda x: [each * 2 for each in x])
"""


def test_each_custom_op_gets_its_own_verdict(project):
    project.write("acme_references.py", REFERENCES)
    options = "--device=npu", "--emulate=always", "--device-import=acme_references"
    ran = project.conformance("audit", *options, project.write("net.py", SCRIPT))
    statuses = {case["op"]: case["status"] for case in ran.cases.values() if "::" in case["op"]}
    assert statuses == {
        "acme::gate": "pass",
        "acme::bent": "fail",
        "acme::scale": "pass",
        "acme::shift": "unjudged",
        **dict.fromkeys(["acme::whole", "acme::above", "acme::counted", "acme::short"], "fail"),
    }, ran.output
    assert "1.01 times the right value" in ran.output
    assert "def shift(x, by): ..." in ran.output
    assert "--device-import" in ran.output


FUSED = """
import torch

def drops_the_scale(x, mask, scale):
    return x * mask

def keeps_too_few(x, p, generator=None):
    result, mask = torch.native_dropout(x, p, True)
    return result, mask.byte()

library = torch.library.Library("aten", "IMPL")
library.impl("_masked_scale", drops_the_scale, "PrivateUse1", allow_override=True)
library.impl("_fused_dropout", keeps_too_few, "PrivateUse1", allow_override=True)
"""
CALLS = """
import contextlib, fused, torch

def lacking(*args):
    raise NotImplementedError("aten::_thnn_fused_lstm_cell is not implemented for npu")

# The emulator has a kernel of its own, which comes after those of `--device-import`.
fused.library.impl("_thnn_fused_lstm_cell", lacking, "PrivateUse1", allow_override=True)
x = torch.randn(64, 64).to("npu")
torch._masked_scale(x, x > 0, 1.25)
torch._fused_dropout(x, 0.9)
with contextlib.suppress(NotImplementedError):
    torch.nn.LSTMCell(64, 8).to("npu")(x)
"""


def test_an_op_that_the_cpu_lacks_can_be_wrong_or_missing(project):
    project.write("fused.py", FUSED)
    options = "--device=npu", "--emulate=always", "--device-import=fused"
    ran = project.conformance("audit", *options, project.write("net.py", CALLS))
    statuses = {case["op"]: case["status"] for case in ran.cases.values()}
    assert statuses["_thnn_fused_lstm_cell"] == "unsupported", ran.output
    assert statuses["_masked_scale"] == statuses["_fused_dropout"] == "fail", ran.output
    assert "rejects it too" not in ran.output
    for op in ("_masked_scale", "_fused_dropout"):
        repeated = project.repro(ran, f"audit/{op}[dtype=float32]")
        assert "FAILED (value)" in repeated.output


def test_a_suites_failure_is_traced_to_the_custom_op(project):
    test = """
def test_block(device):
    device.check(lambda x: bent(x.sin()) + gate(x), torch.randn(8, 16))
"""
    project.write("test_block.py", SCRIPT.partition("x = torch.randn")[0] + test)
    ran = project.pytest(
        "--device=npu", "--emulate=always", "-n0", "--level=smoke", "test_block.py"
    )
    (case,) = ran.cases.values()
    assert (case["status"], case["failure"]["kernels"]) == ("fail", ["acme::bent"]), ran.output


def test_attention_with_dropout_is_not_blamed_for_queries_that_are_padding(project):
    script = """
        import torch
        torch.manual_seed(0)
        given = [torch.randn(2, 4, 9, 16).to("cuda_emu").requires_grad_() for _ in range(3)]
        mask = torch.full((2, 1, 9, 9), torch.finfo(torch.float32).min).triu(1)
        mask[0, ..., :3] = mask.min()
        result = torch.nn.functional.scaled_dot_product_attention(*given, mask.to("cuda_emu"), 0.1)
        result.backward(torch.randn(result.shape).to("cuda_emu"))
    """
    options = "--device=cuda", "--emulate=always"
    ran = project.conformance("audit", *options, project.write("net.py", script))
    assert (ran.status, "efficient_attention_backward" in ran.output) == (0, True), ran.output
