"""Runs that end in other ways than wrong values, and runs that are not of the usual suites."""

import os
import subprocess
import sys
from pathlib import Path

from playwright.sync_api import expect

from conformance.formats.results import (
    OPTIONS_LEFT_OUT,
    Budget,
    DeviceInfo,
    Failure,
    Results,
    Run,
    Where,
)
from conformance.gate import evaluate_run
from conformance.gate.update import baseline_of

ACME = DeviceInfo(name="acme", emulated=False)


def test_a_crash_and_a_timeout_show_what_the_worker_left(visit, publish, case):
    crash = Failure(signal="SIGSEGV", stack="in kernel\nin launch", stderr="bad address")
    hang = Failure(detail="no progress for 60 s", stack="in synchronize")
    cases = [case("histc/a", "crash", failure=crash), case("bincount/b", "timeout", failure=hang)]
    page = visit(publish(Results(device=ACME, cases=cases)), "#view=cases")
    expect(page.locator(".score .tally li")).to_have_text(["1 timeout", "1 crash"])
    for line in page.locator(".case > summary").all():
        line.click()
    crashed, hung = page.locator(".case > .body").all()
    expect(crashed.locator(".facts")).to_contain_text("SignalSIGSEGV")
    expect(crashed.locator("> pre")).to_have_text(["in kernel in launch", "bad address"])
    expect(hung.locator(".facts")).to_contain_text("no progress for 60 s")
    expect(hung.locator("> pre")).to_have_text("in synchronize")


def test_an_incomplete_run_has_no_score_and_does_not_claim_that_nothing_fails(visit, publish, case):
    results = Results(device=ACME, run=Run(selected=9), cases=[case("histc/a")])
    page = visit(publish(results), "#view=failures")
    expect(page.locator(".gate")).to_have_text("Gate failed")
    expect(page.locator(".score p").first).to_have_text(
        "Incomplete run no score: only 1 of 9 cases ran"
    )
    expect(page.locator("#view")).to_have_text(
        "No case failed, but the run is incomplete: only 1 of 9 cases ran."
    )


def test_a_case_that_fails_the_gate_is_among_the_failures_whatever_its_status(visit, publish, case):
    before = Results(device=ACME, cases=[case("histc/mended", "fail"), case("histc/lost")])
    lost = case("histc/lost", "unsupported", excuse="declared", checks=0)
    results = Results(device=ACME, cases=[case("histc/mended"), lost])
    results.gate = evaluate_run(results, baseline_of(before, for_device=ACME))
    page = visit(publish(results), "#view=failures&status=failing")
    expect(page.locator(".verdict")).to_contain_text("1 unexpected pass")
    expect(page.locator(".case .tag.new")).to_have_text(["stopped working", "unexpected pass"])
    page.locator(".case > summary").last.click()
    expect(page.locator(".facts")).to_contain_text("was fail. Run with --update-baseline")


def test_an_audit_names_the_module_and_reruns_its_script(visit, publish, case):
    where = Where(module="Net.fc", source="train.py:31", phase="backward", step=2, call=40)
    failure = Failure(kind="value", call="aten.mm.default(input, mat2)", where=where)
    cases = [case("audit/mm", "fail", op="mm", failure=failure, calls=9)]
    page = visit(
        publish(Results(device=ACME, run=Run(audit="train.py", suites=["audit"]), cases=cases))
    )
    place = "in Net.fc (backward), at train.py:31, step 2"
    expect(page.locator(".model")).to_contain_text(place)
    expect(page.locator(".score strong")).to_have_text("Audit")
    page.locator(".culprit").get_by_role("link", name="audit/mm").click()
    expect(page.locator(".facts")).to_contain_text(place)
    expect(page.locator(".rerun > pre")).to_have_text("conformance audit --device=acme train.py")


def test_a_compiled_run_shows_its_programs_and_what_ran_eagerly(visit, publish, case, open_view):
    program = "def program(x):\n    y = x.view(-1)\n    return y.add_(1)"
    aliasing = Failure(kind="aliasing", call=program, arguments={"x": "float32[2] = [0.0, 1.0]"})
    aliasing.suspects = ["view", "add"]
    refusal = Failure(kind="cannot compile", call="torch.sort(input)", detail="LoweringException")
    cases = [
        case("programs/views", "fail", failure=aliasing, aten_ops={"view": "native"}),
        case("opinfo/sort", "fail", op="sort", failure=refusal, aten_ops={"sort": "native"}),
        case("opinfo/unique", op="unique", aten_ops={"_unique2": "fallback"}),
    ]
    device = DeviceInfo(name="cpu+inductor", emulated=False, features=["compiles"])
    page = visit(publish(Results(device=device, cases=cases)))
    expect(page.locator("h1")).to_contain_text("cpu+inductor")
    assert program in page.locator(".culprit", has_text="programs/views").inner_text()
    page.get_by_role("link", name="programs/views").click()
    assert page.locator(".program").inner_text() == program
    expect(page.locator(".facts")).to_contain_text("Kindaliasing")
    page.get_by_role("link", name="1 case fell back to eager mode").click()
    expect(page.locator(".facts")).to_contain_text("_unique2, to eager mode")
    page.get_by_role("link", name="Clear filters").click()
    open_view(page, "failures")
    expect(page.locator(".cause")).to_have_count(2)


