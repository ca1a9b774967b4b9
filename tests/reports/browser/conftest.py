"""Real Chromium, and the pages that several tests share. All their results are made up."""

import itertools
import os
import shutil
from contextlib import ExitStack

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect, sync_playwright

from conformance.cli import main
from conformance.declarations import DTYPES as EVERY_DTYPE
from conformance.declarations import Declarations, Deviation
from conformance.formats.results import (
    DEFAULT_SUITES,
    AtenOps,
    Case,
    DeviceInfo,
    Element,
    Failure,
    Known,
    Results,
    Run,
)
from conformance.gate import evaluate_run
from conformance.reports import write_reports
from conformance.reports.scripts import save_script

BROWSERS = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
DTYPES = ("int8", "int32", "float16", "float32")
DESKTOP = {"width": 1280, "height": 720}
VISITS = itertools.count()
BINS = "histc/bins[dtype=float32]"


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    if not path:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("no Chromium: run .ci/install-browser, or set CHROMIUM to its path")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path)
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def shared_page(browser):
    """A new page starts a process, which takes longer than most tests do."""
    return browser.new_page()


@pytest.fixture
def visit(browser, shared_page):
    """Opens a report. The test fails if the page logs a problem or asks for any other file."""
    problems = []

    def open_page(report, fragment="", viewport=DESKTOP, **options):
        page = cleanup.enter_context(browser.new_page(**options)) if options else shared_page
        page.set_viewport_size(viewport)
        page.emulate_media(media="screen")
        page.set_default_timeout(15_000)
        for event, listener in {
            "pageerror": lambda error: problems.append(error),
            "dialog": lambda dialog: problems.append(dialog),
            "console": lambda message: problems.append(message.text),
            "request": lambda r: r.url.startswith(report.as_uri()) or problems.append(r.url),
        }.items():
            page.on(event, listener)
            cleanup.callback(page.remove_listener, event, listener)
        # With a query of its own, each visit loads the file afresh.
        page.goto(f"{report.as_uri()}?{next(VISITS)}{fragment}")
        if options.get("java_script_enabled", True):
            cleanup.callback(page.evaluate, "localStorage.clear()")  # It holds the theme.
            page.locator("#controls").wait_for()
        return page

    with ExitStack() as cleanup:
        yield open_page
    assert problems == []


@pytest.fixture
def open_view():
    def click_tab(page, name):
        tab = page.locator(f"nav [data-view={name}]")
        tab.click()
        expect(tab).to_have_attribute("aria-current", "page")

    return click_tab


@pytest.fixture
def each_view(open_view):
    def go_through(page):
        for name in page.locator("nav a").evaluate_all("tabs => tabs.map(t => t.dataset.view)"):
            open_view(page, name)
            yield name

    return go_through


@pytest.fixture(scope="session")
def publish(tmp_path_factory):
    """Writes each run's folder, and returns the page that `conformance report` makes of them."""

    def write(*runs):
        folder = tmp_path_factory.mktemp("report")
        folders = [folder / str(at) for at in range(len(runs))]
        for results, own in zip(runs, folders, strict=True):
            for each in results.cases:
                each.repro = save_script(each.id, f"# {each.id}\n" if each.failure else "", own)
            write_reports(results, own)
        assert main(["report", *map(str, folders), f"--report-dir={folder}"]) == 0
        return folder / "report.html"

    return write


@pytest.fixture(name="case", scope="session")
def case_fixture():
    return case


@pytest.fixture(name="troubled")
def troubled_fixture():
    return troubled()


