"""The CPU as a device under test."""

import platform
from typing import get_args

import torch

from conformance.declarations import Declarations, Float8Name
from conformance.devices import precision, probe
from conformance.devices.adapter import Adapter
from conformance.devices.eager import EagerAdapter


def find_stack() -> tuple[bool, str]:
    return True, "torch always has it"


def open_real(index: int) -> Adapter:
    probe.require_card("cpu", index, 1)
    return EagerAdapter(
        name="cpu",
        type="cpu",
        chip=f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        versions=probe.versions(),
        features=frozenset({"eager", "generators"}),
        declarations=Declarations(float8=get_args(Float8Name)),
        unvaried_switches=dict(precision.ONEDNN_SWITCHES),
    )
