"""Time and peak memory of the core suites with one worker, against starting torch and pytest."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from conformance.reports import read_results


def measure(folder: str, *arguments: str) -> tuple[float, float]:
    """Seconds, and the megabytes of the largest process."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"python {' '.join(arguments)} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        base_seconds, base_memory = measure(folder, "-c", "import torch, pytest")
        print(f"import torch, pytest: {base_seconds:.1f} s, {base_memory:.0f} MB")
        for device in sys.argv[1:] or ("npu", "cuda", "ipu"):
            for level in ("smoke", "standard"):
                options = f"--device={device}", "--emulate=always", f"--level={level}"
                seconds, memory = measure(folder, "-m", "pytest", *options)
                cases = read_results(Path(folder, "conformance-report")).cases
                print(
                    f"{device} {level}: {len(cases):,} cases, "
                    f"{sum(case.checks for case in cases):,} checks, "
                    f"{seconds:.0f} s ({seconds / base_seconds:.0f}x), "
                    f"{memory:.0f} MB ({memory / base_memory:.1f}x)",
                    flush=True,
                )


if __name__ == "__main__":
    main()
