"""Time `conformance merge` on made-up shards, at two sizes: python benchmarks/merge.py"""

import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from conformance.formats.results import (
    DEFAULT_SUITES,
    Case,
    DeviceInfo,
    Element,
    Failure,
    Results,
    Run,
)
from conformance.reports.scripts import save_script
from conformance.reports.storage import encode

SIZES = (20_000, 200_000)
SHARDS = 8
FAILURE_RATE = 0.025
MOST_SECONDS, MOST_MEGABYTES, MOST_GROWTH = 15, 1000, 15


def make_case(number: int, draw: random.Random, folder: Path) -> Case:
    """Failures fall at random, which is the worst case for a baseline's patterns."""
    test, pair = divmod(number, 400)
    suite = DEFAULT_SUITES[test % len(DEFAULT_SUITES)]
    params = {"source": f"dtype{pair // 20}", "target": f"dtype{pair % 20}"}
    case_id = f"{suite}/test_{test}[source={params['source']},target={params['target']}]"
    case = Case(id=case_id, suite=suite, op=suite, status="pass", checks=14, params=params)
    if draw.random() < FAILURE_RATE:
        case.status, case.message = "fail", "3 of 64 elements are wrong"
        case.kinds, case.variations = ["value"], [f"input=layout{draw.randrange(20)}"]
        elements = [Element([index], "1.5", "2.0", "2.0", True) for index in range(16)]
        case.failure = Failure(kind="value", call="input.to(target)", elements=elements)
        case.repro = save_script(case_id, "import torch\n" * 40, folder)
    return case


def write_shards(size: int, root: Path) -> None:
    draw = random.Random(0)
    for index in range(SHARDS):
        folder = root / f"shard-{index + 1}"
        folder.mkdir()
        cases = [make_case(number, draw, folder) for number in range(index, size, SHARDS)]
        run = Run(suites=list(DEFAULT_SUITES), shard=(index + 1, SHARDS), selected=len(cases))
        results = Results(device=DeviceInfo(name="npu", emulated=False), run=run, cases=cases)
        (folder / "results.json").write_bytes(encode(results))


def merge(root: Path, *options: str) -> tuple[float, float]:
    """Seconds and peak megabytes of the whole command, from its start to its exit."""
    command = [Path(sys.executable).with_name("conformance"), "merge", *root.glob("shard-*")]
    start = time.perf_counter()
    process = subprocess.Popen(
        [*command, "--baseline=baseline.toml", *options], cwd=root, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("the merge did not pass its gate")
    return time.perf_counter() - start, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def main() -> int:
    gated = []
    for size in SIZES:
        with tempfile.TemporaryDirectory() as scratch:
            root = Path(scratch)
            # In a process of its own, or each child would inherit this one's peak memory.
            writer = multiprocessing.Process(target=write_shards, args=(size, root))
            writer.start()
            writer.join()
            figures = {
                "create the baseline": merge(root, "--update-baseline"),
                "update the baseline": merge(root, "--update-baseline"),
                "merge and gate": merge(root),
            }
            kilobytes = (root / "baseline.toml").stat().st_size / 1000
        print(f"{size:,} cases, with a baseline of {kilobytes:.0f} kB")
        for step, (seconds, megabytes) in figures.items():
            print(f"  {step:20} {seconds:5.1f} s {megabytes:5.0f} MB")
        gated.append(figures["merge and gate"])
    (small, _), (seconds, megabytes) = gated
    print(f"{SIZES[1] // SIZES[0]} times the cases took {seconds / small:.1f} times as long")
    return int(seconds > min(MOST_SECONDS, MOST_GROWTH * small) or megabytes > MOST_MEGABYTES)


if __name__ == "__main__":
    sys.exit(main())
