import json

import pytest
from msgspec.structs import replace

from conformance.errors import abridged, in_brief, in_full
from conformance.formats.migration import migrate_results
from conformance.formats.results import (
    AtenOps,
    Case,
    Culprit,
    DeviceInfo,
    Failure,
    Gate,
    Known,
    Results,
    Run,
)
from conformance.reports import markdown, read_results, terminal, write_reports
from conformance.reports.causes import causes
from conformance.reports.culprits import culprits_of, headline, rank

OPS = AtenOps(other=["_make_dual", "add", "addr", "kron", "mul", "sigmoid", "view"])
NO_VIEW = "RuntimeError: The operator aten::view has no implementation"


def case(name, *kernels, status="fail", detail="", **fields):
    kind = "unexpected error" if detail else "value"
    blame = {"kernels" if len(kernels) == 1 else "suspects": list(kernels)}
    failure = Failure(kind=kind, call=f"torch.{name}(input)", detail=detail, **blame)
    op = name.partition("#")[0]
    return Case(id=f"a/{name}", suite="a", op=op, status=status, failure=failure, **fields)


def passing(name, *kernels):
    ops = dict.fromkeys(kernels, "native")
    return Case(id=f"a/{name}", suite="a", op=name, status="pass", aten_ops=ops)


def run_of(*cases, gate=None):
    device = DeviceInfo(name="npu", emulated=False)
    return Results(device=device, run=Run(all_aten_ops=OPS), cases=list(cases), gate=gate)


def ranking(*cases, **options):
    return [(culprit.op, culprit.cases) for culprit in rank(run_of(*cases, **options))]


def test_failures_gather_under_their_kernels_with_the_simplest_first():
    assert ranking(
        case("kron", "mul", aten_ops={"kron": "native", "mul": "native"}),
        case("sigmoid", "sigmoid"),
        case("addr", "add", "mul"),
        case("mul#2", "mul", variations=["input=strided"]),
        case("mul", "mul", variations=["plain"]),
    ) == [("mul", ["a/mul", "a/mul#2", "a/kron", "a/addr"]), ("sigmoid", ["a/sigmoid"])]


def test_with_no_direct_evidence_the_kernel_that_never_passes_is_a_guess():
    [culprit] = rank(run_of(case("outer", "add", "mul"), passing("x", "mul")))
    assert (culprit.op, culprit.is_confirmed) == ("add", False)


@pytest.mark.parametrize(
    "error",
    [
        "Expected all tensors to be on the same device, but found npu:1 and npu:0! (in aten::mul)",
        'Attempted to set the storage of a tensor to a storage on different device "npu:1"',
    ],
)
def test_a_kernel_that_refuses_operands_on_two_cards_is_only_a_guess(error):
    [culprit] = rank(run_of(case("mul", "mul", detail=f"RuntimeError: {error}")))
    assert headline(culprit).startswith("probably mul")


def test_one_missing_op_is_one_culprit_however_it_shows():
    [culprit] = rank(
        run_of(
            case("kron", "kron", detail=NO_VIEW, variations=["form=out"]),
            case("addr", "addr", detail=NO_VIEW, status="unsupported"),
            Case(id="a/old", suite="a", op="add", status="unsupported", message=NO_VIEW),
            case("mul", detail=NO_VIEW, status="unsupported", excuse="declared"),
            case("sigmoid", detail=NO_VIEW, status="error"),
        )
    )
    assert (culprit.op, culprit.error) == ("view", NO_VIEW)
    assert set(culprit.cases) == {"a/kron", "a/addr", "a/old"}


def test_a_crash_has_its_own_op_and_a_failure_outside_any_kernel_has_none():
    crash = Case(id="a/b", suite="a", op="sigmoid", status="crash")
    assert ranking(crash, case("pickling", detail="OSError")) == [("sigmoid", ["a/b"])]


def test_new_failures_go_before_known_ones():
    gate = Gate(passed=False, known=[Known(cases=["a/mul", "a/kron"])])
    cases = case("mul", "mul"), case("kron", "mul"), case("add", "add")
    assert [op for op, _ in ranking(*cases, gate=gate)] == ["add", "mul"]
    assert "mul" not in "".join(terminal.footer(run_of(*cases, gate=gate)))


def test_both_summaries_open_with_the_culprits():
    results = run_of(case("kron", "mul"), case("mul", "mul"))
    headline = "mul: wrong values. A fix should clear 2 cases"
    assert terminal.footer(results)[:2] == ["What to fix first:", f"  1. {headline}"]
    assert markdown.render(results).split("\n\n")[1:3] == [
        "### What to fix first",
        f"1. `{headline}`\n   - Simplest: `a/kron`\n   - Call: `torch.kron(input)`\n"
        "   - Also: `a/mul`",
    ]


