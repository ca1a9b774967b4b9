"""What the benchmarks share."""

import os
import subprocess
import sys
import time

IMPORT = "-c", "import torch, pytest"
PYTEST = "-m", "pytest", "--device=npu", "--emulate=always"

_missed: list[str] = []
# An installed torch has its bytecode, so the harness must get to keep its own.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def measure(folder: str, *arguments: str, status: int = 0) -> tuple[float, float]:
    """Seconds, and the megabytes of the largest process, for a Python that must exit so."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL)
    _, ending, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(ending) != status:
        sys.exit(f"python {' '.join(arguments)} did not exit with {status}")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def show(
    what: str, ratio: float, detail: str, *, most: float | None = None, least: float | None = None
) -> None:
    """Prints a ratio beside its target, if it has one. `exit_if_missed` remembers a miss."""
    target = f" (at most {most}x)" if most else f" (at least {least}x)" if least else ""
    if ratio > (most or ratio) or ratio < (least or ratio):
        _missed.append(what)
    print(f"{what}: {ratio:.2f}x{target}. {detail}", flush=True)


def exit_if_missed() -> None:
    if _missed:
        sys.exit(f"Missed: {'; '.join(_missed)}")
