"""Tells the harness what the device is. Only the harness imports this module."""

import torch

import acme_device
from conformance.devices import Adapter


def open_acme(index: int) -> Adapter:
    return Adapter(
        name="acme",
        type="cpu",  # Acme's chip works in host memory. Most backends name their own device type.
        index=index,
        chip="Acme One",
        versions={"torch": str(torch.__version__), "acme_device": acme_device.__version__},
        features=frozenset({"eager"}),
        setup_source="import acme_device",  # Repro scripts start with this.
    )
