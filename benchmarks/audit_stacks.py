"""Whether audits of whole stacks pass a correct device, and name a planted fault and no other op.

Give parts of the runs' names as arguments to make only those runs.
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from conformance.formats.results import FAILING
from conformance.reports import read_results

HERE = Path(__file__).resolve().parent
SCRIPT = HERE.parent / "examples" / "models" / "stacks.py"
TENSORS = {"cuda": "cuda_emu"}  # Where they have another name than their device.


class Run(NamedTuple):
    script: str
    device: str
    fault: str = ""  # An emulator's, or else a function of `planted.py`.
    op: str = ""  # The one that must be named.


# Inductor and gloo need real tensors, so the CPU is their device. The npu has no `histc` of
# integers, with which a mixture of experts counts its tokens.
RUNS = [
    Run("smollm2_compiled", "cpu", "in_inductor", "torch.compile"),
    Run("smollm2_compiled", "cpu"),
    Run("smollm2", "npu"),
    Run("smollm2", "cuda"),
    Run("qwen3_moe", "cuda"),
    Run("fsdp2", "cpu"),
    Run("server", "npu"),
    Run("server", "npu", "planted-in-a-custom-op", "serving::gated"),
    Run("server", "npu", "planted-in-a-child", "_softmax"),
    Run("fsdp2", "cpu", "in_a_collective", "c10d::_reduce_scatter_base"),
    Run("smollm2", "npu", "planted-one-layer", "mm"),
]


def is_as_it_should_be(run: Run) -> bool:
    options = [f"--device={run.device}", *["--emulate=always"] * (run.device != "cpu")]
    if run.fault.startswith("planted-"):
        options += ["--device-import=planted:for_the_stacks", f"--fault={run.fault}"]
    elif run.fault:
        options += [f"--device-import=planted:{run.fault}"]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "conformance", "audit", *options, f"--report-dir={folder}"]
        command += [SCRIPT, run.script, TENSORS.get(run.device, run.device)]
        # Code that an earlier run has compiled must not answer for this one.
        environment, start = os.environ | {"TORCHINDUCTOR_CACHE_DIR": folder}, time.monotonic()
        subprocess.run(command, cwd=HERE, env=environment, capture_output=True, check=False)
        results = read_results(Path(folder))
    by_id = {case.id: case for case in results.cases}
    found = [(by_id[f.case].op if f.case in by_id else f.reason) for f in results.gate.findings]
    failures = [case.failure for case in results.cases if case.status in FAILING]
    judged = f"{sum(case.checks for case in results.cases):,} calls judged"
    said = [f"{each.where.module} {each.where.process} {each.diagnosis}" for each in failures]
    print(
        *run[:3], judged, f"{time.monotonic() - start:.0f} s", found, *said, sep=" | ", flush=True
    )
    return set(found) == {run.op} - {""} and bool(failures) == bool(run.op)


def main() -> None:
    os.environ |= {"OMP_NUM_THREADS": "1", "TQDM_DISABLE": "1"}
    runs = [run for run in RUNS if all(part in " ".join(run) for part in sys.argv[1:])]
    with ThreadPoolExecutor(2) as pool:
        outcomes = list(zip(runs, pool.map(is_as_it_should_be, runs), strict=True))
    for what, has_a_fault in ("Correct stacks that passed", False), ("Faults named alone", True):
        found = [is_right for run, is_right in outcomes if bool(run.fault) == has_a_fault]
        print(f"{what}: {sum(found)} of {len(found)}.")
    sys.exit(not all(is_right for _, is_right in outcomes))


if __name__ == "__main__":
    main()
