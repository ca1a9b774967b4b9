import re
import shlex
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "acme-device"


def test_its_workflow_passes_and_a_repro_follows_the_installed_kernel(harness, python, install):
    site = install(EXAMPLE)
    workflow = (EXAMPLE / ".github/workflows/conformance.yml").read_text()
    options = shlex.split(re.search("run: pytest (.*)", workflow)[1])
    run = harness(*options, "-n0", cwd=Path(site).with_name("source"), PYTHONPATH=site)
    assert run.status == 0, run.output
    assert (run.results["summary"]["pass"], run.results["summary"]["fail"]) == (8, 3)
    assert not run.results["gate"]["warnings"]

    script = run.folder / run.cases["test_histogram/large_counts[dtype=int32]"]["repro"]
    broken = python(script, PYTHONPATH=site)
    assert (broken.returncode, broken.stderr[:14]) == (1, "FAILED (value)")
    kernel = Path(site, "acme_device", "__init__.py")
    kernel.write_text(kernel.read_text().replace("np.uint16", "int"))
    assert python(script, PYTHONPATH=site).returncode == 0
