"""The end of a run or a merge: update the baseline if asked, then judge."""

from pathlib import Path

from msgspec.structs import replace

from conformance.errors import SetupError
from conformance.files import MEBIBYTE, write_atomically
from conformance.gate.baseline import Baseline, load_baseline, parse_baseline
from conformance.gate.editing import rewrite
from conformance.gate.extent import run_findings
from conformance.gate.judgement import LENIENT, Policy, judge
from conformance.gate.update import revise
from conformance.results import Gate, Results
from conformance.toml import SIZE_LIMIT, TomlFile


def conclude(
    results: Results, path: Path | None = None, policy: Policy = LENIENT, *, update: bool = False
) -> Gate:
    """The gate, by the baseline at `path`. The exit status is 0 if it passed, and 1 if not."""
    baseline = load_baseline(path, missing_ok=update) if path else None
    if not (update and path):
        return judge(results, baseline, policy)
    if problem := next(run_findings(results), None):
        return replace(judge(results, baseline), update=f"{path} not written: {problem.reason}")
    new = _write(results, baseline, path)
    # An update accepts the run as it is, so the policy does not apply.
    outcome = "is up to date" if new == baseline else "updated" if baseline else "created"
    return replace(judge(results, new), update=f"{path} {outcome}")


def _write(results: Results, old: Baseline | None, path: Path) -> Baseline:
    file = TomlFile.read(path) if path.exists() else TomlFile(path, "")
    blank = Baseline(device=results.device.name, emulated=results.device.emulated)
    text = rewrite(file, old, *revise(results, old or blank))
    if len(text.encode()) > SIZE_LIMIT:
        raise SetupError(f"{path} would outgrow the limit of {SIZE_LIMIT // MEBIBYTE} MiB")
    new = parse_baseline(TomlFile(path, text))  # Never write what could not be read back.
    if text != file.text:
        write_atomically(path.resolve(), text)  # Resolved, so that a link stays a link.
    return new
