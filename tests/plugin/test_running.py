"""The main job, and the options that choose its cases."""

import re
import sys
from pathlib import Path

import pytest

SMALL = ("--suite=bincount", "--level=smoke", "-k", "largest or any_input or rejects_a_neg")
STRIDE_BUG = ("--device=npu", "--fault=cpu-bincount-strided-input")
LARGEST = "bincount/counts_the_largest_value[dtype=uint8]"


def without_timing(ran):
    return [{**case, "seconds": 0} for case in ran.results["cases"]]


@pytest.mark.parametrize("device", ["npu", "cuda", "ipu"])
def test_each_emulator_passes_and_says_what_it_is(project, device):
    ran = project.pytest(f"--device={device}", "--emulate=always", "--level=smoke")
    assert ran.status == 0, ran.output
    assert "EMULATED" in ran.output
    assert ran.results["device"]["emulated"] is True
    assert not ran.results["gate"]["warnings"]
    assert {case["suite"] for case in ran.cases.values()} == {
        *("bincount", "bucketize", "cast", "device", "histc")
    }
    assert {"junit.xml", "summary.md", "report.html"} <= {p.name for p in ran.folder.iterdir()}


def test_the_cpu_fails_for_its_histc_bugs_alone(project):
    ran = project.pytest("--device=cpu", "--level=smoke")
    assert ran.status == 1
    failed = [case for case in ran.cases.values() if case["status"] == "fail"]
    assert {"histc/large_counts[dtype=float16]", "histc/range_near_overflow[dtype=float32]"} <= {
        case["id"] for case in failed
    }
    for case in failed:
        assert case["op"] == "histc"
        assert "float16" in case["params"]["dtype"] or "near_overflow" in case["id"]
    assert {finding["case"] for finding in ran.results["gate"]["findings"]} == {
        case["id"] for case in failed
    }


def test_a_failure_explains_itself_and_its_repro_and_rerun_work(project):
    ran = project.pytest(*STRIDE_BUG, *SMALL)
    assert ran.status == 1
    case = ran.cases[LARGEST]
    assert case["failure"]["diagnosis"] == "passes when contiguous; fails when `input` is strided"
    assert re.fullmatch(r"uint8\[2\] = .*", case["failure"]["arguments"]["input"])
    assert case["failure"]["diagnosis"] in ran.output
    assert case["aten_ops"] == {"bincount": "native"}
    assert project.repro(ran, LARGEST).status == 1
    project.env["CONFORMANCE_FAULTS"] = ""
    assert project.repro(ran, LARGEST).status == 0

    before = ran.results
    again = project.pytest(*before["run"]["rerun"], f"--case={LARGEST}")
    assert (again.status, ran.results) == (1, before)
    assert "1 failed" in again.output


def test_shards_workers_and_order_change_nothing(project):
    # A fresh process has a hash seed of its own, which must change nothing either.
    whole = project.run(sys.executable, "-m", "pytest", *STRIDE_BUG, *SMALL, "-n0")
    for shard, workers in (("1", "2"), ("2", "1")):
        project.pytest(
            *STRIDE_BUG, *SMALL, f"--shard={shard}/2", "-n", workers, "--report-dir", shard
        )
    merged = project.conformance("merge", "1", "2", "--report-dir=merged", folder="merged")
    assert merged.status == whole.status == 1
    assert without_timing(merged) == without_timing(whole)
    other = project.pytest(*STRIDE_BUG, *SMALL, "--seed=1", "--report-dir=other", folder="other")
    assert without_timing(other) != without_timing(whole)


def test_a_baseline_gates_on_what_got_worse(project):
    gated = (*SMALL, "--baseline=known.toml")
    assert project.pytest(*STRIDE_BUG, *gated, "--update-baseline").status == 0
    assert "counterexamples" in (project.root / "known.toml").read_text()
    assert project.pytest(*STRIDE_BUG, *gated, "-x").status == 0
    reseeded = project.pytest(*STRIDE_BUG, *gated, "--seed=5", "-k", "largest or any_input")
    known = {name for entry in reseeded.results["gate"]["known"] for name in entry["cases"]}
    assert any("any_input" in name for name in known)
    worse = project.pytest(*STRIDE_BUG, "--fault=cuda-bincount-uint8-bounds-overflow", *gated)
    fixed = project.pytest("--device=npu", *gated, "--report-dir=fixed", folder="fixed")
    assert (worse.status, fixed.status) == (1, 1)
    assert "new variation" in {finding["category"] for finding in worse.results["gate"]["findings"]}
    assert {f["category"] for f in fixed.results["gate"]["findings"]} == {"unexpected pass"}
    real = project.pytest("--device=cpu", *gated)
    assert real.status == 4
    assert "emulated npu" in real.output


