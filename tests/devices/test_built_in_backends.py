"""The adapters of backends that torch ships, on mocks of what torch is read to offer."""

import importlib.metadata
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from packaging.requirements import Requirement

from conformance.devices import Adapter, compiling, mps, open_device, precision, xpu
from conformance.devices.cuda import real
from conformance.errors import SetupError
from conformance.oracles.call import call_of
from conformance.oracles.reference import ReferenceOracle
from conformance.program.building import ProgramBuilder
from conformance.program.data import bind
from conformance.torchapi.versions import check_versions
from conformance.variations.axes import vary
from conformance.variations.variation import Choice


@pytest.fixture
def opens(monkeypatch):
    """Stands in for the one step that needs a card."""

    def open_backend(kind, name, index, remedy):
        return kind(name=name, type=name, versions={"torch": "2"})

    for module in (mps, xpu, real):
        monkeypatch.setattr(module, "open_backend", open_backend)


@pytest.mark.parametrize("name", ["mps", "xpu", "rocm"])
def test_a_torch_without_the_backend_says_so(name):
    if torch.backends.mps.is_built() or torch.version.xpu or torch.version.hip:
        pytest.skip("this torch has such a backend")
    with pytest.raises(SetupError, match=f"there is no {name} here: this torch is built without"):
        open_device(name)


def test_mps_needs_no_set_up(opens, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_built", lambda: True)
    adapter = open_device("mps")
    assert adapter.declarations.unsupported[0].covers("add", {"float64"})
    assert adapter.pytorch_backend == "mps"
    assert [each.name for each in adapter.declarations.deviations] == ["flushes-subnormals"]


@pytest.mark.parametrize(("backend", "flushes"), [("inductor", True), ("aot_eager", False)])
def test_only_inductors_kernels_may_flush_subnormals_on_cuda(opens, backend, flushes):
    cuda = real.open_real(0)
    declared = cuda.declarations + compiling.compiler_declarations(cuda, backend)
    assert ("flushes-subnormals" in {each.name for each in declared.deviations}) == flushes
    assert not compiling.compiler_declarations(open_device("cpu"), backend).deviations


def test_float16_accumulation_is_read_and_switched_off(opens):
    cuda, switch = real.open_real(0), "backends.cuda.matmul.allow_fp16_accumulation"
    with precision.switched("backends.cudnn.allow_tf32", False, True):
        precision.set_switch(switch, True)
        assert cuda.operand_bits() == {"float16 sums": 11}
        assert f"{switch} = True" in cuda.script_setup()
        cuda.use_full_precision()
        assert cuda.operand_bits() == {}


def test_a_copy_is_waited_for_as_mps_takes_it():
    features = frozenset({"eager", "own_memory", "synchronize", "non_blocking"})
    call = call_of(
        torch.Tensor.to, (torch.ones(2), torch.half), {}, "", ReferenceOracle(), ProgramBuilder()
    )
    route = frozenset([Choice("route", "to_host_non_blocking")])
    _, program = vary(call, route, Adapter(name="mps", type="mps", features=features))
    assert bind(program.nodes[-1], {}) == (torch.mps.synchronize, [], {})


@pytest.mark.parametrize("has_fp64", [True, False])
def test_an_xpu_says_whether_it_has_float64(opens, monkeypatch, has_fp64):
    monkeypatch.setattr(torch.version, "xpu", "20250101")
    card = SimpleNamespace(has_fp64=has_fp64, driver_version="1.6")
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda index: card)
    adapter = open_device("xpu")
    assert (bool(adapter.declarations.unsupported), adapter.versions["driver"]) == (
        not has_fp64,
        "1.6",
    )


@pytest.mark.parametrize("name", ["cuda", "rocm"])
def test_rocm_is_told_from_cuda(opens, monkeypatch, name):
    monkeypatch.setattr(torch.version, "hip", "6.4.1")
    adapter = open_device(name)
    assert (adapter.name, adapter.type, adapter.pytorch_backend) == (name, "cuda", "rocm")
    assert ("rocm" in adapter.versions, "cuda" in adapter.versions) == (True, False)


def test_tf32_is_read_from_a_torch_before_2_9(monkeypatch):
    matmul, cudnn = SimpleNamespace(allow_tf32=False), SimpleNamespace(allow_tf32=True)
    monkeypatch.setattr(
        torch, "backends", SimpleNamespace(cuda=SimpleNamespace(matmul=matmul), cudnn=cudnn)
    )
    adapter = Adapter(name="cuda", type="cuda", precision_switches=precision.CUDA_SWITCHES)
    assert adapter.operand_bits() == {"convolution": 11}


@pytest.mark.parametrize(
    ("version", "words"),
    [
        ("2.7.1+cpu", ""),
        ("2.9.0a0+git1234", ""),
        ("2.14.1", ""),
        ("2.15.0.dev1", "has not been tried"),
    ],
)
def test_a_torch_that_may_work_is_let_through(monkeypatch, version, words):
    monkeypatch.setattr(torch, "__version__", version)
    warning = check_versions()
    assert (words in warning, bool(warning)) == (True, bool(words))


@pytest.mark.parametrize(("module", "version"), [(torch, "2.7.0"), (np, "1.24.4")])
def test_an_old_torch_or_numpy_gets_one_line(monkeypatch, module, version):
    monkeypatch.setattr(module, "__version__", version)
    with pytest.raises(SetupError, match=f"^{module.__name__} {version} is too old.*$"):
        check_versions()


def test_installing_asks_for_no_torch_and_takes_any_numpy():
    required = map(Requirement, importlib.metadata.requires("device-conformance"))
    ranges = {each.name.replace("-", "_"): each.specifier for each in required}
    assert "torch" not in ranges
    assert not ranges["numpy"]
    assert "0.6.0" not in ranges["ml_dtypes"]  # The first that needs numpy 2.
