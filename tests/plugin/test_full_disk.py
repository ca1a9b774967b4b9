"""A full disk loses no finding, and spoils no file."""

import json

import pytest

NPU = "--device=npu", "--emulate=always", "--fault=addmm-off-at-one-size"
# Each process of a run loads this. Below a folder that `full` names, a write gets half way.
FULL_DISK = """
    import errno, io, os, pathlib

    FLAG = pathlib.Path(os.environ["MOCK_STATE"], "full")
    open_file = io.open

    class Full(io.FileIO):
        def write(self, data):
            super().write(bytes(data)[: len(data) // 2])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def open_on_a_full_disk(file, mode="r", *args, **options):
        if mode in ("wb", "ab", "a+b") and FLAG.exists() and FLAG.read_text() in str(file):
            return Full(file, mode)
        return open_file(file, mode, *args, **options)

    io.open = open_on_a_full_disk
"""
FILLS_THE_DISK = """
import os, pathlib, time, torch
x = torch.rand(2, 3072).to("npu")
x + 1
while "audit/add[" not in pathlib.Path("conformance-report/results.json").read_text():
    time.sleep(0.05)
pathlib.Path("full").write_text("conformance-report")
torch.addmm(torch.rand(3).to("npu"), x, torch.rand(3072, 3).to("npu"))
"""


@pytest.fixture(autouse=True)
def _mock_disk(project):
    project.write("sitecustomize.py", FULL_DISK)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_a_clear_error(ran):
    assert (ran.status, "Traceback" in ran.output) == (4, False), ran.output
    assert "No space left on device. Free some space" in ran.output.splitlines()[-1]


def test_an_audit_prints_the_failure_that_it_could_not_save(project):
    ran = project.conformance("audit", *NPU, project.write("net.py", FILLS_THE_DISK))
    assert_a_clear_error(ran)
    assert "First wrong op:\n  addmm" in ran.output
    assert ran.statuses["audit/add[dtype=float32]"] == "pass"
    assert ran.results["run"]["incomplete"]
    assert {path.name for path in files_in(ran.folder)} <= {"results.json", ".lock"}


def test_nothing_is_lost_if_there_is_room_again_by_the_end(project):
    script = project.write("net.py", f"{FILLS_THE_DISK}os.remove('full')")
    ran = project.conformance("audit", *NPU, script)
    case = ran.cases["audit/addmm[dtype=float32]"]
    assert (ran.status, case["status"], ran.results["run"]["incomplete"]) == (1, "fail", "")
    assert (ran.folder / case["repro"]).is_file()


def test_a_block_prints_its_failure_and_then_raises(project):
    code = f"""
from conformance.audit import Audit
try:
    with Audit("npu", emulate="always", fault="addmm-off-at-one-size") as audit:
        exec({FILLS_THE_DISK!r})
except Exception as error:
    print(type(error).__name__, audit.passed, audit.results.cases[-1].status)
"""
    ran = project.python("-c", code, imports="harness")
    assert "First wrong op:\n  addmm" in ran.output
    assert ran.output.endswith("SetupError False fail\n")


@pytest.mark.parametrize("full", ["black-box", "conformance-report"])
def test_no_room_at_the_start_is_a_clear_error(project, full):
    folder = project.root / "conformance-report"
    folder.mkdir()
    (folder / "summary.md").write_text("the last run")
    project.write("full", full)
    assert_a_clear_error(project.conformance("audit", *NPU, project.write("net.py", "")))
    assert (folder / "summary.md").read_text() == "the last run"


def test_a_run_prints_its_failures_and_keeps_a_journal_that_can_be_read(project):
    suite = """
        import pathlib, torch

        def test_first(device):
            device.check(torch.neg, torch.rand(3))

        def test_second(device):
            pathlib.Path("full").write_text("conformance-report")
            device.check(torch.addmm, torch.rand(3), torch.rand(2, 3072), torch.rand(3072, 3))
    """
    ran = project.pytest(*NPU, "-q", "-n0", project.write("test_own.py", suite))
    summary = ran.output.partition("= conformance =")[2]
    assert (ran.status, "test_own/second" in summary) == (4, True), ran.output
    assert "ERROR: cannot write" in summary
    first = (ran.folder / "cases.jsonl").read_text().splitlines()[0]
    assert json.loads(first)["id"] == "test_own/first"
