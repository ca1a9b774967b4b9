"""`conformance devices`: what `--device` would give here, and why."""

import argparse

from conformance.reports.text import one_line
from conformance.torchapi.versions import check_versions


def configure(parser: argparse.ArgumentParser) -> None:
    """It has no options."""


def run(options: argparse.Namespace) -> int:
    if warning := check_versions():
        print(warning)
    from conformance.devices import survey  # Only now, since `--help` has no use for torch.

    devices = survey()
    width = max(len(device.name) for device in devices)
    for device in devices:
        print(
            one_line(device.name).ljust(width),
            device.state.ljust(11),
            one_line(device.why, 300),
            sep="  ",
        )
    return 0
