"""Long runs of small writes and copies, with nothing between them that waits for the device.

A backend may batch such work, stage it in a ring of buffers, or put it on a queue of its own.
"""

import random
from typing import Any

import pytest
import torch

from conformance.api import Device, assert_same
from conformance.suites.device.common import sample

STEPS = 600  # More than the slots of a staging ring, or the commands of one batch.
KINDS = ("fill", "set", "upload", "non-blocking", "copy", "add", "temporary")


def take(step: tuple[Any, ...], tensors: list[torch.Tensor], staging: torch.Tensor) -> None:
    kind, into, source, start, length, value = step
    target, other = tensors[into][start : start + length], tensors[source][-length:]
    if kind == "fill":
        target.fill_(value)
    elif kind == "set":
        tensors[into][start] = value
    elif kind == "upload":  # Once it returns, the host may use its buffer again.
        target.copy_(staging[:length].fill_(value))
        staging.zero_()
    elif kind == "non-blocking":  # Its source is freed at once.
        target.copy_(torch.full_like(staging[:length], value), non_blocking=True)
    elif kind == "copy":
        target.copy_(other)
    elif kind == "add":
        target.add_(1)
    else:  # Its memory is free for the next step while the copy is still queued.
        target.copy_(other.clone())


@pytest.mark.level("standard")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.uint8])
@pytest.mark.parametrize("kinds", [*KINDS, "mixed"])
def test_queued_writes(device: Device, kinds: str, dtype: torch.dtype) -> None:
    device.require("eager")
    generator = random.Random(int(torch.randint(2**31, ())))
    # They are long enough for most writes to be still there at the end.
    models = [(sample(2 * STEPS + at, dtype=dtype) // 2).to(dtype) for at in range(3)]
    tensors, staging = [each.to(device.card, copy=True) for each in models], models[0].clone()
    steps, start = [], 0
    for _ in range(STEPS):
        kind = generator.choice(KINDS) if kinds == "mixed" else kinds
        # Half of the writes overlap the one before, so that their order matters.
        start = start if generator.random() < 0.5 else generator.randrange(2 * STEPS - 8)
        into, source = generator.sample(range(len(models)), 2)
        steps.append((kind, into, source, start, generator.randint(1, 8), generator.randrange(100)))
    for each in tensors, models:
        for step in steps:
            take(step, each, staging)
    for tensor, model in zip(tensors, models, strict=True):
        assert_same(tensor, model)
