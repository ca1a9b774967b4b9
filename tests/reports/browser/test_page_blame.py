"""Every view gives one answer on blame, and a case shows only what its results hold."""

import pytest
from playwright.sync_api import expect

from conformance.formats.results import AtenOps, DeviceInfo, Element, Failure, Results, Run

CASES = ".case .name code"
FLOAT32 = {"dtype": "float32"}
OPS = ["_softmax", "add", "as_strided", "index_select", "linear", "logical_and", "split", "std"]
IN_THE_CHECK = "The error came in the aliasing check, which writes to each result with `copy_`"


@pytest.fixture(scope="module")
def lazy(publish, case):
    """It is shaped after a run on PyTorch's lazy backend."""

    def failing(name, op, reached=(), status="fail", **failure):
        ops = dict.fromkeys(reached, "native")
        return case(name, status, op=op, aten_ops=ops, failure=Failure(**failure))

    error = {"kind": "unexpected error", "detail": "RuntimeError: aten::as_strided is missing"}
    program = {"kind": "unexpected error", "detail": "no lazy tensor", "diagnosis": IN_THE_CHECK}
    elements = [Element([0], "0.0", "-4e-06", "4e-06", False)]
    elements += [Element([1], "1.0", "0.8999907374382019", "0.900009274482727", True)]
    statistics = {"kind": "value", "dtype": "float32", "elements": elements}
    cases = [
        *(failing(f"opinfo/softmax{n}", "_softmax", ["_softmax"], **error) for n in range(4)),
        failing("programs/batch", "programs", ["index_select"], kernels=["split"], **program),
        failing("training/forward_mode", "linear", status="crash", signal="SIGSEGV"),
        failing("opinfo/std", "std", kind="shape", detail="the shape is ()", kernels=["std"]),
        failing("opinfo/std_a", "std", kind="value", detail="`out` is 1", kernels=["std"]),
        failing("opinfo/std_b", "std", kind="value", detail="`out` is 2", kernels=["std"]),
        failing("norms/statistics", "batch_norm", detail="it is -2.5e-07", **statistics),
        case("histc/edges", "deviation", FLOAT32),
        *(case(f"bucketize/rows{n}") for n in range(2)),
        case("bucketize/rare", "unsupported", excuse="declared"),
        *(case(f"histc/bins{n}", "unsupported", FLOAT32, excuse="declared") for n in range(17)),
        case("opinfo/and", op="logical_and", aten_ops={"logical_and": "unknown"}),
        case("opinfo/add", op="add", aten_ops={"add": "native"}),
        case("opinfo/add_unseen", op="add", aten_ops={"add": "unknown"}),
    ]
    device = DeviceInfo(name="lazy", emulated=False)
    return publish(Results(device=device, run=Run(all_aten_ops=AtenOps(core=OPS)), cases=cases))


def names_under(page, label):
    group = page.locator(".coverage").first.locator(
        ".names", has=page.get_by_text(label, exact=True)
    )
    group.locator("summary").click()
    return group.get_by_role("link")


def test_coverage_marks_the_culprits_and_no_other_op_of_their_cases(visit, lazy):
    page = visit(lazy, "#view=coverage")
    expect(names_under(page, "with a failure")).to_have_text(["as_strided", "split", "std"])


def test_a_program_goes_to_the_kernel_of_what_it_shrank_to(visit, lazy):
    page = visit(lazy, "#view=cases&culprit=split")
    expect(page.locator(CASES)).to_have_text("programs/batch")
    expect(page.locator(".facts")).to_contain_text(IN_THE_CHECK.replace("`", ""))
    expect(page.locator(".culprit", has_text="index_select")).to_have_count(0)


def test_a_guess_is_marked_wherever_it_shows(visit, lazy):
    page = visit(lazy, "#view=failures&status=crash")
    expect(page.locator(".culprit h3", has_text="linear")).to_contain_text("probably linear")
    expect(page.locator(".cause > summary")).to_contain_text("Culprit: probably linear")
    expect(page.locator(".facts")).to_contain_text("Culpritprobably linear")


def test_a_culprit_s_example_shows_its_symptom(visit, lazy):
    page = visit(lazy, "#view=cases&case=opinfo/std_a")
    culprit = page.locator(".culprit", has=page.locator("h3", has_text="std"))
    expect(culprit).to_contain_text("wrong values, among other symptoms")
    expect(culprit.locator("pre")).to_contain_text("is 1")
    expect(page.locator(".facts")).to_contain_text("Resultout is 1")


def test_the_error_in_ulp_and_its_bound_are_of_one_wrong_element(visit, lazy):
    page = visit(lazy, "#view=cases&case=norms/statistics")
    expect(page.locator("figcaption")).to_contain_text("up to 1.7e+6 ulp, where 156 is allowed")


def test_a_deviation_does_not_hide_the_refusals_of_its_cell(visit, lazy):
    page = visit(lazy)
    expect(page.get_by_label("bucketize, none")).to_have_text("2/3")
    cell = page.get_by_label("histc, float32")
    expect(cell).to_contain_class("unsupported")
    expect(cell).to_have_text("17/18")


def test_only_an_op_that_was_never_seen_to_run_has_an_unknown_place(visit, lazy, open_view):
    page = visit(lazy)
    expect(page.get_by_label("add, none: 2 pass", exact=True)).to_be_visible()
    page.get_by_label("logical_and, none: 1 pass in an unknown place").click()
    expect(page.locator(".facts")).to_contain_text("Where it ranUnknown for logical_and")
    open_view(page, "coverage")
    expect(names_under(page, "ran natively")).to_have_text(["_softmax", "add", "index_select"])


def test_a_phone_shows_the_first_culprit_and_keeps_each_number_whole(visit, lazy):
    page = visit(lazy, viewport={"width": 360, "height": 740})
    expect(page.locator(".culprit h3").first).to_be_in_viewport()
    page.evaluate("location.hash = 'view=cases&case=norms/statistics'")
    numbers = page.locator(".case .number")
    expect(numbers).to_have_text(["-2.5e-07", "-4e-06", "4e-06", "1.7e+6"])
    expect(numbers.first).to_have_css("white-space", "nowrap")
    assert page.get_by_role("button", name="Copy command").bounding_box()["height"] >= 44
