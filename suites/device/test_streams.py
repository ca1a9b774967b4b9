"""Streams, events, pinned memory and non-blocking copies, where the device has them."""

import pytest
import torch

from conformance.api import Device, assert_same
from conformance.suites.device.common import sample

LARGE = 2**20  # Enough that a copy is still under way when the next line runs.


def test_stream_context(device: Device) -> None:
    device.require("streams")
    before, side = device.module.current_stream(), device.module.Stream()
    assert side != before
    with device.module.stream(side):
        assert device.module.current_stream() == side
    assert device.module.current_stream() == before


@pytest.mark.parametrize("wait", ["synchronize", "wait_stream", "wait_event"])
def test_waiting_orders_two_streams(device: Device, wait: str) -> None:
    device.require("streams", "events")
    main, side = device.module.current_stream(), device.module.Stream()
    x = sample(LARGE).to(device.card)
    side.wait_stream(main)
    with device.module.stream(side):
        for _ in range(20):
            x.add_(1)
    if wait == "synchronize":
        side.synchronize()
        assert side.query()
    elif wait == "wait_stream":
        main.wait_stream(side)
    else:
        main.wait_event(side.record_event())
    assert_same(x.clone(), sample(LARGE) + 20)


def test_events_tell_the_time(device: Device) -> None:
    device.require("events")
    start, end = (device.module.Event(enable_timing=True) for _ in range(2))
    start.record()
    sample(LARGE).to(device.card).add_(1)
    end.record()
    end.synchronize()
    assert start.query()
    assert end.query()
    assert start.elapsed_time(end) >= 0


def test_pinned_memory_is_host_memory(device: Device) -> None:
    device.require("pinned_memory")
    x = sample(3, 4)
    assert not x.is_pinned()
    made = torch.empty(3, 4, pin_memory=True).copy_(x)
    for pinned, expected in ((x.pin_memory(), x), (made, x), (x.t()[1:].pin_memory(), x.t()[1:])):
        assert_same(pinned, expected, on="cpu")
        assert pinned.is_pinned()
        assert_same(pinned.to(device.card), expected, on=device.card)


def test_non_blocking_copies_through_pinned_memory(device: Device) -> None:
    device.require("pinned_memory", "non_blocking", "synchronize")
    source, landing = sample(LARGE).pin_memory(), torch.zeros(LARGE).pin_memory()
    landing[1:].copy_(source.to(device.card, non_blocking=True)[1:], non_blocking=True)
    device.module.synchronize()
    assert_same(landing[1:], source[1:])
    assert landing[0] == 0


def test_a_non_blocking_source_may_be_freed(device: Device) -> None:
    device.require("non_blocking", "synchronize")
    for size in (100, LARGE):
        # Each source dies at once, and the next is likely to get its memory.
        moved = [torch.full((size,), n + 0.5).to(device.card, non_blocking=True) for n in range(8)]
        device.module.synchronize()
        for n, x in enumerate(moved):
            assert_same(x, torch.full((size,), n + 0.5))


def test_non_blocking_copies_keep_their_order(device: Device) -> None:
    device.require("non_blocking", "synchronize")
    x = sample(LARGE).to(device.card, non_blocking=True)
    before = x.to("cpu", non_blocking=True, copy=True)
    after = x.add_(1).to("cpu", non_blocking=True)
    device.module.synchronize()
    assert_same(before, sample(LARGE))
    assert_same(after, sample(LARGE) + 1)
