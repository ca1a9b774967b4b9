"""What the gate makes of the cases that a budget left out, or ran with a new seed."""

import pytest

from conformance.formats.results import Budget
from conformance.gate import finalize, load_baseline
from conformance.gate.diff import changes
from conformance.gate.merge import merge
from conformance.reports.facts import verdict

A, B, C = (f"cast/t[x={name}]" for name in "abc")


def without(*ids, op="cast"):
    return {"budget": Budget(seconds=60, left_out={op: list(ids)})}


def categories(gate):
    return [finding.category for finding in gate.findings]


def test_a_case_that_was_left_out_is_neither_fixed_nor_missing(results_of, baseline):
    whole = results_of({A: "pass", B: "fail", C: "pass"}, harness="0.3.0")
    finalize(whole, baseline, update=True)
    before = baseline.read_text()
    short = results_of({A: "pass"}, harness="0.3.0", **without(B, C))
    gate = finalize(short, baseline)
    assert (gate.passed, gate.warnings, gate.score) == (True, [], None)
    unseen = "the new run lacks 2 of the old run's 3 cases, of which 1 failed"
    assert changes(whole, short) == [("other", "", unseen)]
    finalize(short, baseline, update=True)
    assert baseline.read_text() == before


def test_a_case_that_is_gone_has_still_vanished(results_of, baseline):
    finalize(results_of({A: "pass", B: "pass", C: "pass"}), baseline, update=True)
    (finding,) = finalize(results_of({A: "pass"}, **without(B)), baseline).findings
    assert (finding.category, finding.case) == ("vanished", C)


def test_an_update_writes_no_pattern_that_covers_what_was_left_out(results_of, baseline):
    finalize(results_of({A: "fail", B: "fail"}, **without(C)), baseline, update=True)
    assert not finalize(results_of({A: "fail", B: "fail", C: "fail"}), baseline).passed


def test_a_skip_outlives_a_run_that_left_cases_out(results_of, write_baseline):
    path = write_baseline('[[skips]]\nop = "add"\nreason = "r"\ncovers = ["values"]')
    cases = {"opinfo/a": {"status": "pass", "op": "add", "checks": 1}}
    short = results_of(cases, suites=["opinfo"], **without("opinfo/b", op="add"))
    assert not finalize(short, path, update=True).warnings
    assert load_baseline(path).skips


def test_an_op_may_be_judged_by_a_case_that_was_left_out(results_of):
    cases = {A: {"status": "skipped", "unjudged": {"why": 1}}, "histc/t": "pass"}
    assert categories(finalize(results_of(cases))) == ["unjudged"]
    assert finalize(results_of(cases, **without(B))).passed


def test_what_was_asked_for_by_name_may_not_be_left_out(results_of):
    cases = {A: {"status": "pass", "selected_by": ["--op=to"]}}
    for named in "--op=to,add", f"--case={B}":
        (finding,) = finalize(results_of(cases, filters=[named], **without(B))).findings
        assert finding.category == "unjudged"
        assert "budget" in finding.reason


def test_a_merge_keeps_what_each_shard_left_out(results_of):
    first = results_of({A: "pass"}, shard=(1, 2), **without(C))
    second = results_of({"histc/t": "pass"}, shard=(2, 2), **without(B))
    merged = merge([("1", first), ("2", second)])
    assert merged.run.budget.left_out == {"cast": [B, C]}
    assert finalize(merged).passed


def test_a_failure_at_a_new_seed_is_listed_for_that_seed(results_of, baseline):
    usual = results_of({A: "pass", B: "pass"})
    longer = results_of({A: "pass", B: {"status": "fail", "seed": 2}}, budget=Budget(seconds=60))
    finalize(usual, baseline, update=True)
    assert categories(finalize(longer, baseline)) == ["new failure"]
    finalize(longer, baseline, update=True)
    assert [entry.seed for entry in load_baseline(baseline).known] == [2]
    assert finalize(longer, baseline).passed
    assert finalize(usual, baseline).passed
    assert not finalize(results_of({A: "pass", B: "pass"}, seed=2), baseline).passed
    assert [change.direction for change in changes(longer, usual)] == ["other"]
    assert "pass -> fail at seed " in changes(usual, longer)[0].description


@pytest.mark.parametrize("has_passed_before", [False, True])
def test_an_entry_of_a_new_seed_excuses_no_failure_at_the_usual_one(
    results_of, baseline, has_passed_before
):
    if has_passed_before:
        finalize(results_of({A: "pass"}), baseline, update=True)
    rare = {"status": "fail", "seed": 2, "standing": "passed"}
    finalize(results_of({A: rare}, budget=Budget(seconds=60)), baseline, update=True)
    assert categories(finalize(results_of({A: "fail"}), baseline)) == ["new failure"]
    assert finalize(results_of({A: "fail"}, seed=1), baseline).passed
    assert finalize(results_of({A: "fail"}), baseline, update=True).passed
    assert {entry.seed for entry in load_baseline(baseline).known} == {None, 2}


def test_a_pass_at_the_seed_of_an_entry_is_a_fix(results_of, baseline):
    def run(**fields):
        return results_of({A: fields}, budget=Budget(seconds=60))

    failing = run(status="fail", seed=2, standing="passed")
    finalize(failing, baseline, update=True)
    assert finalize(run(status="pass", further_seeds=1), baseline).passed
    fixed = run(status="pass", further_seeds=2)
    assert categories(finalize(fixed, baseline)) == ["unexpected pass"]
    assert [change.direction for change in changes(failing, fixed)] == ["fix"]
    finalize(fixed, baseline, update=True)
    assert not load_baseline(baseline).known


@pytest.mark.parametrize("status", ["fail", "crash"])
def test_a_fix_may_have_free_elements_that_its_failure_never_counted(results_of, baseline, status):
    finalize(results_of({A: status}, harness="0.3.0"), baseline, update=True)
    fixed = results_of({A: {"status": "pass", "checks": 9, "free_elements": 200}}, harness="0.3.0")
    assert categories(finalize(fixed, baseline)) == ["unexpected pass"]


def test_the_verdict_says_how_much_was_left_out(results_of):
    results = results_of({A: "pass"}, **without(B, C))
    assert verdict(results, finalize(results)) == "Gate passed (left out: 2 of 3 cases)"
