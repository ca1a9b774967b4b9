import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest


@pytest.fixture
def python(tmp_path, python_with):
    def run(*args, cwd=tmp_path, imports="torch", **env):
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"} | env
        command = [python_with(imports), *map(str, args)]
        return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)

    return run


@pytest.fixture
def harness(python, tmp_path):
    """Runs pytest as a user would, and returns its status, output and results."""

    def run(*args, **env):
        folder = tmp_path / "report"
        options = "-pno:cacheprovider", f"--report-dir={folder}"
        done = python("-m", "pytest", *options, *args, imports="harness", **env)
        path = folder / "results.json"
        results = json.loads(path.read_text()) if path.exists() else {"cases": []}
        return SimpleNamespace(
            status=done.returncode,
            output=done.stdout + done.stderr,
            results=results,
            cases={case["id"]: case for case in results["cases"]},
            folder=folder,
        )

    return run


@pytest.fixture(scope="session")
def install(tmp_path_factory):
    """Installs a project into a folder of its own, for PYTHONPATH."""

    def run(project):
        folder = tmp_path_factory.mktemp("installed")
        source = shutil.copytree(project, folder / "source")  # A build litters its source.
        options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
        command = ["-m", "pip", "install", *options, "--target", folder / "site", source]
        subprocess.run([sys.executable, *command], check=True)
        return str(folder / "site")

    return run
