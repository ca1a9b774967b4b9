"""Runs that end in other ways than wrong values, and runs that are not of the usual suites."""

from playwright.sync_api import expect

from conformance.formats.results import DeviceInfo, Failure, Results, Run, Where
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
    expect(page.get_by_text("Free the device's memory")).to_be_visible()
    expect(page.locator(".score .tally li")).to_have_text(["1 pass", "1 unjudged"])
    expect(page.locator(".case .status.unjudged")).to_have_count(1)
    expect(page.locator(".facts")).to_contain_text("3 of those had a right answer")
