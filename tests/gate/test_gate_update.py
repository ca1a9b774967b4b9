import itertools
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conformance.errors import SetupError
from conformance.gate import BaselineIndex, finalize, inventory, load_baseline
from conformance.gate.patterns import abbreviate, matching
from conformance.reports import read_results

quick = settings(derandomize=True, database=None, deadline=None, max_examples=80)
GRID = [f"cast/v[s={s},t={t}]" for s, t in itertools.product("abc", repeat=2)]
odd_ids = st.sets(st.text("ab[]=,{|}%?7C", max_size=8) | st.sampled_from(GRID), max_size=14)


@quick
@given(odd_ids)
def test_the_inventory_gives_back_exactly_its_ids(ids):
    assert sorted(inventory.unpack(inventory.pack(ids))) == sorted(ids)


def test_a_full_grid_is_one_line():
    assert inventory.pack(GRID) == ("cast/v[s={a|b|c},t={a|b|c}]",)


@quick
@given(odd_ids, odd_ids)
def test_patterns_match_their_cases_and_no_others(failing, passing):
    ids = sorted(failing | passing)
    assert {each for name in abbreviate(failing, ids) for each in matching(name, ids)} == failing


outcomes = st.sampled_from(
    [
        *("pass", "crash", "flaky", "skipped", "unsupported"),
        {"status": "fail", "kinds": ["value"], "variations": ["plain"]},
        {"status": "fail", "kinds": ["shape"], "variations": ["a=b"], "counterexample": '"\n\x1b'},
    ]
)
# Mostly alike, so that patterns arise.
grids = st.builds(
    lambda usual, others: dict.fromkeys(GRID, usual) | others | {"histc/a": "pass"},
    outcomes,
    st.dictionaries(st.sampled_from(GRID), outcomes, max_size=4),
)
runs = st.sampled_from([{}, {}, {"seed": 1}, {"level": "smoke"}, {"filters": ["-k v"]}])


@quick
@given(st.lists(st.tuples(grids, runs), min_size=1, max_size=4))
def test_after_any_history_an_update_passes_and_settles(results_of, history):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "baseline.toml"
        for cases, run in history:
            results = results_of(cases, **run)
            assert finalize(results, path, update=True).findings == []
        text = path.read_text()
        assert finalize(results, path, update=True).update.endswith("is up to date")
        assert path.read_text() == text


def test_failures_are_grouped_under_patterns(results_of, baseline):
    cases = {name: "fail" if "s=a" in name else "pass" for name in GRID}
    finalize(results_of(cases), baseline, update=True)
    assert [entry.cases for entry in load_baseline(baseline).known] == [("cast/v[s=a,t=*]",)]


def test_a_filtered_run_writes_no_pattern(results_of, baseline):
    finalize(results_of(dict.fromkeys(GRID[:3], "fail"), filters=["-k a"]), baseline, update=True)
    assert load_baseline(baseline).known[0].cases == tuple(GRID[:3])


def test_a_pattern_that_a_filtered_run_cannot_expand_gains_an_exception(results_of, write_baseline):
    path = write_baseline('[[known]]\ncases = "cast/*"')
    results = results_of({GRID[0]: "pass"}, filters=["-k a"])
    assert finalize(results, path, update=True).passed
    expected = BaselineIndex(load_baseline(path), results.device, results.run)
    assert expected.entry(GRID[1]) and not expected.entry(GRID[0])


@pytest.mark.parametrize("run", [{"seed": 1}, {"level": "smoke"}])
def test_only_the_same_level_and_seed_drop_an_entry(results_of, baseline, run):
    finalize(results_of({"cast/a": "fail"}), baseline, update=True)
    finalize(results_of({"cast/a": "pass"}, **run), baseline, update=True)
    assert len(load_baseline(baseline).known) == 1
    finalize(results_of({"cast/a": "pass"}), baseline, update=True)
    assert load_baseline(baseline).known == ()


def test_what_the_run_did_not_cover_is_left_alone(results_of, baseline):
    finalize(results_of(dict.fromkeys([*GRID, "histc/a"], "fail")), baseline, update=True)
    finalize(results_of({GRID[0]: "pass"}, shard=(1, 9)), baseline, update=True)
    now = dict.fromkeys([*GRID, "histc/a"], "fail") | {GRID[0]: "pass"}
    assert finalize(results_of(now), baseline).passed


