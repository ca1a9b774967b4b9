from importlib import import_module

import msgspec
import pytest

from conformance.declarations import Declarations, Tolerance, Unsupported
from conformance.devices import torch_private
from conformance.errors import SetupError
from conformance.formats.results import DEFAULT_SUITES, Policy
from conformance.gate import Baseline, BaselineIndex, evaluate_run, finalize, load_baseline
from conformance.reports import read_results

CASES = {
    "cast/a": "pass",
    "cast/b": "fail",
    "cast/c": {"status": "pass", "level": "standard"},
    "histc/d": "pass",
}


def found(gate):
    return [(finding.category, finding.case) for finding in gate.findings]


def without(*ids):
    return {key: value for key, value in CASES.items() if key not in ids}


@pytest.fixture
def recorded(results_of, baseline):
    finalize(results_of(CASES), baseline, update=True)
    return load_baseline(baseline)


@pytest.mark.parametrize(
    ("cases", "run", "category"),
    [
        ({}, {}, "nothing judged"),
        ({"a/b": "skipped", "a/c": {"status": "unsupported", "excuse": "x"}}, {}, "nothing judged"),
        ({"a/b": "pass"}, {"selected": 2}, "incomplete"),
        ({"a/b": "pass"}, {"incomplete": "interrupted"}, "incomplete"),
    ],
)
def test_a_run_that_proves_nothing_fails_and_updates_nothing(
    results_of, baseline, cases, run, category
):
    gate = finalize(results_of(cases, **run), baseline, update=True)
    assert (gate.passed, found(gate), gate.score) == (False, [(category, "")], None)
    assert not baseline.exists()


def test_names_what_vanished_was_skipped_or_is_new(results_of, recorded):
    cases = without("cast/a") | {"cast/c": "skipped", "cast/e": "fail", "histc/d": "fail"}
    assert found(evaluate_run(results_of(cases), recorded)) == [
        ("new failure", "histc/d"),
        ("failure in a new case", "cast/e"),
        ("vanished", "cast/a"),
        ("became skipped", "cast/c"),
    ]


@pytest.mark.parametrize(
    ("cases", "run"),
    [
        (without("cast/b"), {"filters": ["-k not b"]}),
        (without("cast/b"), {"shard": (1, 2)}),
        ({"histc/d": "pass"}, {"suites": ["histc"]}),
        (without("cast/c") | {"cast/b": "pass"}, {"level": "smoke"}),
        (CASES | {"cast/b": "pass"}, {"seed": 1}),
    ],
)
def test_a_narrower_or_different_run_raises_no_alarm(results_of, recorded, cases, run):
    gate = evaluate_run(results_of(cases, **run), recorded)
    assert (gate.findings, gate.warnings) == ([], [])


def test_a_baseline_taken_with_a_filter_notices_a_loss_under_that_filter(results_of, baseline):
    finalize(results_of(CASES, suites=[], filters=["mine/"]), baseline, update=True)
    gate = finalize(results_of(without("cast/a"), suites=[], filters=["mine/"]), baseline)
    assert found(gate) == [("vanished", "cast/a")]


def test_the_policy_adds_rules(results_of, recorded):
    results = results_of(
        CASES
        | {"cast/a": {"status": "pass", "aten_ops": {"_to_copy": "native", "stack": "fallback"}}}
    )
    assert evaluate_run(results, recorded).passed
    strict = evaluate_run(results, recorded, Policy(require_reasons=True, forbid_fallback=True))
    assert found(strict) == [("fallback", "cast/a"), ("no reason", "")]
    assert strict.findings[0].reason == "stack ran on the CPU"


def test_only_a_plain_pass_scores(results_of, recorded):
    assert evaluate_run(results_of(CASES), recorded).score == 0.75
    excused = {"status": "unsupported", "excuse": "declared"}
    tolerated = {"status": "pass", "declared": {"tolerance: to": True}}
    for dodge in ("fail", "skipped", "deviation", excused, tolerated):
        assert evaluate_run(results_of(CASES | {"cast/b": dodge})).score == 0.75
    for partial in ({"filters": ["-k a"]}, {"shard": (1, 2)}, {"suites": ["cast"]}):
        assert evaluate_run(results_of(CASES, **partial)).score is None


def test_warns_of_untrue_declarations(results_of):
    first = {"status": "pass", "declared": {"never": False, "once": False, "unsupported: x": False}}
    second = {"status": "pass", "declared": {"once": True, "unsupported: x": True}}
    gate = evaluate_run(results_of({"a/1": first, "a/2": second}))
    assert gate.passed
    assert [warning.split("'")[1] for warning in gate.warnings] == ["never", "unsupported: x"]


CORE_OPS = ("bincount/bincount", "bucketize/bucketize", "cast/to", "device/add", "histc/histc")
ALL = {"suites": [*DEFAULT_SUITES, "opinfo"]}


