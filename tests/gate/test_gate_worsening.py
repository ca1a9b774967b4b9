"""A baseline holds a device to how well each case worked, and to how badly each failed."""

import pytest

from conformance.errors import SetupError
from conformance.formats.results import FailingVariation, Severity
from conformance.gate import finalize, load_baseline
from conformance.gate.diff import changes

NOW = "0.3.0"
MILD = Severity(checks=0.2, elements=0.01, error=-4)


def failing(severity=MILD, status="fail", **variations):
    """Each keyword is a variation, with its kind."""
    listed = variations or {"plain": "value"}
    return {
        "status": status,
        "severity": severity,
        "kinds": sorted(set(listed.values())),
        "variations": sorted(listed),
        "failing": [FailingVariation(name=n, kinds=[kind]) for n, kind in listed.items()],
    }


@pytest.fixture
def gate_after(results_of, baseline):
    def gate(before, now, **run):
        finalize(
            results_of({"cast/a": before, "cast/b": "pass"}, harness=NOW), baseline, update=True
        )
        return finalize(results_of({"cast/a": now, "cast/b": "pass"}, harness=NOW, **run), baseline)

    return gate


@pytest.mark.parametrize(
    ("now", "is_worse", "is_worse_at_another_seed"),
    [
        (Severity(checks=0.3, elements=0.05, error=-3), False, False),
        (Severity(checks=0.01, elements=0.001, error=-7), False, False),
        (Severity(checks=0.6, elements=0.01, error=-4), True, False),
        (Severity(checks=0.2, elements=0.2, error=-4), True, False),
        (Severity(checks=0.2, elements=1.0, error=-4), True, True),
        (Severity(checks=0.2, elements=0.01, error=0), True, True),
        (Severity(checks=0.2, elements=0.01, error=-4, refused=1), True, True),
    ],
)
def test_a_clear_worsening_is_a_finding_and_noise_is_not(
    gate_after, now, is_worse, is_worse_at_another_seed
):
    for seed, expected in ((0, is_worse), (1, is_worse_at_another_seed)):
        findings = gate_after(failing(), failing(now), seed=seed).findings
        assert [finding.category for finding in findings] == ["worse failure"] * expected


def test_noise_leaves_the_file_alone_and_a_clear_gain_is_kept(results_of, baseline):
    def update(severity):
        finalize(results_of({"cast/a": failing(severity)}, harness=NOW), baseline, update=True)
        return baseline.read_text()

    first = update(MILD)
    assert '{ case = "cast/a", checks = 0.2, elements = 0.01, error = -4 }' in first
    assert update(Severity(checks=0.25, elements=0.02, error=-4)) == first
    assert "error = -7" in update(Severity(checks=0.2, elements=0.01, error=-7))


def test_an_entry_that_a_person_wrote_needs_no_severity(results_of, write_baseline):
    path = write_baseline(
        '[[known]]\ncases = ["cast/a"]\nkinds = ["value"]\nvariations = ["plain"]'
    )

    def gate(case, **run):
        return finalize(results_of({"cast/a": case}, harness=NOW, **run), path)

    assert gate(failing(Severity(checks=1, elements=1, error=0))).passed
    reseeded = gate(failing(plain="dtype"), seed=1)
    assert (reseeded.passed, "now dtype" in reseeded.warnings[0]) == (True, True)
    assert not gate(failing(plain="value", older="value")).passed


@pytest.fixture(params=["0.1.0", "0.2.0"])
def of_an_older_release(request, write_baseline):
    """Its inventory has three cases. The first release signed no entry, and kept no standings."""
    is_first = request.param == "0.1.0"
    entry = '[[known]]\ncases = ["cast/a"]\nkinds = ["value"]\nvariations = ["strided"]\n'
    inventory = '[inventory.cast]\nsmoke = ["cast/{a|b|c}"]\n'
    if is_first:
        return write_baseline(entry + inventory)
    return write_baseline(f'{entry}harness = "0.2.0"\n{inventory}passed = ["cast/{{b|c}}"]')


