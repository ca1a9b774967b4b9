"""A run of ten times the cases, with one worker and with two."""

import tempfile
from pathlib import Path

from measuring import PYTEST, measure, show

TENFOLD = """
import pytest

@pytest.fixture(autouse=True, params=range(10))
def copy():
    pass
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tenfold.py").write_text(TENFOLD)
        usual = *PYTEST, "--level=smoke"
        seconds, memory = measure(folder, *usual)
        alone, more_memory = measure(folder, *usual, "-p", "tenfold")
        together, _ = measure(folder, *usual, "-p", "tenfold", "-n", "2")
    show(
        "Ten times the cases",
        alone / seconds,
        "at most 11x",
        f"{alone:.0f} s against {seconds:.0f} s",
    )
    show(
        "Their memory",
        more_memory / memory,
        "at most 1.5x",
        f"{more_memory:.0f} MB against {memory:.0f} MB",
    )
    show(
        "Two workers", alone / together, "at least 1.7x", f"{together:.0f} s against {alone:.0f} s"
    )


if __name__ == "__main__":
    main()
