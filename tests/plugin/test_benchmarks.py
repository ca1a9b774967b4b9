from pathlib import Path

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def test_every_benchmark_can_be_imported(project):
    """CI does not run them, so nothing else would notice when a module that they use moves."""
    names = [path.stem for path in BENCHMARKS.glob("*.py")]
    project.env["PYTHONPATH"] = str(BENCHMARKS)
    imported = project.python("-c", f"import {', '.join(names)}")
    assert imported.status == 0, imported.output