@pytest.fixture
def warnings_of(results_of):
    def run_with(declarations, ids=(*CORE_OPS, "opinfo/sin"), **run):
        cases = {name: {"status": "pass", "op": name.partition("/")[2]} for name in ids}
        gate = evaluate_run(results_of(cases, {"declarations": declarations}, **run))
        assert [finding.category for finding in gate.findings] in ([], ["incomplete"])
        return gate.warnings

    return run_with


def lacking(*ops):
    return Declarations(unsupported=(Unsupported(ops=ops, reason="none"),))


@pytest.mark.parametrize(
    ("op", "meant", "run"),
    [
        ("hitsc", "histc", {}),
        ("HISTC", "histc", {"suites": ["histc"]}),
        ("bucketise", "bucketize", {"filters": ["-k b"]}),
        ("sinn", "sin", ALL),
    ],
)
def test_warns_of_a_misspelt_op(warnings_of, op, meant, run):
    warning = f"the declared op '{op}' matches no case. Did you mean '{meant}'?"
    tolerant = Declarations(tolerances=(Tolerance(ops=(op, "to"), ulp=1, reason="loose"),))
    for declarations in (lacking(op), tolerant, lacking(op) + tolerant):
        assert warnings_of(declarations, **run) == [warning]


@pytest.mark.parametrize(
    "narrowing",
    [
        {"filters": ["--op=sin"]},
        {"shard": (1, 2)},
        {"incomplete": "interrupted"},
        {"suites": [*DEFAULT_SUITES, "elementwise"]},
        {"suites": []},
    ],
)
def test_an_op_that_a_narrowed_run_left_out_is_not_misspelt(warnings_of, narrowing):
    assert warnings_of(lacking("sinh", "addr"), **ALL | narrowing) == []


def test_a_custom_op_or_one_that_opinfo_lacks_is_not_misspelt(warnings_of):
    declarations = lacking("npu_bincount", "fused_moe", "copy")
    assert warnings_of(declarations, [*CORE_OPS, "opinfo/t_copy"], **ALL) == []


def test_no_correct_name_is_taken_for_a_misspelt_core_op(warnings_of):
    aten = set(map(torch_private.name_of, torch_private.aten_overloads()))
    ids = (*CORE_OPS, "bucketize/searchsorted")
    assert warnings_of(lacking(*aten), ids) == []
    for device in ("npu", "cuda", "ipu"):
        declarations = import_module(f"conformance.devices.{device}.declarations").DECLARATIONS
        assert all(warnings_of(declarations, [name]) == [] for name in ids)


def test_warns_of_entries_that_match_nothing(results_of, write_baseline):
    path = write_baseline(
        '[[known]]\ncases = ["cast/b", "cast/gone*", "csat/b"]\n'
        '[[known]]\ncases = "cast/a"\nwhen = { drivr = "1" }\n'
        '[inventory.cast]\nsmoke = "cast/a"'
    )
    gone, misspelt, condition = finalize(results_of(CASES), path).warnings
    assert "cast/gone*" in gone and "csat/b" in misspelt and "drivr" in condition


@pytest.mark.parametrize("device", [{"emulated": True}, {"name": "cuda"}])
def test_refuses_a_baseline_for_another_device(results_of, recorded, device):
    with pytest.raises(SetupError, match="the baseline is for a real npu"):
        evaluate_run(results_of(CASES, device), recorded)


@pytest.mark.parametrize(
    ("chip", "driver", "runs"),
    [("model910", "23.0.RC3", False), ("Model910", "24.1.0", True), ("Model8", "23.0", True)],
)
def test_a_worker_can_look_up_a_case_before_it_runs(samples, chip, driver, runs):
    sent = msgspec.to_builtins(load_baseline(samples / "baseline-1.toml"))
    results = read_results(samples / "results-1.json")
    results.device.chip, results.device.versions["driver"] = chip, driver
    expected = BaselineIndex(msgspec.convert(sent, Baseline), results.device, results.run)
    assert (expected.entry("histc/huge[dtype=float32]") is None) == runs
    assert expected.entry("bincount/any_input").counterexamples == {
        "bincount/any_input": "x=[0, 1]"
    }
    assert expected.entry("bincount/counts[dtype=int8]") is None


@pytest.mark.parametrize(
    ("declared", "op"),
    [("gelu", "nn.functional.gelu"), ("linalg_det", "linalg.det"), ("uniform", "uniform_")],
)
def test_a_declared_op_may_go_by_either_name(warnings_of, declared, op):
    (gap,) = lacking(declared).unsupported
    assert gap.covers(op, {"float32"})
    assert not gap.covers(f"{op}2", {"float32"})
    assert warnings_of(lacking(declared), [f"opinfo/{op}"], **ALL) == []


def test_declaring_copy_covers_casts():
    (gap,) = lacking("aten::copy_").unsupported
    assert gap.covers("to", {"float32"})
