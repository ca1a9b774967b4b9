"""The files that earlier releases wrote open whole. Those in `samples/0.2.0` are of 61194e5."""

import json
import subprocess
import sys

import msgspec
import pytest
import tomli

from conformance.formats.workload import read_workload
from conformance.gate import evaluate_run, load_baseline
from conformance.reports import read_results


def holds(read, stored):
    """Tells whether every value that was stored is among what was read."""
    if isinstance(stored, dict):
        return all(key in read and holds(read[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(read) == len(stored) and all(map(holds, read, stored))
    return read == stored


def as_data(model):
    return json.loads(msgspec.json.encode(model))


@pytest.mark.parametrize(
    ("name", "parse", "read"),
    [
        ("results-1.json", json.loads, read_results),
        ("baseline-1.toml", tomli.loads, load_baseline),
        ("workload-1.json", json.loads, read_workload),
        ("0.2.0/results.json", json.loads, read_results),
        ("0.2.0/baseline.toml", tomli.loads, load_baseline),
        ("0.2.0/workload.json", json.loads, read_workload),
    ],
)
def test_nothing_that_was_stored_is_lost(samples, name, parse, read):
    assert holds(as_data(read(samples / name)), parse((samples / name).read_text()))


def test_stored_results_get_the_verdict_that_they_had(samples):
    results = read_results(samples / "0.2.0/results.json")
    gate = evaluate_run(results, load_baseline(samples / "0.2.0/baseline.toml"))
    assert (gate.passed, gate.known) == (True, results.gate.known)


def test_a_refusal_that_the_first_release_counted_as_unchecked_is_a_refusal(results_of):
    reason = "histc is refused for some inputs"
    (case,) = results_of(
        {"histc/a": {"status": "pass", "unchecked": {reason: 2}}}, harness="0.1.0"
    ).cases
    assert (case.refused, case.unchecked) == ({reason: 2}, {})


def test_an_unchanged_device_passes_a_stored_baseline_and_a_stored_workload(samples, tmp_path):
    options = "--device=npu", "--emulate=always", "--fault=cpu-bincount-strided-input", "-q", "-n0"
    stored = (
        f"--baseline={samples}/0.2.0/baseline.toml",
        f"--workload={samples}/0.2.0/workload.json",
    )
    command = sys.executable, "-m", "pytest", *options, *stored, "--suite=bincount", "--level=smoke"
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout
    assert {case.suite for case in read_results(tmp_path / "conformance-report").cases} == {
        "bincount",
        "workload",
    }
