"""What each view of one run shows. `visit` also fails a test on any error or request."""

import shlex

import pytest
from playwright.sync_api import expect

from conformance.formats.results import (
    Accuracy,
    AtenOps,
    Budget,
    Case,
    Culprit,
    DeviceInfo,
    Element,
    Failure,
    Known,
    Results,
    Run,
    Where,
)
from conformance.gate import evaluate_run
from conformance.reports import payload

BINS = "histc/bins[dtype=float32]"
HOSTILE = "</script><img src=x onerror=alert(1)><!-- '\"\u202e"


def test_the_summary_and_notes_read_without_javascript(visit, report):
    text = visit(report, java_script_enabled=False).locator("body").inner_text()
    for fact in (
        *("no evidence about hardware", "X1", "Gate failed", "22 new failures", "70.1%"),
        *("174 checks in 87 cases", "What to fix first", "_to_copy"),
        *("Shapes are static.", "upper bin", "the CPU refuses it too", "fell back to the CPU"),
        *("needs two cards", "need JavaScript", "0 of 2 Core ATen ops, 1 of 3 ATen ops"),
    ):
        assert fact in text


def test_failures_are_grouped_with_new_ones_first(visit, report):
    page = visit(report, "#view=failures")
    expect(page.locator(".causes h2")).to_have_text(
        ["New failures 22 cases, 3 likely causes", "Known failures 1 case, 1 likely cause"]
    )
    page.locator(".cause > summary").first.press("Enter")
    expect(page.locator(".case")).to_have_count(10)
    page.get_by_role("button", name="Show more (10 left)").click()
    expect(page.locator(".case")).to_have_count(20)


def test_a_failure_shows_its_evidence_and_hands_over_its_script(visit, report):
    page = visit(
        report, "#view=failures&status=known", permissions=["clipboard-read", "clipboard-write"]
    )
    expect(page.locator("tr.wrong > *")).to_have_text(["[1]", "5.0", "wrong: 2.0"])
    expect(page.get_by_role("img", name="Expected and actual bins")).to_be_visible()
    expect(page.locator(".facts a[rel]")).to_have_attribute("href", "https://bugs.example/7")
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


def test_hundreds_of_ops_show_their_failures_first(visit, publish, troubled, open_view):
    cases = [
        Case(id=f"opinfo/{op}", suite="opinfo", op=op, status="pass", checks=1, params={"op": op})
        for op in map("op{:03}".format, range(200))
    ]
    cases[-1].status = "fail"
    results = Results(device=troubled.device, run=Run(shard=(1, 2)), cases=cases)
    page = visit(publish(results))
    expect(page.locator(".matrix tbody th").first).to_have_text("op199")
    page.get_by_label("Op", exact=True).select_option("op150")
    expect(page.locator(".matrix tbody th")).to_have_text(["op150"])
    open_view(page, "coverage")
    expect(page.locator("#view .notice")).to_have_text("This coverage is partial: shard 1/2")
    page.get_by_text("with a failure", exact=True).click()
    page.get_by_role("link", name="op199", exact=True).click()
    expect(page.locator(".case .name code")).to_have_text("opinfo/op199")


