import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tomli

from conformance.cli import main
from conformance.declarations import load_declarations
from conformance.formats.results import AtenOps
from conformance.formats.settings import resolve
from conformance.gate import load_baseline
from conformance.gate.inventory import unpack
from conformance.gate.patterns import matching
from conformance.reports import Journal, read_results, write_reports

CASES = {"cast/a": "pass", "cast/b": "fail", "histc/c": "pass", "histc/d": "crash"}
REPORT = Path("conformance-report")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def save(results_of):
    def write(name, cases=CASES, device=None, **run):
        results = results_of(cases, device, **run)
        journal = Journal(Path(name), results.device, results.run)
        results.cases = [
            journal.append(case, f"# {case.id}\n" * (case.status == "fail"))
            for case in results.cases
        ]
        journal.finish(results)
        return name

    return write


@pytest.fixture
def shard(save):
    def write(index, name=None, **changes):
        cases = dict(list(CASES.items())[index - 1 :: 2])
        return save(name or f"shard{index}", cases, **{"shard": (index, 2), **changes})

    return write


def test_merged_shards_equal_one_run(save, shard):
    assert main(["merge", shard(2), f"{shard(1)}/results.json"]) == 1
    whole = Path(save("whole"))
    for file in (path for path in whole.rglob("*") if path.is_file()):
        assert (REPORT / file.relative_to(whole)).read_bytes() == file.read_bytes()


def test_a_merge_keeps_the_ops_that_coverage_is_counted_against(shard, capsys):
    aten = AtenOps(core=["add"], other=["sym_size"], left_out={"sym_size": "no kernel"})
    main(["merge", shard(1, all_aten_ops=aten), shard(2, all_aten_ops=aten)])
    assert read_results(REPORT).run.all_aten_ops == aten
    assert "Coverage by " in capsys.readouterr().out


def test_a_merge_may_write_over_one_of_its_shards(shard):
    main(["merge", shard(1), shard(2), "--report-dir=shard2"])
    assert [path.read_text() for path in Path("shard2/repro").iterdir()] == ["# cast/b\n"]


def test_merge_gates_by_its_options_and_the_settings(shard):
    merge = ["merge", shard(1), shard(2)]
    assert main([*merge, "--baseline=b.toml", "--update-baseline", "--require-reasons"]) == 0
    Path("pyproject.toml").write_text('[tool.conformance]\ndevice = "npu"\nbaseline = "b.toml"')
    assert main(merge) == 0
    assert main([*merge, "--require-reasons"]) == 1


def test_an_unfinished_shard_fails_the_merge(shard):
    options = ["--baseline=b.toml", "--update-baseline"]
    assert main(["merge", shard(1), shard(2, selected=3), *options]) == 1
    assert read_results(REPORT).run.incomplete == "shard 2/2: only 2 of 3 cases ran"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"seed": 1}, "differ in seed: 0 and 1"),
        ({"level": "smoke"}, "differ in level"),
        ({"build_id": "yesterday"}, "differ in build id: none and yesterday"),
        ({"harness": "9"}, "differ in harness version"),
        ({"device": {"name": "cuda"}}, "differ in device"),
        ({"device": {"emulated": True}}, "differ in emulation"),
        ({"device": {"versions": {"torch": "3"}}}, "differ in versions"),
        ({"shard": (2, 3)}, "differ in number of shards"),
        ({"shard": (1, 2)}, "are each shard 1/2"),
    ],
)
def test_merge_refuses_a_mix(shard, capsys, changes, cause):
    assert main(["merge", shard(1), shard(2, **changes)]) == 4
    assert cause in capsys.readouterr().err
    assert not REPORT.exists()


def test_merge_refuses_shards_that_are_all_of_another_build(shard, capsys):
    shards = shard(1, build_id="7"), shard(2, build_id="7")
    assert main(["merge", *shards, "--build-id=8"]) == 4
    assert "is 7, not 8" in capsys.readouterr().err
    assert main(["merge", *shards, "--build-id=7"]) == 1


def test_a_refused_merge_supersedes_the_last_one_and_no_shard(save, shard):
    assert main(["merge", save("green", {"cast/a": "pass"})]) == 0
    assert main(["merge", shard(1)]) == 4
    assert "Gate passed" not in (REPORT / "summary.md").read_text()
    assert main(["merge", "shard1", "--report-dir=shard1"]) == 4
    assert not read_results(Path("shard1")).run.superseded


@pytest.mark.parametrize("how", ["a broken link", "UTF-16", "not text"])
def test_merge_skips_no_pyproject(save, capsys, how):
    settings, path = '[tool.conformance]\nbaseline = "missing.toml"', Path("pyproject.toml")
    if how == "a broken link":
        path.symlink_to("gone.toml")
    else:
        path.write_bytes(
            settings.encode("utf-16") if how == "UTF-16" else b"# \xe9\n" + settings.encode()
        )
    assert main(["merge", save("green", {"cast/a": "pass"})]) == 4
    assert ("missing.toml" if how == "UTF-16" else "pyproject.toml") in capsys.readouterr().err


def test_merge_refuses_a_missing_shard_or_a_repeated_case(shard, capsys):
    assert main(["merge", shard(2)]) == 4
    assert main(["merge", shard(1), shard(1, "again", shard=(2, 2))]) == 4
    missing, repeated = capsys.readouterr().err.splitlines()
    assert "shard 1/2 is missing" in missing and "appears 2 times" in repeated


