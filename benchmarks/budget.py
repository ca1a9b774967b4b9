"""What `--budget` catches on the emulated npu, and how near it ends: python benchmarks/budget.py

Run it on an idle machine with two cores. Two runs are real, and have two workers each:

- A clean one of the long budget. Its journal shows which cases the short budget reaches too.
- One of the short budget with five doubled kernels, which must each be named as a culprit.

Each fault then meets only the reached cases of its own suite or ops, until one fails. Other cases
might catch it too, so the shares err on the low side. A fault that the npu cannot carry, or that
needs `--compile`, counts as missed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import doubled
import pytest
from measuring import PYTEST

from conformance.cli.selfcheck import forked
from conformance.devices.faults import FAULTS
from conformance.formats.results import Case, Results
from conformance.plugin.budget import Clock
from conformance.plugin.runner import Runner
from conformance.plugin.selection import CASE
from conformance.reports import read_results
from conformance.reports.storage import JOURNAL

LEAST_SHARES = 0.5, 0.8  # Of the faults, for the short budget and the long one.
MOST_DEVIATION = 0.1
FIVE = "_softmax", "silu", "native_layer_norm", "bmm", "convolution"
DOUBLING = "--device-import=doubled:register"
# A short run stops its cases this many seconds early, or fewer, to write its report.
SECONDS_TO_FINISH = 4


def run_with_budget(seconds: int, *options: str, peek_at: float = 0) -> tuple[Results, float, set]:
    """Gives a real run's results, its time, and the cases that had ended by `peek_at` seconds."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *PYTEST, "-n2", f"--budget={seconds}s", "--report-dir=."]
        start, early = time.perf_counter(), set()
        process = subprocess.Popen([*command, *options], cwd=folder, stdout=subprocess.DEVNULL)
        if peek_at:
            time.sleep(peek_at)
            *lines, _ = Path(folder, JOURNAL).read_bytes().split(b"\n")
            early = {json.loads(line)["id"] for line in lines}
        if process.wait() not in (0, 1):
            sys.exit(f"{' '.join(command)} ended with status {process.returncode}")
        return read_results(Path(folder)), time.perf_counter() - start, early


def is_on_time(what: str, results: Results, taken: float) -> bool:
    budget = results.run.budget.seconds
    deviation = taken / budget - 1
    print(
        f"{what}: {len(results.cases):,} cases in {taken:.1f} s, {deviation:+.1%} from its budget "
        f"of {budget:g} s (bar: {MOST_DEVIATION:.0%})",
        flush=True,
    )
    return abs(deviation) <= MOST_DEVIATION


class OnlyThese:
    """A pytest plugin that runs these cases in this order, with no shrinking."""

    def __init__(self, ids: list[str]) -> None:
        self.positions = {case_id: position for position, case_id in enumerate(ids)}

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list) -> None:
        kept = (item for item in items if item.stash[CASE].id in self.positions)
        items[:] = sorted(kept, key=lambda item: self.positions[item.stash[CASE].id])
        for plugin in config.pluginmanager.get_plugins():
            if isinstance(plugin, Runner):
                plugin.clock = Clock(seconds=1e-9)  # It never runs out, and has none to shrink.

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        Path("running").write_text(item.stash[CASE].id)


def _run_cases(folder: str, ids: list[str], options: list[str]) -> None:
    os.chdir(folder)
    arguments = [*PYTEST[2:], "-n0", "-x", "--report-dir=.", *options]
    sys.exit(pytest.main(arguments, plugins=[OnlyThese(ids)]))


def first_failure(ids: list[str], options: list[str]) -> str:
    """Names the first of these cases that fails or kills its process, or gives ""."""
    with tempfile.TemporaryDirectory() as folder:
        status = forked(_run_cases, folder, ids, options)
        if status < 0:
            return Path(folder, "running").read_text()
        if status not in (0, 1, 5):
            sys.exit(f"pytest {' '.join(options)} ended with status {status}")
        failed = {case.id for case in read_results(Path(folder)).cases if case.is_failure}
        return next((case_id for case_id in ids if case_id in failed), "")


def score_faults(names: list[str], early: set[str], reached: list[str], budgets: list[int]) -> bool:
    def catch(name: str) -> str:
        fault = FAULTS[name]
        if "npu" not in fault.devices or fault.is_in_compiler:
            return ""
        options = [f"--fault={name}", f"--suite={fault.suite}", *(f"--op={op}" for op in fault.ops)]
        return first_failure(reached, options)

    with ThreadPoolExecutor(2) as pool:
        catchers = dict(zip(names, pool.map(catch, names), strict=True))
    is_met = True
    for seconds, cases, bar in zip(budgets, (early, set(reached)), LEAST_SHARES, strict=True):
        caught = sum(catcher in cases for catcher in catchers.values())
        print(f"{seconds} s catch {caught} of {len(names)} faults (bar: {bar:.0%})")
        is_met &= caught >= bar * len(names)
    print("  missed by both:", *(name for name in names if not catchers[name]), flush=True)
    return is_met


def score_doubled_kernels(kernels: list[str], early: list[Case]) -> bool:
    """A view, a copy, a mask and a tensor of zeros are left as they are, so no case can fail."""

    def catch(kernel: str) -> str:
        options = [DOUBLING, f"--fault=doubled-{kernel}", "--suite=models", f"--op={kernel}"]
        return first_failure([case.id for case in early], options)

    with ThreadPoolExecutor(2) as pool:
        catchers = dict(zip(kernels, pool.map(catch, kernels), strict=True))
    changed = {path.name for path in Path(os.environ["DOUBLED"]).iterdir()}
    unchanged = {case.op for case in early if case.suite == "models"} - changed
    bent = [kernel for kernel in kernels if kernel not in unchanged]
    missed = [kernel for kernel in bent if not catchers[kernel]]
    print(f"The short budget catches {len(bent) - len(missed)} of {len(bent)} doubled kernels")
    print("  missed:", *missed)
    print("  doubling changed no value of:", *(k for k in kernels if k not in bent), flush=True)
    return not missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budgets", type=int, nargs=2, default=[120, 600], metavar="SECONDS")
    parser.add_argument("--every", type=int, default=1, help="try only every Nth fault and kernel")
    options = parser.parse_args()
    short, long = options.budgets
    os.environ["PYTHONPATH"] = str(Path(__file__).parent)
    notes = tempfile.TemporaryDirectory()
    os.environ["DOUBLED"] = notes.name

    clean, taken, early = run_with_budget(long, peek_at=short - SECONDS_TO_FINISH)
    met = [is_on_time("A clean run", clean, taken), clean.gate.passed]
    print(f"  {len(early):,} cases had ended within {short} s. Gate passed: {clean.gate.passed}")

    faults = (f"--fault=doubled-{kernel}" for kernel in FIVE)
    bent, taken, _ = run_with_budget(short, DOUBLING, *faults)
    culprits = [culprit.op for culprit in bent.culprits]
    met += [is_on_time("Five doubled kernels", bent, taken), set(FIVE) <= set(culprits)]
    print("  culprits:", *culprits, flush=True)

    # A case that fails on the clean device would seem to catch every fault.
    sound = [case for case in clean.cases if not case.is_failure]
    reached = sorted((case.id for case in sound), key=lambda case_id: case_id not in early)
    kernels = doubled.KERNELS[:: options.every]
    met.append(score_doubled_kernels(kernels, [case for case in sound if case.id in early]))
    bugs = [name for name, fault in FAULTS.items() if not fault.legal]
    met.append(score_faults(bugs[:: options.every], early, reached, options.budgets))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