@pytest.mark.parametrize("link", ["javascript:alert(1)", f" data:text/html,{HOSTILE}"])
def test_markup_stays_text(visit, link, publish, open_view, each_view):
    elements = [Element([], HOSTILE, HOSTILE, HOSTILE, True)]
    failure = Failure(call=HOSTILE, detail=HOSTILE, dtype=HOSTILE, elements=elements)
    bad = Case(id=HOSTILE, suite=HOSTILE, op=HOSTILE, status="fail", failure=failure)
    bad.message, bad.observed = HOSTILE, {HOSTILE: HOSTILE}
    bad.aten_ops = {HOSTILE: "fallback"}
    results = Results(device=DeviceInfo(name=HOSTILE, emulated=False, chip=HOSTILE), cases=[bad])
    results.run.all_aten_ops = AtenOps(core=[HOSTILE], left_out={HOSTILE: HOSTILE})
    results.gate = evaluate_run(results)
    results.gate.known = [Known(cases=[HOSTILE], reason=HOSTILE, link=link)]
    results.device.versions = {HOSTILE: HOSTILE}
    results.run.build_id = HOSTILE
    results.run.budget = Budget(seconds=1, left_out={HOSTILE: [HOSTILE]})
    bad.accuracy = [Accuracy(op=HOSTILE, dtype=HOSTILE, worst=1, typical=1, bound=1, samples=1)]
    results.culprits = [Culprit(op=HOSTILE, cases=[HOSTILE], symptom=f"`{HOSTILE}`", error=HOSTILE)]
    page = visit(publish(results, results, results), "#q=img")
    for _ in each_view(page):
        text = page.locator("main").inner_text()
        assert "<img src=x" in text and "\u202e" not in text
        expect(page.locator("img, a:not([href^='#'])")).to_have_count(0)
    open_view(page, "cases")
    command = shlex.split(page.locator(".rerun > pre").inner_text())
    assert command[2:] == ["--case=" + HOSTILE.replace("\u202e", "\\u202e")]


@pytest.mark.parametrize("limit", ["SCRIPT_LIMIT", "BUDGET"])
def test_a_script_over_a_limit_is_named_instead(visit, monkeypatch, limit, publish, troubled):
    monkeypatch.setattr(payload, limit, 10)
    page = visit(publish(troubled), "#view=cases&status=known")
    expect(page.locator(".rerun")).to_contain_text("report folder for repro/histc-bins")


def test_a_run_with_no_cases_opens(visit, publish, troubled, each_view):
    page = visit(publish(Results(device=troubled.device, cases=[])))
    assert list(each_view(page)) == ["overview", "failures", "cases", "portability"]
    expect(page.locator(".score")).to_contain_text("Nothing judged")


def test_the_page_leads_with_each_culprit_and_its_simplest_failure(visit, publish, case):
    def through(op, *kernels):
        failure = Failure(kind="value", call=f"torch.{op}(input)", detail="result[0] is 3")
        failure.arguments = {"input": "int8[1] = [2]"}
        setattr(failure, "kernels" if len(kernels) == 1 else "suspects", list(kernels))
        aten_ops = dict.fromkeys(kernels, "native")
        return case(f"opinfo/{op}", "fail", op=op, failure=failure, aten_ops=aten_ops)

    cases = [through("kron", "mul", "view"), through("outer", "mul", "view"), through("mul", "mul")]
    cases += [through(op, op) for op in ("exp", "log", "sin")]
    cases += [case("opinfo/view", aten_ops={"view": "native"}), case("device/streams", "timeout")]
    page = visit(publish(Results(device=DeviceInfo(name="acme", emulated=False), cases=cases)))
    expect(page.locator(".culprits h2")).to_contain_text("4 culprits for 6 of 7 failures")
    expect(page.locator(".culprit:visible h3 code")).to_have_text(["mul", "exp", "log"])
    expect(page.locator(".leads a")).to_have_text(["device: hangs", "1 case"])
    first = page.locator(".culprit").first
    expect(first).to_be_in_viewport()
    evidence = "torch.mul(input)\n  input: int8[1] = [2]\nresult[0] is 3"
    assert first.locator("pre").inner_text() == evidence
    first.get_by_role("link", name="3 cases").click()
    expect(page.locator(".case .name code")).to_have_text(
        ["opinfo/kron", "opinfo/mul", "opinfo/outer"]
    )
    first.get_by_role("link", name="opinfo/mul").click()
    expect(page.locator(".facts")).to_contain_text("Culpritmul")
    page.get_by_role("link", name="device: hangs").click()
    expect(page.locator(".case .name code")).to_have_text("device/streams")


