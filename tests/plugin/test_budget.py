"""`--budget`: its order, its turns, and whole runs. How near it ends is in `benchmarks/`."""

import random
from pathlib import Path
from types import SimpleNamespace

import pytest

from conformance.errors import SetupError
from conformance.formats.results import Case
from conformance.formats.settings import resolve
from conformance.formats.workload import read_workload
from conformance.plugin import budget
from conformance.plugin.assignment import SUITES
from conformance.plugin.budget import Agenda, Clock
from conformance.plugin.messages import Finished, Turn
from conformance.plugin.priority import Usage, in_order

USAGE = Usage({"mm"}, {"float32"})


def case(suite, op, dtype="float32", level="standard", status="pass", seed=None):
    params = {"op": op, "dtype": dtype}
    case_id = f"{suite}/t[op={op},dtype={dtype}]"
    return Case(
        id=case_id, suite=suite, op=op, status=status, level=level, params=params, seed=seed
    )


def ids_in_order(cases, seed=0, are_named=False):
    return [each.id for each in in_order(cases, USAGE, seed, are_named=are_named)]


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("10m", 600), ("1.5H", 5400), ("1h 30m", 5400), ("none", None)],
)
def test_a_budget_is_read(tmp_path, text, seconds):
    assert resolve({"budget": text}, tmp_path).budget_seconds == seconds


@pytest.mark.parametrize(
    "text", ["", "10", "m", "-1m", "1d", "10min", "nanm", "1e9s", "0s", "0.2s"]
)
def test_a_bad_budget_is_named(tmp_path, text):
    with pytest.raises(SetupError, match=f"--budget={text}"):
        resolve({"budget": text}, tmp_path)


def test_a_budget_draws_on_every_suite_unless_some_are_named(tmp_path):
    assert resolve({"budget": "2m"}, tmp_path).suite == ("all",)
    assert resolve({"budget": "2m", "suite": ["cast"]}, tmp_path).suite == ("cast",)
    (tmp_path / "pyproject.toml").write_text('[tool.conformance]\nbudget = "10m"')
    assert resolve({}, tmp_path).budget_seconds == 600
    assert resolve({"case": ["cast/values"]}, tmp_path).budget_seconds is None


def test_the_order_follows_from_the_seed_alone():
    cases = [case(s, op, d) for s in "ab" for op in "uvwxyz" for d in ("int8", "float32", "bool")]
    shuffled = random.Random(0).sample(cases, len(cases))
    assert ids_in_order(cases) == ids_in_order(shuffled) != ids_in_order(cases, seed=1)
    assert sorted(ids_in_order(cases)) == sorted(each.id for each in cases)


def test_the_order_is_broad_before_deep_and_starts_with_what_models_use():
    ops, dtypes = ("mm", "erf", "i0", "sinc"), ("int8", "float32", "bool")
    cases = [case("sweep", op, dtype) for op in ops for dtype in dtypes]
    cases += [case("models", op, dtype) for op in ("mm", "silu") for dtype in dtypes]
    ordered = in_order(cases, USAGE, 0, are_named=False)
    assert {(each.suite, each.op) for each in ordered[:2]} == {("models", "mm"), ("models", "silu")}
    firsts = [each for each in ordered if each.suite == "sweep"][: len(ops)]
    assert firsts[0].op == "mm"
    assert {(each.op, each.params["dtype"]) for each in firsts} == {(op, "float32") for op in ops}


def test_a_new_suite_and_a_named_op_get_an_early_turn():
    crowd = [case("sweep", f"op{number}", level="smoke") for number in range(100)]
    new, rare = case("stretch", "stretch"), case("sweep", "rare")
    assert new.id in ids_in_order([*crowd, new])[:2]
    deep = [case("sweep", "add", f"dtype{number}", level="smoke") for number in range(100)]
    assert rare.id in ids_in_order([*deep, rare], are_named=True)[:2]


def test_what_models_use_is_read_from_their_workloads():
    usage = Usage.of(map(read_workload, Path(SUITES, "models").glob("*.json")))
    assert {"softmax", "silu", "layer_norm", "bmm", "conv2d", "linear"} <= usage.ops
    assert usage.ops.isdisjoint({"fft_fft2", "special_zeta"})


@pytest.fixture
def time(monkeypatch):
    fake = SimpleNamespace(now=0.0, monotonic=lambda: fake.now)
    monkeypatch.setattr(budget, "time", fake)
    return fake


def agenda_of(*cases):
    agenda = Agenda(100, seed=7)
    agenda.begin([(each.id, each.op) for each in cases])
    return agenda


