import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

CONFORMANCE = str(Path(sys.executable).with_name("conformance"))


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
    """An empty folder in which to run the harness as a user does.

    `run` and `start` take any command. The other methods use a warm Python, as `tests/conftest.py`
    explains, unless the test is marked `fresh_processes`.
    """

    def __init__(self, root, python_with):
        self.root, self.python_with = root, python_with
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
        return self.start(self.python_with("harness"), "-m", "pytest", *args, **options)

    def run(self, *args, folder="conformance-report", typed=""):
        process = self.start(*args)
        output, _ = process.communicate(typed, timeout=600)
        return Ran(process.returncode, output, self.root / folder)

    def python(self, *args, imports="torch", **options):
        return self.run(self.python_with(imports), *args, **options)

    def pytest(self, *args, **options):
        return self.python("-m", "pytest", *args, imports="harness", **options)

    def conformance(self, *args, **options):
        return self.python(CONFORMANCE, *args, imports="harness", **options)

    def repro(self, ran, case_id):
        return self.python(str(ran.folder / ran.cases[case_id]["repro"]))


@pytest.fixture
def project(tmp_path, python_with):
    return Project(tmp_path, python_with)
