"""Times the default suites with one worker, and their memory, against starting pytest."""

import sys
import tempfile
from pathlib import Path

from measuring import IMPORT, measure

from conformance.reports import read_results


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        base_seconds, base_memory = measure(folder, *IMPORT)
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
