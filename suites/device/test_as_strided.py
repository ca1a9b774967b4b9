"""The other suites build their layouts with `as_strided`, and leave its own bugs to these cases."""

import torch

from conformance.api import Device, assert_same
from conformance.suites.device.common import sample

# Size, stride and offset. Offset 0 is apart, since a backend may take it for a plain reshape.
WITH_GAPS = [((2, 2), (5, 1), 0), ((2, 2), (5, 1), 3), ((3,), (2,), 0), ((2, 3), (1, 4), 1)]
REPEATING = [((2,), (0,), 0), ((2, 3), (0, 1), 0), ((2, 3), (1, 0), 3)]


def test_as_strided_reads_its_elements(device: Device) -> None:
    device.require("eager")
    for view in (*WITH_GAPS, *REPEATING):
        base = sample(16)
        assert_same(base.to(device.card).as_strided(*view), base.as_strided(*view))


def test_as_strided_writes_its_elements(device: Device) -> None:
    device.require("eager")
    for view in WITH_GAPS:
        actual, expected = sample(16).to(device.card, copy=True), sample(16)
        for base in (actual, expected):
            base.as_strided(*view).copy_(torch.zeros(view[0]).to(base.device))
        assert_same(actual, expected)
