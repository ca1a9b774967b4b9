import pytest
from msgspec.structs import replace

from conformance.formats.results import STATUSES, AtenOps, Case, DeviceInfo, Failure, Results, Run
from conformance.reports import markdown, terminal
from conformance.reports.coverage import coverage, lines

OPS = AtenOps(core=["add", "mul", "sym_size"], other=["erf"], left_out={"sym_size": "no kernel"})


def case(status="pass", **aten):
    """If it fails, its first op is seen to be at fault."""
    failure = Failure(kernels=[*aten][:1]) if status in ("fail", "flaky") else None
    case_id = f"a/{status}[{','.join(aten)}]"
    return Case(id=case_id, suite="a", op="a", status=status, aten_ops=aten, failure=failure)


def entry(name, status, checks=0, test="samples", **fields):
    fields |= {"status": status, "checks": checks, "params": {"op": name}}
    return Case(id=f"opinfo/{test}[op={name}]", suite="opinfo", op="shared", **fields)


def run_of(*cases, **run):
    device = DeviceInfo(name="npu", emulated=False)
    return Results(device=device, run=Run(all_aten_ops=OPS, **run), cases=list(cases))


def groups(scope):
    every = {"judged": scope.judged} | scope.of_those | scope.gaps
    return {label: " ".join(names) for label, names in every.items() if names}


@pytest.mark.parametrize("status", STATUSES)
def test_only_a_case_with_a_result_judges_an_op(status):
    core, _ = coverage(run_of(case(status, add="native"))).scopes
    assert ("add" in core.judged) == (status in ("pass", "deviation", "fail", "flaky"))
    assert ("add" in core.of_those["with a failure"]) == (status in ("fail", "flaky"))


def test_one_fallback_settles_where_an_op_ran_and_a_call_that_was_not_seen_does_not():
    results = run_of(
        case(add="fallback", mul="native", erf="unknown", not_in_this_torch="native"),
        case("fail", add="native", mul="unknown"),
        case("unsupported", mul="fallback"),
    )
    core, every = coverage(results).scopes
    assert (core.share, every.share) == ("2 of 3 Core ATen ops", "3 of 4 ATen ops")
    assert groups(every) == {
        "judged": "add erf mul",
        "ran natively": "mul",
        "fell back": "add",
        "could not be told": "erf",
        "with a failure": "add",
        "left out": "sym_size",
    }


def test_a_call_that_was_seen_outweighs_the_list_of_ops_left_out():
    core, _ = coverage(run_of(case(sym_size="native"))).scopes
    assert core.gaps == {"left out": {}, "not reached": {"add": "", "mul": ""}}


def test_each_opinfo_entry_is_judged_or_has_its_reason():
    *_, opinfo = coverage(
        run_of(
            entry("abs", "skipped", test="gradients"),
            entry("abs", "pass", 2),
            entry("div.floor", "fail", 1),
            entry("normal", "skipped", test="left_out", message="it is random"),
            entry("fft", "unsupported", excuse="no FFT"),
            entry("fft", "skipped", message="no sample"),
            entry("triu", "crash", 3),
            entry("dropout", "pass"),
        )
    ).scopes
    assert opinfo.share == "2 of 6 OpInfo entries"
    assert opinfo.of_those == {"with a failure": {"div.floor": ""}}
    assert opinfo.gaps == {
        "left out": {"normal": "it is random"},
        "not judged": {
            "dropout": "no check was made",
            "fft": "skipped: no sample; unsupported: no FFT",
            "triu": "crash",
        },
    }


@pytest.mark.parametrize(
    "run",
    [
        {"filters": ["--op=add"]},
        {"shard": (1, 2)},
        {"suites": ["opinfo"]},
        {"incomplete": "interrupted"},
        {"selected": 2},
    ],
)
def test_a_partial_run_says_that_its_coverage_is(run):
    assert lines(run_of(case(), **run))[0].startswith("Partial coverage: ")


def test_both_summaries_give_the_coverage_unless_only_core_suites_ran():
    results = run_of(case("fail", add="fallback"))
    due = [
        "Coverage by 1 suite: judged 1 of 3 Core ATen ops, 1 of 4 ATen ops.",
        "Core ATen ops: 1 judged (1 fell back, 1 with a failure), 1 left out, 1 not reached.",
    ]
    core_only = replace(results, run=Run())
    for render in (terminal.footer, markdown.render):
        assert all(line in render(results) for line in due)
        assert "overage" not in str(render(core_only))


def test_a_failure_counts_for_its_kernel_even_if_no_call_returned():
    blamed = Failure(kernels=["mul"])
    results = run_of(
        case(mul="native"),
        replace(case("fail", mul="unknown", add="native"), failure=blamed),
        replace(case("fail"), op="erf"),
    )
    assert groups(coverage(results).scopes[1]) == {
        "judged": "add erf mul",
        "ran natively": "add mul",
        "could not be told": "erf",
        "with a failure": "mul",
        "probably with a failure": "erf",
        "left out": "sym_size",
    }


def test_an_op_that_is_refused_or_crashes_was_reached():
    results = run_of(replace(case("unsupported"), op="add"), replace(case("crash"), op="mul"))
    gaps = coverage(results).scopes[1].gaps
    assert gaps["not judged"] == {"add": "unsupported: not declared", "mul": "crash"}
    assert gaps["not reached"] == {"erf": ""}


def test_a_failure_marks_its_culprit_and_not_the_op_that_called_it():
    missing = Failure(kind="unexpected error", detail="RuntimeError: no aten::mul", kernels=["erf"])
    results = run_of(replace(case("fail", erf="native", add="native"), op="erf", failure=missing))
    assert groups(coverage(results).scopes[1])["with a failure"] == "mul"


def test_a_contract_is_not_the_aten_op_of_the_same_name():
    params = {"aspect": "plain", "dtype": "float32"}
    results = run_of(replace(case("fail", add="native"), op="add", params=params))
    assert not coverage(results).scopes[1].judged