def case(test, status="pass", params=None, **fields):
    """Unless `op` is given, its op is its suite's."""
    suite, listed = test.split("/")[0], ",".join(map("=".join, (params or {}).items()))
    return Case(
        id=f"{test}[{listed}]" if params else test,
        suite=suite,
        status=status,
        params=params or {},
        **{"op": "to" if suite == "cast" else suite, "checks": 2} | fields,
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
    bins = next(each for each in cases if each.id == BINS)
    bins.aten_ops, bins.failure.kernels = {"histc": "native"}, ["histc"]
    aten = AtenOps(core=["add", "sym_size"], other=["histc"], left_out={"sym_size": "no kernel"})
    results = Results(
        device=device, run=Run(suites=list(DEFAULT_SUITES), all_aten_ops=aten), cases=cases
    )
    results.gate = evaluate_run(results)
    results.gate.findings = [each for each in results.gate.findings if each.case != BINS]
    results.gate.known = [Known(cases=[BINS], reason="Edges.", link="https://bugs.example/7")]
    return results


def with_statuses(results, name, statuses):
    cases = [replace(each, status=statuses.get(each.id, each.status)) for each in results.cases]
    return Results(device=replace(results.device, name=name), run=results.run, cases=cases)


def assorted():
    """Cases that a status, an id or a parameter alone would misrepresent."""
    long_values = "-0.12345678901234567", "-1.2345678901234567e+300", "-1.2345678901234561e+300"
    elements = [
        Element([0, 0, 0], *long_values, True),
        Element([0, 0, 1], "1", "-inf", "-inf", True),
    ]
    overflow = Failure(
        kind="value",
        call="f(x)",
        arguments={"x": "bfloat16[2]"},
        dtype="float64",
        elements=elements,
    )
    refusal = Failure(
        kind="unexpected error",
        call="torch.addr(input)",
        kernels=["addr"],
        arguments={"input": "int8[1] = [3]"},
        detail="RuntimeError: It failed.\n  ~~~ <--- HERE\nRuntimeError: no kernel for addr",
    )
    float32, int8 = {"dtype": "float32"}, {"dtype": "int8"}
    long_name = "nn.functional.multi_head_attention_forward_with_a_very_long_name"
    cases = [
        case("opinfo/soft", op="softmax", params=float32, aten_ops={"_softmax": "native"}),
        case("opinfo/masked", op="masked.softmax", params={"dtype": "bool"}),
        case(
            "opinfo/max", op="max", params=float32, aten_ops={"max": "native", "where": "fallback"}
        ),
        case("opinfo/addr_small", op="addr", params=int8),
        case("opinfo/addr", "unsupported", int8, op="addr", failure=refusal, message="no kernel"),
        case("opinfo/overflow", "fail", op="exp", failure=overflow, variations=["input=strided"]),
        case("opinfo/graph", "skipped", op="abs", message="needs the feature `eager`"),
        case("device/adds", op="addr", params=int8),
        case("device/copies", op="_copy"),
        *(case("opinfo/long", op=long_name, params={"dtype": dtype}) for dtype in EVERY_DTYPE),
    ]
    device = DeviceInfo(name="acme", emulated=False)
    return Results(device=device, run=Run(suites=[*DEFAULT_SUITES, "opinfo"]), cases=cases)


def night(day):
    """A nightly run of six. On the 4th it stops early, and the 5th has another driver."""
    statuses = {
        "histc/always": "fail",
        "histc/since_the_driver": "fail" if day >= 5 else "pass",
        "histc/last_night": "crash" if day == 6 else "pass",
        "histc/mended": "fail" if day in (2, 3) else "pass",
    }
    cases = [case(name, status) for name, status in statuses.items()]
    cases.append(case("bincount/slow", aten_ops={"bincount": "fallback" if day >= 3 else "native"}))
    versions = {"torch": "2.12" if day < 4 else "2.13", "driver": "8.0" if day < 5 else "8.1"}
    run = Run(started=f"2026-03-0{day}T01:00:00+00:00", selected=len(cases))
    device = DeviceInfo(name="acme", emulated=False, versions=versions)
    return Results(device=device, run=run, cases=cases[:1] if day == 4 else cases)


@pytest.fixture(scope="session")
def report(publish):
    return publish(troubled())


@pytest.fixture(scope="session")
def mixed(publish):
    return publish(assorted())


@pytest.fixture(scope="session")
def history(publish):
    new = with_statuses(troubled(), "npu", {BINS: "pass", "histc/edges": "fail"})
    return publish(troubled(), new)


@pytest.fixture(scope="session")
def devices(publish):
    others = [with_statuses(troubled(), name, {BINS: "pass"}) for name in ("cuda", "ipu")]
    others[1].cases.pop()
    return publish(troubled(), *others)


@pytest.fixture(scope="session")
def nights(publish):
    return publish(*map(night, (6, 1, 2, 3, 4, 5)))
