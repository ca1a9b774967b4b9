import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

PYTEST = [sys.executable, "-m", "pytest"]


@dataclass
class Ran:
    status: int
    output: str
    folder: Path

    @property
    def results(self):
        return json.loads((self.folder / "results.json").read_text())

    @property
    def cases(self):
        return {case["id"]: case for case in self.results["cases"]}

    @property
    def statuses(self):
        return {name: case["status"] for name, case in self.cases.items()}


class Project:
    """An empty folder in which to run the harness as a user does."""

    def __init__(self, root):
        self.root = root
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
        path = os.pathsep.join([str(root), str(Path(__file__).parent / "mocks")])
        self.env = inherited | {"PYTHONPATH": path, "MOCK_STATE": str(root), "COLUMNS": "200"}

    def write(self, name, text):
        (self.root / name).write_text(textwrap.dedent(text))
        return name

    def start(self, *args, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdin": subprocess.PIPE}
        return subprocess.Popen(args, cwd=self.root, env=self.env, text=True, **pipes, **options)

    def start_pytest(self, *args, **options):
        return self.start(*PYTEST, *args, **options)

    def run(self, *args, folder="conformance-report", typed=""):
        process = self.start(*args)
        output, _ = process.communicate(typed, timeout=600)
        return Ran(process.returncode, output, self.root / folder)

    def pytest(self, *args, **options):
        return self.run(*PYTEST, *args, **options)

    def conformance(self, *args, **options):
        return self.run(str(Path(sys.executable).with_name("conformance")), *args, **options)

    def repro(self, ran, case_id):
        return self.run(sys.executable, str(ran.folder / ran.cases[case_id]["repro"]))


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