@pytest.mark.parametrize(
    "cases",
    [
        {"cast/a": failing(strided="value", newer="shape")},
        {"cast/a": "pass"},
        {"cast/a": failing(strided="value"), "cast/b": failing(strided="value")},
    ],
    ids=["a new variation fails", "a listed one is not picked", "it is picked for another case"],
)
def test_other_picks_than_an_older_releases_are_a_warning_until_an_update(
    results_of, of_an_older_release, cases
):
    def gate(cases, **options):
        results = results_of({"cast/b": "pass", "cast/c": "pass"} | cases, harness=NOW)
        return finalize(results, of_an_older_release, **options)

    assert (gate(cases).passed, len(gate(cases).warnings)) == (True, 1)
    assert not gate(cases, update=True).warnings
    assert {entry.harness for entry in load_baseline(of_an_older_release).known} <= {NOW}
    assert not gate(cases | {"cast/c": failing(strided="value")}).passed


@pytest.mark.parametrize(
    "cases",
    [
        {"cast/a": failing(strided="shape")},
        {"cast/b": failing(plain="value")},
        {"cast/b": failing(offset="value")},
        {"cast/b": failing(strided="dtype")},
    ],
)
def test_an_older_releases_baseline_accepts_no_other_bug(results_of, of_an_older_release, cases):
    before = {"cast/a": failing(strided="value"), "cast/b": "pass", "cast/c": "pass"}
    assert not finalize(results_of(before | cases, harness=NOW), of_an_older_release).passed


def test_a_flaky_entry_hides_no_steady_failure(gate_after):
    rare = failing(Severity(checks=0.02), "flaky", strided="not repeatable")
    assert gate_after(rare, failing(Severity(checks=0.03), strided="value")).passed
    assert not gate_after(rare, failing(Severity(checks=0.03), offset="value")).passed
    assert not gate_after(rare, failing(Severity(checks=0.9), strided="value")).passed
    assert "listed as flaky, and passed" in gate_after(rare, "pass").warnings[0]


STATES = {
    "pass": "pass",
    "deviation": "deviation",
    "partly refused": {"status": "pass", "refused": {"no": 1}},
    "excused": {"status": "unsupported", "excuse": "declared"},
    "undeclared": "unsupported",
    "partly undeclared": {"status": "unsupported", "checks": 5, "severity": Severity(refused=1)},
    "more undeclared": {"status": "unsupported", "checks": 2, "severity": Severity(refused=4)},
    "wholly undeclared": {"status": "unsupported", "refused": {"no": 9}},
    "mild": failing(),
    "grave": failing(Severity(checks=1, elements=1, error=0)),
    "other kind": failing(plain="shape"),
    "flaky": failing(status="flaky"),
    "crash": "crash",
    "skipped": "skipped",
}


@pytest.mark.parametrize(
    ("before", "now"),
    [
        ("pass", "deviation"),
        ("pass", "partly refused"),
        ("deviation", "excused"),
        ("partly refused", "excused"),
        ("partly undeclared", "more undeclared"),
        ("partly undeclared", "wholly undeclared"),
    ],
)
def test_what_worked_must_still_work(gate_after, before, now):
    assert not gate_after(STATES[before], STATES[now]).passed


@pytest.mark.parametrize("before", STATES)
def test_the_gate_and_diff_agree(results_of, baseline, before):
    old = results_of({"cast/a": STATES[before], "cast/b": "pass"}, harness=NOW)
    finalize(old, baseline, update=True)
    for now in STATES.values():
        for seed in (0, 1):
            new = results_of({"cast/a": now, "cast/b": "pass"}, harness=NOW, seed=seed)
            findings = [
                f for f in finalize(new, baseline).findings if f.category != "unexpected pass"
            ]
            regressions = [c for c in changes(old, new) if c.direction == "regression"]
            assert [f.case for f in findings] == [c.case for c in regressions], now


def test_an_inventory_of_long_ids_is_refused_before_it_is_expanded(write_baseline):
    line = "cast/" + "x" * 10_000 + "{a|b}" * 20
    with pytest.raises(SetupError, match="more than the limit of 200,000,000 characters"):
        load_baseline(write_baseline(f'[inventory.cast]\nsmoke = ["{line}"]'))