def test_results_of_an_earlier_release_get_culprits(sample_path, tmp_path):
    old = read_results(sample_path)
    assert not old.culprits
    write_reports(old, tmp_path)
    written = json.loads((tmp_path / "results.json").read_text())["culprits"]
    assert "bincount" in [each["op"] for each in written] == [c.op for c in culprits_of(old)]
    assert culprits_of(replace(read_results(tmp_path), cases=[])) == []


@pytest.mark.parametrize(
    ("variations", "condition"),
    [
        (["form=empty_out", "form=out"], "the result goes to an existing tensor"),
        (["form=empty_out"], "`out` must be resized"),
    ],
)
def test_resizing_is_a_condition_only_if_another_out_works(variations, condition):
    [cause] = causes([case("add", variations=variations)], Gate(passed=False))
    assert cause.title == f"add: wrong values when {condition}"


@pytest.mark.parametrize(
    ("text", "brief"),
    [
        ("no kernel", "no kernel"),
        ("no kernel\nfor this dtype", "no kernel [...]"),
        ("x" * 400, "x" * 286 + " [...]"),
        ("It failed.\nTraceback:\nValueError: bad size\n", "It failed. [...] ValueError: bad size"),
    ],
)
def test_an_error_is_never_cut_without_a_sign(text, brief):
    assert in_brief(RuntimeError(text)) == f"RuntimeError: {brief}"
    assert in_full(RuntimeError(text)) == f"RuntimeError: {text.strip()}"


def test_a_huge_error_keeps_both_ends():
    kept = in_full(RuntimeError("first\n" + "frame\n" * 9999 + "KeyError: last"))
    assert len(kept) < 3100
    assert abridged(kept) == "RuntimeError: first [...] KeyError: last"


def test_no_kernel_is_blamed_for_a_program_whose_ops_pass_alone():
    program = case("program", "add", "mul")
    assert ranking(program)
    program.failure.is_between_ops = True
    assert ranking(program) == []


def test_an_op_of_a_case_s_other_calls_is_never_its_culprit():
    assert ranking(case("program", aten_ops={"add": "native"})) == []


def test_a_guess_is_marked_even_among_the_cases_of_a_sure_culprit():
    [culprit] = rank(run_of(case("addr", "add", "mul"), case("mul", "mul")))
    assert (culprit.is_confirmed, culprit.guessed) == (True, ["a/addr"])
    assert headline(culprit).endswith("2 cases (1 by a guess)")


@pytest.mark.parametrize(
    ("stack", "op"),
    [("", "sigmoid"), ('File "/lib/torch/predispatch.py", line 9 in _make_dual', "_make_dual")],
)
def test_a_crash_gives_only_a_guess(stack, op):
    crash = Case(id="a/b", suite="a", op="sigmoid", status="crash", failure=Failure(stack=stack))
    [culprit] = rank(run_of(crash))
    assert headline(culprit) == f"probably {op}: crashes. A fix may clear 1 case"


def test_an_audit_is_sure_of_the_call_that_crashed():
    failure = Failure(call="aten.mul.Tensor(self, other)")
    [culprit] = rank(run_of(Case(id="b", suite="audit", op="mul", status="crash", failure=failure)))
    assert (culprit.op, culprit.is_confirmed) == ("mul", True)


@pytest.mark.parametrize(
    ("control", "named"), [("copy=view", "probably as_strided:"), ("copy=transfer", "_to_copy:")]
)
def test_a_broken_view_is_only_a_guess_since_it_is_read_by_a_copy(control, named):
    [culprit] = rank(run_of(case("add", kinds=["broken copy"], variations=[control])))
    assert headline(culprit).startswith(named)


def test_an_earlier_release_s_culprit_is_a_guess_if_nothing_pointed_to_it():
    old = run_of(Case(id="a/b", suite="a", op="add", status="crash"), case("mul", "mul"))
    old.run.harness = "0.2.0"
    old.culprits = [Culprit(op=each.op, cases=[each.id], is_confirmed=True) for each in old.cases]
    assert [each.is_confirmed for each in migrate_results(old).culprits] == [False, True]


def test_the_example_shows_the_symptom_of_the_headline():
    cases = [case("mul", "mul"), case("mul#2", "mul"), case("mul#3", "mul")]
    cases[0].failure.kind = "shape"
    [culprit] = rank(run_of(*cases))
    assert (culprit.symptom, culprit.cases[0]) == ("wrong values, among other symptoms", "a/mul#2")


def test_two_functions_of_one_contract_are_two_culprits():
    params = {"aspect": "plain", "dtype": "float32"}
    cases = [case(f"add#{name}", "add", params=params) for name in ("fast", "slow")]
    assert [op for op, _ in ranking(*cases)] == ["add (a/add#fast)", "add (a/add#slow)"]
    assert len(causes(cases, Gate(passed=False))) == 2