def test_a_refusal_is_a_failure_with_its_call_and_its_whole_error(visit, mixed, open_view):
    page = visit(mixed)
    cell = page.get_by_label("addr, int8: 1 pass, 1 undeclared refusal; fails the gate")
    expect(cell).to_contain_class("refused")
    expect(page.locator(".culprit pre")).to_contain_text("[...] RuntimeError: no kernel for addr")
    open_view(page, "cases")
    page.get_by_label("Status").select_option(label="any failure")
    expect(page.locator(".case > summary > .status")).to_have_text(["fail", "undeclared refusal"])
    refusal = page.locator(".case", has_text="opinfo/addr")
    refusal.locator("summary").click()
    expect(refusal.locator("pre").first).to_have_text("torch.addr(input) input: int8[1] = [3]")
    assert (
        refusal.locator(".facts pre")
        .inner_text()
        .endswith("HERE\nRuntimeError: no kernel for addr")
    )
    expect(refusal.get_by_role("button", name="Download script")).to_be_visible()


def test_a_fallback_stands_out_can_be_filtered_and_names_its_op(visit, mixed):
    page = visit(mixed)
    fallback = page.get_by_label("max, float32: 1 pass by fallback")
    plain = page.get_by_label("softmax, float32: 1 pass", exact=True)
    look = "cell => [getComputedStyle(cell).color, getComputedStyle(cell, '::before').content]"
    assert not {*fallback.evaluate(look)} & {*plain.evaluate(look)}
    page.get_by_role("link", name="1 case fell back to the CPU").click()
    expect(page.get_by_label("Status")).to_have_value("fallback")
    expect(page.locator(".facts")).to_contain_text("Fell backwhere, to the CPU")


def test_the_device_suite_has_a_matrix_of_its_own(visit, mixed):
    page = visit(mixed)
    ops, semantics = page.locator(".matrix").all()
    expect(ops.get_by_role("rowheader", name="_copy")).to_have_count(0)
    expect(semantics.locator("tbody th")).to_have_text(["_copy", "addr"])
    ops.get_by_label("addr, int8").click()
    expect(page.locator(".case .name code")).to_have_text(
        ["opinfo/addr[dtype=int8]", "opinfo/addr_small[dtype=int8]"]
    )


def test_portability_explains_a_skip_is_searched_and_leads_to_cases(visit, mixed):
    page = visit(mixed, "#view=portability")
    subjects = page.locator(".notes tbody th:visible")
    expect(subjects).to_have_count(3)
    page.get_by_role("searchbox").fill("aten::where")
    expect(subjects).to_have_text("where")
    page.get_by_role("searchbox").fill("abs")
    expect(subjects).to_contain_text("needs ops that run one at a time")
    page.locator(".notes").get_by_role("link", name="1 case").click()
    expect(page.locator(".case .name code")).to_have_text("opinfo/graph")
    expect(page.locator(".facts")).to_contain_text("needs ops that run one at a time")


def test_markup_stays_text_in_the_cards_of_an_audit_and_of_a_contract(visit, publish):
    failure = Failure(call=HOSTILE, arguments={HOSTILE: HOSTILE}, where=Where(module=HOSTILE))
    failure.detail = failure.diagnosis = f"`{HOSTILE}`"
    params = {"aspect": HOSTILE, "dtype": HOSTILE}
    bad = Case(id=HOSTILE, suite="audit", op=HOSTILE, status="fail", failure=failure, params=params)
    run = Run(audit=HOSTILE, suites=["audit"], processes={HOSTILE: 1, "the script": 1})
    page = visit(
        publish(Results(device=DeviceInfo(name="a", emulated=False), run=run, cases=[bad]))
    )
    for card in ".model", ".kernels":
        text = page.locator(card).inner_text()
        assert "<img src=x" in text and "\u202e" not in text
    expect(page.locator("img")).to_have_count(0)
