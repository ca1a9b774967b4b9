"""Which runs make a trend, and when each of its failures began."""

from pathlib import Path
from typing import get_args

import pytest

from conformance.devices.adapter import Feature
from conformance.formats.results import Case, DeviceInfo, Results, Run
from conformance.reports import badge, features
from conformance.reports.lineup import Lineup
from conformance.reports.trend import Episode, Onset, Trend


def run_with(status="pass", name="acme", emulated=False, **run):
    cases = [Case(id="a", suite="histc", op="histc", status=status, checks=1)] if status else []
    return Results(device=DeviceInfo(name=name, emulated=emulated), run=Run(**run), cases=cases)


def lineup_of(*runs):
    return Lineup([(results, Path()) for results in runs])


@pytest.mark.parametrize(
    ("statuses", "episodes"),
    [
        (("fail", "crash", "fail"), [(0, None, None)]),
        (("pass", "fail", "pass", "flaky"), [(1, 0, 2), (3, 2, None)]),
        (("pass", "skipped", None, "error", "fail"), [(4, 0, None)]),
        (("pass", "fail", "skipped", None, "fail"), [(1, 0, None)]),
        ((None, "unsupported", "deviation"), [(1, None, 2)]),
    ],
)
def test_only_a_run_that_judges_a_case_begins_or_ends_its_failure(statuses, episodes):
    expected = [Episode("a", Onset(began, good), ended) for began, good, ended in episodes]
    assert Trend([run_with(status) for status in statuses]).episodes == expected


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