def test_what_had_no_turn_or_was_cut_short_is_left_out(time):
    a, b, c = (case("s", op) for op in "abc")
    agenda = agenda_of(a, b, c)
    assert [agenda.next_turn().position for _ in range(2)] == [0, 1]
    agenda.record(Finished(a, ""))
    assert not agenda.spent.left_out  # So a run that is interrupted now is incomplete.
    time.now = 100
    agenda.leave_out(b)
    assert agenda.next_turn() is None
    assert agenda.spent.left_out == {"b": [b.id], "c": [c.id]}


def test_only_a_case_that_passed_goes_on_and_its_first_failing_seed_counts():
    good, bad = case("s", "good"), case("s", "bad", status="fail")
    agenda = agenda_of(good, bad)
    for each in good, bad:
        agenda.next_turn()
        agenda.record(Finished(each, ""))
    assert [agenda.next_turn()[:2] for _ in range(3)] == [(0, 8), (0, 9), (0, 10)]
    for op, status, seed in [("good", "unjudged", 8), ("good", "fail", 9), ("good", "fail", 10)]:
        agenda.record(Finished(case("s", op, status=status, seed=seed), ""))
    agenda.record(Finished(case("s", "bad", status="crash", seed=8), ""))
    assert [(each.case.op, each.case.seed) for each in agenda.later_failures] == [("good", 9)]
    assert agenda.next_turn() is None


def test_only_seeds_in_a_row_count_as_passed():
    good = case("s", "good")
    agenda = agenda_of(good)
    for status, seed in ("pass", 9), ("pass", 8), ("unjudged", 10), ("pass", 11):
        agenda.record(Finished(case("s", "good", status=status, seed=seed), ""))
    assert agenda.further_seeds(good) == 2


def test_shrinking_gets_less_time_as_failures_use_it_up():
    clock = Clock(120)
    clock.expect(Turn(0, None, 120))
    assert 0 < clock.seconds_to_shrink <= 6
    clock.end_turn(seconds_on_a_failure=30)
    assert clock.seconds_to_shrink == 0
    assert Clock(None).seconds_to_shrink == float("inf")


HASTY = "--device=cpu", "-p", "hasty", "--budget=10m"
ENDLESS = """
    import hasty, pytest, torch

    @pytest.mark.level("smoke")
    def test_quick(device):
        device.check(torch.neg, torch.ones(3))
        hasty.use_up_the_time()

    @pytest.mark.level("standard")
    @pytest.mark.parametrize("number", range(20))
    def test_endless(device, number):
        while True:
            device.check(torch.neg, torch.ones(3))
"""


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_a_case_that_is_cut_short_is_left_out_and_is_no_pass(project, workers):
    suite = project.write("test_own.py", ENDLESS)
    ran = project.pytest(*HASTY, suite, workers)
    assert ran.status == 0, ran.output
    assert ran.statuses == {"test_own/quick": "pass"}
    assert "left out 20 of 21 cases: test_own 20." in ran.output
    assert "left out 20 of 21 cases" in (ran.folder / "summary.md").read_text()
    assert ran.results["gate"]["score"] is None


def test_a_budget_that_judges_nothing_is_an_error(project):
    suite = project.write("test_own.py", ENDLESS)
    ran = project.pytest("--device=cpu", suite, "-n0", "-k", "endless", "--budget=1s")
    assert ran.status == 4
    assert "ERROR: --budget=1s is too short to judge anything" in ran.output
    assert not ran.results["gate"]["passed"]


def test_a_failure_that_is_found_as_time_runs_out_is_kept(project):
    text = """
        import hasty, torch

        def late_and_wrong(x):
            hasty.use_up_the_time()
            return x

        def test_late(device):
            device.check(late_and_wrong, torch.ones(3), reference=torch.neg)
    """
    ran = project.pytest(*HASTY, project.write("test_own.py", text), "-n0")
    assert (ran.status, ran.statuses) == (1, {"test_own/late": "fail"}), ran.output


@pytest.mark.parametrize(
    ("workers", "bug", "status"), [("-n0", "return x", "fail"), ("-n1", "os.abort()", "crash")]
)
def test_time_that_remains_goes_to_new_seeds(project, workers, bug, status):
    text = f"""
        import os, zlib, torch

        def kernel(x):
            if torch.initial_seed() == zlib.crc32(b"3 test_own/rare"):
                {bug}
            return -x

        def test_rare(device):
            device.check(kernel, torch.ones(3), reference=torch.neg)
    """
    options = "--device=cpu", project.write("test_own.py", text), workers
    ran = project.pytest(*options, "--budget=5m")  # It ends early, with no passing case left.
    assert (ran.status, ran.statuses) == (1, {"test_own/rare": status}), ran.output
    assert [ran.cases["test_own/rare"][key] for key in ("seed", "standing")] == [3, "passed"]
    assert "--seed=3 --case=test_own/rare" in ran.output
    assert (ran.folder / ran.cases["test_own/rare"]["repro"]).exists()
