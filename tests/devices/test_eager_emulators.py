import os
import subprocess
from pathlib import Path

import pytest


@pytest.fixture
def python(python_with):
    def run(*args, **env):
        command = [python_with("torch"), *args]
        done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.mark.parametrize("name", ["npu", "cuda"])
def test_scenarios(python, name):
    scenarios = Path(__file__).with_name("eager_scenarios.py")
    options = ["-q", "--noconftest", "-p", "no:cacheprovider", "--tb=short", "--disable-warnings"]
    env = {"EMULATOR": name, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert " passed" in python("-m", "pytest", scenarios, *options, **env)


def test_setup_source_restores_the_card_and_the_faults_unless_overridden(python):
    source = python(
        "-c",
        "from conformance.devices import open_device\n"
        "adapter = open_device('npu:1', emulate='always', faults=['ttnn-bf16-cast-truncates'])\n"
        "print(adapter.setup_source)",
    )
    script = f"import torch\n{source}x = torch.tensor(3.14).npu().bfloat16()\n"
    script += "print(x.device, x.item())"
    assert python("-c", script).split() == ["npu:1", "3.125"]
    assert python("-c", script, CONFORMANCE_FAULTS="").split() == ["npu:1", "3.140625"]


def test_the_generic_adapter_probes_a_backend_it_knows_nothing_of(python):
    script = """
from conformance.devices import open_device
from conformance.devices.emulation.adapter import FEATURES
adapter = open_device("cuda_emu:1", imports=["conformance.devices.cuda.emulator:install"])
print(adapter.cards, adapter.module.current_device(), sorted(adapter.features ^ FEATURES))
"""
    assert python("-c", script).split() == ["2", "1", "[]"]


def test_the_lazy_backend_opens_and_its_counters_tell_fallback(python):
    script = """
import torch
from conformance.devices import open_device
adapter = open_device("lazy", imports=["torch._lazy.ts_backend:init"])
x = torch.tensor([1, 2]).to(adapter.card(0))
for op, call in [("bincount", x.bincount), ("_to_copy", x.float), ("bincount", x.float)]:
    with adapter.watch(op) as watch:
        call()
    print(watch.execution)
print(adapter.cards, "current_card" in adapter.features, adapter.setup_source.splitlines()[-1])
"""
    assert python("-c", script).split() == [
        *("fallback", "native", "unknown"),
        *("1", "False", "torch._lazy.ts_backend.init()"),
    ]
