"""Switches such as TF32 are off in a run, and are tried on as a variation."""

from types import SimpleNamespace

import pytest
import torch

from conformance.api import register_reference
from conformance.devices import Adapter, precision, torch_private
from conformance.engine.judge import judge
from conformance.engine.live import live_call, observe
from conformance.oracles.call import call_of
from conformance.oracles.reference import ReferenceOracle
from conformance.program.building import ProgramBuilder
from conformance.variations.axes import choices_for, vary
from conformance.variations.variation import PLAIN, Choice

CUDA = "--device=cuda", "--emulate=always", "--device-import=default_faults"
CASE = "test_layers/convolution"
SUITE = """
    import torch
    import torch.testing._internal.common_utils  # It freezes `torch.backends`.

    def test_convolution(device):
        device.check(torch.conv2d, torch.rand(2, 3, 8, 8), torch.rand(4, 3, 3, 3))

    def test_product(device):
        device.check(torch.mm, torch.rand(5, 7), torch.rand(7, 3))
"""


def run(project, fault):
    suite = project.write("test_layers.py", SUITE)
    # Not `project.pytest`, whose Python has already imported the module that freezes the flags.
    return project.python("-m", "pytest", *CUDA, "-q", "-n0", f"--fault={fault}", suite)


def failing(ran):
    return [each["name"] for each in ran.cases[CASE]["failing"]]


def test_a_convolution_that_is_slightly_high_fails(project):
    ran = run(project, "convolution-high")
    assert (ran.status, failing(ran)) == (1, ["plain"]), ran.output
    # The script of a device that uses TF32 while it may passes only if it switches that off.
    project.env["CONFORMANCE_FAULTS"] = "legal-tf32"
    repro = project.repro(ran, CASE)
    assert repro.status == 0, repro.output


def test_a_device_that_uses_tf32_only_while_it_may_passes(project):
    ran = run(project, "legal-tf32")
    assert (ran.status, set(ran.statuses.values())) == (0, {"pass"}), ran.output


def test_a_fault_that_needs_the_switch_is_found_and_its_script_sets_it(project):
    ran = run(project, "tf32-high")
    assert (ran.status, failing(ran)) == (1, ["precision=convolution"]), ran.output
    script = ran.folder / ran.cases[CASE]["repro"]
    assert "with switched('backends.cudnn.allow_tf32', True, False):" in script.read_text()
    assert "import switched" not in script.read_text()
    repro = project.repro(ran, CASE)
    assert (repro.status, "FAILED (value)" in repro.output) == (1, True), repro.output


@pytest.mark.parametrize(("allowed", "status"), [(True, 0), (False, 1)])
def test_an_audit_keeps_the_scripts_own_switches(project, allowed, status):
    script = f"""
        import torch
        torch.backends.cudnn.allow_tf32 = {allowed}
        if hasattr(torch.backends.cudnn, "conv"):
            torch.backends.cuda.matmul.fp32_precision = "tf32"
        x, weight = torch.rand(2, 3, 8, 8).to("cuda_emu"), torch.rand(4, 3, 3, 3).to("cuda_emu")
        torch.conv2d(x, weight)
    """
    ran = project.conformance(
        "audit", *CUDA, "--fault=convolution-high", project.write("net.py", script)
    )
    assert ran.status == status, ran.output
    if status:
        repro = ran.folder / ran.cases["audit/convolution[dtype=float32]"]["repro"]
        assert "torch.backends.cudnn.allow_tf32 = False" in repro.read_text()


@pytest.mark.parametrize(("allowed", "status"), [(True, "pass"), (False, "fail")])
def test_products_may_add_up_in_float16_only_if_the_script_allows_it(project, allowed, status):
    script = f"""
        import torch
        torch.manual_seed(0)
        torch.backends.cuda.matmul.allow_fp16_accumulation = {allowed}
        torch.rand(16, 4096).half().to("cuda_emu") @ torch.rand(4096, 16).half().to("cuda_emu")
    """
    project.env["STACK"] = "products that add up in float16"
    options = *CUDA, "--device-import=stacks"
    ran = project.conformance("audit", *options, project.write("net.py", script))
    assert ran.statuses["audit/mm[dtype=float16]"] == status, ran.output


@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="needs `fp32_precision`")
def test_switches_go_off_however_they_were_set(project):
    code = """
import torch, warnings
warnings.simplefilter("ignore")
from conformance.devices import Adapter, precision
torch.backends.fp32_precision = torch.backends.cuda.matmul.fp32_precision = "tf32"
cuda = Adapter(name="cuda", type="cuda", precision_switches=precision.CUDA_SWITCHES)
print(Adapter(name="any", type="cpu").operand_bits(), cuda.operand_bits())
cuda.use_full_precision()
print(cuda.operand_bits(), torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32)
"""
    assert project.python("-c", code).output.splitlines() == [
        "{'matmul': 11} {'matmul': 11, 'convolution': 11}",
        "{} False False",
    ]


