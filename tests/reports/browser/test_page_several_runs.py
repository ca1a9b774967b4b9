"""Devices side by side, an old run and a new one, and a trend."""

import pytest
from playwright.sync_api import expect

from conformance.formats.results import Accuracy, DeviceInfo, Results, Run
from conformance.reports import accuracy, read_results

CASES = ".case .name code"


@pytest.fixture(scope="module")
def unlike(publish, case):
    """Three devices, of which only the first has no failure."""
    cases = {
        "cpu": [
            case("histc/a", aten_ops={"histc": "native"}),
            case("histc/b", refused={"no kernel": 1}),
            case("histc/c"),
            case("histc/d"),
        ],
        "npu": [
            case("histc/a", aten_ops={"histc": "fallback"}),
            case("histc/b", refused={"ACL error 7": 1}),
            case("histc/c", "skipped"),
            case("histc/d", "fail", message="overflowed"),
        ],
        "ipu": [case("histc/a"), case("histc/d", "crash", message="segfault")],
    }
    runs = (
        Results(device=DeviceInfo(name=name, emulated=False), cases=own)
        for name, own in cases.items()
    )
    return publish(*runs)


def test_two_runs_show_regressions_and_fixes(visit, history):
    page = visit(history)
    expect(page.locator(".compared tbody tr").first).to_contain_text("histc/edges")
    expect(page.locator(".changes a")).to_have_text(["1 regression", "1 fix"])
    page.get_by_role("link", name="1 fix").click()
    expect(page.locator(".compared tbody td")).to_have_text(["fail", "pass", "fix"])
    page.locator(".compared td a").first.click()
    expect(page.locator(".script")).to_be_visible()


def test_two_runs_say_what_was_not_compared(visit, publish, case):
    device = DeviceInfo(name="npu", emulated=False)
    old = Results(device=device, cases=[case("histc/a"), case("histc/b", "fail")])
    new = Results(device=device, run=Run(filters=["-k a"]), cases=[case("histc/a")])
    expect(visit(publish(old, new)).locator(".changes")).to_contain_text(
        "Not all was compared: the new run lacks 1 of the old run's 2 cases, of which 1 failed."
    )


def test_each_case_has_its_own_count_of_checks_in_each_run(visit, publish, case):
    device = DeviceInfo(name="npu", emulated=False)
    old = Results(device=device, cases=[case("histc/b", checks=5)])
    new = Results(device=device, cases=[case("histc/a", checks=7), case("histc/b", checks=9)])
    report = publish(old, new)
    for run, name, checks in ((0, "b", "5"), (1, "a", "7"), (1, "b", "9")):
        page = visit(report, f"#view=cases&run={run}&case=histc/{name}")
        expect(page.locator(".case dt:text-is('Checks') + dd")).to_have_text(checks)


def test_devices_stand_side_by_side(visit, devices, open_view):
    page = visit(devices)
    page.get_by_label("Only rows that differ").check()
    expect(page.locator(".compared tbody td")).to_have_text(["fail", "pass", "pass"])
    open_view(page, "failures")
    expect(page.locator(".cause")).to_have_count(1)
    page.get_by_label("Run", exact=True).select_option(label="cuda (emulated)")
    expect(page.locator("#view")).to_have_text("No failure matches on cuda (emulated).")


def test_a_fallback_differs_from_a_pass_and_a_case_that_was_not_run_does_not(visit, unlike):
    page = visit(unlike, "#differ=1")
    expect(page.locator(".compared tbody th")).to_have_text(["histc/d", "histc/a"])
    expect(page.locator(".compared tbody td")).to_have_text(
        ["pass", "fail", "crash", "pass", "pass by fallback", "pass"]
    )


def test_the_search_keeps_to_one_device(visit, unlike, open_view):
    page = visit(unlike, "#view=cases&q=overflowed")
    expect(page.locator("#view")).to_have_text("No case matches on cpu.")
    page.get_by_label("Run", exact=True).select_option(label="npu")
    expect(page.locator(CASES)).to_have_text("histc/d")
    open_view(page, "compare")
    expect(page.locator(".compared tbody th")).to_have_text("histc/d")
    page.get_by_label("Status").select_option("crash")
    expect(page.locator("#view")).to_have_text("No case matches.")


def test_a_device_with_no_note_says_what_became_of_the_same_cases(visit, unlike):
    page = visit(unlike, "#view=portability")
    expect(page.locator(".notes tr", has_text="no kernel").locator("td")).to_have_text(
        ["1 call histc", "The same cases: 1 refused in other words", "Not run"]
    )
    expect(page.locator(".notes tr", has_text="fell back").locator("td").first).to_have_text(
        "The same cases: 1 pass"
    )


def test_paper_has_the_failures_of_every_device(visit, unlike):
    page = visit(unlike)
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    expect(page.locator("#view .empty")).to_have_text("No case failed on cpu.")
    expect(page.locator(".causes h2")).to_contain_text(
        ["New failures on npu", "New failures on ipu"]
    )
    page.evaluate("dispatchEvent(new Event('afterprint'))")
    expect(page.locator(".causes")).to_have_count(0)


