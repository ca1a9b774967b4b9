"""Five files that vendors wrote. They are not ours to ship, so they lie beside the checkout."""

from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[3] / "shared" / "vendor-tests"
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason=f"there is no {FOLDER}")

FILES = {"npu": "test_npu_*.py", "cuda": "test_megablocks_*.py", "ipu": "test_popart_*.py"}
FAULTS = {
    "npu": [
        "openvino-bincount-int-weights-dtype",
        "mps-uint8-to-float-signed",
        "npu-bare-device-is-last-card",
    ],
    "cuda": ["paddle-bincount-recounts-later-blocks"],
    "ipu": ["inductor-bucketize-nan-first-bucket"],
}


@pytest.mark.parametrize(("name", "items"), [("npu", 16), ("cuda", 54), ("ipu", 36)])
def test_every_item_passes(harness, name, items):
    run = harness(f"--device={name}", "--emulate=always", *FOLDER.glob(FILES[name]))
    assert run.status == 0, run.output
    assert [case["status"] for case in run.cases.values()] == ["pass"] * items


@pytest.mark.parametrize("name", FILES)
def test_a_fault_fails_each_file(harness, python, name):
    files, faults = list(FOLDER.glob(FILES[name])), [f"--fault={f}" for f in FAULTS[name]]
    run = harness(f"--device={name}", "--emulate=always", "-n0", *faults, *files)
    failed = [case for case in run.cases.values() if case["status"] != "pass"]
    assert run.status == 1, run.output
    assert {case["suite"] for case in failed} == {file.stem for file in files}
    assert {case["status"] for case in failed} == {"fail"}
    script = run.folder / failed[0]["repro"]
    assert python(script, "-n0").returncode == 1
    assert python(script, "-n0", CONFORMANCE_FAULTS="").returncode == 0
