"""The errors that a case records, and what `conformance diff` and the export make of them."""

import csv
import gc
import io

import pytest
import torch
from msgspec.structs import replace

from conformance.cases.case_run import CaseRun, Conditions
from conformance.cli import main
from conformance.devices import Adapter
from conformance.formats.results import Case, DeviceInfo, Results, Run
from conformance.oracles.reference.tape import Tape
from conformance.reports import accuracy
from conformance.reports.storage import encode

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def case_of(function, reference, *, seed=0, make=lambda: (torch.rand(300) + 0.5,)):
    def test(device):
        device.check(function, *make(), reference=reference)

    name = reference.__name__
    case = Case(id=f"suite/{name}", suite="suite", op=name, status="skipped")
    adapter = Adapter(name="cpu", type="cpu", features=frozenset({"eager"}))
    running = CaseRun(case, adapter, Conditions(level="smoke", seed=seed, shrinks=False))
    running.run(lambda: test(running.device), test, {"device": running.device})
    return running.case


def moved(function, ulp, every=1):
    def kernel(x):
        result = function(x.double()).float().contiguous()
        result.view(-1).view(torch.int32)[::every] += ulp
        return result

    return kernel


def run_of(*cases, seed=0, **device):
    info = DeviceInfo(name="npu", emulated=False, **device)
    return Results(device=info, run=Run(seed=seed, selected=len(cases)), cases=list(cases))


@pytest.mark.parametrize(("ulp", "status"), [(0, "pass"), (8, "pass"), (5000, "fail")])
def test_the_figures_are_the_errors_that_a_kernel_was_given(ulp, status):
    case = case_of(moved(torch.exp, ulp), torch.exp)
    (figure,) = case.accuracy
    assert (case.status, figure.op, figure.dtype) == (status, "exp", "float32")
    assert figure.typical == pytest.approx(ulp, abs=0.5)
    assert figure.worst == pytest.approx(ulp + 0.5, abs=0.1, rel=0.01)
    assert (figure.worst <= figure.bound) == (status == "pass")


def test_an_ulp_is_that_of_the_results_dtype():
    case = case_of(lambda x: x.exp(), torch.exp, make=lambda: (torch.rand(300).bfloat16(),))
    (figure,) = case.accuracy
    assert figure.dtype == "bfloat16"
    assert 0.45 < figure.worst < 0.51


def test_exact_results_and_those_that_are_not_finite_have_no_figure():
    assert not case_of(lambda x: -x, torch.neg).accuracy
    assert not case_of(lambda x: x * torch.nan, torch.exp).accuracy


def test_diff_lists_a_kernel_that_moved_and_still_passes(tmp_path, capsys):
    sin = case_of(moved(torch.sin, 0), torch.sin)
    for name, ulp in ("old", 0), ("new", 8):
        results = run_of(case_of(moved(torch.exp, ulp), torch.exp), sin)
        (tmp_path / name).write_bytes(encode(results))
    for files, title in (("old", "new"), "Less accurate"), (("new", "old"), "More accurate"):
        assert main(["diff", *(str(tmp_path / name) for name in files)]) == 0
        output = capsys.readouterr().out
        assert f"{title}:\n  exp in float32: typical " in output
        assert "sin in" not in output


def test_a_few_elements_that_moved_are_listed_on_the_same_inputs():
    old, new = (run_of(case_of(moved(torch.exp, ulp, every=100), torch.exp)) for ulp in (0, 8))
    assert [change.is_worse for change in accuracy.changes(old, new)] == [True]


@pytest.mark.parametrize("seed", range(4))
def test_another_seed_or_order_of_additions_is_noise(seed):
    def make():
        return torch.randn(40, 200), torch.randn(200, 40)

    def backwards(a, b):
        return a.flip(1) @ b.flip(0)

    old = run_of(case_of(lambda a, b: a @ b, torch.mm, make=make))
    new = run_of(case_of(backwards, torch.mm, make=make, seed=seed), seed=seed)
    assert old.cases[0].accuracy != new.cases[0].accuracy
    assert not accuracy.changes(old, new)


def test_a_case_that_moved_is_listed_though_a_larger_one_did_not():
    def run(ulp, seed):
        small = case_of(moved(torch.exp, ulp), torch.exp, seed=seed)
        large = case_of(moved(torch.exp, 0), torch.exp, seed=seed)
        large.accuracy = [replace(large.accuracy[0], samples=10**5)]
        return run_of(small, replace(large, id="suite/large"), seed=seed)

    (change,) = accuracy.changes(run(0, seed=0), run(8, seed=1))
    assert (change.is_worse, change.new.worst_case, round(change.new.typical)) == (
        True,
        "suite/exp",
        8,
    )
    assert not accuracy.changes(run(0, seed=0), run(0, seed=1))


def test_a_result_that_is_only_rounding_error_has_no_figure():
    def deviations(x):
        return (x - x.mean(1, keepdim=True)).sum(1)

    case = case_of(deviations, deviations, make=lambda: (torch.rand(100, 7),))
    assert (case.status, case.accuracy) == ("pass", [])


def test_a_case_that_only_one_run_has_changes_nothing():
    good, bad = (case_of(moved(torch.exp, ulp), torch.exp) for ulp in (0, 8))
    assert not accuracy.changes(run_of(good), run_of(good, replace(bad, id="suite/other")))


def test_the_export_has_a_line_for_each_op_dtype_and_run():
    good, bad = (case_of(moved(torch.exp, ulp), torch.exp) for ulp in (0, 5000))
    runs = [run_of(good, replace(bad, id="suite/bad"), chip="=A1"), run_of(), run_of(good)]
    first, last = csv.DictReader(io.StringIO(accuracy.as_csv(runs)))
    assert (first["op"], first["dtype"], first["chip"]) == ("exp", "float32", "'=A1")
    assert (first["worst_case"], first["cases"], first["failing_cases"]) == ("suite/bad", "2", "1")
    assert float(last["worst_ulp"]) <= 0.5 < float(last["bound_ulp"]) < float(first["worst_ulp"])


@pytest.mark.parametrize("function", [torch.mm, lambda a, b: (a @ b).round().max(0)])
def test_the_bounds_of_a_case_are_freed_with_no_help_from_the_collector(function):
    def tapes():
        return sum(type(each) is Tape for each in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = tapes()
        case = case_of(function, function, make=lambda: torch.randn(2, 40, 40))
        assert (case.status, tapes()) == ("pass", before)
    finally:
        gc.enable()