def test_x_and_lf(project):
    stopped = project.pytest(*STRIDE_BUG, *SMALL, "-x")
    assert stopped.status == 1
    assert stopped.results["run"]["incomplete"]
    assert stopped.statuses == {LARGEST: "fail"}
    assert project.pytest(*STRIDE_BUG, *SMALL, "--lf").statuses == {LARGEST: "fail"}


def test_pdb_stops_with_the_inputs_at_hand(project):
    ran = project.pytest(*STRIDE_BUG, f"--case={LARGEST}", "--pdb", typed="p x.dtype\nc\n")
    assert "(Pdb) torch.uint8" in ran.output
    assert ran.status == 1


def test_auto_spreads_workers_over_the_cards(project):
    name = project.write(
        "test_cards.py",
        """
        import pathlib, pytest

        @pytest.mark.parametrize("n", range(8))
        def test_card(device, n):
            assert device.module.current_device() == device.index
            pathlib.Path(f"card-{device.index}").touch()
        """,
    )
    project.env["PYTEST_XDIST_AUTO_NUM_WORKERS"] = "2"
    assert project.pytest("--device=npu", "-n", "auto", name).status == 0
    assert sorted(path.name for path in project.root.glob("card-*")) == ["card-0", "card-1"]


def test_levels_nest_and_ids_are_made_of_names(project):
    project.write(
        "lister.py",
        """
        def pytest_collection_finish(session):
            from conformance.plugin.selection import CASE
            for item in session.items:
                print("ID", item.stash[CASE].id)
        """,
    )
    levels = []
    for level in ("smoke", "standard", "exhaustive"):
        ran = project.pytest(
            "--device=cpu", f"--level={level}", "--collect-only", "-qq", "-plister"
        )
        levels.append(set(re.findall("^ID (.*)", ran.output, re.MULTILINE)))
    assert set() < levels[0] < levels[1] < levels[2]
    named = r"[a-z]+/\w+(\[\w+=[\w.()-]+(,\w+=[\w.()-]+)*\])?"
    assert [name for name in levels[2] if not re.fullmatch(named, name)] == []
    assert not (project.root / "conformance-report").exists()


@pytest.mark.fresh_processes
def test_settings_come_from_pyproject_and_a_conftest_cannot_interfere(project):
    project.write(
        "conftest.py",
        """
        import pytest

        def pytest_addoption(parser):
            parser.addoption("--seed")

        @pytest.fixture
        def device():
            return "theirs"
        """,
    )
    project.write("declared.toml", '[[unsupported]]\nops = ["searchsorted"]\nreason = "untrue"')
    project.write(
        "pyproject.toml",
        """
        [tool.pytest.ini_options]
        python_files = ["check_*.py"]
        filterwarnings = ["error"]

        [tool.conformance]
        device = "cpu"
        op = ["aten::searchsorted.Tensor"]
        level = "smoke"
        seed = 3
        report-dir = "out"
        declarations = "declared.toml"
        """,
    )
    ran = project.pytest("--seed=4", "-k", "sides", folder="out")
    assert ran.status == 0, ran.output
    assert {case["op"] for case in ran.cases.values()} == {"searchsorted"}
    assert (ran.results["run"]["level"], ran.results["run"]["seed"]) == ("smoke", 4)
    assert "searchsorted" in ran.results["gate"]["warnings"][0]


