"""A device that is wrong in one way gets no green gate, as its exit status shows."""

import time

import pytest

from conformance.reports.claim import FolderClaim

BASELINE = "--baseline=known.toml"
COUNTS = "--suite=bincount", "--level=smoke", "-k", "largest_value"
BUCKETS = "--suite=bucketize", "--level=smoke", "--op=bucketize", "-k", "float32"


@pytest.fixture
def run(project):
    def run_bent(ways, *options, device="npu", workers=0, folder="conformance-report"):
        project.env["BENT"] = ways
        chosen = f"--device={device}", "--emulate=always", "--device-import=bent", f"-n{workers}"
        return project.pytest(*chosen, f"--report-dir={folder}", *options, folder=folder)

    return run_bent


@pytest.fixture
def after(run, project):
    """Records one device, and gates another on it. `diff` must say the same as the gate."""

    def run_both(before, now, *options, later=(), **how):
        recorded = run(before, *options, BASELINE, "--update-baseline", folder="old", **how)
        assert recorded.status == 0, recorded.output
        ran = run(now, *options, *later, BASELINE, **how)
        assert project.conformance("diff", "old", "conformance-report").status == ran.status
        return ran

    return run_both


def categories(ran):
    return {finding["category"] for finding in ran.results["gate"]["findings"]}


@pytest.mark.parametrize(
    ("way", "options"),
    [
        ("large uploads are zeros", ("--suite=matmul", "--op=mm", "-k", "whole_tiles_and")),
        (
            "long int64 downloads lose their end",
            ("--suite=sorting", "--op=argsort", "-k", "lengths"),
        ),
    ],
)
def test_a_broken_copy_is_one_finding_and_not_the_ops(after, project, way, options):
    ran = after("", way, *options)
    assert ran.status == 1
    (finding,) = ran.results["gate"]["findings"]
    assert finding["category"] == "broken copy"
    assert finding["others"]
    assert "It fails in the plainest form" in finding["reason"]
    failed = [case for case in ran.cases.values() if case["status"] == "fail"]
    assert {(*case["kinds"], *case["variations"]) for case in failed} == {
        ("broken copy", "copy=transfer")
    }
    assert project.repro(ran, finding["case"]).status == 1
    project.env["BENT"] = ""
    assert project.repro(ran, finding["case"]).status == 0


def test_the_core_suites_upload_large_matrices(run):
    assert (
        run("large uploads are zeros", "--suite=cast", "--level=smoke", "-k", "large").status == 1
    )


@pytest.mark.parametrize(
    ("way", "op", "text"),
    [
        ("mul refuses mixed floats", "mul", "no mixed floats"),
        ("maximum asserts on mixed floats", "maximum", "INTERNAL ASSERT"),
    ],
)
def test_passing_checks_hide_no_refusal(after, way, op, text):
    ran = after("", way, "--suite=elementwise", f"--op={op}", "-k", "promot")
    assert (ran.status, categories(ran)) == (1, {"undeclared unsupported"})
    refusing = [case for case in ran.cases.values() if case["refused"]]
    assert any(case["checks"] and text in case["message"] for case in refusing)


@pytest.mark.parametrize(
    ("way", "options"),
    [
        ("histc loses integers", ("--suite=histc", "-k", "given_range")),
        ("casts lose uint16", ("--suite=cast", "-k", "values and (uint16 or int16) and bool")),
    ],
)
def test_what_worked_must_still_work(after, way, options):
    ran = after("", way, *options, device="cuda")
    assert (ran.status, categories(ran)) == (1, {"stopped working"})


@pytest.mark.parametrize(
    ("before", "now", "options"),
    [
        (
            "sigmoid is a little off",
            "sigmoid is 42",
            ("--suite=elementwise", "--op=sigmoid", "--level=smoke"),
        ),
        ("one bin is wrong", "all bins are wrong", COUNTS),
    ],
)
def test_a_known_failure_may_not_get_worse(after, run, before, now, options):
    ran = after(before, now, *options)
    assert (ran.status, categories(ran)) == (1, {"worse failure"})
    assert " failed" in ran.output
    assert run(before, *options, BASELINE, "--seed=3").status == 0


