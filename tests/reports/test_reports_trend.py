"""Which runs make a trend, and when each of its failures began."""

from pathlib import Path
from typing import get_args

import pytest

from conformance.devices.adapter import Feature
from conformance.formats.results import Budget, Case, DeviceInfo, Results, Run, Severity
from conformance.gate import evaluate_run
from conformance.gate.diff import changes
from conformance.gate.update import baseline_of
from conformance.reports import badge, facts, features
from conformance.reports.lineup import Lineup
from conformance.reports.trend import Trend


def run_with(status="pass", name="acme", emulated=False, **run):
    cases = [Case(id="a", suite="histc", op="histc", status=status, checks=1)] if status else []
    if status == "declared":
        cases = [Case(id="a", suite="histc", op="histc", status="unsupported", excuse=status)]
    return Results(device=DeviceInfo(name=name, emulated=emulated), run=Run(**run), cases=cases)


def lineup_of(*runs):
    return Lineup([(results, Path()) for results in runs])


@pytest.mark.parametrize(
    ("statuses", "episodes"),
    [
        (("fail", "fail", "fail"), [(0, None, None, None)]),
        (("pass", "fail", "fail", "crash"), [(1, 0, 3, "changed"), (3, 2, None, None)]),
        (("pass", "fail", "pass", "flaky"), [(1, 0, 2, "fixed"), (3, 2, None, None)]),
        (("pass", "skipped", None, "error", "fail"), [(4, 0, None, None)]),
        (("pass", "fail", "skipped", None, "fail"), [(1, 0, None, None)]),
        ((None, "unsupported", "deviation"), [(1, None, 2, "fixed")]),
        (("fail", "declared", "declared"), [(0, None, 1, "now unsupported")]),
        (("unsupported", "declared"), [(0, None, 1, "now unsupported")]),
        (("pass", "declared", "pass"), [(1, 0, 2, "fixed")]),
    ],
)
def test_only_a_run_that_judges_a_case_begins_or_ends_its_failure(statuses, episodes):
    found = Trend([run_with(status) for status in statuses]).episodes
    assert [(*each.onset[:2], each.ended, each.ending) for each in found] == episodes


@pytest.mark.parametrize(
    ("status", "checks", "finding", "direction", "counts"),
    [
        ("fail", 0.1, None, None, (0, 0, 0, 0)),
        ("crash", 0.1, "changed outcome", "regression", (1, 1, 0, 0)),
        ("fail", 0.9, "worse failure", "regression", (0, 1, 0, 0)),
        ("pass", 0.1, "unexpected pass", "fix", (0, 0, 1, 0)),
        ("declared", 0.1, "nothing judged", "other", (0, 0, 0, 1)),
    ],
)
def test_the_gate_diff_and_the_trend_agree_on_a_change(status, checks, finding, direction, counts):
    old, new = run_with("fail"), run_with(status)
    old.cases[0].severity, new.cases[0].severity = Severity(checks=0.1), Severity(checks=checks)
    gate = evaluate_run(new, baseline_of(old, for_device=new.device))
    assert [each.category for each in gate.findings] == ([finding] if finding else [])
    found = [each.direction for each in changes(old, new) if each.case]
    assert found == ([direction] if direction else [])
    point = Trend([old, new]).points[-1]
    assert (point.crashes, point.began, point.fixed, point.now_unsupported) == counts


@pytest.mark.parametrize(
    ("status", "other"),
    [
        ("fail", {"seed": 1}),
        ("crash", {"level": "smoke"}),
        ("fail", {"harness": "9.0.0"}),
        ("flaky", {}),
    ],
)
def test_a_pass_that_the_gate_doubts_is_no_fix(status, other):
    old, new = run_with(status, harness="0.3.0"), run_with(**{"harness": "0.3.0"} | other)
    assert evaluate_run(new, baseline_of(old, for_device=new.device)).passed
    assert [each.direction for each in changes(old, new)] == ["other"]
    trend = Trend([old, new])
    assert (trend.episodes[0].ending, trend.points[-1].fixed) == ("possibly fixed", 0)


@pytest.mark.parametrize(
    "other",
    [
        {"level": "smoke"},
        {"suites": ["cast"]},
        {"budget": Budget(seconds=60, left_out={"histc": ["b"]})},
    ],
)
def test_a_run_that_chose_other_cases_is_marked_though_it_has_the_same_filter(other):
    usual = {"filters": ["--op=histc"], "suites": ["histc"]}
    trend = Trend([run_with(**usual), run_with(**usual | other), run_with(**usual)])
    assert [point.is_comparable for point in trend.points] == [True, False, True]


def test_a_run_names_all_that_narrowed_it():
    budget = Budget(seconds=60, left_out={"histc": ["b"]})
    results = run_with(shard=(1, 2), filters=["-k a"], budget=budget, suites=["histc"])
    shown = facts.identity(results.device, results.run)["run"]
    assert shown.endswith(f"shard 1/2, -k a, --budget={budget.name}, only histc")


def test_runs_are_named_by_the_part_in_which_their_folders_differ():
    days = ["monday", "tuesday", "wednesday"]
    lineup = Lineup([(run_with(), Path(day, "conformance-report")) for day in days])
    assert [point.name for point in lineup.columns[-1].trend.points] == days


def test_each_device_with_three_runs_has_its_own_trend():
    lineup = lineup_of(*(run_with(name=name) for name in "ababacb"))
    lengths = {each.label: each.trend and len(each.trend.points) for each in lineup.columns}
    assert lengths == {"a": 3, "b": 3, "c": None}


@pytest.mark.parametrize("other", [{"emulated": True}, {"audit": "train.py"}, {"shard": (1, 2)}])
def test_a_run_of_another_sort_is_no_part_of_a_trend(other):
    series, alone = lineup_of(run_with(), run_with(), run_with(), run_with(**other)).columns
    assert (len(series.trend.points), alone.trend) == (3, None)


def test_two_runs_keep_the_order_given_and_more_go_by_their_start():
    later, earlier = run_with(started="2026-03-02"), run_with(started="2026-03-01")
    assert lineup_of(later, earlier).columns[-1].results is earlier
    assert lineup_of(later, earlier, earlier).columns[-1].results is later


def test_the_badge_of_a_trend_is_that_of_its_latest_run():
    runs = run_with(), run_with(), run_with("fail")
    assert badge.render(lineup_of(*runs)) == badge.render(lineup_of(runs[-1]))


def test_every_feature_is_put_in_words():
    assert set(get_args(Feature)) <= set(features.MEANINGS)
