"""Every report says that a run is inconclusive, and how much of it went unjudged."""

from xml.etree import ElementTree

import pytest

from conformance.formats.migration import migrate_results
from conformance.formats.results import SAMPLED_OUT, AtenOps, Case, DeviceInfo, Results, Run
from conformance.reports import model_summary, read_results, terminal, unjudged, write_reports
from conformance.reports.coverage import coverage
from conformance.reports.trend import Trend

MEMORY = "the device ran out of memory"


def case(op, status, **fields):
    return Case(id=f"s/{op}", suite="s", op=op, status=status, **fields)


def run_of(*cases, **run):
    device = DeviceInfo(name="npu", emulated=False)
    return Results(device=device, run=Run(**{"harness": "0.3.0", **run}), cases=list(cases))


GOOD = case("add", "pass", checks=197, unchecked={"ties": 7}, free_elements=1200)
LOST = case("histc", "unjudged", message=MEMORY, unchecked={MEMORY: 3}, unjudged={MEMORY: 3})


def texts_of(results, folder):
    write_reports(results, folder)
    names = "summary.md", "report.html", "junit.xml", "badge.svg"
    texts = {name: (folder / name).read_text() for name in names}
    return texts | {"terminal": "\n".join(terminal.footer(results))}


def test_each_report_has_the_headline_the_remedies_and_the_share(tmp_path):
    texts = texts_of(run_of(GOOD, LOST), tmp_path)
    headline = "Gate FAILED: the run is INCONCLUSIVE (unjudged: 1)"
    assert texts["terminal"].endswith(headline) and texts["summary.md"].startswith(f"## {headline}")
    assert "INCONCLUSIVE" in texts.pop("badge.svg")
    for text in texts.values():
        for words in (
            "INCONCLUSIVE",
            "memory and run again",
            "--update-baseline",
            "200 checks (1.5%)",
        ):
            assert words in text
    assert read_results(tmp_path).culprits == []


def test_other_findings_come_first_and_a_passing_run_says_no_such_thing(tmp_path):
    texts = texts_of(run_of(GOOD, LOST, case("mul", "fail")), tmp_path)
    assert texts["terminal"].endswith("unjudged: 1). Part of the run is INCONCLUSIVE")
    assert "gate failed" in texts["badge.svg"]
    assert all("INCONCLUSIVE" in text for text in texts.values())
    assert not any("INCONCLUSIVE" in text for text in texts_of(run_of(GOOD), tmp_path).values())


def test_a_reason_stays_text(tmp_path):
    lost = case("<i>", "unjudged", message="<b>`x`\x1b[2J")
    texts = texts_of(run_of(GOOD, lost), tmp_path)
    assert "<b>`x`" not in texts["report.html"] and not any("\x1b" in t for t in texts.values())
    assert "<b>" in ElementTree.fromstring(texts["junit.xml"]).find(".//failure").get("message")


def test_the_share_keeps_apart_what_has_no_right_answer():
    sampled = case("mm", "pass", checks=10**6, unchecked={SAMPLED_OUT: 50})
    assert unjudged.share(run_of(GOOD, LOST, sampled)) == (
        "Unjudged: 3 of 1,000,200 checks (0.01%). Apart from those, 7 left open by PyTorch or no "
        "valid call, and 1,200 elements free to hold any value. The audit sampled out 50 calls."
    )
    assert unjudged.share(run_of()).startswith("Unjudged: 0 of 0 checks (0%).")
    assert unjudged.share(migrate_results(run_of(GOOD, harness="0.2.0"))).startswith(
        "Unjudged: at most 7 checks."
    )


@pytest.mark.parametrize(
    ("cases", "title"), [([GOOD], "No wrong op was found"), ([GOOD, LOST], "INCONCLUSIVE")]
)
def test_an_audit_opens_with_its_doubt(cases, title):
    opening, *_ = model_summary.sections(run_of(*cases, suites=["audit"], audit="train.py"))
    assert opening.title.partition(",")[0] == title


def test_an_unjudged_op_is_a_gap_in_coverage_and_no_failure():
    scope, *_ = coverage(run_of(GOOD, LOST, all_aten_ops=AtenOps(core=["histc"]))).scopes
    assert scope.gaps["not judged"] == {"histc": f"unjudged: {MEMORY}"}
    assert not scope.of_those["with a failure"]


def test_an_unjudged_run_ends_no_failure_of_a_trend():
    trend = Trend([run_of(GOOD, case("histc", "fail")), run_of(GOOD, LOST)])
    assert [episode.ended for episode in trend.episodes] == [None]
    assert [point.is_inconclusive for point in trend.points] == [False, True]
