"""How long `--suite=lowp` and each kernel contract take on the emulated npu, with one worker.

Each contract is timed with a correct kernel in plain torch, whose own time counts too.
"""

import sys
import tempfile
from pathlib import Path

from measuring import IMPORT, PYTEST, measure

from conformance.sources.contracts import CONTRACTS

SUITE = str(Path(__file__).resolve().with_name("kernel_suite"))
RUNS = {
    "lowp": (["--suite=lowp"], 120),
    **{name: ([SUITE, f"-kusual_{name}"], 60) for name in CONTRACTS},
}


def main() -> None:
    missed = []
    with tempfile.TemporaryDirectory() as folder:
        imports, _ = measure(folder, *IMPORT)
        for name, (options, bar) in RUNS.items():
            seconds, megabytes = measure(folder, *PYTEST, *options)
            ratio = f"{seconds / imports:.0f} times the {imports:.1f} s that importing torch takes"
            print(
                f"{name}: {seconds:.0f} s (bar: {bar} s), {ratio}. {megabytes:.0f} MB", flush=True
            )
            missed += [name] * (seconds > bar)
    sys.exit(f"Too slow: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