def test_an_inconclusive_run_says_so_and_shows_its_unjudged_cases(visit, publish, case):
    counts = {"the device ran out of memory": 3}
    lost = case("histc/lost", "unjudged", message=min(counts), unchecked=counts, unjudged=counts)
    results = Results(device=ACME, cases=[case("histc/a"), lost])
    page = visit(publish(results), "#view=cases&status=unjudged")
    expect(page.locator(".gate")).to_have_text("Gate failed: INCONCLUSIVE")
    expect(page.locator(".verdict").get_by_text("Free the device's memory")).to_be_visible()
    expect(page.locator(".facts")).to_contain_text("To get it judgedFree the device's memory")
    expect(page.locator(".score .tally li")).to_have_text(["1 pass", "1 unjudged"])
    expect(page.locator(".case .status.unjudged")).to_have_count(1)
    expect(page.locator(".facts")).to_contain_text("3 of those had a right answer")


def test_an_audit_s_first_card_is_labelled_and_says_what_was_followed(visit, publish, case):
    failure = Failure(kind="value", call="aten.mm(a, b)", where=Where(process="rank 1"))
    cases = [
        case("audit/mm", "fail", op="mm", failure=failure, calls=16),
        case("audit/torch.compile", op="torch.compile", calls=4),
    ]
    run = Run(audit="train.py", suites=["audit"], processes={"rank 0": 12, "rank 1": 8})
    page = visit(publish(Results(device=ACME, run=run, cases=cases)))
    card = page.locator(".model")
    facts = dict(zip(*(card.locator(tag).all_inner_texts() for tag in ("dt", "dd")), strict=True))
    assert (facts["Where"], facts["Not judged"]) == ("in rank 1", "80% of the calls")
    assert facts["Compiled graphs"] == "2 of 4 calls judged, in 1 case"
    assert facts["Processes"] == "rank 0 made 12 calls; rank 1 made 8 calls"
    card.get_by_role("link", name="1 case").click()
    expect(page.locator(".case .name code")).to_have_text("audit/torch.compile")
    card.get_by_role("link", name="repro/").click()
    expect(page.get_by_role("button", name="Download script")).to_be_visible()


def test_each_function_of_a_contract_has_its_own_line(visit, publish, case):
    def of(test, aspect, status="pass", **fields):
        params = {"aspect": aspect, "dtype": "float16"}
        return case(f"test_own/{test}", status, params, op="paged_attention", **fields)

    cases = [of("fast", "plain"), of("fast", "window", "fail")]
    cases.append(of("slow", "plain", observed={OPTIONS_LEFT_OUT: "sinks"}))
    page = visit(publish(Results(device=ACME, cases=cases)))
    expect(page.locator(".kernels dd")).to_contain_text(
        ["in 2 cases, with 1 failure (window)", "its function does not name sinks"]
    )
    page.locator(".kernels").get_by_role("link", name="2 cases").click()
    expect(page.locator(".case .name code")).to_contain_text(
        ["fast[aspect=window", "fast[aspect=plain"]
    )


def test_a_budget_shows_what_it_left_out_and_the_seed_of_a_later_failure(visit, publish, case):
    budget = Budget(seconds=600, left_out={"histc": ["histc/b", "histc/c"]})
    cases = [case("histc/a", "fail", seed=7)]
    page = visit(publish(Results(device=ACME, run=Run(budget=budget), cases=cases)), "#view=cases")
    expect(page.locator(".rerun > pre")).to_contain_text("--seed=7 --case=histc/a")
    expect(page.locator(".budget")).to_contain_text("The budget of 10m left out 2 of 3 cases")
    page.get_by_role("link", name="See what was left out").click()
    expect(page.locator(".notes tbody tr:visible")).to_have_text(
        "histc 2 of 3 cases histc/b, histc/c"
    )


def test_the_command_that_the_page_copies_runs_that_case_again(visit, tmp_path):
    def run(command):
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        environment = os.environ | {"PATH": path}
        ran = subprocess.run(
            command, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert ran.returncode == 1, ran.stdout + ran.stderr
        return ran.stdout

    fault = "--emulate=always --fault=cpu-bincount-strided-input"
    run(f"pytest --device=npu {fault} --suite=bincount --level=smoke -k largest -n0")
    clipboard = ["clipboard-read", "clipboard-write"]
    page = visit(
        tmp_path / "conformance-report/report.html", "#view=failures", permissions=clipboard
    )
    case_id = page.locator(".case .name code").first.inner_text()
    page.get_by_role("button", name="Copy command").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    output = run(page.evaluate("navigator.clipboard.readText()"))
    assert "checks in 1 case" in output and f"{case_id}: fail" in output