def test_nightly_runs_show_a_trend_in_order_of_time_and_no_cards(visit, nights):
    page = visit(nights)
    expect(page.locator(".lineup")).to_have_count(0)
    expect(page.locator(".trends figcaption")).to_have_text(
        ["Score 40.0%", "Failures 3", "Cases with a fallback 1"]
    )
    failures = page.locator(".trends figure").nth(1)
    expect(failures.locator("circle title")).to_contain_text(
        [f"{count} in run {day}" for day, count in enumerate((1, 2, 2, 1, 2, 3), 1)]
    )
    expect(failures.locator("circle.partial title")).to_contain_text("run 4")
    runs, earlier = page.locator("table.runs").all()
    expect(runs.locator("tr", has_text="2026-03-05").locator("td")).to_have_text(
        ["failed", "60.0%", "2", "0", "1", "1", "0", "1", "driver 8.0 → 8.1"]
    )
    expect(runs.locator("tr", has_text="2026-03-03")).to_contain_text("new: bincount")
    expect(earlier.locator("tbody tr > *")).to_contain_text(
        [
            "histc/mended",
            "fail",
            "run 2 (2, 2026-03-02 01:00)",
            "fixed in run 5 (5, 2026-03-05 01:00)",
            "no version",
        ]
    )


def test_a_failure_names_its_first_run_and_all_that_changed_since_its_last_good_one(visit, nights):
    page = visit(nights)
    expect(page.locator(".onset b")).to_contain_text(
        ["Began in run 6", "Began in run 5 (5, 2026-03-05 01:00)", "Already in run 1"]
    )
    page.get_by_role("searchbox").fill("8.1")
    page.locator(".onset > summary").click()
    expect(page.locator(CASES)).to_have_text("histc/since_the_driver")
    page.locator(".case > summary").click()
    expect(page.locator(".facts")).to_contain_text(
        "Last good in run 3 (3, 2026-03-03 01:00). Changed: torch 2.12 → 2.13; driver 8.0 → 8.1."
    )


@pytest.fixture(scope="module")
def week(publish, case):
    """Five runs of one suite, which all start in one minute."""
    histories = {
        "histc/crashes": ["pass", "fail", "fail", "crash", "crash"],
        "histc/crashed_once": ["pass", "pass", "pass", "crash", "pass"],
        "histc/given_up": ["fail", "fail", "unsupported", "unsupported", "unsupported"],
    }

    def run_of(at):
        cases = [
            case(name, statuses[at], excuse="declared") for name, statuses in histories.items()
        ]
        run = Run(suites=["histc"], started=f"2026-03-01T01:00:0{at}+00:00")
        return Results(device=DeviceInfo(name="acme", emulated=False), run=run, cases=cases)

    return publish(*map(run_of, range(5)))


def test_a_crash_begins_when_it_first_crashes(visit, week):
    onset = visit(week).locator(".onset > summary")
    expect(onset).to_contain_text("Got worse or changed in run 4 (3, 2026-03-01 01:00:03)")
    expect(onset.locator(".status")).to_have_text("crash")


def test_a_failure_that_became_unsupported_is_no_fix(visit, week):
    runs, earlier = visit(week).locator("table.runs").all()
    expect(earlier.locator("tr", has_text="given_up")).to_contain_text("now unsupported in run 3")
    columns = {"Crashes": "12000", "Fixed": "1000", "Now unsupported": "0010"}
    for title, newest_first in columns.items():
        assert "".join(runs.locator(f"[data-column='{title}']").all_inner_texts()) == newest_first


@pytest.mark.parametrize("fragment", ["#status=crash", "#q=crashed_once+crash"])
def test_a_crash_that_has_ended_can_be_found(visit, week, fragment):
    line = visit(week, fragment).locator("table.runs").last.locator("tbody tr")
    expect(line.locator("code")).to_have_text("histc/crashed_once")
    expect(line.locator(".status")).to_have_text("crash")


def test_runs_of_one_suite_have_charts(visit, week):
    page = visit(week)
    expect(page.locator(".trends figcaption").first).to_have_text("Cases that pass 1")
    expect(page.locator(".trends circle:not(.partial)")).to_have_count(15)


def test_failures_open_on_the_first_device_that_has_any(visit, unlike, open_view):
    page = visit(unlike)
    open_view(page, "failures")
    expect(page.locator(".causes h2")).to_contain_text("New failures on npu")
    page.get_by_label("Run", exact=True).select_option(label="cpu")
    expect(page.locator("#view")).to_have_text("No case failed on cpu.")


def measured(case, name, worst_of_exp, day=1):
    def with_errors(op, worst):
        errors = Accuracy(
            op=op, dtype="float32", worst=worst, typical=worst / 2, bound=16, samples=99
        )
        return case(f"opinfo/{op}", op=op, accuracy=[errors])

    cases = [with_errors("exp", worst_of_exp), with_errors("sin", 2)]
    run = Run(started=f"2026-03-0{day}")
    return Results(device=DeviceInfo(name=name, emulated=False), run=run, cases=cases)


def test_accuracy_stands_side_by_side_against_its_bound_and_can_be_exported(visit, publish, case):
    runs = measured(case, "cpu", 1), measured(case, "npu", 8)
    report = publish(*runs)
    page = visit(report, "#view=accuracy")
    expect(page.locator(".accuracy tbody tr").first.locator("> *")).to_have_text(
        ["exp float32", "worst 1 of 16 allowed, typical 0.5", "worst 8 of 16 allowed, typical 4"]
    )
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    stored = [read_results(report.parent / name) for name in "01"]
    assert download.value.path().read_text() == accuracy.as_csv(stored)
    page.get_by_role("link", name="worst 8 of 16").click()
    expect(page.locator(CASES)).to_have_text("opinfo/exp")
    expect(page.get_by_label("Run", exact=True)).to_have_value("1")


def test_accuracy_is_plotted_over_runs_and_a_loss_is_counted(visit, publish, case):
    runs = (measured(case, "npu", worst, day) for day, worst in enumerate((1, 1, 9), 1))
    page = visit(publish(*runs))
    page.get_by_role("link", name="1 less accurate").click()
    expect(page.locator(".accuracy tbody th")).to_have_text("exp float32 now less accurate")
    expect(page.locator("svg.series title")).to_contain_text(["worst 1,", "worst 1,", "worst 9,"])
