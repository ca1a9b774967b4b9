"""The HTML report in real Chromium. `visit` also fails a test on any error or request."""

import shlex

import pytest
from axe_playwright_python.sync_playwright import Axe
from msgspec.structs import replace
from playwright.sync_api import expect

from conformance.cli import main
from conformance.declarations import Declarations, Deviation
from conformance.gate import evaluate_run
from conformance.reports import payload, write_reports
from conformance.reports.scripts import save_script
from conformance.results import (
    CORE_SUITES,
    AtenOps,
    Case,
    DeviceInfo,
    Element,
    Failure,
    Known,
    Results,
    Run,
)

DTYPES = ("int8", "int32", "float16", "float32")
BINS, ROUNDING = "histc/bins[dtype=float32]", "cast/rounds[source=float32,target=float16]"
HOSTILE = "</script><img src=x onerror=alert(1)><!-- '\"\u202e"
PHONE = {"width": 360, "height": 740}


def case(test, status="pass", params=None, **fields):
    suite, listed = test.split("/")[0], ",".join(map("=".join, (params or {}).items()))
    return Case(
        id=f"{test}[{listed}]" if params else test,
        suite=suite,
        op="to" if suite == "cast" else suite,
        status=status,
        params=params or {},
        checks=2,
        **fields,
    )


def wrong(dtype, actual, low, high, variations=("plain",)):
    elements = [Element([0], "1.0", "1.0", "1.0", False), Element([1], actual, low, high, True)]
    failure = Failure(
        kind="value", call="f(input)", diagnosis="see `input`", dtype=dtype, elements=elements
    )
    return {"message": "1 of 2 wrong", "failure": failure, "variations": list(variations)}


def troubled():
    """80 casts, of which 20 show one stride bug, and one case of each other sort."""
    strided = {"status": "fail"} | wrong("int8", "0", "3", "3", ["input=strided"])
    cases = [
        case(
            f"cast/values{n}",
            params={"source": source, "target": target},
            **(strided if source == "int8" else {}),
        )
        for n in range(5)
        for source in DTYPES
        for target in DTYPES
    ]
    narrowing = {"source": "float32", "target": "float16"}
    cases += [
        case("cast/rounds", "fail", narrowing, **wrong("float16", "2.0078125", "2.0", "2.0")),
        case("histc/bins", "fail", {"dtype": "float32"}, **wrong("float32", "2.0", "5.0", "5.0")),
        case(
            "histc/edges",
            observed={"a value on an edge": "upper bin"},
            aten_ops={"histc": "fallback"},
        ),
        case("histc/wide", "unsupported", {"dtype": "int8"}, excuse="the CPU refuses it too"),
        case("bincount/huge", "crash", failure=Failure(signal="SIGSEGV", stack="in kernel")),
        case("bincount/length", "deviation", declared={"bincount-length-is-minlength": True}),
        case("device/second_card", "skipped", message="needs two cards"),
    ]
    deviation = Deviation(name="bincount-length-is-minlength", reason="Shapes are static.")
    device = DeviceInfo(
        name="npu", emulated=True, chip="X1", declarations=Declarations(deviations=(deviation,))
    )
    next(each for each in cases if each.id == BINS).aten_ops = {"histc": "native"}
    aten = AtenOps(core=["add", "sym_size"], other=["histc"], left_out={"sym_size": "no kernel"})
    results = Results(
        device=device, run=Run(suites=list(CORE_SUITES), all_aten_ops=aten), cases=cases
    )
    results.gate = evaluate_run(results)
    results.gate.findings = [each for each in results.gate.findings if each.case != BINS]
    results.gate.known = [Known(cases=[BINS], reason="Edges.", link="https://bugs.example/7")]
    return results


def with_statuses(results, name, statuses):
    cases = [replace(each, status=statuses.get(each.id, each.status)) for each in results.cases]
    return Results(device=replace(results.device, name=name), run=results.run, cases=cases)


def publish(folder, *runs):
    folders = [folder / str(at) for at in range(len(runs))]
    for results, own in zip(runs, folders, strict=True):
        for each in results.cases:
            each.repro = save_script(each.id, f"# {each.id}\n" if each.failure else "", own)
        write_reports(results, own)
    assert main(["report", *map(str, folders), f"--report-dir={folder}"]) == 0
    return folder / "report.html"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return publish(tmp_path_factory.mktemp("one"), troubled())


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    new = with_statuses(troubled(), "npu", {BINS: "pass", "histc/edges": "fail"})
    return publish(tmp_path_factory.mktemp("two"), troubled(), new)


@pytest.fixture(scope="module")
def devices(tmp_path_factory):
    others = [with_statuses(troubled(), name, {BINS: "pass"}) for name in ("cuda", "ipu")]
    others[1].cases.pop()
    return publish(tmp_path_factory.mktemp("three"), troubled(), *others)


