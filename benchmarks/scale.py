"""A run of ten times the cases, with one worker and with two."""

import tempfile
from pathlib import Path

from measuring import PYTEST, exit_if_missed, measure, show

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
    show("Ten times the cases", alone / seconds, f"{alone:.0f} s against {seconds:.0f} s", most=11)
    detail = f"{more_memory:.0f} MB against {memory:.0f} MB"
    show("Their memory", more_memory / memory, detail, most=1.5)
    show("Two workers", alone / together, f"{together:.0f} s against {alone:.0f} s", least=1.7)
    exit_if_missed()


if __name__ == "__main__":
    main()
