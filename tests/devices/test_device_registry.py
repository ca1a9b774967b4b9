import os
import sys
import types
from importlib.metadata import EntryPoint

import pytest
import torch

from conformance.devices import Adapter, open_device, registry, survey, torch_private
from conformance.devices.cuda import real as real_cuda
from conformance.devices.npu import real as real_npu
from conformance.errors import SetupError


@pytest.fixture(autouse=True)
def no_vendor_stack(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    monkeypatch.setattr(registry, "_plugins", tuple)
    yield
    assert torch_private.custom_backend_name() is None


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ("nup", {}, "Did you mean 'npu'"),
        ("npu:x", {}, "bad card index"),
        ("npu:-1", {}, "bad card index"),
        ("npu:2", {}, "no card 2"),
        ("cpu:1", {}, "no card 1"),
        ("xla", {}, "--device-import"),
        ("meta", {}, "no values"),
        ("cpu", {"imports": ["no_such_module"]}, "No module named"),
        ("cpu", {"imports": ["os:no_such_function"]}, "no_such_function"),
        ("npu", {"faults": ["histc-nan"]}, "Did you mean 'histc-nan-"),
        ("cpu", {"emulate": "always"}, "no emulator"),
        ("npu", {"emulate": "never"}, "torch_npu is not installed"),
        ("cuda", {"emulate": "never"}, "without CUDA"),
        ("ipu", {"emulate": "never"}, "PopTorch needs torch 2.0.1"),
        ("cpu", {"faults": ["ttnn-bf16-cast-truncates"]}, "needs an emulator"),
        ("ipu", {"faults": ["ttnn-bf16-cast-truncates"]}, "Use --device=npu"),
        ("npu", {"faults": ["cuda-histc-int8-bounds-narrowed"]}, "Use --device=cuda"),
        ("npu", {"faults": ["ttnn-bf16-truncates"]}, "Did you mean 'ttnn-bf16-cast-truncates'"),
    ],
)
def test_bad_input_gets_one_short_message(spec, options, message):
    with pytest.raises(SetupError, match=message) as error:
        open_device(spec, **options)
    assert "\n" not in str(error.value)
    assert len(str(error.value)) < 250


def test_survey_says_what_each_device_would_be():
    states = {device.name: device.state for device in survey()}
    lacking = dict.fromkeys(("mps", "rocm", "xpu"), "unavailable")
    assert (
        states
        == {"npu": "emulated", "cuda": "emulated", "ipu": "emulated", "cpu": "real"} | lacking
    )


def test_an_old_torch_cannot_emulate(monkeypatch):
    monkeypatch.setattr(torch_private, "can_emulate", lambda: False)
    with pytest.raises(SetupError, match="too old"):
        open_device("npu")
    assert survey()[0].state == "unavailable"


def test_a_stack_with_no_card_is_never_emulated(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(real_cuda.ctypes, "CDLL", lambda name: object())
    with pytest.raises(SetupError, match="no cuda card"):
        open_device("cuda")


def test_the_cpu_is_a_device():
    cpu = open_device("cpu", imports=["os.path", "os:getcwd"])
    assert (cpu.features, len(cpu.declarations.float8)) == ({"eager", "generators"}, 4)
    assert cpu.setup_source == "import os.path\nimport os\nos.getcwd()"
    assert type(cpu.versions["torch"]) is str
    assert cpu.free_memory() > 0
    assert cpu.is_healthy()


def test_a_vendor_plugs_in_by_entry_point(monkeypatch):
    vendor = types.ModuleType("vendor")
    vendor.good = lambda index: Adapter(name="good", type="cpu", index=index, cards=2)
    vendor.bad = lambda index: None
    vendor.typo = lambda index: Adapter(name="typo", type="no_such_type")
    plugins = [EntryPoint(name, f"vendor:{name}", "") for name in ("typo", "good", "bad")]
    monkeypatch.setitem(sys.modules, "vendor", vendor)
    monkeypatch.setattr(registry, "_plugins", lambda: plugins)
    assert open_device("good:1").index == 1
    assert [device.state for device in survey()[-2:]] == ["real", "unavailable"]
    with pytest.raises(SetupError, match="no card 2"):
        open_device("good:2")
    with pytest.raises(SetupError, match="not an Adapter"):
        open_device("bad")
    with pytest.raises(SetupError, match="no_such_type"):
        open_device("typo")
    plugins.append(EntryPoint("good", "rival:good", ""))
    with pytest.raises(SetupError, match="registered by rival:good and vendor:good"):
        open_device("good")


def test_the_npus_one_fallback_notice_is_remembered_and_passed_on(capfd):
    npu = real_npu.NpuAdapter(name="npu", type="cpu")
    notice = "The operator 'aten::histc' is not currently supported on the NPU backend"
    executions = []
    for op, output in [("histc", notice), ("histc", ""), ("bincount", "")]:
        with npu.watch(op) as watch:
            os.write(2, output.encode())
        executions.append(watch.execution)
    assert executions == ["fallback", "fallback", "native"]
    assert capfd.readouterr().err == notice
