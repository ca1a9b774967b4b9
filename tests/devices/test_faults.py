import importlib
import json
import subprocess
from pathlib import Path

import pytest

from conformance.devices.faults import FAULTS, NOT_CARRIED

SCRIPT = Path(__file__).with_name("fault_triggers.py")
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(SCRIPT.parent)
    TRIGGERS = importlib.import_module("triggers").TRIGGERS
# Its sums have no fixed order with or without the fault.
UNPREDICTABLE = {("legal-bincount-sums-backwards", "cuda")}


@pytest.mark.parametrize("device", ["npu", "cuda"])
def test_each_trigger_is_right_without_its_fault_and_wrong_with_it(python_with, device):
    command = [python_with("harness"), SCRIPT, device]
    outcomes = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    expected = {
        name: list(TRIGGERS[name][1:])
        for name, fault in FAULTS.items()
        if device in fault.devices and (name, device) not in UNPREDICTABLE
    }
    surprises = {name: outcomes[name] for name in expected if outcomes[name] != expected[name]}
    assert surprises == {}


def test_every_fault_has_a_trigger_that_tells_it_apart():
    assert TRIGGERS.keys() == FAULTS.keys()
    assert all(right != wrong for _, right, wrong in TRIGGERS.values())


def test_no_report_counts_twice_in_a_blind_score():
    urls = [fault.url for fault in FAULTS.values() if fault.blind]
    assert all(url.startswith("https://github.com/") for url in urls)
    assert len(set(urls)) == len(urls)


def test_names_say_which_faults_are_legal():
    assert all(fault.legal == name.startswith("legal-") for name, fault in FAULTS.items())


def test_no_fault_is_both_carried_and_not():
    assert FAULTS.keys().isdisjoint(NOT_CARRIED)


def test_a_fault_in_other_ops_names_public_functions(python_with):
    # Importing the database changes torch's global settings.
    code = (
        "from torch.testing._internal.common_methods_invocations import op_db\n"
        "import torch\n"
        "print(*(info.name for info in op_db), *dir(torch))"
    )
    known = set(subprocess.check_output([python_with("harness"), "-c", code], text=True).split())
    for fault in FAULTS.values():
        assert bool(fault.ops) == (fault.suite in ("all", "training"))
        assert fault.suite == "training" or known.issuperset(fault.ops)


def test_all_legal_variants_at_once_are_correct(python_with):
    subprocess.run([python_with("torch"), SCRIPT.with_name("legal_scenarios.py")], check=True)
