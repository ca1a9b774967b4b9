"""A device that crashes, hangs, flakes or stays poisoned costs one case."""

import os
import signal
import time

import pytest

from conformance.reports import read_results

UNRULY = ("--device=npu", "--device-import=unruly", "--level=smoke")


def suite(project, *ways):
    """A passing case before, between and after the unruly ones."""
    return project.write(
        "test_mock.py",
        f"""
        import pytest, torch, unruly

        @pytest.mark.parametrize("way", {[w for way in ways for w in (f"ok_{way}", way)] + ["ok"]})
        def test_it(device, way):
            minlength = getattr(unruly, way.removeprefix("invalid_").upper(), 5)
            if way.startswith("invalid_"):
                device.check_raises(torch.bincount, torch.tensor([-1]), minlength=minlength)
            else:
                device.check(torch.bincount, torch.tensor([1, 2, 2]), minlength=minlength)
        """,
    )


def case_of(way):
    return f"test_mock/it[way={way}]"


def not_passing(ran):
    return {name: status for name, status in ran.statuses.items() if status != "pass"}


def test_each_death_costs_one_case(project):
    ways = {"segfault": "SIGSEGV", "abort": "SIGABRT", "kill": "SIGKILL", "exit": ""}
    ran = project.pytest(*UNRULY, suite(project, *ways))
    assert ran.status == 1
    assert len(ran.cases) == 9
    assert not_passing(ran) == {case_of(way): "crash" for way in ways}
    for way, name in ways.items():
        assert ran.cases[case_of(way)]["failure"].get("signal", "") == name
    failure = ran.cases[case_of("segfault")]["failure"]
    assert failure["call"] == "torch.bincount(input, minlength=101)"
    assert "unruly.py" in failure["stack"]
    assert "driver: last words" in failure["stderr"]
    assert project.repro(ran, case_of("segfault")).status == 1
    assert project.repro(ran, case_of("exit")).status == 1
    project.write("fixed", "")
    assert project.repro(ran, case_of("segfault")).status == 0


def test_a_hang_is_a_timeout_among_workers_in_folders_of_their_own(project):
    name = suite(project, "hang", "abort", "wrong")
    for folder in "ab":
        (project.root / folder).mkdir()
        (project.root / folder / name).write_text((project.root / name).read_text())
    (project.root / name).unlink()
    hosts = ("--dist=load", "--tx=popen//chdir=a", "--tx=popen//chdir=b", "-p", "no:cacheprovider")
    ran = project.pytest(*UNRULY, *hosts, "--case-timeout=4", name)
    assert not_passing(ran) == {
        case_of("hang"): "timeout",
        case_of("abort"): "crash",
        case_of("wrong"): "fail",
    }, ran.output
    assert "unruly.py" in ran.cases[case_of("hang")]["failure"]["stack"]
    assert all((ran.folder / ran.cases[name]["repro"]).is_file() for name in not_passing(ran))
    assert not list(project.root.glob("[ab]/conformance-report"))


def test_a_changed_verdict_is_flaky(project):
    ran = project.pytest(*UNRULY, suite(project, "once", "flake"))
    assert ran.status == 1
    assert not_passing(ran) == {case_of("once"): "flaky", case_of("flake"): "flaky"}
    assert project.repro(ran, case_of("flake")).status == 1


def test_a_poisoned_device_gets_a_fresh_worker(project):
    ran = project.pytest(*UNRULY, suite(project, "poison", "invalid_poison"))
    assert not_passing(ran) == {case_of("poison"): "fail"}
    assert len(ran.cases) == 5
    assert "unusable" in str(ran.cases[case_of("invalid_poison")]["unchecked"])


def test_one_process_stops_at_a_poisoned_device(project):
    ran = project.pytest(*UNRULY, "-n0", suite(project, "poison"))
    assert ran.status == 1
    assert ran.statuses == {case_of("ok_poison"): "pass", case_of("poison"): "fail"}
    assert "poisoned" in ran.results["run"]["incomplete"]


