import json
from pathlib import Path

import jsonschema
import pytest
from msgspec.structs import replace

from conformance.errors import SetupError
from conformance.gate import evaluate_run
from conformance.reports import Journal, read_results, schema, storage, write_reports
from conformance.reports.scripts import script_name

MINIMAL = {
    "format": 1,
    "device": {"name": "npu", "emulated": True},
    "cases": [{"id": "a/b", "suite": "a", "op": "a", "status": "fail", "checks": 1, "message": ""}],
    "summary": {"pass": 0, "fail": 1},
}


def test_the_published_schema_is_current():
    published = Path(__file__).parents[2] / "docs" / "results.schema.json"
    remedy = "python -m conformance.reports.schema > docs/results.schema.json"
    assert published.read_text() == schema.render(), remedy


def test_old_minimal_and_fresh_results_follow_the_schema(sample, sample_path):
    validator = jsonschema.Draft202012Validator(json.loads(schema.render()))
    for data in (MINIMAL, json.loads(sample_path.read_text()), json.loads(storage.encode(sample))):
        assert list(validator.iter_errors(data)) == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_minimal_file_opens_and_can_be_reported(tmp_path, encoding):
    (tmp_path / "in.json").write_text(json.dumps(MINIMAL), encoding)
    write_reports(read_results(tmp_path / "in.json"), tmp_path)
    assert [finding.case for finding in read_results(tmp_path).gate.findings] == ["a/b"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "cut short"),
        (json.dumps(MINIMAL).encode()[:-20], "cut short"),
        (b"\x89PNG\xff\xfe", "not JSON"),
        (b'{"tests": []}', "not a conformance results file"),
        (b"[]", "not a conformance results file"),
        (b'{"format": 2, "cases": 7}', "format 2.*Upgrade"),
    ],
)
def test_a_bad_file_gets_its_cause(tmp_path, content, cause):
    (tmp_path / "results.json").write_bytes(content)
    with pytest.raises(SetupError, match=cause):
        read_results(tmp_path)


def test_an_oversized_file_is_refused(sample_path, monkeypatch):
    monkeypatch.setattr(storage, "SIZE_LIMIT", 100)
    with pytest.raises(SetupError, match="larger than the limit"):
        read_results(sample_path)


def test_a_killed_run_keeps_its_finished_cases_and_never_passes(sample, tmp_path):
    journal = Journal(tmp_path, sample.device, sample.run)
    finished = [journal.append(sample.cases[1])]
    with (tmp_path / "cases.jsonl").open("a") as file:
        file.write('{"id": "bincount/to')
    results = read_results(tmp_path)
    assert results.cases == finished
    assert [finding.category for finding in evaluate_run(results).findings] == ["incomplete"]


@pytest.mark.parametrize("finished", [True, False])
def test_a_new_run_removes_the_last_report_and_nothing_else(sample, tmp_path, finished):
    journal = Journal(tmp_path, sample.device, sample.run)
    first = journal.append(sample.cases[0], "print()")
    assert (tmp_path / first.repro).read_text() == "print()"
    if finished:
        journal.finish(
            replace(sample, cases=[first, replace(first, id="b", repro="repro/mine.py")])
        )
        assert not (tmp_path / "cases.jsonl").exists()
    (tmp_path / "repro" / "mine.py").touch()
    Journal(tmp_path, sample.device, sample.run)
    assert {path.name for path in tmp_path.rglob("*.*")} == {"results.json", "mine.py"}
    assert read_results(tmp_path).cases == []


def test_a_folder_that_cannot_be_written_is_a_setup_error(sample, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match="cannot write to"):
        Journal(tmp_path / "file" / "report", sample.device, sample.run)


def test_script_names_are_safe_unique_and_readable():
    ids = ["a/b[x=1]", "a/b[x=-1]", "a/B[x=1]", "../../b", "", "x" * 999, "\ud800"]
    paths = [Path(script_name(case_id).lower()) for case_id in ids]
    assert len(set(paths)) == len(ids)
    assert all(path.parent == Path("repro") and len(path.name) < 120 for path in paths)
    assert paths[0].name.startswith("a-b-x-1-")


def test_the_sample_of_format_1_keeps_its_meaning(sample):
    assert sample.run.all_aten_ops.left_out == {"sym_size": "no device has a kernel for it"}
    assert (sample.cases[1].aten_ops, sample.gate.passed) == ({"bincount": "fallback"}, True)