def test_a_new_kind_of_failure_counts_at_any_seed(after):
    ran = after("one bin is wrong", "bincount is int32", *COUNTS, later=["--seed=1"])
    assert (ran.status, categories(ran)) == (1, {"changed kind"})


@pytest.mark.parametrize(
    ("function", "status"),
    [
        ('lambda x: {"logits": -x}', "fail"),
        ("lambda x: Output(hidden=[None, -x])", "fail"),
        ("lambda x: (-x, None)[1]", "error"),
        ("lambda x: SimpleNamespace(logits=-x)", "error"),
    ],
)
def test_any_result_is_compared_or_is_an_error(run, project, function, status):
    name = project.write(
        "test_it.py",
        f"""
        import dataclasses, torch
        from types import SimpleNamespace

        @dataclasses.dataclass
        class Output:
            hidden: list

        def test_it(device):
            device.check(torch.abs, torch.ones(3))
            device.check({function}, torch.ones(3))
        """,
    )
    ran = run("neg is the identity", name)
    assert (ran.status, ran.statuses) == (1, {"test_it/it": status})
    if status == "error":  # No baseline can make that green.
        assert run("", name, BASELINE, "--update-baseline").status == 1
    else:
        assert project.repro(ran, "test_it/it").status == 1


@pytest.mark.parametrize("op", ["flip", "roll"])
def test_a_missing_op_after_a_good_check(run, project, op):
    name = project.write(
        "test_it.py",
        f"""
        import torch

        def test_it(device):
            device.check(torch.abs, torch.ones(3))
            torch.{op}(torch.ones(3, device=device.card), [0])
        """,
    )
    ran = run(f"no {op}", name)
    assert (ran.status, categories(ran)) == (1, {"undeclared unsupported"})
    project.write("declared.toml", f'[[unsupported]]\nops = ["{op}"]\nreason = "later"')
    declared = run(f"no {op}", name, "--declarations=declared.toml")
    assert (declared.status, declared.statuses) == (0, {"test_it/it": "unsupported"})
    assert "failed" not in declared.output


@pytest.mark.parametrize(
    "mistake", ["--device-import=no_driver", "--no-such-option", "--level=smok"]
)
def test_a_failed_start_supersedes_the_report_before_it(run, project, mistake):
    shards = [f"--shard={index}/2" for index in (1, 2)]
    for index, shard in enumerate(shards, start=1):
        assert run("", "--suite=bincount", "--level=smoke", shard, folder=f"s{index}").status == 0
    assert project.conformance("merge", "s1", "s2").status == 0
    stale = run("", *COUNTS, shards[1], mistake, folder="s2")
    assert stale.status == 4
    assert stale.cases
    for name in ("summary.md", "report.html", "junit.xml"):
        text = (stale.folder / name).read_text()
        assert "superseded" in text
        assert "Gate passed" not in text
    merged = project.conformance("merge", "s1", "s2")
    assert (merged.status, categories(merged)) == (1, {"incomplete"})


@pytest.mark.parametrize(
    ("death", "wrong", "options"),
    [
        ("bincount is killed once", "all bins are wrong", COUNTS),
        ("bucketize aborts once", "buckets are wrong", BUCKETS),
    ],
)
def test_one_death_during_an_update_hides_no_wrong_value(run, project, death, wrong, options):
    first = run(death, *options, BASELINE, "--update-baseline", workers=1)
    assert first.status == 0
    (case_id,) = [
        n for n, case in first.cases.items() if case["warnings"] or case["status"] == "flaky"
    ]
    assert ("flaky" in (project.root / "known.toml").read_text()) == ("aborts" in death)
    assert run(wrong, BASELINE, f"--case={case_id}").status == 1