def test_plain_tests_are_judged_and_never_pass_unseen(project):
    name = project.write(
        "test_plain.py",
        """
        import unittest, pytest, torch

        @pytest.fixture
        def broken():
            raise OSError("no such rig")

        @pytest.fixture
        def messy():
            yield
            raise OSError("in teardown")

        def test_holds(): assert 1 + 1 == 2
        def test_breaks(device): assert torch.ones(1, device=device.card).item() == 2
        def test_setup(broken): pass
        def test_teardown(messy): pass
        def test_skips(): pytest.skip("no rig")
        @pytest.mark.xfail(reason="theirs")
        def test_xfails(): assert False

        class TestUnit(unittest.TestCase):
            def test_breaks(self): self.assertEqual(1, 2)
            def test_skips(self): self.skipTest("no rig")
            def test_subtest(self):
                with self.subTest(n=1): self.assertEqual(1, 2)
        """,
    )
    ran = project.pytest("--device=cpu", name)
    assert {key.partition("/")[2]: status for key, status in ran.statuses.items()} == {
        "holds": "pass",
        **dict.fromkeys(["breaks", "setup", "teardown"], "fail"),
        **dict.fromkeys(["TestUnit.breaks", "TestUnit.subtest"], "fail"),
        **dict.fromkeys(["skips", "xfails", "TestUnit.skips"], "skipped"),
    }
    assert ran.cases["test_plain/holds"]["checks"] == 0
    assert project.repro(ran, "test_plain/breaks").status == 1
    assert project.pytest("--device=cpu", name, "-k", "skips").status == 1
    assert project.pytest("--device=cpu", name, "-k", "nothing_is_named_so").status == 5


@pytest.mark.fresh_processes
def test_the_controller_imports_no_torch(project):
    project.write(
        "spy.py",
        """
        import sys
        def pytest_unconfigure(config):
            if not hasattr(config, "workerinput"):
                print("torch" in sys.modules and "has torch" or "has no torch")
        """,
    )
    project.write(
        "test_warns.py",
        """
        import torch, warnings
        def test_it(): warnings.warn(torch.jit.TracerWarning("careful"))
        """,
    )
    ran = project.pytest("--device=cpu", "-pspy", "test_warns.py")
    assert "has no torch" in ran.output
    assert "careful" in ran.output


@pytest.mark.parametrize("theirs", [(), ("--device=phone",)])
@pytest.mark.fresh_processes
def test_another_project_is_left_alone(project, theirs):
    project.write("conftest.py", "def pytest_addoption(parser): parser.addoption('--device')")
    project.write(
        "test_theirs.py",
        """
        import sys
        def test_it(request):
            assert not {"torch", "conformance.plugin"} & set(sys.modules)
            assert not hasattr(request.config, "workerinput")
        """,
    )
    ran = project.pytest(*theirs)
    assert ran.status == 0, ran.output
    assert not ran.folder.exists()


def test_devices_says_what_is_here(project):
    """It starts the installed command itself, which `project.conformance` hands to a Python."""
    ran = project.run(str(Path(sys.executable).with_name("conformance")), "devices")
    assert re.search(r"^ipu +emulated +PopTorch", ran.output, re.MULTILINE)
    assert re.search(r"^cpu +real", ran.output, re.MULTILINE)


@pytest.mark.fresh_processes
def test_selfcheck_catches_a_fault_of_each_suite(project):
    faults = ["histc-nan-counted-in-first-bin", "searchsorted-noncontig-out"]
    faults += ["flagos-copy-ignores-conj-bit", "cuda-deepcopy-lands-on-device-0"]
    faults += ["bincount-empty-input-rejected", "legal-bincount-sums-backwards"]
    ran = project.conformance("selfcheck", "--level=smoke", "--jobs=1", *faults)
    assert ran.status == 0, ran.output
    assert "5 of 5 faults caught, 1 of 1 legal variants passed, 5 of 5 repros" in ran.output


def test_the_script_of_a_call_that_is_too_large_accepts_running_out_of_memory(project):
    fault = "--fault=cpu-bincount-int64-max-crashes"
    ran = project.pytest("--device=npu", "--emulate=always", fault, "-k", "more_bins_than")
    case_id = f"bincount/rejects_more_bins_than_can_exist[value={2**63 - 1}]"
    assert project.repro(ran, case_id).status == 1
    project.env["CONFORMANCE_FAULTS"] = ""
    assert project.repro(ran, case_id).status == 0
