"""The page on a desktop, on a phone, in the dark and on paper."""

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

PHONE = {"width": 360, "height": 740}
FITS = """elements => elements.length > 0 && elements.every(element => {
  const { left, right } = element.getBoundingClientRect();
  return left >= 0 && right <= innerWidth && element.scrollWidth <= element.clientWidth + 1;
})"""


@pytest.mark.parametrize(
    ("name", "options"),
    [("report", {}), ("nights", {"color_scheme": "dark"}), ("devices", {"viewport": PHONE})],
)
def test_every_view_is_accessible_and_fits_the_screen(visit, request, name, options, each_view):
    page = visit(request.getfixturevalue(name), **options)
    page.get_by_role("searchbox").fill("" if name == "nights" else "float32]")
    for view in each_view(page):
        if view == "coverage":
            page.get_by_role("searchbox").fill("s")
        if view in ("failures", "trend"):
            page.locator(".cause").evaluate_all("all => all.forEach(cause => cause.reveal())")
        violations = Axe().run(page).response["violations"]
        serious = [each for each in violations if each["impact"] in ("serious", "critical")]
        assert [(each["id"], each["nodes"][0]["html"]) for each in serious] == [], view
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), view


def test_paper_is_light_and_holds_every_cause(visit, report):
    page = visit(report)
    light = page.evaluate("getComputedStyle(document.body).color")
    page.get_by_role("button", name="Switch theme").click()
    expect(page.locator("body")).not_to_have_css("color", light)
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    expect(page.locator("body")).to_have_css("color", light)
    expect(page.locator(".cause[open]")).to_have_count(4)
    expect(page.locator("#portability")).to_be_visible()


@pytest.mark.parametrize(
    ("name", "fragment", "table"),
    [("devices", "#view=compare", ".compared"), ("report", "#view=overview", ".matrix")],
)
def test_column_headings_stay_in_sight_under_the_banner(visit, request, name, fragment, table):
    page = visit(request.getfixturevalue(name), fragment, viewport={"width": 1280, "height": 300})
    table = page.locator(table).first
    table.evaluate("table => scrollBy(0, table.getBoundingClientRect().top + 40)")
    banner = page.locator(".emulation").bounding_box()
    assert table.bounding_box()["y"] < 0
    assert table.locator("thead").bounding_box()["y"] == pytest.approx(banner["height"], abs=1)


def test_every_cell_and_every_actual_value_is_on_a_narrow_screen(visit, mixed):
    page = visit(mixed)
    for width in (1030, 800, PHONE["width"]):  # The first is nearly the narrowest with columns.
        page.set_viewport_size({"width": width, "height": PHONE["height"]})
        assert page.locator(".matrix a").evaluate_all(FITS), width
    cell = page.get_by_label("exp, float64")
    label = cell.evaluate("cell => getComputedStyle(cell.parentElement, '::before').content")
    assert label == '"float64"'
    cell.click()
    expect(page.locator(".elements")).to_be_visible()
    assert page.locator(".elements td").evaluate_all(FITS)


def test_no_button_moves_when_one_is_pressed(visit, mixed):
    page = visit(mixed, "#view=cases&q=overflow", viewport=PHONE)
    controls = page.locator(".actions > *")
    places = "all => all.map(each => [each.offsetLeft, each.offsetTop, each.offsetWidth])"
    before = controls.evaluate_all(places)
    controls.first.click()
    expect(controls.first).not_to_have_text("Copy command")
    assert controls.evaluate_all(places) == before and len(before) == 4
