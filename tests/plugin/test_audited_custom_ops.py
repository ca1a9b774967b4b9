"""An audit judges a script's custom ops, and says how to give one a reference."""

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
with torch.inference_mode():
    gate(x), bent(x), shift(x, 2.0)
scale_(x)
"""
REFERENCES = """
from conformance.api import register_reference

def scale_(x, by):
    x.mul_(by)

register_reference("acme::scale_", scale_)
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
    }, ran.output
    assert "1.01 times the right value" in ran.output
    assert "def shift(x, by): ..." in ran.output
    assert "--device-import" in ran.output
