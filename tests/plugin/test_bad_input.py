"""Exit 4, one short message, no traceback, and the last report is still there."""

import pytest


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--device=nup", "Did you mean 'npu'?"),
        ("--device=npu:2", "npu has no card 2"),
        ("--device=ipu --emulate=never", "torch 2.0.1"),
        ("--device=cpu --device-import=no_such_module", "No module named 'no_such_module'"),
        ("--device=cpu --suite=histc,bincont", "Did you mean 'bincount'?"),
        ("--device=cpu --level=smok", "Did you mean 'smoke'?"),
        ("--device=cpu --suite=histc --op=hist", "Did you mean 'histc'?"),
        ("--device=cpu -n0 --case=histc/given_rang[dtype=int8]", "histc/given_range[dtype=int8]"),
        ("--device=cpu --suite=histc --op=gelu", "Other ops need --suite=all"),
        ("--device=npu --emulate=nevr", "Did you mean 'never'?"),
        ("--device=cpu --seed=x", "whole number"),
        ("--device=cpu --shard=0/2", "I from 1 to N"),
        ("--device=cpu --case-timeout=0", "positive number"),
        ("--device=cpu --update-baseline", "needs --baseline"),
        ("--device=cpu --baseline=bad.toml", "bad.toml:2"),
        ("--device=cpu --report-dir=bad.toml/report", "cannot write"),
    ],
)
def test_refused(project, options, message):
    project.write("bad.toml", 'device = "cpu"\nemulated = maybe\n')
    earlier = project.root / "conformance-report" / "results.json"
    earlier.parent.mkdir()
    earlier.write_text("earlier")
    ran = project.pytest(*options.split())
    assert ran.status == 4
    (error,) = [line for line in ran.output.splitlines() if line.startswith("ERROR")]
    assert message in error
    assert "Traceback" not in ran.output
    assert earlier.read_text() == "earlier"


@pytest.mark.parametrize(
    "text", ['[tool.Conformance]\nLevel = "smok"', '[tool]\nconformance = { level = "smok" }']
)
def test_settings_are_read_however_their_table_is_written(project, text):
    project.write("pyproject.toml", text)
    ran = project.pytest("--device=cpu")
    assert ran.status == 4
    assert "smok" in ran.output


def test_settings_must_be_one_table(project):
    project.write("pyproject.toml", "[[tool.conformance]]\nseed = 1")
    ran = project.pytest("--device=cpu")
    assert ran.status == 4
    assert "write the settings under [tool.conformance]" in ran.output


def test_a_refusal_reaches_a_controller_that_lags(project):
    ran = project.pytest("-p", "lagging", "--device=cpu", "--suite=histc", "--op=gelu")
    assert ran.status == 4, ran.output
    assert "Other ops need --suite=all" in ran.output
