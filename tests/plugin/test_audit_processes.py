"""An audit follows a script into its threads and its processes, and changes none of its habits."""

import json
import signal
import sys
import time

import psutil
import pytest

NPU = "--device=npu", "--emulate=always", "--device-import=model_faults"
START = 'import multiprocessing, os, subprocess, sys, torch\ntorch.ones(2).to("npu") + 1\n'


def blamed(ran):
    return {c["op"]: c for c in ran.cases.values() if c["status"] not in ("pass", "skipped")}


HABITS = """
import atexit, os, pickle, signal, sys, threading, time

os.environ["OMP_NUM_THREADS"] = "3"  # Torch reads it once, as CUDA does CUDA_VISIBLE_DEVICES.
print("torch" in sys.modules, [k for k in os.environ if "CONF" in k], os.environ["PYTHONPATH"])
import torch

class Checkpoint:
    pass

def save(when):
    print(when, len(pickle.dumps(Checkpoint())), torch.ones(2).sum().item())

atexit.register(save, "at exit")
print(sys.argv, sys.path, __file__, __spec__ and __spec__.name, torch.__loader__.__class__)
os.chdir("/")
print(os.path.exists(__file__))
signal.signal(signal.SIGUSR1, lambda *_: print("signalled"))
os.kill(os.getpid(), signal.SIGUSR1)
loader = torch.utils.data.DataLoader(range(8), 4, shuffle=True, num_workers=2,
                                     generator=torch.manual_seed(0))
print([batch.exp().sum().item() for batch in loader], torch.rand(2))
threading.Thread(target=lambda: (threading.main_thread().join(), save("late"))).start()
torch.ones(2, 3) @ torch.ones(2, 3)
"""


@pytest.mark.fresh_processes
@pytest.mark.parametrize("target", [("habits.py", "--", "-x"), ("-m", "habits", "--device=x")])
def test_a_script_prints_and_ends_as_it_does_alone(project, target):
    project.write("habits.py", HABITS)
    project.env["PYTHONUNBUFFERED"] = "1"
    alone = project.python(*target)
    audited = project.conformance("audit", "--device=cpu", *target)
    assert (alone.status, "at exit" in alone.output, "late" in alone.output) == (1, True, True)
    assert audited.output.startswith(alone.output + "\ndevice: cpu"), audited.output
    assert audited.results["run"]["incomplete"].startswith("the script raised RuntimeError")
    assert audited.cases["audit/sum[dtype=float32]"]["checks"] == 4


def test_a_real_device_is_opened_only_when_the_script_uses_it(project):
    project.write(
        "late.py",
        """
        import os, pathlib
        from conformance.devices import cpu
        open_real = cpu.open_real
        def note(index):
            print("opened with", os.environ.get("VISIBLE"))
            return open_real(index)
        cpu.open_real = note
        """,
    )
    project.write("net.py", "import os, torch\nos.environ['VISIBLE'] = '3'\ntorch.ones(2).exp()")
    ran = project.conformance("audit", "--device=cpu", "--device-import=late", "net.py")
    assert (ran.status, ran.output.count("opened with")) == (0, 1), ran.output
    assert "opened with 3" in ran.output


@pytest.mark.fresh_processes
def test_each_way_to_start_python_goes_into_the_one_report(project):
    ways = """
def work(op):
    getattr(torch, op)(torch.rand(8).to("npu"))

if __name__ == "__main__":
    for way, op in ("fork", "sin"), ("spawn", "cos"):
        child = multiprocessing.get_context(way).Process(target=work, args=(op,))
        child.start()
        child.join()
    os.waitpid(os.fork() or work("tan") or os._exit(0), 0)
    code = "import torch; torch.nn.functional.gelu(torch.rand(8).to('npu'))"
    subprocess.run([sys.executable, "-c", code], env={"RANK": "1", "PYTHONPATH": sys.argv[1]})
    os.environ["PYTHONPATH"] = sys.argv[1]
    os.system(f"{sys.executable} -c 'import net; net.work(\\"exp\\")'")
    subprocess.run(["ls", sys.executable])
"""
    script, path = project.write("net.py", START + ways), project.env["PYTHONPATH"]
    ran = project.conformance("audit", *NPU, "--fault=second-rank", script, path)
    assert list(blamed(ran)) == ["gelu"], ran.output
    assert blamed(ran)["gelu"]["failure"]["where"]["process"] == "rank 1"
    assert (ran.folder / blamed(ran)["gelu"]["repro"]).is_file()
    for op in ("sin", "cos", "tan", "exp"):
        assert ran.statuses[f"audit/{op}[dtype=float32]"] == "pass"
    assert ran.cases["audit/add[dtype=float32]"]["checks"] == 3
    processes = ran.results["run"]["processes"]
    assert len(processes) >= 5 and "rank 1" in processes
    assert sum(processes.values()) == sum(case["calls"] for case in ran.cases.values())


@pytest.mark.fresh_processes
def test_a_child_that_cannot_be_followed_makes_the_audit_inconclusive(project):
    child = 'subprocess.run([sys.executable, "-E", "-c", "import time, torch; time.sleep(1)"])'
    ran = project.conformance("audit", *NPU, project.write("net.py", START + child))
    assert (ran.status, ran.statuses["audit/child_process"]) == (1, "unjudged"), ran.output


WORKERS = """
import time

def serve(steps):
    x = torch.rand(8).to("npu")
    for _ in range(steps):
        torch.nn.functional.gelu(x)
    print("serving", os.getpid(), flush=True)
    ready.release()
    time.sleep(600)

fork = multiprocessing.get_context("fork")
ready = fork.Semaphore(0)
idle, busy = (fork.Process(target=serve, args=(n,)) for n in (1, int(sys.argv[1])))
idle.start()
ready.acquire()
busy.start()
"""


