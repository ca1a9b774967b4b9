"""Which faults OpInfo's own samples catch, and how soon, against the suites for the same ops.

OpInfo's samples, in every dtype, go to the emulator and to the CPU, and `assert_close` compares the
results, or an invalid call must raise. Both sides start with torch imported, and stop at the first
failure. OpInfo's import is timed once, and added to each of its times. It is measured twice: with
the `opinfo` suite's shortcut, which leaves out the compiler, and as PyTorch ships it.
"""

import importlib
import multiprocessing
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from math import inf
from statistics import median
from typing import Any

import torch
from measuring import exit_if_missed, show

from conformance.cli import selfcheck
from conformance.devices import open_device
from conformance.devices.faults import FAULTS, Fault
from conformance.devices.torch_private import map_leaves
from conformance.suites.opinfo.database import Entry, Sample, entries

OPS_OF_SUITE = {
    "bincount": "bincount",
    "histc": "histc",
    "bucketize": "bucketize searchsorted",
    "cast": "to bfloat16 bool byte char double float half int long short cfloat clone contiguous",
    "device": "ones zeros full ones_like new_ones item select view normal rand_like uniform",
}


def agrees(entry: Entry, sample: Sample, card: str, *, is_valid: bool) -> bool:
    def run(where: str) -> Any:
        move = partial(map_leaves, lambda tensor: _moved(tensor, where))
        kwargs = {k: where if k == "device" else move(v) for k, v in sample.kwargs.items()}
        return map_leaves(torch.Tensor.cpu, entry.function(*move(sample.args), **kwargs))

    try:
        actual = run(card)
    except Exception:
        return not is_valid
    try:
        torch.testing.assert_close(actual, run("cpu"), equal_nan=True)
    except Exception:
        return False
    return is_valid


def _moved(tensor: torch.Tensor, where: str) -> torch.Tensor:
    """With its strides and offset, as it would have if OpInfo had made it there."""
    if tensor.layout != torch.strided or tensor.is_conj():
        return tensor.to(where, copy=True)
    whole = tensor.new_empty(0).set_(tensor.untyped_storage()).to(where, copy=True)
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def verdicts(device: str, ops: tuple[str, ...], faults: list[str]) -> Iterator[bool]:
    adapter = open_device(device, emulate="always", faults=faults)
    card = adapter.card(0)
    for entry in (each for each in entries().values() if each.name in ops):
        for turn, dtype in enumerate((*entry.dtypes, *[None] * entry.has_invalid_calls)):
            torch.default_generator.manual_seed(turn)
            for sample in entry.samples(dtype) if dtype else entry.invalid_calls():
                yield agrees(entry, sample, card, is_valid=dtype is not None)


def in_a_fork(job: Any) -> Any:
    """What it returns, or None if it dies."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    if (child := os.fork()) == 0:
        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            sender.send(job())
        finally:
            os._exit(0)
    sender.close()
    try:
        return receiver.recv() if receiver.poll(60) else None
    except EOFError:
        return None
    finally:
        os.kill(child, 9)
        os.waitpid(child, 0)


@cache
def without_a_fault(device: str, ops: tuple[str, ...]) -> list[bool]:
    clean: list[bool] | None = in_a_fork(lambda: list(verdicts(device, ops, [])))
    assert clean is not None, f"OpInfo's samples of {ops} die or hang with no fault"
    return clean


def seconds_for_opinfo(fault: Fault) -> float | None:
    """None if no sample that passes without the fault fails with it."""
    ops = fault.ops or tuple(OPS_OF_SUITE[fault.suite].split())
    clean, start = without_a_fault(fault.device, ops), time.perf_counter()
    pairs = zip(clean, verdicts(fault.device, ops, [fault.name]), strict=False)
    is_missed = in_a_fork(lambda: all(now or not before for before, now in pairs))
    return None if is_missed else time.perf_counter() - start


def seconds_for_the_suites(fault: Fault) -> float | None:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        blamed = selfcheck.blamed_cases(fault, folder, ["-x"])
        return time.perf_counter() - start if blamed else None


def seconds_for(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def main() -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    faults = [fault for fault in FAULTS.values() if not fault.legal and fault.device != "ipu"]
    faults = [fault for fault in faults if fault.ops or fault.suite in OPS_OF_SUITE]
    seconds_for_the_suites(faults[0])  # Starts the process that the runs are forked from.
    importing = seconds_for(entries)
    quick = {f.name: taken + importing for f in faults if (taken := seconds_for_opinfo(f))}
    importing += seconds_for(partial(importlib.import_module, "torch._inductor.utils"))
    shipped = {name: (seconds_for_opinfo(FAULTS[name]) or inf) + importing for name in quick}
    ours = {name: seconds_for_the_suites(FAULTS[name]) or inf for name in quick}
    missed = [name for name, seconds in ours.items() if seconds == inf]
    print(
        f"OpInfo catches {len(quick)} of {len(faults)} faults. Of those, the suites miss {missed}."
    )
    groups = {"all": list(quick), "default suites": [n for n in quick if not FAULTS[n].ops]}
    groups["other ops"] = [name for name in quick if FAULTS[name].ops]
    for against, theirs in ("as shipped", shipped), ("with the shortcut", quick):
        for group, names in groups.items():
            a, b = (median(side[name] for name in names) for side in (ours, theirs))
            detail = f"{a:.1f} s against {b:.1f} s, at the median of {len(names)}"
            most = 1 if (against, group) == ("as shipped", "all") else None
            show(f"Time to the first failure, OpInfo {against}, {group}", a / b, detail, most=most)
    exit_if_missed()


if __name__ == "__main__":
    main()