def open_view(page, name):
    tab = page.locator(f"nav [data-view={name}]")
    tab.click()
    expect(tab).to_have_attribute("aria-current", "page")


def each_view(page):
    for name in page.locator("nav a").evaluate_all("tabs => tabs.map(tab => tab.dataset.view)"):
        open_view(page, name)
        yield name


def test_the_summary_and_notes_read_without_javascript(visit, report):
    text = visit(report, java_script_enabled=False).locator("body").inner_text()
    for fact in (
        *("no evidence about hardware", "X1", "Gate failed", "22 new failures", "70.1%"),
        *("174 checks in 87 cases", "cast: wrong values when a tensor is not contiguous"),
        *("Shapes are static.", "upper bin", "the CPU refuses it too", "ran on the CPU"),
        *("needs two cards", "need JavaScript", "0 of 2 Core ATen ops, 1 of 3 ATen ops"),
    ):
        assert fact in text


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
    expect(page.locator(".matrix")).to_have_count(2)


def test_failures_are_grouped_with_new_ones_first(visit, report):
    page = visit(report, "#view=failures")
    expect(page.locator(".causes h2")).to_have_text(
        ["New failures 22 cases, 3 likely causes", "Known failures 1 case, 1 likely cause"]
    )
    page.locator(".cause > summary").first.press("Enter")
    expect(page.locator(".case")).to_have_count(10)
    page.get_by_role("button", name="Show more (10 left)").click()
    expect(page.locator(".case")).to_have_count(20)
    page.get_by_role("link", name="bincount: crashes (SIGSEGV)").click()
    expect(page.locator(".cause")).to_have_count(1)
    expect(page.locator(".cause")).to_contain_text("in kernel")


def test_a_failure_shows_its_evidence_and_hands_over_its_script(visit, report):
    page = visit(
        report, "#view=failures&status=known", permissions=["clipboard-read", "clipboard-write"]
    )
    expect(page.locator("tr.wrong > *")).to_have_text(["[1]", "5.0", "2.0", "wrong"])
    expect(page.get_by_role("img", name="Expected and actual bins")).to_be_visible()
    expect(page.locator(".facts a")).to_have_attribute("href", "https://bugs.example/7")
    for button, text in {
        "Copy command": f"pytest --device=npu '--case={BINS}'",
        "Copy script": f"# {BINS}\n",
    }.items():
        pressed = page.get_by_role("button", name=button).element_handle()
        pressed.click()
        pressed.wait_for_selector(":scope:text('Copied')")
        assert page.evaluate("navigator.clipboard.readText()") == text
    with page.expect_download() as download:
        page.get_by_role("button", name="Download script").click()
    assert download.value.path().read_text() == f"# {BINS}\n"
    assert download.value.suggested_filename.endswith(".py")


def test_a_float_error_is_drawn_in_ulp(visit, report):
    page = visit(report, "#view=cases&q=rounds")
    expect(page.locator("figcaption")).to_contain_text("up to 4 ulp, where 0 is allowed")


def test_filters_live_in_the_link(visit, report):
    page = visit(report, "#view=cases")
    page.get_by_label("Status").select_option("failing")
    page.get_by_label("Suite", exact=True).select_option("cast")
    page.get_by_label("Dtype", exact=True).select_option("float16")
    expect(page.get_by_role("status")).to_have_text("6 matching cases")
    page.get_by_role("searchbox").fill("STRIDED values3")

    again = visit(report, "#" + page.url.partition("#")[2])
    expect(again.locator(".case .name code")).to_have_text(
        "cast/values3[source=int8,target=float16]"
    )
    expect(again.get_by_role("searchbox")).to_have_value("STRIDED values3")
    again.get_by_role("link", name="Clear filters").click()
    expect(again.locator("[data-view=cases] .count")).to_have_text("87")


def test_the_coverage_names_its_ops_and_leads_to_their_cases(visit, report):
    page = visit(report, "#view=coverage")
    expect(page.locator(".coverage h2")).to_have_text(
        ["Core ATen ops 0 of 2 judged", "ATen ops 1 of 3 judged"]
    )
    page.get_by_role("searchbox").fill("KERNEL")
    expect(page.locator(".names .body")).to_have_text(["no kernelsym_size"] * 2)
    page.get_by_role("searchbox").fill("histc")
    page.locator(".names", has_text="with a failure").get_by_role("link").click()
    expect(page.locator(".case .name code")).to_have_text(BINS)