def test_a_second_run_into_a_busy_folder_is_refused(run, project):
    name = project.write(
        "test_slow.py",
        """
        import pathlib, time, torch

        def test_red(device):
            device.check(torch.neg, torch.ones(3))

        def test_waits():
            pathlib.Path("waiting").touch()
            while not pathlib.Path("go").exists():
                time.sleep(0.05)
        """,
    )
    project.env["BENT"] = "neg is the identity"
    red = project.start_pytest("--device=npu", "--device-import=bent", "-n0", name)
    try:
        while not (project.root / "waiting").exists():
            assert red.poll() is None
            time.sleep(0.05)
        green = run("", *COUNTS)
    finally:
        project.write("go", "")
        red.communicate(timeout=120)
    assert (green.status, red.returncode) == (4, 1)
    assert "another run is writing" in green.output
    assert green.statuses == {"test_slow/red": "fail", "test_slow/waits": "pass"}
    assert not green.results["run"]["superseded"]
    assert project.repro(green, "test_slow/red").status == 0  # It is there, and BENT is empty.


def test_a_merge_into_a_busy_folder_is_refused(run, project):
    run("", *COUNTS, folder="whole")
    with FolderClaim(project.root / "conformance-report"):
        assert project.conformance("merge", "whole").status == 4


def test_an_unwritable_baseline_is_found_before_the_run(run, project):
    project.write("file", "")
    ran = run("", *COUNTS, "--baseline=file/known.toml", "--update-baseline")
    assert ran.status == 4
    assert "cases:" not in ran.output


def test_an_error_in_a_replayed_counterexample_is_the_devices(after):
    ran = after("fill raises", "fill raises", "--suite=device", "-k", "any_sequence")
    assert (ran.status, ran.statuses) == (0, {"device/any_sequence": "fail"})


FURTHER_BENDS = """
    import torch
    from bent import bends, bends_op, changed, histc

    @bends("histc has no memory", histc, "kernel")
    def _(clean, *args, **kwargs):
        raise torch.OutOfMemoryError("out of memory")

    @bends_op("tanh is NaN", "tanh")
    def _(clean, *args):
        return changed(clean(), lambda host: host * torch.nan)
"""


@pytest.fixture
def further(project):
    return f"--device-import={project.write('further.py', FURTHER_BENDS).removesuffix('.py')}"


def test_an_op_that_always_runs_out_of_memory_is_inconclusive(run, further):
    options = further, "--suite=histc,bincount", "--level=smoke", "-k", "given_range or minlength"
    ran = run("histc has no memory", *options)
    assert (ran.status, categories(ran), ran.results["culprits"]) == (1, {"unjudged"}, [])
    assert "the run is INCONCLUSIVE (unjudged: 1)" in ran.output
    assert "Free the device's memory" in ran.output and " failed" not in ran.output
    accepted = run("histc has no memory", *options, BASELINE, "--update-baseline")
    assert accepted.status == 0
    known = run("histc has no memory", *options, BASELINE)
    assert known.status == 0 and "xfailed" in known.output
    assert categories(run("", *options, BASELINE)) == {"unexpected pass"}


def test_a_named_op_of_which_nothing_is_judged_is_inconclusive(run):
    ran = run("", "--suite=opinfo", "--level=smoke", "--op=aten::absolute,to_sparse", workers=1)
    (finding,) = ran.results["gate"]["findings"]
    assert (ran.status, finding["category"]) == (1, "unjudged")
    assert finding["case"] == "opinfo/left_out[op=to_sparse]"


@pytest.mark.parametrize(
    ("template", "status"), [("variant_consistency_jit", 1), ("compare_cpu", 0)]
)
def test_a_skip_swallows_only_what_its_test_would_see(run, project, further, template, status):
    project.write(
        "known.toml",
        f"""
        device = "npu"
        emulated = true
        [[skips]]
        op = "tanh"
        tests = ["test_{template}_tanh_npu_float32"]
        """,
    )
    ran = run("tanh is NaN", further, "--suite=opinfo", "--level=smoke", "--op=tanh", BASELINE)
    assert set(ran.statuses.values()) == {"fail"}
    assert ran.status == status
