"""What can be told of the HTML report, the badge and their command without a browser."""

import subprocess
import sys
from xml.etree import ElementTree

import pytest
from msgspec.structs import replace

from conformance.cli import main
from conformance.formats.results import CATEGORIES, STATUSES, Case, Failure, Gate, Known, Run
from conformance.reports import page, write_reports
from conformance.reports.causes import causes


def failing(name, op, *variations, kind="value", detail=""):
    failure = Failure(kind=kind, detail=detail)
    return Case(
        id=name, suite=op, op=op, status="fail", variations=list(variations), failure=failure
    )


def grouped(*cases, known=()):
    found = causes(list(cases), Gate(passed=False, known=list(known)))
    return [(cause.title, "".join(case.id for case in cause.cases)) for cause in found]


def test_one_stride_bug_is_one_cause_however_it_shows():
    assert grouped(
        failing("a", "histc", "input=strided"),
        failing("b", "histc", "input=expanded", "input=offset", kind="shape"),
        failing("c", "histc", "out=transposed"),
        failing("d", "histc", "input=strided", "plain"),
        failing("e", "to", "input=offset+route=to_host"),
    ) == [
        ("histc: wrong values when a tensor is not contiguous", "abc"),
        ("cast: wrong values when a tensor has a storage offset and copying to the host", "e"),
        ("histc: wrong values", "d"),
    ]


def test_a_condition_that_breaks_many_ops_is_one_cause():
    cases = [failing(op, op, "state=other_card") for op in "abc"]
    assert len(grouped(*cases[:2])) == 2
    assert grouped(*cases) == [("a, b, c: wrong values when a second card is used", "abc")]


def test_among_hundreds_of_ops_a_few_bad_layouts_are_bugs_of_their_own():
    passing = [Case(id=f"{n}", suite="s", op=f"{n}", status="pass") for n in range(200)]
    strided = [failing(op, op, "input=strided") for op in "abcdefghijkl"]
    assert len(grouped(*passing, *strided[:3])) == 3
    assert len(grouped(*passing, *strided)) == 1


def test_one_error_or_refusal_in_many_ops_is_one_cause_but_wrong_values_are_not():
    cases = [failing(op, op, kind="unexpected error", detail=f"no '{op}'") for op in "abc"]
    cases += [Case(id=op, suite=op, op=op, status="unsupported") for op in "def"]
    cases += [failing(op, op) for op in "ghi"]
    assert [ids for _, ids in grouped(*cases)] == ["abc", "def", "g", "h", "i"]


def test_errors_group_by_their_wording_but_not_their_numbers():
    details = {"a": "no kernel for int8", "b": "no kernel for float16", "c": "out of memory"}
    cases = [failing(n, "to", kind="unexpected error", detail=d) for n, d in details.items()]
    assert [ids for _, ids in grouped(*cases)] == ["ab", "c"]


def test_a_new_failure_never_hides_among_known_ones():
    cases = [failing(name, "to", "plain") for name in "abc"]
    assert [ids for _, ids in grouped(*cases, known=[Known(cases=["a", "b"])])] == ["c", "ab"]


def test_the_page_has_words_for_every_finding_and_status():
    assert (tuple(page.WORDING), {*page.STATUS_ORDER}) == (CATEGORIES, {*STATUSES, "refused"})


@pytest.mark.parametrize(
    ("run", "shown"),
    [
        (Run(), "25.0%"),
        (Run(filters=["-k cast"]), "Partial run"),
        (Run(shard=(1, 2)), "Partial run"),
        (Run(incomplete="interrupted"), "Incomplete run"),
        (Run(selected=9), "Incomplete run"),
    ],
)
def test_only_a_whole_run_shows_a_score(sample, tmp_path, run, shown):
    statuses = ("pass", "deviation", "skipped", "unsupported")
    cases = [Case(id=status, suite="cast", op="to", status=status) for status in statuses]
    write_reports(replace(sample, run=run, cases=cases, gate=None), tmp_path)
    html, badge = ((tmp_path / name).read_text("utf-8") for name in ("report.html", "badge.svg"))
    assert f">{shown}</strong>" in html and shown.lower() in badge
    assert ("%</strong>" in html) == ("%" in badge) == ("%" in shown)


@pytest.mark.parametrize("emulated", [True, False])
def test_the_page_and_the_badge_say_if_a_run_was_emulated(sample, tmp_path, emulated):
    sample.device.name, sample.device.emulated = '<a href="x">\0', emulated
    write_reports(sample, tmp_path)
    texts = [each.text for each in ElementTree.parse(tmp_path / "badge.svg").iterfind(".//{*}text")]
    assert texts[0] == '<a href="x">\\x00 conformance' and "gate passed" in texts
    assert ("EMULATED" in texts) == emulated
    assert (
        "no evidence about hardware" in (tmp_path / "report.html").read_text("utf-8")
    ) == emulated


def test_the_command_writes_two_files_and_imports_no_torch(sample_path, tmp_path):
    code = "import sys, conformance.cli as cli; sys.exit(cli.main() or 'torch' in sys.modules)"
    command = [sys.executable, "-c", code, "report", sample_path, f"--report-dir={tmp_path}"]
    assert "EMULATED" in subprocess.check_output(command, text=True, cwd=tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"report.html", "badge.svg"}


def test_the_command_makes_the_same_page_as_the_run_did(sample, tmp_path):
    write_reports(sample, tmp_path)
    assert main(["report", str(tmp_path), f"--report-dir={tmp_path / 'again'}"]) == 0
    assert (tmp_path / "again/report.html").read_bytes() == (tmp_path / "report.html").read_bytes()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"format": 1, "dev', "cut short"),
        ("{}", "not a conformance"),
        ('{"format": 9}', "Upgrade"),
    ],
)
def test_the_command_names_a_bad_file(sample_path, tmp_path, capsys, content, cause):
    (bad := tmp_path / "bad.json").write_text(content)
    assert main(["report", str(sample_path), str(bad), f"--report-dir={tmp_path}"]) == 4
    message = capsys.readouterr().err
    assert "bad.json" in message and cause in message
    assert not (tmp_path / "report.html").exists()
