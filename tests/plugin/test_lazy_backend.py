"""A backend that nobody here wrote: PyTorch's own lazy tensors."""

from pathlib import Path

BASELINE = Path(__file__).parents[2] / "examples" / "backends" / "lazy" / "baseline.toml"


def test_lazy_runs_to_the_end_and_is_green_on_its_baseline(project):
    ran = project.pytest(
        "--device=lazy",
        "--device-import=torch._lazy.ts_backend:init",
        "--level=smoke",
        f"--baseline={BASELINE}",
        "--require-reasons",
    )
    assert ran.status == 0, ran.output
    assert ran.results["run"]["incomplete"] == ""
    assert len(ran.cases) == ran.results["run"]["selected"]
    assert not ran.results["device"]["emulated"]

    cases = ran.cases.values()
    passing = [case for case in cases if case["status"] == "pass"]
    assert {case["suite"] for case in passing} == {
        "bincount",
        "bucketize",
        "cast",
        "device",
        "histc",
    }
    for op in ("bincount", "bucketize", "histc", "searchsorted"):
        executions = {case["aten_ops"].get(op, "unknown") for case in passing}
        assert executions - {"unknown"} == {"fallback"}, op