def test_a_device_that_never_comes_back_ends_the_run(project):
    ran = project.pytest(*UNRULY, suite(project, "brick"))
    assert ran.status == 1
    assert ran.statuses == {case_of("ok_brick"): "pass", case_of("brick"): "fail"}
    assert "Reset the device" in ran.results["run"]["incomplete"]


def test_a_death_during_import_ends_the_run(project):
    project.write("doomed.py", "import os; os.write(2, b'no firmware'); os.abort()")
    ran = project.pytest("--device=cpu", "--device-import=doomed")
    assert ran.status == 4
    assert "SIGABRT. no firmware" in ran.output
    assert "Traceback" not in ran.output


def test_a_probe_that_kills_costs_only_its_feature(project):
    project.write(
        "fragile.py",
        """
        import os, torch, torch._lazy.ts_backend
        torch._lazy.ts_backend.init()
        torch.Generator = lambda device: os.abort()
        """,
    )
    ran = project.pytest("--device=lazy", "--device-import=fragile", "-k", "module_cast")
    assert ran.status == 0, ran.output
    assert "Taken as absent: `generators`" in ran.output


def test_a_known_crash_is_green_and_do_not_run_is_obeyed(project):
    options = (*UNRULY, "--baseline=known.toml", suite(project, "abort", "hang"))
    project.write(
        "known.toml",
        f"""
        device = "npu"
        emulated = true
        [[known]]
        cases = ["{case_of("abort")}"]
        outcome = "crash"
        [[known]]
        cases = ["{case_of("hang")}"]
        run = false
        reason = "takes the machine down"
        """,
    )
    ran = project.pytest(*options, "-x")
    assert ran.status == 0
    assert not_passing(ran) == {case_of("abort"): "crash", case_of("hang"): "skipped"}


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:  # noqa: PTH123
            return stat.read().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


@pytest.mark.skipif(not os.path.exists("/proc/self"), reason="looks for the worker in /proc")  # noqa: PTH110
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.fresh_processes
def test_a_stopped_run_is_incomplete_and_leaves_no_worker(project, how):
    folder = project.root / "conformance-report"
    folder.mkdir()
    (folder / "summary.md").write_text("an earlier run")
    process = project.start_pytest(*UNRULY, suite(project, "hang"))
    hanging, journal = project.root / "hanging", folder / "cases.jsonl"
    wait_until(lambda: hanging.exists() and hanging.read_text() and journal.exists())
    process.send_signal(how)
    process.communicate(timeout=120)
    wait_until(lambda: is_gone(int(hanging.read_text())))
    assert process.returncode == (-how if how == signal.SIGKILL else 2)
    results = read_results(folder)
    assert results.run.incomplete
    assert [case.id for case in results.cases] == [case_of("ok_hang")]
    assert not any("an earlier run" in path.read_text() for path in folder.iterdir())


def test_a_second_sigterm_does_not_cut_the_ending_short(project):
    project.write(
        "twice.py",
        """
        import os, signal

        def pytest_runtest_logfinish():
            if "PYTEST_XDIST_WORKER" not in os.environ:
                signal.raise_signal(signal.SIGTERM)

        def pytest_keyboard_interrupt():
            signal.raise_signal(signal.SIGTERM)
        """,
    )
    ran = project.pytest(*UNRULY, "-p", "twice", suite(project, "a", "b"))
    assert ran.status == 2, ran.output
    assert "Traceback" not in ran.output


def test_a_crash_in_the_reference_is_not_blamed_on_the_device(project):
    project.write(
        "test_mine.py",
        """
        import os, torch

        def test_it(device):
            device.check(torch.neg, torch.ones(2), reference=lambda x: os.abort())
        """,
    )
    ran = project.pytest("--device=npu", "--emulate=always", "test_mine.py")
    (case,) = ran.cases.values()
    assert (ran.status, case["status"], case["repro"]) == (1, "error", None)
    assert case["message"].startswith("in the reference on the CPU, and not on the device")
