"""What the benchmarks share."""

import os
import subprocess
import sys
import time

IMPORT = "-c", "import torch, pytest"
PYTEST = "-m", "pytest", "--device=npu", "--emulate=always"


def measure(folder: str, *arguments: str, status: int = 0) -> tuple[float, float]:
    """Seconds, and the megabytes of the largest process, for a Python that must exit so."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL)
    _, ending, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(ending) != status:
        sys.exit(f"python {' '.join(arguments)} did not exit with {status}")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def show(what: str, ratio: float, bar: str, detail: str) -> None:
    print(f"{what}: {ratio:.2f}x (bar: {bar}). {detail}", flush=True)
