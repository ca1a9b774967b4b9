"""How long a run of one case takes, and how long it takes to go on after a crash."""

import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

from measuring import IMPORT, PYTEST, exit_if_missed, measure, show

CASES = (
    "bincount/counts_the_largest_value[dtype=uint8]",
    "histc/given_range[dtype=float32]",
    "matmul/alpha_and_beta[op=addmm,dtype=float32]",
    "opinfo/samples[op=add,dtype=float32]",
)
CRASHING = """
import os, time, pytest

def pytest_runtest_call(item):
    with open("times", "a") as log:
        print(time.time(), file=log)
    if len(open("times").readlines()) <= 6:
        os.abort()
"""


def one_case(folder: str) -> None:
    for case in CASES:
        pairs = [
            (measure(folder, *PYTEST, f"--case={case}")[0], measure(folder, *IMPORT)[0])
            for _ in range(5)
        ]
        ours, base = map(median, zip(*pairs, strict=True))
        show(f"One case, {case}", ours / base, f"{ours:.1f} s against {base:.1f} s", most=2)


def after_a_crash(folder: str) -> None:
    """From a worker's death to the start of the next case, with the default suites collected."""
    Path(folder, "crashing.py").write_text(CRASHING)
    launched = time.time()
    measure(folder, *PYTEST, "-p", "crashing", "--maxfail=3", status=1)
    times = list(map(float, Path(folder, "times").read_text().split()))[:6]
    start, restart = times[0] - launched, median(b - a for a, b in pairwise(times))
    detail = f"{restart:.1f} s against {start:.1f} s"
    show("Going on after a crash", restart / start, detail, most=1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        one_case(name)
        after_a_crash(name)
    exit_if_missed()
