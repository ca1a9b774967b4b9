"""What a small check costs on the emulated npu, against its own transfers and calls."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

import torch
from measuring import exit_if_missed, show
from own_time import own_time

from conformance.cases.case_run import CaseRun, Conditions
from conformance.devices import Adapter, open_device
from conformance.devices.emulation import copies, device_module
from conformance.formats.results import Case

X = torch.linspace(-3, 3, 48).view(6, 8)
CALLS: dict[str, tuple[Any, ...]] = {
    "bincount": (torch.bincount, torch.arange(48) % 7),
    "histc": (torch.histc, X, 10, -2, 2),
    "bucketize": (torch.bucketize, X, torch.linspace(-2, 2, 5)),
    "cast": (torch.Tensor.to, X, torch.float16),
    "add": (torch.add, X, X.flip(0)),
    "mm": (torch.mm, X, X.t().contiguous()),
}


def checked(adapter: Adapter, function: Callable[..., Any], *args: Any) -> int:
    """One whole case, with its oracle and all its variations. Returns how many checks it made."""
    case = Case(id="bench/case", suite="bench", op="op", status="skipped")
    running = CaseRun(case, adapter, Conditions(level="standard", seed=0))
    running.run(lambda: running.device.check(function, *args), checked, {"device": running.device})
    assert running.case.status == "pass", running.case.message
    return running.case.checks


def seconds_each(run: Callable[[], int]) -> float:
    start = time.perf_counter()
    count = run()
    return (time.perf_counter() - start) / count


def own_seconds_each(run: Callable[[], int]) -> float:
    """Of a check's uploads, views, calls, downloads and guards: all that its script would do."""
    with own_time(with_guards=True) as watch:
        count = run()
    return watch.seconds / count


def traffic(run: Callable[[], int]) -> str:
    counts = Counter[str]()
    transfer, synchronize = copies.transfer, device_module.synchronize

    def counted_transfer(source: torch.Tensor, target: torch.Tensor, *rest: Any) -> None:
        counts["transfers"] += source.is_cpu != target.is_cpu
        transfer(source, target, *rest)

    def counted_synchronize(*device: Any) -> None:
        counts["waits"] += 1
        synchronize(*device)

    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(copies, "transfer", counted_transfer))
        patches.enter_context(mock.patch.object(device_module, "synchronize", counted_synchronize))
        checks = run()
    return f"{counts['transfers'] / checks:.1f} transfers and {counts['waits'] / checks:.2f} waits"


def main() -> None:
    torch.set_num_threads(1)
    adapter = open_device("npu", emulate="always")
    for name, call in CALLS.items():
        run = partial(checked, adapter, *call)
        rounds = [(seconds_each(run), own_seconds_each(run)) for _ in range(25)]
        whole, own = map(min, zip(*rounds, strict=True))
        detail = f"{whole * 1e6:.0f} us against {own * 1e6:.0f} us, with {traffic(run)}"
        show(f"A check of {name}", whole / own, detail, most=1.4)
    exit_if_missed()


if __name__ == "__main__":
    main()