def test_hundreds_of_ops_show_their_failures_first(visit, tmp_path):
    cases = [
        Case(id=f"opinfo/{op}", suite="opinfo", op=op, status="pass", checks=1, params={"op": op})
        for op in map("op{:03}".format, range(200))
    ]
    cases[-1].status = "fail"
    results = Results(device=troubled().device, run=Run(shard=(1, 2)), cases=cases)
    page = visit(publish(tmp_path, results))
    expect(page.locator(".matrix tbody th").first).to_have_text("op199")
    page.get_by_label("Op", exact=True).select_option("op150")
    expect(page.locator(".matrix tbody th")).to_have_text(["op150"])
    open_view(page, "coverage")
    expect(page.locator("#view .notice")).to_have_text("This coverage is partial: shard 1/2")
    page.get_by_text("with a failure", exact=True).click()
    page.get_by_role("link", name="op199", exact=True).click()
    expect(page.locator(".case .name code")).to_have_text("opinfo/op199")


def test_a_nonsense_link_shows_an_empty_view(visit, report):
    page = visit(report, "#view=constructor&run=9&cause=x&q=%&status=__proto__")
    expect(page.locator("#view")).to_have_text("No case matches.")


def test_two_runs_show_regressions_and_fixes(visit, history):
    page = visit(history)
    expect(page.locator(".compared tbody tr").first).to_contain_text("histc/edges")
    expect(page.locator(".changes a")).to_have_text(["1 regression", "1 fix"])
    page.get_by_role("link", name="1 fix").click()
    expect(page.locator(".compared tbody td")).to_have_text(["fail", "pass", "fix"])
    page.locator(".compared td a").first.click()
    expect(page.locator(".script")).to_be_visible()


def test_devices_stand_side_by_side(visit, devices):
    page = visit(devices)
    page.get_by_label("Only rows that differ").check()
    expect(page.locator(".compared tbody td")).to_have_text(
        ["fail", "pass", "pass", "skipped", "skipped", "not run"]
    )
    open_view(page, "failures")
    expect(page.locator(".cause")).to_have_count(1)
    page.get_by_label("Run", exact=True).select_option(label="cuda (emulated)")
    expect(page.locator("#view")).to_have_text("No failure matches.")


@pytest.mark.parametrize(
    ("name", "options"),
    [("report", {}), ("history", {"color_scheme": "dark"}), ("devices", {"viewport": PHONE})],
)
def test_every_view_is_accessible_and_fits_the_screen(visit, request, name, options):
    page = visit(request.getfixturevalue(name), **options)
    page.get_by_role("searchbox").fill("float32]")
    for view in each_view(page):
        if view == "coverage":
            page.get_by_role("searchbox").fill("s")
        if view == "failures":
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


@pytest.mark.parametrize("link", ["javascript:alert(1)", f" data:text/html,{HOSTILE}"])
def test_markup_stays_text(visit, tmp_path, link):
    elements = [Element([], HOSTILE, HOSTILE, HOSTILE, True)]
    failure = Failure(call=HOSTILE, detail=HOSTILE, dtype=HOSTILE, elements=elements)
    bad = Case(id=HOSTILE, suite=HOSTILE, op=HOSTILE, status="fail", failure=failure)
    bad.message, bad.observed = HOSTILE, {HOSTILE: HOSTILE}
    results = Results(device=DeviceInfo(name=HOSTILE, emulated=False, chip=HOSTILE), cases=[bad])
    results.run.all_aten_ops = AtenOps(core=[HOSTILE], left_out={HOSTILE: HOSTILE})
    results.gate = evaluate_run(results)
    results.gate.known = [Known(cases=[HOSTILE], reason=HOSTILE, link=link)]
    page = visit(publish(tmp_path, results, results), "#q=img")
    for _ in each_view(page):
        text = page.locator("main").inner_text()
        assert "<img src=x" in text and "\u202e" not in text
        expect(page.locator("img, a:not([href^='#'])")).to_have_count(0)
    open_view(page, "cases")
    command = shlex.split(page.locator(".rerun > pre").inner_text())
    assert command[2:] == ["--case=" + HOSTILE.replace("\u202e", "\\u202e")]


@pytest.mark.parametrize("limit", ["SCRIPT_LIMIT", "BUDGET"])
def test_a_script_over_a_limit_is_named_instead(visit, tmp_path, monkeypatch, limit):
    monkeypatch.setattr(payload, limit, 10)
    page = visit(publish(tmp_path, troubled()), "#view=cases&status=known")
    expect(page.locator(".rerun")).to_contain_text("report folder for repro/histc-bins")


def test_a_run_with_no_cases_opens(visit, tmp_path):
    page = visit(publish(tmp_path, Results(device=troubled().device, cases=[])))
    assert list(each_view(page)) == ["overview", "failures", "cases", "portability"]
    expect(page.locator(".score")).to_contain_text("Nothing judged")