def test_a_partial_fix_tightens_the_entry(results_of, baseline):
    for variations in (["a=b", "c=d"], ["a=b"]):
        cases = {"cast/a": {"status": "fail", "variations": variations}}
        finalize(results_of(cases), baseline, update=True)
    assert load_baseline(baseline).known[0].variations == ("a=b",)


@pytest.fixture
def sample(samples, baseline):
    shutil.copy(samples / "baseline-1.toml", baseline)
    return read_results(samples / "results-1.json")


def test_an_update_with_no_news_changes_no_byte(sample, baseline):
    released = baseline.read_text()
    assert finalize(sample, baseline, update=True).passed
    before = baseline.read_text()
    added = 'passed = [\n    "bincount/counts[dtype=int8]",\n]\n'
    assert before.replace('harness = "0.1.0"\n', "") == released + added
    assert finalize(sample, baseline, update=True).update.endswith("is up to date")
    assert baseline.read_text() == before


def test_a_fix_removes_one_line(sample, baseline):
    before = baseline.read_text()
    sample.cases[2].status = "pass"
    finalize(sample, baseline, update=True)
    fixed = before.replace('    "bincount/counts[dtype=uint8]",\n', "")
    unsigned = baseline.read_text().replace('harness = "0.1.0"\n', "")
    assert unsigned.partition("passed = ")[0] == fixed


def test_a_dropped_entry_takes_only_its_own_comments(sample, baseline):
    sample.cases[0].status = sample.cases[2].status = "pass"
    finalize(sample, baseline, update=True)
    text = baseline.read_text()
    assert "contiguous" not in text
    assert text.startswith("# Reviewed") and "is replaced.\n[[known]]" in text


def test_a_comment_with_quotes_stays_with_its_entry(results_of, write_baseline):
    path = write_baseline(
        '[[known]]\ncases = "cast/a"\n\n# Was """odd""".\n[[known]]\ncases = "cast/b"\n'
    )
    finalize(results_of({"cast/a": "pass", "cast/b": "fail"}), path, update=True)
    assert '# Was """odd""".\n[[known]]' in path.read_text()


def test_a_changed_failure_keeps_its_reason_and_comment(sample, baseline):
    sample.cases[0].kinds = sample.cases[2].kinds = ["shape"]
    finalize(sample, baseline, update=True)
    entry = load_baseline(baseline).known[0]
    assert (entry.kinds, entry.reason) == (("shape",), "Strides are ignored.")
    assert "contiguous.\n[[known]]" in baseline.read_text()


@pytest.mark.parametrize("quotes", ['"""', "'''"])
def test_a_header_or_a_comment_inside_a_reason_is_just_text(results_of, write_baseline, quotes):
    reason = f"{quotes}\n[[known]]\n# x{quotes}"
    path = write_baseline(f'[[known]]\ncases = "cast/a"\nreason = {reason}\n[inventory.cast]\n')
    finalize(results_of({"cast/a": "crash", "cast/b": "fail"}), path, update=True)
    assert [entry.reason for entry in load_baseline(path).known] == ["[[known]]\n# x", ""]


@pytest.mark.parametrize("text", ["[[known]\n", 'known = [{ cases = "cast/a" }]'])
def test_a_file_that_cannot_be_updated_is_never_overwritten(results_of, write_baseline, text):
    path = write_baseline(text)
    before = path.read_text()
    with pytest.raises(SetupError):
        finalize(results_of({"cast/a": "fail"}), path, update=True)
    assert path.read_text() == before


def test_in_a_suite_of_many_ops_each_failing_op_gets_an_entry(results_of, baseline):
    def update(**statuses):
        cases = {
            f"opinfo/{test}[op={op}]": {"status": status, "params": {"op": op}}
            for op, (status, tests) in statuses.items()
            for test in tests
        }
        assert finalize(results_of(cases), baseline, update=True).passed
        return [len(entry.cases) for entry in load_baseline(baseline).known]

    refused = {"fft": ("unsupported", "a"), "svd": ("unsupported", "a")}
    assert update(add=("fail", "a"), mul=("fail", "a"), **refused) == [1, 2, 1]
    assert update(add=("fail", "a"), mul=("fail", "ab"), **refused) == [1, 2, 2]
