"""The repro scripts of tests that cannot stand alone."""

import shutil

TESTS = """
import os
from pathlib import Path
import pytest

def is_fixed():
    return Path("fixed").exists()

@pytest.fixture
def card():
    if not is_fixed():
        raise OSError("no card")

class TestIt:
    def test_wrong(self):
        assert is_fixed(), "a message\\rthat could end a comment"

    def test_fixture(self, card):
        pass

    def test_crash(self):
        is_fixed() or os.abort()

    def test_never_fixed(self):
        assert False
"""


def test_a_script_follows_its_one_test(harness, python, tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "test_theirs.py").write_text(TESTS)
    (project / "conftest.py").write_text("def pytest_runtest_call(): raise SystemError")
    (project / "pyproject.toml").write_text('[tool.conformance]\nbaseline = "known.toml"')
    options = ["--device=cpu", "--noconftest", "--update-baseline", "test_theirs.py"]
    run = harness(*options, cwd=project)
    cases = {name.partition(".")[2]: case for name, case in run.cases.items()}
    assert [case["status"] for case in cases.values()].count("fail") == 3, run.output
    assert cases["crash"]["status"] == "crash"
    scripts = [run.folder / cases[name]["repro"] for name in ("wrong", "fixture", "crash")]

    # From another folder, and though the project's baseline now lists them all.
    failed = [python(script) for script in scripts]
    assert [(ran.returncode, ran.stderr.splitlines()[-1].split(":")[0]) for ran in failed] == [
        (1, "FAILED (fail)"),
        (1, "FAILED (fail)"),
        (1, "FAILED (crash)"),
    ]
    assert "through pytest" in scripts[0].read_text()

    moved = shutil.move(project, tmp_path / "moved")
    (moved / "fixed").touch()
    assert [python(script, "-n0", cwd=moved).returncode for script in scripts] == [0, 0, 0]

    lost = python(scripts[0], "-n0")
    assert (lost.returncode, "NOT RUN" in lost.stderr) == (2, True)