@pytest.mark.parametrize("repro", ["../private.py", "link.py", "{root}/private.py", "\0"])
def test_merge_follows_no_path_out_of_a_report_folder(results_of, tmp_path, repro):
    Path("private.py").write_text("private")
    case = {"status": "fail", "repro": repro.format(root=tmp_path)}
    write_reports(results_of({"cast/a": case}), Path("run"))
    Path("run/link.py").symlink_to(tmp_path / "private.py")
    assert main(["merge", "run"]) == 1
    assert read_results(REPORT).cases[0].repro is None


@pytest.mark.parametrize(
    ("new", "run", "status", "shown"),
    [
        (CASES, {}, 0, "0 regressions, 0 fixes"),
        (CASES | {"cast/b": "pass"}, {}, 0, "Fixes:\n  cast/b: fail -> pass"),
        (CASES | {"cast/e": "fail"}, {}, 0, "Failures in new cases:\n  cast/e"),
        (CASES | {"cast/a": "fail"}, {}, 1, "Regressions:\n  cast/a: pass -> fail"),
        (CASES | {"cast/a": "unsupported"}, {}, 1, "pass -> unsupported"),
        (CASES | {"cast/b": "skipped"}, {}, 1, "fail -> skipped"),
        (CASES | {"cast/b": "crash"}, {}, 1, "was fail, now crash"),
        (CASES, {"incomplete": "interrupted"}, 1, "incomplete: interrupted"),
        ({"cast/a": "pass"}, {}, 1, "histc/c: pass -> vanished"),
        ({"cast/a": "pass"}, {"filters": ["-k a"]}, 0, "0 regressions, 0 fixes, 3 cases of"),
        ({"cast/a": "pass"}, {"filters": ["-k a"]}, 0, "Other changes:\n  the new run lacks"),
        (CASES | {"cast/b": "pass"}, {"seed": 1}, 0, "pass, but other inputs may miss the bug"),
    ],
)
def test_diff(save, capsys, new, run, status, shown):
    assert main(["diff", save("old"), save("new", new, **run)]) == status
    assert shown in capsys.readouterr().out


def test_init_adds_to_a_project_and_overwrites_nothing():
    project, declared = Path("pyproject.toml"), Path("conformance-declarations.toml")
    project.write_text('[project]\nname = "mine"')
    assert main(["init", "--device=npu"]) == 0
    data = tomli.loads(text := project.read_text())
    assert (data["project"]["name"], data["tool"]["conformance"]["emulate"]) == ("mine", "never")
    declared.write_text("# Mine.")
    assert main(["init", "--device=cuda"]) == 0
    assert (project.read_text(), declared.read_text()) == (text, "# Mine.")


def test_init_loads_the_device_and_uses_the_vendors_environment():
    assert main(["init", "--device=mine", "--device-import=my.backend:start"]) == 0
    assert resolve({}, Path.cwd()).device_import == ("my.backend:start",)
    workflow = Path(".github/workflows/conformance.yml").read_text()
    for part in (
        "--device-import=my.backend:start",
        "schedule:",
        "--build-id=",
        "WARNING",
        "source ",
    ):
        assert part in workflow
    assert "venv" not in workflow
    assert main(["init", "--device=mine", "--device-import=a; rm b"]) == 4


def test_cudas_starting_baseline_names_real_cases_and_says_that_none_was_run(samples):
    main(["init", "--device=cuda"])
    ids = sorted(unpack((samples / "case-ids.txt").read_text().splitlines()))
    known = load_baseline(Path("conformance-baseline.toml")).known
    assert len(known) == 6
    for entry in known:
        assert entry.reason.startswith("Read, not run")
        assert all(any(matching(name, ids)) for name in entry.cases)


def test_the_examples_that_init_writes_are_valid():
    main(["init", "--device=npu"])
    path = Path("conformance-declarations.toml")
    path.write_text(re.sub(r"^# (?=\[\[|\w+ = )", "", path.read_text(), flags=re.MULTILINE))
    declared = load_declarations(path)
    assert declared.float8 and declared.unsupported and declared.deviations and declared.tolerances


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not on PATH")
def test_the_workflow_passes_actionlint():
    main(["init", "--device=npu"])
    command = ["actionlint", ".github/workflows/conformance.yml"]
    lint = subprocess.run(command, capture_output=True, text=True)
    assert lint.returncode == 0, lint.stdout


@pytest.mark.parametrize(
    "argv",
    [
        *([], ["merg"], ["merge"], ["init", "--device=a b"]),
        *(["diff", "no.json", "no.json"], ["report", "too-long" * 99]),
    ],
)
def test_bad_usage_gets_one_line_and_status_4(capsys, argv):
    assert main(argv) == 4
    assert len(capsys.readouterr().err.splitlines()) == 1


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_reader_that_has_left_gets_no_traceback(save, unbuffered):
    script = "import sys; from conformance.cli import main; sys.exit(main())"
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as stdout:
        ran = subprocess.run(
            [sys.executable, "-c", script, "diff", save("run"), "run"],
            stdout=stdout,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
        )
    assert (ran.returncode, ran.stderr) == (2, b"")


def test_the_commands_import_no_torch(save):
    script = (
        "import sys; from conformance.cli import main\n"
        "main(['merge', 'run']); main(['diff', 'run', 'run']); main(['init', '--device=npu'])\n"
        "sys.exit('torch' in sys.modules)"
    )
    save("run")
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


def test_report_writes_where_the_project_says(save):
    Path("pyproject.toml").write_text('[tool.conformance]\nreport-dir = "site"\n')
    assert main(["report", save("run")]) == 0
    assert Path("site/report.html").is_file()
    assert not REPORT.exists()
