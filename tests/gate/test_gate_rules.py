from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conformance.formats.results import FAILING, STATUSES, Case
from conformance.gate import Entry
from conformance.gate.baseline import ListedStatus
from conformance.gate.rules import Context, classify_case

quick = settings(derandomize=True, database=None, deadline=None, max_examples=150)
kinds = st.lists(st.sampled_from(["value", "shape"]), unique=True)
variations = st.lists(st.sampled_from(["plain", "a=b", "a=b+c=d"]), unique=True)
contexts = st.builds(Context, st.booleans(), st.none() | st.booleans(), st.none())


def case(status, **fields):
    return Case(id="s/t", suite="s", op="s", status=status, **fields)


def entry(**fields):
    return Entry(cases=("s/t",), **fields)


def cases(statuses=STATUSES):
    return st.builds(case, st.sampled_from(statuses), kinds=kinds, variations=variations)


entries = st.builds(
    entry,
    outcome=st.sampled_from(get_args(ListedStatus)),
    kinds=kinds.map(tuple),
    variations=variations.map(tuple),
)


@quick
@given(cases(FAILING), st.none() | entries, contexts)
def test_a_failure_passes_only_if_its_outcome_is_listed(case, entry, context):
    listed = entry and (entry.outcome, case.status) in {(case.status,) * 2, ("flaky", "fail")}
    assert listed or not classify_case(case, entry, context).passes


@quick
@given(cases(FAILING), contexts)
def test_a_failure_is_known_to_an_entry_made_from_it(case, context):
    own = entry(outcome=case.status, kinds=tuple(case.kinds), variations=tuple(case.variations))
    assert classify_case(case, own, context).category == "known"


@quick
@given(cases(), entries, st.none() | st.booleans())
def test_other_inputs_are_never_judged_more_harshly(case, entry, inventoried):
    other = classify_case(case, entry, Context(False, inventoried))
    assert other.category not in ("unexpected pass", "changed kind", "new variation")
    assert other.passes or not classify_case(case, entry, Context(True, inventoried)).passes


@quick
@given(cases(["pass", "deviation", "fail", "flaky"]), contexts)
def test_a_flaky_entry_accepts_a_pass_or_a_failure(case, context):
    assert classify_case(case, entry(outcome="flaky", kinds=("dtype",)), context).passes


@pytest.mark.parametrize(
    ("result", "listed", "category"),
    [
        (case("pass"), entry(), "unexpected pass"),
        (case("crash"), entry(), "changed outcome"),
        (case("crash"), entry(outcome="flaky"), "changed outcome"),
        (case("fail", kinds=["shape", "value"]), entry(kinds=("value",)), "changed kind"),
        (case("fail", variations=["a=b", "c=d"]), entry(variations=("a=b",)), "new variation"),
        (case("fail", variations=["plain"]), entry(variations=("a=b",)), "new variation"),
        (case("fail", variations=["a=b+c=d"]), entry(variations=("a=b",)), "known"),
        (case("fail", variations=["a=b"]), entry(variations=("plain",)), "known"),
        (case("unsupported"), None, "undeclared unsupported"),
        (case("unsupported", excuse="declared"), None, "ok"),
        (case("unsupported"), entry(outcome="unsupported"), "known"),
        (case("skipped"), entry(), "became skipped"),
        (case("skipped"), entry(run=False, reason="hangs the host"), "known"),
    ],
)
def test_each_rule(result, listed, category):
    assert classify_case(result, listed, Context(inventoried=True)).category == category
