from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from msgspec.structs import replace

from conformance.formats.results import CATEGORIES, Failure, Finding, Gate, Known
from conformance.reports import junit, markdown, read_results, terminal, write_reports

HOSTILE = "<img src=x> ]]> `a` ``b [c](javascript:d) | \x1b[2J\x00\ud800\u202e\n# e"


def printed(results):
    return "\n".join([*terminal.header(results.device, results.run), *terminal.footer(results)])


def test_every_output_of_an_emulated_run_says_so(sample):
    for render in (printed, markdown.render, junit.render):
        assert "no evidence about hardware" in render(sample)
        assert "EMULATED" not in render(
            replace(sample, device=replace(sample.device, emulated=False))
        )


@pytest.mark.parametrize("render", [printed, markdown.render])
def test_a_summary_says_what_qualifies_the_verdict(sample, render):
    sample.cases[0].unchecked = {"no second card": 3}
    sample.gate.warnings, sample.gate.entries_without_reason = ["a warning"], 2
    text = render(sample)
    assert text.count("no second card") == 1
    for fact in (
        *("Model910", "driver 23.0.RC3", "seed 0", "42 checks in 4 cases", "No score"),
        *("5 checks: no second card", "Fell back to the CPU", "Sums in half precision"),
        *("a warning", "2 entries without a reason", "Gate passed"),
    ):
        assert fact in text


def test_known_failures_keep_their_reason_and_do_not_fail(sample):
    assert "([ticket](https://tickets.example/NPU-12))" in markdown.render(sample)
    root = ElementTree.fromstring(junit.render(sample))
    assert (root.get("tests"), root.get("failures"), root.find(".//failure")) == ("4", "0", None)
    assert root.find(".//skipped").get("message").startswith("known fail: Strides are ignored.")


def test_junit_fails_once_for_each_finding(sample):
    sample.gate = Gate(
        passed=False,
        findings=[
            Finding(category="unexpected pass", case=sample.cases[1].id, reason=""),
            Finding(category="vanished", case="cast/gone", reason=""),
            Finding(category="incomplete", reason="interrupted"),
        ],
    )
    root = ElementTree.fromstring(junit.render(sample))
    failing = [test.get("name") for test in root.findall(".//testcase[failure]")]
    assert failing == [sample.cases[1].id, "vanished: cast/gone", "incomplete: interrupted"]
    assert sum(int(suite.get("failures")) for suite in root) == int(root.get("failures")) == 3


def test_text_from_a_device_stays_text(sample, tmp_path):
    sample.device.name = sample.device.chip = sample.device.why = HOSTILE
    case = sample.cases[0]
    case.id = case.suite = case.message = HOSTILE
    case.failure, case.unchecked = Failure(stderr=HOSTILE), {HOSTILE: 1}
    sample.gate = Gate(
        passed=False,
        findings=[Finding(category="new failure", case=HOSTILE, reason=HOSTILE)],
        known=[Known(cases=[HOSTILE], reason=HOSTILE, link="javascript:alert(1)")],
    )
    write_reports(sample, tmp_path)
    assert read_results(tmp_path).device.name == HOSTILE.replace("\ud800", "?")
    assert "<img src=x>" in ElementTree.parse(tmp_path / "junit.xml").find(".//failure").text
    html = MarkdownIt().enable("table").render((tmp_path / "summary.md").read_text("utf-8"))
    assert not any(tag in html for tag in ("<img", "<a ", "<h1"))
    assert all(line.isprintable() for line in printed(sample).split("\n"))


@pytest.mark.parametrize("render", [printed, markdown.render])
def test_a_summary_gives_the_causes_of_more_failures_than_it_lists(sample, render):
    """Of those that no kernel explains. The others are given by their culprits."""
    cases = [replace(sample.cases[2], id=f"a/{n}", op="saving", aten_ops={}) for n in range(30)]
    assert "Likely causes" not in render(replace(sample, cases=cases[:2], gate=None))
    assert "30 cases: saving: wrong values when" in render(replace(sample, cases=cases, gate=None))


def test_summaries_are_bounded(sample):
    long = "\N{GRINNING FACE}" * 500
    sample.cases = [
        replace(sample.cases[1], suite=f"s{n}", unchecked={f"{n}": 1}) for n in range(99)
    ]
    findings = [Finding(category=each, case=long, reason=long) for each in CATEGORIES] * 50
    sample.gate = Gate(passed=False, findings=findings, warnings=[long] * 99)
    assert len(markdown.render(sample).encode()) <= markdown.SIZE_LIMIT
    assert len(terminal.footer(sample)) < 150