@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="needs `fp32_precision`")
def test_any_mix_of_old_and_new_switches_is_read_and_left_as_it_was(project):
    code = """
import itertools, operator, torch, warnings
warnings.simplefilter("ignore")
from conformance.devices import open_device, precision
cpu, cuda = open_device("cpu"), open_device("cuda", emulate="always")
owners = "cuda.matmul cudnn cudnn.conv cudnn.rnn mkldnn.matmul mkldnn.conv mkldnn.rnn".split()
newer = ["backends.fp32_precision", *(f"backends.{each}.fp32_precision" for each in owners)]
older = ["backends.cuda.matmul.allow_tf32", "backends.cudnn.allow_tf32"]
settings = [*itertools.product(newer, ["tf32", "ieee"]), *itertools.product(older, [True, False])]
settings += [("set_float32_matmul_precision", each) for each in ("medium", "highest")]
state = lambda: operator.attrgetter(*newer)(torch)

def after(first, second, reads):
    precision.set_switch("set_float32_matmul_precision", "highest")
    precision.set_switch(older[1], False)
    for each in newer:
        precision.set_switch(each, "none")
    precision.set_switch(*first)
    if reads:
        with precision.without_onednn():
            cpu.operand_bits(), cuda.operand_bits(), cpu.script_setup(), cuda.script_setup()
    precision.set_switch(*second)
    return dict(zip(newer, state()))

for pair in itertools.product(settings, repeat=2):
    alone = after(*pair, reads=False)
    assert after(*pair, reads=True) == alone, pair
    is_on = lambda owner: alone[f"backends.{owner}.fp32_precision"] in ("tf32", "bf16")
    kinds = {"matmul": "cuda.matmul", "convolution": "cudnn.conv", "recurrent": "cudnn.rnn"}
    assert set(cuda.operand_bits()) == {kind for kind in kinds if is_on(kinds[kind])}, pair
    assert ("convolution" in cpu.operand_bits()) == is_on("mkldnn.conv"), pair
    assert "matmul" in cpu.operand_bits() or not is_on("mkldnn.matmul"), pair
"""
    ran = project.python("-c", code)
    assert ran.status == 0, ran.output


def call(function, dtype=torch.float32):
    x = torch.eye(3, dtype=dtype)
    return call_of(function, (x, x + 1), {}, "op", ReferenceOracle(), ProgramBuilder())


@pytest.mark.parametrize(
    ("function", "dtype", "offered"),
    [(torch.mm, torch.float32, 1), (torch.mm, torch.float64, 0), (torch.add, torch.float32, 0)],
)
def test_only_a_call_that_a_switch_speaks_of_is_varied(function, dtype, offered):
    choices = choices_for(call(function, dtype), Adapter(name="cpu", type="cpu"))
    assert [choice.subject for choice in choices].count("precision") == offered


def test_an_adapter_with_a_switch_and_bits_of_its_own_is_judged_by_them(monkeypatch):
    class Acme(Adapter):
        def operand_bits(self):
            return {"matmul": 9} if torch.acme.is_quick else {}

    monkeypatch.setattr(torch, "acme", SimpleNamespace(is_quick=True), raising=False)
    switches = {"matmul": precision.PrecisionSwitch("acme.is_quick")}
    adapter = Acme(name="acme", type="cpu", precision_switches=switches)
    adapter.use_full_precision()
    varied, _ = vary(call(torch.mm), frozenset([Choice("precision", "matmul")]), adapter)
    assert (varied.oracle.operand_bits, adapter.operand_bits()) == ({"matmul": 9}, {})
    assert adapter.script_setup() == "torch.acme.is_quick = False"


@pytest.mark.parametrize(("backend", "is_right"), [("cuda", True), ("rocm", False)])
def test_a_triton_kernel_may_use_tf32_on_nvidias_cards(backend, is_right):
    library = torch.library.Library("triton", "FRAGMENT")
    op = torch_private.define_op(library, f"dot_{backend}", ["Tensor x", "Tensor(a!) out"])

    def reference(x, out):
        out.copy_(x @ x)

    register_reference(op, reference)
    adapter = Adapter(name="cpu", type="cpu", pytorch_backend=backend)
    x = torch.rand(16, 16, generator=torch.Generator().manual_seed(0))
    cut = (x.view(torch.int32) & -(2**13)).view(torch.float32)
    after = {"x": x, "out": cut @ cut}
    launch = live_call(op, after, {"x": x, "out": torch.zeros(16, 16)}, adapter)
    judgement = judge(launch, PLAIN, observe(launch, after, None, adapter), adapter.declarations)
    assert (judgement.difference is None, judgement.unjudged) == (is_right, None)
