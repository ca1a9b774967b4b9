import shutil
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FOLDERS = ("conformance", "devices", "reports", "suites")


def copy_checkout(target):
    for name in FOLDERS:
        shutil.copytree(ROOT / name, target / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "conftest.py"):
        shutil.copy(ROOT / name, target)


@pytest.mark.fresh_processes
def test_the_wheel_is_whole_and_runs_from_an_empty_folder(project, tmp_path_factory):
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    copy_checkout(source)
    due = {
        ("" if name == "conformance" else "conformance/") + path.relative_to(source).as_posix()
        for name in FOLDERS
        for path in (source / name).rglob("*")
        if path.is_file()
    }
    built = project.run(sys.executable, "-m", "build", "--wheel", "--no-isolation", str(source))
    assert built.status == 0, built.output
    with zipfile.ZipFile(next((source / "dist").glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == due
        wheel.extractall(site)

    project.env["PYTHONPATH"] = str(site)
    fault = "--fault=cuda-deepcopy-lands-on-device-0"
    ran = project.pytest("--device=npu", fault, "--level=smoke", "-k", "stays_on_its_card or sides")
    assert ran.status == 1
    assert site.name in ran.output
    assert [name for name, status in ran.statuses.items() if status == "fail"] == [
        case_id := "device/copy_stays_on_its_card[how=deepcopy,card=other]"
    ]
    assert "the device is npu:0, expected npu:1" in project.repro(ran, case_id).output
