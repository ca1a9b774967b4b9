"""An audit does not pass if work may have gone on where it cannot see."""

import sys

import pytest

NPU = "--device=npu", "--emulate=always"
START = 'import multiprocessing, os, subprocess, sys, torch\ntorch.ones(2).to("npu") + 1\n'


@pytest.mark.fresh_processes
def test_each_way_to_start_python_makes_the_audit_inconclusive(project):
    project.write("launcher", f"#!{sys.executable}\n")
    (project.root / "launcher").chmod(0o755)
    ways = """
if __name__ == "__main__":
    child = multiprocessing.get_context("fork").Process(target=int)
    child.start()
    child.join()
    os.waitpid(os.fork() or os._exit(0), 0)
    subprocess.run([sys.executable, "-c", ""])
    subprocess.run(f"cd . && {sys.executable} -c ''", shell=True)
    subprocess.run("./launcher")
    os.system(f"{sys.executable} -c ''")
"""
    ran = project.conformance("audit", *NPU, project.write("net.py", START + ways))
    case = ran.cases["audit/child_process"]
    assert (case["status"], case["calls"]) == ("unjudged", 6), ran.output


@pytest.mark.fresh_processes
def test_helpers_and_other_programs_do_not(project):
    helpers = """
from multiprocessing import resource_tracker
resource_tracker.ensure_running()
list(torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork"))
multiprocessing.get_context("fork").Manager().shutdown()
subprocess.run(["ls", sys.executable])
os.system("true")
"""
    ran = project.conformance("audit", *NPU, project.write("net.py", START + helpers))
    assert (ran.status, "audit/child_process" in ran.cases) == (0, False), ran.output


@pytest.mark.parametrize(("pool", "status"), [("earlier", "unjudged"), ("later", None)])
def test_a_block_notices_work_in_a_thread_that_began_before_it(project, pool, status):
    code = f"""
from concurrent.futures import ThreadPoolExecutor
import torch
from conformance.audit import Audit

earlier, later = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
earlier.submit(int).result()
with Audit("npu", emulate="always"):
    {pool}.submit(lambda: torch.ones(2).to("npu") + 1).result()
"""
    ran = project.python("-c", code, imports="harness")
    assert ran.statuses.get("audit/earlier_thread") == status, ran.output


def test_a_loader_that_uses_the_device_is_noticed_and_an_exit_handler_is_judged(project):
    work = """
import atexit
atexit.register(lambda: torch.ones(2).to("npu").sigmoid())
collate = lambda batch: torch.tensor(batch).to("npu").cpu()
list(torch.utils.data.DataLoader(range(4), num_workers=1, collate_fn=collate))
"""
    ran = project.conformance("audit", *NPU, project.write("net.py", START + work))
    assert (ran.status, ran.statuses["audit/data_loader"]) == (1, "unjudged"), ran.output
    assert ran.statuses["audit/sigmoid[dtype=float32]"] == "pass"
