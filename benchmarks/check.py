"""What a small check costs on the emulated npu, against the least that any comparison needs."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from statistics import median
from typing import Any
from unittest import mock

import numpy as np
import torch
from measuring import show

from conformance.devices import Adapter, open_device
from conformance.devices.emulation import copies, device_module
from conformance.engine.case_run import CaseRun, Conditions
from conformance.engine.trials import bench, residents
from conformance.results import Case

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


def bare(function: Callable[..., Any], *args: Any) -> int:
    for _ in range(50):
        moved = [arg.to("npu:0") if torch.is_tensor(arg) else arg for arg in args]
        assert np.array_equal(function(*moved).cpu().numpy(), function(*args).numpy())
    return 50


def seconds_each(run: Callable[[], int]) -> float:
    start = time.perf_counter()
    count = run()
    return (time.perf_counter() - start) / count


def share_of_the_lines(run: Callable[[], int]) -> float:
    """Of a check's time: its uploads, calls, downloads and guards, as a repro script has them."""
    spent, execute = [], bench.execute

    def timed(*arguments: Any) -> None:
        start = time.perf_counter()
        execute(*arguments)
        spent.append(time.perf_counter() - start)

    with mock.patch.object(bench, "execute", timed), mock.patch.object(residents, "execute", timed):
        start = time.perf_counter()
        run()
        return sum(spent) / (time.perf_counter() - start)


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
        runs = partial(checked, adapter, *call), partial(bare, *call)
        ours, base = map(min, zip(*(map(seconds_each, runs) for _ in range(15)), strict=True))
        share = median(share_of_the_lines(runs[0]) for _ in range(9))
        detail = f"{ours * 1e6:.0f} us against {base * 1e6:.0f} us; "
        detail += f"the trial's lines alone are {share * ours / base:.2f}x; "
        detail += " against ".join(map(traffic, runs))
        show(f"A check of {name}", ours / base, "at most 2x", detail)


if __name__ == "__main__":
    main()