def served(output):
    return [int(line.split()[1]) for line in output.splitlines() if line.startswith("serving")]


def is_running(pid):
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


def test_a_worker_that_is_terminated_has_its_last_call_judged(project):
    ending = "ready.acquire()\nfor each in idle, busy:\n    each.terminate()\n    each.join()\n"
    script = project.write("net.py", f"{START}{WORKERS}{ending}print('ended', busy.exitcode)")
    ran = project.conformance("audit", *NPU, "--fault=late", script, "100")
    assert (list(blamed(ran)), ran.results["run"]["incomplete"]) == (["gelu"], ""), ran.output
    assert f"ended {-signal.SIGTERM}" in ran.output


def test_a_crash_of_a_child_is_named_and_the_script_is_not_left_waiting(project):
    script = project.write("net.py", f"{START}{WORKERS}ready.acquire()")
    ran = project.conformance("audit", *NPU, "--fault=crash", "--call-timeout=2", script, "5")
    assert {op: case["status"] for op, case in blamed(ran).items()} == {"gelu": "crash"}
    assert "child process" in blamed(ran)["gelu"]["failure"]["where"]["process"]
    assert ran.cases["audit/gelu[dtype=float32]"]["checks"] >= 2
    assert not any(map(is_running, served(ran.output)))


@pytest.mark.fresh_processes
def test_an_interruption_keeps_what_was_judged_and_leaves_no_child(project):
    sleeper = "print('serving', subprocess.Popen(['sleep', '600']).pid, flush=True)\n"
    script = project.write("net.py", f"{START}{WORKERS}{sleeper}time.sleep(600)")
    command = sys.executable, "-m", "conformance", "audit", *NPU, script, "1"
    process = project.start(*command, start_new_session=True)
    pids = served("".join(process.stdout.readline() for _ in range(3)))
    time.sleep(0.2)
    process.send_signal(signal.SIGTERM)
    output = process.stdout.read()
    assert (process.wait(), len(pids), any(map(is_running, pids))) == (2, 3, False), output
    cases = json.loads((project.root / "conformance-report/results.json").read_text())["cases"]
    assert {case["op"]: case["checks"] for case in cases}["gelu"] == 2


def test_a_block_follows_a_thread_that_began_before_it_and_a_child(project):
    code = """
import multiprocessing, queue, threading, torch
from conformance.audit import Audit
from conformance.devices.npu import emulator

emulator.install()
requests, answers, x = queue.SimpleQueue(), queue.SimpleQueue(), torch.rand(3).to("npu")

def serve():
    with torch.inference_mode():
        answers.put("ready")
        requests.get()
        answers.put(x * x)
    while requests.get():
        answers.put(x - x)

threading.Thread(target=serve, daemon=True).start()
answers.get()
with Audit("npu", emulate="always") as audit:
    for _ in range(2):
        requests.put(True)
        answers.get()
    child = multiprocessing.get_context("fork").Process(target=x.exp)
    child.start()
    child.join()
requests.put(True)
assert answers.get().tolist() == [0, 0, 0] and audit.passed
"""
    ran = project.python("-c", code, imports="harness")
    assert ran.status == 0, ran.output
    assert [ran.cases[f"audit/{op}[dtype=float32]"]["calls"] for op in ("mul", "sub", "exp")] == [
        1
    ] * 3


def test_a_weight_that_another_thread_updates_blames_no_op(project):
    script = """
        import threading, torch
        weight, x, done = torch.rand(256, 256), torch.rand(256, 256), threading.Event()
        def update():
            while not done.is_set():
                weight.add_(1).sub_(1)
        threading.Thread(target=update).start()
        for _ in range(20):
            x @ weight
        done.set()
    """
    ran = project.conformance("audit", "--device=cpu", project.write("net.py", script))
    assert (ran.status, blamed(ran)) == (0, {}), ran.output
    assert ran.cases["audit/mm[dtype=float32]"]["checks"] >= 3


def test_a_signal_handlers_error_reaches_the_script_and_a_daemon_blames_nothing(project):
    script = """
        import itertools, signal, sys, threading, torch

        def give_up(*_):
            raise TimeoutError

        def signal_at(function_call):
            calls = itertools.count()

            def trace(frame, *_):
                if frame.f_globals["__name__"].startswith("conformance"):
                    if next(calls) == function_call:
                        print("sent")
                        signal.raise_signal(signal.SIGALRM)

            return trace

        signal.signal(signal.SIGALRM, give_up)
        x = torch.rand(8, 8)
        for function_call in [*range(120), *range(120, 600, 10)]:
            try:
                sys.settrace(signal_at(function_call))
                x.softmax(0)
                sys.settrace(None)
            except TimeoutError:
                sys.settrace(None)
                print("gave up", signal.getsignal(signal.SIGALRM) is give_up)
        threading.Thread(target=lambda: [x.exp() for _ in iter(int, 1)], daemon=True).start()
    """
    options = "--device=cpu", "--every-call"
    ran = project.conformance("audit", *options, project.write("net.py", script))
    assert ran.status == 0, ran.output
    assert ran.output.count("gave up True") == ran.output.count("sent\n") > 120, ran.output


def test_a_fork_that_leaves_a_block_keeps_its_calls_and_takes_none_of_the_blocks(project):
    code = """
import os, sys, torch
from conformance.audit import Audit
with Audit("cpu") as audit:
    if not (child := os.fork()):
        torch.ones(2).sin()
        sys.exit()
    os.waitpid(child, 0)
    torch.ones(2).cos()
"""
    ran = project.python("-c", code, imports="harness")
    assert [ran.statuses[f"audit/{op}[dtype=float32]"] for op in ("sin", "cos")] == ["pass"] * 2
