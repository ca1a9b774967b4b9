"""A run is green only for what it judged."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conformance.errors import SetupError
from conformance.formats.results import SAMPLED_OUT
from conformance.gate import evaluate_run, finalize, load_baseline
from conformance.gate.diff import changes
from conformance.gate.merge import merge

MEMORY = "the device ran out of memory"
NOW = {"harness": "0.3.0"}
GOOD = {"cast/good": "pass"}


def case(status="pass", checks=100, unjudged=0, left_open=0, **fields):
    lost = {MEMORY: unjudged} if unjudged else {}
    unchecked = lost | ({"ties": left_open} if left_open else {})
    counts = {"checks": checks, "unjudged": lost, "unchecked": unchecked}
    return {"status": status, "message": MEMORY, **counts, **fields}


LOST = case("unjudged", checks=0, unjudged=9)


def found(gate):
    return [(finding.category, *finding.cases) for finding in gate.findings]


@pytest.fixture
def after(results_of, baseline):
    """Records one case and gates another on it. `diff` must say the same as the gate."""

    def gate(before, now, first=NOW, **run):
        old = results_of(GOOD | {"histc/a": before}, **first)
        new = results_of(GOOD | {"histc/a": now}, **NOW | run)
        assert finalize(old, baseline, update=True).passed
        categories = [finding.category for finding in finalize(new, baseline).findings]
        has_regressed = any(change.direction == "regression" for change in changes(old, new))
        assert has_regressed == bool(set(categories) - {"unexpected pass"})
        return categories

    return gate


def test_unjudged_cases_are_one_finding_for_each_op_and_reason(results_of):
    cases = {f"histc/a[n={n}]": LOST for n in range(73)}
    others = {"histc/b": LOST | {"message": "other"}, "bincount/a": case("unjudged", unjudged=1)}
    gate = evaluate_run(results_of(GOOD | cases | others))
    assert gate.is_inconclusive and not gate.passed
    assert [(each.reason, len(each.cases)) for each in gate.findings] == [
        (f"bincount: {MEMORY}", 1),
        (f"histc: {MEMORY}", 73),
        ("histc: other", 1),
    ]


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        ("skipped", [("unjudged", "histc/a")]),
        ({"status": "unsupported", "excuse": "declared"}, [("unjudged", "histc/a")]),
        ("pass", []),
        ("fail", [("new failure", "histc/b")]),
    ],
)
def test_an_op_that_lost_checks_needs_a_verdict_in_some_case(results_of, other, expected):
    cases = GOOD | {"histc/a": case("skipped", 0, unjudged=3), "histc/b": other}
    assert found(evaluate_run(results_of(cases))) == expected


def test_a_test_that_names_no_op_cannot_hide_behind_its_neighbour(results_of):
    cases = {"mine/a": case("skipped", 0, unjudged=3), "mine/b": "pass"}
    assert found(evaluate_run(results_of(cases))) == [("unjudged", "mine/a")]


def test_what_pytorch_leaves_open_fails_nothing(results_of):
    assert evaluate_run(results_of(GOOD | {"empty/a": case("skipped", 0, left_open=3)})).passed


@pytest.mark.parametrize(
    ("other", "passes"),
    [
        ({"status": "skipped"}, False),
        ({"status": "pass", "op": "another name"}, True),
        ({"status": "unsupported", "excuse": "declared"}, True),
    ],
)
def test_a_named_op_must_be_judged_or_refused(results_of, other, passes):
    named = {"selected_by": ["--op=x"]}
    cases = GOOD | {"opinfo/a": {"status": "skipped", **named}, "opinfo/b": other | named}
    gate = evaluate_run(results_of(cases, filters=["--op=x"]))
    assert (gate.passed, gate.is_inconclusive) == (passes, not passes)


def test_a_named_op_with_no_case_is_unjudged_unless_the_results_are_too_old_to_tell(results_of):
    def gate(**fields):
        cases = {"cast/a": {"status": "pass", **fields}}
        return evaluate_run(results_of(cases, filters=["--op=to,det"]))

    (finding,) = gate(selected_by=["--op=to"]).findings
    assert (finding.category, finding.reason[:4]) == ("unjudged", "det:")
    assert gate().passed


@pytest.mark.parametrize("fields", [{"unjudged": 3}, {"selected_by": ["--op=histc"]}])
def test_a_shard_leaves_whole_ops_to_the_merge(results_of, fields):
    cases = GOOD | {"histc/a": case("skipped", 0, **fields)}
    shards = [results_of(cases, shard=(1, 2)), results_of({"cast/b": "pass"}, shard=(2, 2))]
    assert evaluate_run(shards[0]).passed
    assert evaluate_run(merge([("", each) for each in shards])).is_inconclusive
    assert evaluate_run(results_of(cases, shard=(1, 2), audit="train.py")).is_inconclusive


def test_an_accepted_op_stays_accepted_in_a_run_that_does_not_name_it(after, results_of, baseline):
    assert after({"status": "skipped", "selected_by": ["--op=histc"]}, "skipped") == []
    unnamed = results_of(GOOD | {"histc/a": "skipped"}, **NOW)
    assert finalize(unnamed, baseline, update=True).update.endswith("is up to date")


def test_a_run_that_judged_nothing_is_inconclusive_and_cannot_be_accepted(
    results_of, baseline, write_baseline
):
    results = results_of({"histc/a": LOST})
    assert finalize(results, baseline, update=True).is_inconclusive
    assert not baseline.exists()
    accepting = write_baseline('[[known]]\ncases = "histc/*"\noutcome = "unjudged"')
    assert found(finalize(results, accepting)) == [("nothing judged", "")]


SOME = case("unjudged", 90, unjudged=10)


@pytest.mark.parametrize(
    ("before", "now", "expected"),
    [
        (LOST, LOST, []),
        (LOST, SOME, []),
        (LOST, case(), ["unexpected pass"]),
        (LOST, case("fail"), ["changed outcome"]),
        (case("fail"), LOST, ["unjudged"]),
        (case("flaky"), LOST, ["unjudged"]),
        (SOME, case("unjudged", 85, unjudged=15), []),
        (SOME, case("unjudged", 60, unjudged=40), ["unjudged"]),
        (SOME, case("unjudged", 40, unjudged=10, left_open=50), ["unjudged"]),
        (SOME, LOST, ["unjudged"]),
        (case(), case(checks=98, unjudged=2), []),
        (case(), case(checks=90, unjudged=10), ["unjudged"]),
        (case(), case(checks=90, left_open=10), ["unjudged"]),
        (case(checks=30, unjudged=70), case(checks=1, unjudged=99), ["unjudged"]),
        (case(), case(unchecked={SAMPLED_OUT: 900}), []),
        (case(free_elements=100), case(free_elements=200), []),
        (case(free_elements=100), case(free_elements=1000), ["unjudged"]),
        (case("fail"), case("fail", 50, unjudged=50), ["unjudged"]),
        (case("fail"), case("pass", 50, unjudged=50), ["unjudged"]),
    ],
)
def test_a_device_gets_no_greener_by_being_judged_less(after, before, now, expected):
    assert after(before, now) == expected


@pytest.mark.parametrize("run", [{"seed": 1}, {"level": "smoke"}, {"harness": "0.4.0"}])
def test_other_inputs_have_a_wider_margin(after, run):
    assert after(case(), case(checks=80, unjudged=20, free_elements=999), **run) == []
    assert after(case(), case(checks=40, unjudged=60), **run) == ["unjudged"]


def test_a_baseline_of_an_earlier_release_accepts_any_amount(after):
    assert after(case(), case(checks=1, unjudged=99), first={"harness": "0.2.0"}) == []


def test_results_of_an_earlier_release_are_not_compared(after):
    assert after(case(unjudged=100), case(left_open=100), harness="0.2.0") == []


def test_a_partial_update_measures_only_its_own_cases(results_of, baseline):
    cases = {"histc/a": case(), "histc/b": case()}
    finalize(results_of(cases, harness="0.2.0"), baseline, update=True)
    finalize(results_of({"histc/a": case()}, filters=["-k a"], **NOW), baseline, update=True)
    worse = results_of(dict.fromkeys(cases, case(unjudged=100)), **NOW)
    assert found(finalize(worse, baseline)) == [("unjudged", "histc/a")]


def test_the_record_is_compact_and_changes_only_with_clear_news(results_of, baseline):
    def update(count):
        cases = {f"histc/a[n={n}]": case(left_open=count + n) for n in range(3)}
        return finalize(results_of(GOOD | cases, **NOW), baseline, update=True).update

    update(24)
    assert '{ cases = "histc/a[n={0|1|2}]", open = 0.2 },' in baseline.read_text()
    assert update(32).endswith("is up to date") and update(18).endswith("is up to date")
    update(0)
    assert "unchecked" not in baseline.read_text()


def test_an_entry_that_is_added_by_hand_accepts_a_case_that_worked(results_of, baseline):
    finalize(results_of(GOOD | {"histc/a": case()}, **NOW), baseline, update=True)
    entry = '[[known]]\ncases = "histc/*"\noutcome = "unjudged"\nreason = "Small card"\n'
    baseline.write_text(baseline.read_text() + entry)
    gate = finalize(results_of(GOOD | {"histc/a": LOST}, **NOW), baseline)
    assert (gate.passed, [each.reason for each in gate.known]) == (True, ["Small card"])
    finalize(results_of(GOOD | {"histc/a": "fail"}, **NOW), baseline, update=True)
    assert [(each.outcome, each.reason) for each in load_baseline(baseline).known] == [("fail", "")]


@pytest.mark.parametrize("figure", ["unjudged = 20", "open = nan", "free_elements = -1", "opn = 1"])
def test_a_bad_figure_is_an_error(write_baseline, figure):
    path = write_baseline(f'[inventory.cast]\nunchecked = [{{ cases = "cast/a", {figure} }}]')
    with pytest.raises(SetupError, match=figure.split()[0]):
        load_baseline(path)


counts = st.sampled_from([0, 1, 3, 39, 500])
outcomes = st.builds(
    case,
    st.sampled_from(["pass", "fail", "flaky", "skipped", "unjudged", "unsupported"]),
    counts,
    counts,
    counts,
    free_elements=counts,
    excuse=st.sampled_from(["", "declared"]),
)
runs = st.sampled_from(
    [{}, {}, {"seed": 1}, {"filters": ["-k a"]}, {"harness": "0.2.0"}, {"harness": "0.4.0"}]
)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.lists(st.tuples(st.lists(outcomes, max_size=3), runs), min_size=1, max_size=4))
def test_after_any_history_an_update_passes_and_settles(results_of, history):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "baseline.toml"
        for cases, run in history:
            by_id = {f"histc/a[n={n}]": each for n, each in enumerate(cases)}
            results = results_of(GOOD | by_id, **NOW | run)
            assert finalize(results, path, update=True).findings == []
        assert finalize(results, path, update=True).update.endswith("is up to date")
