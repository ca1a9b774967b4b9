"""`conformance devices` shows what `--device` would give here, and why."""

import argparse

from conformance.reports.text import one_line
from conformance.torchapi.versions import check_versions


def configure(parser: argparse.ArgumentParser) -> None:
    """Adds nothing, since the command has no options."""


def run(options: argparse.Namespace) -> int:
    if warning := check_versions():
        print(warning)
    from conformance.devices import survey  # Only now, since `--help` has no use for torch.

    devices = survey()
    width = max(len(device.name) for device in devices)
    for device in devices:
        name, why = one_line(device.name), one_line(device.why, 300)
        print(f"{name:{width}}  {device.state:11}  {why}")
    return 0
