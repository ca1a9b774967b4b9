"""Finding a case and coming back to it: filters, the search, the keyboard, Back and reload."""

import re

import pytest
from playwright.sync_api import expect

from conformance.declarations import Declarations, Deviation
from conformance.formats.results import DeviceInfo, Results

CASES = ".case .name code"


def test_filters_live_in_the_link(visit, report):
    page = visit(report, "#view=cases")
    page.get_by_label("Status").select_option("failing")
    page.get_by_label("Suite", exact=True).select_option("cast")
    page.get_by_label("Dtype", exact=True).select_option("float16")
    expect(page.get_by_role("status")).to_have_text("6 matching cases")
    page.get_by_role("searchbox").fill("STRIDED values3")
    expect(page).to_have_url(re.compile("values3"))  # The search waits for typing to pause.

    again = visit(report, "#" + page.url.partition("#")[2])
    expect(again.locator(".case .name code")).to_have_text(
        "cast/values3[source=int8,target=float16]"
    )
    expect(again.get_by_role("searchbox")).to_have_value("STRIDED values3")
    again.get_by_role("link", name="Clear filters").click()
    expect(again.locator("[data-view=cases] .count")).to_have_text("87")


def test_a_nonsense_link_shows_an_empty_view(visit, report):
    page = visit(report, "#view=constructor&run=9&cause=x&q=%&status=__proto__")
    expect(page.locator("#view")).to_have_text("No case matches.")


def test_a_cell_opens_its_cases_by_keyboard_and_back_returns(visit, report):
    page = visit(report)
    page.get_by_label("int8, int8: 5 fail; fails the gate").focus()
    for key in ("ArrowDown", "ArrowRight", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".case .name code")).to_have_text(
        [f"cast/values{n}[source=int32,target=float16]" for n in range(5)]
    )
    expect(page.locator("nav [aria-current]")).to_be_focused()
    page.go_back()
    expect(page.locator(".matrix")).to_have_count(3)


def test_the_search_finds_what_the_page_shows(visit, mixed):
    page = visit(mixed, "#view=cases")
    for query, found in {
        "exp: wrong values when a tensor is not contiguous": "opinfo/overflow",
        "_softmax": "opinfo/soft[dtype=float32]",
        "-inf": "opinfo/overflow",
        "torch.softmax": "opinfo/soft[dtype=float32]",
        "aten::where.self": "opinfo/max[dtype=float32]",
        "torch.masked.softmax": "opinfo/masked[dtype=bool]",
        "<--- HERE": "opinfo/addr[dtype=int8]",
        "one at a time (the feature eager)": "opinfo/graph",
    }.items():
        page.get_by_role("searchbox").fill(query)
        assert page.locator(CASES).all_inner_texts() == [found], query


def test_a_failure_with_no_dtype_parameter_has_the_dtypes_of_its_call(visit, mixed):
    page = visit(mixed, "#status=failing")
    expect(page.get_by_label("exp, float64: 1 fail")).to_be_visible()
    page.get_by_label("Dtype", exact=True).select_option("bfloat16")
    page.get_by_label("exp, bfloat16: 1 fail").click()
    expect(page.locator(CASES)).to_have_text("opinfo/overflow")


def test_the_arrow_keys_reach_every_cell_of_a_sparse_matrix(visit, mixed):
    page = visit(mixed, "#suite=opinfo")
    cells = page.locator(".matrix a")
    cells.first.focus()
    reached = set()
    for _ in range(cells.count()):
        reached.add(page.evaluate("document.activeElement.ariaLabel"))
        page.keyboard.press("ArrowRight")
    assert len(reached) == cells.count() > 20
    page.get_by_label("exp, float64").focus()
    page.keyboard.press("ArrowDown")  # No cell lies straight below it.
    expect(page.get_by_label("max, float32: 1 pass by fallback")).to_be_focused()
    expect(page.locator(".matrix [tabindex='0']")).to_be_focused()


def test_back_undoes_a_search_in_one_step_and_keeps_the_filter_before_it(visit, report):
    page = visit(report)
    opened_at = page.url
    search, status = page.get_by_role("searchbox"), page.get_by_label("Status")
    search.press_sequentially("cast")
    status.select_option("failing")
    search.press_sequentially(" round")
    for query, wanted in (("cast", "failing"), ("cast", ""), ("", "")):
        page.go_back()
        expect(search).to_have_value(query)
        expect(status).to_have_value(wanted)
    assert page.url == opened_at


def test_back_and_reload_keep_the_open_case_and_the_place_in_a_list(visit, report):
    page = visit(report, "#view=cases")
    page.get_by_role("button", name="Show more").click()
    page.locator(".case > summary").nth(70).click()
    link = page.get_by_role("link", name="Link to this case")
    link.scroll_into_view_if_needed()
    top = link.bounding_box()["y"]
    link.click()
    expect(page.locator(".case")).to_have_count(1)
    for step in (page.go_back, page.reload):
        step()
        expect(page.locator(".case")).to_have_count(87)
        expect(page.locator(".case").nth(70)).to_have_attribute("open", "")
        assert abs(link.bounding_box()["y"] - top) < 2


def test_back_keeps_an_open_cause_and_an_open_script(visit, report, open_view):
    page = visit(report, "#view=failures")
    page.locator(".cause > summary").nth(2).click()
    page.get_by_text("Repro script").click()
    script = page.locator(".script pre")
    expect(script).to_contain_text("#")
    text = script.inner_text()
    open_view(page, "overview")
    page.go_back()
    expect(script).to_have_text(text)


@pytest.mark.parametrize(
    ("name", "query", "count"),
    [("report", "new failure", "22"), ("report", "known", "1"), ("mixed", "new failure", "2")],
)
def test_the_search_finds_new_failures_and_known_ones(visit, request, name, query, count):
    page = visit(request.getfixturevalue(name), f"#view=cases&q={query}")
    expect(page.locator("[data-view=cases] .count")).to_have_text(count)


def test_an_open_case_does_not_narrow_the_other_tabs(visit, report, open_view):
    page = visit(report, "#view=cases&case=bincount/huge")
    expect(page.locator("[data-view=failures] .count")).to_have_text("23")
    open_view(page, "failures")
    expect(page.locator(".cause")).to_have_count(4)


def test_back_returns_the_focus_to_the_summary(visit, report):
    page = visit(report)
    link = page.get_by_role("link", name="22 new failures")
    link.press("Enter")
    expect(page.locator("nav [aria-current]")).to_be_focused()
    page.go_back()
    expect(link).to_be_focused()


def test_the_theme_outlives_a_reload(visit, report):
    page = visit(report)
    page.get_by_role("button", name="Switch theme").click()
    page.reload()
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")


def test_portability_is_searched_by_dtype_and_puts_an_exact_match_first(visit, publish, case):
    narrowing = Deviation(name="narrows-64-bit-types", reason="The chip has 32 bits.")
    device = DeviceInfo(
        name="ipu", emulated=False, declarations=Declarations(deviations=(narrowing,))
    )
    cases = [case(f"opinfo/{op}", aten_ops={op: "fallback"}) for op in ("index_mul", "mul")]
    cases.append(case("histc/a", params={"dtype": "bfloat16"}, aten_ops={"histc": "fallback"}))
    page = visit(publish(Results(device=device, cases=cases)), "#view=portability")
    found = {"float64": [narrowing.name], "torch.bfloat16": ["histc"], "mul": ["mul", "index_mul"]}
    for query, subjects in found.items():
        page.get_by_role("searchbox").fill(query)
        expect(page.locator(".notes tbody th:visible")).to_have_text(subjects)
