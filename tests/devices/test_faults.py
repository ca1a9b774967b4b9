import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from conformance.devices.faults import FAULTS, NOT_CARRIED

SCRIPT = Path(__file__).with_name("fault_triggers.py")
TRIGGERS = runpy.run_path(str(SCRIPT))["TRIGGERS"]
# Its sums have no fixed order with or without the fault.
UNPREDICTABLE = {("legal-bincount-sums-backwards", "cuda")}


@pytest.mark.parametrize("device", ["npu", "cuda"])
def test_each_trigger_is_right_without_its_fault_and_wrong_with_it(device):
    command = [sys.executable, SCRIPT, device]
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


def test_a_blind_fault_cites_a_report_of_its_own():
    urls = [fault.url for fault in FAULTS.values()]
    for fault in FAULTS.values():
        if fault.blind:
            assert fault.url.startswith("https://github.com/")
            assert urls.count(fault.url) == 1


def test_names_say_which_faults_are_legal():
    assert all(fault.legal == name.startswith("legal-") for name, fault in FAULTS.items())


def test_no_fault_is_both_carried_and_not():
    assert FAULTS.keys().isdisjoint(NOT_CARRIED)
